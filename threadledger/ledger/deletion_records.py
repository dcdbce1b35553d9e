"""The attested records that authorize a deletion, and which records each one covers.

Erasure, store verification and evidence verification all use this module, so they cannot disagree.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from threadledger.records import arrays
from threadledger.records.arrays import Array
from threadledger.records.attested.erasure import Erasure, Expiry
from threadledger.records.attested.log import RecordsSetAside
from threadledger.records.attested.registry import DELETION_NAMES
from threadledger.records.packing import ERASABLE_PARTS, Part
from threadledger.records.record import Kind, Record

WHOLE_RECORD = "record"
Ranges = list[tuple[int, int]]
"""Ascending, half-open ranges of sequence numbers."""

_THREAD_ID_PATTERN = r"\xffgen_ai\.conversation\.id\xfes(?P<thread>[^\xff]*)"
_SPAN_KEY_SCHEMA = {"tenant": pl.String, "trace_id": pl.Binary, "span_id": pl.UInt64}


def to_ranges(seqs: Array) -> Ranges:
    seqs = np.unique(seqs).astype(np.int64)
    groups = np.split(seqs, np.flatnonzero(np.diff(seqs) != 1) + 1)
    return [(int(group[0]), int(group[-1]) + 1) for group in groups if len(group)]


def mark_in_ranges(seqs: Array, ranges: Ranges) -> Array:
    """Return a mask of the `seqs` that lie in `ranges`."""
    boundaries = np.array(ranges, np.uint64).ravel()
    return np.asarray(np.searchsorted(boundaries, seqs.astype(np.uint64), "right") % 2 == 1)


def list_ranges(pointers: pl.DataFrame) -> dict[str, Ranges]:
    groups = pointers["log_id", "seq"].partition_by("log_id", as_dict=True)
    return {str(log_id): to_ranges(group["seq"].to_numpy()) for (log_id,), group in groups.items()}


def mark_listed(pointers: pl.DataFrame, ranges_by_log: Mapping[str, Ranges]) -> Array:
    is_listed = np.zeros(pointers.height, bool)
    for log_id, ranges in ranges_by_log.items():
        is_listed |= (pointers["log_id"] == log_id).to_numpy() & mark_in_ranges(pointers["seq"].to_numpy(), ranges)
    return is_listed


def merge_listed(deletions: Sequence[DeletionRecord], part: str | None = None) -> dict[str, Ranges]:
    """Return the merged ranges of `deletions` by log id. If `part` is set, use only those that remove it."""
    deletions = [deletion for deletion in deletions if part is None or part in deletion.removes]
    log_ids = {log_id for deletion in deletions for log_id in deletion.records}
    return {
        log_id: merge_ranges(chain(*(deletion.records.get(log_id, []) for deletion in deletions))) for log_id in log_ids
    }


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged_ranges: Ranges = []
    for first, end in sorted(ranges):
        if merged_ranges and first <= merged_ranges[-1][1]:
            merged_ranges[-1] = (merged_ranges[-1][0], max(end, merged_ranges[-1][1]))
        else:
            merged_ranges.append((first, end))
    return merged_ranges


@dataclass(frozen=True)
class DeletionRecord:
    """What one attested record removes (`content`, `personal` or the entire `record`), and from which records."""

    record: Record
    removes: frozenset[str]
    records: Mapping[str, Ranges]
    spans: Mapping[str, Sequence[str]] = field(default_factory=dict)
    thread_id: str = ""
    before_ns: int = 0
    """If not 0, records of the thread that started by this time are covered, whenever they arrive."""

    @classmethod
    def from_record(cls, record: Record) -> DeletionRecord:
        """Raise ValueError if a trace id or span id is not hexadecimal."""
        if record.name == RecordsSetAside.NAME:
            set_aside = RecordsSetAside.from_record(record)
            seq_range = (set_aside.first_seq, set_aside.first_seq + set_aside.count)
            return cls(record, frozenset([WHOLE_RECORD]), {set_aside.log_id: [seq_range]})
        if record.name == Expiry.NAME:
            expiry = Expiry.from_record(record)
            return cls(record, frozenset(expiry.removes), expiry.records)
        erasure = Erasure.from_record(record)
        spans = {
            bytes.fromhex(trace_id).hex(): [f"{int(span_id, 16):016x}" for span_id in span_ids]
            for trace_id, span_ids in (erasure.spans or {}).items()
        }
        before_ns = erasure.before_ns or 0
        return cls(record, frozenset(erasure.removes), erasure.records, spans, erasure.thread_id, before_ns)


class DeletionIndex:
    """Determines which stored rows a set of deletion records covers."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.deletions: list[DeletionRecord] = []
        for record in records:
            if record.kind == Kind.ATTESTED and record.name in DELETION_NAMES:
                try:
                    self.deletions.append(DeletionRecord.from_record(record))
                except ValueError:
                    continue  # Only tampering makes one unparsable. It then covers nothing, and its leaf hash fails.
        self._range_cache: dict[tuple[str, str], Ranges] = {}

    @cached_property
    def erased_threads(self) -> dict[tuple[str, str], DeletionRecord]:
        """The erasure with the latest `before_ns` of each completely erased thread, by tenant and thread id."""
        thread_erasures = sorted(
            (deletion for deletion in self.deletions if deletion.before_ns), key=lambda deletion: deletion.before_ns
        )
        return {(deletion.record.tenant, deletion.thread_id): deletion for deletion in thread_erasures}

    def mark_listed(self, part: str, log_id: str, seqs: Array) -> Array:
        """Return a mask of the `seqs` that a deletion record lists for removing `part`, which may be WHOLE_RECORD."""
        if (part, log_id) not in self._range_cache:
            range_lists = (deletion.records.get(log_id, []) for deletion in self.deletions if part in deletion.removes)
            self._range_cache[part, log_id] = merge_ranges(chain(*range_lists))
        return mark_in_ranges(seqs, self._range_cache[part, log_id])

    def mark_unauthorized(self, packed: pa.Table) -> Array:
        """Return a mask of the rows that lack a part that no deletion record removes."""
        is_unauthorized = np.zeros(packed.num_rows, bool)
        for part in ERASABLE_PARTS:
            erased_indexes = np.flatnonzero(pc.binary_length(packed[f"{part.column}_digest"]).to_numpy())
            if len(erased_indexes):
                is_unauthorized[erased_indexes] |= ~self.mark_covered(packed.take(erased_indexes), part)
        return is_unauthorized

    def mark_covered(self, packed: pa.Table, part: Part) -> Array:
        """Return a mask of the rows from which `part` may be removed."""
        is_covered = self.mark_tombstoned(packed) | self.mark_late(packed)
        log_ids, seqs = _get_column(packed, "log_id"), packed["seq"].to_numpy()
        for log_id in log_ids.unique():
            is_covered |= (log_ids == log_id).to_numpy() & self.mark_listed(part.column, log_id, seqs)
        return np.asarray(is_covered)

    def mark_tombstoned(self, packed: pa.Table) -> Array:
        """Return a mask of the rows that have the trace id and span id of an erased record."""
        is_tombstoned = np.zeros(packed.num_rows, bool)
        if len(erased_span_ids := self._tombstones["span_id"].to_numpy()):
            span_ids = packed["span_id"].to_numpy()
            candidate_indexes = np.flatnonzero(
                erased_span_ids[np.searchsorted(erased_span_ids, span_ids) % len(erased_span_ids)] == span_ids
            )
            if len(candidate_indexes):
                rows = pl.DataFrame([_get_column(packed, name).gather(candidate_indexes) for name in _SPAN_KEY_SCHEMA])
                rows = rows.with_columns(row=candidate_indexes).join(
                    self._tombstones, on=list(_SPAN_KEY_SCHEMA), how="semi"
                )
                is_tombstoned[rows["row"].to_numpy()] = True
        return is_tombstoned

    def mark_late(self, packed: pa.Table) -> Array:
        """Return a mask of the telemetry rows that name an erased thread and started before its erasure."""
        is_late = np.zeros(packed.num_rows, bool)
        if not self.erased_threads:
            return is_late
        start_column = packed["start"].to_numpy()
        start_ns = np.where(start_column > 0, start_column, packed["end"].to_numpy())
        candidate_indexes = np.flatnonzero(
            (start_ns <= self._erased_thread_frame["before_ns"].max()) & (packed["kind"].to_numpy() != Kind.ATTESTED)
        )
        if len(candidate_indexes):
            matches = pc.extract_regex(packed["envelope"].take(candidate_indexes), _THREAD_ID_PATTERN)
            thread_ids = pl.Series("thread", pc.struct_field(matches, "thread"))
            rows = pl.DataFrame(
                [
                    _get_column(packed, "tenant").gather(candidate_indexes),
                    thread_ids,
                    pl.Series("row", candidate_indexes),
                ]
            )
            rows = rows.with_columns(start_ns=start_ns[candidate_indexes]).join(
                self._erased_thread_frame, on=["tenant", "thread"]
            )
            is_late[rows.filter(pl.col("start_ns") <= pl.col("before_ns"))["row"].to_numpy()] = True
        return is_late

    @cached_property
    def _erased_thread_frame(self) -> pl.DataFrame:
        rows = [
            (tenant, thread_id.encode(), deletion.before_ns)
            for (tenant, thread_id), deletion in self.erased_threads.items()
        ]
        return pl.DataFrame(rows, {"tenant": pl.String, "thread": pl.Binary, "before_ns": pl.UInt64}, orient="row")

    @cached_property
    def _tombstones(self) -> pl.DataFrame:
        rows = [
            (deletion.record.tenant, bytes.fromhex(trace_id), int(span_id, 16))
            for deletion in self.deletions
            for trace_id, span_ids in deletion.spans.items()
            for span_id in span_ids
        ]
        return pl.DataFrame(rows, _SPAN_KEY_SCHEMA, orient="row").sort("span_id")


def _get_column(packed: pa.Table, name: str) -> pl.Series:
    return arrays.to_series(arrays.combine_chunks(packed[name]), name)
