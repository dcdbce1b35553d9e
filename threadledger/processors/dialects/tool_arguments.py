"""Parsing of tool arguments from JSON or from a Python `repr`."""

import ast
import json
import warnings
from typing import Any

import orjson

MAX_REPR_LENGTH = 2**16  # characters; the parser itself rejects more than 200 nesting levels
_PARSER_FILENAME = "<tool arguments>"
warnings.filterwarnings(
    "ignore", module=_PARSER_FILENAME
)  # the parser's warnings would quote a sender's text in the log


def parse_arguments(arguments: Any) -> Any:
    """Parse `arguments`, which is text or a Python object. Return text that is neither JSON nor a `repr` unchanged."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, default=str)
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return parse_repr(text)


def parse_repr(value: Any) -> Any:
    """Parse `value` as the `repr` of a JSON-compatible dict or list. Return `value` unchanged if it is not one."""
    if not isinstance(value, str) or len(value) > MAX_REPR_LENGTH or not value.lstrip().startswith(("{", "[")):
        return value
    try:
        return orjson.loads(json.dumps(ast.literal_eval(ast.parse(value.strip(), _PARSER_FILENAME, "eval"))))
    except SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError:
        return value
