"""The background workers that extend erasures to records that are stored later."""

import time

import polars as pl

from threadledger.common.component import PeriodicComponent
from threadledger.common.state_file import StateFile
from threadledger.common.throttling import compute_throttled_interval
from threadledger.governance.erasure import plan
from threadledger.governance.erasure.erasure_index import ErasureIndexCache
from threadledger.governance.erasure.executor import DeletionExecutor
from threadledger.governance.erasure.hold_coverage import HoldCoverage
from threadledger.governance.erasure.legal_holds import LegalHolds
from threadledger.governance.erasure.pending_records import PendingRecordFinder
from threadledger.governance.erasure.progress import ErasureProgress
from threadledger.governance.erasure.selection import HAS_ERASABLE_PART, Scope
from threadledger.governance.erasure.set_aside import SetAsideScrubber
from threadledger.pipeline.maintenance_lock import MaintenanceLock
from threadledger.pipeline.pipeline import Pipeline
from threadledger.records.attested.base import Actor, SeqRanges
from threadledger.storage.queries.records import POINTER

_WORKER_NAME = "eraser"
_SWEEP_ACTOR: Actor = {"actor": "threadledger", "credential": "sweep"}
_MAX_RECORDS_PER_RANGE = 1_000_000
_MIN_INTERVAL_SECONDS = 0.5
_MAX_INTERVAL_SECONDS = 10.0
_IDLE_RATIO = 30
_POLL_INTERVAL_SECONDS = 3.0
_SAVE_INTERVAL_SECONDS = 60


class ErasurePoller(PeriodicComponent):
    """Runs on a receiver: loads the coordinator's erasures, and applies them to this server's set-aside files."""

    def __init__(self, index: ErasureIndexCache, scrubber: SetAsideScrubber) -> None:
        super().__init__(_WORKER_NAME, interval_seconds=_POLL_INTERVAL_SECONDS)
        self._index, self._scrubber = index, scrubber

    def start(self) -> None:
        self._index.reload()

    def run_once(self) -> None:
        self._index.reload()
        self._scrubber.scrub_if_changed()


