"""Failed verifications that no later one has superseded, stored in the data directory and not in the database."""

import logging
import secrets
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from threadledger.common.atomic_file import write_atomically
from threadledger.common.component import BaseComponent
from threadledger.ledger.verification.trust import TrustedState
from threadledger.ledger.verification.violations import ViolationKind

log = logging.getLogger(__name__)

FAILURES_FILE = "failed-verifications.json"
PROBLEM_NAME = "verification"
"""The key of a recorded failure in the status field `problems`."""
_MAX_FAILURE_COUNT = 100


class VerificationExtent(BaseModel, frozen=True):
    """What a verification covered: a tenant's thread, a period of arrival in nanoseconds, or by default the store."""

    thread: tuple[str, str] | None = None
    since: int | None = None
    until: int | None = None

    def contains(self, other: VerificationExtent) -> bool:
        if self.thread:
            return self == other
        starts_earlier = self.since is None or (other.since is not None and self.since <= other.since)
        return starts_earlier and (self.until is None or (other.until is not None and self.until >= other.until))


class VerificationFailure(BaseModel):
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    extent: VerificationExtent = VerificationExtent()
    problem_counts: dict[ViolationKind, int]
    conflict: TrustedState | None = None
    """A client's key and seals that the store contradicts. Set only for a failure that the store alone cannot show."""

    def format_message(self) -> str:
        """Return a message that names no tenant, thread or record."""
        kinds = ", ".join(sorted(self.problem_counts))
        if self.conflict:
            subject = "the store contradicts a key or seal that an operator's client trusted"
            remedy = "If it was replaced or restored intentionally, run `threadledger verify --trust-current`"
        else:
            scope = (
                "a thread" if self.extent.thread else "the store" if self.extent == VerificationExtent() else "a period"
            )
            subject, remedy = f"{scope} is not intact", "Run `threadledger verify` for details"
        return f"{subject} ({kinds}; found {self.time:%Y-%m-%d %H:%M} UTC). {remedy}"


_FAILURE_LIST_ADAPTER = TypeAdapter(list[VerificationFailure])


class VerificationFailureStore(BaseComponent):
    def __init__(self, directory: Path) -> None:
        self._path, self._lock = directory / FAILURES_FILE, threading.Lock()
        self._failures: list[VerificationFailure] = []

    def start(self) -> None:
        try:
            self._failures = _FAILURE_LIST_ADAPTER.validate_json(self._path.read_bytes())
        except FileNotFoundError:
            self._failures = []
        except OSError, ValidationError:  # the file may have contained a failure
            self._failures = [VerificationFailure(problem_counts={"damaged": 1})]

    def list_failures(self) -> list[VerificationFailure]:
        """Return the failures, oldest first."""
        return self._failures

    def describe_latest(self) -> str | None:
        """Return the message of the latest failure, if there is one."""
        failures = self.list_failures()
        return failures[-1].format_message() if failures else None

    def get_status(self) -> dict[str, int]:
        return {"failed_verifications": len(self._failures)}

    def add_failure(self, failure: VerificationFailure) -> None:
        log.error("verification failed: %s", failure.format_message())

        def append_failure(failures: list[VerificationFailure]) -> list[VerificationFailure]:
            identity = (failure.extent, failure.conflict)
            other_failures = [other for other in failures if (other.extent, other.conflict) != identity]
            if len(other_failures) >= _MAX_FAILURE_COUNT:  # one entry for the entire store replaces all narrower ones
                conflicts = [other for other in other_failures if other.conflict][-_MAX_FAILURE_COUNT // 2 :]
                counts = {kind: count for other in other_failures for kind, count in other.problem_counts.items()}
                other_failures = [*conflicts, VerificationFailure(problem_counts=counts)]
            return [*other_failures, failure]

        self._update_failures(append_failure)

    def remove_failures(self, failure_ids: set[str]) -> None:
        if failure_ids:
            self._update_failures(lambda failures: [failure for failure in failures if failure.id not in failure_ids])

    def _update_failures(self, transform: Callable[[list[VerificationFailure]], list[VerificationFailure]]) -> None:
        with self._lock:
            self._failures = transform(self._failures)
            try:
                write_atomically(self._path, _FAILURE_LIST_ADAPTER.dump_json(self._failures))
            except OSError as error:  # a full disk must not hide the report
                log.warning("cannot write %s, so a restart loses the change: %s", FAILURES_FILE, error)
