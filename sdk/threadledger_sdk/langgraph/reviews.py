"""Parses interrupt values into actions under review, and resume values into decisions."""

from typing import Any

from threadledger_sdk.events import Attributes, to_json
from threadledger_sdk.langgraph.blobs import convert_to_json_value

_REVIEWER_KEYS = ("reviewer", "approver", "approved_by", "decided_by", "user", "user_id")
_ALIASES_BY_DECISION = {
    "approve": ("approve", "approved", "accept", "accepted", "allow", "yes", "y", "continue", "confirm"),
    "reject": ("reject", "rejected", "deny", "denied", "decline", "declined", "no", "n", "ignore", "cancel"),
    "edit": ("edit", "edited", "update", "modify"),
}
_DECISIONS_BY_ALIAS = {alias: decision for decision, aliases in _ALIASES_BY_DECISION.items() for alias in aliases}
_GATED_ATTRIBUTE = "threadledger.review.gated"


def _get_first_value(source: object, *keys: str) -> Any:
    return (
        next((source[key] for key in keys if source.get(key) is not None), None) if isinstance(source, dict) else None
    )


def to_text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else to_json(value)


def _unwrap_batch(value: object, key: str) -> list[Any]:
    """Return the items of a batch: a list under `key` (HumanInTheLoopMiddleware) or a top-level list (Agent Inbox)."""
    items = _get_first_value(value, key) or value
    return items if isinstance(items, list) and items and all(isinstance(item, dict) for item in items) else [value]


def parse_actions(value: object, pending_tool_calls: list[dict[str, Any]]) -> list[Attributes]:
    """Return the attributes of each action in the interrupt `value`.

    A batch has no call ids, so they are looked up in `pending_tool_calls`.
    """
    if _get_first_value(value, "type") == "threadledger.approval":
        return [{"threadledger.interrupt.value": to_json(value), _GATED_ATTRIBUTE: True}]
    calls = convert_to_json_value(pending_tool_calls)
    entries: list[Attributes] = []
    for request in _unwrap_batch(value, "action_requests"):
        action = _get_first_value(request, "action_request", "tool_call") or request
        arguments = _get_first_value(action, "args", "arguments")
        tool = _get_first_value(action, "tool", "tool_name") or (
            None if arguments is None else _get_first_value(action, "name", "action")
        )
        call_id = _get_first_value(request, "tool_call_id") or _get_first_value(
            _get_first_value(request, "tool_call"), "id"
        )
        matches = [call for call in calls if call.get("name") == tool and arguments in (None, call.get("args"))]
        if matches and not call_id and (arguments is not None or len(matches) == 1):
            call_id = matches[0].get("id")
            calls.remove(matches[0])
        entries.append(
            {
                "gen_ai.tool.name": tool if isinstance(tool, str) else None,
                "gen_ai.tool.call.id": to_text(call_id),
                "gen_ai.tool.call.arguments": to_text(arguments),
                "threadledger.interrupt.value": to_json(request),
            }
        )
    return (
        entries
        if any(entry["gen_ai.tool.name"] for entry in entries)
        else [{"threadledger.interrupt.value": to_json(value)}]
    )


def parse_decisions(resume_value: object) -> list[Attributes]:
    """Return the attributes of each decision in `resume_value`. An unrecognized value is a `respond` decision."""
    items = _unwrap_batch(resume_value, "decisions")
    if isinstance(resume_value, list) and not all(_get_first_value(item, "type") for item in items):
        items = [resume_value]
    return [_parse_decision(item, resume_value) for item in items]


def _parse_decision(item: object, resume_value: object) -> Attributes:
    verdict = (
        _get_first_value(item, "type", "decision", "action", "approved", "approve") if isinstance(item, dict) else item
    )
    if isinstance(verdict, bool):
        decision = "approve" if verdict else "reject"
    else:
        decision = (
            _DECISIONS_BY_ALIAS.get(verdict.strip().lower(), "respond") if isinstance(verdict, str) else "respond"
        )
    edit = _get_first_value(item, "edited_action", "args", "arguments", "data") if decision == "edit" else None
    edited_arguments = _get_first_value(edit, "args")

    def get_text(*keys: str) -> str | None:
        return to_text(_get_first_value(item, *keys) or _get_first_value(resume_value, *keys))

    value_without_reviewer = (
        {key: value for key, value in item.items() if key not in _REVIEWER_KEYS} if isinstance(item, dict) else item
    )
    return {
        "threadledger.review.decision": decision,
        "threadledger.review.reviewer": get_text(*_REVIEWER_KEYS),
        "threadledger.review.role": get_text("role"),
        "threadledger.review.comment": get_text("comment", "message", "reason", "feedback"),
        "threadledger.review.edited_tool": None
        if edited_arguments is None
        else to_text(_get_first_value(edit, "name", "action")),
        "threadledger.review.edited_arguments": to_text(edit if edited_arguments is None else edited_arguments),
        "threadledger.resume.value": to_json(value_without_reviewer),
        _GATED_ATTRIBUTE: True if get_text("threadledger") else None,
    }
