"""The attested records of one proposal, and the state and API view that follow from them."""

import json
import time
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypedDict

from threadledger.common.timestamps import ns_to_datetime
from threadledger.governance.approvals import action_values
from threadledger.governance.approvals.models import (
    POLICY_TOOL,
    Action,
    Decision,
    OriginalAction,
    Outcome,
    Proposal,
    Write,
)
from threadledger.governance.auth.identity import Identity, Permission, normalize_names
from threadledger.processors.derivation.proposal_state import ProposalState, State
from threadledger.records.attested.approvals import ApprovalsReset, DecisionMade, ProposalCreated
from threadledger.records.record import Record

ERASED_MESSAGE = "the proposal's content was erased, so it can only be rejected"

_NO_OP_REFUSALS = ("other_values", "erased", *State)
_OUTCOMES: dict[State, Outcome] = {State.CLAIMED: "unknown", State.COMMITTED: "committed", State.FAILED: "failed"}


class UpdateFields(TypedDict):
    """The fields that all `ProposalUpdate` records have."""

    tenant: str
    thread_id: str | None
    proposal_id: str
    digest: str
    policy_version: str
    rule: str
    tool: str
    call_id: str
    agent: str
    environment: str
    workflow_version: str
    checkpoint_id: str
    actor: str
    credential: str
    step: int
    names: list[str]


def _parse_action(record: ProposalCreated | DecisionMade) -> Action:
    write = None
    if record.target is not None:
        write = Write.model_construct(
            target=record.target,
            before=json.loads(record.before or "null"),
            after=json.loads(record.after or "null"),
            after_argument=record.after_argument or "",
            target_arguments=json.loads(record.target_arguments or "null"),
        )
    return Action.model_construct(tool=record.tool, arguments=json.loads(record.arguments or "{}"), write=write)


