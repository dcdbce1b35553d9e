"""Parses and validates a reviewer's edits, so that an approved edit is one that the agent can run."""

import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from threadledger.errors import BadInput

if TYPE_CHECKING:  # the command line imports this module, and must start without pydantic and polars
    from threadledger.governance.approvals.models import Write

_NUMBER = re.compile(r"[-+]?([0-9]+|[1-9][0-9]{0,2}(,[0-9]{3})+)(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_DECIMAL_STRING = re.compile(r"-?(0|[1-9][0-9]*)\.[0-9]+")
_INTEGER_STRING = re.compile(r"-?(0|[1-9][0-9]*)")
_POINT_AS_SEPARATOR = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
_GROUPED_NUMBER = re.compile(r"(?<![0-9.,])[1-9][0-9]{0,2}(,[0-9]{3})+(?![0-9]|,[0-9])")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_MAX_NUMBER_LENGTH = 1000
_MISSING = object()


def is_numeric(value: Any) -> bool:
    """Return whether `value` is a JSON number or a numeric string, such as a SQL decimal."""
    if isinstance(value, str):
        return bool(_DECIMAL_STRING.fullmatch(value) or _INTEGER_STRING.fullmatch(value))
    return type(value) in (int, float)


def parse_edited_value(original: Any, text: str, field_name: str) -> Any:
    """Convert `text` to the type of `original`. Raise `BadInput`, naming `field_name`, if `text` is ambiguous."""
    if isinstance(original, str):
        return _parse_string(original, text, field_name)
    if is_numeric(original):
        return _parse_json_number(original, text, field_name)
    description = {bool: "true or false", dict: "a JSON object", list: "a JSON array"}.get(type(original), "JSON")
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except ValueError, RecursionError:
        raise BadInput(f"{field_name} must be {description}") from None
    if original is not None and type(value) is not type(original):
        raise BadInput(f"{field_name} must be {description}")
    if match := _GROUPED_NUMBER.search(_JSON_STRING.sub('""', text)):
        raise BadInput(
            f"{field_name} is ambiguous at {match[0]}: omit a thousands separator, and put a space between two numbers"
        )
    literals = json.loads(text, parse_int=str, parse_float=str)
    return _parse_nested_numbers(original, value, literals, field_name)


def _parse_nested_numbers(original: Any, edited: Any, literals: Any, path: str) -> Any:
    """Apply `parse_edited_value` to each changed number of `original`. `literals` is `edited` with numbers as typed."""
    if isinstance(original, dict) and isinstance(edited, dict):
        return {
            key: _parse_nested_numbers(original.get(key), value, literals[key], f"{path}.{key}")
            for key, value in edited.items()
        }
    if isinstance(original, list) and isinstance(edited, list):
        # After an insertion or a deletion, the indices no longer correspond.
        originals = original if len(original) == len(edited) else [None] * len(edited)
        items = enumerate(zip(originals, edited, literals, strict=True))
        return [_parse_nested_numbers(*item, f"{path}[{index}]") for index, item in items]
    if not (is_numeric(original) and isinstance(literals, str)) or original == edited:
        return edited
    if isinstance(original, str) and isinstance(edited, str) and not _NUMBER.fullmatch(edited):
        return edited
    return parse_edited_value(original, literals, path)


def _parse_string(original: str, text: str, field_name: str) -> str:
    if not is_numeric(original):
        return text
    if quoted := re.fullmatch(r'"(.*)"', text.strip(), re.DOTALL):
        return quoted[1]
    if "." not in original and re.fullmatch("[0-9]+", text.strip()):
        return text.strip()  # an identifier keeps its leading zeros
    try:
        return f"{_parse_decimal(original, text, field_name):f}"
    except BadInput as error:
        raise BadInput(f"{error}; if it is text and no amount, put it in double quotes") from None


def _parse_json_number(original: float, text: str, field_name: str) -> float:
    number = _parse_decimal(original, text, field_name)
    is_integral = number == number.to_integral_value()
    is_exact_float = math.isfinite(float(number)) and Decimal(repr(float(number))) == number
    if not math.isfinite(float(number)) or not (is_integral or is_exact_float):
        raise BadInput(f"{field_name} must be a number that a 64-bit float holds exactly")
    return int(number) if is_integral and (isinstance(original, int) or not is_exact_float) else float(number)


def _parse_decimal(original: float | str, text: str, field_name: str) -> Decimal:
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if len(text) > _MAX_NUMBER_LENGTH or not _NUMBER.fullmatch(text):
        raise BadInput(f"{field_name} must be a number, such as 1200.5 or 1,200.50")
    if _POINT_AS_SEPARATOR.fullmatch(text) and len(str(original).partition(".")[2]) != 3:
        raise BadInput(f"{field_name} is ambiguous as {text}: write {text.replace('.', '')} or {text}0")
    return Decimal(text.replace(",", ""))


def check_number_format(original: Any, edited: Any, field_name: str) -> None:
    """Raise `BadInput` if `edited` replaces a number in `original` with a string that has thousands separators."""
    for name, old_value, new_value in _find_changes(original, edited, field_name):
        if (
            is_numeric(old_value)
            and isinstance(new_value, str)
            and "," in new_value
            and _NUMBER.fullmatch(new_value.strip())
        ):
            raise BadInput(f"{name} is a number, so send it without thousands separators")


def is_part_of_target(value: Any, target: str) -> bool:
    """Return whether the scalar `value` occurs in `target` as whole tokens, as `emea` does in `forecast/emea`."""
    tokens = _join_tokens(str(value)) if type(value) in (str, int) else ""
    return bool(tokens) and f"/{tokens}/" in f"/{_join_tokens(target)}/"


def is_target_selector(name: str, value: Any, write: Write) -> bool:
    """Return whether no edit can change `value`, which is the argument `name` or a leaf of it."""
    if write.target_arguments is not None:
        return name in write.target_arguments
    return name != write.after_argument and is_part_of_target(value, write.target)


def check_target_unchanged(arguments: dict[str, Any], edited_arguments: dict[str, Any], write: Write) -> None:
    """Raise `BadInput` if the edit can select another target than `write.target`, whose baseline is `write.before`."""
    if write.target_arguments is not None and arguments.keys() != edited_arguments.keys():
        name = min(arguments.keys() ^ edited_arguments.keys())
        raise BadInput(f"an edit of this write cannot add or remove the argument {name}")
    for name, value in arguments.items():
        for path, old_value, _ in _find_changes(value, edited_arguments.get(name), name):
            if is_target_selector(name, old_value, write):
                raise BadInput(
                    f"{path} selects the target {write.target}, which an edit cannot change;"
                    " reject or respond, so that the agent proposes the other write"
                )


def _join_tokens(text: str) -> str:
    return "/".join(re.findall(r"[^\W_]+", text.casefold()))


def _find_changes(original: Any, edited: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Yield the path, old value and new value of each changed leaf. A missing key or index has the value `_MISSING`."""
    if isinstance(original, dict) and isinstance(edited, dict):
        for key in original | edited:
            key_path = f"{path}.{key}" if path else key
            yield from _find_changes(original.get(key, _MISSING), edited.get(key, _MISSING), key_path)
    elif isinstance(original, list) and isinstance(edited, list):
        for index, (old_value, new_value) in enumerate(zip_longest(original, edited, fillvalue=_MISSING)):
            yield from _find_changes(old_value, new_value, f"{path}[{index}]")
    elif original != edited or isinstance(original, bool) != isinstance(edited, bool):
        yield path, original, edited
