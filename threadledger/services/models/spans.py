"""The response model of a span's derived row."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel, Field

from threadledger.common.money import Money
from threadledger.records.batch import format_span_id


class Span(BaseModel):
    """A field is null if the span has no value for it."""

    trace_id: str
    span_id: str
    parent_span_id: str | None
    thread_id: str
    thread_source: str = Field(description="The source of `thread_id`: span, ancestor, trace, call, or unnamed")
    name: str | None
    start: datetime
    end: datetime
    duration_ms: float
    service: str | None
    environment: str | None
    operation: str | None
    provider: str | None
    model: str | None
    tool: str | None
    tool_call_id: str | None
    agent: str | None
    agent_version: str | None
    workflow: str | None
    workflow_version: str | None
    user: str | None
    error: bool
    error_type: str | None
    paused: bool
    resent_differently: bool = Field(description="A different version arrived later; this first version is used")

    counted: bool = Field(description="Whether its usage is in the totals")
    counted_in: str | None = Field(description="If not counted, the span in which the usage is counted")
    counted_in_trace: str | None = Field(description="The trace of that span, if it differs")
    model_calls: int
    input_tokens: int
    cached_input_tokens: int
    cache_write_tokens: int
    output_tokens: int
    reasoning_tokens: int
    cost_usd: Money | None = Field(description="Null for a call with no price")
    reported_cost_usd: Money | None
    price_source: str | None

    checkpoint_ns: str | None = Field(description="Empty at the root graph; null with no checkpoint")
    checkpoint_id: str | None
    task_id: str | None
    node: str | None
    joined_by: str | None

    actor: str | None
    policy_version: str | None
    policy_rule: str | None
    verdict: str | None
    risk: str | None
    side_effects: str | None
    tool_data_class: str | None
    data_classes: list[str]
    action_digest: str | None
    approval_state: str | None
    approval_id: str | None

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        fields = {name: None if row[name] == "" else row[name] for name in cls.model_fields.keys() & row.keys()}
        return cls.model_validate(
            fields
            | {name: format_span_id(row[name]) or None for name in ("span_id", "parent_span_id", "counted_in")}
            | {
                "trace_id": row["trace_id"].hex(),
                "duration_ms": max((row["end"] - row["start"]).total_seconds() * 1000, 0),
                "cost_usd": None if row["unpriced_calls"] and not row["cost_usd"] else row["cost_usd"],
                "reported_cost_usd": row["reported_cost_usd"] or None,
                "checkpoint_ns": row["checkpoint_ns"] if row["checkpoint_id"] else None,
                "data_classes": row["data_classes"].split(",") if row["data_classes"] else [],
            }
        )
