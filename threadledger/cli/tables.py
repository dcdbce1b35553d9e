"""Tables that fit the terminal."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from threadledger.cli.terminal import build_text, escape_line, get_console, print_renderable

if TYPE_CHECKING:
    from rich.text import Text

_NUMERIC_CELL = re.compile(r"[-−<$]*[\d,.]+( ?([kMBT%+sh]|ms|min))?|unpriced|")
_COLUMN_GAP, _MIN_COLUMN_WIDTH, _MAX_ID_LENGTH = 2, 18, 40


def _get_max_word_length(cells: Iterable[Text]) -> int:
    return max((len(word) for cell in cells for word in cell.plain.split()), default=0)


def print_table(headings: Iterable[str], rows: Iterable[Iterable[Any]], optional_columns: Sequence[str] = ()) -> None:
    """Print cells as text.

    If the table is too wide, drop `optional_columns` in order, then wrap the widest, ids last.
    """
    from rich.table import Table
    from rich.text import Text

    cells = [[cell if isinstance(cell, Text) else build_text(escape_line(cell)) for cell in row] for row in rows]
    if not cells:
        return
    columns = dict(zip(headings, zip(*cells, strict=True), strict=True))
    widths = {name: max(len(name), *(cell.cell_len for cell in column)) for name, column in columns.items()}

    def get_excess_width() -> int:
        return sum(widths.values()) + _COLUMN_GAP * (len(widths) - 1) - get_console().width

    for name in optional_columns:
        if get_excess_width() > 0 or not any(columns.get(name, ())):
            widths.pop(name, None)
    word_widths = {
        name: max(min(_get_max_word_length(columns[name]), _MAX_ID_LENGTH), _MIN_COLUMN_WIDTH) for name in widths
    }
    for min_widths in word_widths, dict.fromkeys(widths, _MIN_COLUMN_WIDTH):
        widths = {name: min(width, get_console().width) for name, width in widths.items()}
        while get_excess_width() > 0 and (shrinkable := [name for name in widths if widths[name] > min_widths[name]]):
            widths[max(shrinkable, key=widths.__getitem__)] -= 1

    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for name, width in widths.items():
        is_numeric = all(_NUMERIC_CELL.fullmatch(cell.plain) for cell in columns[name])
        table.add_column(
            build_text(name), justify="right" if is_numeric else "left", overflow="fold", max_width=max(width, 1)
        )
    for row in zip(*(columns[name] for name in widths), strict=True):
        table.add_row(*row)
    print_renderable(table)


def print_fields(rows: Iterable[tuple[Any, Any]], stderr: bool = False) -> None:
    """Print each label with its wrapped value beside it. Empty values are omitted."""
    from rich.table import Table

    grid = Table.grid(padding=(0, _COLUMN_GAP))
    grid.add_column(no_wrap=True, overflow="ignore")
    grid.add_column(overflow="fold")
    for label, value in rows:
        if value:
            grid.add_row(build_text((label, "bold")), build_text(value))
    print_renderable(grid, stderr)
