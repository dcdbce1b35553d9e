"""Lookup of the model call that requested a tool execution, and of the user request that led to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from threadledger.processors.content.matching import MatchMethod, match_tool_calls
from threadledger.processors.content.messages import Message, MessagePart
from threadledger.processors.content.span_content import AGENT_OPERATIONS, find_last_request
from threadledger.processors.content.timeline import Timeline, TimelineSpan

MAX_SEARCHED_CALLS = 256  # earlier model calls whose content is loaded
MAX_HEURISTIC_CALLS = 8  # of those, the calls that can be matched without a call id


@dataclass(frozen=True)
class ToolRequest:
    """The model call that requested a tool execution, and the tool call part if it was recorded."""

    call: TimelineSpan
    method: MatchMethod
    part: MessagePart | None = None


def _iter_with_prefetch(timeline: Timeline, spans: Sequence[TimelineSpan]) -> Iterator[TimelineSpan]:
    """Yield `spans`, prefetching content in growing batches, because the first span usually matches."""
    for index, span in enumerate(spans[:MAX_SEARCHED_CALLS]):
        if not timeline.is_cached(span):
            timeline.prefetch(spans[index : min(4 * index + 1, MAX_SEARCHED_CALLS)])
        yield span


def list_candidate_calls(timeline: Timeline, tool: TimelineSpan) -> list[TimelineSpan]:
    """Return the model calls that started before `tool`, sorted by same caller, same agent, then recency."""
    caller, agent = timeline.caller[tool], timeline.agent_span[tool]
    earlier_calls = [
        call
        for call in reversed(timeline.calls)
        if (call.start, call.end) <= (tool.start, tool.end) or call is timeline.get_parent(tool)
    ]
    return sorted(
        earlier_calls, key=lambda call: (timeline.caller[call] is not caller, timeline.agent_span[call] is not agent)
    )


def find_tool_request(timeline: Timeline, tool: TimelineSpan) -> ToolRequest | str:
    """Return the request for `tool`, or a message that explains why there is none."""
    calls = list_candidate_calls(timeline, tool)
    if not calls:
        return "No model call was recorded before this tool ran."
    call_without_output = None
    for index, call in enumerate(_iter_with_prefetch(timeline, calls)):
        content = timeline.get_content(call)
        if parts := [part for part in content.requested_calls if part["id"] and part["id"] == tool.tool_call_id]:
            name_match = _match_by_name(timeline, tool, call) if len(parts) > 1 else None
            return name_match or ToolRequest(call, "call_id", parts[0])
        if _lacks_output(timeline, call) and call.trace_id == tool.trace_id:
            call_without_output = call_without_output or call
        if index + 1 >= MAX_HEURISTIC_CALLS and (call_without_output or not tool.tool_call_id):
            break
        has_comparable_ids = tool.tool_call_id and all(part["id"] for part in content.requested_calls)
        if index == 0 and not has_comparable_ids and (request := _match_by_name(timeline, tool, call)):
            return _resolve_concurrent_calls(timeline, tool, request, calls)
    for call in calls[:MAX_HEURISTIC_CALLS]:
        if call is call_without_output:
            return _resolve_concurrent_calls(timeline, tool, ToolRequest(call, "time"), calls)
        if request := _match_by_name(timeline, tool, call):
            return _resolve_concurrent_calls(timeline, tool, request, calls)
    return "None of the nearest model calls asked for it. The application may have run it by itself."


def _lacks_output(timeline: Timeline, call: TimelineSpan) -> bool:
    """Return whether `call` succeeded but its output was not recorded."""
    return bool(call.model_calls) and not call.error and not timeline.get_content(call).output_messages


def _match_by_name(timeline: Timeline, tool: TimelineSpan, call: TimelineSpan) -> ToolRequest | None:
    """Match `tool` to a tool call of `call` by name. Tools that ran earlier since `call` are matched first."""
    competing_tools = [
        other
        for other in timeline.tools
        if other is not tool
        and call.start <= other.start
        and timeline.caller[other] is timeline.caller[tool]
        and (other.start <= tool.start or timeline.turn_by_span[other] is timeline.turn_by_span[tool])
    ]
    tools = sorted([*competing_tools, tool], key=lambda span: (span.start, span.end, span.span_id))
    match = match_tool_calls(timeline, tools, timeline.get_content(call).requested_calls).get(tool)
    return ToolRequest(call, match[1], match[0]) if match else None


def _resolve_concurrent_calls(
    timeline: Timeline, tool: TimelineSpan, request: ToolRequest, calls: Sequence[TimelineSpan]
) -> ToolRequest | str:
    """Return the best match among `request` and the same agent's concurrent calls, or a message if it is ambiguous."""
    call = request.call
    concurrent_calls = [
        other
        for other in calls[:MAX_HEURISTIC_CALLS]
        if other is not call
        and other.start < call.end
        and call.start < other.end
        and timeline.agent_span[other] is timeline.agent_span[call]
        and timeline.caller[other] is timeline.caller[call]
    ]
    timeline.prefetch(concurrent_calls)
    matches = [request]
    for other in concurrent_calls:
        if (
            match := ToolRequest(other, "time")
            if _lacks_output(timeline, other)
            else _match_by_name(timeline, tool, other)
        ):
            matches.append(match)
    best_matches = [match for match in matches if match.method == "name_and_arguments"] or matches
    if len(best_matches) == 1:
        return best_matches[0]
    span_ids = ", ".join(match.call.span_id for match in best_matches)
    return f"Unresolved: there is no call id in common, and concurrent model calls fit equally well ({span_ids})."


def find_user_request(timeline: Timeline, span: TimelineSpan) -> tuple[TimelineSpan, Message, MatchMethod] | None:
    """Return the last user message before `span`, which must be outside any sub-agent, with its source span."""
    top_level_calls = [call for call in timeline.calls if not timeline.caller[call]]
    earlier_calls = [call for call in reversed(top_level_calls) if call.start <= span.start]
    agents = [
        candidate for candidate in (span, *timeline.iter_ancestors(span)) if candidate.operation in AGENT_OPERATIONS
    ]
    same_trace_calls = [call for call in earlier_calls if call.trace_id == span.trace_id and call is not span]
    later_calls = [call for call in top_level_calls if call.trace_id == span.trace_id and call.start > span.start]
    groups: list[tuple[list[TimelineSpan], MatchMethod]] = [
        ([span] if span in top_level_calls else [], "content"),
        (same_trace_calls[:MAX_HEURISTIC_CALLS] + same_trace_calls[MAX_HEURISTIC_CALLS:][-1:], "time"),
        (agents, "parent"),
        (later_calls[:1], "time"),
        (earlier_calls[:MAX_HEURISTIC_CALLS], "time"),
    ]
    for spans, method in groups:
        for source in _iter_with_prefetch(timeline, spans):
            if message := find_last_request(timeline.get_content(source).iter_input_reversed()):
                return source, message, method
    return None
