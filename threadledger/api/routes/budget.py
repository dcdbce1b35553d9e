"""The remaining budget of a thread or a user."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query

from threadledger.api.authorization import RequirePermission
from threadledger.api.dependencies import BudgetServiceDep
from threadledger.governance.auth.identity import Identity, Permission
from threadledger.services.budgets import BudgetBalances, BudgetQuery

router = APIRouter(prefix="/api/v1", tags=["policies"])

AgentOrReader = Annotated[Identity, Depends(RequirePermission(Permission.INGEST, Permission.READ_TOTALS))]


@router.get("/budget")
def get_budget_balances(
    service: BudgetServiceDep, caller: AgentOrReader, query: Annotated[BudgetQuery, Query()]
) -> BudgetBalances:
    """Return one item for each limit of the active policy. For a thread with one user, include that user's budgets."""
    return service.get_balances(caller, query)
