"""The audit trail: administrative actions, exports and erasures, each with its actor."""

from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel, Field

from threadledger.common.timestamps import MAX_TIMESTAMP_NS, ns_to_datetime
from threadledger.governance.auth.identity import Identity, Permission
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.pipeline import Pipeline
from threadledger.records.attested.base import NAME_PREFIX
from threadledger.records.attested.registry import get_audit_details
from threadledger.records.record import Record


class AuditQuery(BaseModel):
    cursor: int = Field(default=MAX_TIMESTAMP_NS, ge=0, le=MAX_TIMESTAMP_NS)
    limit: int = Field(default=100, ge=1, le=1000)


class AuditEntry(BaseModel):
    time: datetime
    action: str
    actor: str = Field(description="Empty if the server initiated the action")
    credential: str
    details: dict[str, Any]
    log_id: str
    seq: int

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(
            time=ns_to_datetime(record.received),
            action=record.name.removeprefix(NAME_PREFIX),
            actor=record.attributes.get("actor", ""),
            credential=record.attributes.get("credential", ""),
            details=get_audit_details(record),
            log_id=record.log_id,
            seq=record.seq,
        )


class AuditPage(BaseModel):
    items: list[AuditEntry]
    next_cursor: str | None


class AuditTrailService:
    def __init__(self, audit_log: AuditLog, pipeline: Pipeline) -> None:
        self._audit_log = audit_log
        self._pipeline = pipeline

    def list_entries(self, caller: Identity, query: AuditQuery) -> AuditPage:
        """Return the entries of the caller's tenant, newest first. With `operate`, include server-wide entries."""
        self._pipeline.flush()
        entries = self._audit_log.list_trail_entries(
            caller.tenant, caller.has_permission(Permission.OPERATE), query.cursor, query.limit
        )
        next_cursor = str(entries[-1][0]) if len(entries) >= query.limit else None
        return AuditPage(items=[AuditEntry.from_record(record) for _, record in entries], next_cursor=next_cursor)
