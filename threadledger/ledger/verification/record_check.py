"""Verifies selected records: each record against its leaf hash, and each leaf hash against a seal."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from threadledger.ledger import tree_reader
from threadledger.ledger.deletion_records import DeletionIndex, DeletionRecord, mark_in_ranges, to_ranges
from threadledger.ledger.signed_notes import Seal
from threadledger.ledger.verification.violations import ViolationCollector, format_seq_range
from threadledger.records.packing import ERASABLE_PARTS, Part
from threadledger.records.record import Record
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import records

ProvenRows = Iterator[tuple[pa.Table, list[list[bytes] | None]]]
"""Batches of stored rows, each with the inclusion proofs of its rows under their log's seal."""


def to_pointers(log_records: Iterable[Record]) -> pl.DataFrame:
    rows = {(record.log_id, record.seq) for record in log_records}
    return pl.DataFrame(list(rows), {"log_id": pl.String, "seq": pl.UInt64}, orient="row")


class RecordCheck:
    """Records that `trusted_seals` do not cover yet are skipped."""

    def __init__(
        self,
        client: ClickHouseClient,
        trusted_seals: Mapping[str, Seal],
        deletions: DeletionIndex,
        violations: ViolationCollector,
    ) -> None:
        self._client, self._trusted_seals = client, trusted_seals
        self._deletions, self._violations = deletions, violations
        self.record_count = 0

    def check_thread(self, tenant: str, thread_id: str, pointers: pl.DataFrame) -> ProvenRows:
        """Verify the thread's records, then its erasures and any other deletion record that covers a part they lack."""
        tenant_deletions = [
            deletion for deletion in self._deletions.deletions if deletion.record.tenant in (tenant, "")
        ]
        tenant_deletions.sort(key=lambda deletion: (deletion.thread_id != thread_id, bool(deletion.thread_id)))
        required_records = [deletion.record for deletion in tenant_deletions if deletion.thread_id == thread_id]
        for packed, paths in self.check_records(pointers):
            required_records += [
                deletion.record
                for part in ERASABLE_PARTS
                for deletion in _select_covering_deletions(packed, part, tenant_deletions)
            ]
            yield packed, paths
        yield from self.check_records(to_pointers(required_records).join(pointers, on=["log_id", "seq"], how="anti"))

    def check_records(self, pointers: pl.DataFrame) -> ProvenRows:
        for (log_id,), log_pointers in pointers.partition_by("log_id", as_dict=True).items():
            if trusted_seal := self._trusted_seals.get(str(log_id)):
                sealed_pointers = log_pointers.filter(pl.col("seq") < trusted_seal.size)
                yield from self._check_log_records(trusted_seal, sealed_pointers)
            else:
                self._violations.add_for_log("vanished", str(log_id), "it has no trusted seal")

    def _check_log_records(self, trusted_seal: Seal, pointers: pl.DataFrame) -> ProvenRows:
        violations, stored_seqs = self._violations, [np.empty(0, np.uint64)]
        for packed in records.iter_packed_at(self._client, pointers):
            stored_seqs.append(seqs := packed["seq"].to_numpy())
            leaves, is_unchanged = violations.check_rows(packed, self._deletions)
            paths = tree_reader.build_verified_proofs(self._client, trusted_seal, seqs.tolist(), leaves.tolist())
            is_unproven = is_unchanged & np.array([path is None for path in paths], bool)
            violations.add_for_rows(
                "changed", packed, is_unproven, "cannot be proved: it or an adjacent record was tampered with"
            )
            violations.add_for_rows(
                "inserted", packed, pl.Series(seqs).is_duplicated().to_numpy(), "is stored more than once"
            )
            self.record_count += packed.num_rows
            yield packed, paths
        for first_seq, end_seq in to_ranges(np.setdiff1d(pointers["seq"].to_numpy(), np.concatenate(stored_seqs))):
            violations.add_for_log(
                "removed",
                trusted_seal.log_id,
                f"{format_seq_range(first_seq, end_seq - 1)} removed",
                first_seq,
                end_seq - 1,
            )


def _select_covering_deletions(
    packed: pa.Table, part: Part, candidates: list[DeletionRecord]
) -> Iterator[DeletionRecord]:
    """Yield the first `candidates` that together cover the rows of `packed` that lack `part`.

    All rows are of one log.
    """
    rows = packed.filter(pc.greater(pc.binary_length(packed[f"{part.column}_digest"]), 0))
    for deletion in candidates:
        if not rows.num_rows:
            return
        if (
            deletion.before_ns
            or mark_in_ranges(rows["seq"].to_numpy(), deletion.records.get(rows["log_id"][0].as_py(), [])).any()
        ):
            is_covered = DeletionIndex([deletion.record]).mark_covered(rows, part)
            if is_covered.any():
                rows = rows.filter(~is_covered)
                yield deletion
