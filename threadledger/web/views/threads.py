"""The list of threads."""

from fastapi import Request, Response

from threadledger.api.authorization import TotalsReader
from threadledger.api.dependencies import ThreadServiceDep, UsageServiceDep
from threadledger.api.query_parameters import declare_query_parameters
from threadledger.governance.auth.identity import Permission
from threadledger.services.threads import ThreadQuery
from threadledger.web.page_route import create_page_router
from threadledger.web.periods import PeriodDep
from threadledger.web.rendering import render_page
from threadledger.web.usage_report import UsageReport

router = create_page_router()

PAGE_SIZE = 30
THREAD_FILTERS = ("state", "agent", "model", "tool", "user", "service", "environment", "error", "finding")
AUTOCOMPLETE_FILTERS = ("agent", "model", "tool", "service", "environment")


@router.get(
    "/threads",
    openapi_extra=declare_query_parameters(*THREAD_FILTERS, "sort", "cursor", "live", repeatable=["attribute"]),
)
def show_threads(
    request: Request,
    thread_service: ThreadServiceDep,
    usage: UsageServiceDep,
    caller: TotalsReader,
    period: PeriodDep,
    q: str = "",
) -> Response:
    """Match `q` as a thread id or a trace id first, and otherwise as text in the messages."""
    query, q = request.query_params, q.strip()
    filters = {name: query[name] for name in (*THREAD_FILTERS, "sort", "cursor") if name in query} | period.bounds
    thread_query = ThreadQuery.model_validate(
        filters | {"attribute": query.getlist("attribute"), "q": q, "limit": PAGE_SIZE}
    )
    items, cursor = thread_service.find_threads_by_id(caller, q) if q else [], None
    if not items and (not q or caller.has_permission(Permission.READ_CONTENT)):
        page = thread_service.list_threads(caller, thread_query)
        items, cursor = page.items, page.next_cursor
    groups = UsageReport(usage, caller, period).get_sums(*AUTOCOMPLETE_FILTERS, measures=["spans"], limit=200).groups
    return render_page(
        request,
        "threads",
        caller,
        period=period,
        threads=items,
        first_messages=thread_service.get_first_messages(caller, [thread.thread_id for thread in items]),
        cursor=cursor,
        sort=thread_query.sort,
        is_filtered=any(name in query for name in (*THREAD_FILTERS, "q", "attribute")) or bool(period.bounds),
        suggestions={name: sorted({group["key"][name] for group in groups} - {""}) for name in AUTOCOMPLETE_FILTERS},
    )
