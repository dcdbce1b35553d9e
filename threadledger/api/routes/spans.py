"""Lists of spans, one span with its content, and spans as they arrive."""

from typing import Annotated

from fastapi import APIRouter, Query

from threadledger.api.authorization import ContentReader, TotalsReader
from threadledger.api.dependencies import SpanId, SpanServiceDep, TailServiceDep, ThreadId, TraceId
from threadledger.services.models.pagination import Page
from threadledger.services.models.spans import Span
from threadledger.services.spans import SpanDetail, SpanQuery
from threadledger.services.tail import TailPage, TailQuery

router = APIRouter(prefix="/api/v1", tags=["Spans"])


@router.get("/spans")
def list_spans(service: SpanServiceDep, caller: TotalsReader, query: Annotated[SpanQuery, Query()]) -> Page[Span]:
    """List the spans of all threads, newest first."""
    return service.list_spans(caller, query)


@router.get("/threads/{thread_id}/spans")
def list_thread_spans(
    service: SpanServiceDep, caller: TotalsReader, thread_id: ThreadId, query: Annotated[SpanQuery, Query()]
) -> Page[Span]:
    """List the spans of one thread, oldest first."""
    return service.list_thread_spans(caller, thread_id, query)


@router.get("/traces/{trace_id}/spans/{span_id}")
def get_span(service: SpanServiceDep, caller: ContentReader, trace_id: TraceId, span_id: SpanId) -> SpanDetail:
    """Return all received and derived fields. The content has the same schema for every framework."""
    return service.get_span(caller, trace_id, span_id)


@router.get("/tail")
def tail_spans(service: TailServiceDep, caller: TotalsReader, query: Annotated[TailQuery, Query()]) -> TailPage:
    """Return each span once, however late it arrives. A late parent span may change its thread afterwards."""
    return service.get_new_spans(caller, query)
