"""The views with message content. They correspond to the API permission `read_content`."""

from threadledger.records.packing import PERSONAL_RESOURCE, Part
from threadledger.records.record import Kind
from threadledger.storage.schema.views.columns import ID_COLUMNS, MAP_TYPE, OTEL_COLUMNS, THREAD_COLUMNS, build_select

_SOURCE = "toString(t.source)"
_IS_NOT_DUPLICATE = (
    "(t.log_id, t.seq) GLOBAL NOT IN (SELECT log_id, seq FROM {database}.events FINAL"
    f" WHERE position = 0 AND (kind = {Kind.SPAN} OR repeat))"
)


def _build_attribute_map_sql(*parts: Part) -> str:
    """Return SQL that parses `parts` in the format of `records.packing`."""
    column_list = ", ".join(f"t.{part.column}" for part in parts)
    pair_sql = "(substring(f, 1, position(f, x'fe') - 1), substring(f, position(f, x'fe') + 2))"
    return (
        f"CAST(arrayMap(f -> {pair_sql}, arrayPopFront(splitByString(x'ff', concat({column_list}, '')))), '{MAP_TYPE}')"
    )


def _build_json_map_sql(json_arguments: str) -> str:
    pair_sql = "(p.1, if(startsWith(p.2, '\"'), JSONExtractString(p.2), p.2))"
    return f"CAST(arrayMap(p -> {pair_sql}, JSONExtractKeysAndValuesRaw({json_arguments})), '{MAP_TYPE}')"


_ATTRIBUTES = _build_attribute_map_sql(*Part)
_NESTED_ATTRIBUTES = _build_json_map_sql("e, 'attributes'")
_PERSONAL_RESOURCE_ATTRIBUTES = _build_json_map_sql(f"{_ATTRIBUTES}['{PERSONAL_RESOURCE}']")
_RESOURCE_ATTRIBUTES = _build_json_map_sql(f"{_SOURCE}, 'resource'")
_SPAN_ATTRIBUTES = f"mapFilter((k, v) -> NOT startsWith(k, '@') OR startsWith(k, '@@'), {_ATTRIBUTES})"


def _build_array_map_sql(key: str, element_sql: str) -> str:
    return f"arrayMap(e -> {element_sql}, JSONExtractArrayRaw({_ATTRIBUTES}['{key}']))"


_OTEL_TRACE_COLUMNS = OTEL_COLUMNS | {
    "Timestamp": "fromUnixTimestamp64Nano(toInt64(t.start), 'UTC')",
    "Duration": "toUInt64(if(t.end > t.start, t.end - t.start, 0))",
    "ServiceName": f"JSONExtractString({_SOURCE}, 'resource', 'service.name')",
    "ResourceAttributes": f"mapConcat({_RESOURCE_ATTRIBUTES}, {_PERSONAL_RESOURCE_ATTRIBUTES})",
    "ScopeName": f"JSONExtractString({_SOURCE}, 'scope', 'name')",
    "ScopeVersion": f"JSONExtractString({_SOURCE}, 'scope', 'version')",
    "SpanAttributes": f"mapApply((k, v) -> (if(startsWith(k, '@'), substring(k, 2), k), v), {_SPAN_ATTRIBUTES})",
    "StatusCode": "transform(t.status, [1, 2], ['Ok', 'Error'], 'Unset')",
    "StatusMessage": f"{_ATTRIBUTES}['@status.message']",
    "TraceState": f"{_ATTRIBUTES}['@trace_state']",
    "Events.Timestamp": _build_array_map_sql("@events", "fromUnixTimestamp64Nano(JSONExtractInt(e, 'time'), 'UTC')"),
    "Events.Name": _build_array_map_sql("@events", "JSONExtractString(e, 'name')"),
    "Events.Attributes": _build_array_map_sql("@events", _NESTED_ATTRIBUTES),
    "Links.TraceId": _build_array_map_sql("@links", "JSONExtractString(e, 'trace_id')"),
    "Links.SpanId": _build_array_map_sql("@links", "JSONExtractString(e, 'span_id')"),
    "Links.TraceState": _build_array_map_sql("@links", "JSONExtractString(e, 'trace_state')"),
    "Links.Attributes": _build_array_map_sql("@links", _NESTED_ATTRIBUTES),
}

_VOTE_TEXT_FIELDS = "name String, role String, decision String, comment String"
_DECISIONS = (
    "CAST(arrayMap(v -> (v.1, v.2, v.3, v.4, fromUnixTimestamp64Nano(v.5, 'UTC')),"
    f" JSONExtract(t.decisions, 'Array(Tuple({_VOTE_TEXT_FIELDS}, time Int64))'))"
    f" AS Array(Tuple({_VOTE_TEXT_FIELDS}, time DateTime64(9, 'UTC'))))"
)

VIEWS = {
    "otel_traces": build_select(
        "records", "tenant", _OTEL_TRACE_COLUMNS, f"t.kind = {Kind.SPAN} AND {_IS_NOT_DUPLICATE}"
    ),
    "records": build_select(
        "records",
        "tenant log_id seq received name",
        {
            "kind": f"if(t.kind = {Kind.SPAN}, 'span', 'log')",
            **ID_COLUMNS,
            **{part.column: _build_attribute_map_sql(part) for part in Part},
        },
        f"t.kind != {Kind.ATTESTED} AND {_IS_NOT_DUPLICATE}",
    ),
    "approvals": build_select(
        "approvals",
        f"{THREAD_COLUMNS} approval_id approvers roles comment arguments edited_tool edited_arguments write "
        "original_write",
        {"decisions": _DECISIONS},
    ),
}
