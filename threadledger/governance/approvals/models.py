"""The requests and responses of the approval gate."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from threadledger.processors.derivation.proposal_state import DecidedBy
from threadledger.processors.derivation.proposal_state import State as State

POLICY_TOOL = "threadledger.policy"
"""The tool name of a policy change. Its `write` contains the policy text before and after."""

Label = Annotated[str, Field(max_length=1000)]
Comment = Annotated[str, Field(max_length=20_000)]
DecisionKind = Literal["approve", "edit", "reject", "respond"]
Outcome = Literal["unknown", "committed", "failed"]


class _StrictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Write(_StrictRequest):
    target: str = Field(min_length=1, max_length=1000, description="What is written, such as a table, row and column.")
    before: JsonValue = Field(description="In a claim, the target's current value.")
    after: JsonValue
    after_argument: Label = Field(default="", description="The argument that carries `after`; an edit changes both.")
    target_arguments: list[Label] | None = Field(
        default=None,
        exclude_if=lambda names: names is None,
        description="The arguments that select `target`, which no edit can change."
        " By default, those whose value is part of `target`.",
    )


class Action(_StrictRequest):
    """A tool call, a write, or both. It is also the body of a claim."""

    tool: str = Field(min_length=1, max_length=1000)
    arguments: dict[str, JsonValue] = {}
    write: Write | None = None


class ProposalRequest(Action):
    thread_id: Label = ""
    call_id: Label = Field(default="", description="Proposing one action twice under one call id gives one proposal.")
    user: Label = Field(default="", description="The user for whom the agent acts, who cannot approve.")
    agent: Label = ""
    environment: Label = ""
    workflow_version: Label = ""
    checkpoint_id: Label = ""
    reason: Comment = Field(default="", description="Shown to reviewers.")
    review: bool = Field(default=False, description="Require one approval even if the policy would allow it.")


class DecisionRequest(_StrictRequest):
    decision: DecisionKind
    digest: Label = Field(description="The digest that the reviewer saw, so that no vote covers an unseen edit.")
    comment: Comment = Field(default="", description="For `respond`, the result that the agent receives.")
    arguments: dict[str, JsonValue] | None = Field(default=None, description="For `edit`: all of the new arguments.")
    after: JsonValue = Field(default=None, description="For `edit`: the new value of the write. Omit it for no change.")

    @property
    def has_after(self) -> bool:
        return "after" in self.model_fields_set

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if (self.decision == "edit") != (self.arguments is not None or self.has_after):
            raise ValueError("decision='edit' requires `arguments` or `after`, and other decisions accept neither")
        if self.decision == "respond" and not self.comment.strip():
            raise ValueError(
                "decision='respond' requires `comment`, which the agent receives instead of the tool's result"
            )
        return self


class OutcomeRequest(_StrictRequest):
    outcome: Literal["committed", "failed"]
    comment: Comment = ""


class Change(BaseModel):
    """One line of a write, formatted for reading. `field` is empty unless the values are objects."""

    field: str
    before: str
    after: str


class Decision(BaseModel):
    decision: DecisionKind
    actor: str
    credential: str
    role: str
    time: datetime
    comment: str
    policy_version: str
    workflow_version: str
    checkpoint_id: str
    digest: str
    counts: bool = Field(description="Whether it is an approval of the current action.")
    summary: str = Field(default="", description="For an edit, a one-line summary of the edited action.")


class OriginalAction(BaseModel):
    """The values that the agent proposed."""

    arguments: dict[str, JsonValue]
    write: Write | None
    changes: list[Change]
    summary: str


class Proposal(BaseModel):
    """Values are as redacted for display."""

    id: str
    label: Literal["attested"] = "attested"
    tenant: str
    state: State
    outcome: Outcome | None = Field(description="Null until it is claimed.")
    note: str = Field(description="Why it became stale or needs new votes, or the comment on its outcome.")
    tool: str
    arguments: dict[str, JsonValue]
    write: Write | None
    changes: list[Change]
    summary: str = Field(description="One line, such as `forecast/emea: 1,240,000 → 1,880,000`.")
    reason: str
    digest: str
    edited: bool
    original: OriginalAction | None = Field(default=None, description="Null unless edited, and once erased.")
    editable: bool
    erased: bool
    thread_id: str
    call_id: str
    proposer: str
    user: str
    agent: str
    environment: str
    workflow_version: str
    checkpoint_id: str
    policy_version: str
    rule: str
    roles: list[str] = Field(description="Who may decide. If empty, anybody with the permission to approve.")
    quorum: int
    missing: int = Field(description="Approvals still needed.")
    decisions: list[Decision]
    decided_by: DecidedBy | None = Field(default=None, description="Null while a required decision is missing.")
    created: datetime
    expires: datetime
    cannot_approve: str | None = Field(default=None, description="Why the caller cannot approve it, if so.")


class Proposals(BaseModel):
    items: list[Proposal]
    next_cursor: str | None


class Claim(BaseModel):
    granted: bool
    reason: str = Field(
        description="If refused: a state, `stale_baseline`, `target_changed`, `other_values`, `erased` or"
        " `policy_changed`."
    )
    detail: str
    proposal: Proposal
