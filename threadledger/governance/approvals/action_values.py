"""The values of an action: their keyed digests, their form for policy evaluation, and their display text."""

import hmac
import json
from decimal import Decimal
from typing import Any, NamedTuple

from threadledger.common.formatting import format_write_value
from threadledger.errors import BadInput, TooLargeError
from threadledger.governance.approvals.models import Action, Change, Write
from threadledger.records.attested.approvals import ProposalCreated

MAX_ACTION_BYTES = 256 * 1024
MAX_DEPTH = 64


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def to_canonical_json(value: Any) -> bytes:
    """Return JSON with sorted keys, in which 5.0 equals 5 but "5" and true do not."""
    try:
        return json.dumps(
            _normalize_numbers(value, MAX_DEPTH), ensure_ascii=False, sort_keys=True, allow_nan=False
        ).encode()
    except ValueError as error:
        raise BadInput(f"the values must be valid JSON: {error}") from None


def _normalize_numbers(value: Any, max_depth: int) -> Any:
    if not max_depth:
        raise ValueError(f"they exceed the maximum nesting depth of {MAX_DEPTH}")
    if isinstance(value, dict):
        return {key: _normalize_numbers(item, max_depth - 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_normalize_numbers(item, max_depth - 1) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def compute_keyed_digest(key: bytes, purpose: str, value: Any) -> str:
    """Return an HMAC, so that nobody without `key` can test a guess at a secret or an erased value."""
    return hmac.digest(key, to_canonical_json([purpose, value]), "sha256").hex()


def validate_action(action: Action) -> None:
    if (size_bytes := len(to_canonical_json(action.model_dump()))) > MAX_ACTION_BYTES:
        raise TooLargeError(f"the action takes {size_bytes} bytes as JSON; the limit is {MAX_ACTION_BYTES}")
    if action.write is None:
        return
    if "write" in action.arguments:
        raise BadInput("an action with a `write` cannot have an argument named `write`, which policies reserve for it")
    name = action.write.after_argument
    if name and (
        name not in action.arguments
        or to_canonical_json(action.arguments[name]) != to_canonical_json(action.write.after)
    ):
        raise BadInput(f"write.after_argument names {name!r}, but no such argument equals write.after")
    if unknown_names := set(action.write.target_arguments or ()) - action.arguments.keys():
        raise BadInput(f"write.target_arguments names {min(unknown_names)!r}, which is not among the arguments")


class Bindings(NamedTuple):
    """A keyed digest for each part of an action, so that an edit can replace one and a refusal can name one."""

    subject: str
    """Covers the tool and the target."""
    arguments: str
    before: str
    after: str

    @classmethod
    def from_proposal(cls, proposal: ProposalCreated) -> Bindings:
        return cls(proposal.bound_subject, proposal.bound_arguments, proposal.bound_before, proposal.bound_after)

    def compute_digest(self, key: bytes) -> str:
        return compute_keyed_digest(key, "action", list(self))

    def find_differences(self, other: Bindings) -> set[str]:
        """Return the names of the parts that differ in `other`."""
        return {name for name, left, right in zip(self._fields, self, other, strict=True) if left != right}


def compute_bindings(key: bytes, salt: str, action: Action) -> Bindings:
    write = action.write
    parts = ([action.tool, write and write.target], action.arguments, write and write.before, write and write.after)
    named_parts = zip(Bindings._fields, parts, strict=True)
    return Bindings._make(compute_keyed_digest(key, salt + name, value) for name, value in named_parts)


def has_equal_editable_values(left: Action, right: Action) -> bool:
    """Return whether two actions have equal arguments and an equal `write.after`."""
    left_json, right_json = (
        to_canonical_json([action.arguments, action.write and action.write.after]) for action in (left, right)
    )
    return left_json == right_json


def build_policy_arguments(action: Action) -> dict[str, Any]:
    """Return the arguments that policy conditions read. A non-numeric change meets every restricting condition."""
    if (write := action.write) is None:
        return action.arguments
    try:
        change = str(abs(Decimal(str(write.after)) - Decimal(str(write.before))))
    except ArithmeticError:
        change = "unknown"
    return action.arguments | {"write": write.model_dump(include={"target", "before", "after"}) | {"change": change}}


def list_changes(write: Write) -> list[Change]:
    before, after = write.before, write.after
    if isinstance(before, dict) and isinstance(after, dict):
        return [
            Change(field=name, before=_format_field(before, name), after=_format_field(after, name))
            for name in before | after
            if name not in before
            or name not in after
            or to_canonical_json(before[name]) != to_canonical_json(after[name])
        ]
    return [Change(field="", before=format_write_value(before), after=format_write_value(after))]


def summarize_action(action: Action) -> str:
    if action.write is None:
        arguments = ", ".join(f"{name}={_truncate_line(to_json(value))}" for name, value in action.arguments.items())
        return _truncate_line(f"{action.tool}({arguments})", 300)
    lines = (
        f"{line.field} {_truncate_line(line.before)} → {_truncate_line(line.after)}".lstrip()
        for line in list_changes(action.write)
    )
    return _truncate_line(f"{action.write.target}: {'; '.join(lines) or 'no change'}", 300)


def _format_field(values: dict[str, Any], name: str) -> str:
    return format_write_value(values[name]) if name in values else "(absent)"


def _truncate_line(text: str, max_length: int = 60) -> str:
    line = " ".join(text.split())
    return line if len(line) <= max_length else line[: max_length - 1] + "…"
