"""The ledger's status, its audit trail, and verification."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal
from urllib.parse import unquote

from fastapi import Form, Query, Request, Response

from threadledger.api.authorization import LedgerAuditor, TenantAdmin
from threadledger.api.dependencies import (
    AuditTrailServiceDep,
    ErasureIndexDep,
    LedgerServiceDep,
    LegalHoldsDep,
    StatusServiceDep,
)
from threadledger.governance.auth.identity import Permission
from threadledger.services.audit_trail import AuditQuery
from threadledger.services.ledger import VerifyRequest
from threadledger.web.page_route import create_page_router
from threadledger.web.rendering import render_page
from threadledger.web.sessions import CSRF_CHECK

router = create_page_router()

_MAX_CURSOR = 2**63 - 1
_DAYS_BY_SCOPE = {"day": 1, "week": 7}


@router.get("/ledger")
def show_ledger(
    request: Request,
    status: StatusServiceDep,
    erasure_index: ErasureIndexDep,
    holds: LegalHoldsDep,
    ledger: LedgerServiceDep,
    caller: LedgerAuditor,
) -> Response:
    return render_page(
        request,
        "ledger",
        caller,
        ledger=ledger.get_status(),
        status=status.get_status(caller),
        seal_copy_count=ledger.seal_copy_count,
        removals=erasure_index.load_removals(caller.tenant)[::-1],
        holds=holds.list_holds(caller.tenant) if caller.has_permission(Permission.ADMINISTER) else [],
    )


@router.get("/ledger/audit")
def show_audit_trail(
    request: Request,
    audit_trail: AuditTrailServiceDep,
    caller: TenantAdmin,
    cursor: Annotated[int, Query(ge=0, le=_MAX_CURSOR)] = _MAX_CURSOR,
) -> Response:
    trail = audit_trail.list_entries(caller, AuditQuery(cursor=cursor, limit=50))
    return render_page(request, "audit", caller, trail=trail)


@router.post("/ledger")
def verify_ledger(
    request: Request,
    ledger: LedgerServiceDep,
    caller: LedgerAuditor,
    _: Annotated[None, CSRF_CHECK],
    scope: Annotated[Literal["day", "week", "all"], Form()] = "all",
    thread: Annotated[str, Form(description="Percent-encoded, because a form normalizes line endings")] = "",
) -> Response:
    since = datetime.now(UTC) - timedelta(_DAYS_BY_SCOPE[scope]) if scope in _DAYS_BY_SCOPE else None
    verify_request = VerifyRequest.model_validate({"since": since, "thread_id": unquote(thread) or None})
    report = ledger.verify(caller, verify_request)
    return render_page(request, "verified", caller, verify_request=verify_request, report=report)
