"""Removes erased and expired records from the spool files in `set-aside/`.

These files are rare and small, so they are read record by record. A rewritten file loses its unreadable bytes.
"""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np
import pyarrow as pa

from threadledger.governance.erasure.erasure_index import ErasureIndex, ErasureIndexCache
from threadledger.governance.erasure.hold_coverage import HoldCoverage
from threadledger.governance.erasure.legal_holds import LegalHolds
from threadledger.governance.erasure.set_aside_selection import SetAsideSelector, list_id_values
from threadledger.governance.erasure.subjects import SubjectSelector
from threadledger.ledger.deletion_records import mark_in_ranges, merge_listed
from threadledger.records import arrays
from threadledger.records.arrays import Array
from threadledger.records.attested.log import RecordsSetAside
from threadledger.records.batch import Batch
from threadledger.records.record import Record
from threadledger.storage.local import spool


class SetAsideScrubber:
    def __init__(self, directory: Path, index: ErasureIndexCache, holds: LegalHolds, selector: SubjectSelector) -> None:
        self._directory, self._index, self._holds, self._selector = directory, index, holds, selector
        self._last_inputs: tuple[ErasureIndex, list[Path]] | None = None

    def list_paths(self) -> list[Path]:
        return sorted(self._directory.glob("*.spool"))

    def delete_expired_files(self, cutoff_ns: int) -> None:
        """Delete the files older than `cutoff_ns`. Unreadable bytes have no known subject, so any hold prevents it."""
        expired_paths = [path for path in self.list_paths() if path.stat().st_mtime_ns < cutoff_ns]
        if expired_paths and not self._holds.list_holds():
            for path in expired_paths:
                path.unlink()

    def scrub_if_changed(self) -> None:
        """Call `scrub_files` if there is a new deletion record or a new file."""
        index = self._index.current
        if _has_deletions(index) and self._last_inputs != (inputs := (index, self.list_paths())):
            self.scrub_files()
            self._last_inputs = inputs

    def scrub_files(self) -> None:
        index = self._index.current
        if _has_deletions(index) and (paths := self.list_paths()):
            selector, coverage = SetAsideSelector(self._selector, index), self._holds.load_coverage()
            for path in paths:
                _scrub_file(path, index, selector, coverage)


def _has_deletions(index: ErasureIndex) -> bool:
    return index.has_erasures or bool(index.deletions.deletions)


def _scrub_file(path: Path, index: ErasureIndex, selector: SetAsideSelector, coverage: HoldCoverage) -> None:
    contents = spool.read_segment_file(path)
    records = [record for batch in contents.batches for record in batch.to_records()]
    is_removed = _mark_listed(records, index)
    is_removed[list(selector.select_indices(records))] = True
    is_removed &= ~_mark_held(records, coverage)
    if is_removed.any() or (contents.unreadable_bytes and _may_contain_erased_data(path.read_bytes(), index)):
        if is_removed.all():
            path.unlink()
        else:
            spool.rewrite_segment_file(path, [_prune_dictionaries(Batch.concat(contents.batches).filter(~is_removed))])


def _mark_listed(records: Sequence[Record], index: ErasureIndex) -> Array:
    """Mark the `records`, which are all of one log, whose stored copy an erasure or an expiry lists."""
    deletions = [deletion for deletion in index.deletions.deletions if deletion.record.name != RecordsSetAside.NAME]
    ranges = merge_listed(deletions).get(records[0].log_id, []) if records else []
    return mark_in_ranges(np.array([record.seq for record in records], np.uint64), ranges)


def _mark_held(records: Sequence[Record], coverage: HoldCoverage) -> Array:
    """Mark the `records` that name the subject of a hold, and the other records of their traces."""
    is_held = [
        record.tenant in coverage.hold_ids_by_tenant
        or any(
            (record.tenant, text) in coverage.held_threads or coverage.find_user_hold(record.tenant, text)
            for _, text in list_id_values(record)
        )
        for record in records
    ]
    held_traces = {(record.tenant, record.trace_id) for record in compress(records, is_held) if record.trace_id}
    in_held_trace = [(record.tenant, record.trace_id) in held_traces for record in records]
    return np.array(is_held, bool) | np.array(in_held_trace, bool)


def _may_contain_erased_data(data: bytes, index: ErasureIndex) -> bool:
    """Return True after any user's erasure: their id is not retained, so `data` cannot be searched for it."""
    ids = [text.encode() for _, text in (*index.contexts_by_thread, *index.contexts_by_response)]
    ids += [bytes.fromhex(trace_id) for erasure in index.erasures for trace_id in erasure.spans or ()]
    return bool(index.contexts_by_user_digest) or any(erased_id in data for erased_id in ids)


def _prune_dictionaries(batch: Batch) -> Batch:
    """Copy `batch` without the dictionary values of rows that were filtered out. Attribute keys stay as they are."""

    def prune_table(table: pa.Table) -> pa.Table:
        columns = map(arrays.combine_chunks, table.columns)
        pruned = [
            arrays.prune_dictionary(column) if pa.types.is_dictionary(column.type) else column for column in columns
        ]
        return pa.Table.from_arrays(pruned, schema=table.schema)

    return Batch(prune_table(batch.rows), prune_table(batch.attrs))
