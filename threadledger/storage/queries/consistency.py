"""Checks across entire derived tables, for rows that no thread accounts for. The comparisons run in ClickHouse."""

import polars as pl

from threadledger.processors.derivation import aggregates
from threadledger.records.batch import EMPTY_TRACE_ID
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import build_in_predicate, format_literal
from threadledger.storage.schema.base_tables import BLOCK_SIZE

MAX_RESULT_ROWS = 100
_MAX_INSPECTED_BLOCKS = 10
_SPILL_SETTINGS = {"max_bytes_before_external_group_by": 256 * 2**20, "max_threads": 2}


def build_record_rows_sql(columns: str, predicate: str) -> str:
    """Return a query for the one derived row that represents each record: its span, or its first event."""
    return (
        f"SELECT {columns} FROM spans FINAL WHERE {predicate}"
        f" UNION ALL SELECT {columns} FROM events FINAL WHERE position = 0 AND {predicate}"
    )


def find_miscounted_threads(client: ClickHouseClient, table: str) -> pl.DataFrame:
    """Return the threads whose rows in `table` disagree with the count or `opened` in their row of `threads`."""
    predicate = "thread_id != ''" if table == "events" else "1"
    return client.query_frame(
        f"SELECT tenant, thread_id FROM (SELECT tenant, opened, thread_id, 1 AS delta FROM {table} FINAL"
        f" WHERE {predicate}"
        f" UNION ALL SELECT tenant, opened, thread_id, -`{table}` FROM threads FINAL WHERE `{table}` != 0)"
        f" GROUP BY tenant, opened, thread_id HAVING sum(delta) != 0 LIMIT {MAX_RESULT_ROWS}",
        settings=_SPILL_SETTINGS,
    )


def find_trace_index_mismatches(client: ClickHouseClient) -> pl.DataFrame:
    """Return the threads with a trace that is only in `traces`, or only in `spans` and `events`."""
    key = "tenant, thread_id, opened, volume, trace_id"
    return client.query_frame(
        f"SELECT tenant, thread_id FROM (SELECT {key}, 1 AS source_bit FROM traces FINAL"
        f" UNION ALL SELECT {key}, 2 FROM spans FINAL"
        f" UNION ALL SELECT {key}, 2 FROM events FINAL WHERE trace_id != {format_literal(EMPTY_TRACE_ID)})"
        f" GROUP BY {key} HAVING groupBitOr(source_bit) != 3 LIMIT {MAX_RESULT_ROWS}",
        settings=_SPILL_SETTINGS,
    )


def find_orphan_volume_rows(client: ClickHouseClient) -> pl.DataFrame:
    return client.query_frame(
        "SELECT DISTINCT tenant, thread_id FROM volumes FINAL WHERE (tenant, thread_id) NOT IN"
        f" (SELECT tenant, thread_id FROM threads FINAL WHERE volumes > 0) LIMIT {MAX_RESULT_ROWS}"
    )


def find_threads_with_duplicate_spans(client: ClickHouseClient, threads: pl.DataFrame) -> pl.DataFrame:
    """Return those of `threads` that have a span in two volumes."""
    sort_keys_sql = f"SELECT tenant, opened, thread_id FROM threads FINAL WHERE {build_in_predicate(threads)}"
    return client.query_frame(
        f"SELECT tenant, any(thread_id) FROM spans FINAL WHERE (tenant, opened, thread_id) IN ({sort_keys_sql})"
        f" GROUP BY tenant, trace_id, span_id HAVING count() > 1 LIMIT {MAX_RESULT_ROWS}",
        settings=_SPILL_SETTINGS,
    ).unique()


def find_usage_hour_mismatches(client: ClickHouseClient) -> pl.DataFrame:
    """Return the keys of `usage_hours` whose sums differ from those of `spans`."""
    key = ", ".join(aggregates.HOUR_KEY)
    span_expressions = {
        "spans": "1",
        "errors": "error::Int64",
        "hour": "toDateTime64(intDiv(toUnixTimestamp64Nano(start), 3600000000000) * 3600, 9, 'UTC')",
    }
    span_columns = ", ".join(span_expressions.get(name, name) for name in aggregates.HOURS)
    hour_columns = ", ".join([*aggregates.HOUR_KEY, *(f"-{name} AS delta_{name}" for name in aggregates.SUMS)])
    has_mismatch = " OR ".join(f"sum(delta_{name}) != 0" for name in aggregates.SUMS)
    return client.query_frame(
        f"SELECT {key} FROM (SELECT {hour_columns} FROM usage_hours FINAL"
        f" UNION ALL SELECT {span_columns} FROM spans FINAL)"
        f" GROUP BY {key} HAVING {has_mismatch} LIMIT {MAX_RESULT_ROWS}",
        settings=_SPILL_SETTINGS,
    )


def find_miscounted_records(
    client: ClickHouseClient, log_id: str, materialized_offset: int, seq_range: tuple[int, int] | None = None
) -> pl.DataFrame:
    """Return `seq` and `surplus`, the derived rows minus the records, wherever that is not 0.

    `seq_range` restricts the check to a half-open range of sequence numbers.
    """
    in_log = f"log_id = {format_literal(log_id)}"
    if seq_range:
        in_log += f" AND seq >= {seq_range[0]} AND seq < {seq_range[1]}"

    def build_deltas_sql(predicate: str) -> str:
        rows_sql = build_record_rows_sql("seq, 1 AS delta", f"{in_log} AND {predicate}")
        records_sql = f"SELECT seq, -1 FROM records WHERE {in_log} AND seq < {materialized_offset} AND {predicate}"
        return f"({rows_sql} UNION ALL {records_sql})"

    blocks = client.query_frame(
        f"SELECT intDiv(seq, {BLOCK_SIZE}) AS block FROM {build_deltas_sql('1')} GROUP BY block"
        " HAVING sum(delta) != 0 OR sum(delta * toInt128(intHash64(seq))) != 0"
        f" ORDER BY block LIMIT {_MAX_INSPECTED_BLOCKS}"
    )["block"].to_list()
    in_blocks = f"intDiv(seq, {BLOCK_SIZE}) IN {blocks}" if blocks else "0"
    return client.query_frame(
        f"SELECT seq, sum(delta) AS surplus FROM {build_deltas_sql(in_blocks)}"
        f" GROUP BY seq HAVING surplus != 0 LIMIT {MAX_RESULT_ROWS}"
    )


def list_referenced_log_ids(client: ClickHouseClient) -> list[str]:
    """Return the log ids in any row of `spans` or `events`, including replaced rows."""
    sql = "SELECT DISTINCT log_id FROM spans UNION DISTINCT SELECT log_id FROM events"
    return client.query_frame(sql)["log_id"].to_list()
