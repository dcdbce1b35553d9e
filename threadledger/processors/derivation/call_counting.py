"""Counts each model call and each tool execution once, however many spans report it."""

from itertools import chain

import numpy as np
import polars as pl

from threadledger.processors.derivation import span_fields, thread_assignment
from threadledger.processors.derivation.agent_totals import subtract_calls
from threadledger.processors.derivation.deduplication import Deduplicator
from threadledger.processors.derivation.schema import COUNT, FLAG, ID, LABEL, MONEY, TEXT, Columns
from threadledger.processors.derivation.span_tree import CACHE_COLUMNS, SpanTree, resolve_pointers
from threadledger.processors.dialects.base import AGENT, EMBED, RETRIEVAL, TOOL, WORKFLOW
from threadledger.processors.dialects.fields import TOKEN_FIELDS
from threadledger.records.arrays import Array

REPEATED_TOOL = "repeat_tool_report"

DERIVED_COLUMNS: Columns = {
    "operation": LABEL,
    "provider": LABEL,
    "model": LABEL,
    "service_tier": LABEL,
    "reported_cost": MONEY,
    "has_reported_cost": FLAG,
    "counted": FLAG,
    "counted_in": ID,
    "counted_in_trace": TEXT,  # hex; set only if `counted_in` is in another trace
    "model_calls": COUNT,
    "tool_calls": COUNT,
    **dict.fromkeys(TOKEN_FIELDS, COUNT),
}

_DESCRIPTIONS = ["response_model", "request_model", "own_provider", "own_service_tier", "own_cost"]


def count_calls(spans: pl.DataFrame) -> pl.DataFrame:
    """Add `DERIVED_COLUMNS`. `counted_in` is set on a span whose usage or execution is counted in another span."""
    tree = SpanTree.from_spans(spans)
    spans = spans.drop(CACHE_COLUMNS, strict=False)
    operation = spans["own_operation"]
    is_call, is_tool = operation.is_in(span_fields.MODEL_OPERATIONS).to_numpy(), (operation == TOOL).to_numpy()
    usage = {name: spans[f"own_{name}"].to_numpy() for name in TOKEN_FIELDS}
    has_usage = (usage["input_tokens"] > 0) | (usage["output_tokens"] > 0)

    # A streaming model span encloses the tools and agents that it starts, but their calls are separate calls.
    enclosing = tree.find_nearest_ancestor(is_call | is_tool | operation.is_in([AGENT, WORKFLOW, RETRIEVAL]).to_numpy())
    deduplicator = Deduplicator(spans, tree)
    deduplicator.match_calls(is_call, enclosing)
    deduplicator.match_tools(is_tool, enclosing)
    groups = list(deduplicator.iter_groups())
    canonical, merged_fields = _select_canonical_spans(spans, tree, groups)

    total_part = _find_total_parts(spans, tree, usage, is_call, is_tool, has_usage, enclosing, canonical)
    if groups:
        usage = {
            name: spans[f"own_{name}"]
            .clone()
            .scatter(merged_fields["canonical_row"], merged_fields[f"own_{name}"])
            .to_numpy()
            for name in TOKEN_FIELDS
        }
    described_by, is_remainder = np.full(len(spans), -1), np.zeros(len(spans), bool)
    if (is_total := has_usage & ~is_call).any():
        usage, total_part, described_by, is_remainder = subtract_calls(
            spans, tree, usage, is_call, is_total, canonical, total_part
        )
    is_canonical = (canonical < 0) & (total_part < 0)
    counted = is_canonical & (is_call | has_usage)
    # Usage that only an agent reports counts as one call, unless its calls are present without usage.
    is_agent_only = counted & ~is_call
    descendant_call = _find_first_member(
        spans, np.where(is_call & ~has_usage, tree.find_nearest_ancestor(is_agent_only), -1)
    )
    described_by = np.where(descendant_call >= 0, descendant_call, np.where(is_agent_only, described_by, -1))
    model_calls = counted & (described_by < 0)

    spans = thread_assignment.join_threads(spans, tree, canonical)
    descriptions = _merge_descriptions(spans, merged_fields, described_by)
    if is_remainder.any():  # the reported cost applies to the unreduced total
        descriptions = descriptions.with_columns(descriptions["own_cost"].clone().set(pl.Series(is_remainder), ""))
    call_columns = span_fields.add_call_columns(descriptions)
    counted_in_rows = np.where(
        is_canonical,
        -1,
        resolve_pointers(
            np.where(is_canonical, np.arange(len(spans)), np.where(canonical >= 0, canonical, total_part))
        ),
    )
    duplicate_tool_rows = np.flatnonzero(is_tool & (canonical >= 0))
    return spans.with_columns(
        *call_columns["provider", "model", "service_tier", "reported_cost", "has_reported_cost"],
        *(pl.Series(name, counts * counted) for name, counts in usage.items()),
        operation=operation.clone().scatter(duplicate_tool_rows, REPEATED_TOOL)
        if len(duplicate_tool_rows)
        else operation,
        counted=pl.Series(counted),
        model_calls=pl.Series(model_calls.astype(np.int64)),
        tool_calls=pl.Series((is_tool & (canonical < 0)).astype(np.int64)),
        **_build_counted_in_columns(spans, tree, counted_in_rows),
    )


