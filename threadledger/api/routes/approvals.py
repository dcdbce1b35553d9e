"""The history of approvals, both reported and attested. Voting is under /proposals."""

from typing import Annotated

from fastapi import APIRouter, Query

from threadledger.api.authorization import ReviewerCaller
from threadledger.api.dependencies import ApprovalHistoryServiceDep
from threadledger.services.approval_history import Approval, ApprovalQuery
from threadledger.services.models.pagination import Page

router = APIRouter(prefix="/api/v1", tags=["approvals"])


@router.get("/approvals")
def list_approvals(
    service: ApprovalHistoryServiceDep, caller: ReviewerCaller, query: Annotated[ApprovalQuery, Query()]
) -> Page[Approval]:
    """List approvals, newest first."""
    return service.list_approvals(caller, query)
