"""Why a span happened, what entered a model call, and what a document or a version affected."""

from typing import Annotated

from fastapi import APIRouter, Query

from threadledger.api.authorization import ContentReader
from threadledger.api.dependencies import ProvenanceServiceDep, SpanId, TraceId
from threadledger.processors.content.context import Context
from threadledger.processors.content.impact import ImpactResult
from threadledger.services.models.pagination import Page
from threadledger.services.models.provenance import ProvenanceQuery, SpanExplanation

router = APIRouter(prefix="/api/v1", tags=["Provenance"])


@router.get("/traces/{trace_id}/spans/{span_id}/why")
def explain_span(
    service: ProvenanceServiceDep, caller: ContentReader, trace_id: TraceId, span_id: SpanId
) -> SpanExplanation:
    """Return the chain of causes, with how each link was found and which links are missing."""
    return service.explain_span(caller, trace_id, span_id)


@router.get("/traces/{trace_id}/spans/{span_id}/context")
def get_model_context(
    service: ProvenanceServiceDep, caller: ContentReader, trace_id: TraceId, span_id: SpanId
) -> Context:
    """Return the documents and memories that entered a model call, and the share of each kind of input."""
    return service.get_model_context(caller, trace_id, span_id)


@router.get("/provenance")
def list_impacted_threads(
    service: ProvenanceServiceDep, caller: ContentReader, query: Annotated[ProvenanceQuery, Query()]
) -> Page[ImpactResult]:
    """List the affected threads with their model calls and actions, newest first. A page may be short."""
    return service.list_impacted_threads(caller, query)
