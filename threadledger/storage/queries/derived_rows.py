"""Queries that read derived rows back for the materializer. Those with a `predicate` are for this package only."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import polars as pl

from threadledger.processors.derivation import aggregates
from threadledger.processors.derivation.derive import COLUMNS, EMPTY_FRAMES, Frames, concat_frames
from threadledger.processors.derivation.schema import build_compact_frame, build_empty_frame, conform_frame
from threadledger.processors.derivation.span_fields import MODEL_OPERATIONS
from threadledger.records import arrays
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import (
    build_in_predicate,
    format_literal,
    format_literals,
    format_timestamp,
)
from threadledger.storage.clickhouse.settings import BULK_READ_SETTINGS
from threadledger.storage.queries.filters import ThreadFilter, UnassignedEventFilter
from threadledger.storage.schema.derived_tables import RECORD_TABLES, TABLE_COLUMNS
from threadledger.storage.schema.progress import Progress

_HAS_THREAD_KEY = "tenant = {tenant:String} AND thread_id = {thread_id:String}"
IN_THREAD = f"{_HAS_THREAD_KEY} AND opened = (SELECT max(opened) FROM threads FINAL WHERE {_HAS_THREAD_KEY})"
"""Matches one thread's rows by the sort key. Its parameters are `tenant` and `thread_id`."""

IN_TRACE = (
    "tenant = {tenant:String} AND trace_id = unhex({trace_id:String}) AND (opened, thread_id) IN (SELECT opened,"
    " thread_id FROM traces FINAL WHERE tenant = {tenant:String} AND trace_id = unhex({trace_id:String}))"
)
"""Matches one trace's rows in `spans` or `events`. Its parameters are `tenant` and `trace_id`, in hex."""

IS_FAILED_CALL = f"(error AND own_operation IN ({format_literals(MODEL_OPERATIONS)}))"
IS_CALL = f"(call_key != 0 OR response_id != '' OR {IS_FAILED_CALL})"

THREAD_CHILD_TABLES = ("spans", *aggregates.COUNTED_TABLES)
"""The tables whose row count for each thread is a column of `threads`."""

_THREAD_ORDER = ["opened", "tenant", "thread_id"]
_KEY_PAGE_SIZE = 250_000
_THREAD_PAGE_SIZE = 50_000
_OPENED_BUCKET_NS = 10 * 10**9


def read_rows(client: ClickHouseClient, table: str, predicate: str = "1") -> pl.DataFrame:
    """Return the current rows of `table`, with the types that the processors produce."""
    columns = TABLE_COLUMNS[table]
    column_list = ", ".join(f"`{name}`" for name in columns)
    rows = client.query_arrow(f"SELECT {column_list} FROM {table} FINAL WHERE {predicate}", settings=BULK_READ_SETTINGS)
    if not rows.num_rows:
        return build_empty_frame(columns)
    return conform_frame(
        build_compact_frame(arrays.to_series(arrays.combine_chunks(rows[name]), name) for name in columns), columns
    )


def count_rows(client: ClickHouseClient, table: str, predicate: str) -> int:
    return int(client.query_frame(f"SELECT count() FROM {table} FINAL WHERE {predicate}").item())


def get_max_version(client: ClickHouseClient, tables: Iterable[str] = ("progress",)) -> int:
    maxima = " UNION ALL ".join(f"SELECT max(version) AS max_version FROM {table}" for table in tables)
    return int(client.query_frame(f"SELECT max(max_version) FROM ({maxima})").item())


def read_progress_rows(client: ClickHouseClient) -> dict[str, int]:
    return dict(read_rows(client, "progress").iter_rows())


def load_progress(client: ClickHouseClient) -> Progress:
    return Progress.from_rows(read_progress_rows(client))


def read_threads(client: ClickHouseClient, keys: pl.DataFrame) -> pl.DataFrame:
    return read_rows(client, "threads", build_in_predicate(keys))


def count_threads(client: ClickHouseClient, thread_filter: ThreadFilter) -> int:
    return count_rows(client, "threads", thread_filter.to_sql())


