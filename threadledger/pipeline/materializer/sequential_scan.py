"""Checks threads in their order on disk, which is several times faster than looking each one up."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import polars as pl

from threadledger.pipeline.materializer.deriver import Deriver
from threadledger.pipeline.materializer.row_comparison import RowDifference, compare_open_volumes
from threadledger.pipeline.materializer.row_keys import THREAD_KEY, TRACE_KEY
from threadledger.pipeline.materializer.working_set import WorkingSet
from threadledger.processors.derivation.derive import Frames, concat_frames
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import derived_rows
from threadledger.storage.queries.filters import ThreadFilter

SCAN_BATCH_RECORDS = 35_000
_THREAD_PAGE_SIZE = 100_000
_CONCURRENCY = 2
_MAX_SHARED_TRACES = 2_000_000

type _ScanResult = tuple[pl.DataFrame, list[RowDifference]]


class _PreloadedWorkingSet(WorkingSet):
    """Starts from `frames`, and looks up only the traces in `shared_trace_ids`, unless that list is truncated."""

    def __init__(
        self, client: ClickHouseClient, call_scopes: set[tuple[str, str]], shared_trace_ids: pl.Series, frames: Frames
    ) -> None:
        super().__init__(client, set(call_scopes), None)
        self._shared_trace_ids = shared_trace_ids
        self._visit_keys(frames["threads"][THREAD_KEY])
        self.frames = frames

    def add_linked_threads(self) -> None:
        traces = concat_frames([self.frames["spans"][TRACE_KEY], self.frames["events"][TRACE_KEY]])
        self.add_threads(self._find_linked_threads(traces, self.frames["spans"]))

    def _find_threads_by_trace(self, traces: pl.DataFrame) -> list[pl.DataFrame]:
        if len(self._shared_trace_ids) < _MAX_SHARED_TRACES:
            traces = traces.filter(pl.col("trace_id").is_in(self._shared_trace_ids.implode()))
        return super()._find_threads_by_trace(traces)


def scan_threads(deriver: Deriver, since_ns: int | None, until_ns: int | None) -> Iterator[_ScanResult]:
    """Yield batches of the threads whose first record arrived in [since_ns, until_ns), each with its differences.

    The scan does not block the materializer, so a difference may be caused by a concurrent commit.
    """
    client = deriver.client
    call_scopes = derived_rows.list_call_scopes(client)
    shared_trace_ids = derived_rows.list_shared_trace_ids(client, _MAX_SHARED_TRACES)

    def check_batch(threads: pl.DataFrame, tables: list[str]) -> _ScanResult:
        def create_working_set() -> WorkingSet:
            if threads["volumes"].max():
                return WorkingSet(client, set(call_scopes), None)
            frames = derived_rows.load_range_rows(client, threads, tables)
            (working_set := _PreloadedWorkingSet(client, call_scopes, shared_trace_ids, frames)).add_linked_threads()
            return working_set

        return threads, compare_open_volumes(deriver, create_working_set, threads)

    futures: deque[Future[_ScanResult]] = deque()
    thread_filter = ThreadFilter(opened_since_ns=since_ns, opened_before_ns=until_ns)
    with ThreadPoolExecutor(_CONCURRENCY, "sequential-scan") as executor:
        for threads, tables in _iter_batches(client, thread_filter):
            futures.append(executor.submit(check_batch, threads, tables))
            if len(futures) > _CONCURRENCY:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)


def _iter_batches(client: ClickHouseClient, thread_filter: ThreadFilter) -> Iterator[tuple[pl.DataFrame, list[str]]]:
    """Yield the rows of consecutive threads, and the tables in which they may have rows."""
    batch_index = (pl.col("spans") + pl.col("events")).clip(1, SCAN_BATCH_RECORDS).cum_sum() // SCAN_BATCH_RECORDS
    for page in derived_rows.iter_thread_pages(client, thread_filter, _THREAD_PAGE_SIZE):
        threads = derived_rows.read_thread_range(client, page).with_columns(batch_index=batch_index)
        tables = derived_rows.list_tables_in_range(client, page)
        yield from ((batch, tables) for batch in threads.partition_by("batch_index", include_key=False))
        if page.height < _THREAD_PAGE_SIZE:
            return
