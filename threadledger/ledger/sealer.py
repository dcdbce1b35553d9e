"""Extends this receiver's Merkle tree with the leaves that it flushes, and signs the root.

The tree's frontier is stored in the data directory. Nothing that was read back from ClickHouse is ever signed.
"""

import logging
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import BaseModel, ConfigDict

from threadledger.common.component import PeriodicComponent
from threadledger.common.state_file import LEDGER_DIRECTORY, StateFile
from threadledger.errors import ConflictError
from threadledger.ledger import merkle, tree_reader
from threadledger.ledger.signed_notes import PublicKey, Seal
from threadledger.ledger.signing_keys import SealKeyring
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.pipeline import Pipeline
from threadledger.records.attested.base import Actor
from threadledger.records.attested.log import SealKeyRotated
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import seals
from threadledger.storage.queries.seals import SealRow

log = logging.getLogger(__name__)

OTHER_LOGS_FILE = "other-logs.json"
_SEAL_INTERVAL_SECONDS = 2.0
_MAX_SKIPPED_FORGED_SEALS = 16


class _TreeHead(BaseModel):
    """The frontier and the latest seal of one log, with the rows that ClickHouse may not have yet."""

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    size: int = 0
    peaks: dict[int, bytes] = {}
    unsent_hashes: list[tuple[int, int, bytes]] = []
    seal: SealRow | None = None
    seal_sent: bool = False


class OtherLogs(BaseModel):
    """The latest known seal of each other log in the store. A closed log must have no record after that seal."""

    latest: dict[str, SealRow] = {}
    closed: set[str] = set()


def _load_heads(directory: Path) -> dict[str, StateFile[_TreeHead]]:
    return {path.stem.removeprefix("head-"): StateFile(path, _TreeHead) for path in directory.glob("head-*.json")}


def read_saved_seals(directory: Path) -> tuple[list[SealRow], list[SealRow]]:
    """Return the latest seal of each log that this data directory signed, and of each other known log."""
    local_seals = {log_id: head.value.seal for log_id, head in _load_heads(directory).items() if head.value.seal}
    other_seals = StateFile(directory / OTHER_LOGS_FILE, OtherLogs).value.latest
    return list(local_seals.values()), [row for log_id, row in other_seals.items() if log_id not in local_seals]


