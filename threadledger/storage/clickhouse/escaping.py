"""Formats values as SQL literals, for key lists that are too long for a bound parameter."""

from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl

from threadledger.common.timestamps import MAX_TIMESTAMP_NS


def format_literal(value: str | bytes | int | tuple[Any, ...]) -> str:
    """Return `value` as an SQL literal. Text is hex-encoded, so it needs no escaping."""
    if isinstance(value, tuple):
        return f"({format_literals(value)})"
    if isinstance(value, int):
        return str(int(value))
    return f"x'{(value.encode() if isinstance(value, str) else value).hex()}'"


def format_literals(values: Iterable[Any]) -> str:
    return ",".join(map(format_literal, values))


def format_timestamp(timestamp_ns: int) -> str:
    """Return a DateTime64 expression for `timestamp_ns`, clamped to the range of that type."""
    return f"fromUnixTimestamp64Nano({min(max(timestamp_ns, 0), MAX_TIMESTAMP_NS)}::Int64)"


def build_in_predicate(keys: pl.DataFrame) -> str:
    """Return a predicate that matches the rows that equal a row of `keys` in all of its columns."""
    return f"({', '.join(keys.columns)}) IN ({format_literals(keys.iter_rows())})" if keys.height else "0"


def format_settings(settings: Mapping[str, str | int]) -> str:
    """Return a SETTINGS clause with a leading space, or an empty string. The values must not come from users."""
    assignments = ", ".join(f"{name} = {value!r}" for name, value in settings.items())
    return f" SETTINGS {assignments}" if settings else ""
