"""Backups of the entire store."""

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from threadledger.api.authorization import ServerOperator
from threadledger.api.dependencies import LedgerServiceDep

router = APIRouter(prefix="/api/v1", tags=["ledger"])


@router.post("/backup", response_class=StreamingResponse)
def take_backup(ledger: LedgerServiceDep, caller: ServerOperator) -> StreamingResponse:
    """Return a ZIP file of every tenant's records. Only a caller who can read the data directory gets the seal key."""
    chunks = ledger.stream_backup(caller)
    headers = {"Content-Disposition": 'attachment; filename="threadledger-backup.zip"'}
    return StreamingResponse(chunks, media_type="application/zip", headers=headers)
