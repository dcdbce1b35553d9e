"""Queries for evaluation results, which are rows of the `events` table."""

from dataclasses import dataclass
from typing import Any

from threadledger.common.timestamps import DAY_NS
from threadledger.processors.content.evaluations import EVENT_NAME
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import format_literal, format_literals
from threadledger.storage.queries.provenance import ThreadReader, build_thread_key_predicate

Row = dict[str, Any]

SORT_COLUMNS = ("time_ns", "log_id", "seq", "position")
"""The values of a row that `list_evaluations` takes as `after`."""

_RESPONSE_ID_SQL = "JSONExtractString(data, 'gen_ai.response.id')"
_SPAN_KEY_COLUMNS = ("thread_id", "trace_id", "span_id")


@dataclass(frozen=True, kw_only=True)
class EvaluationFilter:
    tenant: str
    thread: ThreadReader | None = None
    name: str | None = None
    label: str | None = None


def list_evaluations(
    client: ClickHouseClient, evaluation_filter: EvaluationFilter, after: tuple[int, str, int, int] | None, limit: int
) -> list[Row]:
    """Return evaluations, newest first. One with a response id belongs to that model call, whichever span sent it."""
    span_scope = f"tenant = {format_literal(evaluation_filter.tenant)}"
    predicates = [span_scope, f"name = {format_literal(EVENT_NAME)}", "NOT repeat"]
    for key, value in (("name", evaluation_filter.name), ("score.label", evaluation_filter.label)):
        if value:
            predicates.append(
                f"JSONExtractString(data, {format_literal(f'gen_ai.evaluation.{key}')}) = {format_literal(value)}"
            )
    if thread := evaluation_filter.thread:
        span_scope = build_thread_key_predicate(thread.tenant, thread.opened_ns, thread.thread_id)
        predicates.append(f"opened >= {thread.opened_ns - DAY_NS}")  # it can arrive before its span, by at most a day
        response_ids = _find_unique_response_ids(client, thread, " AND ".join(predicates), span_scope)
        predicates.append(f"(({span_scope}) OR {_RESPONSE_ID_SQL} IN ({format_literals([*response_ids, ' '])}))")
    sort_key = "toUnixTimestamp64Nano(time), log_id, seq, position"
    if after:
        predicates.append(f"({sort_key}) < {format_literal(after)}")
    rows = client.query_rows(
        f"SELECT thread_id, trace_id, span_id, time, data, {_RESPONSE_ID_SQL} AS response_id, log_id, seq, position,"
        f" toUnixTimestamp64Nano(time) AS time_ns FROM events FINAL WHERE {' AND '.join(predicates)}"
        f" ORDER BY ({sort_key}) DESC LIMIT {limit}"
    )
    span_keys = _resolve_response_ids(client, span_scope, {row["response_id"] for row in rows} - {""})
    return [row | span_keys.get(row["response_id"], {}) for row in rows]


def _resolve_response_ids(client: ClickHouseClient, span_scope: str, response_ids: set[str]) -> dict[str, Row]:
    """Map each response id to the key of the counted span of its call. Omit ids that two calls share."""
    if not response_ids:
        return {}
    rows = client.query_rows(
        "SELECT response_id, argMax((thread_id, trace_id, span_id), (model_calls, span_id)) AS call FROM spans FINAL"
        f" WHERE {span_scope} AND response_id IN ({format_literals(response_ids)})"
        " GROUP BY response_id HAVING sum(model_calls) <= 1"
    )
    return {row["response_id"]: dict(zip(_SPAN_KEY_COLUMNS, row["call"].values(), strict=True)) for row in rows}


def _find_unique_response_ids(
    client: ClickHouseClient, thread: ThreadReader, event_scope: str, thread_scope: str
) -> list[str]:
    """Return the response ids of `thread` that evaluations outside it name, except ids that a second call also has."""
    rows = client.query_rows(
        f"SELECT DISTINCT {_RESPONSE_ID_SQL} AS id FROM events FINAL WHERE {event_scope} AND NOT ({thread_scope})"
        f" AND id IN (SELECT response_id FROM spans FINAL WHERE {thread_scope} AND response_id != '')"
    )
    if not (response_ids := {row["id"] for row in rows}):
        return []
    shared_rows = client.query_rows(
        f"SELECT response_id FROM spans FINAL WHERE tenant = {format_literal(thread.tenant)}"
        f" AND opened BETWEEN {thread.opened_ns - DAY_NS} AND {thread.opened_ns + DAY_NS}"
        f" AND response_id IN ({format_literals(response_ids)}) GROUP BY response_id HAVING sum(model_calls) > 1"
    )
    return sorted(response_ids - {row["response_id"] for row in shared_rows})
