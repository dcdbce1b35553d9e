"""Read the YAML files that users write into pydantic models, and report validation errors by line.

Every scalar reaches the model as text (or None), and the field's type decides what it means.
So `2.50` stays an exact decimal, and `no`, `010` and `1:30` are not turned into something else.
"""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from threadledger.errors import BadInput

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000
MAX_REPORTED_ERRORS = 20

_NULL_LITERALS = {"", "~", "null", "Null", "NULL"}
_MESSAGES_BY_ERROR_TYPE = {
    "missing": "is required",
    "model_type": "should be a set of `key: value` lines",
    "dict_type": "should be a set of `key: value` lines",
    "list_type": "should be a list",
    "tuple_type": "should be a list",
    "string_type": "should be a single string",
}


@dataclass
class _Node:
    """A parsed value with its line number, and its size after alias expansion."""

    line: int
    value: Any
    children: dict[Any, _Node] = field(default_factory=dict)
    key_lines: dict[Any, int] = field(default_factory=dict)
    size: int = 1
    length: int = 0
    depth: int = 1


def read_text(path: Path) -> str:
    """Return the text of `path`, with its byte order mark removed and its line endings normalized."""
    try:
        with path.open("rb") as file:
            return decode_text(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def decode_text(data: bytes) -> str:
    _check_size(len(data))
    try:
        return normalize_text(data.decode(yaml.reader.Reader(data).encoding or "utf-8"))
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise BadInput(f"line {line}: not readable as text ({error.reason}); save the file as UTF-8") from None


def normalize_text(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip() + "\n"


def load_model[M: BaseModel](text: str, model: type[M]) -> M:
    """Validate the YAML `text` against `model`. Raise `BadInput` with one line for each validation error."""
    root = _parse_document(text)
    try:
        return model.model_validate({} if root.value is None else root.value)
    except ValidationError as error:
        errors = error.errors(include_url=False)
        keys = _list_model_keys(model)
        reported_errors = sorted(errors, key=lambda details: _locate_path(root, details["loc"])[0])[
            :MAX_REPORTED_ERRORS
        ]
        lines = [_format_validation_error(root, details, keys) for details in reported_errors]
        if len(errors) > MAX_REPORTED_ERRORS:
            lines.append(f"and {len(errors) - MAX_REPORTED_ERRORS} more")
        raise BadInput("\n".join(lines)) from None


def find_line_number(text: str, *path: str | int) -> int:
    """Return the line number of the value at `path`."""
    return _locate_path(_parse_document(text), path)[0]


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise BadInput(f"the file is larger than {MAX_BYTES >> 20} MiB")


def _parse_document(text: str) -> _Node:
    _check_size(len(text))
    text = normalize_text(text)
    try:
        events = yaml.parse(text.encode(errors="surrogatepass"), Loader=yaml.CSafeLoader)
        documents = (
            _build_node(next(events), events, {}, 1) for event in events if isinstance(event, yaml.DocumentStartEvent)
        )
        nonempty_documents = (document for document in documents if document.value is not None)
        root = next(nonempty_documents, _Node(1, None))
        if second_document := next(nonempty_documents, None):
            raise BadInput(f"line {second_document.line}: a second document starts here; the file must hold one")
        return root
    except yaml.MarkedYAMLError as error:
        raise BadInput(_format_syntax_error(error, text.split("\n"))) from None
    except yaml.reader.ReaderError as error:
        line = text.encode(errors="surrogatepass").count(b"\n", 0, error.position) + 1
        raise BadInput(f"line {line}: {error.reason}") from None


def _format_syntax_error(error: yaml.MarkedYAMLError, lines: list[str]) -> str:
    index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    message = f"line {index + 1}: {error.problem}"
    if error.context_mark and error.context_mark.line != index:
        message += f" ({error.context} on line {error.context_mark.line + 1})"
    if lines[index].lstrip(" ").startswith("\t"):
        return f"{message}; indent with spaces, not tabs"
    if "\xa0" in "".join(lines[max(index - 2, 0) : index + 1]):
        return f"{message}; there is a no-break space on or just above this line, where YAML requires an ASCII space"
    if lines[index].startswith("```"):
        return f"{message}; remove the ``` fence"
    return f"{message}; put quotes around text that starts with *" if "alias" in (error.context or "") else message


def _build_node(event: Any, events: Iterator[Any], anchors: dict[str, _Node], depth: int) -> _Node:
    line = event.start_mark.line + 1
    if isinstance(event, yaml.AliasEvent):
        if event.anchor not in anchors:
            raise BadInput(f"line {line}: *{event.anchor} names no earlier anchor; quote text that starts with *")
        return anchors[event.anchor]
    if event.tag not in (None, "tag:yaml.org,2002:str"):
        raise BadInput(f"line {line}: tags such as {event.tag} are not allowed")
    if depth > MAX_DEPTH:
        raise BadInput(f"line {line}: nested more than {MAX_DEPTH} levels deep")
    if isinstance(event, yaml.ScalarEvent):
        node = _Node(line, None if event.implicit[0] and event.value in _NULL_LITERALS else event.value)
        node.length = len(event.value)
    else:
        node = _build_collection(line, isinstance(event, yaml.MappingStartEvent), events, anchors, depth)
    if event.anchor:
        anchors[event.anchor] = node
    return node


def _build_collection(
    line: int, is_mapping: bool, events: Iterator[Any], anchors: dict[str, _Node], depth: int
) -> _Node:
    node = _Node(line, None)
    items = []
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        items.append(item := _build_node(event, events, anchors, depth + 1))
        node.size += item.size
        node.length += item.length
        node.depth = max(node.depth, item.depth + 1)
        if node.size > MAX_VALUES or node.length > 8 * MAX_BYTES or node.depth > MAX_DEPTH:
            raise BadInput(
                f"line {event.start_mark.line + 1}: too large once aliases are expanded "
                f"(the limits are {MAX_VALUES:,} values and {MAX_DEPTH} levels)"
            )
    if is_mapping:
        _add_mapping_entries(node, items)
        node.value = {key: child.value for key, child in node.children.items()}
    else:
        node.children = dict(enumerate(items))
        node.value = [item.value for item in items]
    return node


def _add_mapping_entries(node: _Node, items: list[_Node]) -> None:
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key.value, str):
            raise BadInput(f"line {key.line}: a key must be text")
        if key.value in node.children:
            raise BadInput(f"line {key.line}: `{key.value}` is already set on line {node.key_lines[key.value]}")
        node.children[key.value] = value
        node.key_lines[key.value] = key.line
    if merged := node.children.pop("<<", None):
        for source in merged.children.values() if isinstance(merged.value, list) else [merged]:
            if not isinstance(source.value, dict):
                raise BadInput(f"line {node.key_lines['<<']}: `<<` merges only sets of `key: value` lines")
            for name, child in source.children.items():
                node.children.setdefault(name, child)


def _locate_path(root: _Node, path: tuple[str | int, ...]) -> tuple[int, str]:
    """Return the line number of the deepest existing value on `path`, and that prefix of `path` as text."""
    node, line, name = root, root.line, ""
    for step in path:
        if step in node.children:
            line = node.key_lines.get(step, node.children[step].line)
            node = node.children[step]
            name += f"[{step + 1}]" if isinstance(step, int) else f".{step}"
    return line, name.removeprefix(".")


def _list_model_keys(model: type[BaseModel]) -> list[str]:
    schema = model.model_json_schema()
    return [key for part in [schema, *schema.get("$defs", {}).values()] for key in part.get("properties", ())]


def _format_validation_error(root: _Node, details: ErrorDetails, keys: list[str]) -> str:
    line, name = _locate_path(root, details["loc"])
    kind, input_value = details["type"], details["input"]
    message = _MESSAGES_BY_ERROR_TYPE.get(kind, details["msg"].removeprefix("Value error, ").removeprefix("Input "))
    if kind == "extra_forbidden":
        key = str(details["loc"][-1])
        close_matches = difflib.get_close_matches(key.lower()[:80], keys, n=1)
        hint = (
            ""
            if not close_matches
            else "; it belongs elsewhere"
            if close_matches[0] == key
            else f"; did you mean `{close_matches[0]}`?"
        )
        message = f"unknown key{hint}"
    elif kind == "missing":
        message = f"`{details['loc'][-1]}` {message}"
    elif input_value is None:
        message = f"has no value; it {message}" if message.startswith("should") else f"has no value; {message}"
    elif isinstance(input_value, str) and input_value[:60] not in message:
        message += f" (found `{input_value[:60]}`)"
    return f"line {line}: {name or 'the file'}: {message}"
