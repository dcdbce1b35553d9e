"""Computes the rows to upsert and to delete between two states of a set of threads."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from threadledger.pipeline.materializer.hourly_rollup import HourlyRollup
from threadledger.pipeline.materializer.row_keys import THREAD_KEY, hash_rows, is_in, take_rows
from threadledger.processors.derivation.derive import Frames
from threadledger.processors.derivation.schema import conform_frame, is_all_default
from threadledger.storage.schema.derived_tables import SORT_KEYS, TABLE_COLUMNS
from threadledger.storage.schema.progress import MAX_VERSION_KEY, Progress

_MIN_ROWS_TO_PRUNE_COLUMNS = 2_000
_MAX_GROWTH_FOR_EXACT_DIFF = 5


@dataclass(frozen=True)
class TableDiff:
    upserted: pl.DataFrame
    deleted: pl.DataFrame
    """The deleted rows, with their previous values."""

    @property
    def is_empty(self) -> bool:
        return self.upserted.is_empty() and self.deleted.is_empty()


def diff_table(table: str, before: pl.DataFrame, after: pl.DataFrame, *, is_exact: bool = True) -> TableDiff:
    """Diff the rows of `table`. Unless `is_exact`, a few unchanged rows are upserted rather than searched for."""
    if before.is_empty():
        return TableDiff(after, before)
    key = list(SORT_KEYS[table])
    if is_exact or before.height * _MAX_GROWTH_FOR_EXACT_DIFF >= after.height:
        columns = after.columns
        if after.height > _MIN_ROWS_TO_PRUNE_COLUMNS:
            columns = [
                name
                for name in columns
                if name in key or not (is_all_default(before[name]) and is_all_default(after[name]))
            ]
        old_hashes, new_hashes = hash_rows(before, columns), hash_rows(after, columns)
        if np.array_equal(np.sort(old_hashes), np.sort(new_hashes)):
            return TableDiff(after.clear(), before.clear())
        before, after = before.filter(~is_in(old_hashes, new_hashes)), after.filter(~is_in(new_hashes, old_hashes))
    in_existing_thread = is_in(hash_rows(after, THREAD_KEY), hash_rows(before, THREAD_KEY)).nonzero()[0]
    upserted_key_hashes = hash_rows(take_rows(after[key], in_existing_thread), key)
    return TableDiff(after, before.filter(~is_in(hash_rows(before, key), upserted_key_hashes)))


def diff_frames(before: Frames, after: Frames, rollup: HourlyRollup) -> dict[str, TableDiff]:
    """Return the diff of each table that changes, including `usage_hours`. This updates `rollup`."""
    diffs = {table: diff_table(table, before[table], rows, is_exact=False) for table, rows in after.items()}
    if not diffs["spans"].is_empty:
        hours = rollup.apply_span_changes(before["spans"], after["spans"])
        diffs["usage_hours"] = TableDiff(hours.filter(pl.col("spans") != 0), hours.filter(pl.col("spans") == 0))
    return {table: diff for table, diff in diffs.items() if not diff.is_empty}


def diff_progress(before: Progress, after: Progress) -> TableDiff:
    """Always upsert a row, so that a restart resumes above the version of this commit even if the clock is behind."""
    old_rows, new_rows = before.to_rows(), after.to_rows()
    upserted = [(key, value) for key, value in new_rows.items() if old_rows.get(key) != value or key == MAX_VERSION_KEY]
    deleted = [(key, value) for key, value in old_rows.items() if key not in new_rows]
    return TableDiff(_build_progress_frame(upserted), _build_progress_frame(deleted))


def _build_progress_frame(rows: list[tuple[str, int]]) -> pl.DataFrame:
    frame = pl.DataFrame(rows, {"log_id": pl.String, "settled": pl.UInt64}, orient="row")
    return conform_frame(frame, TABLE_COLUMNS["progress"])
