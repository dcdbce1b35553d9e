"""A proposal's values as form fields, which a reviewer edits without writing JSON. Each value keeps its type."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from threadledger.common import formatting
from threadledger.governance.approvals import action_values, edit_values
from threadledger.governance.approvals.models import Proposal

# The form parser accepts 1,000 fields, and a proposal with more values must still be decidable.
MAX_FIELD_COUNT = 900


@dataclass(frozen=True)
class FormField:
    name: str
    label: str
    value: Any
    selects_target: bool = False

    @property
    def kind(self) -> str:
        return {str: "text", bool: "choice", int: "number", float: "number"}.get(type(self.value), "json")

    @property
    def initial_text(self) -> str:
        """The text that a browser submits for the unmodified field, apart from line endings."""
        return _normalize_newlines(formatting.format_text(self.value)).replace("\0", "\ufffd")

    def is_modified(self, form: Mapping[str, Any]) -> bool:
        return self._get_text(form) != self.initial_text

    def parse_value(self, form: Mapping[str, Any]) -> Any:
        if not self.is_modified(form):
            return self.value
        return edit_values.parse_edited_value(self.value, self._get_text(form), self.label)

    def _get_text(self, form: Mapping[str, Any]) -> str:
        return _normalize_newlines(str(form.get(self.name, self.initial_text)))


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _build_write_fields(proposal: Proposal) -> list[FormField]:
    if not (write := proposal.write):
        return []
    after = write.after if isinstance(write.after, dict) else {write.after_argument or write.target: write.after}
    selects_target = edit_values.is_target_selector(write.after_argument, write.after, write)
    return [
        FormField(f"after-{index}", label, value, selects_target) for index, (label, value) in enumerate(after.items())
    ]


def _build_argument_fields(proposal: Proposal) -> list[FormField]:
    """Omit `write.after_argument`, which the gate keeps equal to `write.after`."""
    write = proposal.write
    return [
        FormField(
            f"argument-{index}", label, value, bool(write and edit_values.is_target_selector(label, value, write))
        )
        for index, (label, value) in enumerate(proposal.arguments.items())
        if not (write and write.after_argument and label == write.after_argument)
    ]


def build_fields(proposal: Proposal) -> list[FormField]:
    fields = _build_write_fields(proposal) + _build_argument_fields(proposal) if proposal.editable else []
    return fields if len(fields) <= MAX_FIELD_COUNT else []


def parse_edit(proposal: Proposal, form: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the `arguments` and `after` of `proposal` as edited in `form`, or None if it changes no value."""
    arguments = {field.label: field.parse_value(form) for field in _build_argument_fields(proposal)}
    original: dict[str, Any] = {"arguments": proposal.arguments}
    edit: dict[str, Any] = {"arguments": proposal.arguments | arguments}
    if write := proposal.write:
        after = {field.label: field.parse_value(form) for field in _build_write_fields(proposal)}
        edit["after"] = after if isinstance(write.after, dict) else after[write.after_argument or write.target]
        original["after"] = write.after
    return edit if action_values.to_canonical_json(edit) != action_values.to_canonical_json(original) else None
