"""Lists and compares the versions of the policy, and submits a new one."""

import difflib
from collections.abc import Callable, Sequence
from datetime import datetime

from pydantic import BaseModel, ConfigDict, Field

from threadledger.common.timestamps import ns_to_datetime
from threadledger.errors import NotFoundError
from threadledger.governance.approvals.models import Proposal
from threadledger.governance.auth.identity import Identity
from threadledger.governance.config.active_policy import ActivePolicy
from threadledger.processors.policy import Policy, lint
from threadledger.records.attested.config import PolicyVersion

_MIN_VERSION_PREFIX_LENGTH = 4


class PolicySummary(BaseModel):
    version: str
    digest: str
    name: str
    effective: datetime
    until: datetime | None = Field(description="Null for the active version")
    actor: str
    proposal_id: str = Field(description="The proposal that approved it, if one was required")
    log_id: str
    seq: int


class PolicyHistory(BaseModel):
    items: list[PolicySummary] = Field(description="Newest first. A text is listed once for each activation")


class PolicyDetail(PolicySummary):
    text: str
    against: str | None = Field(description="The base version of `diff`; null for the first version")
    diff: str


class PolicyDraft(BaseModel):
    model_config = ConfigDict(extra="forbid")

    text: str


class PolicySubmission(BaseModel):
    version: str
    in_force: bool
    proposal: Proposal | None = Field(description="The proposal that must be approved before the version is active")
    warnings: list[str]


class PolicyService:
    def __init__(self, active_policy: ActivePolicy, change_policy: Callable[[Identity, str], Proposal | None]) -> None:
        """`change_policy` activates a policy text, or returns the proposal that must be approved first."""
        self._active_policy = active_policy
        self._change_policy = change_policy

    def list_versions(self) -> PolicyHistory:
        records = self._list_records()
        return PolicyHistory(items=[_build_summary(records, index) for index in reversed(range(len(records)))])

    def get_version(self, version: str, base_version: str | None = None) -> PolicyDetail:
        """Return `version` with its diff from `base_version`, by default the previous one.

        Each is `current`, a version or a prefix of one.
        """
        records = self._list_records()
        index = _find_version_index(records, version)
        base_index = _find_version_index(records, base_version) if base_version else index - 1
        summary, policy = _build_summary(records, index), Policy.parse(records[index].text)
        if base_index < 0:
            return PolicyDetail(**dict(summary), text=policy.text, against=None, diff="")
        base = Policy.parse(records[base_index].text)
        lines = difflib.unified_diff(
            base.text.splitlines(True), policy.text.splitlines(True), base.version, policy.version
        )
        return PolicyDetail(**dict(summary), text=policy.text, against=base.version, diff="".join(lines))

    def submit_policy(self, caller: Identity, draft: PolicyDraft) -> PolicySubmission:
        policy = Policy.parse(draft.text)
        proposal = self._change_policy(caller, policy.text)
        return PolicySubmission(
            version=policy.version, in_force=not proposal, proposal=proposal, warnings=lint.find_warnings(policy)
        )

    def _list_records(self) -> list[PolicyVersion]:
        return list(map(PolicyVersion.from_record, self._active_policy.records))


def _build_summary(records: Sequence[PolicyVersion], index: int) -> PolicySummary:
    record, policy = records[index], Policy.parse(records[index].text)
    return PolicySummary(
        version=policy.version,
        digest=policy.digest,
        name=policy.document.name,
        effective=ns_to_datetime(record.stored.received),
        until=ns_to_datetime(records[index + 1].stored.received) if index + 1 < len(records) else None,
        actor=record.actor,
        proposal_id=record.proposal_id,
        log_id=record.stored.log_id,
        seq=record.stored.seq,
    )


def _find_version_index(records: Sequence[PolicyVersion], version: str) -> int:
    """Return the index of the latest activation of `version`."""
    is_valid_prefix = len(version) >= _MIN_VERSION_PREFIX_LENGTH
    for index in reversed(range(len(records))):
        if version == "current" or (is_valid_prefix and records[index].digest.startswith(version.lower())):
            return index
    raise NotFoundError(f"no policy has the version {version[:64]!r}")