@dataclass(frozen=True)
class ProposalHistory(ProposalState[Record]):
    """A proposal whose first record is present, with the checks on who may vote."""

    def with_record(self, record: Record) -> ProposalHistory:
        # The number of refused claims that change nothing is unbounded, so only the latest stays in memory.
        retained = (earlier for earlier in self.records if earlier.attributes.get("refusal", "") not in _NO_OP_REFUSALS)
        return ProposalHistory((*retained, record))

    @cached_property
    def original(self) -> ProposalCreated:
        return ProposalCreated.from_record(self.records[0])

    @cached_property
    def current(self) -> ProposalCreated:
        """`original`, overridden by the latest edit and the latest reset."""
        if self.current_attributes == self.records[0].attributes:
            return self.original
        return ProposalCreated.from_record(replace(self.records[0], attributes=self.current_attributes))

    @property
    def id(self) -> str:
        return self.original.proposal_id

    @property
    def tenant(self) -> str:
        return self.original.tenant

    @property
    def proposer(self) -> str:
        return self.original.actor

    @property
    def thread_id(self) -> str:
        return self.original.thread_id or ""

    @property
    def is_policy_change(self) -> bool:
        return self.original.tool == POLICY_TOOL

    @property
    def state(self) -> State:
        return self.get_state(time.time_ns())

    @property
    def is_erased(self) -> bool:
        """Whether erasure or retention removed the values under review, or the names of those who may not approve."""
        return self.original.verdict == "hold" and (self.original.arguments is None or self.original.names is None)

    @property
    def binding_salt(self) -> str | None:
        """The salt for `action_values.compute_bindings`, or None after the content part is removed."""
        if self.original.is_salted and self.original.salt is None:
            return None
        return self.id + (self.original.salt or "")

    @cached_property
    def action(self) -> Action:
        """The current action, as redacted for display."""
        return _parse_action(self.current)

    @cached_property
    def size_bytes(self) -> int:
        """An estimate of the memory that this object uses."""
        texts = (value for record in self.records for value in record.attributes.values() if isinstance(value, str))
        return 3000 * len(self.records) + 3 * sum(map(len, texts))

    def build_update_fields(self, caller: Identity) -> UpdateFields:
        """Return the common fields of this proposal's next record."""
        current = self.current
        return UpdateFields(
            tenant=self.tenant,
            thread_id=current.thread_id,
            proposal_id=self.id,
            digest=current.digest,
            policy_version=current.policy_version,
            rule=current.rule,
            tool=current.tool,
            call_id=current.call_id,
            agent=current.agent,
            environment=current.environment,
            workflow_version=current.workflow_version,
            checkpoint_id=current.checkpoint_id,
            actor=caller.subject,
            credential=caller.credential,
            step=int(self.records[-1].attributes["step"]) + 1,
            names=sorted(caller.names),
        )

    def find_permission_error(self, caller: Identity) -> str | None:
        """Return why `caller` lacks the permission or the role to decide, or None."""
        roles = self.current.roles
        if not caller.has_permission(Permission.APPROVE):
            return f"{caller.subject} lacks the permission approve"
        if find_voting_role(caller, roles) is None:
            return f"a decision requires the role {' or '.join(roles)}, which {caller.subject} does not have"
        return None

    def find_conflict_of_interest(self, caller: Identity, digest_key: bytes) -> str | None:
        proposer_names = [self.proposer] if self.original.names is None else self.original.names
        if caller.names & normalize_names(proposer_names):
            return "the proposer cannot approve their own proposal"
        caller_digests = {action_values.compute_keyed_digest(digest_key, self.id, name) for name in caller.names}
        if self.original.user_digest in caller_digests:
            return "the user for whom the agent acts cannot approve its proposal"
        return None

    def has_approved(self, caller: Identity) -> bool:
        return any(
            caller.names & normalize_names(DecisionMade.from_record(vote).names or ()) for vote in self.approvals
        )

    def find_approval_error(self, caller: Identity, digest_key: bytes) -> str | None:
        """Return why `caller` cannot approve now, or None."""
        if self.state != State.PENDING:
            return f"the proposal is {self.state}"
        if self.is_erased:
            return ERASED_MESSAGE
        duplicate = f"{caller.subject} has approved this already" if self.has_approved(caller) else None
        return self.find_permission_error(caller) or self.find_conflict_of_interest(caller, digest_key) or duplicate

    def to_proposal(self, cannot_approve: str | None = None) -> Proposal:
        current, state, action = self.current, self.state, self.action
        return Proposal(
            id=self.id,
            tenant=self.tenant,
            state=state,
            outcome=_OUTCOMES.get(state),
            note=self._find_note(state),
            tool=current.tool,
            arguments=action.arguments,
            write=action.write,
            changes=action_values.list_changes(action.write) if action.write and not self.is_policy_change else [],
            summary=(current.reason or "") if self.is_policy_change else action_values.summarize_action(action),
            reason=current.reason or "",
            digest=current.digest,
            edited=bool(self.edits),
            original=self._build_original_action(),
            editable=state == State.PENDING and current.is_editable and not self.is_erased,
            erased=self.is_erased,
            thread_id=self.thread_id,
            call_id=current.call_id,
            proposer=self.proposer,
            user=current.user or "",
            agent=current.agent,
            environment=current.environment,
            workflow_version=current.workflow_version,
            checkpoint_id=current.checkpoint_id,
            policy_version=current.policy_version,
            rule=current.rule,
            roles=current.roles,
            quorum=current.quorum,
            missing=max(current.quorum - len(self.approvals), 0) if state == State.PENDING else 0,
            decisions=[self._build_decision(DecisionMade.from_record(record)) for record in self.decisions],
            decided_by=self.decided_by,
            created=ns_to_datetime(self.original.stored.received),
            expires=ns_to_datetime(current.expires_ns),
            cannot_approve=cannot_approve,
        )

    def _find_note(self, state: State) -> str:
        """Return the note of the record that caused `state`."""
        if state == State.PENDING:
            causes = (record for record in reversed(self.records) if record.name == ApprovalsReset.NAME)
        else:
            causes = (record for record in self.records if record.attributes["state"] == state)
        return next((record.attributes.get("note", "") for record in causes), "")

    def _build_original_action(self) -> OriginalAction | None:
        if not self.edits or self.original.arguments is None:
            return None
        action = _parse_action(self.original)
        changes = action_values.list_changes(action.write) if action.write else []
        summary = action_values.summarize_action(action)
        return OriginalAction(arguments=action.arguments, write=action.write, changes=changes, summary=summary)

    def _build_decision(self, vote: DecisionMade) -> Decision:
        summary = "" if vote.arguments is None else action_values.summarize_action(_parse_action(vote))
        is_counted = any(vote.stored is approval for approval in self.approvals)
        derived_fields = {"time": ns_to_datetime(vote.stored.received), "counts": is_counted, "summary": summary}
        return Decision.model_validate(vars(vote) | derived_fields | {"comment": vote.comment or ""})


def find_voting_role(caller: Identity, required_roles: list[str]) -> str | None:
    """Return the role in which `caller` can vote, or None. Without `required_roles`, any caller can."""
    if required_roles:
        return min(caller.roles.intersection(required_roles), default=None)
    return min(caller.roles, default="")
