"""Splits oversized threads into volumes, and merges the totals of a thread's volumes."""

import numpy as np
import polars as pl

from threadledger.errors import ConflictError
from threadledger.processors.derivation import aggregates, base_columns
from threadledger.processors.derivation.aggregates import KEY
from threadledger.processors.derivation.derive import COLUMNS, Frames, count_records
from threadledger.processors.derivation.events import SPAN
from threadledger.processors.derivation.proposal_state import THREAD_DEADLINES
from threadledger.processors.derivation.schema import conform_frame
from threadledger.processors.derivation.span_tree import SpanTree, resolve_pointers
from threadledger.records.arrays import Array
from threadledger.records.batch import EMPTY_TRACE_ID
from threadledger.records.record import Kind

MAX_THREAD_RECORDS = 100_000  # per derivation, and spans per complete read
VOLUME_RECORDS = 25_000

RECORD_COUNT = pl.col("spans") + pl.col("events")
"""The approximate number of records for a row of `threads`."""
PROPOSAL_ID = pl.when(pl.col("kind") == Kind.ATTESTED).then("data").str.json_path_match("$.proposal_id")
"""The proposal id of a gate event, which is the `approval_id` of the action."""

_TRACE = ["tenant", "trace_id"]
_LOCATION_COLUMNS = [*KEY, *base_columns.POINTER]


def check_span_limit(span_count: int) -> None:
    if span_count > MAX_THREAD_RECORDS:
        raise ConflictError(
            f"this thread has more than {MAX_THREAD_RECORDS:,} spans, the limit for reading a complete thread."
            " Its totals, span list, span provenance and export remain available"
        )


def find_oversized_groups(frames: Frames) -> list[pl.DataFrame]:
    """Return each group of threads, connected by shared traces, with more than `MAX_THREAD_RECORDS` records."""
    if count_records(frames) <= MAX_THREAD_RECORDS:
        return []
    threads = frames["threads"].select(*KEY, records=RECORD_COUNT).with_row_index("row")
    pairs = frames["traces"].join(threads, KEY).select("row", first=pl.col("row").first().over(_TRACE))
    threads = threads.with_columns(group=_merge_groups(np.arange(threads.height), pairs))
    return [
        group[KEY]
        for group in threads.filter(pl.sum("records").over("group") > MAX_THREAD_RECORDS).partition_by("group")
    ]


def split_into_volumes(frames: Frames, threads: pl.DataFrame) -> list[pl.DataFrame]:
    """Return pointers to the older records of `threads`, one frame per volume. The newest volume stays open."""
    columns = [*_LOCATION_COLUMNS, "parent_span_id", "counted_in", "counted_in_trace", "approval_id"]
    spans = frames["spans"][columns].with_columns(
        tree_size=SpanTree.from_spans(frames["spans"]).compute_subtree_sizes(), is_span=True
    )
    events = frames["events"].select(
        *_LOCATION_COLUMNS, is_span_event=pl.col("kind") == Kind.SPAN, approval_id=PROPOSAL_ID
    )
    rows = pl.concat([spans, events], how="diagonal").sort(base_columns.ARRIVAL_ORDER).with_row_index("row")
    rows = rows.with_columns(unit=_assign_units(rows))
    rows = rows.join(rows.join(threads, KEY, "semi"), "unit", "semi").sort(pl.col("row").max().over("unit"))

    # An approval without a decision or an action sorts as newest, up to half a volume.
    open_approvals = frames["approvals"].filter((pl.col("state") == "pending") | (pl.col("span_id") == 0))
    units = rows.join(rows.join(open_approvals, ["log_id", "seq"], "semi"), "unit", "semi", maintain_order="left")[
        "unit"
    ]
    is_deferred = pl.col("unit").is_in(units.tail(VOLUME_RECORDS // 2).implode())
    rows = rows.sort(is_deferred, maintain_order=True).with_row_index("sort_index")
    rows = rows.with_columns(number=pl.col("sort_index").min().over("unit") // VOLUME_RECORDS)
    return rows.filter(pl.col("number") < rows.height // VOLUME_RECORDS - 1).partition_by("number")


def _assign_units(rows: pl.DataFrame) -> Array:
    """Number the indivisible units: a span with its resends and duplicates.

    Where the result fits in a volume, a unit also includes the span's gate approval, log records, subtree, trace and
    thread.
    """
    by_id = rows.filter("is_span").select(*SPAN, first="row", above="tree_size")

    def pair_by_key(key: list[str], condition: pl.Expr) -> pl.DataFrame:
        return rows.filter(condition).select("row", first=pl.col("row").first().over(key))

    def pair_by_span_id(span_id: str, trace_id: pl.Expr | str = "trace_id") -> pl.DataFrame:
        return rows.select("row", "tenant", trace_id=trace_id, span_id=span_id).join(by_id, SPAN)

    other_trace_id = pl.col("counted_in_trace").replace("", None).str.decode("hex")
    unit = _merge_groups(np.arange(rows.height), pair_by_span_id("counted_in", pl.coalesce(other_trace_id, "trace_id")))
    unit = _merge_groups(unit, pair_by_key(SPAN, pl.col("is_span") | pl.col("is_span_event")))
    for pairs in (
        pair_by_key([*KEY, "approval_id"], pl.col("approval_id") != ""),
        pair_by_span_id("span_id"),
        pair_by_span_id("parent_span_id").filter(pl.col("above") <= VOLUME_RECORDS),
        pair_by_key(_TRACE, pl.col("trace_id") != EMPTY_TRACE_ID),
        pair_by_key(KEY, pl.lit(True)),
    ):
        merged_unit = _merge_groups(unit, pairs)
        unit = np.where(np.bincount(merged_unit)[merged_unit] <= VOLUME_RECORDS, merged_unit, unit)
    return unit


def _merge_groups(group: Array, pairs: pl.DataFrame) -> Array:
    """Merge the groups of each `row` and its `first`. A group's id is its lowest row."""
    group, left, right = group.copy(), pairs["row"].to_numpy(), pairs["first"].to_numpy()
    while (group[left] != group[right]).any():
        np.minimum.at(group, np.maximum(group[left], group[right]), np.minimum(group[left], group[right]))
        group = resolve_pointers(group)
    return group


def merge_thread_rows(volumes: pl.DataFrame) -> pl.DataFrame:
    """Merge the per-volume rows of each thread into one. The latest volume determines `state`."""
    lists = {
        name: pl.col(name).list.explode(empty_as_null=False).unique().sort()
        for name in aggregates.DISTINCT_VALUE_COLUMNS
    }
    rows = (
        volumes.sort("latest", "updated", "volume")
        .group_by(KEY)
        .agg(
            pl.sum(*aggregates.SUMS, *aggregates.COUNTED_TABLES),
            pl.max("opened", "ended", "latest", "updated", "listed", *THREAD_DEADLINES),
            pl.last("state", "rules"),
            started=pl.col("started").replace(0, None).min(),
            volumes=pl.len(),
            **lists,
        )
    )
    by_tool = volumes[[*KEY, "tools", "tool_counts"]].explode("tools", "tool_counts", empty_as_null=False)
    by_tool = by_tool.group_by(*KEY, "tools").sum().sort("tools").group_by(KEY).agg("tools", "tool_counts")
    return conform_frame(rows.join(by_tool, KEY, "left"), COLUMNS["threads"])
