"""Matching of tool executions to the tool calls that a model requested."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from threadledger.processors.content.messages import MessagePart
from threadledger.processors.content.timeline import Timeline, TimelineSpan
from threadledger.processors.dialects.values import parse_container, to_text

MatchMethod = Literal[
    "self", "parent", "call_id", "action_digest", "content", "name_and_arguments", "name_and_order", "time"
]
_LINK_DETAILS_BY_METHOD: dict[MatchMethod, tuple[bool, str]] = {
    "self": (False, "It is this span, or another report of the same call."),
    "parent": (False, "One span runs inside the other."),
    "call_id": (False, "They share a tool call id."),
    "action_digest": (False, "The tool and its arguments are the same."),
    "content": (False, "It is in the recorded messages."),
    "name_and_arguments": (True, "With no call id in common, matched by tool name, arguments and order."),
    "name_and_order": (
        True,
        "With no call id or arguments in common, matched by tool name and order.",
    ),
    "time": (True, "Inferred from the order in time; no recorded content confirms it."),
}


class Link(BaseModel):
    """The method by which two steps were matched."""

    by: MatchMethod
    inferred: bool
    explanation: str


def build_link(method: MatchMethod) -> Link:
    inferred, explanation = _LINK_DETAILS_BY_METHOD[method]
    return Link(by=method, inferred=inferred, explanation=explanation)


def normalize_tool_name(name: str) -> str:
    """Remove separators and case: a CrewAI span has `Delegate work to coworker` for `delegate_work_to_coworker`."""
    return re.sub(r"[\W_]+", "", name).casefold()


def _serialize_values(arguments: Any) -> str:
    """Serialize `arguments` without their names, because some senders record them by position or as a single value."""
    arguments = parse_container(arguments)
    if isinstance(arguments, dict) and arguments.keys() == {"args", "kwargs"}:
        arguments = [*arguments["args"], *arguments["kwargs"].values()] if _is_args_wrapper(arguments) else arguments
    items = list(arguments.values()) if isinstance(arguments, dict) else arguments
    return repr(sorted(map(canonicalize, items if isinstance(items, list) else [items])))


def has_same_values(left: Any, right: Any) -> bool:
    return _serialize_values(left) == _serialize_values(right)


def _is_args_wrapper(arguments: dict[str, Any]) -> bool:
    return isinstance(arguments["args"], list) and isinstance(arguments["kwargs"], dict)


def canonicalize(value: Any) -> str:
    """Return a string that is equal for values that differ only in key order or in the notation of an integer."""
    if isinstance(value, dict):
        return repr(sorted((key, canonicalize(item)) for key, item in value.items()))
    if isinstance(value, list):
        return repr([canonicalize(item) for item in value])
    return to_text(int(value) if isinstance(value, float) and value.is_integer() else value)


def match_tool_calls(
    timeline: Timeline, tools: Sequence[TimelineSpan], calls: Sequence[MessagePart]
) -> dict[TimelineSpan, tuple[MessagePart, MatchMethod]]:
    """Return the tool call that each span in `tools` executed. More reliable methods run first; order breaks ties."""
    id_counts = Counter(call["id"] for call in calls)  # an id that several calls share is ambiguous
    by_id = {call["id"]: call for call in calls if call["id"] and id_counts[call["id"]] == 1}
    matches: dict[TimelineSpan, tuple[MessagePart, MatchMethod]] = {
        tool: (by_id[tool.tool_call_id], "call_id") for tool in tools if tool.tool_call_id in by_id
    }
    matched_call_ids = {id(call) for call, _ in matches.values()}
    unmatched_tools = [tool for tool in tools if tool not in matches] if calls else []
    timeline.prefetch(unmatched_tools)
    rules: list[tuple[MatchMethod, Callable[[Any], str]]] = [
        ("name_and_arguments", lambda arguments: canonicalize(parse_container(arguments))),
        ("name_and_arguments", _serialize_values),
        ("name_and_order", lambda arguments: ""),
    ]
    for method, build_key in rules:
        available_calls: dict[tuple[str, str], deque[MessagePart]] = defaultdict(deque)
        for call in calls:
            if id(call) not in matched_call_ids:
                available_calls[normalize_tool_name(call["name"]), build_key(call["arguments"])].append(call)
        failed_calls: dict[tuple[str, str], MessagePart] = {}
        for tool in unmatched_tools:
            # Some frameworks generate new ids, but if the ids differ, a matching name is insufficient.
            if tool in matches or (method == "name_and_order" and tool.tool_call_id and len(by_id) == len(calls)):
                continue
            key = normalize_tool_name(tool.tool), build_key(timeline.get_content(tool).arguments)
            # If no call remains for it, an execution that follows a failed one is a retry.
            if matched_call := available_calls[key].popleft() if available_calls[key] else failed_calls.get(key):
                matches[tool] = matched_call, method
                matched_call_ids.add(id(matched_call))
                if tool.error:
                    failed_calls[key] = matched_call
    return matches
