"""The provenance of a span: its causes, as recorded in the spans of its thread and their content."""

from decimal import Decimal
from itertools import accumulate
from typing import Any

from pydantic import BaseModel, Field

from threadledger.common.money import Money
from threadledger.processors.content import tool_requests
from threadledger.processors.content.context import Context, build_context, list_prior_retrievals
from threadledger.processors.content.matching import Link, MatchMethod, build_link, match_tool_calls
from threadledger.processors.content.messages import (
    MessagePart,
    filter_tool_calls,
    filter_tool_responses,
    flatten_parts,
    join_text,
)
from threadledger.processors.content.span_content import AGENT_OPERATIONS, SpanContent, is_reply
from threadledger.processors.content.timeline import Step, Timeline, TimelineSpan
from threadledger.processors.dialects import PROMPT_NAME_KEYS, PROMPT_VERSION_KEYS
from threadledger.processors.dialects.base import TOOL
from threadledger.processors.dialects.values import to_dict, to_text

MAX_LIST_LENGTH = 50
_MAX_PREFETCH_TOKENS = 30_000


class Action(Step):
    link: Link
    arguments: Any
    result: Any
    error_message: str


class UserRequest(Step):
    """A user message and its source span."""

    link: Link
    text: str
    parts: list[MessagePart]


class ModelCall(Step):
    link: Link
    asked_for: MessagePart | None
    content: SpanContent
    input_tokens: int
    output_tokens: int
    cost_usd: Money | None  # null if it is unpriced


class Delegation(Step):
    """A tool execution that encloses the span, and the model call that requested it."""

    arguments: Any
    asked_by: Step | None
    link: Link | None


class ToolResult(BaseModel):
    """`span` is null for a result in the model's input that matches no tool span."""

    tool: str
    tool_call_id: str
    result: Any
    span: Step | None
    link: Link


class SubAgent(Step):
    link: Link
    called_by: Step | None
    model_calls: int
    cost_usd: Money
    unpriced_calls: int


class Attempt(Step):
    link: Link
    checkpoint_id: str


class MissingLink(BaseModel):
    link: str
    reason: str


class SpanCauses(BaseModel):
    span: Step
    action: Action | None = None
    request: UserRequest | None = None
    delegations: list[Delegation] = []
    model_call: ModelCall | None = None
    tool_results: list[ToolResult] = []
    earlier_tool_results: int = 0
    sub_agents: list[SubAgent] = []
    context: Context | None = None
    attempts: list[Attempt] = []
    idempotency_key: str = ""
    prompt_name: str = Field(default="", exclude=True)
    prompt_version: str = Field(default="", exclude=True)
    missing: list[MissingLink] = []

    def add_missing(self, name: str, reason: str) -> None:
        self.missing.append(MissingLink(link=name, reason=reason))


def find_subject(timeline: Timeline, span: TimelineSpan) -> TimelineSpan:
    """Return the model call or tool execution that explains `span`, for example the one around an HTTP request."""
    return timeline.find_model_call(span) or _find_tool(timeline, span) or span


def _find_tool(timeline: Timeline, span: TimelineSpan) -> TimelineSpan | None:
    canonical = timeline.canonical_span.get(span, span)
    return canonical if canonical.operation == TOOL else timeline.caller[span]


def explain_span(timeline: Timeline, span: TimelineSpan) -> SpanCauses:
    causes = SpanCauses(span=Step(**span.get_step_fields()))
    subject = find_subject(timeline, span)
    _prefetch_content(timeline, subject)

    request: tool_requests.ToolRequest | str = "It is neither a model call nor part of a tool execution."
    if call := timeline.find_model_call(span):
        request = tool_requests.ToolRequest(call, "self" if span in timeline.list_with_duplicates(call) else "parent")
    elif tool := _find_tool(timeline, span):
        request = tool_requests.find_tool_request(timeline, tool)
        _add_action(causes, timeline, tool, "self" if tool is timeline.canonical_span.get(span, span) else "parent")
    if isinstance(request, str):
        causes.add_missing("model_call", request)
    else:
        _add_model_call(causes, timeline, request)

    outermost = _add_delegations(causes, timeline, subject) or (subject if isinstance(request, str) else request.call)
    if user_request := tool_requests.find_user_request(timeline, outermost):
        source, message, method = user_request
        parts = message["parts"]
        causes.request = UserRequest(
            **source.get_step_fields(), link=build_link(method), text=join_text(parts), parts=parts
        )
    else:
        causes.add_missing(
            "request", "No message from the user was recorded. Content capture may be off, or it was erased."
        )
    requesting_call = None if isinstance(request, str) else request.call
    causes.attempts = _collect_attempts(timeline, subject, requesting_call)[-MAX_LIST_LENGTH:]
    return causes


