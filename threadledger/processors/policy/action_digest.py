"""The action digest: one identifier for a tool call, independent of the formatting of its arguments."""

import hashlib
import unicodedata
from functools import lru_cache
from typing import Any

import orjson

from threadledger.processors.dialects.tool_arguments import parse_arguments

_MAX_DEPTH = 200


@lru_cache(maxsize=4096)
def canonicalize_name(name: str) -> str:
    """Normalize case and whitespace, which frameworks change in tool names."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().split())


def canonicalize_action(tool: str, arguments: Any) -> bytes:
    """Return `[tool, arguments]` as compact JSON, with sorted keys and integral floats written as integers."""
    action = [canonicalize_name(tool), parse_arguments(arguments)]
    try:
        text = orjson.dumps(action, option=orjson.OPT_SORT_KEYS)
        if b".0" in text:
            text = orjson.dumps(_convert_integral_floats(action, _MAX_DEPTH), option=orjson.OPT_SORT_KEYS)
    except orjson.JSONEncodeError:  # nesting exceeds the limit of orjson, or a string has an unpaired surrogate
        return ascii([action[0], arguments]).encode()
    return text


def compute_action_digest(tool: str, arguments: Any) -> str:
    return hashlib.sha256(canonicalize_action(tool, arguments)).hexdigest()


def _convert_integral_floats(value: Any, depth: int) -> Any:
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < 2**63 else value
    if depth and isinstance(value, dict):
        return {key: _convert_integral_floats(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list):
        return [_convert_integral_floats(item, depth - 1) for item in value]
    return value
