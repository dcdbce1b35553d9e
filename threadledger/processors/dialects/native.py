"""Attributes that threadledger's SDK sends (see docs/checkpoint-events.md) and that the receiver adds."""

from threadledger.processors.dialects.base import Dialect

_ENVELOPE_NAMES_BY_NAMESPACE = {
    "checkpoint": "ns parent_id caller_id step source changed tasks tool_call_ids size unreadable has_values",
    "task": "id node status response_ids tool_call_ids",
    "pause": "id position",
    "interrupt": "id",
    "review": "decision role edited_tool gated",
    "time": "estimated",
    "proposal": "id",
}

DIALECT = Dialect(
    keys={"workflow_version": ["threadledger.workflow.version"]},
    envelope_patterns=[
        *(
            f"threadledger.{namespace}.{name}"
            for namespace, names in _ENVELOPE_NAMES_BY_NAMESPACE.items()
            for name in names.split()
        ),
        *("gen_ai.agent.checkpoint.id", "@redacted", "@dropped", "@severity_text"),
    ],
    personal_patterns=["threadledger.review.reviewer"],
)
