"""The difference between two states."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

Path = tuple[str | int, ...]
_MAX_DEPTH = 32


class StateChange(NamedTuple):
    path: Path
    kind: Literal["added", "removed", "changed"]
    before: Any = None
    after: Any = None


def iter_changes(before: Any, after: Any, path: Path = ()) -> Iterator[StateChange]:
    """Yield the changes from `before` to `after`. List items match by `id` if all ids are unique, else by index."""
    if isinstance(before, dict) and isinstance(after, dict) and len(path) < _MAX_DEPTH:
        old, new = ({key: (key, item) for key, item in side.items()} for side in (before, after))
    elif isinstance(before, list) and isinstance(after, list) and len(path) < _MAX_DEPTH:
        by_id = _has_ids(before) and _has_ids(after)
        old, new = (
            {item["id"] if by_id else index: (index, item) for index, item in enumerate(side)}
            for side in (before, after)
        )
        if [key for key in old if key in new] != [key for key in new if key in old]:  # reordered
            old, new = ({index: (index, item) for index, item in enumerate(side)} for side in (before, after))
    else:
        if before != after or isinstance(before, bool) != isinstance(after, bool):
            yield StateChange(path, "changed", before, after)
        return
    yield from (StateChange((*path, step), "removed", item) for key, (step, item) in old.items() if key not in new)
    for key, (step, item) in new.items():
        if key in old:
            yield from iter_changes(old[key][1], item, (*path, step))
        else:
            yield StateChange((*path, step), "added", None, item)


def _has_ids(items: list[Any]) -> bool:
    return len({item["id"] for item in items if isinstance(item, dict) and isinstance(item.get("id"), str)}) == len(
        items
    )
