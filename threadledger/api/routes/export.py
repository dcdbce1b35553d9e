"""Stored spans and log records as an OTLP file."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from threadledger.api.authorization import ContentReader
from threadledger.api.dependencies import ExportServiceDep
from threadledger.services.export import ExportQuery

router = APIRouter(prefix="/api/v1", tags=["export"])

_FILE_TYPES = {"json": ("application/x-ndjson", "jsonl"), "protobuf": ("application/octet-stream", "pb")}


@router.get("/export", response_class=StreamingResponse)
def export_records(
    service: ExportServiceDep, caller: ContentReader, query: Annotated[ExportQuery, Query()]
) -> StreamingResponse:
    """Stream the tenant's records in the format of the Collector's file exporter. The export is audited."""
    export = service.export_records(caller, query)
    media_type, suffix = _FILE_TYPES[query.format]
    headers = {"Content-Disposition": f'attachment; filename="export.{suffix}"', "X-Records": str(export.record_count)}
    return StreamingResponse(export.chunks, media_type=media_type, headers=headers)
