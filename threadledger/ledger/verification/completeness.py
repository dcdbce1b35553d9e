"""Checks that the derived rows of a thread or a period omit none of its sealed records.

A thread's records are listed by its derived rows, which are not sealed. This module searches the `records` table
instead. The searches run in ClickHouse; only records of the thread, of its traces and of its tiles are rehashed.
"""

import contextlib
import itertools
import re
from collections import deque
from collections.abc import Mapping

import numpy as np
import polars as pl

from threadledger.common.worker import CAUGHT_EXCEPTIONS
from threadledger.ledger.deletion_records import WHOLE_RECORD, DeletionIndex, merge_ranges, to_ranges
from threadledger.ledger.merkle import TILE_WIDTH
from threadledger.ledger.signed_notes import Seal
from threadledger.ledger.verification.record_check import RecordCheck, to_pointers
from threadledger.ledger.verification.violations import (
    MAX_LISTED_PER_KIND,
    Violation,
    ViolationCollector,
    format_seq_range,
)
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.materializer.consistency_check import ConsistencyChecker
from threadledger.pipeline.materializer.materializer import Materializer
from threadledger.processors.derivation.derive import ExtractedFields
from threadledger.processors.dialects import FIELD_KEYS
from threadledger.records import arrays, leaf, packing
from threadledger.records.attested.config import MappingVersion
from threadledger.records.batch import EMPTY_TRACE_ID
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import consistency, derived_rows, membership, records
from threadledger.storage.queries.filters import ThreadFilter
from threadledger.storage.queries.records import POINTER
from threadledger.storage.schema.base_tables import BLOCK_SIZE

_BLOCKS_PER_QUERY = 64
_TILES_PER_QUERY = 256
_POINTER_SCHEMA = pl.Schema({"log_id": pl.String, "seq": pl.UInt64})


def _select_pointers(*frames: pl.DataFrame) -> pl.DataFrame:
    typed_frames = (frame[POINTER].cast(_POINTER_SCHEMA) for frame in frames if frame.height)
    return pl.concat([pl.DataFrame(schema=_POINTER_SCHEMA), *typed_frames]).unique()


