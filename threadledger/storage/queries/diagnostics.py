"""Counts of recent spans with and without the fields that the diagnostics check."""

from dataclasses import dataclass
from typing import Any

from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import format_literal, format_timestamp
from threadledger.storage.queries import records

Row = dict[str, Any]

MAX_SAMPLED_SERVICES = 50
SAMPLED_CALLS_PER_SERVICE = 3

_CALL_PREDICATE = "(model_calls > 0 OR tool_calls > 0)"
_COUNT_PREDICATES = {
    "spans": "1",
    "calls": _CALL_PREDICATE,
    "model_calls": "model_calls > 0",
    "tool_calls": "tool_calls > 0",
    "without_thread": f"{_CALL_PREDICATE} AND thread_source = 'unnamed'",
    "without_user": f"{_CALL_PREDICATE} AND user = ''",
    "without_arguments": "tool_calls > 0 AND action_digest = ''",
    "graph_spans": "own_task_id != '' OR own_node != '' OR paused OR name = 'LangGraph' OR workflow = 'LangGraph'",
    "joined": "joined_by NOT IN ('', 'stamp', 'parent')",  # an explicit id does not prove that the checkpoint arrived
    "unresolved": f"{_CALL_PREDICATE} AND joined_by = 'unresolved'",
    "invalid_start": "start > received + INTERVAL 5 MINUTE OR start < toDateTime64('2000-01-01', 9, 'UTC')",
}


def _build_scope_predicate(tenant: str, service: str | None) -> str:
    return f"tenant = {format_literal(tenant)}" + (
        "" if service is None else f" AND service = {format_literal(service)}"
    )


def get_last_arrival_ns(client: ClickHouseClient, tenant: str, service: str | None) -> int:
    """Return when the latest span arrived, or 0 if none did."""
    sql = f"SELECT toUnixTimestamp64Nano(max(received)) FROM spans WHERE {_build_scope_predicate(tenant, service)}"
    return int(client.query_frame(sql).item())


@dataclass(frozen=True)
class TrafficReader:
    """Reads the spans that arrived at or after `since_ns`, regardless of their start times."""

    client: ClickHouseClient
    tenant: str
    since_ns: int
    service: str | None
    last_arrival_ns: int

    @property
    def _spans_source(self) -> str:
        scope = _build_scope_predicate(self.tenant, self.service)
        return f"spans FINAL WHERE {scope} AND received >= {format_timestamp(self.since_ns)}"

    def _build_threads_source(self, predicate: str) -> str:
        service = "" if self.service is None else f" AND has(services, {format_literal(self.service)})"
        scope = f"tenant = {format_literal(self.tenant)} AND updated >= {format_timestamp(self.since_ns)}{service}"
        return f"threads FINAL WHERE {scope} AND {predicate}"

    def count_by_service(self) -> list[Row]:
        """Return the counts of each service, in descending order of spans."""
        counts = ", ".join(f"countIf({predicate}) AS {name}" for name, predicate in _COUNT_PREDICATES.items())
        sql = f"SELECT service, {counts} FROM {self._spans_source} GROUP BY service ORDER BY spans DESC, service"
        checkpoint_services = self.client.query_frame(
            f"SELECT DISTINCT arrayJoin(services) AS service FROM {self._build_threads_source('checkpoints > 0')}"
        )
        service_names = set(checkpoint_services["service"])
        rows = self.client.query_rows(sql, settings={"prefer_column_name_to_alias": 1})
        return [row | {"checkpointed": row["service"] in service_names or row["joined"] > 0} for row in rows]

    def list_unpriced_models(self) -> list[Row]:
        sql = (
            "SELECT provider, model, input_tokens + output_tokens > 0 AS has_usage, count() AS calls"
            f" FROM {self._spans_source} AND unpriced_calls > 0 GROUP BY 1, 2, 3 ORDER BY calls DESC, model LIMIT 1000"
        )
        return self.client.query_rows(sql)

    def list_latest_calls(self) -> list[Row]:
        """Return the latest successful model calls of each service, each with its `trace_state` and `dropped`."""
        call = "(-toUnixTimestamp64Nano(received), -toInt64(seq), toString(log_id), trace_id, span_id, thread_id)"
        latest_calls = f"groupArraySorted({SAMPLED_CALLS_PER_SERVICE})({call})"
        sql = (
            "SELECT service, call.3 AS log_id, -call.2 AS seq, call.4 AS trace_id, call.5 AS span_id,"
            " call.6 AS thread_id"
            f" FROM (SELECT service, {latest_calls} AS calls FROM {self._spans_source} AND model_calls > 0"
            " AND NOT error AND operation != 'embeddings' GROUP BY service ORDER BY count() DESC"
            f" LIMIT {MAX_SAMPLED_SERVICES}) ARRAY JOIN calls AS call"
        )
        calls = self.client.query_rows(sql)
        attributes_by_pointer = {
            (record.log_id, record.seq): record.attributes
            for record in records.fetch_records(self.client, calls).to_records()
        }
        for row in calls:
            attributes = attributes_by_pointer.get((row["log_id"], row["seq"]), {})
            row |= {"trace_state": attributes.get("@trace_state", ""), "dropped": bool(attributes.get("@dropped"))}
        return calls

    def count_idle_threads(self, before_ns: int) -> Row:
        """Among the threads with no record since `before_ns`, count those that lack a parent span or have no spans."""
        incomplete_threads = (
            f"SELECT thread_id FROM findings FINAL WHERE tenant = {format_literal(self.tenant)}"
            " AND kind = 'incomplete_trace'"
        )
        idle_threads = self._build_threads_source(f"latest < {format_timestamp(before_ns)}")
        sql = (
            f"SELECT countIf(thread_id IN ({incomplete_threads})) AS incomplete,"
            f" countIf(spans = 0 AND checkpoints > 0) AS without_spans FROM {idle_threads}"
        )
        return self.client.query_rows(sql)[0]
