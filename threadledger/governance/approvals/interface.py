"""The operations of the approval gate that are available on every server."""

from typing import Protocol

from threadledger.governance.approvals.models import (
    Action,
    Claim,
    DecisionRequest,
    OutcomeRequest,
    Proposal,
    ProposalRequest,
    Proposals,
    State,
)
from threadledger.governance.auth.identity import Identity


class ApprovalGate(Protocol):
    """Implemented by `LocalApprovalGate` on the coordinator, and by `ApprovalGateProxy` on other receivers."""

    def create_proposal(self, caller: Identity, request: ProposalRequest) -> Proposal:
        """Evaluate the policy on an action. A repeated request with the same `call_id` returns the same proposal."""

    def get_proposal(self, caller: Identity, proposal_id: str) -> Proposal: ...

    def list_proposals(
        self,
        caller: Identity,
        *,
        state: State | None = None,
        thread_id: str | None = None,
        cursor: str | None = None,
        limit: int = 50,
    ) -> Proposals:
        """Return one page of the proposals of the caller's tenant, newest first."""

    def record_decision(self, caller: Identity, proposal_id: str, request: DecisionRequest) -> Proposal: ...

    def claim_proposal(self, caller: Identity, proposal_id: str, action: Action) -> Claim:
        """Grant the right to run `action` once, if it has the approved values and its baseline is unchanged."""

    def report_outcome(self, caller: Identity, proposal_id: str, request: OutcomeRequest) -> Proposal:
        """Record the outcome of a claim. An administrator may do so for a claimant that crashed."""

    def change_policy(self, caller: Identity, text: str) -> Proposal | None:
        """Activate a policy and return None, or return a proposal if the active policy requires approval of changes."""
