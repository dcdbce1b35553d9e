"""Copies the latest seal to each `--seal-copy` destination."""

import logging
from collections.abc import Sequence

from threadledger.common.component import PeriodicComponent
from threadledger.errors import ConflictError
from threadledger.ledger.seal_replication import SealCopyError, validate_destination, write_seal_copy
from threadledger.ledger.sealer import Sealer
from threadledger.ledger.signed_notes import Seal
from threadledger.storage.queries.seals import SealRow

log = logging.getLogger(__name__)

_COPY_INTERVAL_SECONDS = 1.0


class SealReplicator(PeriodicComponent):
    """Has its own thread, so that a slow destination delays no seal. The latest seal covers any that were skipped."""

    def __init__(self, sealer: Sealer, destinations: Sequence[str]) -> None:
        super().__init__("sealcopier", _COPY_INTERVAL_SECONDS)
        for destination in destinations:
            validate_destination(destination)
        self._sealer, self._destinations = sealer, destinations
        self._last_copied: dict[str, SealRow] = {}

    def run_once(self) -> None:
        if errors := self._copy_latest_seal():
            raise ConflictError(f"the latest seal could not be copied to {'; '.join(errors)}")

    def stop(self) -> None:
        self._sealer.seal()
        for error in self._copy_latest_seal():
            log.warning("the last seal could not be copied to %s", error)

    def _copy_latest_seal(self) -> list[str]:
        """Return an error message for each destination that failed."""
        errors = []
        for destination in self._destinations:
            if (row := self._sealer.published_seal) and self._last_copied.get(destination) != row:
                try:
                    write_seal_copy(destination, Seal.parse(row.note))
                    self._last_copied[destination] = row
                except SealCopyError as error:
                    errors.append(str(error))
        return errors