def read_open_volumes(client: ClickHouseClient, keys: pl.DataFrame) -> tuple[pl.DataFrame, int | None]:
    """Return the rows of the threads in `keys` without their closed volumes, and `volume` for `load_thread_rows`."""
    threads = read_threads(client, keys)
    if (split_threads := threads.filter(pl.col("volumes") > 0)).is_empty():
        return threads, None
    predicate = f"{build_in_predicate(split_threads['tenant', 'thread_id'])} AND volume = 0"
    return concat_frames([threads.filter(pl.col("volumes") == 0), read_rows(client, "volumes", predicate)]), 0


def load_thread_rows(
    client: ClickHouseClient, threads: pl.DataFrame, trust_counts: bool, volume: int | None = None
) -> Frames:
    """Return `threads` with their rows in the other tables, optionally of one `volume` only.

    With `trust_counts`, a table is not queried for the threads whose row count for it is 0.
    """
    frames = EMPTY_FRAMES | {"threads": threads}
    for table in THREAD_CHILD_TABLES:
        parents = threads.filter(pl.col(table) > 0) if trust_counts else threads
        if parents.height:
            predicate = build_in_predicate(parents.select("tenant", "opened", "thread_id"))
            if volume is not None:
                predicate = build_volume_predicate(table, predicate, volume)
            frames[table] = read_rows(client, table, predicate)
    return frames | {"traces": conform_frame(aggregates.build_trace_index(frames), COLUMNS["traces"])}


def build_volume_predicate(table: str, predicate: str, volume: int) -> str:
    """Restrict `predicate` to `volume`. A subquery on `seq` avoids reading the other columns of other volumes."""
    predicate += f" AND volume = {volume}"
    if table not in RECORD_TABLES:
        return predicate
    return f"{predicate} AND seq IN (SELECT seq FROM {table} {'' if volume else 'FINAL'} WHERE {predicate})"


def iter_thread_pages(client: ClickHouseClient, thread_filter: ThreadFilter, page_size: int) -> Iterator[pl.DataFrame]:
    """Yield the keys and record counts of the matching threads, ordered by `opened` so that their rows are adjacent."""
    after_cursor = "1"
    while True:
        page = client.query_frame(
            "SELECT opened, tenant, thread_id, spans + events AS record_count FROM threads FINAL"
            f" WHERE ({thread_filter.to_sql()}) AND {after_cursor} ORDER BY opened, tenant, thread_id LIMIT {page_size}"
        )
        if page.is_empty():
            return
        yield page
        after_cursor = f"(opened, tenant, thread_id) > {format_literal(page[_THREAD_ORDER].row(-1))}"


def iter_thread_batches(
    client: ClickHouseClient, thread_filter: ThreadFilter, batch_record_count: int
) -> Iterator[pl.DataFrame]:
    """Yield the keys of the matching threads, in batches of about `batch_record_count` records."""
    batch_index = pl.col("record_count").clip(1).cum_sum() // batch_record_count
    for page in iter_thread_pages(client, thread_filter, _THREAD_PAGE_SIZE):
        yield from page.with_columns(batch_index=batch_index).partition_by("batch_index", include_key=False)