def _prefetch_content(timeline: Timeline, subject: TimelineSpan) -> None:
    """Load the content that `explain_span` probably needs in one query, which is cheaper than several small ones."""
    calls = [subject] if subject in timeline.previous_turn_by_call else []
    calls += tool_requests.list_candidate_calls(timeline, subject)[: tool_requests.MAX_HEURISTIC_CALLS]
    sizes = accumulate(call.input_tokens for call in calls)
    small_calls = [call for call, size in zip(calls, sizes, strict=True) if size <= _MAX_PREFETCH_TOKENS]
    enclosing_spans = [
        ancestor for ancestor in timeline.iter_ancestors(subject) if ancestor.operation in (*AGENT_OPERATIONS, TOOL)
    ][:MAX_LIST_LENGTH]
    tools = [tool for tool in timeline.tools if tool.start <= subject.start][-tool_requests.MAX_HEURISTIC_CALLS :]
    later_calls = [call for call in timeline.calls if call.trace_id == subject.trace_id and call.start > subject.start]
    fallback_spans = [*enclosing_spans, *later_calls[:1]]
    retrievals = list_prior_retrievals(timeline, calls[0]) if calls else []
    extra_spans = fallback_spans if small_calls == calls else []
    timeline.prefetch([subject, *calls[:1], *small_calls, *tools, *retrievals, *extra_spans])
    if calls and not timeline.get_content(calls[0]).has_input:
        timeline.prefetch([*calls, *fallback_spans])


def _add_action(causes: SpanCauses, timeline: Timeline, tool: TimelineSpan, method: MatchMethod) -> None:
    content = timeline.get_content(tool)
    causes.action = Action(
        **tool.get_step_fields(),
        link=build_link(method),
        arguments=content.arguments,
        result=content.result,
        error_message=content.error_message if tool.error else "",
    )
    sources = [*(source.attributes for source in content.sources), to_dict(content.arguments)]
    keys = (to_text(value) for source in sources for key, value in source.items() if _is_idempotency_key(key))
    causes.idempotency_key = next(filter(None, keys), "")
    if not causes.idempotency_key:
        causes.add_missing(
            "idempotency_key", "Neither the tool's attributes nor its arguments contain an idempotency key."
        )


def _is_idempotency_key(key: str) -> bool:
    return key.lower().endswith(("idempotency_key", "idempotency.key", "idempotency-key", "idempotencykey"))


def _add_model_call(causes: SpanCauses, timeline: Timeline, request: tool_requests.ToolRequest) -> None:
    call, content = request.call, timeline.get_content(request.call)
    causes.model_call = ModelCall(
        **call.get_step_fields(),
        link=build_link(request.method),
        asked_for=request.part,
        content=content.to_model(),
        input_tokens=call.input_tokens,
        output_tokens=call.output_tokens,
        cost_usd=None if call.unpriced_calls else call.cost_usd,
    )
    causes.context = build_context(timeline, call)
    causes.prompt_name = content.get_attribute(*PROMPT_NAME_KEYS)
    causes.prompt_version = content.get_attribute(*PROMPT_VERSION_KEYS)
    if not content.has_input:
        causes.add_missing(
            "prompt", "The model call's input was not recorded. Content capture may be off, or it was erased."
        )
    if not causes.prompt_version:
        causes.add_missing("prompt_version", "The model call names no prompt version (gen_ai.prompt.version).")
    tool_results, causes.earlier_tool_results = _collect_tool_results(timeline, call)
    causes.tool_results = [result for result, _ in tool_results]
    causes.sub_agents = _collect_sub_agents(timeline, call, tool_results)


