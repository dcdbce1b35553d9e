"""Diagnostics of the received traffic and of the server."""

from typing import Annotated

from fastapi import APIRouter, Query

from threadledger.api.authorization import TotalsReader
from threadledger.api.dependencies import DiagnosticsServiceDep
from threadledger.services.diagnostics.service import DiagnosticsQuery, DiagnosticsReport

router = APIRouter(prefix="/api/v1", tags=["Status"])


@router.get("/doctor")
def run_diagnostics(
    service: DiagnosticsServiceDep, caller: TotalsReader, query: Annotated[DiagnosticsQuery, Query()]
) -> DiagnosticsReport:
    """Check recent traffic, by default the 24 hours up to the latest arrival. The report contains no content."""
    return service.run_checks(caller, query)
