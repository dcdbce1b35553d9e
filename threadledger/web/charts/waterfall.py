"""Spans as a waterfall: one tree and one time axis for each trace, because a thread's turns may be days apart."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

from threadledger.common.formatting import compute_percentage
from threadledger.processors.content.span_content import AGENT_OPERATIONS
from threadledger.processors.dialects.base import TOOL
from threadledger.services.models.spans import Span


@dataclass(frozen=True)
class WaterfallBar:
    span: Span
    depth: int
    kind: str
    left: float
    width: float


@dataclass(frozen=True)
class WaterfallTrace:
    trace_id: str
    start: datetime
    duration: timedelta
    cost: Decimal
    unpriced_count: int
    bars: list[WaterfallBar]


def _classify_span(span: Span) -> str:
    if span.operation == TOOL:
        return "tool"
    return "agent" if span.operation in AGENT_OPERATIONS else "model" if span.model else "other"


def build_traces(spans: Sequence[Span]) -> list[WaterfallTrace]:
    """Group `spans`, which must be sorted by start time, by trace."""
    spans_by_trace: dict[str, list[Span]] = defaultdict(list)
    for span in spans:
        spans_by_trace[span.trace_id].append(span)
    return [_build_trace(trace_id, trace_spans) for trace_id, trace_spans in spans_by_trace.items()]


def _build_trace(trace_id: str, spans: list[Span]) -> WaterfallTrace:
    start = spans[0].start
    duration = max(max(span.start, span.end) for span in spans) - start
    duration_ms = duration.total_seconds() * 1000
    bars = []
    for span, depth in _walk_depth_first(spans):
        width = max(compute_percentage(span.duration_ms, duration_ms), 0.4)
        left = min(compute_percentage((span.start - start).total_seconds() * 1000, duration_ms), round(100 - width, 2))
        bars.append(WaterfallBar(span, depth, _classify_span(span), left, width))
    cost = sum((span.cost_usd or Decimal(0) for span in spans), Decimal(0))
    return WaterfallTrace(trace_id, start, duration, cost, sum(span.cost_usd is None for span in spans), bars)


def _walk_depth_first(spans: list[Span]) -> Iterator[tuple[Span, int]]:
    """Yield each span with its depth. A span with a missing parent is a root, as is the first span of a cycle."""
    children: dict[str | None, list[Span]] = defaultdict(list)
    for span in spans:
        children[span.parent_span_id].append(span)
    unvisited_ids = {span.span_id for span in spans}
    for root in sorted(spans, key=lambda span: span.parent_span_id in unvisited_ids):
        stack = [(root, 0)]
        while stack:
            span, depth = stack.pop()
            if span.span_id in unvisited_ids:
                unvisited_ids.remove(span.span_id)
                yield span, depth
                stack += [(child, depth + 1) for child in reversed(children[span.span_id])]
