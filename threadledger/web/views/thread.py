"""One thread: its transcript, spans, checkpoints and findings."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Any

from fastapi import Depends, Query, Request, Response

from threadledger.api.authorization import ContentReader, TotalsReader
from threadledger.api.dependencies import (
    ApprovalHistoryServiceDep,
    CheckpointServiceDep,
    FindingServiceDep,
    SpanServiceDep,
    ThreadId,
    ThreadServiceDep,
    TranscriptServiceDep,
)
from threadledger.api.query_parameters import declare_query_parameters
from threadledger.governance.auth.identity import Identity, Permission
from threadledger.processors.derivation import volumes
from threadledger.processors.derivation.findings.finding import Finding
from threadledger.services.approval_history import ApprovalQuery
from threadledger.services.checkpoints.diff import compute_diff
from threadledger.services.findings import FindingQuery
from threadledger.services.spans import SpanQuery
from threadledger.services.threads import Thread
from threadledger.services.transcripts import TranscriptQuery
from threadledger.web.charts import checkpoint_graph, step_costs, waterfall
from threadledger.web.page_route import create_page_router
from threadledger.web.rendering import render_page
from threadledger.web.views.findings import SEVERITIES

router = create_page_router()

_TAB_PARAMETERS = declare_query_parameters("live")

STEPS_PER_PAGE = 60
SPANS_PER_PAGE = 300
CHECKPOINTS_PER_PAGE = 200
_MAX_ANNOTATIONS = 200  # the limit on findings, and on approvals, that annotate the turns


@dataclass(frozen=True)
class _TabServices:
    """The services that every tab of the thread page uses."""

    threads: ThreadServiceDep
    findings: FindingServiceDep
    approvals: ApprovalHistoryServiceDep
    spans: SpanServiceDep


_TabServicesDep = Annotated[_TabServices, Depends()]


def _load_findings(services: _TabServices, caller: Identity, thread: Thread) -> list[Finding]:
    query = FindingQuery.model_validate({"thread_id": thread.thread_id, "limit": _MAX_ANNOTATIONS})
    return services.findings.list_findings(caller, query).items if thread.findings else []


def _group_findings_by_span(findings: list[Finding]) -> dict[str, list[Finding]]:
    """Return the findings that refer to each span id, at most one per kind."""
    findings_by_span: dict[str, dict[str, Finding]] = defaultdict(dict)
    for finding in findings:
        for span_id in (finding.span_id, *(span.span_id for span in finding.evidence)):
            findings_by_span[span_id][finding.kind] = finding
    return {span_id: list(kinds.values()) for span_id, kinds in findings_by_span.items()}


def _render_tab(
    request: Request,
    services: _TabServices,
    caller: Identity,
    thread: Thread,
    tab: str,
    /,
    findings: list[Finding] | None = None,
    **context: Any,
) -> Response:
    findings = _load_findings(services, caller, thread) if findings is None else findings
    filters = {"thread_id": thread.thread_id, "limit": _MAX_ANNOTATIONS}
    includes_approvals = thread.approvals and (
        caller.has_permission(Permission.APPROVE) or caller.has_permission(Permission.READ_CONTENT)
    )
    approvals = (
        services.approvals.list_approvals(caller, ApprovalQuery.model_validate(filters)).items
        if includes_approvals
        else []
    )
    return render_page(
        request,
        f"thread/{tab}",
        caller,
        tab=tab,
        is_within_limit=thread.spans <= volumes.MAX_THREAD_RECORDS,
        thread=thread,
        findings=sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)),
        findings_by_span=_group_findings_by_span(findings),
        approvals=approvals,
        decisions_by_span={approval.span_id: approval for approval in approvals if approval.decision},
        **context,
    )


@router.get("/threads/{thread_id}", openapi_extra=_TAB_PARAMETERS)
def show_transcript(
    request: Request,
    transcripts: TranscriptServiceDep,
    services: _TabServicesDep,
    caller: TotalsReader,
    thread_id: ThreadId,
    offset: int = 0,
    live: bool = False,
    at: str = "",
) -> Response:
    """If `at` is set, show the page that contains the span with that id."""
    thread = services.threads.get_thread(caller, thread_id) if caller.has_permission(Permission.READ_CONTENT) else None
    if not thread or thread.spans > volumes.MAX_THREAD_RECORDS:
        return show_spans(request, services, caller, thread_id)
    reader = transcripts.open_transcript(caller, thread_id)
    steps, findings = reader.step_spans, _load_findings(services, caller, thread)
    offset = next((index - index % STEPS_PER_PAGE for index, span in enumerate(steps) if span.span_id == at), offset)
    page = reader.read_page(TranscriptQuery(limit=STEPS_PER_PAGE, offset=-STEPS_PER_PAGE if live else offset))
    return _render_tab(
        request,
        services,
        caller,
        thread,
        "transcript",
        findings,
        page=page,
        steps=[list(turns) for _, turns in groupby(page.items, lambda turn: (turn.trace_id, turn.span_id))],
        page_size=STEPS_PER_PAGE,
        cost_columns=step_costs.build_columns(steps, _group_findings_by_span(findings)),
        abandoned_checkpoint_ids=reader.get_abandoned_checkpoint_ids(),
    )


@router.get("/threads/{thread_id}/spans", openapi_extra=declare_query_parameters("live", "trace"))
def show_spans(
    request: Request, services: _TabServicesDep, caller: TotalsReader, thread_id: ThreadId, cursor: str | None = None
) -> Response:
    thread = services.threads.get_thread(caller, thread_id)
    filters = {"limit": SPANS_PER_PAGE, "cursor": cursor, "trace_id": request.query_params.get("trace")}
    page = services.spans.list_thread_spans(caller, thread_id, SpanQuery.model_validate(filters))
    return _render_tab(
        request, services, caller, thread, "spans", traces=waterfall.build_traces(page.items), cursor=page.next_cursor
    )


@router.get("/threads/{thread_id}/checkpoints", openapi_extra=_TAB_PARAMETERS)
def show_checkpoints(
    request: Request,
    checkpoint_service: CheckpointServiceDep,
    services: _TabServicesDep,
    caller: TotalsReader,
    thread_id: ThreadId,
    cursor: str | None = None,
) -> Response:
    thread = services.threads.get_thread(caller, thread_id)
    checkpoints = checkpoint_service.load_checkpoints(caller, thread_id)
    tree = checkpoints.build_tree(CHECKPOINTS_PER_PAGE, cursor)
    rows = checkpoint_graph.build_rows(tree.items)
    branches = {branch.id: (number, branch) for number, branch in enumerate(tree.branches, 1)}
    return _render_tab(
        request,
        services,
        caller,
        thread,
        "checkpoints",
        tree=tree,
        rows=rows,
        lane_count=checkpoint_graph.count_lanes(rows),
        branches=branches,
        list_called_names=checkpoints.list_called_names,
    )


@router.get("/threads/{thread_id}/checkpoint")
def show_checkpoint(
    request: Request,
    checkpoint_service: CheckpointServiceDep,
    services: _TabServicesDep,
    caller: ContentReader,
    thread_id: ThreadId,
    checkpoint_id: Annotated[str, Query(alias="id")],
    ns: str = "",
) -> Response:
    tree = checkpoint_service.load_checkpoints(caller, thread_id)
    row = tree.find_row(checkpoint_id, ns)
    span_query = SpanQuery.model_validate({"checkpoint_id": checkpoint_id})
    return render_page(
        request,
        "checkpoint",
        caller,
        thread_id=thread_id,
        checkpoint=tree.load_with_values(row),
        diff=compute_diff(tree, None, row) if tree.get_parent(row) else None,
        spans=services.spans.list_thread_spans(caller, thread_id, span_query).items,
    )


@router.get("/threads/{thread_id}/findings", openapi_extra=_TAB_PARAMETERS)
def show_thread_findings(
    request: Request, services: _TabServicesDep, caller: TotalsReader, thread_id: ThreadId
) -> Response:
    return _render_tab(request, services, caller, services.threads.get_thread(caller, thread_id), "findings")


@router.get("/threads/{thread_id}/approvals", openapi_extra=_TAB_PARAMETERS)
def show_thread_approvals(
    request: Request, services: _TabServicesDep, caller: TotalsReader, thread_id: ThreadId
) -> Response:
    caller.require_permission(Permission.APPROVE, Permission.READ_CONTENT)
    return _render_tab(request, services, caller, services.threads.get_thread(caller, thread_id), "approvals")
