"""An in-memory index of the attested erasures. It identifies users by keyed digests only."""

from collections.abc import Iterable
from datetime import datetime
from functools import cached_property
from itertools import chain
from typing import NamedTuple, TypedDict

import polars as pl

from threadledger.common.timestamps import ns_to_datetime
from threadledger.governance.erasure.cutoff import Cutoff
from threadledger.governance.erasure.identity_links import compute_user_digest
from threadledger.ledger import deletion_records
from threadledger.ledger.deletion_records import DeletionIndex
from threadledger.ledger.removals import Removal, list_removals
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.pipeline import Pipeline
from threadledger.records.attested import registry
from threadledger.records.attested.erasure import DeferredErasure, Erasure, UserErasure
from threadledger.records.packing import Part
from threadledger.records.record import Kind, Record

_INDEXED_NAMES = (*registry.DELETION_NAMES, UserErasure.NAME, DeferredErasure.NAME)
_TOMBSTONE_SCHEMA = {
    "tenant": pl.String,
    "trace_id": pl.Binary,
    "span_id": pl.UInt64,
    "log_start": pl.Int64,
    "is_quotation": pl.Boolean,
    "erasure_time_ns": pl.Int64,
    "erasure_log_id": pl.String,
    "erasure_end_seq": pl.UInt64,
    "erasure_index": pl.Int64,
}


class CutoffFields(TypedDict):
    """The fields that make an erasure record apply to late records too."""

    before_ns: int
    heads: dict[str, int]
    subject: str


class ErasureContext(NamedTuple):
    """The request that an erasure record belongs to."""

    tenant: str
    erasure_id: str
    requested_by: str
    reason: str
    cutoff: Cutoff
    is_user_erasure: bool

    @classmethod
    def from_record(cls, record: Erasure | UserErasure | DeferredErasure) -> ErasureContext:
        time_ns = record.before_ns or 0
        if not record.heads:  # in format 1, a future-dated record increased `before_ns`
            time_ns = min(time_ns, record.stored.received)
        return cls(
            record.tenant,
            record.erasure_id,
            record.requested_by or record.actor,
            record.reason,
            Cutoff(time_ns, tuple((record.heads or {}).items())),
            isinstance(record, UserErasure) or record.subject == "user",
        )

    @property
    def sort_key(self) -> tuple[int, int]:
        """Sorts requests by the length of the logs, which no clock step affects."""
        return sum(end_seq for _, end_seq in self.cutoff.end_seqs), self.cutoff.time_ns

    def to_cutoff_fields(self) -> CutoffFields:
        subject = "user" if self.is_user_erasure else "thread"
        return {"before_ns": self.cutoff.time_ns, "heads": dict(self.cutoff.end_seqs), "subject": subject}


