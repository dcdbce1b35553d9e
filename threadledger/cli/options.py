"""Options that mean the same in every command."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

_RELATIVE_TIME = re.compile(r"(\d{1,6}) ?([smhdw])", re.IGNORECASE)
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def parse_time(text: str) -> str:
    """Convert a relative or an ISO 8601 time to the API's format. A time with no zone is in UTC."""
    try:
        if match := _RELATIVE_TIME.fullmatch(text.strip()):
            return (datetime.now(UTC) - timedelta(**{_UNITS[match[2].lower()]: int(match[1])})).isoformat()
        timestamp = datetime.fromisoformat(text.strip())
        return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).astimezone(UTC).isoformat()
    except ValueError, OverflowError:
        raise typer.BadParameter(f"write 30m, 24h, 7d, 2026-01-31 or 2026-01-31T09:00+01:00, not {text!r}") from None


def _validate_time_range(context: typer.Context, option: typer.CallbackParam, time: str | None) -> str | None:
    parameters = context.params | {option.name: time}
    if (since := parameters.get("since")) and (until := parameters.get("until")) and since >= until:
        raise typer.BadParameter("--since must be earlier than --until")
    return time


def _reject_empty(name: str | None) -> str | None:
    """Reject an empty value, so that a script's unset variable is not taken for a filter or for its absence."""
    if name == "":
        raise typer.BadParameter("the value is empty")
    return name


def _build_filter_option(noun: str, metavar: str = "NAME") -> Any:
    return typer.Option(f"--{noun}", metavar=metavar, callback=_reject_empty, help=f"Only this {noun}.")


def split_values(values: list[str] | None) -> list[str]:
    """Flatten an option that may be repeated or contain comma-separated values."""
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


Since = Annotated[
    str | None,
    typer.Option(
        parser=parse_time,
        callback=_validate_time_range,
        metavar="TIME",
        help="From this time: 24h, 7d or 2026-01-31 (UTC).",
    ),
]
Until = Annotated[
    str | None, typer.Option(parser=parse_time, callback=_validate_time_range, metavar="TIME", help="Before this time.")
]
Limit = Annotated[int, typer.Option("--limit", "-n", min=1, metavar="N", help="The maximum number of items.")]
Thread = Annotated[str | None, _build_filter_option("thread", "ID")]
Agent = Annotated[str | None, _build_filter_option("agent")]
Model = Annotated[str | None, _build_filter_option("model")]
Tool = Annotated[str | None, _build_filter_option("tool")]
User = Annotated[str | None, _build_filter_option("user", "ID")]
Service = Annotated[str | None, _build_filter_option("service")]
Environment = Annotated[str | None, _build_filter_option("environment")]
Attribute = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only with this attribute. May be repeated.")
]
Full = Annotated[bool, typer.Option("--full", help="Do not shorten long messages and values.")]