def _collect_tool_results(
    timeline: Timeline, call: TimelineSpan
) -> tuple[list[tuple[ToolResult, TimelineSpan | None]], int]:
    """Return the latest tool results in the input of `call`, each with its tool span, and the count of earlier ones."""
    messages = timeline.get_content(call).input_messages
    parts = flatten_parts(messages)
    responses = filter_tool_responses(parts)
    latest_responses = responses[-MAX_LIST_LENGTH:]
    ids = {part["id"] for part in latest_responses}
    requests = {part["id"]: part for part in filter_tool_calls(parts) if part["id"] in ids}
    ancestors = set(timeline.iter_ancestors(call))
    earlier_tools = [tool for tool in timeline.tools if tool.start <= call.start and tool not in ancestors]
    by_call_id = _match_responses(timeline, latest_responses, earlier_tools)
    executed_ids = {tool.tool_call_id for tool in earlier_tools if tool.tool_call_id}
    sources: dict[str, tuple[TimelineSpan, MatchMethod]] = {}
    if unmatched := [part for key, part in requests.items() if key not in executed_ids]:
        tools_without_id = [
            tool for tool in earlier_tools if not tool.tool_call_id and timeline.caller[tool] is timeline.caller[call]
        ]
        # Match in reverse, so that a result is attributed to the last attempt.
        matches = match_tool_calls(timeline, tools_without_id[-2 * MAX_LIST_LENGTH :][::-1], unmatched[::-1])
        sources |= {part["id"]: (tool, method) for tool, (part, method) in reversed(matches.items())}
    tool_results: list[tuple[ToolResult, TimelineSpan | None]] = []
    for index, part in enumerate(latest_responses):
        tool, method = by_call_id.get(index) or sources.get(part["id"]) or (None, None)
        name = tool.tool if tool else part.get("name") or requests.get(part["id"], part).get("name", "")
        step = Step(**tool.get_step_fields()) if tool else None
        step_link = build_link(method or "content")
        result = ToolResult(tool=name, tool_call_id=part["id"], result=part["response"], span=step, link=step_link)
        tool_results.append((result, tool))
    matched_tools = {tool for _, tool in tool_results}
    unmatched_tools = [
        tool for tool in earlier_tools if tool not in matched_tools and timeline.caller[tool] is timeline.caller[call]
    ]
    reply_roles = {message["role"] for message in messages if is_reply(message)}
    if "user" not in reply_roles:  # otherwise the history, including results, is quoted as text
        # The provider stores the history, or it was not recorded.
        is_history_unavailable = not reply_roles and (latest_responses or not messages)
        unmatched_tools = [
            tool for tool in unmatched_tools if is_history_unavailable and tool.trace_id == call.trace_id
        ]
    unmatched_tools = unmatched_tools[max(len(unmatched_tools) + len(tool_results) - MAX_LIST_LENGTH, 0) :]
    timeline.prefetch(unmatched_tools)
    tool_results[:0] = [(_infer_result(timeline, tool), tool) for tool in unmatched_tools]
    return tool_results, len(responses) - len(latest_responses)


def _match_responses(
    timeline: Timeline, responses: list[MessagePart], tools: list[TimelineSpan]
) -> dict[int, tuple[TimelineSpan, MatchMethod]]:
    """Return the execution for each index of `responses`. Executions with a reused call id are matched in reverse.

    Executions with the same id, tool and arguments after one model call are attempts; the last produced the response.
    """
    executions: dict[str, dict[object, TimelineSpan]] = {}
    for tool in tools:
        if tool.tool_call_id:
            call_key = timeline.turn_by_span[tool].call, tool.tool, tool.action_digest
            executions.setdefault(tool.tool_call_id, {})[call_key] = tool
    return {
        index: (remaining.popitem()[1], "call_id")
        for index, part in reversed(list(enumerate(responses)))
        if (remaining := executions.get(part["id"]))
    }


def _infer_result(timeline: Timeline, tool: TimelineSpan) -> ToolResult:
    result, step = timeline.get_content(tool).result, Step(**tool.get_step_fields())
    return ToolResult(tool=tool.tool, tool_call_id=tool.tool_call_id, result=result, span=step, link=build_link("time"))


