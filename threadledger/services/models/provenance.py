"""The queries and results of `ProvenanceService`."""

from datetime import datetime
from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from threadledger.processors.content.provenance import SpanCauses
from threadledger.processors.derivation.findings.finding import Finding
from threadledger.services.approval_history import Approval


class CheckpointStep(BaseModel):
    """`step`, `source` and `time` are null if spans refer to a checkpoint that has not arrived."""

    checkpoint_ns: str
    checkpoint_id: str
    step: int | None = None
    source: str | None = None
    time: datetime | None = None
    changed: list[str] = Field(default_factory=list)
    abandoned: bool = False


class SourceCheckpoint(CheckpointStep):
    node: str
    task_id: str
    joined_by: str


class Intervention(BaseModel):
    kind: Literal["decision", "state_edit", "replay"]
    time: datetime
    approval: Approval | None = None
    checkpoint: CheckpointStep | None = None


class SpanVersions(BaseModel):
    workflow: str
    workflow_version: str
    agent: str
    agent_version: str
    prompt_name: str
    prompt_version: str


class PolicyOutcome(BaseModel):
    policy_version: str
    policy_rule: str
    verdict: str
    risk: str
    side_effects: str
    actor: str
    action_digest: str
    approval_state: str


class SpanExplanation(SpanCauses):
    thread_id: str
    checkpoint: SourceCheckpoint | None = None
    checkpoint_after: CheckpointStep | None = None
    interventions: list[Intervention] = Field(
        default=[], description="Decisions, state edits and replays that led here, oldest first"
    )
    approvals: list[Approval] = Field(default=[], description="The approvals of this action, reported or attested")
    findings: list[Finding] = Field(default_factory=list)
    versions: SpanVersions
    policy: PolicyOutcome
    erased: datetime | None = Field(default=None, description="When the thread's content and identifiers were erased")


class ProvenanceQuery(BaseModel):
    document: str | None = Field(default=None, description="The id of a retrieved document")
    memory: str | None = Field(default=None, description="The id of a memory record")
    tool: str | None = None
    argument: list[str] = Field(
        default=[], max_length=10, description="With `tool`: name=value, or a.b=value if nested"
    )
    prompt_name: str | None = None
    prompt_version: str | None = None
    agent_version: str | None = None
    workflow_version: str | None = None
    policy_version: str | None = None
    limit: int = Field(default=20, ge=1, le=200, description="Threads on the page")
    cursor: str | None = None

    @model_validator(mode="after")
    def _require_one_criterion(self) -> Self:
        versions = self.agent_version or self.workflow_version or self.policy_version
        criteria = self.document, self.memory, self.tool, self.prompt_name or self.prompt_version, versions
        if sum(map(bool, criteria)) != 1 or (self.argument and not self.tool):
            raise ValueError(
                "specify exactly one of: a document, a memory, a tool with its arguments, a prompt, or versions"
            )
        return self
