"""Attests the verdicts that depend on content before it is removed, and findings before their records expire."""

import numpy as np
import polars as pl
import pyarrow as pa

from threadledger.ledger.deletion_records import mark_listed
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.materializer.materializer import Materializer
from threadledger.pipeline.pipeline import Pipeline
from threadledger.processors.derivation import findings, retained_verdicts
from threadledger.processors.derivation.checkpoints.event_parser import PAUSED, RESUMED
from threadledger.processors.derivation.config import DerivationConfig
from threadledger.processors.derivation.derive import ExtractedFields
from threadledger.processors.derivation.findings.evidence import ORDER
from threadledger.processors.derivation.retained_verdicts import POINTER, RetainedVerdicts
from threadledger.processors.derivation.schema import THREAD, conform_frame
from threadledger.processors.redaction.rules import PAYMENT_CARD
from threadledger.records import packing
from threadledger.records.arrays import Array
from threadledger.records.attested.base import SeqRanges
from threadledger.records.attested.erasure import FindingsRetained, VerdictsRetained
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import derived_rows
from threadledger.storage.queries import erasure as erasure_queries
from threadledger.storage.queries import retained_verdicts as verdict_queries

_MAX_RECORDS_PER_QUERY = 100_000
_MAX_THREADS_PER_QUERY = 5_000
_MAX_ROWS_PER_RECORD = 2_000
_SPAN_COLUMNS = [
    *(*THREAD, "volume", *ORDER, "tool", "tool_call_id", "action_digest"),
    *(name for name in retained_verdicts.COLUMNS["spans"] if name != "action_key"),
]
_HAS_PAYMENT_CARD = pl.col("data_classes").str.contains(PAYMENT_CARD, literal=True)


class VerdictRetainer:
    def __init__(
        self, client: ClickHouseClient, audit_log: AuditLog, pipeline: Pipeline, materializer: Materializer
    ) -> None:
        self._client, self._audit_log, self._pipeline, self._materializer = client, audit_log, pipeline, materializer

    def retain_verdicts(self, affected_ranges: SeqRanges, expired_ranges: SeqRanges) -> None:
        """Call this before the records of `affected_ranges` lose a part, and those of `expired_ranges` are deleted.

        The derived tables must be up to date. A repeated call attests nothing that is already retained.
        """
        index, start_seq = self._materializer.retained_verdicts, self._pipeline.next_seq
        index.reload_ranges()
        threads = erasure_queries.find_affected_threads(self._client, affected_ranges)
        threads = threads["tenant", "thread_id"].filter(pl.col("thread_id") != "")
        for keys in threads.iter_slices(_MAX_THREADS_PER_QUERY):
            for chunk in _split_threads(derived_rows.read_threads(self._client, keys)):
                self._retain_thread_verdicts(chunk, affected_ranges, expired_ranges)
        if self._pipeline.next_seq > start_seq:
            self._pipeline.drain()
            self._materializer.retained_verdicts.reload_ranges()

    def _retain_thread_verdicts(
        self, threads: pl.DataFrame, affected_ranges: SeqRanges, expired_ranges: SeqRanges
    ) -> None:
        index = self._materializer.retained_verdicts
        with self._materializer.pause():
            spans = verdict_queries.read_content_dependent_spans(self._client, threads, _SPAN_COLUMNS)
            approvals = verdict_queries.read_approvals(self._client, threads)
            conflicts = verdict_queries.find_conflicting_resends(self._client, threads)
            span_events = verdict_queries.find_review_span_events(self._client, threads)
        retained = index.load_verdicts(spans, approvals, conflicts)
        log_approvals = approvals.join(span_events, POINTER, "anti").drop(retained_verdicts.APPROVAL_DETAILS)
        span_approvals = approvals.join(span_events, POINTER, "semi")
        tables = {
            "spans": _select_span_verdicts(spans, approvals, retained, affected_ranges),
            "approvals": pl.concat(
                conform_frame(rows, retained_verdicts.COLUMNS["approvals"]) for rows in (log_approvals, span_approvals)
            ),
            "conflicts": conflicts,
        }
        for name, rows in tables.items():
            columns = retained_verdicts.COLUMNS[name]
            rows = conform_frame(rows.filter(~_mark_listed(rows, expired_ranges)), columns)
            self._attest_rows(name, rows.filter(~rows.hash_rows().is_in(getattr(retained, name).hash_rows().implode())))
        if any(expired_ranges.values()):
            self._retain_findings(threads, spans.filter(~_mark_listed(spans, expired_ranges)), expired_ranges)

    def _attest_rows(self, table: str, rows: pl.DataFrame) -> None:
        columns = {name: column for name, column in retained_verdicts.COLUMNS[table].items() if name != "log_id"}
        generation = self._materializer.retained_verdicts.next_generation
        for (log_id,), log_rows in rows.partition_by("log_id", as_dict=True).items():
            for chunk in log_rows.sort("seq").iter_slices(_MAX_ROWS_PER_RECORD):
                self._audit_log.append(
                    VerdictsRetained(
                        log_id=log_id,
                        first_seq=chunk["seq"][0],
                        last_seq=chunk["seq"][-1],
                        generation=generation,
                        table=table,
                        rows=retained_verdicts.encode_rows(chunk, columns),
                    )
                )

    def _retain_findings(self, threads: pl.DataFrame, remaining_spans: pl.DataFrame, expired_ranges: SeqRanges) -> None:
        """Attest the findings of each thread that loses records, as a record in that thread."""
        columns = findings.TABLE.columns
        affected_threads = erasure_queries.find_affected_threads(self._client, expired_ranges)
        affected_keys = affected_threads.select(pl.col(*THREAD).cast(pl.String))
        threads = threads.filter(pl.col("findings") > 0).join(affected_keys, list(THREAD), "semi")
        rows = verdict_queries.read_findings(self._client, threads)
        # A late approval can still clear the finding of a call that remains.
        clearable_findings = rows.filter(kind="unapproved_action").join(
            remaining_spans, [*THREAD, "trace_id", "span_id"], "semi"
        )
        events = verdict_queries.read_retained_findings(self._client, threads)
        already_retained = retained_verdicts.restore_findings(rows.clear(), events)
        rows = (
            rows.filter(~pl.col("kind").is_in(findings.OPERATIONAL_KINDS))
            .join(clearable_findings, [*THREAD, "finding_id"], "anti")
            .join(already_retained, [*THREAD, "finding_id", "occurrences"], "anti")
        )
        for (tenant, thread_id), thread_rows in rows.partition_by(*THREAD, as_dict=True).items():
            for chunk in thread_rows.iter_slices(_MAX_ROWS_PER_RECORD):
                encoded_rows = retained_verdicts.encode_rows(chunk, columns)
                self._audit_log.append(FindingsRetained(tenant=tenant, thread_id=thread_id, findings=encoded_rows))


