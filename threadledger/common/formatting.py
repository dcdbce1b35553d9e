"""Formats amounts, times and values for pages, reports and commands.

Templates use each function as a filter, named without its `format_` prefix.
"""

import json
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal, InvalidOperation
from typing import Any

# Control characters, zero-width characters, direction overrides and tags, which can disguise a value.
_INVISIBLE_CHARACTERS = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff\U000e0000-\U000e007f]"
)
_MIN_DISPLAYED_AMOUNT = Decimal("0.0001")


def format_money(amount: Decimal) -> str:
    if amount < 0:
        return f"−{format_money(-amount)}"
    if not amount or amount >= Decimal("0.99995"):
        return f"${amount:,.2f}"
    return f"${amount:.4f}" if amount >= _MIN_DISPLAYED_AMOUNT else f"<${_MIN_DISPLAYED_AMOUNT}"


def format_number(count: float) -> str:
    return f"{count:,}"


def format_compact(count: float) -> str:
    for scale, suffix in (1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"):
        if count >= max(scale * 0.9995, 10_000):
            return f"{count / scale:.3g}{suffix}"
    return f"{count:,}"


def pluralize(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def compute_percentage(part: float | Decimal, total: float | Decimal) -> float:
    """Return `part` as a percentage of `total`, clamped to the range from 0 to 100."""
    return round(min(max(100 * float(part) / float(total), 0), 100), 2) if total else 0


def format_percent(part: float | Decimal, total: float | Decimal = 1) -> str:
    value = compute_percentage(part, total)
    return "<1%" if part and value < 1 else f"{value:.0f}%"


def format_duration(length: timedelta | float) -> str:
    """Format `length`, which is a timedelta or a number of milliseconds."""
    seconds = max(length.total_seconds() if isinstance(length, timedelta) else length / 1000, 0)
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 or not seconds else "<1 ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    for unit_seconds, unit, subunit_seconds, subunit in (
        (86400, "d", 3600, "h"),
        (3600, "h", 60, "min"),
        (60, "min", 1, "s"),
    ):
        unit_count, remainder = divmod(round(seconds), unit_seconds)
        if unit_count:
            return f"{unit_count} {unit} {remainder // subunit_seconds} {subunit}".removesuffix(f" 0 {subunit}")
    raise AssertionError(seconds)


def format_date(timestamp: datetime) -> str:
    return f"{timestamp.day} {timestamp:%b %Y}"


def format_datetime(timestamp: datetime) -> str:
    timestamp = timestamp.astimezone(UTC)
    return f"{format_date(timestamp)}, {timestamp:%H:%M:%S} UTC"


def format_time(timestamp: datetime) -> str:
    return f"{timestamp.astimezone(UTC):%H:%M:%S}"


def format_relative_time(timestamp: datetime) -> str:
    seconds = (datetime.now(UTC) - timestamp).total_seconds()
    if abs(seconds) >= 7 * 86400:
        return format_date(timestamp.astimezone(UTC))
    for unit_seconds, unit in (86400, "d"), (3600, "h"), (60, "min"):
        if abs(seconds) >= unit_seconds:
            amount = f"{round(abs(seconds) / unit_seconds)} {unit}"
            return f"{amount} ago" if seconds > 0 else f"in {amount}"
    return "just now" if seconds > -5 else "in under a minute"


def format_label(name: str) -> str:
    """Format an identifier such as `budget_exceeded` as "Budget exceeded"."""
    return name[:1].upper() + name[1:].replace("_", " ")


def format_sentence(message: str) -> str:
    """End `message` with a period, and capitalize its first word if that has only lowercase letters."""
    first_word = message.partition(" ")[0]
    message = (
        first_word.capitalize() + message[len(first_word) :]
        if first_word.isalpha() and first_word.islower()
        else message
    )
    return message if not message or message[-1] in ".?!" else f"{message}."


def format_text(value: Any, indent: int | None = 2) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=indent, ensure_ascii=False, default=str)


def format_one_line(value: Any, width: int = 160) -> str:
    if isinstance(value, dict):
        value = ", ".join(f"{name}: {format_text(item, None)[:width]}" for name, item in value.items())
    collapsed = " ".join(format_text(value, None)[: 4 * width].split())
    return collapsed if len(collapsed) <= width else collapsed[: width - 1] + "…"


def format_write_value(value: Any) -> str:
    """Format a value of a proposed write.

    Numbers get separators, and so does a decimal string with a fraction, which is how SQL decimals arrive.
    """
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,}"
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    try:
        is_decimal = "." in value and "E" not in value and str(Decimal(value)) == value
    except InvalidOperation:
        is_decimal = False
    return f"{Decimal(value):,}" if is_decimal else value or '""'


def escape_invisible(value: str) -> str:
    return _INVISIBLE_CHARACTERS.sub(lambda match: f"⟨U+{ord(match[0]):04X}⟩", value)


def shorten_id(identifier: str, length: int = 8) -> str:
    """Keep the end of a long `identifier`: checkpoint ids start with a timestamp, so consecutive ones differ at the
    end.
    """
    return identifier if len(identifier) <= 2 * length else f"…{identifier[-length:]}"


def build_evidence_filename(thread_id: str) -> str:
    """Return a name that is safe in an HTTP header, in a shell and on any file system."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', thread_id)[:80].strip('-') or 'thread'}.evidence.zip"
