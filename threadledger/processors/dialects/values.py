"""Lenient parsing and conversion of attribute values, whose structure depends on the sender."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json, to_json

Attributes = Mapping[str, Any]

# Matches complete escape sequences from left to right, so that an escaped backslash never starts one.
_SURROGATE_ESCAPE_PATTERN = re.compile(r"(\\ud[89ab]\w\w\\ud[c-f]\w\w|\\\\)|\\ud[89a-f]\w\w", re.IGNORECASE)
_OBJECT_LIST_PATTERN = re.compile(r'\s*\[\s*(\{\s*"[^"]{0,40}")')
_MAX_KEY_DEPTH = 16
_TAIL_LENGTH = 8192  # characters


class TruncatedList(list[Any]):
    """The parseable prefix of a JSON list that the sender's attribute length limit truncated."""


def parse_container(value: Any) -> Any:
    """Parse `value` if it is the JSON text of an object or a list; otherwise return it unchanged."""
    if not isinstance(value, str) or value.lstrip()[:1] not in ("{", "["):
        return value
    try:
        return from_json(value)
    except ValueError:
        pass
    try:  # JavaScript can truncate text between the halves of a surrogate pair
        return from_json(_SURROGATE_ESCAPE_PATTERN.sub(lambda escape: escape[1] or "\ufffd", value))
    except ValueError:
        return value


def parse_literal(text: str) -> Any:
    """Parse `text` as any JSON value, including a number or a boolean. Return it unchanged if it is not valid JSON."""
    try:
        return from_json(text)
    except ValueError:
        return text


def parse_partial(value: Any) -> Any:
    """Parse `value` like `parse_container`, but return a `TruncatedList` for a truncated list of objects."""
    value = parse_container(value)
    if isinstance(value, str) and _OBJECT_LIST_PATTERN.match(value):
        try:
            return TruncatedList(from_json(value, allow_partial="trailing-strings"))
        except ValueError:
            pass
    return value


def parse_last_items(value: Any) -> list[Any]:
    """Parse only the last items of a long JSON list of objects. Return an empty list on failure."""
    if (
        not isinstance(value, str)
        or len(value) < 4 * _TAIL_LENGTH
        or not (first_key_match := _OBJECT_LIST_PATTERN.match(value))
    ):
        return []
    offset = len(value) - _TAIL_LENGTH
    for _ in range(8):
        if (offset := value.rfind(first_key_match[1], 2 * _TAIL_LENGTH, offset)) < 0:
            break
        # If `offset` is at a nested object, the brackets are unbalanced and parsing fails.
        if isinstance(items := parse_container("[" + value[offset:]), list):
            return items
    return []


def parse_first_items(text: str) -> list[Any]:
    """Parse the complete items at the start of a list for which `parse_last_items` succeeded."""
    return to_list(parse_partial(text[: 2 * _TAIL_LENGTH]))[:-1]


def to_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else to_json(value).decode()


def to_dict(value: Any) -> dict[str, Any]:
    value = parse_container(value)
    return value if isinstance(value, dict) else {}


def to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def to_number(value: Any) -> float | None:
    try:
        return float(value)
    except TypeError, ValueError, OverflowError:
        return None


def get_first(source: Attributes, *keys: str) -> Any:
    """Return the first value in `source` under `keys` that is not None."""
    for key in keys:
        if (value := source.get(key)) is not None:
            return value
    return None


def select_by_prefix(attributes: Attributes, prefix: str) -> dict[str, Any]:
    return {key[len(prefix) :]: value for key, value in attributes.items() if key.startswith(prefix)}


def unflatten_list(attributes: Attributes, prefix: str) -> list[Any] | None:
    """Build the list that keys such as `{prefix}.0.role` encode. Return None if there are no such keys."""
    tree: dict[str, Any] = {}
    for key, value in select_by_prefix(attributes, prefix + ".").items():
        *path, leaf = key.split(".", _MAX_KEY_DEPTH)
        if not (path or [leaf])[0].isdecimal():
            continue
        node = tree
        for segment in path:
            if not isinstance(node.get(segment), dict):
                node[segment] = {}
            node = node[segment]
        node.setdefault(leaf, value)
    return to_list(_convert_index_dicts(tree)) if tree else None


def _convert_index_dicts(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if all(map(str.isdecimal, node)):
        return [_convert_index_dicts(node[index]) for index in sorted(node, key=lambda index: (len(index), index))]
    return {key: _convert_index_dicts(value) for key, value in node.items()}


def collect_texts(value: Any) -> list[str]:
    """Return every string and number in `value` as text, including those in nested JSON text."""
    texts, stack = [], [value]
    while stack:
        item = parse_container(stack.pop())
        if isinstance(item, dict | list):
            stack.extend(item.values() if isinstance(item, dict) else item)
        elif item is not None:
            texts.append(to_text(item))
    return texts
