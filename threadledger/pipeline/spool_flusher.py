"""Inserts closed spool segments into ClickHouse, and releases each one once it is durable there."""

import hashlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from threadledger.common import metrics
from threadledger.common.bisection import bisect_on_failure
from threadledger.common.worker import Worker
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.flush_pacing import FlushPacer
from threadledger.pipeline.ingest_config import IngestConfig
from threadledger.pipeline.materializer.materializer import HIGH_LOAD_RECORD_COUNT, Materializer
from threadledger.processors.derivation import attribute_parts
from threadledger.processors.derivation.span_fields import AttributeMapping, extract_thread_ids
from threadledger.records import arrays, leaf, packing
from threadledger.records.arrays import Array
from threadledger.records.attested.log import RecordsSetAside
from threadledger.records.batch import PART_PREFIX, Batch
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.errors import ClickHouseError
from threadledger.storage.local.spool import Segment, Spool, read_segment
from threadledger.storage.queries import records

log = logging.getLogger(__name__)

UNREADABLE_RECORD_LEAF = hashlib.sha256(b"\x00").digest()  # the leaf hash of an empty entry
MAX_REJECTED_INSERTS = 64
_MIN_CONTENT_BYTES_PER_RECORD = 100
# Each insert has a fixed cost and creates a part, so records accumulate between inserts, and longer under high load.
FLUSH_INTERVAL_SECONDS, HIGH_LOAD_INTERVAL_SECONDS, _MIN_INTERVAL_SECONDS = 0.5, 0.8, 0.1

FlushListener = Callable[[str, int, bytes, bool], None]
"""Receives a log id, a first sequence number, the leaf hashes from there on, and whether their records were stored."""


def _compute_locality_hashes(batch: Batch, packed: pa.Table, mapping: AttributeMapping) -> pa.Array:
    """Return a sort key that is equal within a thread, as far as `batch` shows. It is 0 if there is little content."""
    if packed["content"].nbytes < _MIN_CONTENT_BYTES_PER_RECORD * len(batch):
        return pa.array(np.zeros(len(batch), np.uint16))
    ids = pl.DataFrame([extract_thread_ids(batch, mapping), batch.get_series("trace_id")])
    thread_id = pl.col("own_thread_id").replace("", None).max().over("trace_id").cast(pl.Binary)
    return pa.array(ids.select(thread_id.fill_null(pl.col("trace_id")).hash()).to_series().to_numpy().astype(np.uint16))


