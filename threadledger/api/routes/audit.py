"""The audit trail."""

from typing import Annotated

from fastapi import APIRouter, Query

from threadledger.api.authorization import TenantAdmin
from threadledger.api.dependencies import AuditTrailServiceDep
from threadledger.services.audit_trail import AuditPage, AuditQuery

router = APIRouter(prefix="/api/v1", tags=["identity"])


@router.get("/audit")
def list_audit_entries(
    service: AuditTrailServiceDep, caller: TenantAdmin, query: Annotated[AuditQuery, Query()]
) -> AuditPage:
    """List the tenant's audit entries, newest first. For an operator, include the server-wide entries."""
    return service.list_entries(caller, query)
