"""The views without message content. They correspond to the API permission `read_totals`."""

from threadledger.storage.queries import span_attributes
from threadledger.storage.queries.history import APPROVAL_STATE_SQL, NOW_NS_SQL
from threadledger.storage.schema.state_sql import build_thread_state_sql
from threadledger.storage.schema.views.columns import (
    ID_COLUMNS,
    MAP_TYPE,
    OTEL_COLUMNS,
    THREAD_COLUMNS,
    TRACE_ID_SQL,
    build_select,
    build_span_id_sql,
)

_SUM_COLUMNS = (
    "model_calls tool_calls input_tokens cached_input_tokens cache_write_tokens cache_write_1h_tokens"
    " input_audio_tokens output_tokens reasoning_tokens output_audio_tokens unpriced_calls cost_usd retrieval_cost_usd"
    " tool_cost_usd state_cost_usd run_cost_usd reported_cost_usd cache_savings_usd failed_cost_usd"
)
_INFERENCE_COST_COLUMN = {
    "inference_cost_usd": "t.cost_usd - t.retrieval_cost_usd - t.tool_cost_usd - t.state_cost_usd - t.run_cost_usd"
}
_DIMENSION_COLUMNS = "operation provider model agent tool service environment"


def _build_duration_ns_sql(start_column: str, end_column: str) -> str:
    return f"greatest(toUnixTimestamp64Nano(t.{end_column}) - toUnixTimestamp64Nano(t.{start_column}), 0)"


def _build_if_decided_sql(sql: str) -> str:
    return f"if(toUnixTimestamp64Nano(t.decided) = 0, NULL, {sql})"


def _build_nonempty_map_sql(expressions: dict[str, str]) -> str:
    argument_list = ", ".join(f"'{key}', CAST({sql}, 'String')" for key, sql in expressions.items())
    return f"mapFilter((k, v) -> v NOT IN ('', '0'), map({argument_list}))"


def _build_empty_array_sql(element_type: str) -> str:
    return f"materialize(CAST([], 'Array({element_type})'))"


_DATA_CLASSES = "splitByChar(',', toString(t.data_classes))"
# FINAL is most of the cost of a scan, and this subquery does not need it.
_MAY_BE_SENSITIVE = "t.opened GLOBAL IN (SELECT opened FROM {database}.spans WHERE data_classes != '')"
_OTEL_TRACE_COLUMNS = OTEL_COLUMNS | {
    "Timestamp": "t.start",
    "Duration": f"toUInt64({_build_duration_ns_sql('start', 'end')})",
    "ServiceName": "t.service",
    "ResourceAttributes": _build_nonempty_map_sql(
        {"service.name": "t.service", "deployment.environment.name": "t.environment"}
    ),
    "ScopeName": "t.scope",
    "SpanAttributes": _build_nonempty_map_sql(
        {**span_attributes.ATTRIBUTE_EXPRESSIONS, "gen_ai.tool.name": "t.tool", "error.type": "t.error_type"}
    ),
    "StatusCode": "multiIf(t.error, 'Error', t.status = 1, 'Ok', 'Unset')",
    **dict.fromkeys(("ScopeVersion", "TraceState", "StatusMessage"), "materialize('')"),
    **dict.fromkeys(
        ("Events.Name", "Links.TraceId", "Links.SpanId", "Links.TraceState"), _build_empty_array_sql("String")
    ),
    **dict.fromkeys(("Events.Attributes", "Links.Attributes"), _build_empty_array_sql(MAP_TYPE)),
    "Events.Timestamp": _build_empty_array_sql("DateTime64(9)"),
}

