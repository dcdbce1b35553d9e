"""Queries for spending against budgets."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from threadledger.processors.derivation.findings.budgets import BUDGET_MEASURE_COLUMNS
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import format_timestamp
from threadledger.storage.queries.derived_rows import IN_THREAD

Row = dict[str, Any]

_MEASURE_EXPRESSIONS = {measure: " + ".join(columns) for measure, columns in BUDGET_MEASURE_COLUMNS.items()}


def query_spending(
    client: ClickHouseClient, tenant: str, per: str, subject_id: str, since_ns: int, until_ns: int
) -> list[Row]:
    """Return the spending of a thread or a user for each agent and environment, with the latest call of each."""
    scope_predicate = IN_THREAD
    if per == "user":
        scope_predicate = (
            "tenant = {tenant:String} AND user = {user:String} AND (opened, thread_id) IN (SELECT opened, thread_id"
            f" FROM threads FINAL WHERE tenant = {{tenant:String}} AND has(users, {{user:String}})"
            f" AND ended >= {format_timestamp(since_ns)})"
        )
    sums = ", ".join(f"sum({expression}) AS spent_{measure}" for measure, expression in _MEASURE_EXPRESSIONS.items())
    has_usage = " OR ".join(f"{expression} > 0" for expression in _MEASURE_EXPRESSIONS.values())
    latest_columns = ", ".join(
        f"argMax({column}, (start, span_id)) AS last_{column}"
        for column in ("thread_id", "trace_id", "span_id", "policy_version")
    )
    return client.query_rows(
        f"SELECT agent, environment, {sums}, sum(unpriced_calls) AS unpriced, {latest_columns},"
        f" toUnixTimestamp64Nano(max(start)) AS last_start FROM spans FINAL WHERE {scope_predicate}"
        f" AND start >= {format_timestamp(since_ns)} AND start < {format_timestamp(until_ns)}"
        f" AND ({has_usage}) GROUP BY agent, environment",
        {"tenant": tenant, "thread_id": subject_id, "user": subject_id},
    )


def list_users_near_limits(
    client: ClickHouseClient, limits: Mapping[str, Decimal | int], since_ns: int, until_ns: int, updated_since_ns: int
) -> list[Row]:
    """Return users updated since `updated_since_ns` whose threads in the period, summed entirely, are near a limit."""
    limit_predicate = " OR ".join(
        f"toFloat64(sum({_MEASURE_EXPRESSIONS[measure]})) > {float(limit) * 0.999!r}"
        for measure, limit in limits.items()
    )
    return client.query_rows(
        "SELECT tenant, user FROM threads FINAL ARRAY JOIN users AS user"
        f" WHERE ended >= {format_timestamp(since_ns)} AND started < {format_timestamp(until_ns)}"
        f" GROUP BY tenant, user HAVING ({limit_predicate}) AND max(updated) >= {format_timestamp(updated_since_ns)}"
    )
