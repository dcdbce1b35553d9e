"""Queries that locate threads, traces and spans in closed volumes, and read those volumes."""

import polars as pl

from threadledger.processors.derivation.derive import Frames
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import build_in_predicate, format_literals
from threadledger.storage.queries import derived_rows
from threadledger.storage.queries.filters import ThreadFilter

_TENANT_AS_STRING = pl.col("tenant").cast(pl.String)


def get_max_timestamp_ns(client: ClickHouseClient) -> int:
    return int(client.query_frame("SELECT toUnixTimestamp64Nano(max(latest)) FROM volumes").item())


def list_closed_volumes(client: ClickHouseClient, volume_filter: ThreadFilter) -> list[int]:
    """Return the closed volumes that have a matching row in `volumes`."""
    return _list_closed_volumes(client, volume_filter.to_sql())


def list_closed_volumes_by_thread(client: ClickHouseClient, thread_filter: ThreadFilter) -> list[int]:
    """Return the closed volumes of the threads that have a matching row in `threads`."""
    threads_sql = f"SELECT tenant, thread_id FROM threads FINAL WHERE {thread_filter.to_sql()}"
    return _list_closed_volumes(client, f"(tenant, thread_id) IN ({threads_sql})")


def _list_closed_volumes(client: ClickHouseClient, predicate: str) -> list[int]:
    sql = f"SELECT DISTINCT volume FROM volumes FINAL WHERE volume != 0 AND ({predicate}) ORDER BY volume"
    return client.query_frame(sql)["volume"].to_list()


def load_volume(client: ClickHouseClient, volume: int) -> Frames:
    threads = derived_rows.read_rows(client, "volumes", f"volume = {volume}")
    return derived_rows.load_thread_rows(client, threads, trust_counts=False, volume=volume)


def read_volume_rows(client: ClickHouseClient, threads: pl.DataFrame) -> pl.DataFrame:
    return derived_rows.read_rows(client, "volumes", build_in_predicate(threads))


def read_thread_sort_keys(client: ClickHouseClient, threads: pl.DataFrame) -> pl.DataFrame:
    """Return `opened` of each of `threads`, and its count of `volumes`, which is 0 if it was never split."""
    sql = f"SELECT tenant, thread_id, opened, volumes FROM threads FINAL WHERE {build_in_predicate(threads)}"
    return client.query_frame(sql).with_columns(_TENANT_AS_STRING)


def locate_traces(client: ClickHouseClient, traces: pl.DataFrame) -> pl.DataFrame:
    """Return each volume, open or closed, with records of `traces`, and the spans that it needs from other volumes."""
    return client.query_frame(
        "SELECT tenant, trace_id, volume, min(opened) AS min_opened, max(opened) AS max_opened,"
        " groupArrayArray(needs) AS external_ancestor_id"
        f" FROM traces FINAL WHERE {build_in_predicate(traces.unique())} GROUP BY tenant, trace_id, volume"
    ).with_columns(_TENANT_AS_STRING)


def locate_spans(client: ClickHouseClient, trace_locations: pl.DataFrame, spans: pl.DataFrame) -> pl.DataFrame:
    """Return the volume and pointer of `spans` within rows of `locate_traces`. Replaced rows may be included."""
    span_ids = spans.join(trace_locations, ["tenant", "trace_id"], "semi")["span_id"].unique()
    predicate = "0"
    if len(span_ids):
        predicate = (
            f"tenant IN ({format_literals(trace_locations['tenant'].unique())})"
            f" AND span_id IN ({format_literals(span_ids)})"
            f" AND opened BETWEEN {min(trace_locations['min_opened'])} AND {max(trace_locations['max_opened'])}"
        )
    rows = client.query_frame(
        "SELECT tenant, trace_id, span_id, parent_span_id, toBool(counted OR tool_calls) AS has_usage, volume, log_id,"
        f" seq FROM spans WHERE {predicate}"
    ).cast({"tenant": pl.String, "log_id": pl.String})
    return rows.join(spans, spans.columns, "semi").join(trace_locations, ["tenant", "trace_id", "volume"], "semi")


def list_span_keys(client: ClickHouseClient, threads: pl.DataFrame, volume: int) -> pl.DataFrame:
    sort_keys_sql = f"SELECT tenant, opened, thread_id FROM threads FINAL WHERE {build_in_predicate(threads)}"
    in_threads = f"(tenant, opened, thread_id) IN ({sort_keys_sql})"
    predicate = derived_rows.build_volume_predicate("spans", in_threads, volume)
    sql = f"SELECT tenant, trace_id, span_id FROM spans FINAL WHERE {predicate}"
    return client.query_frame(sql).with_columns(_TENANT_AS_STRING)


def find_single_volume_threads(client: ClickHouseClient, threads: pl.DataFrame) -> pl.DataFrame:
    """Return those of `threads` that are entirely in one closed volume, with `only_volume` and `event_count`."""
    return client.query_frame(
        "SELECT tenant, thread_id, any(volume) AS only_volume, sum(events) AS event_count FROM volumes FINAL"
        f" WHERE {build_in_predicate(threads)} GROUP BY tenant, thread_id HAVING count() = 1 AND only_volume != 0"
    ).with_columns(_TENANT_AS_STRING)


def find_volumes_containing(client: ClickHouseClient, table: str, keys: pl.DataFrame) -> list[int]:
    """Return the volumes with a row in `table` that matches a row of `keys`, whose columns include `tenant`."""
    if keys.is_empty():
        return []
    sort_keys_sql = f"SELECT tenant, opened FROM volumes WHERE {build_in_predicate(keys[['tenant']].unique())}"
    predicate = f"(tenant, opened) IN ({sort_keys_sql}) AND {build_in_predicate(keys)}"
    return client.query_frame(f"SELECT DISTINCT volume FROM {table} FINAL WHERE {predicate}")["volume"].to_list()
