"""Appends the records in `set-aside/` that are missing from ClickHouse to the log again.

They get new sequence numbers, because their original positions are sealed as absent. A sealed record, written in the
same spool frame, names the originals, so that no record is replayed twice.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import BaseModel, ConfigDict, Field

from threadledger.common.atomic_file import sync_directory
from threadledger.common.settings import SET_ASIDE_DIRECTORY
from threadledger.errors import NotFoundError
from threadledger.governance.erasure.set_aside import SetAsideScrubber
from threadledger.ledger import deletion_records
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.maintenance_lock import MaintenanceLock
from threadledger.pipeline.pipeline import Pipeline
from threadledger.processors.derivation.record_order import sort_records
from threadledger.records.arrays import Array
from threadledger.records.attested.base import Actor
from threadledger.records.attested.erasure import Expiry
from threadledger.records.attested.log import SetAsideReplayed
from threadledger.records.attested.registry import DERIVATION_NAMES, LINK_NAMES
from threadledger.records.batch import Batch
from threadledger.records.record import Kind
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.local import spool
from threadledger.storage.queries import records


class ReplayRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    files: list[str] = Field(default=[], description="File names from the listing. By default all files")
    dry_run: bool = Field(default=False, description="Report what would be replayed, and store nothing")
    discard_unreadable: bool = Field(default=False, description="Also delete the files that have unreadable bytes")


class SetAsideFile(BaseModel):
    name: str
    size_bytes: int
    readable_records: int
    replayable_records: int = Field(description="Readable, and not stored, replayed, expired or superseded")
    unreadable_records: int = Field(description="A lower bound, because corruption can hide a frame's record count")
    unreadable_bytes: int
    replayed_records: int = Field(default=0, description="Stored by this request")
    refused_records: int = Field(default=0, description="Rejected by ClickHouse again, and set aside in a new file")
    deleted: bool = False


class SetAsideReplayer:
    """`after_replay` runs without the maintenance lock. `listeners` run after it, if any record was stored."""

    def __init__(
        self,
        *,
        client: ClickHouseClient,
        audit_log: AuditLog,
        pipeline: Pipeline,
        maintenance_lock: MaintenanceLock,
        scrubber: SetAsideScrubber,
        after_replay: Callable[[], object],
    ) -> None:
        self.listeners: list[Callable[[], object]] = []
        self._client, self._audit_log, self._pipeline = client, audit_log, pipeline
        self._maintenance_lock, self._scrubber, self._after_replay = maintenance_lock, scrubber, after_replay

    def list_files(self) -> list[SetAsideFile]:
        with self._maintenance_lock:
            return [self._inspect_file(path)[0] for path in self._prepare_files([])]

    def replay_files(self, request: ReplayRequest, actor: Actor) -> list[SetAsideFile]:
        with self._maintenance_lock:
            paths = self._prepare_files(request.files)
            if request.dry_run:
                return [self._inspect_file(path)[0] for path in paths]
            reports = [self._replay_file(path, request.discard_unreadable, actor) for path in paths]
        self._pipeline.drain()
        self._after_replay()
        if any(report.replayed_records for report in reports):
            for listener in self.listeners:
                listener()
        return reports

    def _prepare_files(self, names: Sequence[str]) -> list[Path]:
        """Return the files with these `names`, or all, after removing erased and expired records from them."""
        self._pipeline.flush()
        if unknown_names := set(names) - {path.name for path in self._scrubber.list_paths()}:
            raise NotFoundError(f"{SET_ASIDE_DIRECTORY}/ has no file named {min(unknown_names)!r}")
        self._scrubber.scrub_files()
        return [path for path in self._scrubber.list_paths() if not names or path.name in names]

    def _inspect_file(self, path: Path) -> tuple[SetAsideFile, Batch]:
        contents = spool.read_segment_file(path)
        batch = Batch.concat(contents.batches)
        replayable = batch.filter(self._mark_replayable(batch)) if len(batch) else batch
        missing_count = max(contents.end_seq - int(path.stem) - len(batch), 0)
        report = SetAsideFile(
            name=path.name,
            size_bytes=path.stat().st_size,
            readable_records=len(batch),
            replayable_records=len(replayable),
            unreadable_records=missing_count if contents.unreadable_bytes else 0,
            unreadable_bytes=contents.unreadable_bytes,
        )
        return report, replayable

    def _mark_replayable(self, batch: Batch) -> Array:
        """Return a mask over `batch`, whose records are all of one log."""
        log_id, seqs = str(batch.get_series("log_id")[0]), np.asarray(batch.get_column("seq"))
        stored = records.list_arrivals(self._client, log_id, int(seqs.min()), int(seqs.max()) + 1)
        # A restored or truncated log can reuse a sequence number, so `received` is part of a record's identity.
        arrivals = pl.DataFrame([batch.get_series("seq"), batch.get_series("received")])
        is_stored = arrivals.select(pl.struct(pl.all()).is_in(stored.to_struct().implode())).to_series().to_numpy()
        handled_ranges = deletion_records.merge_ranges(
            seq_range
            for record in self._audit_log.query(SetAsideReplayed, Expiry)
            if isinstance(record, SetAsideReplayed)
            or (isinstance(record, Expiry) and deletion_records.WHOLE_RECORD in record.removes)
            for seq_range in record.records.get(log_id, [])
        )
        is_superseded = np.isin(seqs, self._find_superseded_config(batch))
        return np.asarray(~(is_stored | deletion_records.mark_in_ranges(seqs, handled_ranges) | is_superseded))

    def _find_superseded_config(self, batch: Batch) -> list[int]:
        """Return the sequence numbers of the config records that would override a later version if appended."""
        candidates = [
            record for record in batch.filter_by_kind(Kind.ATTESTED).to_records() if record.name in DERIVATION_NAMES
        ]
        if not candidates:
            return []
        latest_by_name = {
            record.name: record
            for record in sort_records([*self._audit_log.load_records(DERIVATION_NAMES), *candidates])
        }
        return [
            record.seq
            for record in candidates
            if record.name in LINK_NAMES or latest_by_name[record.name] is not record
        ]

    def _replay_file(self, path: Path, discard_unreadable: bool, actor: Actor) -> SetAsideFile:
        report, batch = self._inspect_file(path)
        report.deleted = discard_unreadable or not report.unreadable_bytes
        if len(batch) or report.deleted:
            ranges = (
                {str(batch.get_series("log_id")[0]): deletion_records.to_ranges(np.asarray(batch.get_column("seq")))}
                if batch
                else {}
            )
            discarded_bytes = report.unreadable_bytes if report.deleted else 0
            record = SetAsideReplayed(**actor, file_name=path.name, records=ranges, discarded_bytes=discarded_bytes)
            first_seq = self._audit_log.append(record, attached=batch).stored.seq + 1
            self._pipeline.flush()
            stored = records.list_arrivals(self._client, self._pipeline.log_id, first_seq, first_seq + len(batch))
            report.replayed_records, report.refused_records = stored.height, len(batch) - stored.height
        if report.deleted:
            path.unlink(missing_ok=True)
            sync_directory(path.parent)
        return report