class Sealer(PeriodicComponent):
    """Signs this receiver's log, and tracks the latest seals of the other logs.

    The spool flusher must call `ensure_initial_seal` before each insert, and `append_leaves` after it.
    """

    def __init__(
        self, client: ClickHouseClient, pipeline: Pipeline, audit_log: AuditLog, keyring: SealKeyring, directory: Path
    ) -> None:
        super().__init__("sealer", _SEAL_INTERVAL_SECONDS)
        self.keyring = keyring
        self._client, self._pipeline, self._audit_log = client, pipeline, audit_log
        self._directory, self._log_id = directory, pipeline.log_id
        self._head = StateFile(directory / f"head-{self._log_id}.json", _TreeHead)
        self._head_lock = threading.RLock()
        self._other_logs = StateFile(directory / OTHER_LOGS_FILE, OtherLogs)
        self._other_logs_lock = threading.Lock()
        self._gap_error = ""

    def start(self) -> None:
        self._directory.mkdir(0o700, exist_ok=True)
        self.keyring.load()
        self._warn_if_key_changed()
        self._close_earlier_logs()
        self.seal()

    def run_once(self) -> None:
        self.seal()
        if not self._client.is_embedded:
            self.refresh_other_logs()
        if self._gap_error:
            raise ConflictError(self._gap_error)

    def stop(self) -> None:
        self.seal()

    def get_status(self) -> dict[str, Any]:
        age_seconds = (time.time_ns() - self.latest_seal.sealed) / 1e9 if self.latest_seal else 0.0
        return {"unsealed_records": self.unsealed_count, "seconds_since_seal": round(age_seconds, 3)}

    @property
    def latest_seal(self) -> SealRow | None:
        return self._head.value.seal

    @property
    def published_seal(self) -> SealRow | None:
        """`latest_seal`, if it has been inserted into ClickHouse."""
        with self._head_lock:
            return self.latest_seal if self._head.value.seal_sent else None

    @property
    def unsealed_count(self) -> int:
        return max(self._pipeline.next_seq - (self.latest_seal.size if self.latest_seal else 0), 0)

    @property
    def other_logs(self) -> OtherLogs:
        with self._other_logs_lock:
            return self._other_logs.value.model_copy(deep=True)

    def seal(self) -> SealRow:
        """Sign the flushed records if any are new, and return the latest seal once it is stored in ClickHouse."""
        with self._head_lock:
            return self._seal_log(self._log_id, self._head)

    def rotate_key(self, actor: Actor) -> PublicKey:
        """Seal all acknowledged records with the old key, then seal the record of the rotation with a new key."""
        self._pipeline.flush()
        with self._head_lock:
            self.seal()
            handover = self.keyring.rotate_key()
        self._audit_log.append(SealKeyRotated(**actor, log_id=self._log_id, handover=handover))
        self._pipeline.flush()
        self.seal()
        return self.keyring.public_key

    def parse_trusted_seal(self, row: SealRow, keys: Iterable[PublicKey] = ()) -> Seal | None:
        """Return the seal in `row` if a receiver of this store, or one of `keys`, signed it."""
        try:
            seal, key = Seal.parse(row.note), PublicKey.parse(row.public_key)
        except ValueError:
            return None
        is_trusted_key = self.keyring.verify_voucher(row.hmac_message, row.voucher) or key in keys
        matches_row = (seal.log_id, seal.size) == (row.log_id, row.size)
        return seal if is_trusted_key and matches_row and seal.note.is_signed_by([key]) else None

    def find_latest_seal(self, log_id: str, keys: Sequence[PublicKey] = ()) -> SealRow | None:
        """Return the latest seal of `log_id` that `parse_trusted_seal` accepts. The local log is sealed first."""
        if log_id == self._log_id:
            return self.seal()
        rows = seals.list_latest_seals(self._client, log_id, _MAX_SKIPPED_FORGED_SEALS)
        return next((row for row in rows if self.parse_trusted_seal(row, keys)), None)

    def refresh_other_logs(self) -> None:
        """Save the latest seal of each other log, so that a later truncation or removal of that log is detected."""
        with self._other_logs_lock:
            saved_rows = self._other_logs.value.latest
            sizes = {log_id: row.size for log_id, row in saved_rows.items()} | {self._log_id: 2**63}
            new_rows = {
                row.log_id: row
                for row in seals.list_seals_newer_than(self._client, sizes)
                if self._is_trusted_extension(row, saved_rows.get(row.log_id))
            }
            if new_rows:
                saved_rows.update(new_rows)
                self._other_logs.save()

    def ensure_initial_seal(self, packed: pa.Table) -> pa.Table:
        """Seal the empty log before its first insert, so that a log without a seal is known to be forged.

        This is a flush filter that returns `packed` unchanged.
        """
        if not self._head.value.size and not self._head.value.seal_sent:
            self.seal()
        return packed

    def append_leaves(self, log_id: str, first_seq: int, leaves: bytes, is_stored: bool) -> None:
        """Extend the tree with the concatenated `leaves`. `is_stored` is False for records that were set aside."""
        with self._head_lock:
            head = self._head.value
            if not is_stored:
                seals.insert_absent_leaves(self._client, log_id, first_seq, leaves)
            if first_seq > head.size:
                self._gap_error = (
                    f"records from number {head.size} on cannot be sealed, because {LEDGER_DIRECTORY}/ in the data"
                    " directory is older than the spool. Restore the current files"
                )
                return
            frontier = merkle.Frontier(head.size, head.peaks)
            for level, first_index, hashes in frontier.extend(leaves[(head.size - first_seq) * merkle.HASH_SIZE :]):
                indexed_hashes = enumerate(merkle.split_hashes(hashes), first_index)
                head.unsent_hashes += [(level, index, node_hash) for index, node_hash in indexed_hashes]
            head.size = frontier.size
            self._head.save()

    def _warn_if_key_changed(self) -> None:
        key, previous_key = str(self.keyring.public_key), self.latest_seal and self.latest_seal.public_key
        if previous_key not in (None, key) and not any(key in note for note in self.keyring.handovers):
            log.warning("the seal key changed from %s to %s without a handover", previous_key, key)

    def _close_earlier_logs(self) -> None:
        """Write the final seal of each log that this data directory signed before it lost its spool."""
        with self._other_logs_lock:
            for log_id, head_file in _load_heads(self._directory).items():
                if log_id != self._log_id:
                    self._other_logs.value.latest[log_id] = self._seal_log(log_id, head_file)
                    self._other_logs.value.closed.add(log_id)

    def _is_trusted_extension(self, row: SealRow, previous_row: SealRow | None) -> bool:
        if not (seal := self.parse_trusted_seal(row)):
            return False
        if previous_row is None:
            return True
        return tree_reader.is_prefix(self._client, previous_row.size, Seal.parse(previous_row.note).root, seal)

    def _seal_log(self, log_id: str, head_file: StateFile[_TreeHead]) -> SealRow:
        head = head_file.value
        self._publish_seal(head_file)
        if not head.seal or head.seal.size < head.size:
            root = merkle.Frontier(head.size, head.peaks).root
            note = str(Seal.sign(log_id, head.size, root, self.keyring.private_key))
            number = head.seal.number + 1 if head.seal else 0
            row = SealRow(log_id, head.size, number, time.time_ns(), note, str(self.keyring.public_key))
            head.seal, head.seal_sent = row._replace(voucher=self.keyring.create_voucher(row.hmac_message)), False
            self._publish_seal(head_file)
        return head.seal

    def _publish_seal(self, head_file: StateFile[_TreeHead]) -> None:
        head = head_file.value
        if head.seal and not head.seal_sent:
            head_file.save()  # before the insert, so that a crash cannot lose a published seal
            seals.insert_hashes(self._client, head.seal.log_id, head.unsent_hashes)
            seals.insert_seal(self._client, head.seal)
            head.unsent_hashes, head.seal_sent = [], True
            head_file.save()
