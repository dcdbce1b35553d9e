"""Findings, filtered and counted."""

from typing import Annotated

from fastapi import APIRouter, Query

from threadledger.api.authorization import TotalsReader
from threadledger.api.dependencies import FindingServiceDep
from threadledger.processors.derivation.findings.finding import Finding
from threadledger.services.findings import FindingQuery, FindingSummary
from threadledger.services.models.pagination import Page

router = APIRouter(prefix="/api/v1", tags=["findings"])


@router.get("/findings")
def list_findings(
    service: FindingServiceDep, caller: TotalsReader, query: Annotated[FindingQuery, Query()]
) -> Page[Finding]:
    """List findings, newest first."""
    return service.list_findings(caller, query)


@router.get("/findings/summary")
def count_findings(
    service: FindingServiceDep, caller: TotalsReader, query: Annotated[FindingQuery, Query()]
) -> FindingSummary:
    return service.count_findings(caller, query)


@router.get("/findings/{finding_id}")
def get_finding(service: FindingServiceDep, caller: TotalsReader, finding_id: str) -> Finding:
    return service.get_finding(caller, finding_id)
