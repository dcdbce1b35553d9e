"""A line-based diff of two texts, for display."""

import difflib
from typing import Literal, NamedTuple


class DiffLine(NamedTuple):
    """A `gap` replaces omitted lines. `before` and `after` are line numbers, from 1."""

    kind: Literal["same", "removed", "added", "gap"]
    before: int | None
    after: int | None
    text: str


def compute_line_diff(before: str, after: str) -> list[DiffLine]:
    old_lines, new_lines, diff = before.splitlines(), after.splitlines(), list[DiffLine]()
    for hunk in difflib.SequenceMatcher(None, old_lines, new_lines).get_grouped_opcodes():
        if diff:
            diff.append(DiffLine("gap", None, None, ""))
        for tag, old_start, old_end, new_start, new_end in hunk:
            old_indexes, new_indexes = range(old_start, old_end), range(new_start, new_end)
            if tag == "equal":
                offset = new_start - old_start
                diff += [DiffLine("same", index + 1, index + offset + 1, old_lines[index]) for index in old_indexes]
            else:
                diff += [DiffLine("removed", index + 1, None, old_lines[index]) for index in old_indexes]
                diff += [DiffLine("added", None, index + 1, new_lines[index]) for index in new_indexes]
    return diff
