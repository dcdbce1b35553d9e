"""Schedules the materialization of new records, and is the interface to the derived tables for other components."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

import polars as pl

from threadledger.common.throttling import compute_throttled_interval
from threadledger.common.worker import CAUGHT_EXCEPTIONS, Worker
from threadledger.pipeline.flush_pacing import MIN_BATCH_RECORDS
from threadledger.pipeline.materializer.backfill import Backfiller
from threadledger.pipeline.materializer.errors import BatchReadError, TooManyVolumesError, is_transient
from threadledger.pipeline.materializer.log_consumer import MAX_BATCH_RECORDS, LogConsumer
from threadledger.pipeline.materializer.row_keys import ThreadKeys, to_thread_key_frame
from threadledger.pipeline.materializer.skipped_records import SkippedRecords
from threadledger.pipeline.materializer.writer import DerivedTableWriter
from threadledger.processors.derivation.config import DerivationConfig
from threadledger.processors.derivation.derive import Frames
from threadledger.records.batch import Batch
from threadledger.storage.queries import derived_rows
from threadledger.storage.queries.filters import SeqRanges, ThreadFilter, UnassignedEventFilter
from threadledger.storage.queries.retained_verdicts import RetainedVerdictIndex

log = logging.getLogger(__name__)

BATCH_INTERVAL_SECONDS = 0.25
# A batch has a fixed cost, so under high load the materializer waits for more records.
HIGH_LOAD_RECORD_COUNT, HIGH_LOAD_INTERVAL_SECONDS = 4_000, 1.5
_POLL_INTERVAL_SECONDS = 0.5
_REDERIVATION_IDLE_RATIO = 4
_REDERIVE_BATCH_THREADS = 1000


class Materializer:
    """On a receiver that is not the coordinator, it only tracks the coordinator's configuration and progress."""

    def __init__(self, writer: DerivedTableWriter) -> None:
        self.writer, self.log_consumer = writer, LogConsumer(writer.client)
        self.worker = Worker("settling", self._run_once)  # the name is public, in `problems` and a metric label
        self.get_unflushed_count: Callable[[], int] = lambda: 0
        self.last_batch_seconds = 0.0
        self.retry_listeners: list[Callable[[], object]] = []
        """Called, with the writer's lock held, when a retry has added rows for records below the offsets."""
        self._client = writer.client
        self._skipped_records = SkippedRecords(writer, self.log_consumer, self._notify_retry_listeners)
        self._backfiller = Backfiller(writer, self.log_consumer)
        self._batch_size = MAX_BATCH_RECORDS
        self._last_batch_time = self._throttle_seconds = 0.0
        self._was_caught_up = True

    def start(self) -> None:
        """Prepare the tables, and load the progress and the configuration. The caller starts `worker`."""
        self.writer.start()
        self.log_consumer.reload()
        self._skipped_records.reschedule_all()

    @property
    def is_coordinator(self) -> bool:
        return self.writer.is_coordinator

    @property
    def config(self) -> DerivationConfig:
        return self.log_consumer.config

    @property
    def end_offsets(self) -> dict[str, int]:
        """By log id, the sequence number after the last record in ClickHouse."""
        return self.log_consumer.end_offsets

    @property
    def lag(self) -> dict[str, int]:
        """By log id, the count of stored records that are not materialized."""
        return self.log_consumer.get_lag(self.writer.progress.offsets)

    @property
    def stale_thread_count(self) -> int:
        return self._backfiller.stale_thread_count

    @property
    def skipped_record_count(self) -> int:
        return len(self.writer.progress.skipped_pointers)

    @property
    def skipped_pointers(self) -> pl.DataFrame:
        return self._skipped_records.get_pointers()

    @property
    def retained_verdicts(self) -> RetainedVerdictIndex:
        return self.writer.retained_verdicts

    @property
    def problems(self) -> dict[str, str]:
        """The derivations that failed and await a retry. They are stored, so a restart does not clear them."""
        failed_backfill_count = self.writer.progress.failed_backfill_count
        failures = {
            "skipped_records": (self.skipped_record_count, "stored records that are missing from all totals"),
            "backfill": (failed_backfill_count, "threads or events that still have outdated prices or rules"),
        }
        return {
            name: f"{description}: {count}. Deriving them failed and is being retried; the log has the exception"
            for name, (count, description) in failures.items()
            if count
        }

    def get_materialized_offset(self, log_id: str) -> int:
        return self.writer.progress.offsets.get(log_id, 0)

    def pause(self) -> AbstractContextManager[None]:
        """Return a reentrant context manager in which no other thread commits to the derived tables."""
        return self.writer.pause()

    def lock_tables(self) -> AbstractContextManager[object]:
        """Like `pause`, but require the coordinator role, and first finish any interrupted commit or rebuild."""
        return self.writer.acquire()

    def notify_flushed(self, log_id: str, first_seq: int, end_seq: int, batch: Batch | None) -> None:
        """Report that a log is stored up to `end_seq`. `batch` has the new records, if all of them were stored."""
        self.log_consumer.add_segment(log_id, first_seq, end_seq, batch, should_cache=self.is_coordinator)
        self.worker.wake()

    def wait_for_capacity(self) -> None:
        """Block the flusher, with a timeout, while a full batch of flushed records is waiting in memory."""
        self.log_consumer.wait_for_capacity()

    def catch_up(self) -> None:
        """Return once all records that were stored before the call are materialized."""
        self._poll_shared_state()
        target_offsets = self.end_offsets
        while self.is_coordinator and any(
            self.get_materialized_offset(log_id) < end_seq for log_id, end_seq in target_offsets.items()
        ):
            self._materialize_batch()

    def drain(self) -> None:
        """Catch up, then finish the due retries and the backfill, except for tasks that have already failed."""
        self.catch_up()
        while self.is_coordinator and (
            self._skipped_records.run_next_retry(start_round=False) or self._backfiller.run_next_task()
        ):
            pass

    def finish_backfill(self) -> None:
        while self._backfiller.run_next_task():
            pass

    def rederive_threads(self, threads: ThreadKeys) -> None:
        """Derive `threads` again from their records, for example after an erasure."""
        for keys in to_thread_key_frame(threads).iter_slices(_REDERIVE_BATCH_THREADS):
            with self.pause():
                thread_volumes, dependent_volumes, linked_threads = self.writer.volume_index.find_dependents(keys)
            # Dependent volumes go first: once a record's row is deleted, they can no longer be found through it.
            self.writer.rederive_closed_volumes(dependent_volumes, self.config)
            thread_filter = ThreadFilter(keys=pl.concat([keys, linked_threads]))
            for batch in derived_rows.iter_thread_batches(self._client, thread_filter, MAX_BATCH_RECORDS):
                with self.pause():
                    self.writer.rederive_threads(batch, self.config, from_records=True)
            self.writer.rederive_closed_volumes(thread_volumes - dependent_volumes, self.config)

    def rederive_unassigned_events(self, ranges_by_log: Mapping[str, SeqRanges]) -> None:
        """Derive again the events in `ranges_by_log` that belong to no thread."""
        event_filter = UnassignedEventFilter(seq_ranges=ranges_by_log)
        for batch_filter in derived_rows.split_event_filter(self._client, event_filter, MAX_BATCH_RECORDS):
            with self.pause():
                self.writer.rederive_unassigned_events(batch_filter, self.config)

    def preview_threads(self, threads: ThreadKeys, config: DerivationConfig) -> Frames:
        """Return the rows that `threads` and their linked threads would have under `config`, without writing them."""
        with self.pause():
            (working_set := self.writer.create_uncached_working_set()).add_threads(to_thread_key_frame(threads))
        return self.writer.create_deriver(config).derive_open_rows(working_set, from_records=True)

    def rebuild(self) -> None:
        """Recreate all derived tables from the records. Ingest continues meanwhile."""
        self.writer.require_coordinator()
        with self.pause():
            try:
                self.writer.recreate_tables()
            finally:
                self._backfiller.reset()
                self._skipped_records.reschedule_all()
                self.worker.wake()  # after a failure, the worker finishes the rebuild
            self.log_consumer.reload()
        self.drain()

    def _poll_shared_state(self) -> None:
        """Read what other servers have written to a shared ClickHouse."""
        if not self._client.is_embedded:
            self.log_consumer.poll_end_offsets(reload_config=not self.is_coordinator)
            if not self.is_coordinator:
                self.writer.reload_progress()

    def _run_once(self) -> float | None:
        """Run what is due, and return the seconds until the next call, or None to wait for a wake-up."""
        self._poll_shared_state()
        poll_seconds = None if self._client.is_embedded else _POLL_INTERVAL_SECONDS
        if not self.is_coordinator:
            return poll_seconds
        lag, unflushed_count = sum(self.lag.values()), self.get_unflushed_count()
        if self._was_caught_up and lag and unflushed_count >= MIN_BATCH_RECORDS:
            self._last_batch_time = time.monotonic()  # a burst is starting, so wait a full interval for its records
        self._was_caught_up = not lag
        if not lag:
            return 0 if self._run_background_task() else self._get_retry_delay(poll_seconds)
        is_high_load = unflushed_count and lag + unflushed_count >= HIGH_LOAD_RECORD_COUNT
        interval_seconds = HIGH_LOAD_INTERVAL_SECONDS if is_high_load else BATCH_INTERVAL_SECONDS
        delay_seconds = self._last_batch_time + max(interval_seconds, self._throttle_seconds) - time.monotonic()
        if delay_seconds > 0 and lag < self._batch_size:
            return 0 if self._run_background_task() else min(delay_seconds, BATCH_INTERVAL_SECONDS)
        self._last_batch_time = time.monotonic()
        self._materialize_batch()
        self.last_batch_seconds = time.monotonic() - self._last_batch_time
        self._run_background_task()
        return 0

    def _run_background_task(self) -> bool:
        """Advance the retry of skipped records and the backfill by one task each. Return whether more may be due."""
        return self._skipped_records.run_next_retry() | self._backfiller.run_next_task(start_round=True)

    def _get_retry_delay(self, max_delay_seconds: float | None) -> float | None:
        backfill_delay = self._backfiller.scheduler.get_delay_seconds() if self.stale_thread_count else None
        delays = (max_delay_seconds, backfill_delay, self._skipped_records.scheduler.get_delay_seconds())
        return min((delay for delay in delays if delay is not None), default=None)

    def _notify_retry_listeners(self) -> None:
        for listener in self.retry_listeners:
            listener()

    def _materialize_batch(self) -> None:
        with self.writer.acquire():
            start_time, config = time.monotonic(), self.config
            try:
                batch = self.log_consumer.read_batch(self.writer.progress.offsets, self._batch_size, config)
            except BatchReadError as error:
                self._isolate_failure(error.end_offsets)
                return
            if config is not self.config or not batch.end_offsets:
                return
            try:
                rederived_count = self.writer.add_records(batch.fields, config, batch.end_offsets)
            except TooManyVolumesError:
                self._halve_batch_size(batch.end_offsets)
                return
            except CAUGHT_EXCEPTIONS as error:
                if is_transient(error):
                    raise
                self._isolate_failure(batch.end_offsets)
                return
            self._batch_size = min(self._batch_size * 2, MAX_BATCH_RECORDS)
            self._throttle_seconds = 0
            # Rederiving a large thread for a few new spans must not use all of the CPU.
            if rederived_count > HIGH_LOAD_RECORD_COUNT:
                rederived_share = rederived_count / (rederived_count + len(batch.fields))
                self._throttle_seconds = compute_throttled_interval(
                    (time.monotonic() - start_time) * rederived_share, idle_ratio=_REDERIVATION_IDLE_RATIO
                )

    def _isolate_failure(self, end_offsets: Mapping[str, int]) -> None:
        """Bisect towards the record on which a processor fails, then skip it. It stays stored, and is retried."""
        self.writer.discard_failed_commit()
        if self._batch_size > 1:
            self._halve_batch_size(end_offsets)
            return
        for log_id, end_seq in end_offsets.items():
            log.exception("cannot derive record seq=%d of log %s; it will be retried", end_seq - 1, log_id)
            self._skipped_records.skip_record(log_id, end_seq - 1)

    def _halve_batch_size(self, end_offsets: Mapping[str, int]) -> None:
        record_count = sum(end_seq - self.get_materialized_offset(log_id) for log_id, end_seq in end_offsets.items())
        self._batch_size = max(min(self._batch_size, record_count) // 2, 1)
