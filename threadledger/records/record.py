"""A single record as a dataclass, and the typed text encoding of attribute values."""

import base64
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import orjson


class Kind(IntEnum):
    SPAN = 1
    LOG = 2
    ATTESTED = 3


@dataclass(slots=True)
class Record:
    """Ids are hex, and empty if absent.

    A log record stores its time in `start`, its observed time in `end` and its severity in `span_kind`.
    """

    kind: Kind = Kind.SPAN
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str = ""
    name: str = ""
    start: int = 0
    end: int = 0
    span_kind: int = 0
    status: int = 0
    flags: int = 0
    source: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    tenant: str = ""
    received: int = 0
    redaction: str = ""
    log_id: str = ""
    seq: int = 0


STRING, INT, DOUBLE, BOOL, JSON, BYTES, EMPTY = b"sidbjyn"

# JSON has no bytes and no NaN, so inside arrays and maps they are objects with one of these keys.
BYTES_KEY, DOUBLE_KEY = "@bytes", "@double"


def escape_client_key(key: str) -> str:
    """Double a leading `@` in a client's key, because keys that start with a single `@` are reserved."""
    return "@" + key if key[:1] == "@" else key


def to_nested_value(value: Any) -> Any:
    """Convert a scalar to its representation inside an array or a map."""
    if isinstance(value, bytes):
        return {BYTES_KEY: base64.b64encode(value).decode()}
    if isinstance(value, float) and not math.isfinite(value):
        return {DOUBLE_KEY: repr(value)}
    return value


def to_text(value: Any) -> tuple[int, str]:
    if type(value) is int:
        return INT, str(value)
    match value:
        case str():
            return STRING, value
        case bool():
            return BOOL, "true" if value else "false"
        case int():
            return INT, str(int(value))
        case float():
            return DOUBLE, repr(value)
        case bytes():
            return BYTES, base64.b64encode(value).decode()
        case None:
            return EMPTY, ""
    return JSON, orjson.dumps(value, default=to_nested_value).decode()


_PARSERS: dict[int, Callable[[str], Any]] = {
    INT: int,
    DOUBLE: float,
    BOOL: "true".__eq__,
    JSON: orjson.loads,
    BYTES: base64.b64decode,
    EMPTY: lambda _: None,
}


def from_text(type_: int, text: str) -> Any:
    if type_ == STRING:
        return text
    try:
        return _PARSERS[type_](text)
    except KeyError, ValueError:  # a tampered row must remain readable, so that verification can report it
        return text
