"""Queries on the `threads` table."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

import polars as pl

from threadledger.errors import BadInput
from threadledger.processors.derivation.schema import MONEY_SCALE
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import format_literal, format_literals, format_timestamp
from threadledger.storage.queries import search
from threadledger.storage.queries.derived_rows import IN_THREAD
from threadledger.storage.queries.history import NOW_NS_SQL
from threadledger.storage.schema.state_sql import build_thread_state_sql

SortKey = Literal["recent", "cost", "tokens", "spans", "errors", "duration"]
Row = dict[str, Any]

MAX_ATTRIBUTE_FILTERS = 10
STATE_SQL = build_thread_state_sql("threads", NOW_NS_SQL)
"""The state of a row of `threads` at the time of the query."""

_ROW_VERSIONS_PER_THREAD = 16  # estimate for an active thread whose rows are not merged yet
_SORT_EXPRESSIONS: dict[SortKey, str] = {
    "recent": "toUnixTimestamp64Nano(ended)",
    "cost": "cost_usd",
    "tokens": "input_tokens + output_tokens",
    "spans": "spans",
    "errors": "errors",
    "duration": "toUnixTimestamp64Nano(ended) - toUnixTimestamp64Nano(started)",
}


@dataclass(frozen=True, kw_only=True)
class ThreadSearchFilter:
    """A thread must meet every criterion that is set, though not necessarily in the same span."""

    tenant: str
    since_ns: int | None = None
    until_ns: int | None = None
    text: str | None = None
    user: str | None = None
    agent: str | None = None
    model: str | None = None
    tool: str | None = None
    service: str | None = None
    environment: str | None = None
    state: str | None = None
    has_errors: bool | None = None
    has_findings: bool | None = None
    attributes: Sequence[tuple[str, str]] = ()

    def __post_init__(self) -> None:
        if len(self.attributes) > MAX_ATTRIBUTE_FILTERS:
            raise BadInput(f"A search takes at most {MAX_ATTRIBUTE_FILTERS} attributes, not {len(self.attributes)}.")


def get_thread(client: ClickHouseClient, tenant: str, thread_id: str) -> Row | None:
    """Return the thread's current row. FINAL nearly doubles the query time, so it only breaks ties of `version`."""
    prewhere = f"PREWHERE tenant = {format_literal(tenant)} AND thread_id = {format_literal(thread_id)}"
    rows = client.query_rows(f"SELECT * FROM threads {prewhere}", settings={"max_threads": 1})
    max_version = max((row["version"] for row in rows), default=0)
    if len(latest_rows := [row for row in rows if row["version"] == max_version]) > 1:
        latest_rows = client.query_rows(f"SELECT * FROM threads FINAL {prewhere}")
    return next((row for row in latest_rows if not row["deleted"]), None)


