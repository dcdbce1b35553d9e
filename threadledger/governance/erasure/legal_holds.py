"""Legal holds. Neither erasure nor retention removes a record that an active hold covers."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict, Field, model_validator

from threadledger.common.timestamps import ns_to_datetime
from threadledger.errors import NotFoundError
from threadledger.governance.erasure.hold_coverage import HoldCoverage
from threadledger.governance.erasure.subjects import SubjectSelector
from threadledger.pipeline.audit_log import AuditLog
from threadledger.records.attested.holds import HoldPlaced, HoldReleased


class HoldRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    thread_id: str | None = Field(None, min_length=1)
    user: str | None = Field(None, min_length=1, description="Holds every thread in which this user appears.")
    everything: bool = Field(False, description="Holds all of the caller's tenant.")
    reason: str = Field(min_length=1, max_length=2000)

    @model_validator(mode="after")
    def _require_one_subject(self) -> HoldRequest:
        if [bool(self.thread_id), bool(self.user), self.everything].count(True) != 1:
            raise ValueError("name exactly one of a thread, a user, or everything")
        return self


class Hold(BaseModel):
    id: str
    tenant: str
    thread_id: str | None
    user: str | None
    everything: bool
    reason: str
    actor: str
    placed: datetime
    records: int | None = Field(description="How many records it covered when it was placed, if that was recorded")

    @classmethod
    def from_record(cls, record: HoldPlaced) -> Hold:
        return cls(
            id=record.hold_id,
            tenant=record.tenant,
            thread_id=record.thread_id,
            user=record.user,
            everything=record.covers_tenant,
            reason=record.reason,
            actor=record.actor,
            placed=ns_to_datetime(record.stored.received),
            records=record.record_count,
        )


class LegalHolds:
    """Reads the active holds from the audit log on every call. `ErasureService` places and releases them."""

    def __init__(self, audit_log: AuditLog, selector: SubjectSelector) -> None:
        self._audit_log, self._selector = audit_log, selector

    def list_holds(self, tenant: str | None = None) -> list[Hold]:
        """Return the active holds of `tenant`, or of all tenants."""
        return [Hold.from_record(record) for record in self._load_active_records() if tenant in (None, record.tenant)]

    def get_hold(self, tenant: str, hold_id: str) -> Hold:
        for hold in self.list_holds(tenant):
            if hold.id == hold_id:
                return hold
        raise NotFoundError(f"no active legal hold with hold_id={hold_id!r}")

    def load_coverage(self) -> HoldCoverage:
        return HoldCoverage(self._selector, self._load_active_records())

    def _load_active_records(self) -> list[HoldPlaced]:
        # A hold id is never reused, so the order of its two records does not matter.
        records = self._audit_log.query(HoldPlaced, HoldReleased)
        released_ids = {record.hold_id for record in records if isinstance(record, HoldReleased)}
        records_by_id = {record.hold_id: record for record in records if isinstance(record, HoldPlaced)}
        return [record for hold_id, record in records_by_id.items() if hold_id not in released_ids]