VIEWS = {
    "spans": build_select(
        "spans",
        f"{THREAD_COLUMNS} name start end received {_DIMENSION_COLUMNS} user agent_version workflow "
        "workflow_version tool_call_id"
        f" error error_type paused counted {_SUM_COLUMNS} price_source checkpoint_ns checkpoint_id "
        "next_checkpoint_id node"
        " joined_by policy_version verdict policy_rule risk approval_state approval_id log_id seq",
        {
            **ID_COLUMNS,
            "parent_span_id": build_span_id_sql("parent_span_id"),
            "duration_ms": f"{_build_duration_ns_sql('start', 'end')} / 1e6",
            "data_classes": f"arrayFilter(c -> c != '', {_DATA_CLASSES})",
            **_INFERENCE_COST_COLUMN,
        },
    ),
    "threads": build_select(
        "threads",
        f"{THREAD_COLUMNS} listed started ended updated spans errors {_SUM_COLUMNS} users agents models "
        "services environments"
        " checkpoints approvals findings",
        {
            "state": build_thread_state_sql("t", NOW_NS_SQL),
            "tools": "mapFromArrays(CAST(t.tools, 'Array(String)'), t.tool_counts)",
            **_INFERENCE_COST_COLUMN,
        },
    ),
    "traces": build_select("traces", THREAD_COLUMNS, {"trace_id": TRACE_ID_SQL}),
    "usage": build_select(
        "usage_hours",
        f"tenant hour {_DIMENSION_COLUMNS} spans errors {_SUM_COLUMNS}",
        _INFERENCE_COST_COLUMN,
        "t.spans > 0",
    ),
    "checkpoints": build_select(
        "checkpoints",
        f"{THREAD_COLUMNS} checkpoint_ns checkpoint_id parent_id step source time changed size nodes state "
        "branch abandoned",
        {"write_cost_usd": "t.cost_usd"},
    ),
    "approvals": build_select(
        "approvals",
        f"{THREAD_COLUMNS} approval_id source decision tool tool_call_id requested estimated policy_version "
        "policy_rule quorum"
        " required_roles checkpoint_ns checkpoint_id matched_by decided_by edited",
        {
            "state": APPROVAL_STATE_SQL,
            "decided": _build_if_decided_sql("t.decided"),
            "waited_seconds": _build_if_decided_sql(f"{_build_duration_ns_sql('requested', 'decided')} / 1e9"),
            **ID_COLUMNS,
        },
    ),
    "findings": build_select(
        "findings",
        f"{THREAD_COLUMNS} finding_id kind severity summary time occurrences approval_id agent tool "
        "policy_version policy_rule",
        ID_COLUMNS,
    ),
    "sensitive_data": " UNION ALL ".join(
        build_select(
            table, THREAD_COLUMNS, {"time": f"t.{time}", **ID_COLUMNS, "data_class": f"arrayJoin({classes})"}, where
        )
        for table, time, classes, where in (
            ("spans", "start", _DATA_CLASSES, f"t.data_classes != '' AND {_MAY_BE_SENSITIVE}"),
            (
                "events",
                "time",
                "arrayFilter(c -> c != 'content', JSONExtract(toString(t.redacted), 'Array(String)'))",
                "t.redacted != '' AND NOT t.repeat",
            ),
        )
    ),
    "health": build_select(
        "health",
        "tenant time log_id coordinator public_url seconds accepted_records refused_records refused_requests backlog"
        " settled_records stale_threads spool_bytes spool_limit_bytes unsealed_records seconds_since_seal"
        " unforwarded_records problems",
    ),
    "otel_traces": build_select("spans", THREAD_COLUMNS, _OTEL_TRACE_COLUMNS),
    # Grafana's plugin uses a view with this name to restrict the search for a trace to its time range.
    "otel_traces_trace_id_ts": (
        f"SELECT t.tenant AS tenant, {TRACE_ID_SQL} AS TraceId, thread.started AS Start, thread.ended AS End"
        " FROM {database}.traces AS t FINAL JOIN {database}.threads AS thread FINAL"
        " ON t.tenant = thread.tenant AND t.thread_id = thread.thread_id"
    ),
}
