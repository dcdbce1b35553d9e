"""The derived columns of spans, as attributes for other back ends."""

from typing import Any

import polars as pl
import pyarrow as pa

from threadledger.records.record import Kind
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import build_in_predicate, format_literal

_COPIED_COLUMNS = (
    "agent operation provider model input_tokens cached_input_tokens cache_write_tokens output_tokens reasoning_tokens"
    " model_calls tool_calls unpriced_calls checkpoint_ns checkpoint_id node policy_version verdict approval_state"
    " data_classes"
)
ATTRIBUTE_EXPRESSIONS = {
    "threadledger.thread_id": "if(thread_source = 'unnamed', '', thread_id)",
    "threadledger.cost_usd": "toFloat64(cost_usd)",
    **{f"threadledger.{name}": name for name in _COPIED_COLUMNS.split()},
}
"""The SQL expression over `spans` of each attribute. An empty or zero value is omitted."""
TENANT_KEY = "threadledger.tenant"
ATTRIBUTE_KEYS = frozenset([*ATTRIBUTE_EXPRESSIONS, TENANT_KEY])


def load_derived_attributes(client: ClickHouseClient, packed: pa.Table) -> dict[int, dict[str, Any] | None]:
    """Return the attributes by sequence number, for consecutive records of one log.

    None marks a resend, which must not be forwarded.
    """
    rows = pl.DataFrame(packed.select(["tenant", "trace_id", "log_id", "seq", "kind"])).filter(kind=Kind.SPAN)
    if rows.is_empty():
        return {}
    threads_sql = (
        "SELECT tenant, opened, thread_id FROM traces FINAL WHERE "
        f"{build_in_predicate(rows['tenant', 'trace_id'].unique())}"
    )
    predicate = (
        f"(tenant, opened, thread_id) IN ({threads_sql}) AND log_id = {format_literal(rows['log_id'][0])}"
        f" AND seq BETWEEN {rows['seq'][0]} AND {rows['seq'][-1]}"
    )
    column_list = ", ".join(f"{sql} AS `{name}`" for name, sql in ATTRIBUTE_EXPRESSIONS.items())
    spans = client.query_rows(f"SELECT seq, {column_list} FROM spans FINAL WHERE {predicate}")
    resends = client.query_frame(
        f"SELECT seq FROM events FINAL WHERE {predicate} AND kind = {Kind.SPAN} AND position = 0"
    )
    attributes_by_seq = {span.pop("seq"): {name: value for name, value in span.items() if value} for span in spans}
    return {**dict.fromkeys(resends["seq"]), **attributes_by_seq}
