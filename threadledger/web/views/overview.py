"""The overview page, and the page that shows how to connect a framework."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Literal

from fastapi import Depends, Request, Response

from threadledger import snippets
from threadledger.api.authorization import AnyCaller, TotalsReader
from threadledger.api.dependencies import (
    AuthenticatorDep,
    FindingServiceDep,
    LedgerServiceDep,
    SettingsDep,
    StatusServiceDep,
    ThreadServiceDep,
    UsageServiceDep,
)
from threadledger.api.query_parameters import declare_query_parameters
from threadledger.errors import NotFoundError
from threadledger.governance.auth.identity import Identity, Permission
from threadledger.services.findings import FindingQuery
from threadledger.services.threads import ThreadQuery
from threadledger.web import urls
from threadledger.web.page_route import create_page_router
from threadledger.web.periods import PeriodDep
from threadledger.web.rendering import build_redirect, render_page
from threadledger.web.usage_report import UsageReport, select_default_period
from threadledger.web.views.findings import sort_by_severity

router = create_page_router()

MAX_LIST_ROWS = 6


@dataclass(frozen=True)
class _ConnectPage:
    """The setup instructions, which also replace the overview while the store is empty."""

    request: Request
    status: StatusServiceDep
    authenticator: AuthenticatorDep
    settings: SettingsDep

    def render(self, caller: Identity, *, is_store_empty: bool) -> Response:
        snippets_by_name = {snippet.name: snippet for snippet in snippets.load_snippets()}
        name = self.request.query_params.get("framework", next(iter(snippets_by_name)))
        if name not in snippets_by_name:
            raise NotFoundError(f"there are no setup instructions for framework={name[:80]!r}")
        return render_page(
            self.request,
            "connect",
            caller,
            is_store_empty=is_store_empty,
            status=self.status.get_status(caller),
            snippets=snippets_by_name.values(),
            selected_snippet=snippets_by_name[name],
            endpoint=urls.get_public_url(self.request, self.settings),
            needs_key=not self.authenticator.is_open,
        )


_ConnectPageDep = Annotated[_ConnectPage, Depends()]


@router.get("/", openapi_extra=declare_query_parameters("framework"))
def show_overview(
    request: Request,
    usage: UsageServiceDep,
    threads: ThreadServiceDep,
    findings: FindingServiceDep,
    status: StatusServiceDep,
    ledger: LedgerServiceDep,
    connect_page: _ConnectPageDep,
    caller: AnyCaller,
    period: PeriodDep,
    by: Literal["model", "agent"] = "model",
) -> Response:
    if not caller.has_permission(Permission.READ_TOTALS):
        caller.require_permission(Permission.APPROVE, Permission.READ_CONTENT)
        return build_redirect("/approvals")
    if not (default_period := select_default_period(usage, threads, caller)):
        return connect_page.render(caller, is_store_empty=True)
    period = period if period.name else default_period
    report = UsageReport(usage, caller, period)
    rankings = {name: report.build_ranking(name, MAX_LIST_ROWS + 1, "cache_savings_usd") for name in ("model", "agent")}
    totals = rankings[by].total
    previous_cost = Decimal(0)
    if previous_period := period.get_previous_period():
        previous_cost = UsageReport(usage, caller, previous_period).get_sums(measures=["cost_usd"]).total["cost_usd"]
    thread_query = ThreadQuery.model_validate({"sort": "cost", "limit": MAX_LIST_ROWS, **period.bounds})
    return render_page(
        request,
        "overview",
        caller,
        period=period,
        by=by,
        totals=totals,
        rankings=rankings,
        chart=rankings[by].chart,
        most_expensive_threads=threads.list_threads(caller, thread_query).items,
        findings=sort_by_severity(findings.count_findings(caller, FindingQuery.model_validate(period.bounds))),
        unpriced_models=report.list_unpriced_models() if totals["unpriced_calls"] else [],
        previous_cost=previous_cost,
        ledger=ledger.get_status(),
        status=status.get_status(caller),
    )


@router.get("/connect", openapi_extra=declare_query_parameters("framework"))
def show_connect_page(connect_page: _ConnectPageDep, caller: TotalsReader) -> Response:
    return connect_page.render(caller, is_store_empty=False)
