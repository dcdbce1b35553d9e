"""Proposals, the decisions on them, claims and outcomes."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request

from threadledger.api.authorization import ApproverCaller, IngestCaller, RequirePermission, ReviewerCaller
from threadledger.api.dependencies import ApprovalGateDep, SettingsDep
from threadledger.errors import UnavailableError
from threadledger.governance.approvals.gate_proxy import FORWARDED_HEADER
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
from threadledger.governance.auth.identity import Identity, Permission


def _reject_forwarding_loop(request: Request, settings: SettingsDep) -> None:
    if settings.coordinator_url and FORWARDED_HEADER in request.headers:
        raise UnavailableError("--coordinator-url names a receiver that is not the coordinator")


router = APIRouter(prefix="/api/v1/proposals", tags=["approvals"], dependencies=[Depends(_reject_forwarding_loop)])

ProposalReader = Annotated[
    Identity,
    Depends(RequirePermission(Permission.INGEST, Permission.APPROVE, Permission.READ_CONTENT, reads_telemetry=False)),
]
OutcomeReporter = Annotated[
    Identity, Depends(RequirePermission(Permission.INGEST, Permission.ADMINISTER, reads_telemetry=False))
]


@router.post("", name="propose")
def create_proposal(gate: ApprovalGateDep, caller: IngestCaller, request: ProposalRequest) -> Proposal:
    """Evaluate the policy on an action, which is then allowed, denied or pending approval."""
    return gate.create_proposal(caller, request)


@router.get("")
def list_proposals(
    gate: ApprovalGateDep,
    caller: ReviewerCaller,
    state: State | None = None,
    thread_id: str | None = None,
    cursor: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> Proposals:
    """Newest first. `state=pending` is the inbox; `state=claimed` lists the claims whose outcome is unknown."""
    return gate.list_proposals(caller, state=state, thread_id=thread_id, cursor=cursor, limit=limit)


@router.get("/{proposal_id}")
def get_proposal(gate: ApprovalGateDep, caller: ProposalReader, proposal_id: str) -> Proposal:
    """With only the permission to ingest, a caller sees just its own proposals."""
    return gate.get_proposal(caller, proposal_id)


@router.post("/{proposal_id}/decisions", name="decide")
def record_decision(
    gate: ApprovalGateDep, caller: ApproverCaller, proposal_id: str, request: DecisionRequest
) -> Proposal:
    """Approve, edit, reject or respond."""
    return gate.record_decision(caller, proposal_id, request)


@router.post("/{proposal_id}/claim", name="claim")
def claim_proposal(gate: ApprovalGateDep, caller: IngestCaller, proposal_id: str, action: Action) -> Claim:
    """Send the action again, with the current value as `before`. Run it only on `granted: true`, returned once."""
    return gate.claim_proposal(caller, proposal_id, action)


@router.post("/{proposal_id}/outcome", name="report")
def report_outcome(
    gate: ApprovalGateDep, caller: OutcomeReporter, proposal_id: str, request: OutcomeRequest
) -> Proposal:
    """Report whether a claimed action was committed or failed."""
    return gate.report_outcome(caller, proposal_id, request)
