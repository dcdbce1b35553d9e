"""The progress of records from the spool to the `records` table and on to the derived tables."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from threadledger.common.component import BaseComponent
from threadledger.errors import ConflictError, UnavailableError
from threadledger.pipeline.flush_pacing import FlushPacer
from threadledger.pipeline.log_linker import LogLinker
from threadledger.pipeline.materializer.materializer import Materializer
from threadledger.pipeline.spool_flusher import SpoolFlusher
from threadledger.records.batch import Batch
from threadledger.storage.local.spool import Spool

log = logging.getLogger(__name__)

_READ_POLL_INTERVAL_SECONDS = 0.01


class Pipeline(BaseComponent):
    """The facade through which other layers append telemetry, wait for it, and read offsets."""

    def __init__(
        self, spool: Spool, linker: LogLinker, flusher: SpoolFlusher, materializer: Materializer, pacer: FlushPacer
    ) -> None:
        self.log_id = spool.log_id
        self.backlog_sources: list[Callable[[], int]] = []
        """Each returns a count of pending work that `backlog` includes."""
        self._spool, self._linker, self._flusher = spool, linker, flusher
        self._materializer, self._pacer = materializer, pacer
        self._is_started = False

    def start(self) -> None:
        if self.end_offsets.get(self.log_id, 0) > self.next_seq:
            log.warning(
                "ClickHouse has more records of log %s than the data directory, which is an old copy", self.log_id
            )
        self._pacer.mark_deferred(self.get_materialized_offset(self.log_id), self.next_seq)
        self._linker.scan_other_logs()
        self._is_started = True

    def append(self, batch: Batch) -> None:
        """Append redacted telemetry, and return once it is synced to the spool. Works before `start`."""
        self._linker.link_if_clock_is_behind()
        if self._spool.size_bytes >= self._spool.limit_bytes:
            raise UnavailableError(
                f"the spool has reached its limit (--spool-limit-mb={self._spool.limit_bytes >> 20})"
            )
        self._spool.append(batch)
        self._flusher.worker.wake()

    def notify_attested(self, seq: int) -> None:
        """Flush the attested record `seq` without waiting for a reader, since it may change the derivation config."""
        self._pacer.last_attested_seq = max(self._pacer.last_attested_seq, seq)
        self._flusher.worker.wake()

    def request_flush(self) -> None:
        """Make the worker flush all acknowledged records without waiting for a full batch. Does not block."""
        self._flusher.request_flush()

    def flush(self) -> None:
        """Return once all records that were acknowledged before the call are in the `records` table."""
        self._flusher.flush()

    def drain(self) -> None:
        """Return once every query reflects all records that were acknowledged before the call."""
        self.flush()
        self._materializer.drain()

    def pause_flushing(self) -> AbstractContextManager[object]:
        return self._flusher.pause()

    async def wait_for_deferred_records(self) -> None:
        """Return once the records that were deferred until the next read are materialized, or a worker has failed."""
        self._pacer.notify_read()
        if self._pacer.has_deferred_records:
            self.request_flush()
        while self._pacer.has_deferred_records and not (self._flusher.worker.error or self._materializer.worker.error):
            await asyncio.sleep(_READ_POLL_INTERVAL_SECONDS)

    @property
    def is_coordinator(self) -> bool:
        """Whether this server writes the derived tables. It becomes False if another coordinator takes over."""
        return self._materializer.is_coordinator

    def require_coordinator(self) -> None:
        if not self.is_coordinator:
            raise ConflictError("this server is only a receiver; send the request to the coordinator")

    @property
    def next_seq(self) -> int:
        """The sequence number that the next record of this server's log gets."""
        return self._spool.next_seq

    @property
    def end_offsets(self) -> Mapping[str, int]:
        """For each log id, the sequence number after its last record in ClickHouse."""
        return self._materializer.end_offsets

    def get_materialized_offset(self, log_id: str) -> int:
        """Return the first sequence number of `log_id` that the derived tables do not reflect."""
        return self._materializer.get_materialized_offset(log_id)

    def count_incoming_records(self) -> int:
        """Return the number of unflushed records that the materializer should wait for: 0 if a reader is blocked."""
        return 0 if self._pacer.has_deferred_records else max(self.next_seq - self.end_offsets.get(self.log_id, 0), 0)

    @property
    def stale_thread_count(self) -> int:
        return self._materializer.stale_thread_count

    @property
    def backlog(self) -> int:
        """The number of acknowledged records and stale threads that some query does not reflect yet."""
        unflushed_count = self.next_seq - self._spool.first_seq
        if not self._is_started:
            return max(unflushed_count, 1)
        local_lag = max(self.next_seq - self.get_materialized_offset(self.log_id), unflushed_count)
        remote_lag = sum(lag for log_id, lag in self._materializer.lag.items() if log_id != self.log_id)
        return local_lag + remote_lag + self.stale_thread_count + sum(get_count() for get_count in self.backlog_sources)