class ErasureSweeper(PeriodicComponent):
    """Runs on the coordinator: erases the late records that `ResendFilter` did not recognize."""

    def __init__(
        self,
        *,
        pipeline: Pipeline,
        maintenance_lock: MaintenanceLock,
        index: ErasureIndexCache,
        progress: StateFile[ErasureProgress],
        is_first_start: bool,
        executor: DeletionExecutor,
        finder: PendingRecordFinder,
        holds: LegalHolds,
        scrubber: SetAsideScrubber,
    ) -> None:
        super().__init__(_WORKER_NAME, interval_seconds=_MIN_INTERVAL_SECONDS)
        self._pipeline, self._maintenance_lock, self._index = pipeline, maintenance_lock, index
        self._progress, self._is_first_start = progress, is_first_start
        self._executor, self._finder, self._holds, self._scrubber = executor, finder, holds, scrubber
        self._last_save_time = time.monotonic()
        self._is_restart_requested = False

    def start(self) -> None:
        self._index.reload()
        log_ids = {deletion.record.log_id for deletion in self._index.current.deletions.deletions}
        if self._is_first_start and any(map(self._pipeline.get_materialized_offset, log_ids)):
            self._executor.mark_all_pending()  # the previous coordinator may have stopped during a deletion

    def run_once(self) -> None:
        if not self._pipeline.is_coordinator:  # another server has taken over
            self.interval_seconds = _POLL_INTERVAL_SECONDS
            self._index.reload()
            self._scrubber.scrub_if_changed()
        elif self._maintenance_lock.acquire(blocking=False):
            try:
                self.sweep_records()
            finally:
                self._maintenance_lock.release()

    def stop(self) -> None:
        """Save the progress, so that the next start does not sweep the same records again."""
        has_progress = self._pipeline.is_coordinator and self._index.current.has_erasures
        if has_progress and self._maintenance_lock.acquire(blocking=False):
            try:
                self._progress.save()
            finally:
                self._maintenance_lock.release()

    def get_backlog(self) -> int:
        """Return 1 while a query may still show data that must be erased, else 0."""
        swept_seqs = {} if self._is_restart_requested else self._progress.value.swept
        has_unswept_records = self._index.current.has_erasures and any(
            offset > swept_seqs.get(log_id, 0) for log_id, offset in self._get_materialized_offsets().items()
        )
        return int(self._pipeline.is_coordinator and (self._executor.has_pending_deletions or has_unswept_records))

    def request_restart(self) -> None:
        """Make the next sweep examine every record again. Needs no lock."""
        self._is_restart_requested = True

    def reset_progress(self) -> None:
        """Do what `request_restart` does, durably. The caller holds the maintenance lock."""
        self._progress.value.swept = {}
        self._progress.save()

    def drain_and_sweep(self) -> None:
        """Sweep all acknowledged records now, under the maintenance lock. A command has no worker to do that."""
        if self._pipeline.is_coordinator and (self._index.current.has_erasures or self._executor.has_pending_deletions):
            with self._maintenance_lock:
                self._pipeline.drain()
                self.sweep_records()

    def sweep_records(self) -> None:
        """Apply pending deletions, then sweep the new records. The caller holds the maintenance lock."""
        progress = self._progress.value
        self._executor.apply_deletions()
        self._scrubber.scrub_if_changed()
        if self._is_restart_requested:
            self._is_restart_requested, progress.swept = False, {}
        end_seqs = self._get_materialized_offsets()
        if not self._index.current.has_erasures:
            progress.swept = end_seqs
        while ranges := {
            log_id: [(start_seq, min(end_seq, start_seq + _MAX_RECORDS_PER_RANGE))]
            for log_id, end_seq in end_seqs.items()
            if end_seq > (start_seq := progress.swept.get(log_id, 0))
        }:
            start_time = time.monotonic()
            self._sweep_ranges(ranges)
            self.interval_seconds = compute_throttled_interval(
                time.monotonic() - start_time,
                idle_ratio=_IDLE_RATIO,
                min_seconds=_MIN_INTERVAL_SECONDS,
                max_seconds=_MAX_INTERVAL_SECONDS,
            )
            progress.swept |= {log_id: end_seq for log_id, [(_, end_seq)] in ranges.items()}
            if self._executor.has_pending_deletions:
                self.interval_seconds = _MIN_INTERVAL_SECONDS
                self._executor.apply_deletions()
            elif time.monotonic() > self._last_save_time + _SAVE_INTERVAL_SECONDS:
                self._progress.save()
                self._last_save_time = time.monotonic()

    def _sweep_ranges(self, ranges: SeqRanges) -> None:
        index = self._index.current
        coverage: HoldCoverage | None = None
        erased_pointers: list[pl.DataFrame] = []
        for context, selection in self._finder.find_selections(index, ranges):
            rows = selection.rows.filter(HAS_ERASABLE_PART)
            for pointers in erased_pointers:
                rows = rows.join(pointers, POINTER, "anti")
            if rows.is_empty():
                continue
            coverage = coverage or self._holds.load_coverage()
            rows = coverage.add_hold_ids(context.tenant, rows)
            unheld_rows = rows.filter(pl.col("hold").is_null())
            rows = pl.concat([unheld_rows, index.exclude_deferred(context.erasure_id, rows.drop_nulls("hold"))])
            if unheld_rows.height:
                self._executor.append_links(context.tenant, selection.links)
            for record in plan.build_records(context, rows, _SWEEP_ACTOR, requested_by=context.requested_by):
                self._executor.append_record(record)
            erased_pointers.append(unheld_rows.filter(~pl.col("scope").is_in([Scope.QUOTATION, Scope.REVIEW]))[POINTER])

    def _get_materialized_offsets(self) -> dict[str, int]:
        return {log_id: self._pipeline.get_materialized_offset(log_id) for log_id in self._pipeline.end_offsets}
