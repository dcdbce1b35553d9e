"""Terminal output. Text from a sender is never interpreted as markup or as an escape sequence."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from typing import TYPE_CHECKING, Any

from threadledger.common import formatting

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.text import Text

Json = dict[str, Any]

PIPE_WIDTH = 10_000  # large enough that one row is one line
_ERROR_STYLE, _WARNING_STYLE = "red", "yellow"
STYLES = {
    **dict.fromkeys(("failed", "critical", "high", "rejected", "denied", "deny", "problem"), _ERROR_STYLE),
    **dict.fromkeys(("waiting", "medium", "pending", "claimed", "stale", "expired", "hold", "note"), _WARNING_STYLE),
    **dict.fromkeys(("approved", "committed", "ok"), "green"),
    "running": "cyan",
}


def escape_text(text: object) -> str:
    """Escape every control or invisible character except line breaks."""
    return formatting.escape_invisible(str(text).replace("\r\n", "\n")).replace("\r", "⟨U+000D⟩")


def build_text(*parts: object) -> Text:
    """Concatenate `parts`. Each is a value, a (value, style) pair, or a `Text`."""
    from rich.text import Text

    text = Text()
    for part in parts:
        value, style = part if isinstance(part, tuple) else (part, None)
        text.append(value if isinstance(value, Text) else Text(escape_text(value), style or ""))
    return text


def escape_line(value: object) -> str:
    """Escape `value`, line breaks included, so that a name or an id cannot start a line."""
    return escape_text(value).replace("\n", "⟨U+000A⟩").replace("\t", " ")


def render_status(status: str) -> Text:
    return build_text((escape_line(status), STYLES.get(status)))


@cache
def get_console(stderr: bool = False) -> Console:
    from rich.console import Console

    class PipeConsole(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else PIPE_WIDTH
    return PipeConsole(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def print_renderable(renderable: RenderableType, stderr: bool = False) -> None:
    """Print `renderable` without the trailing spaces that rich adds."""
    from rich.segment import Segment, Segments

    console, segments = get_console(stderr), []
    for line in console.render_lines(renderable, pad=False):
        while line and not line[-1].text.strip():
            line.pop()
        segments += [*line[:-1], *(last._replace(text=last.text.rstrip()) for last in line[-1:]), Segment.line()]
    console.print(Segments(segments), crop=False)


def print_line(*parts: object) -> None:
    print_renderable(build_text(*parts, "" if parts else " "))


def print_hint(text: str) -> None:
    """Print `text` on standard error, so that it never mixes with a script's data."""
    sys.stdout.flush()
    print_renderable(build_text((text, "dim")), stderr=True)


def write_document(document: str) -> None:
    """Write `document` unchanged to a file or a pipe, and escaped to a terminal."""
    sys.stdout.buffer.write(
        (escape_text(document.removeprefix("\ufeff")) if sys.stdout.isatty() else document).encode()
    )


def print_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


def show_spinner(description: str) -> contextlib.AbstractContextManager[object]:
    """Show a spinner if standard error is a terminal."""
    return get_console(True).status(build_text(description)) if sys.stderr.isatty() else contextlib.nullcontext()


def track_progress[Item](items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    from rich.progress import track

    yield from track(
        items, description, total, console=get_console(True), transient=True, disable=not sys.stderr.isatty()
    )


def format_amount(amount: str | None) -> str:
    return "unpriced" if amount is None else formatting.format_money(Decimal(amount))


def format_cost(totals: Json) -> str:
    """Format the cost of `totals`, with `+` if it excludes unpriced calls."""
    return format_amount(totals["cost_usd"]) + ("+" if totals["unpriced_calls"] else "")


def parse_timestamp(text: str) -> datetime:
    return datetime.fromisoformat(text).astimezone(UTC)


def format_timestamp(text: str) -> str:
    return f"{parse_timestamp(text):%Y-%m-%d %H:%M}"


def format_recent_time(text: str) -> str:
    """Format a time as relative on a terminal, and as absolute otherwise."""
    return formatting.format_relative_time(parse_timestamp(text)) if sys.stdout.isatty() else format_timestamp(text)


def format_erasure(response: Json) -> str:
    """Return a note on when the thread or step was erased, or an empty string."""
    return f"content and identifiers erased {format_timestamp(response['erased'])} UTC" if response["erased"] else ""


def join_fields(*items: object) -> str:
    return " · ".join(escape_line(item) for item in items if item)
