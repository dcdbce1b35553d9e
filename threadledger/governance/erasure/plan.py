"""Builds the attested records of an erasure from the rows that it selects."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import polars as pl

from threadledger.governance.erasure.erasure_index import ErasureContext
from threadledger.governance.erasure.selection import HAS_ERASABLE_PART, Scope
from threadledger.ledger import deletion_records
from threadledger.records.attested.base import Actor
from threadledger.records.attested.erasure import DeferredErasure, Erasure
from threadledger.records.batch import EMPTY_TRACE_ID
from threadledger.records.record import Kind

_MAX_ROWS_PER_RECORD = 10_000


def build_records(
    context: ErasureContext,
    rows: pl.DataFrame,
    actor: Actor,
    *,
    thread_ids: Collection[str] = (),
    requested_by: str | None = None,
) -> Iterator[DeferredErasure | Erasure]:
    """Yield the records for `rows`, which have the columns `scope` and `hold`. The request named `thread_ids`.

    Rows that cannot be selected again after a crash come first: quotations are found by text that the rest removes.
    """
    for (scope,), group in rows.drop_nulls("hold").partition_by("scope", as_dict=True).items():
        for chunk in group.iter_slices(_MAX_ROWS_PER_RECORD):
            yield DeferredErasure(
                tenant=context.tenant,
                requested_by=requested_by,
                **actor,
                erasure_id=context.erasure_id,
                reason=context.reason,
                **context.to_cutoff_fields(),
                scope=scope,
                records=deletion_records.list_ranges(chunk),
            )
    groups = rows.filter(pl.col("hold").is_null()).partition_by("thread_id", "scope", as_dict=True)
    groups = {(thread_id, Scope.THREAD): rows.clear() for thread_id in thread_ids} | groups
    # Each record names one thread, because an evidence file contains the deletion records of its thread.
    for thread_id, scope in sorted(groups, key=lambda key: (key[1] != Scope.QUOTATION, key[0] not in thread_ids)):
        group = groups[thread_id, scope]
        for chunk in list(group.iter_slices(_MAX_ROWS_PER_RECORD)) or [group]:
            erasure = Erasure(
                tenant=context.tenant,
                requested_by=requested_by,
                **actor,
                erasure_id=context.erasure_id,
                reason=context.reason,
                thread_id=thread_id,
                removes=[part.column for part in Scope(scope).parts],
                records=deletion_records.list_ranges(chunk.filter(HAS_ERASABLE_PART)),
            )
            if scope == Scope.THREAD and (context.is_user_erasure or thread_id in thread_ids):
                erasure = replace(erasure, **context.to_cutoff_fields())
            yield _add_tombstones(erasure, context, Scope(scope), chunk)


def _add_tombstones(erasure: Erasure, context: ErasureContext, scope: Scope, rows: pl.DataFrame) -> Erasure:
    """Return `erasure` with the ids by which `rows` are recognized if they are sent again."""
    if scope == Scope.REVIEW:
        return erasure
    # A log record's span that has not arrived yet is in the same thread, but it may be another user's.
    is_missing_span = ~pl.col("has_span") & (scope == Scope.THREAD and not context.is_user_erasure)
    spans = rows.filter(
        pl.col("trace_id") != EMPTY_TRACE_ID, pl.col("span_id") != 0, (pl.col("kind") == Kind.SPAN) | is_missing_span
    )
    by_trace = spans.group_by("trace_id", maintain_order=True).agg(pl.col("span_id").unique(maintain_order=True))
    span_ids = {trace_id.hex(): [f"{span_id:016x}" for span_id in ids] for trace_id, ids in by_trace.iter_rows()}
    if scope == Scope.RELATED:
        return replace(erasure, spans=span_ids)
    # The timestamp of any other log record shows that it precedes the erasure.
    needs_tombstone = (pl.col("start") > context.cutoff.time_ns) | (scope == Scope.QUOTATION)
    logs = rows.filter(pl.col("kind") == Kind.LOG, needs_tombstone)
    log_keys = logs["trace_id", "span_id", "start"].unique(maintain_order=True).iter_rows()
    return replace(
        erasure,
        spans=span_ids,
        logs=[(trace_id.hex(), f"{span_id:016x}", start) for trace_id, span_id, start in log_keys],
        response_ids=[] if scope == Scope.QUOTATION else sorted(set(rows["response_id"]) - {""}),
    )