def _select_canonical_spans(spans: pl.DataFrame, tree: SpanTree, groups: list[list[int]]) -> tuple[Array, pl.DataFrame]:
    """Return each duplicate's canonical row (else -1), and the merged fields of each group.

    The canonical span is the one with a thread id, else the outermost.
    """
    canonical = np.full(len(spans), -1)
    if not groups:
        return canonical, pl.DataFrame()
    rows = np.fromiter(chain.from_iterable(groups), np.int64)
    group = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    group_by_row = np.full(len(spans), -1)
    group_by_row[rows] = group
    ancestors = tree.find_nearest_ancestor(group_by_row >= 0)[rows]
    counts = [f"own_{name}" for name in TOKEN_FIELDS]
    observations = spans["thread_source", "start", "end", "trace_id", "span_id", *counts, *_DESCRIPTIONS][
        rows
    ].with_columns(
        row=pl.Series(rows),
        group=pl.Series(group),
        unnamed=pl.col("thread_source") == thread_assignment.UNNAMED,
        inside=pl.Series((ancestors >= 0) & (group_by_row[ancestors] == group)),
        negative_duration=pl.col("start") - pl.col("end"),
    )
    observations = observations.sort("group", "unnamed", "inside", "negative_duration", "start", "trace_id", "span_id")
    merged_fields = observations.group_by("group", maintain_order=True).agg(
        *(pl.col(name).filter(pl.col(name) > 0).first().fill_null(0) for name in counts),
        *(pl.col(name).filter(pl.col(name) != "").first().fill_null("") for name in _DESCRIPTIONS),
        canonical_row=pl.col("row").first(),
        max_input=pl.col("own_input_tokens").max(),
        max_output=pl.col("own_output_tokens").max(),
        has_cache=(pl.col("own_cached_input_tokens") + pl.col("own_cache_write_tokens")).first() > 0,
        has_reasoning=pl.col("own_reasoning_tokens").first() > 0,
    )
    # A span without cache or reasoning counts may also exclude them from its totals.
    cache = pl.col("own_cached_input_tokens") + pl.col("own_cache_write_tokens")
    reasoning = pl.col("own_reasoning_tokens")
    input_tokens = pl.when(~pl.col("has_cache") & (cache > 0)).then("max_input").otherwise("own_input_tokens")
    output_tokens = (
        pl.when(~pl.col("has_reasoning") & (reasoning > 0)).then("max_output").otherwise("own_output_tokens")
    )
    merged_fields = merged_fields.with_columns(
        own_input_tokens=pl.when(input_tokens < cache)
        .then(pl.max_horizontal("max_input", cache))
        .otherwise(input_tokens),
        own_output_tokens=output_tokens,
    )
    canonical[rows] = merged_fields["canonical_row"].to_numpy()[group]
    canonical[merged_fields["canonical_row"].to_numpy()] = -1
    return canonical, merged_fields