def _collect_sub_agents(
    timeline: Timeline, call: TimelineSpan, tool_results: list[tuple[ToolResult, TimelineSpan | None]]
) -> list[SubAgent]:
    """Return the agents that ran as a tool, and those that ran earlier in the trace and handed off."""
    sub_agents = []
    for result, tool in tool_results:
        if tool and (calls := [span for span, _ in timeline.list_steps(tool) if span.operation != TOOL]):
            agent = timeline.agent_span[calls[-1]]
            agent_span = agent if agent and timeline.caller[agent] is tool else tool
            sub_agents.append(_build_sub_agent(agent_span, calls, result.link, result.span))
    calls_by_agent: dict[TimelineSpan, list[TimelineSpan]] = {}
    for other in timeline.steps[timeline.caller[call]]:
        agent = timeline.agent_span[other]
        is_earlier_call = other.trace_id == call.trace_id and other.start < call.start and other.operation != TOOL
        if is_earlier_call and agent and agent is not timeline.agent_span[call] and other.agent != call.agent:
            calls_by_agent.setdefault(agent, []).append(other)
    earlier_agents = [
        _build_sub_agent(agent, calls, build_link("time"), None) for agent, calls in calls_by_agent.items()
    ]
    return sub_agents + earlier_agents[-MAX_LIST_LENGTH:]


def _build_sub_agent(
    span: TimelineSpan, calls: list[TimelineSpan], step_link: Link, called_by: Step | None
) -> SubAgent:
    return SubAgent(
        **span.get_step_fields(),
        link=step_link,
        called_by=called_by,
        model_calls=len(calls),
        cost_usd=sum((call.cost_usd for call in calls), Decimal(0)),
        unpriced_calls=sum(call.unpriced_calls for call in calls),
    )


def _add_delegations(causes: SpanCauses, timeline: Timeline, span: TimelineSpan) -> TimelineSpan | None:
    """Add the delegations of `span`, outermost first. Return the outermost one's model call, or else its tool."""
    tools = [ancestor for ancestor in timeline.iter_ancestors(span) if ancestor.operation == TOOL][-MAX_LIST_LENGTH:]
    timeline.prefetch(
        [*tools, *(call for tool in tools for call in tool_requests.list_candidate_calls(timeline, tool)[:1])]
    )
    outermost = None
    for tool in tools:
        request = tool_requests.find_tool_request(timeline, tool)
        step, step_link, outermost = None, None, tool
        if isinstance(request, str):
            causes.add_missing("delegation", f"{tool.tool}: {request}")
        else:
            step, step_link = Step(**request.call.get_step_fields()), build_link(request.method)
            outermost = request.call
        arguments = timeline.get_content(tool).arguments
        causes.delegations.insert(
            0, Delegation(**tool.get_step_fields(), arguments=arguments, asked_by=step, link=step_link)
        )
    return outermost


def _collect_attempts(timeline: Timeline, span: TimelineSpan, requesting_call: TimelineSpan | None) -> list[Attempt]:
    """Return earlier executions of the same action, or the model calls that failed immediately before `span`."""
    attempts: list[tuple[TimelineSpan, MatchMethod]] = []
    if span.operation == TOOL:
        for tool in timeline.tools[: timeline.tools.index(span)]:
            # Some models restart call ids in every reply, so an id only matches after `requesting_call`.
            is_after_request = not requesting_call or tool.start >= requesting_call.start
            has_same_id = is_after_request and span.tool_call_id and tool.tool_call_id == span.tool_call_id
            # A successful execution with different arguments is a different call, regardless of its id.
            is_other_call = tool.action_digest and span.action_digest and tool.action_digest != span.action_digest
            if has_same_id and tool.tool == span.tool and (tool.error or not is_other_call):
                attempts.append((tool, "call_id"))
            elif tool.tool == span.tool and span.action_digest and tool.action_digest == span.action_digest:
                attempts.append((tool, "action_digest"))
    else:
        turn = timeline.previous_turn_by_call.get(span)
        while turn and turn.call and turn.call.error and not turn.tools:
            attempts.append((turn.call, "time"))
            turn = timeline.previous_turn_by_call[turn.call]
        attempts.reverse()
    return [
        Attempt(**attempt.get_step_fields(), link=build_link(method), checkpoint_id=attempt.checkpoint_id)
        for attempt, method in attempts
    ]