def list_threads(
    client: ClickHouseClient,
    thread_filter: ThreadSearchFilter,
    sort: SortKey,
    after: tuple[Decimal, str] | None,
    limit: int,
) -> list[Row]:
    """Return rows in descending order of their added `sort_key`. Wide rows are read only for the threads returned."""
    sort_sql, tenant_predicate = _SORT_EXPRESSIONS[sort], f"tenant = {format_literal(thread_filter.tenant)}"
    field_predicates, parameters = _build_field_predicates(thread_filter)
    predicates = [tenant_predicate, "listed", *field_predicates]
    if thread_filter.since_ns is not None:
        predicates.append(f"ended >= {format_timestamp(thread_filter.since_ns)}")
    if thread_filter.until_ns is not None:
        predicates.append(f"started < {format_timestamp(thread_filter.until_ns)}")
    if after:
        bound = f"CAST('{after[0]:f}', 'Decimal(76, {MONEY_SCALE})')" if sort == "cost" else str(int(after[0]))
        predicates.append(
            f"({sort_sql} < {bound} OR ({sort_sql} = {bound} AND thread_id > {format_literal(after[1])}))"
        )
    order_by = f"ORDER BY {sort_sql} DESC, thread_id"

    def query_top_keys(table: str, row_count: int) -> pl.DataFrame:
        where = " AND ".join(predicates)
        sql = f"SELECT thread_id, {sort_sql} AS sort_key FROM {table} WHERE {where} {order_by} LIMIT {row_count}"
        return client.query_frame(sql, parameters)

    def query_rows(keys: pl.DataFrame, *row_predicates: str) -> list[Row]:
        where = " AND ".join([*row_predicates, f"thread_id IN ({format_literals(keys['thread_id'])})"])
        sql = f"SELECT *, {sort_sql} AS sort_key FROM threads FINAL WHERE {where} {order_by}"
        return client.query_rows(sql) if keys.height else []

    if not field_predicates and not after:
        # FINAL would merge the rows of every thread, and superseded rows rarely rank above the current one. So rank
        # all row versions, and accept the result if the current row of each top thread matches and ranks no lower.
        ranked_keys = query_top_keys("threads", limit * _ROW_VERSIONS_PER_THREAD)
        top_keys = ranked_keys.unique("thread_id", keep="first", maintain_order=True).head(limit)
        if top_keys.height == limit or ranked_keys.height < limit * _ROW_VERSIONS_PER_THREAD:
            rows, min_keys = query_rows(top_keys, *predicates), dict(top_keys.iter_rows())
            if len(rows) == len(min_keys) and all(row["sort_key"] >= min_keys[row["thread_id"]] for row in rows):
                return rows
    return query_rows(query_top_keys("threads FINAL", limit), tenant_predicate)


def list_latest_threads(client: ClickHouseClient, tenant: str, since_ns: int, limit: int) -> pl.DataFrame:
    return client.query_frame(
        "SELECT tenant, thread_id, spans + events AS records FROM threads FINAL"
        f" WHERE tenant = {{tenant:String}} AND listed AND ended >= {format_timestamp(since_ns)}"
        f" ORDER BY ended DESC, thread_id LIMIT {limit}",
        {"tenant": tenant},
    ).with_columns(pl.col("tenant").cast(pl.String))


def list_thread_users(client: ClickHouseClient, tenant: str, thread_id: str) -> list[str]:
    sql = f"SELECT arrayJoin(users) FROM threads FINAL WHERE {IN_THREAD}"
    return client.query_frame(sql, {"tenant": tenant, "thread_id": thread_id}).to_series().to_list()


def _build_field_predicates(thread_filter: ThreadSearchFilter) -> tuple[list[str], dict[str, object]]:
    """Return the predicates for all criteria except the tenant and the time range, and their parameters."""
    predicates: list[str] = []
    parameters: dict[str, object] = {"tenant": thread_filter.tenant}
    for name in ("user", "agent", "model", "tool", "service", "environment"):
        if value := getattr(thread_filter, name):
            predicates.append(f"has({name}s, {{{name}:String}})")
            parameters[name] = value
    if thread_filter.state:
        predicates.append(f"{STATE_SQL} = {format_literal(thread_filter.state)}")
    for column, is_nonzero in (("errors", thread_filter.has_errors), ("findings", thread_filter.has_findings)):
        if is_nonzero is not None:
            predicates.append(f"{column} > 0" if is_nonzero else f"{column} = 0")
    if thread_filter.text and thread_filter.text.strip():
        predicates.append(search.build_thread_predicate(search.build_text_predicate("text")))
        parameters["text"] = search.build_text_pattern(thread_filter.text)
    for index, (key, value) in enumerate(thread_filter.attributes):
        record_predicate = search.build_attribute_predicate(f"key_{index}", f"value_{index}")
        predicates.append(search.build_thread_predicate(record_predicate))
        parameters |= {f"key_{index}": key, f"value_{index}": value}
    return predicates, parameters
