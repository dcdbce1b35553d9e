"""Queries `spans` for possible duplicates of model calls."""

from collections.abc import Sequence

import polars as pl

from threadledger.processors.derivation.duplicate_rules import MAX_CLOCK_SKEW_NS
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import format_literals, format_timestamp
from threadledger.storage.queries.derived_rows import IS_FAILED_CALL
from threadledger.storage.schema.derived_tables import TABLE_COLUMNS

CALL_COLUMNS = (
    *("tenant", "scope", "service", "own_operation", "call_key", "response_id", "error", "start", "end"),
    *("own_input_tokens", "own_cached_input_tokens", "own_cache_write_tokens", "own_output_tokens"),
)


def find_candidates(
    client: ClickHouseClient, calls: pl.DataFrame, time_ranges: Sequence[tuple[int, int]]
) -> pl.DataFrame:
    """Return the spans that share a call key with `calls` in `time_ranges`, or a response id near those ranges."""
    call_keys, response_ids = calls["call_key"].unique(), calls["response_id"].unique()
    has_same_key = f"call_key IN ({format_literals([*call_keys.filter(call_keys != 0), 1])})"
    if calls["error"].any():
        has_same_key = f"({has_same_key} OR {IS_FAILED_CALL})"

    def build_time_filter(margin_ns: int) -> str:
        return " OR ".join(
            f"(start <= {format_timestamp(end_ns + margin_ns)} AND (end >= {format_timestamp(start_ns - margin_ns)} OR "
            f"start >= {format_timestamp(start_ns - margin_ns)}))"
            for start_ns, end_ns in time_ranges
        )

    candidates = client.query_frame(
        f"SELECT thread_id, volume, thread_source, {', '.join(CALL_COLUMNS)} FROM spans"
        f" WHERE ({build_time_filter(MAX_CLOCK_SKEW_NS)}) AND tenant IN ({format_literals(calls['tenant'].unique())})"
        f" AND ({has_same_key} AND ({build_time_filter(0)})"
        f" OR response_id IN ({format_literals([*response_ids.filter(response_ids != ''), ' '])}))"
    )
    return candidates.cast({name: TABLE_COLUMNS["spans"][name].dtype for name in CALL_COLUMNS})
