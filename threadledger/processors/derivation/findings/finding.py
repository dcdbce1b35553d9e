"""The model of a finding in API responses and webhook messages."""

from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel, Field

from threadledger.processors.derivation.findings.registry import FindingKind
from threadledger.processors.derivation.findings.rule import Severity
from threadledger.records.batch import format_span_id, format_trace_id


class Evidence(BaseModel):
    trace_id: str
    span_id: str
    url: str

    @classmethod
    def from_ids(cls, trace_id: str, span_id: int) -> Self:
        return cls(
            trace_id=trace_id,
            span_id=format_span_id(span_id),
            url=f"/api/v1/traces/{trace_id}/spans/{format_span_id(span_id)}",
        )


class Finding(BaseModel):
    id: str
    kind: FindingKind
    severity: Severity
    summary: str
    thread_id: str
    time: datetime = Field(description="The time of its earliest evidence")
    trace_id: str
    span_id: str
    occurrences: int = Field(description="The number of spans or records that are evidence of it")
    evidence: list[Evidence] = Field(description="The first 20 occurrences that are spans or belong to one")
    approval_id: str
    agent: str
    tool: str
    policy_version: str
    policy_rule: str = Field(description="The rule or budget")

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Self:
        spans = dict.fromkeys(zip(row["evidence_traces"], row["evidence_spans"], strict=True))
        fields = {
            "id": row["finding_id"],
            "trace_id": format_trace_id(row["trace_id"]),
            "span_id": format_span_id(row["span_id"]),
            "evidence": [Evidence.from_ids(trace_id, span_id) for trace_id, span_id in spans if span_id],
        }
        return cls.model_validate(row | fields)
