"""Decode OTLP JSON one field at a time. Field names may be camelCase or snake_case, and numbers may be strings."""

import base64
import contextlib
import json
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from threadledger.errors import BadInput
from threadledger.receiver import ids, json_values, limits
from threadledger.receiver.decode_result import DecodeResult, Signal
from threadledger.records import arrays
from threadledger.records.arrays import Array
from threadledger.records.batch import build_attribute_table
from threadledger.records.record import JSON, STRING, escape_client_key, to_nested_value, to_text

_LIST_FIELDS = {
    "traces": ("resourceSpans", "scopeSpans", "spans"),
    "logs": ("resourceLogs", "scopeLogs", "logRecords"),
}
_SPAN_KINDS = ["UNSPECIFIED", "INTERNAL", "SERVER", "CLIENT", "PRODUCER", "CONSUMER"]
_STATUS_CODES = ["UNSET", "OK", "ERROR"]
_SEVERITIES = ["UNSPECIFIED"] + [
    level + step for level in ("TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL") for step in ("", "2", "3", "4")
]
_SURROGATE = re.compile("[\ud800-\udfff]")
_SNAKE_KEY = re.compile(rb'"resource_(?:spans|logs)"\s*:')


def decode_requests(bodies: list[bytes], signal: Signal) -> DecodeResult:
    with _translate_errors():
        records, source, record_counts = _extract_records(bodies, signal)
        columns, attrs = (_decode_spans if signal == "traces" else _decode_logs)(records)
        columns |= {
            "trace_id": arrays.to_fixed_binary(
                _extract_ids(records, ids.TRACE_ID_BYTES, "traceId"), ids.TRACE_ID_BYTES
            ),
            "flags": _extract_numbers(records, "flags", np.uint32, _parse_uint),
            "source": source,
        }
        return DecodeResult.from_columns(
            signal, columns, [_build_attributes(records), *attrs, *_build_dropped_counts(records)], record_counts
        )


def count_data_points(body: bytes) -> int:
    with _translate_errors():
        scopes = [
            scope
            for resource in _get_list(_parse_body(body), "resourceMetrics")
            for scope in _get_list(resource, "scopeMetrics")
        ]
        metric_fields = [
            metric_field
            for scope in scopes
            for metric in _get_list(scope, "metrics")
            for metric_field in metric.values()
        ]
        return sum(
            len(_get_list(metric_field, "dataPoints"))
            for metric_field in metric_fields
            if isinstance(metric_field, dict)
        )


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise BadInput(f"the body is not OTLP JSON: {limits.TOO_DEEP}") from None
    except (AttributeError, TypeError) as error:
        raise BadInput(f"the body is not OTLP JSON: a field has the wrong type ({error})") from None
    except (ValueError, ArithmeticError) as error:
        raise BadInput(f"the body is not OTLP JSON: {str(error)[:200]}") from None


