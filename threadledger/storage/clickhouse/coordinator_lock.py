"""Restricts a shared database to one coordinator.

ClickHouse has no compare-and-set, so this is not mutual exclusion: a starting server writes a probe, and a live
coordinator replies with a heartbeat. That detects the usual misconfiguration, a receiver started without
--coordinator-url, and writes nothing during normal operation.
"""

import hmac
import logging
import time
from typing import NamedTuple

import pyarrow as pa

from threadledger.errors import BadInput, ConflictError, UnavailableError
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.schema.derived_tables import invalidate_tables

log = logging.getLogger(__name__)

HEARTBEAT_INTERVAL_SECONDS, PROBE_TIMEOUT_SECONDS = 1.0, 4.0
_POLL_INTERVAL_SECONDS = 0.1
_PROBING, _ACQUIRED, _RELEASED = "asks", "holds", "left"  # the stored values of `coordinators.state`


class _LockRow(NamedTuple):
    step: int
    log_id: str
    state: str
    key_check: str


class CoordinatorLock:
    def __init__(self, client: ClickHouseClient, log_id: str, digest_key: bytes) -> None:
        self._client, self._log_id = client, log_id
        self._key_check = hmac.digest(digest_key, b"threadledger key check", "sha256").hex()
        self.is_lost = False

    def check_receiver_key(self) -> None:
        """Raise unless a coordinator has started, and has the same digest key as this receiver."""
        if not (owner := self._read_owner()):
            raise UnavailableError("no coordinator has started on this database yet")
        if owner.key_check != self._key_check:
            raise BadInput("this receiver needs the coordinator's digest.key: pass a copy with --digest-key-file")

    def acquire(self) -> bool:
        """Register as the coordinator. Return whether the previous coordinator had a different `log_id`."""
        owner = self._read_owner()
        has_owner_changed = bool(owner and owner.log_id != self._log_id)
        if owner and has_owner_changed and owner.state == _ACQUIRED:
            self._probe_owner(owner)
            log.warning("the coordinator (log %s) sent no heartbeat; taking over, and rebuilding", owner.log_id)
            invalidate_tables(self._client)  # it may have stopped during a commit
        if owner and owner.key_check != self._key_check:
            log.warning(
                "the last coordinator had a different digest.key; pass it as --digest-key-file to verify its seals"
            )
        self._write_state(_ACQUIRED)
        self.send_heartbeat()
        return has_owner_changed

    def send_heartbeat(self) -> None:
        """Reply to a probe, if there is one. Raise if another server has taken over."""
        if not self.is_lost and (last_row := self._read_last_row("1")) and last_row.log_id != self._log_id:
            owner = self._read_owner()
            self.is_lost = bool(owner and owner.log_id != self._log_id)
            if not self.is_lost:
                self._write_state(_ACQUIRED)
        self.require_ownership()

    def require_ownership(self) -> None:
        if self.is_lost:
            raise UnavailableError(
                "another server has taken over as coordinator; restart this one with --coordinator-url"
            )

    def release(self) -> None:
        """Record that the derived tables are consistent, so that a successor need neither wait nor rebuild."""
        self.send_heartbeat()
        self._write_state(_RELEASED)

    def _probe_owner(self, owner: _LockRow) -> None:
        """Raise `ConflictError` if `owner` sends a heartbeat within `PROBE_TIMEOUT_SECONDS`."""
        self._write_state(_PROBING)
        deadline = time.monotonic() + PROBE_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
            if (current_owner := self._read_owner()) and current_owner != owner and current_owner.state == _ACQUIRED:
                raise ConflictError(
                    f"another server (log {current_owner.log_id}) coordinates the database {self._client.database}."
                    " To run as an additional receiver, pass --coordinator-url and --digest-key-file"
                )

    def _read_owner(self) -> _LockRow | None:
        return self._read_last_row(f"state != '{_PROBING}'")

    def _read_last_row(self, predicate: str) -> _LockRow | None:
        sql = (
            f"SELECT {', '.join(_LockRow._fields)} FROM coordinators WHERE {predicate} ORDER BY step DESC, log_id "
            "LIMIT 1"
        )
        return next((_LockRow(**row) for row in self._client.query_rows(sql)), None)

    def _write_state(self, state: str) -> None:
        last_row = self._read_last_row("1")
        row = _LockRow(last_row.step + 1 if last_row else 0, self._log_id, state, self._key_check)
        self._client.insert("coordinators", pa.Table.from_pylist([row._asdict()]))
