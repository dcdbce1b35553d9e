"""Field types that the sections of a policy share."""

import re
from datetime import timedelta
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?) *(s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?|w|weeks?)")
_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_MAX_DURATION = timedelta(days=366)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def _to_lowercase(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _to_list(value: Any) -> Any:
    if value == []:
        raise ValueError("the list is empty; add an item or omit the key")
    return [value] if isinstance(value, str) else value


def _parse_duration(value: Any) -> timedelta:
    match = _DURATION.fullmatch(str(value).lower())
    seconds = float(match[1]) * _SECONDS_BY_UNIT[match[2][0]] if match else 0
    if not 0 < seconds <= _MAX_DURATION.total_seconds():
        raise ValueError("should be a duration of at most 366 days, such as 90s, 15m, 4h or 2d")
    return timedelta(seconds=seconds)


def _validate_name(value: Any) -> Any:
    if isinstance(value, str) and "," in value:
        raise ValueError("a name cannot contain a comma; write a list as [a, b]")
    return value


type AnyCase[T] = Annotated[T, BeforeValidator(_to_lowercase)]
type OneOrMore[T] = Annotated[tuple[T, ...], BeforeValidator(_to_list)]
Duration = Annotated[timedelta, BeforeValidator(_parse_duration)]
Title = Annotated[str, Field(min_length=1, max_length=200)]
Name = Annotated[Title, BeforeValidator(_validate_name)]
