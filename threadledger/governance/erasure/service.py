"""The administrative use cases: erase a thread or a user, and place or release a legal hold."""

import re
import secrets
import time

import polars as pl
from pydantic import BaseModel, ConfigDict, Field, model_validator

from threadledger.errors import ConflictError, NotFoundError
from threadledger.governance.erasure import plan
from threadledger.governance.erasure.cutoff import Cutoff
from threadledger.governance.erasure.erasure_index import ErasureContext
from threadledger.governance.erasure.executor import DeletionExecutor
from threadledger.governance.erasure.hold_coverage import HoldCoverage, find_subject_coverage
from threadledger.governance.erasure.legal_holds import Hold, HoldRequest, LegalHolds
from threadledger.governance.erasure.receipt import Receipt, ReceiptBuilder
from threadledger.governance.erasure.selection import HAS_ERASABLE_PART
from threadledger.governance.erasure.subjects import SubjectSelector
from threadledger.governance.erasure.sweeper import ErasureSweeper
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.ingest_config import IngestConfig
from threadledger.pipeline.maintenance_lock import MaintenanceLock
from threadledger.pipeline.pipeline import Pipeline
from threadledger.records.attested.base import Actor
from threadledger.records.attested.erasure import UserErasure
from threadledger.records.attested.holds import HoldPlaced, HoldReleased


class ErasureRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    thread_id: str | None = Field(None, min_length=1)
    user: str | None = Field(
        None, min_length=1, description="Erases this user's threads, and their turns in shared threads."
    )
    reason: str = Field("", max_length=2000, description="Stored permanently, so do not describe the person.")
    dry_run: bool = Field(True, description="Only report what would be erased.")

    @model_validator(mode="after")
    def _require_one_subject(self) -> ErasureRequest:
        if bool(self.thread_id) == bool(self.user):
            raise ValueError("name either a thread or a user")
        return self


class ErasureService:
    """Only a coordinator has one. Each method takes the maintenance lock."""

    def __init__(
        self,
        *,
        audit_log: AuditLog,
        pipeline: Pipeline,
        ingest_config: IngestConfig,
        maintenance_lock: MaintenanceLock,
        selector: SubjectSelector,
        holds: LegalHolds,
        executor: DeletionExecutor,
        sweeper: ErasureSweeper,
        receipt_builder: ReceiptBuilder,
    ) -> None:
        self._audit_log, self._pipeline, self._ingest_config = audit_log, pipeline, ingest_config
        self._maintenance_lock, self._selector, self._holds = maintenance_lock, selector, holds
        self._executor, self._sweeper, self._receipt_builder = executor, sweeper, receipt_builder

    def erase_subject(self, tenant: str, request: ErasureRequest, actor: Actor) -> Receipt:
        self._pipeline.require_coordinator()
        with self._maintenance_lock:
            time_ns = time.time_ns()
            self._pipeline.drain()
            cutoff = Cutoff(time_ns, tuple(self._pipeline.end_offsets.items()))
            self._sweeper.sweep_records()
            return self._erase_until_cutoff(tenant, request, actor, cutoff)

    def place_hold(self, tenant: str, request: HoldRequest, actor: Actor) -> Hold:
        self._pipeline.require_coordinator()
        with self._maintenance_lock:
            self._pipeline.drain()
            if request.everything:
                record_count, trace_ids = self._selector.count_records(tenant), None
            else:
                coverage = find_subject_coverage(self._selector, tenant, request.thread_id, request.user, ())
                record_count, trace_ids = coverage.pointers.height, sorted(coverage.joined_trace_ids)
            record = self._audit_log.append(
                HoldPlaced(
                    tenant=tenant,
                    **actor,
                    thread_id=request.thread_id,
                    record_count=record_count,
                    trace_ids=trace_ids,
                    hold_id=secrets.token_hex(8),
                    covers_tenant=request.everything,
                    reason=self._redact_reason(request.reason, request.user),
                    user=request.user,
                )
            )
            self._pipeline.flush()  # the `ResendFilter` of other receivers reads holds from ClickHouse
            return Hold.from_record(record)

    def release_hold(self, tenant: str, hold_id: str, actor: Actor) -> Hold:
        """Release the hold. The next sweep applies the erasures that it deferred."""
        self._pipeline.require_coordinator()
        with self._maintenance_lock:
            hold = self._holds.get_hold(tenant, hold_id)
            self._sweeper.reset_progress()
            self._audit_log.append(HoldReleased(tenant=tenant, **actor, hold_id=hold_id))
            return hold

    def _erase_until_cutoff(self, tenant: str, request: ErasureRequest, actor: Actor, cutoff: Cutoff) -> Receipt:
        coverage = self._holds.load_coverage()
        user_variants = self._selector.list_user_variants(request.user)
        thread_ids = self._selector.list_thread_variants(request.thread_id)
        _require_no_hold(coverage, tenant, request.thread_id or "", user_variants)
        user = self._selector.resolve_user(tenant, request.user) if request.user else None
        selection = (
            self._selector.select_user(tenant, user) if user else self._selector.select_thread(tenant, thread_ids)
        )
        rows = coverage.add_hold_ids(tenant, selection.rows)
        if user:
            rows = rows.filter(HAS_ERASABLE_PART | ~pl.col("is_erased"))
        elif rows.is_empty():
            raise NotFoundError(f"there is no thread {request.thread_id!r}")
        receipt = self._receipt_builder.build_receipt(tenant, rows, selection.shared_threads, user_variants)
        if request.dry_run:
            return receipt

        reason = self._redact_reason(request.reason, request.user)
        context = ErasureContext(tenant, secrets.token_hex(8), actor["actor"], reason, cutoff, bool(user))
        if user:
            self._executor.append_record(
                UserErasure(
                    tenant=tenant,
                    **actor,
                    erasure_id=context.erasure_id,
                    reason=reason,
                    **context.to_cutoff_fields(),
                    user_digests=sorted(user.digests),
                )
            )
        self._executor.append_links(tenant, selection.links)
        stored_ids = thread_ids & {*rows["thread_id"], *rows["own_thread_id"]}
        requested_ids = stored_ids or thread_ids & {request.thread_id}
        for record in plan.build_records(context, rows, actor, thread_ids=requested_ids):
            self._executor.append_record(record)
        self._sweeper.sweep_records()
        return receipt.model_copy(update={"id": context.erasure_id, "dry_run": False})

    def _redact_reason(self, reason: str, user: str | None) -> str:
        """Remove secrets and the id of `user` from `reason`, which can never be erased."""
        if user:
            reason = re.sub(rf"(?<!\w){re.escape(user)}(?!\w)", "[user]", reason, flags=re.IGNORECASE)
        return str(self._ingest_config.redactor.redact_value(reason))


def _require_no_hold(coverage: HoldCoverage, tenant: str, thread_id: str, user_variants: set[str]) -> None:
    user_hold_ids = (coverage.find_user_hold(tenant, variant) for variant in user_variants)
    if hold_id := coverage.find_thread_hold(tenant, thread_id) or next(filter(None, user_hold_ids), None):
        raise ConflictError(f"the legal hold {hold_id} forbids this erasure; release it first")