class CompletenessCheck:
    """`trusted_seals` has the latest trusted seal of each log, and `deletions` the sealed erasures and expiries."""

    def __init__(
        self,
        client: ClickHouseClient,
        audit_log: AuditLog,
        materializer: Materializer,
        trusted_seals: Mapping[str, Seal],
        deletions: DeletionIndex,
        violations: ViolationCollector,
    ) -> None:
        self._client, self._audit_log, self._materializer = client, audit_log, materializer
        self._trusted_seals, self._deletions, self._violations = trusted_seals, deletions, violations
        self._record_check = RecordCheck(client, trusted_seals, deletions, violations)

    def check_thread(self, tenant: str, thread_id: str, pointers: pl.DataFrame) -> None:
        """`pointers` are the records that the thread's derived rows list. The caller verifies those and their rows."""
        self._materializer.catch_up()
        pointers = _select_pointers(pointers)
        for trusted_seal in self._trusted_seals.values():
            self._check_gaps(trusted_seal, pointers)
        related = self._find_related_records(tenant, thread_id, pointers).join(pointers, POINTER, "anti")
        deque(self._record_check.check_records(related), 0)
        deque(self._record_check.check_records(self._materializer.retained_verdicts.find_records(pointers)), 0)
        self._check_tiles(pointers, _select_pointers(pointers, related))
        self._check_related_records(tenant, thread_id, related)
        self._check_duplicate_reports(tenant, thread_id, related)

    def check_period(self, log_id: str, since: int | None, until: int | None) -> None:
        """Require one derived row for each record of the period, and check threads that the period's filter skips."""
        client, materializer = self._client, self._materializer
        materializer.catch_up()
        end_seq = min(self._trusted_seals[log_id].size, materializer.get_materialized_offset(log_id))
        first_seq, end_seq = membership.find_arrival_range(client, log_id, end_seq, since, until)
        with materializer.lock_tables():
            miscounted = consistency.find_miscounted_records(client, log_id, end_seq, (first_seq, end_seq))
            thread_filter = ThreadFilter(updated_since_ns=since, opened_before_ns=until)
            skipped_threads = membership.find_threads_outside(client, log_id, first_seq, end_seq, thread_filter)
            thread_row_count = derived_rows.count_threads(client, ThreadFilter(keys=skipped_threads))
            events_without_thread = membership.find_events_without_thread(client, log_id, first_seq, end_seq)
        for seq, surplus in miscounted.iter_rows():
            self._report_row(log_id, seq, f"has too {'many' if surplus > 0 else 'few'} rows")
        if thread_row_count < skipped_threads.height:
            message = f"table threads: the row of a thread with records in log {log_id} is missing"
            self._violations.add(Violation(kind="derived", message=message, table="threads"))
        self._check_events_without_thread(events_without_thread)
        self._check_derived_rows(skipped_threads)

    def _check_gaps(self, trusted_seal: Seal, pointers: pl.DataFrame) -> None:
        """Report each missing record that no deletion record covers.

        Its thread is unknown, so it fails every thread.
        """
        log_id = trusted_seal.log_id
        counts = membership.count_records_by_block(self._client, log_id, trusted_seal.size)
        first_seqs = range(0, trusted_seal.size, BLOCK_SIZE)
        blocks = [
            seq // BLOCK_SIZE
            for seq in first_seqs
            if counts.get(seq // BLOCK_SIZE, 0) < min(BLOCK_SIZE, trusted_seal.size - seq)
        ]
        listed_seqs = pointers.filter(log_id=log_id)["seq"].to_numpy()
        gaps: list[tuple[int, int]] = []
        for batch in itertools.batched(blocks, _BLOCKS_PER_QUERY, strict=False):
            seqs = (np.array(batch, np.uint64)[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE, dtype=np.uint64)).ravel()
            seqs = seqs[(seqs < trusted_seal.size) & ~self._deletions.mark_listed(WHOLE_RECORD, log_id, seqs)]
            if len(seqs):
                stored_seqs = membership.list_stored_seqs(self._client, log_id, batch).to_numpy().astype(np.uint64)
                missing_seqs = seqs[~np.isin(seqs, np.concatenate([stored_seqs, listed_seqs]))]
                gaps = merge_ranges([*gaps, *to_ranges(missing_seqs)])[:MAX_LISTED_PER_KIND]
        for first_seq, end_seq in gaps:
            message = f"{format_seq_range(first_seq, end_seq - 1)} removed, possibly from this thread"
            self._violations.add_for_log("removed", log_id, message, first_seq, end_seq - 1)
        expiries = (
            deletion
            for deletion in self._deletions.deletions
            if WHOLE_RECORD in deletion.removes and log_id in deletion.records
        )
        deque(self._record_check.check_records(to_pointers(deletion.record for deletion in expiries)), 0)

    def _find_related_records(self, tenant: str, thread_id: str, pointers: pl.DataFrame) -> pl.DataFrame:
        """Return the materialized records that name the thread, or share a trace with one that does or is listed."""
        materializer = self._materializer
        offsets = {log_id: materializer.get_materialized_offset(log_id) for log_id in materializer.end_offsets}
        custom_keys = materializer.config.mapping.thread_attributes
        mappings = self._audit_log.query(MappingVersion) if custom_keys else []
        mapping_changed_ns = max((mapping.stored.received for mapping in mappings), default=0)
        keys = [*custom_keys, *FIELD_KEYS["thread"]]
        naming_records = membership.find_records_naming_thread(
            self._client, tenant, thread_id, keys, mapping_changed_ns
        )
        trace_ids = set(naming_records["trace_id"])
        for packed in records.iter_packed_at(self._client, pointers, [*POINTER, "trace_id"]):
            trace_ids.update(packed["trace_id"].unique().to_pylist())
        if re.fullmatch("[0-9a-f]{32}", thread_id):
            trace_ids.add(bytes.fromhex(thread_id))
        trace_records = membership.find_records_of_traces(self._client, tenant, sorted(trace_ids - {EMPTY_TRACE_ID}))
        materialized_offset = pl.col("log_id").replace_strict(offsets, default=0, return_dtype=pl.UInt64)
        return _select_pointers(naming_records, *trace_records).filter(pl.col("seq") < materialized_offset)

    def _check_tiles(self, pointers: pl.DataFrame, proven_pointers: pl.DataFrame) -> None:
        """Rehash the other records of the thread's tiles: an edit of a record's ids hides it from every search."""
        tiles = pointers.select("log_id", seq=pl.col("seq") // TILE_WIDTH * TILE_WIDTH).unique().sort(POINTER)
        indexes = pl.DataFrame({"index": np.arange(TILE_WIDTH, dtype=np.uint64)})
        for batch in tiles.iter_slices(_TILES_PER_QUERY):
            adjacent = batch.join(indexes, how="cross").select("log_id", seq=pl.col("seq") + pl.col("index"))
            for packed in records.iter_packed_at(self._client, adjacent.join(proven_pointers, POINTER, "anti")):
                computed_leaves = arrays.fixed_binary_to_numpy(leaf.compute_leaf_hashes(packed))
                is_changed = computed_leaves != arrays.fixed_binary_to_numpy(arrays.combine_chunks(packed["leaf"]))
                self._violations.add_for_rows(
                    "changed", packed, is_changed, "was changed, and may have been in this thread"
                )

    def _check_related_records(self, tenant: str, thread_id: str, related: pl.DataFrame) -> None:
        """Require that each of `related` has a row in another thread, and that deriving both threads confirms it."""
        if related.is_empty():
            return
        with self._materializer.lock_tables():
            rows = pl.concat(membership.find_derived_rows(self._client, tenant, related))
        missing = related.join(_select_pointers(rows), POINTER, "anti").sort(POINTER).head(MAX_LISTED_PER_KIND)
        for log_id, seq in missing.iter_rows():
            self._report_row(log_id, seq, "names this thread or shares a trace with it, but has no row", tenant)
        self._check_events_without_thread(_select_pointers(rows.filter(thread_id="")))
        if other_thread_ids := set(rows["thread_id"]) - {"", thread_id}:
            self._check_derived_rows(pl.DataFrame({"tenant": tenant, "thread_id": [thread_id, *other_thread_ids]}))

    def _check_duplicate_reports(self, tenant: str, thread_id: str, related: pl.DataFrame) -> None:
        """Report missing rows of spans that belong to this thread only because they duplicate one of its calls."""
        calls = None
        for log_id in self._trusted_seals:
            if self._find_records_without_row(log_id).is_empty():
                continue
            with self._materializer.lock_tables():  # the unlocked query may have overlapped a write
                unlisted = self._find_records_without_row(log_id).join(related, POINTER, "anti")
            calls = membership.find_calls_of_thread(self._client, tenant, thread_id) if calls is None else calls
            is_same_call = pl.col("call_key").is_in(set(calls["call_key"]) - {0})
            is_same_call |= pl.col("response_id").is_in(set(calls["response_id"]) - {""})
            for pointer in unlisted.iter_slices(1):
                if (extracted := self._extract_fields(pointer)) and extracted.spans.filter(
                    is_same_call, tenant=tenant, own_thread_id=""
                ).height:
                    self._report_row(log_id, pointer["seq"].item(), "reports a call of this thread, but has no row")

    def _find_records_without_row(self, log_id: str) -> pl.DataFrame:
        miscounted = consistency.find_miscounted_records(
            self._client, log_id, self._materializer.get_materialized_offset(log_id)
        )
        return _select_pointers(miscounted.filter(pl.col("surplus") < 0).with_columns(log_id=pl.lit(log_id)))

    def _extract_fields(self, pointers: pl.DataFrame) -> ExtractedFields | None:
        """Return None if a processor fails on the records. Such records are in no thread."""
        batch = records.fetch_records(self._client, pointers)
        with contextlib.suppress(*CAUGHT_EXCEPTIONS):
            return ExtractedFields.from_batch(batch, self._materializer.config)
        return None

    def _check_events_without_thread(self, pointers: pl.DataFrame) -> None:
        """Report each of `pointers` that has a trace id or a thread id, and therefore belongs to a thread."""
        for packed in records.iter_packed_at(self._client, pointers, records.COLUMNS_WITHOUT_PROOF):
            extracted = ExtractedFields.from_batch(packing.unpack_batch(packed), self._materializer.config)
            events = extracted.events.filter((pl.col("trace_id") != EMPTY_TRACE_ID) | (pl.col("own_thread_id") != ""))
            for frame in (extracted.spans, events):
                for tenant, log_id, seq in frame["tenant", *POINTER].head(MAX_LISTED_PER_KIND).iter_rows():
                    self._report_row(log_id, seq, "has a row that was moved out of its thread", tenant)

    def _check_derived_rows(self, threads: pl.DataFrame) -> None:
        if threads.height:
            self._violations.add_differences(ConsistencyChecker(self._materializer).find_differences(threads))

    def _report_row(self, log_id: str, seq: int, detail: str, tenant: str | None = None) -> None:
        message = f"derived tables: record {seq} of log {log_id} {detail}"
        location = {"log_id": log_id, "first_seq": seq, "last_seq": seq, "tenant": tenant}
        self._violations.add(Violation.model_validate({"kind": "derived", "message": message, **location}))