def _find_total_parts(
    spans: pl.DataFrame,
    tree: SpanTree,
    usage: dict[str, Array],
    is_call: Array,
    is_tool: Array,
    has_usage: Array,
    enclosing: Array,
    canonical: Array,
) -> Array:
    """Return, for each span whose usage is a total of other spans, the row of one of them; else -1."""
    is_total = has_usage & ~is_call
    enclosing_total = tree.find_nearest_ancestor(is_total)
    # An agent's total covers its direct chat calls. It may exclude embeddings and the calls that its tools make.
    under_tool = tree.find_nearest_ancestor(is_total | is_tool) != enclosing_total
    is_embedding = (spans["own_operation"] == EMBED).to_numpy()
    total_part = _find_first_member(spans, np.where(has_usage & ~under_tool & ~is_embedding, enclosing_total, -1))

    # Such calls, and nested calls such as embedding batches, are parts of a total only if their sum equals it.
    in_call = is_call & (enclosing >= 0) & is_call[enclosing]
    parent_total = np.where(has_usage & (canonical < 0), np.where(in_call, enclosing, enclosing_total), -1)
    # A span that has a response id, or that duplicates a nested span, is a call and not a total.
    is_single_call = is_call & (spans["response_id"] != "").to_numpy()
    is_single_call[enclosing[in_call & has_usage & (canonical >= 0)]] = True
    parent_total[is_single_call[parent_total]] = -1
    parts = np.flatnonzero((parent_total >= 0) & (total_part[parent_total] < 0))
    if len(parts):
        has_equal_sum = np.ones(len(spans), bool)
        for counts in (usage["input_tokens"], usage["output_tokens"]):
            has_equal_sum &= np.bincount(parent_total[parts], counts[parts], len(spans)) == counts
        parent_total = np.where((parent_total >= 0) & has_equal_sum[parent_total], parent_total, -1)
        total_part = np.where(total_part < 0, _find_first_member(spans, parent_total), total_part)

    if (is_unmatched := is_total & (total_part < 0)).any():
        _match_orphan_calls(spans, tree, is_unmatched, has_usage & is_call & (enclosing_total < 0), total_part)
    return total_part


def _match_orphan_calls(
    spans: pl.DataFrame, tree: SpanTree, is_unmatched: Array, is_orphan: Array, total_part: Array
) -> None:
    """Assign each call with a missing ancestor to a total in its trace that was open when it started."""
    missing_parent = spans["parent_span_id"].to_numpy()[tree.find_roots()]
    is_orphan = is_orphan & (missing_parent != 0)
    if not is_orphan.any():
        return
    times = spans["start", "end", "span_id"].with_columns(trace=pl.Series(tree.trace), gap=pl.Series(missing_parent))
    totals, orphans = (
        times.with_row_index("row").filter(mask).sort("start", "span_id") for mask in (is_unmatched, is_orphan)
    )
    pairs = totals.join_asof(
        orphans, on="start", by="trace", strategy="forward", coalesce=False, check_sortedness=False
    )
    pairs = pairs.filter(pl.col("start_right") <= pl.col("end"), pl.col("gap") != pl.col("gap_right"))
    total_part[pairs["row"].to_numpy()] = pairs["row_right"].to_numpy()


def _find_first_member(spans: pl.DataFrame, owner: Array) -> Array:
    """Return, for each span, the earliest span whose entry in `owner` points at it, or -1."""
    rows = np.flatnonzero(owner >= 0)
    for name in ("start", "span_id"):
        values = spans[name].to_numpy()[rows]
        minimums = np.full(len(spans), np.iinfo(values.dtype).max, values.dtype)
        owners = owner[rows]
        np.minimum.at(minimums, owners, values)
        rows = rows[values == minimums[owners]]
    first = np.full(len(spans), -1)
    first[owner[rows]] = rows
    return first


def _merge_descriptions(spans: pl.DataFrame, merged_fields: pl.DataFrame, described_by: Array) -> pl.DataFrame:
    """Return the call's descriptive columns, with empty values filled from its other spans."""
    columns = {name: spans[name].clone() for name in _DESCRIPTIONS}
    rows = np.flatnonzero(described_by >= 0)
    for name, values in columns.items():
        if len(merged_fields):
            values.scatter(merged_fields["canonical_row"], merged_fields[name])
        if len(rows):
            current_values = values.gather(rows)
            values.scatter(rows, current_values.zip_with(current_values != "", values.gather(described_by[rows])))
    return pl.DataFrame(columns).with_columns(spans["own_operation"])


def _build_counted_in_columns(spans: pl.DataFrame, tree: SpanTree, counted_in_rows: Array) -> dict[str, pl.Series]:
    cross_trace_rows = np.flatnonzero((counted_in_rows >= 0) & (tree.trace[counted_in_rows] != tree.trace))
    traces = pl.Series([""]).new_from_index(0, len(spans))
    if len(cross_trace_rows):
        traces.scatter(cross_trace_rows, spans["trace_id"].gather(counted_in_rows[cross_trace_rows]).bin.encode("hex"))
    return {
        "counted_in": pl.Series(spans["span_id"].to_numpy()[counted_in_rows] * (counted_in_rows >= 0)),
        "counted_in_trace": traces,
    }
