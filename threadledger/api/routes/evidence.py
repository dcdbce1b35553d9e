"""A thread as an evidence file, and the report inside it."""

from collections.abc import Iterator
from typing import IO

from fastapi import APIRouter
from fastapi.responses import HTMLResponse, StreamingResponse

from threadledger.api.authorization import ContentReader
from threadledger.api.dependencies import LedgerServiceDep, ThreadId
from threadledger.common import formatting
from threadledger.ledger.evidence import report

router = APIRouter(prefix="/api/v1", tags=["ledger"])

_PRIVATE_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_CHUNK_BYTES = 2**20


def _read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


@router.get("/threads/{thread_id}/evidence", response_class=StreamingResponse)
def export_evidence(ledger: LedgerServiceDep, caller: ContentReader, thread_id: ThreadId) -> StreamingResponse:
    """Return a ZIP archive that can be verified offline. A sealed record names the requester."""
    file = ledger.export_evidence(caller, thread_id)
    headers = {"Content-Disposition": f'attachment; filename="{formatting.build_evidence_filename(thread_id)}"'}
    return StreamingResponse(_read_chunks(file), media_type="application/zip", headers=_PRIVATE_HEADERS | headers)


@router.get("/threads/{thread_id}/evidence/report", response_class=HTMLResponse)
def export_evidence_report(ledger: LedgerServiceDep, caller: ContentReader, thread_id: ThreadId) -> HTMLResponse:
    """Return only the printable report. This is also recorded as an export."""
    headers = {"Content-Security-Policy": f"{report.CONTENT_SECURITY_POLICY}; frame-ancestors 'none'"}
    return HTMLResponse(ledger.export_evidence_report(caller, thread_id), headers=_PRIVATE_HEADERS | headers)