def read_thread_range(client: ClickHouseClient, threads: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `threads` from the first to the last of these keys, which are ordered by `opened`."""
    return read_rows(client, "threads", _build_thread_range_predicate(threads)).sort(_THREAD_ORDER)


def list_tables_in_range(client: ClickHouseClient, threads: pl.DataFrame) -> list[str]:
    """Return the tables that have rows in the range of `threads`, regardless of the counts in the threads' rows."""
    predicate = f"{_build_thread_range_predicate(threads)} AND thread_id != ''"
    selects = (f"(SELECT '{table}' FROM {table} WHERE {predicate} LIMIT 1)" for table in THREAD_CHILD_TABLES)
    return client.query_frame(" UNION ALL ".join(selects)).to_series().to_list()


def load_range_rows(client: ClickHouseClient, threads: pl.DataFrame, tables: Sequence[str]) -> Frames:
    """Return `threads`, which are consecutive in the order of `opened`, with their rows in `tables`."""
    predicate = f"{_build_thread_range_predicate(threads)} AND thread_id != ''"
    return EMPTY_FRAMES | {"threads": threads} | {table: read_rows(client, table, predicate) for table in tables}


def _build_thread_range_predicate(threads: pl.DataFrame) -> str:
    first, last = (threads[_THREAD_ORDER].row(index) for index in (0, -1))
    return (
        f"tenant IN ({format_literals(threads['tenant'].unique())}) AND opened BETWEEN {first[0]} AND {last[0]}"
        f" AND (opened > {first[0]} OR (tenant, thread_id) >= {format_literal(first[1:])})"
        f" AND (opened < {last[0]} OR (tenant, thread_id) <= {format_literal(last[1:])})"
    )


def list_shared_trace_ids(client: ClickHouseClient, limit: int) -> pl.Series:
    """Return the ids of the traces that have records in more than one thread or volume."""
    sql = f"SELECT trace_id FROM traces FINAL GROUP BY tenant, trace_id HAVING count() > 1 LIMIT {limit}"
    return client.query_frame(sql, settings={"optimize_aggregation_in_order": 1})["trace_id"]


def find_threads_by_trace(client: ClickHouseClient, traces: pl.DataFrame) -> pl.DataFrame:
    """Return the threads whose open volume has records of `traces`."""
    predicate = f"{build_in_predicate(traces)} AND volume = 0"
    return client.query_frame(f"SELECT DISTINCT tenant, thread_id FROM traces FINAL WHERE {predicate}")


def read_usage_hours(client: ClickHouseClient, keys: pl.DataFrame) -> pl.DataFrame:
    """Return all rows of `usage_hours` for the pairs of `tenant` and `hour` in `keys`."""
    tenants, hours = format_literals(keys["tenant"].unique()), ",".join(map(format_timestamp, keys["hour"].unique()))
    rows = read_rows(client, "usage_hours", f"tenant IN ({tenants}) AND hour IN ({hours})")
    return rows.join(keys, on=["tenant", "hour"], how="semi")


def list_call_scopes(client: ClickHouseClient) -> set[tuple[str, str]]:
    """Return each pair of a tenant and an instrumentation scope that has reported a model call to it."""
    return set(client.query_frame(f"SELECT DISTINCT tenant, scope FROM spans WHERE {IS_CALL}").iter_rows())


def iter_key_pages(
    client: ClickHouseClient, table: str, id_column: str, *, only_closed_volumes: bool = False
) -> Iterator[pl.DataFrame]:
    """Yield `tenant` and `id_column`, the prefix of the sort key of `table`, of all rows including replaced ones."""
    predicate, after_cursor = "volume != 0" if only_closed_volumes else "1", "1"
    while True:
        page = client.query_frame(
            f"SELECT tenant, {id_column} FROM {table} WHERE {predicate} AND ({after_cursor})"
            f" ORDER BY tenant, {id_column} LIMIT {_KEY_PAGE_SIZE}"
        )
        yield page
        if page.height < _KEY_PAGE_SIZE:
            return
        last_tenant, last_id = map(format_literal, page.row(-1))
        after_cursor = f"tenant > {last_tenant} OR (tenant = {last_tenant} AND {id_column} > {last_id})"


def read_unassigned_events(client: ClickHouseClient, event_filter: UnassignedEventFilter) -> pl.DataFrame:
    return read_rows(client, "events", event_filter.to_sql())


def list_unassigned_event_pointers(client: ClickHouseClient, event_filter: UnassignedEventFilter) -> pl.DataFrame:
    return client.query_frame(f"SELECT DISTINCT log_id, seq FROM events FINAL WHERE {event_filter.to_sql()}")


def split_event_filter(
    client: ClickHouseClient, event_filter: UnassignedEventFilter, target_row_count: int
) -> list[UnassignedEventFilter]:
    """Split `event_filter` into ranges of `opened` that each match about `target_row_count` rows."""
    buckets = client.query_frame(
        "SELECT min(opened) AS min_opened, max(opened) AS max_opened, count() AS row_count FROM events FINAL"
        f" WHERE {event_filter.to_sql()} GROUP BY intDiv(opened, {_OPENED_BUCKET_NS}) ORDER BY min_opened"
    )
    ranges = buckets.group_by(pl.col("row_count").cum_sum() // target_row_count).agg(
        pl.col("min_opened").min(), pl.col("max_opened").max()
    )
    return [
        replace(event_filter, opened_range=(min_opened, max_opened + 1))
        for min_opened, max_opened in ranges["min_opened", "max_opened"].iter_rows()
    ]
