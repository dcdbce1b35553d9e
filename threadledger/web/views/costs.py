"""Cost grouped by one dimension and filtered by the others."""

from typing import Annotated

from fastapi import Query, Request, Response

from threadledger.api.authorization import TotalsReader
from threadledger.api.dependencies import ThreadServiceDep, UsageServiceDep
from threadledger.api.query_parameters import declare_query_parameters
from threadledger.errors import BadInput
from threadledger.web import urls
from threadledger.web.page_route import create_page_router
from threadledger.web.periods import Period, PeriodDep
from threadledger.web.rendering import render_page
from threadledger.web.usage_report import UsageReport, select_default_period
from threadledger.web.views.threads import THREAD_FILTERS

router = create_page_router()

DIMENSIONS = {
    "model": "Model",
    "agent": "Agent",
    "user": "User",
    "provider": "Provider",
    "service": "Service",
    "environment": "Environment",
    "workflow": "Workflow",
    "agent_version": "Agent version",
    "tool": "Tool",
}


@router.get("/costs", openapi_extra=declare_query_parameters(repeatable=DIMENSIONS))
def show_costs(
    request: Request,
    usage: UsageServiceDep,
    threads: ThreadServiceDep,
    caller: TotalsReader,
    period: PeriodDep,
    by: str = "model",
    limit: Annotated[int, Query(ge=10, le=1000)] = 50,
) -> Response:
    if by not in DIMENSIONS:
        raise BadInput(f"cannot group by {by[:80]!r}; use {', '.join(DIMENSIONS)}")
    if not period.name:
        period = select_default_period(usage, threads, caller) or Period.from_preset("30d")
    filters = {name: values for name in DIMENSIONS if (values := request.query_params.getlist(name))}
    report = UsageReport(usage, caller, period, filters)
    totals = usage.get_usage(caller, report.query)
    bounds = {name: timestamp.isoformat() for name, timestamp in period.bounds.items()}
    return render_page(
        request,
        "costs",
        caller,
        period=period,
        by=by,
        limit=limit,
        dimensions=DIMENSIONS,
        filters=filters,
        thread_filters=THREAD_FILTERS,
        totals=totals,
        ranking=report.build_ranking(by, limit, "cached_input_tokens", "errors", "tool_calls"),
        unpriced_models=report.list_unpriced_models() if totals.unpriced_calls else [],
        csv_url=urls.build_url("/api/v1/usage", {**bounds, **filters}, group_by=by, format="csv"),
    )