class SpoolFlusher:
    def __init__(
        self,
        spool: Spool,
        client: ClickHouseClient,
        materializer: Materializer,
        pacer: FlushPacer,
        ingest_config: IngestConfig,
        set_aside_directory: Path,
        audit_log: AuditLog,
    ) -> None:
        self.listeners: list[FlushListener] = []
        self.filters: list[Callable[[pa.Table], pa.Table]] = []
        """Each can rewrite the packed records before the insert. Their leaf hashes are already computed."""
        self.worker = Worker("shipping", self._run_step)
        self._spool, self._client, self._materializer, self._pacer = spool, client, materializer, pacer
        self._ingest_config, self._set_aside_directory, self._audit_log = ingest_config, set_aside_directory, audit_log
        self._lock = threading.RLock()
        self._last_flush_time, self._observed_end_seq, self._requested_end_seq = 0.0, 0, 0

    def pause(self) -> AbstractContextManager[object]:
        """Return a context manager in which no other thread flushes."""
        return self._lock

    def flush(self) -> None:
        """Return once all records that were acknowledged before the call are in ClickHouse."""
        end_seq = self._spool.next_seq
        while self._spool.first_seq < end_seq:
            self._flush_oldest_segment()

    def request_flush(self) -> None:
        """Make the worker flush all acknowledged records without waiting for a full batch. Does not block."""
        self._requested_end_seq = self._spool.next_seq
        self.worker.wake()

    def _run_step(self) -> float | None:
        previous_end_seq, self._observed_end_seq = self._observed_end_seq, self._spool.next_seq
        if self._observed_end_seq <= self._spool.first_seq:
            return None
        delay_seconds = self._compute_delay(self._observed_end_seq, has_grown=self._observed_end_seq > previous_end_seq)
        if delay_seconds > 0 and not self._spool.has_closed_segment:
            return min(delay_seconds, _MIN_INTERVAL_SECONDS)
        self._last_flush_time = time.monotonic()
        self._materializer.wait_for_capacity()
        self._flush_oldest_segment()
        return 0

    def _compute_delay(self, end_seq: int, *, has_grown: bool) -> float:
        first_seq, is_requested = self._spool.first_seq, self._requested_end_seq == end_seq
        interval_seconds = _MIN_INTERVAL_SECONDS if is_requested else FLUSH_INTERVAL_SECONDS
        if has_grown and end_seq - first_seq >= HIGH_LOAD_RECORD_COUNT:
            interval_seconds = HIGH_LOAD_INTERVAL_SECONDS
        delay_seconds = self._last_flush_time + interval_seconds - time.monotonic()
        if delay_seconds > 0 or is_requested:
            return delay_seconds
        return self._pacer.compute_delay(
            self._last_flush_time, self._materializer.last_batch_seconds, first_seq, end_seq
        )

    def _flush_oldest_segment(self) -> None:
        with self._lock:
            if segment := self._spool.get_oldest_segment():
                self._flush_segment(segment)

    def _flush_segment(self, segment: Segment) -> None:
        contents, mapping = read_segment(segment), self._ingest_config.mapping
        batch = attribute_parts.add_lifted_attributes(Batch.concat(contents.batches))
        packed = unfiltered = packing.pack_batch(
            batch, partial(attribute_parts.get_part, mapping=mapping), segment.seed
        )
        leaf_hashes = leaf.compute_leaf_hashes(packed)
        for apply_filter in self.filters:
            packed = apply_filter(packed)
        if packed is not unfiltered or any(map(PART_PREFIX.match, batch.key_names)):
            batch = packing.unpack_batch(packed)

        locality_hashes = _compute_locality_hashes(batch, packed, mapping)
        rows = packed.append_column("leaf", leaf_hashes).append_column("near", locality_hashes)
        may_be_stored, segment.may_be_flushed = segment.may_be_flushed, True
        is_inserted, insert_error = self._insert_rows(rows, may_be_stored)

        # These arrays also cover the sequence numbers that a corrupt segment has lost.
        indexes = np.asarray(batch.get_column("seq")) - segment.first_seq
        leaves = np.full(contents.end_seq - segment.first_seq, UNREADABLE_RECORD_LEAF, "V32")
        leaves[indexes] = arrays.fixed_binary_to_numpy(leaf_hashes)
        is_stored = np.zeros(len(leaves), bool)
        is_stored[indexes[is_inserted]] = True
        reason = "the spool file is damaged" if contents.is_corrupt else insert_error
        self._report_ranges(segment, leaves, is_stored, reason)
        stored_batch = batch if is_stored.all() else None
        self._materializer.notify_flushed(self._spool.log_id, segment.first_seq, contents.end_seq, stored_batch)
        self._spool.release(segment, self._set_aside_directory / segment.path.name if reason else None)

    def _insert_rows(self, rows: pa.Table, may_be_stored: bool) -> tuple[Array, str]:
        """Return a mask of the inserted `rows`, and the last permanent error, if ClickHouse rejected any."""
        errors: list[str] = []

        def try_insert(indexes: Sequence[int]) -> bool:
            try:
                records.insert_records(
                    self._client, rows.slice(indexes[0], len(indexes)), may_be_stored or bool(errors)
                )
            except ClickHouseError as error:
                if not error.is_permanent:
                    raise
                errors.append(str(error))
                return False
            return True

        is_inserted = np.zeros(rows.num_rows, bool)
        for indexes, has_succeeded in bisect_on_failure(range(rows.num_rows), try_insert, MAX_REJECTED_INSERTS):
            is_inserted[indexes[0] : indexes[-1] + 1] = has_succeeded
        return is_inserted, errors[-1] if errors else ""

    def _report_ranges(self, segment: Segment, leaves: Array, is_stored: Array, reason: str) -> None:
        """Pass each run of stored or of unstored records to the listeners, and attest the unstored runs."""
        boundaries = [0, *(np.flatnonzero(np.diff(is_stored)) + 1).tolist(), len(is_stored)]
        for start, end in itertools.pairwise(boundaries):
            first_seq = segment.first_seq + start
            if not is_stored[start]:
                self._report_set_aside(segment, first_seq, end - start, reason)
            for listener in self.listeners:
                listener(self._spool.log_id, first_seq, leaves[start:end].tobytes(), bool(is_stored[start]))
        if reason and is_stored.all():
            self._report_set_aside(segment, segment.first_seq + len(is_stored), 0, reason)

    def _report_set_aside(self, segment: Segment, first_seq: int, count: int, reason: str) -> None:
        path = self._set_aside_directory / segment.path.name
        log.error("%d records from number %d are set aside in %s: %s", count, first_seq, path, reason)
        metrics.SET_ASIDE.inc(count)
        self._audit_log.append(
            RecordsSetAside(log_id=self._spool.log_id, first_seq=first_seq, count=count, reason=reason)
        )
