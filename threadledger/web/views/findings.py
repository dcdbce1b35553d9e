"""The list of findings, with counts per kind."""

from typing import get_args

from fastapi import Request, Response

from threadledger.api.authorization import TotalsReader
from threadledger.api.dependencies import FindingServiceDep
from threadledger.api.query_parameters import declare_query_parameters
from threadledger.processors.derivation.findings import Severity
from threadledger.services.findings import FindingCount, FindingQuery, FindingSummary
from threadledger.web.page_route import create_page_router
from threadledger.web.periods import PeriodDep
from threadledger.web.rendering import render_page

router = create_page_router()

SEVERITIES = get_args(Severity)[::-1]
SCOPE_FILTERS = ("agent", "tool", "policy_version", "thread_id")
LIST_FILTERS = ("kind", "severity")


def sort_by_severity(summary: FindingSummary) -> list[FindingCount]:
    return sorted(summary.items, key=lambda count: SEVERITIES.index(count.severity))


@router.get("/findings", openapi_extra=declare_query_parameters(*SCOPE_FILTERS, "cursor", repeatable=LIST_FILTERS))
def show_findings(request: Request, service: FindingServiceDep, caller: TotalsReader, period: PeriodDep) -> Response:
    query = request.query_params
    scope = {name: query.get(name) for name in SCOPE_FILTERS}
    filters = {name: query.getlist(name) for name in LIST_FILTERS}
    finding_query = FindingQuery.model_validate(
        scope | filters | period.bounds | {"cursor": query.get("cursor"), "limit": 50}
    )
    return render_page(
        request,
        "findings",
        caller,
        period=period,
        scope={name: value for name, value in scope.items() if value},
        severities=SEVERITIES,
        counts=sort_by_severity(service.count_findings(caller, finding_query.model_copy(update={"kind": []}))),
        page=service.list_findings(caller, finding_query),
    )
