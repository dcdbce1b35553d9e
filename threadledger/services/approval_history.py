"""Lists approvals, both reported and attested. Voting belongs to `governance.approvals`."""

from datetime import datetime
from typing import Any, Literal, Self

import orjson
from pydantic import BaseModel, Field

from threadledger.common.timestamps import ns_to_datetime
from threadledger.governance.approvals.models import DecisionKind, State
from threadledger.governance.auth.identity import Identity
from threadledger.processors.derivation.proposal_state import DecidedBy
from threadledger.processors.dialects.tool_arguments import parse_arguments
from threadledger.records.batch import format_span_id, format_trace_id
from threadledger.services.models.filters import HistoryQuery, load_history_page
from threadledger.services.models.pagination import Page
from threadledger.storage.clickhouse.client import ClickHouseClient

ApprovalSource = Literal["reported", "attested"]


class ApprovalQuery(HistoryQuery):
    source: ApprovalSource | None = None
    state: list[State | Literal["abandoned"]] = Field(default=[])
    decision: list[DecisionKind] = Field(
        default=[], description="The latest decision; `edit` matches any edited approval"
    )
    approver: str | None = Field(default=None, description="The name of a user who made any of the decisions")


class Approver(BaseModel):
    name: str
    role: str


class Vote(Approver):
    decision: DecisionKind
    comment: str
    time: datetime


class Approval(BaseModel):
    id: str = Field(description="For an attested approval, the proposal's id")
    source: ApprovalSource
    thread_id: str
    state: State | Literal["abandoned"]
    decision: DecisionKind | None = Field(description="The latest decision")
    edited: bool = Field(description="Whether any decision was an edit")
    decided_by: DecidedBy | None = Field(description="Null while a held action has no decision")
    approvers: list[Approver] = Field(description="Who made the latest decision; for `approve`, each counted approval")
    comment: str = Field(description="The comment of the latest decision")
    decisions: list[Vote] = Field(description="Every vote, in order")
    tool: str
    tool_call_id: str
    arguments: Any = Field(description="As the agent proposed them")
    edited_tool: str
    edited_arguments: Any
    write: str = Field(description="Such as `forecast/emea: 1,240,000 → 1,880,000`, after the latest edit")
    original_write: str = Field(description="As the agent proposed it, if an edit changed it")
    action_digest: str
    approved_digest: str
    requested: datetime
    decided: datetime | None
    expires: datetime | None
    estimated: bool = Field(description="The times are inferred from checkpoints")
    policy_version: str
    policy_rule: str
    required_roles: list[str]
    quorum: int
    workflow_version: str
    checkpoint_ns: str
    checkpoint_id: str
    trace_id: str = Field(description="With `span_id`, the tool call that it was matched to, if any")
    span_id: str
    matched_by: Literal["call_id", "task", "digest", "within", "tool", "order", ""]

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Self:
        fields = {
            "id": row["approval_id"],
            "state": row["present_state"],
            "decision": row["decision"] or None,
            "decided_by": row["decided_by"] or None,
            "decisions": [vote | {"time": ns_to_datetime(vote["time"])} for vote in orjson.loads(row["decisions"])],
            "approvers": [
                Approver(name=name, role=role) for name, role in zip(row["approvers"], row["roles"], strict=True)
            ],
            "trace_id": format_trace_id(row["trace_id"]),
            "span_id": format_span_id(row["span_id"]),
            **{name: parse_arguments(row[name]) if row[name] else None for name in ("arguments", "edited_arguments")},
            **{name: row[name] if row[name].timestamp() else None for name in ("decided", "expires")},
        }
        return cls.model_validate(row | fields)


class ApprovalHistoryService:
    def __init__(self, client: ClickHouseClient) -> None:
        self._client = client

    def list_approvals(self, caller: Identity, query: ApprovalQuery) -> Page[Approval]:
        """Return one page of approvals, newest first."""
        rows, cursor = load_history_page(self._client, "approvals", caller.tenant, query)
        return Page(items=list(map(Approval.from_row, rows)), next_cursor=cursor)