class ErasureIndex:
    """An immutable snapshot. The keys of `contexts_by_thread` and `contexts_by_response` are a tenant and an id."""

    def __init__(self, digest_key: bytes, records: Iterable[Record]) -> None:
        records = list(records)
        self._digest_key = digest_key
        self.deletions = DeletionIndex(records)
        self.deferrals = [
            DeferredErasure.from_record(record) for record in records if record.name == DeferredErasure.NAME
        ]
        user_erasures = [UserErasure.from_record(record) for record in records if record.name == UserErasure.NAME]
        self.user_digests_by_context = {
            ErasureContext.from_record(erasure): frozenset(erasure.user_digests) for erasure in user_erasures
        }
        self.contexts_by_user_digest = {
            digest: context for context, digests in self.user_digests_by_context.items() for digest in digests
        }
        self.contexts_by_thread = {
            key: ErasureContext.from_record(Erasure.from_record(deletion.record))
            for key, deletion in self.deletions.erased_threads.items()
        }
        self.erasures = [
            Erasure.from_record(deletion.record)
            for deletion in self.deletions.deletions
            if deletion.record.name == Erasure.NAME
        ]
        contexts = [ErasureContext.from_record(erasure) for erasure in self.erasures]
        self.contexts_by_id = {
            context.erasure_id: context
            for context in (*contexts, *self.user_digests_by_context)
            if context.cutoff.time_ns
        }
        self.contexts_by_requested_thread = {
            (context.tenant, erasure.thread_id): context
            for erasure, context in sorted(zip(self.erasures, contexts, strict=True), key=lambda pair: pair[1].sort_key)
            if context.cutoff.time_ns and not context.is_user_erasure
        }
        """The latest request for each thread that was erased by its id, as opposed to with its user."""
        self.contexts_by_response = {
            (erasure.tenant, response_id): self.get_context(erasure)
            for erasure in self.erasures
            for response_id in erasure.response_ids or ()
        }
        self.latest_time_ns = max((context.cutoff.time_ns for context in self.contexts_by_id.values()), default=0)

    @property
    def has_erasures(self) -> bool:
        return bool(self.latest_time_ns)

    def get_context(self, erasure: Erasure) -> ErasureContext:
        """Return the context of the request, which has the cutoff even if `erasure` itself lacks it."""
        return self.contexts_by_id.get(erasure.erasure_id) or ErasureContext.from_record(erasure)

    def compute_user_digest(self, tenant: str, user: str) -> str:
        return compute_user_digest(self._digest_key, tenant, user)

    def find_user_context(self, tenant: str, user: str) -> ErasureContext | None:
        if not self.contexts_by_user_digest:
            return None
        return self.contexts_by_user_digest.get(self.compute_user_digest(tenant, user))

    def exclude_deferred(self, erasure_id: str, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the `rows` that no `DeferredErasure` of this request lists."""
        for deferral in self.deferrals:
            if deferral.erasure_id == erasure_id:
                rows = rows.filter(~deletion_records.mark_listed(rows, deferral.records))
        return rows

    @cached_property
    def tombstones(self) -> pl.DataFrame:
        """Each erased span, and each erased log record that is a quotation or future-dated, with its `log_start`."""
        values = []
        for index, erasure in enumerate(self.erasures):
            spans = erasure.spans or {}
            span_keys = [(trace_id, span_id, None) for trace_id, span_ids in spans.items() for span_id in span_ids]
            record = erasure.stored
            end_seq = dict(self.get_context(erasure).cutoff.end_seqs).get(record.log_id, record.seq)
            details = (Part.PERSONAL.column not in erasure.removes, record.received, record.log_id, end_seq, index)
            values += [
                (erasure.tenant, bytes.fromhex(trace_id), int(span_id, 16), log_start, *details)
                for trace_id, span_id, log_start in chain(span_keys, erasure.logs or ())
            ]
        return pl.DataFrame(values, _TOMBSTONE_SCHEMA, orient="row")

    def match_tombstones(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Join `rows` with their tombstones. A log record also matches that of its span, unless it is a quotation."""
        return rows.join(self.tombstones, ["tenant", "trace_id", "span_id"]).filter(
            pl.when(pl.col("log_start").is_not_null())
            .then((pl.col("kind") == Kind.LOG) & (pl.col("start") == pl.col("log_start")))
            .otherwise((pl.col("kind") == Kind.SPAN) | ~pl.col("is_quotation"))
        )


class ErasureIndexCache:
    """Holds the `current` index, which `reload` replaces atomically. It is empty until the first `reload`."""

    def __init__(self, audit_log: AuditLog, pipeline: Pipeline, digest_key: bytes) -> None:
        self._audit_log, self._pipeline, self._digest_key = audit_log, pipeline, digest_key
        self._records_by_pointer: dict[tuple[str, int], Record] = {}
        self.current = ErasureIndex(digest_key, [])

    def reload(self) -> None:
        """Add the new records to the index. A receiver polls, so it reads only those after the last of each log."""
        start_seqs: dict[str, int] = {}
        if not self._pipeline.is_coordinator:
            start_seqs = {log_id: seq + 1 for log_id, seq in sorted(self._records_by_pointer)}
        loaded = self._audit_log.load_records(_INDEXED_NAMES, start_seqs)
        records_by_pointer = self._records_by_pointer | {(record.log_id, record.seq): record for record in loaded}
        if len(records_by_pointer) > len(self._records_by_pointer):
            self.current = ErasureIndex(self._digest_key, records_by_pointer.values())
            self._records_by_pointer = records_by_pointer

    def load_removals(self, tenant: str) -> list[Removal]:
        """Return the erasures of `tenant` and the store's expiries from the log, which `current` may lag behind."""
        return list_removals(DeletionIndex(self._audit_log.load_records(registry.DELETION_NAMES)).deletions, tenant)

    def get_erasure_time(self, tenant: str, thread_id: str) -> datetime | None:
        """Return when the entire thread was last erased, or None."""
        deletion = self.current.deletions.erased_threads.get((tenant, thread_id))
        return ns_to_datetime(deletion.record.received) if deletion else None
