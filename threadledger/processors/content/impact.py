"""Impact queries: the model calls and actions of a thread that a document, an argument or a version affected."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from threadledger.processors.content import tool_requests
from threadledger.processors.content.context import build_context
from threadledger.processors.content.matching import Link, MatchMethod, build_link, canonicalize, has_same_values
from threadledger.processors.content.span_content import RETRIEVAL_OPERATIONS
from threadledger.processors.content.timeline import Step, Timeline, TimelineSpan
from threadledger.processors.dialects import PROMPT_NAME_KEYS, PROMPT_VERSION_KEYS
from threadledger.processors.dialects.values import parse_container, parse_literal, to_list

MAX_SPANS_PER_KIND = 200  # loaded from one thread
VERSION_FIELDS = ("agent_version", "workflow_version", "policy_version")


@dataclass(frozen=True)
class ImpactQuery:
    """Selects one of: a document, a memory, a tool with optional arguments, a prompt, or versions."""

    document: str | None = None
    memory: str | None = None
    tool: str | None = None
    arguments: Sequence[tuple[str, str]] = ()
    prompt_name: str | None = None
    prompt_version: str | None = None
    agent_version: str | None = None
    workflow_version: str | None = None
    policy_version: str | None = None

    @property
    def versions(self) -> dict[str, str]:
        return {name: value for name in VERSION_FIELDS if (value := getattr(self, name))}


class ImpactedStep(Step):
    link: Link


class ImpactResult(BaseModel):
    """`sources` are the spans that retrieved or wrote the item.

    `partial` is true if only part of the thread was read.
    """

    thread_id: str
    sources: list[Step] = []
    model_calls: list[ImpactedStep] = []
    actions: list[ImpactedStep] = []
    partial: bool = False


def analyze_impact(timeline: Timeline, thread_id: str, span_count: int, query: ImpactQuery) -> ImpactResult | None:
    """Return the impact of `query` on a thread of `span_count` spans, or None if the thread does not match."""
    result = ImpactResult(thread_id=thread_id, partial=len(timeline.spans) < span_count)

    def limit_spans(spans: list[TimelineSpan], prefetch: bool = True) -> list[TimelineSpan]:
        result.partial |= len(spans) > MAX_SPANS_PER_KIND
        timeline.prefetch(spans[:MAX_SPANS_PER_KIND] if prefetch else [])
        return spans[:MAX_SPANS_PER_KIND]

    calls: dict[TimelineSpan, MatchMethod] = {}
    tools: dict[TimelineSpan, MatchMethod] = {}
    if query.versions:
        matching_spans = [
            span
            for span in timeline.spans
            if all(getattr(span, key) == version for key, version in query.versions.items())
        ]
        calls = dict.fromkeys(
            limit_spans([span for span in matching_spans if span in timeline.previous_turn_by_call], prefetch=False),
            "self",
        )
        tools = dict.fromkeys(limit_spans([span for span in matching_spans if span.tool_calls], prefetch=False), "self")
        result.sources = [] if calls or tools else [Step(**span.get_step_fields()) for span in matching_spans[:1]]
    elif query.tool:
        named_tools = [tool for tool in timeline.tools if tool.tool == query.tool]
        for tool in _prefetch_requesting_calls(
            timeline, limit_spans(list(_filter_by_arguments(timeline, named_tools, query.arguments)))
        ):
            request = tool_requests.find_tool_request(timeline, tool)
            if method := _match_arguments(timeline, tool, request, query.arguments):
                tools[tool] = method
                calls |= {} if isinstance(request, str) else {request.call: request.method}
    else:
        if query.document or query.memory:
            key = ("document", query.document) if query.document else ("memory", query.memory)
            storage_spans = limit_spans(
                [
                    span
                    for span in timeline.spans
                    if span.operation in RETRIEVAL_OPERATIONS or "memory" in span.operation
                ]
            )
            sources = [
                span
                for span in storage_spans
                if key in [(document.kind, document.id) for document in timeline.get_content(span).documents]
            ]
            result.sources = [Step(**span.get_step_fields()) for span in sources]
            for call in limit_spans([call for call in timeline.calls if not sources or call.start >= sources[0].start]):
                for document in build_context(timeline, call).documents:
                    if (document.kind, document.id) == key and document.in_prompt is not False:
                        calls[call] = document.link.by
        else:
            calls = {call: "self" for call in limit_spans(timeline.calls) if _has_prompt(timeline, call, query)}
        first_call_start = min((call.start for call in calls), default=None)
        later_tools = [
            tool for tool in timeline.tools if first_call_start is not None and tool.start >= first_call_start
        ]
        for tool in _prefetch_requesting_calls(timeline, limit_spans(later_tools)):
            if (
                not isinstance(request := tool_requests.find_tool_request(timeline, tool), str)
                and request.call in calls
            ):
                tools[tool] = request.method
    result.model_calls = [
        ImpactedStep(**span.get_step_fields(), link=build_link(method)) for span, method in calls.items()
    ]
    result.actions = [ImpactedStep(**span.get_step_fields(), link=build_link(method)) for span, method in tools.items()]
    return result if result.sources or calls or tools or result.partial else None


def _prefetch_requesting_calls(timeline: Timeline, tools: list[TimelineSpan]) -> list[TimelineSpan]:
    timeline.prefetch(timeline.turn_by_span[tool].call for tool in tools)
    return tools


def _filter_by_arguments(
    timeline: Timeline, tools: list[TimelineSpan], expected_arguments: Sequence[tuple[str, str]]
) -> Iterator[TimelineSpan]:
    """Yield the `tools` whose arguments can match. Only the small tool records are loaded, so there is no limit."""
    for offset in range(0, len(tools), 1000):
        timeline.clear_cache()
        timeline.prefetch(tools[offset : offset + 1000] if expected_arguments else [])
        for tool in tools[offset : offset + 1000]:
            arguments = timeline.get_content(tool).arguments if expected_arguments else None
            has_names = isinstance(arguments, dict) and "args" not in arguments
            if not has_names or all(_has_value(arguments, path, value) for path, value in expected_arguments):
                yield tool


def _has_prompt(timeline: Timeline, call: TimelineSpan, query: ImpactQuery) -> bool:
    conditions = ((PROMPT_NAME_KEYS, query.prompt_name), (PROMPT_VERSION_KEYS, query.prompt_version))
    return all(timeline.get_content(call).get_attribute(*keys) == value for keys, value in conditions if value)


def _match_arguments(
    timeline: Timeline,
    tool: TimelineSpan,
    request: tool_requests.ToolRequest | str,
    expected_arguments: Sequence[tuple[str, str]],
) -> MatchMethod | None:
    """Return how `tool` matches `expected_arguments`. If the span lacks arguments or their names, use the request's."""
    arguments = timeline.get_content(tool).arguments
    if all(_has_value(arguments, path, value) for path, value in expected_arguments):
        return "self"
    if isinstance(request, str) or not request.part:
        return None
    requested_arguments = request.part["arguments"]
    can_substitute = arguments is None or has_same_values(arguments, requested_arguments)
    return (
        request.method
        if can_substitute and all(_has_value(requested_arguments, path, value) for path, value in expected_arguments)
        else None
    )


def _has_value(arguments: Any, path: str, value: str) -> bool:
    """Return whether `arguments` has `value` at `path`, a name or dotted names. A list matches if any item does."""
    nodes = [arguments]
    for name in [path] if isinstance(arguments, dict) and path in arguments else path.split("."):
        objects = [parse_container(item) for node in nodes for item in to_list(node)]
        nodes = [node[name] for node in objects if isinstance(node, dict) and name in node]
    items = [*nodes, *(item for node in nodes if isinstance(node, list) for item in node)]
    return any(
        item == value or (not isinstance(item, str) and canonicalize(item) == canonicalize(parse_literal(value)))
        for item in items
    )
