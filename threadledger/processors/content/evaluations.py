"""Results of `gen_ai.evaluation.result` events."""

from datetime import datetime

from pydantic import BaseModel

from threadledger.processors.dialects.values import Attributes, to_dict, to_number, to_text
from threadledger.records.batch import format_span_id, format_trace_id

EVENT_NAME = "gen_ai.evaluation.result"


class Evaluation(BaseModel):
    thread_id: str
    trace_id: str
    span_id: str
    time: datetime
    name: str
    score: float | None
    label: str
    explanation: str
    response_id: str
    error_type: str


def parse_evaluation(row: Attributes) -> Evaluation:
    """Build an `Evaluation` from a row of the `events` table."""
    attributes = to_dict(row["data"])
    return Evaluation(
        thread_id=row["thread_id"],
        trace_id=format_trace_id(row["trace_id"]),
        span_id=format_span_id(row["span_id"]),
        time=row["time"],
        name=to_text(attributes.get("gen_ai.evaluation.name")),
        score=to_number(attributes.get("gen_ai.evaluation.score.value")),
        label=to_text(attributes.get("gen_ai.evaluation.score.label")),
        explanation=to_text(attributes.get("gen_ai.evaluation.explanation")),
        response_id=to_text(attributes.get("gen_ai.response.id")),
        error_type=to_text(attributes.get("error.type")),
    )
