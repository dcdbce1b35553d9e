"""Polls a YAML file that a user can edit while the server runs."""

import logging
from abc import abstractmethod
from pathlib import Path

from threadledger.common import yaml_loader
from threadledger.common.component import PeriodicComponent
from threadledger.errors import BadInput

log = logging.getLogger(__name__)


class ConfigFileWatcher(PeriodicComponent):
    """Applies each new text of the file. An invalid file sets `error`, and leaves the previous version active.

    A partially written file is often valid YAML, so a text is applied only after two consecutive polls have read it.
    """

    def __init__(self, worker_name: str, path: Path, description: str) -> None:
        super().__init__(worker_name, interval_seconds=0.5)
        self.path = path
        self.error: str | None = None
        self._description = description
        self._polled_text: str | None = None
        self._handled_text: str | None = None

    def start(self) -> None:
        self._poll(should_debounce=False)
        if self.error and not self.has_recorded_version():
            raise BadInput(self.error)

    def run_once(self) -> None:
        self._poll(should_debounce=True)

    @abstractmethod
    def apply_text(self, text: str) -> None:
        """Apply the content of the file. Raise `BadInput` if it is invalid."""

    @abstractmethod
    def has_recorded_version(self) -> bool:
        """Return whether an earlier version can stay active while the file is invalid."""

    def is_change_pending(self) -> bool:
        """Return whether `apply_text` must be called again although the text is unchanged."""
        return False

    def _poll(self, *, should_debounce: bool) -> None:
        previous_text, self._polled_text = self._polled_text, None
        text = None
        try:
            text = self._polled_text = yaml_loader.read_text(self.path)
            if should_debounce and text != previous_text:
                return
            if text != self._handled_text or (not self.error and self.is_change_pending()):
                self.apply_text(text)
                self.error = None
        except BadInput as error:
            self._report_error(error)
        self._handled_text = text

    def _report_error(self, error: BadInput) -> None:
        message = f"the {self._description} {self.path} is not usable:\n{error}"
        previous_message, self.error = self.error, message
        if message != previous_message and self.has_recorded_version():
            log.error("%s\nThe previous version stays active.", message)
