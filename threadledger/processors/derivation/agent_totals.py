"""Subtracts the usage of an agent's calls from its total. The calls may be in any trace of its thread."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from threadledger.processors.derivation.duplicate_rules import MAX_TOLERANCE_NS, MILLISECOND_NS
from threadledger.processors.derivation.span_tree import SpanTree
from threadledger.processors.dialects.base import EMBED, TOOL
from threadledger.processors.dialects.fields import TOKEN_FIELDS
from threadledger.records.arrays import Array

_THREAD = ["tenant", "thread_id"]
_MODEL_AFFIXES = r"^.*/|[-@]2\d{3}-?\d\d-?\d\d$|-latest$"  # a gateway's prefix, and a snapshot's suffix
_PARENT_COUNT_BY_SUBCOUNT = {
    **dict.fromkeys(("cached_input_tokens", "cache_write_tokens", "input_audio_tokens"), "input_tokens"),
    "cache_write_1h_tokens": "cache_write_tokens",
    **dict.fromkeys(("reasoning_tokens", "output_audio_tokens"), "output_tokens"),
}


@dataclass(frozen=True)
class DetachedCalls:
    """Each array has one entry for each span."""

    first_call: Array  # for a total, the row of the first call that it includes, else -1
    first_call_without_usage: Array
    included_usage: Array  # for a total, the part of each token count that those calls report


def subtract_calls(
    spans: pl.DataFrame,
    tree: SpanTree,
    usage: dict[str, Array],
    calls: Array,
    is_total: Array,
    canonical_rows: Array,
    total_part: Array,
) -> tuple[dict[str, Array], Array, Array, Array]:
    """Reduce each total whose calls report only a part of it to the remainder.

    Return new `usage` and `total_part`, each total's first call without usage in another trace (or -1), and a mask
    of the totals that were reduced.
    """
    has_usage = (usage["input_tokens"] > 0) | (usage["output_tokens"] > 0)
    enclosing_total = tree.find_nearest_ancestor(is_total)
    is_tool = (spans["own_operation"] == TOOL).to_numpy()
    is_direct = (spans["own_operation"] != EMBED).to_numpy() & (
        tree.find_nearest_ancestor(is_total | is_tool) == enclosing_total
    )
    is_counted_call = calls & (canonical_rows < 0) & (total_part < 0) & (has_usage | ~spans["error"].to_numpy())
    is_unmatched = is_total & (total_part < 0)
    # A successful call without usage shows that the calls below a total do not report all of it.
    is_partial = np.zeros(len(spans), bool)
    is_partial[enclosing_total[is_counted_call & is_direct & ~has_usage & (enclosing_total >= 0)]] = True
    is_partial &= (total_part >= 0) & is_direct[total_part] & (enclosing_total[total_part] == np.arange(len(spans)))
    is_partial[enclosing_total[is_total & (enclosing_total >= 0)]] = False
    if not (is_unmatched.any() or is_partial.any()):
        return usage, total_part, np.full(len(spans), -1), is_partial

    names = [
        "input_tokens",
        "output_tokens",
        *(name for name in TOKEN_FIELDS if name not in ("input_tokens", "output_tokens")),
    ]
    counts = np.column_stack([usage[name] for name in names])
    canonical = np.where(canonical_rows >= 0, canonical_rows, np.arange(len(spans)))
    is_detached = is_counted_call.copy()
    is_detached[canonical[enclosing_total >= 0]] = False
    is_detached[total_part[is_total & (total_part >= 0)]] = False
    detached = _match_detached_calls(spans, tree.trace, counts, is_unmatched | is_partial, is_detached, is_direct)
    included = detached.included_usage
    child_rows = np.flatnonzero(
        calls & is_direct & (total_part < 0) & (enclosing_total >= 0) & is_partial[enclosing_total]
    )
    totals, parts = np.unique([enclosing_total[child_rows], canonical[child_rows]], axis=1)
    np.add.at(included, totals, counts[parts])

    is_reduced = is_partial | (detached.first_call >= 0)
    counts = np.maximum(counts - included, 0)
    is_remainder = is_reduced & counts[:, :2].any(1)
    total_part = np.where(is_remainder, -1, np.where(is_unmatched, detached.first_call, total_part))
    remainders = dict(zip(names, counts.T, strict=True))
    for part, parent_count in _PARENT_COUNT_BY_SUBCOUNT.items():
        remainders[part] = np.where(
            is_remainder, np.minimum(remainders[part], remainders[parent_count]), remainders[part]
        )
    return (
        {name: remainders[name] for name in TOKEN_FIELDS},
        total_part,
        detached.first_call_without_usage,
        is_remainder,
    )


def _match_detached_calls(
    spans: pl.DataFrame, trace: Array, usage: Array, is_total: Array, is_call: Array, is_direct: Array
) -> DetachedCalls:
    """Assign calls to the totals in other traces of their thread that were open while they ran.

    `usage` has a row for each span and a column for each token count, input and output first. `is_direct` marks chat
    calls that no tool made: other calls, like those to another model, belong to a total only if they add up to it.
    """
    result = DetachedCalls(np.full(len(spans), -1), np.full(len(spans), -1), np.zeros_like(usage))
    columns = spans.select(*_THREAD, "start", "end", "trace_id", "span_id", "agent", "request_model")
    columns = columns.with_columns(trace=pl.Series(trace)).with_row_index("row")
    totals = columns.filter(is_total)
    calls = columns.filter(is_call).join(totals, _THREAD, "semi").sort("start", "trace_id", "span_id")
    if calls.is_empty():
        return result
    start, end = spans["start"].to_numpy(), spans["end"].to_numpy()
    tolerance_ns = np.minimum(MAX_TOLERANCE_NS, (end - start) // 10) + MILLISECOND_NS
    agent = _encode_labels(spans["agent"])
    model = _encode_labels(spans["request_model"].str.replace_all(_MODEL_AFFIXES, ""))
    by_thread = calls.group_by(_THREAD).agg("row", "start").iter_rows()
    thread_calls = {(tenant, thread): (np.array(rows), np.array(starts)) for tenant, thread, rows, starts in by_thread}
    totals = totals.join(calls, _THREAD, "semi").sort("end", "start", "trace_id", "span_id")
    unassigned = usage.copy()

    def find_calls(tenant: str, thread_id: str, total: int) -> Array:
        rows, starts = thread_calls[tenant, thread_id]
        first = np.searchsorted(starts, start[total] - MAX_TOLERANCE_NS - MILLISECOND_NS)
        rows = rows[first : np.searchsorted(starts, end[total], "right")]
        is_inside = (start[rows] + tolerance_ns[rows] >= start[total]) & (end[rows] - tolerance_ns[rows] <= end[total])
        return np.asarray(rows[is_inside & (trace[rows] != trace[total]) & _is_compatible(agent, rows, total)])

    def assign_calls(rows: Array, total: int) -> None:
        assigned = np.diff(np.minimum(unassigned[rows].cumsum(0), usage[total]), axis=0, prepend=0)
        unassigned[rows] -= assigned
        result.included_usage[total] = assigned.sum(0)
        if assigned.any():
            result.first_call[total] = rows[assigned.any(1).argmax()]

    # Exact sums are assigned first, so that their calls are not assigned to a concurrent total.
    inexact = []
    for tenant, thread_id, total in totals.select(*_THREAD, "row").iter_rows():
        rows = find_calls(tenant, thread_id, total)
        if (unassigned[rows, :2].sum(0) == usage[total, :2]).all():
            assign_calls(rows, total)
        else:
            inexact.append((tenant, thread_id, total))
    for tenant, thread_id, total in inexact:
        rows = find_calls(tenant, thread_id, total)
        rows = rows[is_direct[rows] & _is_compatible(model, rows, total)]
        if len(without_usage := rows[~usage[rows, :2].any(1)]):
            result.first_call_without_usage[total] = without_usage[0]
        assign_calls(rows[(unassigned[rows, :2] <= usage[total, :2]).all(1)], total)
    return result


def _encode_labels(labels: pl.Series) -> Array:
    """Return an integer code for each of `labels`. Equal labels have equal codes, and '' has 0."""
    return np.asarray(labels.hash().to_numpy() * (labels != "").to_numpy())


def _is_compatible(codes: Array, rows: Array, total: int) -> Array:
    return np.asarray((codes[rows] == codes[total]) | (codes[rows] == 0) | (codes[total] == 0))
