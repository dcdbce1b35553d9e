"""Assigns each span its thread, agent, workflow and user."""

import numpy as np
import polars as pl

from threadledger.processors.derivation.schema import LABEL, TEXT, Columns
from threadledger.processors.derivation.span_tree import SpanTree
from threadledger.records.arrays import Array

INHERITED: Columns = {
    "agent": LABEL,
    "agent_version": LABEL,
    "workflow": LABEL,
    "workflow_version": LABEL,
    "user": TEXT,
}
DERIVED_COLUMNS: Columns = {"thread_id": TEXT, "thread_source": LABEL, **INHERITED}

SPAN, ANCESTOR, TRACE, CALL, UNNAMED = "span", "ancestor", "trace", "call", "unnamed"


def assign_threads(spans: pl.DataFrame) -> pl.DataFrame:
    """Assign the outermost thread id among a span's ancestors, else its trace's only thread id, else the trace id."""
    tree = SpanTree.from_spans(spans)
    span_thread_ids = spans["own_thread_id"]
    by_ancestor = tree.find_outermost(_mask_non_empty(span_thread_ids))
    origin = _fill_origin_from_trace(tree, span_thread_ids, by_ancestor)
    thread_id = _gather_or_empty(span_thread_ids, origin)
    source = np.select([origin < 0, by_ancestor < 0, (thread_id == span_thread_ids).to_numpy()], [3, 2, 0], 1)
    if len(unnamed := np.flatnonzero(origin < 0)):
        thread_id.scatter(unnamed, spans["trace_id"].gather(unnamed).bin.encode("hex"))

    user = spans["own_user"]
    return tree.add_cache_columns(spans).with_columns(
        thread_id=thread_id,
        thread_source=pl.Series([SPAN, ANCESTOR, TRACE, UNNAMED]).gather(source),
        user=_gather_or_empty(user, _fill_origin_from_trace(tree, user, tree.find_nearest(_mask_non_empty(user)))),
        **_inherit_name_and_version(tree, spans, "agent"),
        **_inherit_name_and_version(tree, spans, "workflow"),
    )


def join_threads(spans: pl.DataFrame, tree: SpanTree, canonical_rows: Array) -> pl.DataFrame:
    """Move each span without a thread id, and its trace, to the thread of its entry in `canonical_rows`, unless -1."""
    is_unnamed = (spans["thread_source"] == UNNAMED).to_numpy()
    has_canonical = is_unnamed & (canonical_rows >= 0) & (tree.trace[canonical_rows] != tree.trace)
    if not has_canonical.any():
        return spans
    target_thread_ids = _gather_or_empty(spans["thread_id"], np.where(has_canonical, canonical_rows, -1))
    origin = _fill_origin_from_trace(tree, target_thread_ids, tree.find_nearest(has_canonical))
    # A canonical span's trace keeps its thread id, so that it stays in the same thread as its duplicates.
    is_canonical_trace = np.isin(tree.trace, tree.trace[canonical_rows[has_canonical]])
    in_named_trace = np.isin(tree.trace, tree.trace[~is_unnamed])
    is_moved = pl.Series(has_canonical | (is_unnamed & (origin >= 0) & ~is_canonical_trace & ~in_named_trace))
    return spans.with_columns(
        thread_id=_gather_or_empty(target_thread_ids, origin).zip_with(is_moved, spans["thread_id"]),
        thread_source=spans["thread_source"].clone().set(is_moved, CALL),
    )


def _mask_non_empty(values: pl.Series) -> Array:
    return (values != "").to_numpy()


def _gather_or_empty(values: pl.Series, rows: Array) -> pl.Series:
    """Return `values` at `rows`, with '' for -1."""
    return pl.concat([pl.Series(values.name, [""]), values], rechunk=True).gather((rows + 1).astype(np.uint32))


def _fill_origin_from_trace(tree: SpanTree, values: pl.Series, origin: Array) -> Array:
    """Fill each missing `origin` from another span of its trace, if all origins in the trace have one value."""
    has_origin = origin >= 0
    if has_origin.all() or not has_origin.any():
        return origin
    sample = np.full(len(origin), -1)
    sample[tree.trace[has_origin]] = origin[has_origin]
    rows = np.flatnonzero(has_origin & (origin != sample[tree.trace]))
    differs = (values.gather(origin[rows]) != values.gather(sample[tree.trace[rows]])).to_numpy()
    conflicting_rows = rows[differs]
    sample[tree.trace[conflicting_rows]] = -1
    return np.where(has_origin, origin, sample[tree.trace])


def _inherit_name_and_version(tree: SpanTree, spans: pl.DataFrame, column: str) -> dict[str, pl.Series]:
    """Return the nearest name, and the nearest version unless it belongs to another name."""
    names, versions = spans[f"own_{column}"], spans[f"own_{column}_version"]
    if (has_name := _mask_non_empty(names)).any():
        names = _gather_or_empty(names, tree.find_nearest(has_name))
    if (has_version := _mask_non_empty(versions)).any():
        origin = tree.find_nearest(has_version)
        owner = _gather_or_empty(names, origin)
        versions = _gather_or_empty(versions, np.where(((owner == names) | (owner == "")).to_numpy(), origin, -1))
    return {column: names, f"{column}_version": versions}
