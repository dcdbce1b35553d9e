"""The spans of a frame as a forest, traversed by pointer jumping in O(log depth) passes over the rows."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from threadledger.records.arrays import Array

CACHE_COLUMNS = ["_trace", "_parent"]


@dataclass(frozen=True)
class SpanTree:
    """Arrays of row indexes. `trace` is equal for the spans of one trace; `parent` is -1 if it is not in the frame."""

    trace: Array
    parent: Array

    @classmethod
    def from_spans(cls, spans: pl.DataFrame) -> SpanTree:
        if CACHE_COLUMNS[0] in spans.columns:
            return cls(*(spans[name].to_numpy() for name in CACHE_COLUMNS))
        trace_key = ["trace_id"] if spans["tenant"].n_unique() == 1 else ["tenant", "trace_id"]
        ids = spans.select(*trace_key, "span_id", "parent_span_id").with_row_index("row")
        ids = ids.with_columns(trace=pl.col("row").first().over(trace_key))
        pairs = ids.select("trace", child="row", span_id="parent_span_id").join(
            ids["trace", "span_id", "row"], on=["trace", "span_id"]
        )
        parent = np.full(len(spans), -1, np.int64)
        parent[pairs["child"].to_numpy()] = pairs["row"].to_numpy()
        # Pointer jumping from any descendant of a cycle ends on a member of the cycle, which then becomes a root.
        roots = resolve_pointers(np.where(parent < 0, np.arange(len(parent)), parent))
        parent[roots] = -1
        return cls(ids["trace"].to_numpy().astype(np.int64), parent)

    def add_cache_columns(self, spans: pl.DataFrame) -> pl.DataFrame:
        """Store the tree in `spans`, so that a later step with the same row order need not rebuild it."""
        return spans.with_columns(pl.Series(CACHE_COLUMNS[0], self.trace), pl.Series(CACHE_COLUMNS[1], self.parent))

    def find_roots(self) -> Array:
        return self._find_nearest_or_root(np.zeros(len(self.parent), bool))

    def compute_subtree_sizes(self) -> Array:
        """Return the number of spans in each span's subtree, including itself."""
        sizes, ancestors = np.ones(len(self.parent)), self.parent
        while (has_ancestor := ancestors >= 0).any():
            sizes = sizes + np.bincount(ancestors[has_ancestor], sizes[has_ancestor], len(sizes))
            ancestors = np.where(has_ancestor, ancestors[ancestors], -1)
        return sizes

    def find_nearest(self, mask: Array) -> Array:
        """Return, for each span, the nearest row in `mask` among itself and its ancestors, or -1."""
        stops = self._find_nearest_or_root(mask)
        return np.where(mask[stops], stops, -1)

    def find_nearest_ancestor(self, mask: Array) -> Array:
        """Return, for each span, its nearest proper ancestor in `mask`, or -1."""
        return np.where(self.parent < 0, -1, self.find_nearest(mask)[self.parent])

    def find_outermost(self, mask: Array) -> Array:
        """Return, for each span, the outermost row in `mask` among itself and its ancestors, or -1."""
        nearest = self.find_nearest(mask)
        next_ancestors = np.where(self.parent < 0, -1, nearest[self.parent])
        outermost = resolve_pointers(np.where(next_ancestors < 0, np.arange(len(next_ancestors)), next_ancestors))
        return np.where(nearest < 0, -1, outermost)

    def _find_nearest_or_root(self, mask: Array) -> Array:
        return resolve_pointers(np.where(mask | (self.parent < 0), np.arange(len(mask)), self.parent))


def resolve_pointers(pointers: Array) -> Array:
    """Return the end of each pointer chain. An end points at itself."""
    for _ in range(len(pointers).bit_length()):
        next_pointers = pointers[pointers]
        if np.array_equal(next_pointers, pointers):
            break
        pointers = next_pointers
    return pointers