def mark_content_dependent(packed: pa.Table, candidates: Array, config: DerivationConfig) -> Array:
    """Return a mask of the `candidates` in `packed` whose verdict depends on their content."""
    mask = np.zeros(packed.num_rows, bool)
    if candidates.any():
        fields = ExtractedFields.from_batch(packing.unpack_batch(packed.filter(candidates)), config)
        spans = fields.spans.filter((pl.col("action_digest") != "") | _HAS_PAYMENT_CARD)
        reviews = fields.events.filter(pl.col("name").is_in([PAUSED, RESUMED]))
        mask = np.isin(packed["seq"].to_numpy(), pl.concat([spans["seq"], reviews["seq"]]).to_numpy())
    return mask


def _split_threads(threads: pl.DataFrame) -> list[pl.DataFrame]:
    chunk_number = (pl.col("spans") + pl.col("events")).cum_sum() // _MAX_RECORDS_PER_QUERY
    return threads.sort("opened").with_columns(chunk_number=chunk_number).partition_by("chunk_number")


def _mark_listed(rows: pl.DataFrame, ranges_by_log: SeqRanges) -> pl.Series:
    return pl.Series(mark_listed(rows, ranges_by_log))


def _select_span_verdicts(
    spans: pl.DataFrame, approvals: pl.DataFrame, retained: RetainedVerdicts, affected_ranges: SeqRanges
) -> pl.DataFrame:
    """Return the spans whose verdict the removal could change.

    Where calls are compared with each other or with approvals, that is every tool call of the thread.
    """
    if spans.is_empty():
        return retained.spans
    spans = pl.concat(
        volume.with_columns(retained.compute_action_keys(volume)) for volume in spans.partition_by("volume")
    )
    is_repeated = [(pl.col(name) != "") & (pl.len().over(*THREAD, name) > 1) for name in ("action_key", "tool_call_id")]
    is_reviewed = pl.struct(*THREAD).is_in(approvals.select(pl.struct(*THREAD)).to_series().implode())
    is_compared = (pl.any_horizontal(is_repeated) | is_reviewed).alias("is_compared")
    spans = spans.with_columns(is_compared).with_columns(pl.col("is_compared").any().over(*THREAD))
    has_content_verdict = ((pl.col("conditions_met") != "") | _HAS_PAYMENT_CARD) & _mark_listed(spans, affected_ranges)
    return spans.filter(pl.col("is_compared") | has_content_verdict).with_columns(
        data_classes=pl.when(_HAS_PAYMENT_CARD).then("data_classes")
    )
