"""Checks that the derived tables match a derivation from the records. Verification and evidence export use it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import polars as pl

from threadledger.pipeline.materializer import row_comparison
from threadledger.pipeline.materializer.deriver import Deriver
from threadledger.pipeline.materializer.materializer import Materializer
from threadledger.pipeline.materializer.row_comparison import RowDifference
from threadledger.pipeline.materializer.row_keys import ThreadKeys, to_thread_key_frame
from threadledger.pipeline.materializer.sequential_scan import scan_threads
from threadledger.storage.queries import consistency, derived_rows, volumes
from threadledger.storage.queries.filters import ThreadFilter

_LOCKED_BATCH_RECORDS = 20_000


class ConsistencyChecker:
    def __init__(self, materializer: Materializer) -> None:
        self._materializer, self._writer, self._client = materializer, materializer.writer, materializer.writer.client

    def find_differences(
        self, threads: ThreadKeys | None = None, since_ns: int | None = None, until_ns: int | None = None
    ) -> Iterator[RowDifference]:
        """Yield the differences in `threads`, or in all threads, that received records in [since_ns, until_ns).

        Without any argument, also check the invariants that span entire tables.
        """
        self._writer.require_coordinator()
        self._materializer.drain()
        keys = None if threads is None else to_thread_key_frame(threads)
        thread_filter = ThreadFilter(keys=keys, updated_since_ns=since_ns, opened_before_ns=until_ns)
        if keys is not None:
            yield from self._check_by_lookup(thread_filter)
        else:
            yield from self._check_by_scan(since_ns, until_ns)
            if since_ns is not None:  # the scan omits the threads that were opened earlier and updated since
                opened_before_ns = since_ns if until_ns is None else min(since_ns, until_ns)
                yield from self._check_by_lookup(replace(thread_filter, opened_before_ns=opened_before_ns))
        yield from self._check_closed_volumes(replace(thread_filter, only_split=True))
        if keys is None and since_ns is None and until_ns is None:
            with self._writer.acquire():
                differences = list(self._check_table_invariants())
            yield from differences

    def _check_by_scan(self, since_ns: int | None, until_ns: int | None) -> Iterator[RowDifference]:
        with self._writer.acquire():
            version, deriver = self._writer.version, self._create_deriver()
        for threads, differences in scan_threads(deriver, since_ns, until_ns):
            may_have_raced = self._writer.version != version or self._materializer.stale_thread_count
            yield from self._check_open_volumes(threads) if differences and may_have_raced else differences

    def _check_by_lookup(self, thread_filter: ThreadFilter) -> Iterator[RowDifference]:
        for threads in derived_rows.iter_thread_batches(self._client, thread_filter, _LOCKED_BATCH_RECORDS):
            yield from self._check_open_volumes(threads)

    def _check_open_volumes(self, threads: pl.DataFrame) -> list[RowDifference]:
        create_working_set = self._writer.create_uncached_working_set
        return self._run_locked(
            lambda deriver: row_comparison.compare_open_volumes(deriver, create_working_set, threads)
        )

    def _check_closed_volumes(self, thread_filter: ThreadFilter) -> Iterator[RowDifference]:
        for threads in derived_rows.iter_thread_batches(self._client, thread_filter, _LOCKED_BATCH_RECORDS):
            with self._writer.pause():
                differences = row_comparison.compare_volume_sums(self._client, threads)
            yield from differences
        for volume in volumes.list_closed_volumes_by_thread(self._client, thread_filter):
            yield from self._run_locked(partial(row_comparison.compare_closed_volume, volume=volume))

    def _check_table_invariants(self) -> Iterator[RowDifference]:
        """Yield the differences that no single thread's rows reveal. The caller holds the writer's lock."""
        client, progress = self._client, self._writer.progress
        for table in derived_rows.THREAD_CHILD_TABLES:
            for tenant, thread_id in consistency.find_miscounted_threads(client, table).iter_rows():
                yield RowDifference(table, tenant, thread_id, "the row count does not match the thread's row")
        for tenant, thread_id in consistency.find_trace_index_mismatches(client).iter_rows():
            yield RowDifference("traces", tenant, thread_id, "the trace index does not match the thread's spans")
        for tenant, thread_id in consistency.find_orphan_volume_rows(client).iter_rows():
            yield RowDifference("volumes", tenant, thread_id, "the thread has a volume row, but was never split")
        for row in consistency.find_usage_hour_mismatches(client).iter_rows(named=True):
            detail = f"the sums for {row['hour']:%Y-%m-%d %H:00} do not match the spans"
            yield RowDifference("usage_hours", row["tenant"], "", detail)
        offsets = {log_id: progress.offsets.get(log_id, 0) for log_id in self._materializer.end_offsets}
        for log_id in sorted({*offsets, *consistency.list_referenced_log_ids(client)}):
            for seq, surplus in consistency.find_miscounted_records(client, log_id, offsets.get(log_id, 0)).iter_rows():
                detail = f"record {seq} of log {log_id} has too {'many' if surplus > 0 else 'few'} rows"
                yield RowDifference("spans", "", "", detail)
        if derived_rows.read_progress_rows(client) != progress.to_rows():
            yield RowDifference("progress", "", "", "the stored offsets or hashes do not match the materializer's")
        yield from row_comparison.compare_unassigned_events(self._create_deriver())

    def _run_locked(self, compare: Callable[[Deriver], list[RowDifference]]) -> list[RowDifference]:
        """Call `compare` while no commit can happen and all rows are under the current configuration."""
        with self._writer.acquire():
            self._materializer.finish_backfill()
            return compare(self._create_deriver())

    def _create_deriver(self) -> Deriver:
        return self._writer.create_deriver(self._materializer.config)
