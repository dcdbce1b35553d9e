"""The integrity violations that a verification reports."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field

from threadledger.errors import NotFoundError
from threadledger.ledger.deletion_records import DeletionIndex
from threadledger.records import arrays, leaf
from threadledger.records.arrays import Array
from threadledger.records.batch import format_span_id, format_trace_id

if TYPE_CHECKING:
    from threadledger.pipeline.materializer.row_comparison import RowDifference

MAX_LISTED_PER_KIND = 200
THREAD_NOT_CHECKED = (
    "the hashes of records outside the thread, its traces and its tiles of 256 records:"
    " one of those could have been edited so that it no longer names the thread"
)

ViolationKind = Literal[
    "changed",
    "removed",
    "inserted",
    "cut_off",
    "vanished",
    "emptied",
    "seal",
    "tree",
    "rewritten",
    "derived",
    "damaged",
]


class Violation(BaseModel):
    kind: ViolationKind
    message: str
    log_id: str | None = None
    first_seq: int | None = None
    last_seq: int | None = None
    table: str | None = None
    tenant: str | None = None
    thread_id: str | None = None
    trace_id: str | None = None
    span_id: str | None = Field(
        default=None, description="Ids are the stored values, which may differ from the sealed ones"
    )


def build_thread_not_found_error(thread_id: str) -> NotFoundError:
    return NotFoundError(f"there is no thread {thread_id!r}")


def format_seq_range(first_seq: int, last_seq: int) -> str:
    return f"record {first_seq}" if first_seq == last_seq else f"records {first_seq} to {last_seq}"


class ViolationCollector:
    """Counts all violations, and lists the first of each kind.

    If `tenant` is set, other tenants' details are hidden.
    """

    def __init__(self, tenant: str | None) -> None:
        self.tenant = tenant
        self.listed: list[Violation] = []
        self.counts: dict[ViolationKind, int] = {}

    def get_remaining_capacity(self, kind: ViolationKind) -> int:
        return max(MAX_LISTED_PER_KIND - self.counts.get(kind, 0), 0)

    def add(self, violation: Violation) -> None:
        if self.tenant is not None and violation.tenant not in (None, "", self.tenant):
            violation = Violation(
                kind=violation.kind, message="data of another tenant is affected", table=violation.table
            )
        if self.get_remaining_capacity(violation.kind):
            self.listed.append(violation)
        self.counts[violation.kind] = self.counts.get(violation.kind, 0) + 1

    def add_differences(self, differences: Iterable[RowDifference]) -> None:
        for difference in differences:
            violation = Violation(
                kind="derived",
                message=f"table {difference.table}: {difference.detail}",
                table=difference.table,
                tenant=difference.tenant,
                thread_id=difference.thread_id or None,
            )
            self.add(violation)

    def add_for_log(
        self, kind: ViolationKind, log_id: str, message: str, first_seq: int | None = None, last_seq: int | None = None
    ) -> None:
        self.add(
            Violation(
                kind=kind, message=f"log {log_id}: {message}", log_id=log_id, first_seq=first_seq, last_seq=last_seq
            )
        )

    def add_for_rows(self, kind: ViolationKind, packed: pa.Table, mask: Array, message: str) -> None:
        indexes = np.flatnonzero(mask)
        if not len(indexes):
            return
        listed_rows = packed.select(["log_id", "seq", "tenant", "trace_id", "span_id"]).take(
            indexes[: self.get_remaining_capacity(kind)]
        )
        for row in listed_rows.to_pylist():
            self.add(
                Violation(
                    kind=kind,
                    message=f"log {row['log_id']}: record {row['seq']} {message}",
                    log_id=row["log_id"],
                    first_seq=row["seq"],
                    last_seq=row["seq"],
                    tenant=row["tenant"],
                    trace_id=format_trace_id(row["trace_id"]) or None,
                    span_id=format_span_id(row["span_id"]) or None,
                )
            )
        self.counts[kind] += len(indexes) - listed_rows.num_rows

    def check_rows(self, packed: pa.Table, deletions: DeletionIndex) -> tuple[Array, Array]:
        """Rehash stored rows. Return their leaf hashes, and a mask of those that equal the stored `leaf`."""
        leaves = arrays.fixed_binary_to_numpy(leaf.compute_leaf_hashes(packed))
        is_unchanged = leaves == arrays.fixed_binary_to_numpy(arrays.combine_chunks(packed["leaf"]))
        self.add_for_rows("changed", packed, ~is_unchanged, "was changed")
        self.add_for_rows(
            "emptied",
            packed,
            is_unchanged & deletions.mark_unauthorized(packed),
            "lost a part that no sealed erasure covers",
        )
        return leaves, is_unchanged
