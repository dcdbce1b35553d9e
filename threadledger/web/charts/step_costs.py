"""The cost of all steps of a thread as columns, across all pages of its transcript."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from decimal import Decimal

from threadledger.processors.content.timeline import TimelineSpan

MAX_COLUMNS = 120
MIN_STEPS = 12


@dataclass(frozen=True)
class StepCostColumn:
    """Steps are numbered from 1. `primary_span` is chosen by error, then by finding, then by cost."""

    first_step: int
    last_step: int
    cost: Decimal
    primary_span: TimelineSpan
    has_error: bool
    has_finding: bool


def build_columns(steps: Sequence[TimelineSpan], finding_span_ids: Container[str]) -> list[StepCostColumn]:
    """Return no columns for a thread with fewer than `MIN_STEPS` steps or with no cost."""
    if len(steps) < MIN_STEPS or not any(step.cost_usd for step in steps):
        return []
    steps_per_column, columns = math.ceil(len(steps) / MAX_COLUMNS), []
    for offset in range(0, len(steps), steps_per_column):
        column_steps = steps[offset : offset + steps_per_column]
        span = max(column_steps, key=lambda step: (step.error, step.span_id in finding_span_ids, step.cost_usd))
        cost = sum((step.cost_usd for step in column_steps), Decimal(0))
        has_finding = span.span_id in finding_span_ids
        columns.append(StepCostColumn(offset + 1, offset + len(column_steps), cost, span, span.error, has_finding))
    return columns
