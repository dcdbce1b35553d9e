"""The details and the provenance of one span."""

from fastapi import Request, Response

from threadledger.api.authorization import ContentReader
from threadledger.api.dependencies import ProvenanceServiceDep, SpanId, SpanServiceDep, TraceId
from threadledger.web.page_route import create_page_router
from threadledger.web.rendering import render_page

router = create_page_router()


@router.get("/traces/{trace_id}/spans/{span_id}")
def show_span(
    request: Request, spans: SpanServiceDep, caller: ContentReader, trace_id: TraceId, span_id: SpanId
) -> Response:
    return render_page(request, "span", caller, span=spans.get_span(caller, trace_id, span_id))


@router.get("/traces/{trace_id}/spans/{span_id}/why")
def show_provenance(
    request: Request, provenance: ProvenanceServiceDep, caller: ContentReader, trace_id: TraceId, span_id: SpanId
) -> Response:
    explanation = provenance.explain_span(caller, trace_id, span_id)
    missing_reasons = {entry.link: entry.reason for entry in explanation.missing}
    return render_page(request, "why", caller, explanation=explanation, missing_reasons=missing_reasons)
