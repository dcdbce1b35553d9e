"""Queries on the `findings` and `approvals` tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import polars as pl

from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import (
    build_in_predicate,
    format_literal,
    format_literals,
    format_timestamp,
)
from threadledger.storage.queries.derived_rows import IN_THREAD
from threadledger.storage.schema.state_sql import build_effective_state_sql

Row = dict[str, Any]
HistoryTable = Literal["findings", "approvals"]

_SORT_COLUMNS = {"findings": ("time", "finding_id"), "approvals": ("requested", "approval_id")}
NOW_NS_SQL = "toUnixTimestamp64Nano(now64(9))"
APPROVAL_STATE_SQL = build_effective_state_sql("t.state", "toUnixTimestamp64Nano(t.expires)", NOW_NS_SQL)
"""The state of a row of `approvals AS t` at the time of the query."""
_PREDICATE_TEMPLATES = {
    "approver": "arrayExists(vote -> JSONExtractString(vote, 'name') IN ({}), JSONExtractArrayRaw(decisions))",
    "decision": "(decision IN ({0}) OR edited AND 'edit' IN ({0}))",
    "state": f"{APPROVAL_STATE_SQL} IN ({{}})",
}


@dataclass(frozen=True)
class HistoryFilter:
    """`column_values` gives the accepted values of columns. Its keys must not come from a request."""

    tenant: str
    thread_id: str | None = None
    since_ns: int | None = None
    until_ns: int | None = None
    column_values: Mapping[str, Sequence[str]] = field(default_factory=dict)
    opened_ns: int | None = None  # the thread's sort key, which avoids a lookup


def _build_predicate(row_filter: HistoryFilter, table: HistoryTable) -> tuple[str, dict[str, str]]:
    time_column = _SORT_COLUMNS[table][0]
    predicates = ["tenant = {tenant:String}"]
    if row_filter.opened_ns is not None:
        predicates.append(f"opened = {row_filter.opened_ns} AND thread_id = {{thread_id:String}}")
    elif row_filter.thread_id is not None:
        predicates = [IN_THREAD]
    for operator, bound in ((">=", row_filter.since_ns), ("<", row_filter.until_ns)):
        if bound is not None:
            predicates.append(f"{time_column} {operator} {format_timestamp(bound)}")
    predicates += [
        _PREDICATE_TEMPLATES.get(name, f"{name} IN ({{}})").format(format_literals(values))
        for name, values in row_filter.column_values.items()
    ]
    return " AND ".join(predicates), {"tenant": row_filter.tenant, "thread_id": row_filter.thread_id or ""}


def list_history_rows(
    client: ClickHouseClient, table: HistoryTable, row_filter: HistoryFilter, after: tuple[int, str] | None, limit: int
) -> list[Row]:
    """Return rows of `table`, newest first. Each gets a `position`, which is a valid value of `after`."""
    time_column, id_column = _SORT_COLUMNS[table]
    where, parameters = _build_predicate(row_filter, table)
    cursor_predicate = f"(time_ns, {id_column}) < {format_literal(after)}" if after else "1"
    state_column = f", {APPROVAL_STATE_SQL} AS present_state" if table == "approvals" else ""
    rows = client.query_rows(
        f"SELECT *, toUnixTimestamp64Nano({time_column}) AS time_ns{state_column} FROM {table} AS t FINAL"
        f" WHERE {where} AND {cursor_predicate} ORDER BY time_ns DESC, {id_column} DESC LIMIT {limit}",
        parameters,
    )
    return [row | {"position": (row["time_ns"], row[id_column])} for row in rows]


def count_findings(client: ClickHouseClient, row_filter: HistoryFilter) -> list[Row]:
    where, parameters = _build_predicate(row_filter, "findings")
    return client.query_rows(
        "SELECT kind, severity, count() AS findings, uniqExact(thread_id) AS threads"
        f" FROM findings FINAL WHERE {where} GROUP BY kind, severity ORDER BY findings DESC, kind, severity",
        parameters,
    )


def list_written_findings(client: ClickHouseClient, after: tuple[int, str], limit: int) -> list[Row]:
    """Return the findings of all tenants in the order of their row versions."""
    return client.query_rows(
        "SELECT version, finding_id, tenant, thread_id, kind FROM findings FINAL"
        f" WHERE version >= {after[0]} AND (version, finding_id) > {format_literal(after)}"
        f" ORDER BY version, finding_id LIMIT {limit}"
    )


def list_thread_findings(client: ClickHouseClient, threads: pl.DataFrame, finding_ids: Sequence[str] = ()) -> list[Row]:
    """Return the findings of `threads`, which has `tenant` and `thread_id`."""
    thread_predicate = (
        "(tenant, opened, thread_id) IN (SELECT tenant, opened, thread_id FROM threads FINAL WHERE "
        f"{build_in_predicate(threads)})"
    )
    id_predicate = f" AND finding_id IN ({format_literals(finding_ids)})" if finding_ids else ""
    return client.query_rows(f"SELECT * FROM findings FINAL WHERE {thread_predicate}{id_predicate}")