def _parse_body(body: bytes) -> Any:
    if len(body) > limits.PRECOUNT_THRESHOLD_BYTES:
        # An attribute is two objects. A brace followed by an escaped quote is inside a string and is not counted.
        limits.check_counts(value_count=(body.count(b"{") - body.count(b'{\\"') + body.count(b"[[")) // 2)
    try:
        request = orjson.loads(body or b"{}")
    except orjson.JSONDecodeError:
        # Tolerate invalid UTF-8, lone surrogates, a byte-order mark and NaN, which orjson rejects.
        text = json.dumps(json.loads(body.decode("utf-8-sig", "replace"), parse_constant=str), ensure_ascii=False)
        request = json.loads(_SURROGATE.sub("\ufffd", text))
    return _convert_keys_to_camel_case(request) if _SNAKE_KEY.search(body, 0, 200) else request


@lru_cache(256)
def _to_camel_case(key: str) -> str:
    return re.sub("_([a-z])", lambda match: match[1].upper(), key)


def _convert_keys_to_camel_case(node: Any) -> Any:
    if isinstance(node, dict):
        return {_to_camel_case(key): _convert_keys_to_camel_case(value) for key, value in node.items()}
    return [_convert_keys_to_camel_case(element) for element in node] if isinstance(node, list) else node


def _get_list(parent: Any, name: str) -> list[Any]:
    elements = parent.get(name) or []
    if not isinstance(elements, list):
        raise TypeError(f"{name} must be a list")
    return elements


def _extract_records(bodies: list[bytes], signal: Signal) -> tuple[list[Any], pa.Array, Array]:
    """Return the records of all `bodies`, the source of each record, and the record count of each body."""
    resources_field, scopes_field, records_field = _LIST_FIELDS[signal]
    records, codes, record_counts = list[Any](), list[int](), np.zeros(len(bodies), np.int64)
    sources, source_bytes = dict[bytes, int](), 0
    for body_index, body in enumerate(bodies):
        for resource_group in _get_list(_parse_body(body), resources_field):
            codes_by_scope = dict[bytes, int]()
            for scope_group in _get_list(resource_group, scopes_field):
                if scope_records := _get_list(scope_group, records_field):
                    if (text := json_values.to_json(scope := _parse_scope(scope_group))) not in codes_by_scope:
                        source = json_values.to_json(_parse_resource(resource_group) | {"scope": scope})
                        limits.check_size(source_bytes := source_bytes + len(source))
                        codes_by_scope[text] = sources.setdefault(source, len(sources))
                    records += scope_records
                    limits.check_counts(len(records))
                    codes += [codes_by_scope[text]] * len(scope_records)
                    record_counts[body_index] += len(scope_records)
    return (
        records,
        arrays.build_labels(np.array(codes, np.int32), [source.decode() for source in sources]),
        record_counts,
    )


def _coerce_text(value: Any) -> str:
    return value if type(value) is str else "" if value is None else orjson.dumps(value).decode()


def _get_text(parent: Any, name: str) -> str:
    return _coerce_text(parent.get(name))


def _parse_uint(value: Any, bits: int = 32) -> int:
    """Parse `value` and clamp it to `bits` unsigned bits.

    Return 0 if it is invalid, so that the span is still accepted.
    """
    try:
        number = int(value) if type(value) is int or str(value).isdecimal() else Decimal(str(value or 0))
        return 0 if number < 0 else int(number) if number < 1 << bits else (1 << bits) - 1
    except ValueError, ArithmeticError:
        return 0


def _parse_timestamp(value: Any) -> int:
    return _parse_uint(value, 64)


def _parse_enum(value: Any, names: list[str]) -> int:
    if isinstance(value, str) and (name := value.rpartition("_")[2].upper()) in names:
        return names.index(name)
    return _parse_uint(value, 31) if value else 0


def _parse_any_value(value: Any, depth: int = 0) -> Any:
    if type(value) is not dict:
        return value if depth == 0 and type(value) is str else None if value is None else orjson.dumps(value).decode()
    for kind, payload in value.items():
        match kind:
            case _ if payload is None:
                continue
            case "stringValue":
                return payload if type(payload) is str else _coerce_text(payload)
            case "intValue" | "doubleValue":
                return _parse_number(payload, kind == "intValue")
            case "boolValue":
                return payload in (True, "true")
            case "bytesValue":
                return base64.urlsafe_b64decode(payload + "==")
            case "arrayValue" | "kvlistValue" if depth >= limits.MAX_NESTING_DEPTH:
                return json_values.TOO_DEEP
            case "arrayValue":
                return [
                    to_nested_value(_parse_any_value(element, depth + 1)) for element in _get_list(payload, "values")
                ]
            case "kvlistValue":
                return _parse_key_values(payload, "values", depth + 1)
    return None


def _parse_number(value: Any, is_integer: bool) -> Any:
    """Parse `value` as an int64 or a double. Return it as a string if it is invalid or out of range."""
    try:
        if not is_integer or (type(value) is float and not value.is_integer()):
            return float(value)
        return number if -(2**63) <= (number := int(value)) < 2**63 else str(value)
    except ValueError, TypeError, OverflowError:
        return str(value)


def _parse_key_values(parent: Any, name: str = "attributes", depth: int = 0) -> dict[str, Any]:
    return {
        _get_text(pair, "key"): to_nested_value(_parse_any_value(pair.get("value"), depth))
        for pair in _get_list(parent, name)
    }


def _parse_dropped_count(parent: Any) -> int:
    return _parse_uint(count) if (count := parent.get("droppedAttributesCount")) else 0


def _parse_resource(resource_group: Any) -> dict[str, Any]:
    resource = resource_group.get("resource") or {}
    entities = [
        json_values.build_entity(
            _get_text(entity, "schemaUrl"),
            _get_text(entity, "type"),
            [*map(str, _get_list(entity, "idKeys"))],
            [*map(str, _get_list(entity, "descriptionKeys"))],
        )
        for entity in _get_list(resource, "entityRefs")
    ]
    return json_values.build_resource(
        _parse_key_values(resource), _get_text(resource_group, "schemaUrl"), _parse_dropped_count(resource), entities
    )


def _parse_scope(scope_group: Any) -> dict[str, Any]:
    scope = scope_group.get("scope") or {}
    names = _get_text(scope, "name"), _get_text(scope, "version")
    return json_values.build_scope(
        *names, _parse_key_values(scope), _get_text(scope_group, "schemaUrl"), _parse_dropped_count(scope)
    )


def _parse_event(event: Any) -> dict[str, Any]:
    return json_values.build_event(
        _get_text(event, "name"),
        _parse_timestamp(event.get("timeUnixNano")),
        _parse_key_values(event),
        _parse_dropped_count(event),
    )


def _parse_link(link: Any) -> dict[str, Any]:
    trace_id = ids.from_text(_get_text(link, "traceId"), ids.TRACE_ID_BYTES)
    span_id = ids.from_text(_get_text(link, "spanId"), ids.SPAN_ID_BYTES)
    flags = _parse_uint(link.get("flags"))
    return json_values.build_link(
        trace_id, span_id, _parse_key_values(link), _get_text(link, "traceState"), flags, _parse_dropped_count(link)
    )


def _extract_texts(parents: list[Any], name: str) -> list[str]:
    return [value if type(value := parent.get(name)) is str else _coerce_text(value) for parent in parents]


def _extract_labels(parents: list[Any], name: str) -> pa.Array:
    return pa.array(_extract_texts(parents, name), pa.large_string()).dictionary_encode()


def _extract_numbers(parents: list[Any], name: str, dtype: Any, parse_value: Callable[[Any], int]) -> Array:
    return np.array([parse_value(value) if (value := parent.get(name)) else 0 for parent in parents], dtype)


def _extract_ids(records: list[Any], size: int, *names: str) -> bytes:
    """Return the concatenated ids of each field in `names`, with zeros for a missing or invalid id."""
    texts = [text for name in names for text in _extract_texts(records, name)]
    normalized_ids = {text: ids.from_text(text, size) or "00" * size for text in set(texts)}
    return bytes.fromhex("".join(map(normalized_ids.__getitem__, texts)))


def _build_typed_attributes(rows: Any, keys: Any, values: list[Any]) -> pa.Table:
    """Build an attribute table. Non-string `values` are converted to text in place."""
    types = bytearray([STRING]) * len(values)
    for index in [index for index, value in enumerate(values) if type(value) is not str]:
        value = values[index]
        types[index], values[index] = (
            (JSON, json_values.to_json(value)) if type(value) in (list, dict) else to_text(value)
        )
    return build_attribute_table(rows, keys, np.frombuffer(types, np.uint8), pa.array(values, pa.large_string()))


def _build_attributes(records: list[Any]) -> pa.Table:
    lists = [_get_list(record, "attributes") for record in records]
    limits.check_counts(value_count=sum(sizes := [*map(len, lists)]))
    pairs = list(chain.from_iterable(lists))
    keys = _extract_labels(pairs, "key")
    return _build_typed_attributes(
        np.arange(len(records), dtype=np.int32).repeat(sizes),
        arrays.build_labels(keys.indices, [*map(escape_client_key, keys.dictionary.to_pylist())]),
        [
            # Fast path: most values are strings, so avoid the function call.
            text
            if type(value := pair.get("value")) is dict and type(text := value.get("stringValue")) is str
            else _parse_any_value(value)
            for pair in pairs
        ],
    )


def _build_field_attributes(key: str, values: dict[int, Any]) -> list[pa.Table]:
    """Store an OTLP field as the attribute `key`. `values` maps each row that has the field to its value."""
    return [_build_typed_attributes(list(values), key, list(values.values()))] if values else []


def _build_text_field(key: str, parents: list[Any], name: str) -> list[pa.Table]:
    return _build_field_attributes(
        key, {row: _get_text(parent, name) for row, parent in enumerate(parents) if parent.get(name) not in (None, "")}
    )


def _build_list_field(key: str, records: list[Any], name: str, parse_element: Callable[[Any], Any]) -> list[pa.Table]:
    return _build_field_attributes(
        key,
        {row: [*map(parse_element, _get_list(record, name))] for row, record in enumerate(records) if record.get(name)},
    )


def _build_dropped_counts(records: list[Any]) -> list[pa.Table]:
    names = [f"dropped{field_name}Count" for field_name in ("Attributes", "Events", "Links")]
    counts = np.column_stack([_extract_numbers(records, name, np.uint32, _parse_uint) for name in names])
    rows = np.flatnonzero(counts.any(axis=1)).tolist()
    return _build_field_attributes(
        "@dropped", {row: json_values.build_dropped_counts(*counts[row].tolist()) for row in rows}
    )


def _decode_spans(spans: list[Any]) -> tuple[dict[str, Any], list[pa.Table]]:
    statuses = [span.get("status") or {} for span in spans]
    span_ids, parent_span_ids = ids.to_uint64(_extract_ids(spans, ids.SPAN_ID_BYTES, "spanId", "parentSpanId")).reshape(
        2, -1
    )
    columns = {
        "span_id": span_ids,
        "parent_span_id": parent_span_ids,
        "name": _extract_labels(spans, "name"),
        "start": _extract_numbers(spans, "startTimeUnixNano", np.uint64, _parse_timestamp),
        "end": _extract_numbers(spans, "endTimeUnixNano", np.uint64, _parse_timestamp),
        "span_kind": _extract_numbers(spans, "kind", np.int32, lambda value: _parse_enum(value, _SPAN_KINDS)),
        "status": _extract_numbers(statuses, "code", np.int32, lambda value: _parse_enum(value, _STATUS_CODES)),
    }
    return columns, [
        *_build_text_field("@trace_state", spans, "traceState"),
        *_build_text_field("@status.message", statuses, "message"),
        *_build_list_field("@events", spans, "events", _parse_event),
        *_build_list_field("@links", spans, "links", _parse_link),
    ]


def _decode_logs(logs: list[Any]) -> tuple[dict[str, Any], list[pa.Table]]:
    columns = {
        "span_id": ids.to_uint64(_extract_ids(logs, ids.SPAN_ID_BYTES, "spanId")),
        "name": _extract_labels(logs, "eventName"),
        "start": _extract_numbers(logs, "timeUnixNano", np.uint64, _parse_timestamp),
        "end": _extract_numbers(logs, "observedTimeUnixNano", np.uint64, _parse_timestamp),
        "span_kind": _extract_numbers(logs, "severityNumber", np.int32, lambda value: _parse_enum(value, _SEVERITIES)),
    }
    bodies = {row: body for row, log in enumerate(logs) if (body := _parse_any_value(log.get("body"))) is not None}
    return columns, [
        *_build_field_attributes("@body", bodies),
        *_build_text_field("@severity_text", logs, "severityText"),
    ]
