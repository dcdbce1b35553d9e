"""The stored JSON form of nested OTLP messages, which is the same for both encodings."""

from typing import Any

import orjson

Attributes = dict[str, Any]

TOO_DEEP = object()
"""Sentinel that replaces a value nested beyond the depth limit."""


def to_json(value: Any) -> bytes:
    """Serialize `value`. Return empty bytes if it contains `TOO_DEEP`, which causes its record to be refused."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return b""


def _omit_empty_fields(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def build_event(name: str, time: int, attributes: Attributes, dropped_count: int) -> dict[str, Any]:
    required_fields = {"name": name, "time": time, "attributes": attributes}
    return required_fields | {"dropped": dropped_count} if dropped_count else required_fields


def build_link(
    trace_id: str, span_id: str, attributes: Attributes, state: str, flags: int, dropped_count: int
) -> dict[str, Any]:
    optional_fields = _omit_empty_fields(trace_state=state, flags=flags, dropped=dropped_count)
    return {"trace_id": trace_id, "span_id": span_id, "attributes": attributes} | optional_fields


def build_dropped_counts(attributes: int, events: int = 0, links: int = 0) -> dict[str, Any]:
    return _omit_empty_fields(attributes=attributes, events=events, links=links)


def build_entity(schema_url: str, type_: str, id_keys: list[str], description_keys: list[str]) -> dict[str, Any]:
    return _omit_empty_fields(schema_url=schema_url, type=type_, id_keys=id_keys, description_keys=description_keys)


def build_resource(attributes: Attributes, schema_url: str, dropped_count: int, entities: list[Any]) -> dict[str, Any]:
    """Build a record's source, except for its `scope` key."""
    return {"resource": attributes} | _omit_empty_fields(
        schema_url=schema_url, dropped=dropped_count, entities=entities
    )


def build_scope(name: str, version: str, attributes: Attributes, schema_url: str, dropped_count: int) -> dict[str, Any]:
    return {"name": name, "version": version, "attributes": attributes} | _omit_empty_fields(
        schema_url=schema_url, dropped=dropped_count
    )
