"""The spans of a thread, indexed as model calls and tool executions."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from threadledger.common.timestamps import ns_to_datetime
from threadledger.processors.content.span_content import (
    AGENT_OPERATIONS,
    GENERATION_OPERATIONS,
    ContentParser,
    SpanData,
)
from threadledger.processors.dialects.base import TOOL


@dataclass(eq=False, slots=True)
class TimelineSpan:
    """The columns of the `spans` table that this package reads. Ids are hex strings, empty if missing."""

    trace_id: str
    span_id: str
    parent_span_id: str
    log_id: str
    seq: int
    name: str
    start: int
    end: int
    operation: str
    agent: str
    model: str
    tool: str
    tool_call_id: str
    error: bool
    counted: bool
    counted_in: str
    model_calls: int
    tool_calls: int
    input_tokens: int
    output_tokens: int
    cost_usd: Decimal
    unpriced_calls: int
    checkpoint_id: str
    agent_version: str
    workflow_version: str
    policy_version: str
    action_digest: str

    @property
    def key(self) -> tuple[str, str]:
        return self.trace_id, self.span_id

    def get_step_fields(self) -> dict[str, Any]:
        """Return the keyword arguments of a `Step` for this span."""
        fields = {name: getattr(self, name) for name in Step.model_fields}
        return fields | {"start": ns_to_datetime(self.start), "end": ns_to_datetime(self.end)}


class Step(BaseModel):
    """The fields that identify a span and link to it."""

    trace_id: str
    span_id: str
    name: str
    operation: str
    agent: str
    model: str
    tool: str
    tool_call_id: str
    start: datetime
    end: datetime
    error: bool


SpanDataLoader = Callable[[Sequence[TimelineSpan]], Mapping[TimelineSpan, SpanData]]


@dataclass(eq=False)
class ModelTurn:
    """A model call, the tool executions after it and the next model call, all with the same caller."""

    call: TimelineSpan | None
    tools: list[TimelineSpan]
    next_call: TimelineSpan | None = None


class Timeline:
    """An index of a thread's spans.

    A span's *caller* is the enclosing tool execution, which invoked a sub-agent. Most spans have none.
    """

    def __init__(self, spans: Iterable[TimelineSpan], load: SpanDataLoader) -> None:
        self.spans = sorted(spans, key=lambda span: (span.start, span.end, span.span_id, span.trace_id))
        self._load = load
        self._contents: dict[TimelineSpan, ContentParser] = {}
        self._by_id = {span.key: span for span in self.spans}
        self._parent = {span: self._by_id.get((span.trace_id, span.parent_span_id)) for span in self.spans}
        self.caller: dict[TimelineSpan, TimelineSpan | None] = {}
        self.agent_span: dict[TimelineSpan, TimelineSpan | None] = {}
        self._index_ancestors()
        self.calls = self._select_model_calls()
        self.tools = [span for span in self.spans if span.operation == TOOL]
        calls = {call.span_id: call for call in (*self.calls, *self.tools)}
        self.canonical_span = {
            span: calls[span.counted_in]
            for span in self.spans
            if span.counted_in in calls and span.operation not in (*AGENT_OPERATIONS, TOOL)
        }
        self._duplicates: dict[TimelineSpan, list[TimelineSpan]] = defaultdict(list)
        for duplicate, call in self.canonical_span.items():
            self._duplicates[call].append(duplicate)
        self.steps: dict[TimelineSpan | None, list[TimelineSpan]] = defaultdict(list)
        self.turn_by_span: dict[TimelineSpan, ModelTurn] = {}
        self.previous_turn_by_call: dict[TimelineSpan, ModelTurn] = {}
        self._split_into_turns()

    def _index_ancestors(self) -> None:
        for span in self.spans:
            path: dict[TimelineSpan, None] = {}
            current: TimelineSpan | None = span
            while current and current not in self.caller and current not in path:
                path[current] = None
                current = self._parent[current]
            if current in path:  # the parent links form a cycle
                self._parent[next(reversed(path))] = None
            for child in reversed(path):
                parent = self._parent[child]
                self.caller[child] = parent and (parent if parent.operation == TOOL else self.caller[parent])
                self.agent_span[child] = parent and (
                    parent if parent.operation in AGENT_OPERATIONS else self.agent_span[parent]
                )

    def _select_model_calls(self) -> list[TimelineSpan]:
        """Return one span for each model call. An agent span represents its calls if they were not traced."""
        calls = {span for span in self.spans if span.model_calls and span.operation != "embeddings"}
        traces_with_calls = {call.trace_id for call in calls}
        parents = set(self._parent.values())
        for span in self.spans:
            if span.operation in AGENT_OPERATIONS and span.trace_id not in traces_with_calls:
                # If the thread has model calls, a run without any only paused or resumed, unless it has no child spans.
                if span not in parents or (not traces_with_calls and not self.agent_span[span]):
                    calls.add(span)
            elif span.operation in AGENT_OPERATIONS and span.counted:
                calls.add(span)
        return [span for span in self.spans if span in calls]

    def _split_into_turns(self) -> None:
        calls = set(self.calls)
        current_turns: dict[TimelineSpan | None, ModelTurn] = {}
        for span in self.spans:
            if span not in calls and span.operation != TOOL:
                continue
            caller = self.caller[span]
            self.steps[caller].append(span)
            turn = current_turns.setdefault(caller, ModelTurn(None, []))
            if span in calls:
                turn.next_call, self.previous_turn_by_call[span] = span, turn
                turn = current_turns[caller] = ModelTurn(span, [])
            else:
                turn.tools.append(span)
            self.turn_by_span[span] = turn

    def find_span(self, trace_id: str, span_id: str) -> TimelineSpan | None:
        return self._by_id.get((trace_id, span_id))

    def get_parent(self, span: TimelineSpan) -> TimelineSpan | None:
        return self._parent[span]

    def iter_ancestors(self, span: TimelineSpan) -> Iterator[TimelineSpan]:
        while parent := self._parent[span]:
            yield parent
            span = parent

    def list_steps(self, caller: TimelineSpan | None = None) -> list[tuple[TimelineSpan, int]]:
        """Return calls and tool executions with their depth. A sub-agent's steps precede the tool that invoked it."""
        ordered_steps = []
        stack = [(span, 0, False) for span in reversed(self.steps.get(caller, []))]
        while stack:
            span, depth, is_expanded = stack.pop()
            if is_expanded or span not in self.steps:
                ordered_steps.append((span, depth))
            else:
                stack.append((span, depth, True))
                stack.extend((child, depth + 1, False) for child in reversed(self.steps[span]))
        return ordered_steps

    def find_model_call(self, span: TimelineSpan) -> TimelineSpan | None:
        """Return the model call that `span` is, duplicates or belongs to (as its HTTP request does), or None."""
        for candidate in span, *self.iter_ancestors(span):
            if candidate.operation == TOOL:
                break
            if (call := self.canonical_span.get(candidate, candidate)) in self.previous_turn_by_call:
                return call
            if candidate.operation in AGENT_OPERATIONS:
                break
        return None

    def find_transcript_span(self, span: TimelineSpan) -> TimelineSpan:
        """Return the call or tool under which a transcript shows `span`. For an agent, this is its last model call."""
        canonical = self.canonical_span.get(span, span)
        if canonical in self.turn_by_span:
            return canonical
        descendant_calls = (
            call
            for call in reversed(self.calls)
            if call.trace_id == span.trace_id and span in self.iter_ancestors(call)
        )
        return next(descendant_calls, span)

    def list_with_duplicates(self, span: TimelineSpan) -> list[TimelineSpan]:
        """Return `span` and the spans in which other instrumentations report the same call."""
        return [span, *self._duplicates.get(span, [])]

    def prefetch(self, spans: Iterable[TimelineSpan | None]) -> None:
        """Load the content of all uncached `spans` in one request."""
        uncached_spans = dict.fromkeys(span for span in spans if span and span not in self._contents)
        if not uncached_spans:
            return
        data_by_span = self._load(
            [source_span for span in uncached_spans for source_span in self.list_with_duplicates(span)]
        )
        for span in uncached_spans:
            is_generation = span.model_calls and span.operation not in (*AGENT_OPERATIONS, "embeddings")
            sources = [
                data_by_span[source_span]
                for source_span in self.list_with_duplicates(span)
                if source_span in data_by_span
            ]
            self._contents[span] = ContentParser(GENERATION_OPERATIONS[0] if is_generation else span.operation, sources)

    def is_cached(self, span: TimelineSpan) -> bool:
        return span in self._contents

    def clear_cache(self) -> None:
        self._contents.clear()

    def get_content(self, span: TimelineSpan) -> ContentParser:
        self.prefetch([span])
        return self._contents[span]
