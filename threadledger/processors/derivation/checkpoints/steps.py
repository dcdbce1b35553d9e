"""The checkpoint steps of derivation. Only threads with checkpoint events are processed outside polars."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import orjson
import polars as pl

from threadledger.common.timestamps import MAX_TIMESTAMP_NS
from threadledger.processors import dialects
from threadledger.processors.derivation.checkpoints import event_parser, pauses, tree
from threadledger.processors.derivation.checkpoints.event_parser import Checkpoint, CheckpointHistory, ThreadKey
from threadledger.processors.derivation.checkpoints.joins import Joiner, SpanEvidence
from threadledger.processors.derivation.checkpoints.pauses import PauseReview, TraceRun
from threadledger.processors.derivation.schema import (
    COUNT,
    FLAG,
    ID,
    LABEL,
    LABELS,
    TEXT,
    THREAD,
    TIME,
    Columns,
    Table,
    build_empty_frame,
)
from threadledger.processors.derivation.span_tree import SpanTree
from threadledger.records.batch import Batch

FIELD_COLUMNS: Columns = {"own_checkpoint_ns": TEXT, "own_checkpoint_id": TEXT, "own_task_id": TEXT, "own_node": LABEL}
DERIVED_COLUMNS: Columns = {
    "checkpoint_ns": TEXT,
    "checkpoint_id": TEXT,
    "next_checkpoint_id": TEXT,
    "task_id": TEXT,
    "node": LABEL,
    "joined_by": LABEL,
}
TABLE = Table(
    "checkpoints",
    {
        **dict.fromkeys(("checkpoint_ns", "checkpoint_id", "parent_id"), TEXT),
        **dict.fromkeys(("caller_ns", "caller_id", "caller_task_id"), TEXT),
        "step": COUNT,
        "source": LABEL,
        "time": TIME,
        "changed": LABELS,
        "digest": TEXT,
        "size": COUNT,
        "channels": TEXT,
        "unreadable": LABEL,
        "nodes": LABELS,
        "tasks": TEXT,
        "pauses": TEXT,
        "state": LABEL,
        "branch": TEXT,
        "abandoned": FLAG,
        "has_values": FLAG,
        "log_id": LABEL,
        "seq": ID,
    },
    key=("checkpoint_ns", "checkpoint_id"),
)
_REVIEW_TYPES = {"position": COUNT, "paused_at": TIME, "decided_at": TIME, "log_id": LABEL, "seq": ID}
_REVIEW_TYPES |= dict.fromkeys(("open", "estimated", "gated"), FLAG)
REVIEW_COLUMNS: Columns = {**THREAD, **{name: _REVIEW_TYPES.get(name, TEXT) for name in PauseReview.__slots__}}

KEY = list(THREAD)
_MODEL_OPERATIONS = ["chat", "generate_content", "text_completion"]
_LAST_TASK_PATTERN = r"(?:^|\|)([^|:]+):([^|:]+)(?:\|\d+)?$"  # of `node:task|node:task`


def add_checkpoint_fields(spans: pl.DataFrame, batch: Batch) -> pl.DataFrame:
    """Add `FIELD_COLUMNS`. The `checkpoint_id` in LangGraph's metadata is the caller's, so it is not read."""
    task_keys = dialects.build_metadata_keys("langgraph_checkpoint_ns")
    if batch.keys.isdisjoint((*task_keys, event_parser.CHECKPOINT_ID, event_parser.TASK_ID)):
        return spans.with_columns(**{name: column.default_literal for name, column in FIELD_COLUMNS.items()})
    attributes = pl.DataFrame(
        {
            "path": batch.get_text(*task_keys),
            "ns": batch.get_text(event_parser.NAMESPACE),
            "id": batch.get_text(event_parser.CHECKPOINT_ID),
            "task": batch.get_text(event_parser.TASK_ID),
            "node": batch.get_text(event_parser.NODE),
        }
    )
    node, task = (pl.col("path").str.extract(_LAST_TASK_PATTERN, group) for group in (1, 2))
    # A node's span starts before its task, so inside a subgraph its attributes name the enclosing task.
    is_same_task = task.is_null() | (task == pl.col("task"))
    fields = attributes.select(
        own_checkpoint_ns=pl.when(is_same_task).then("ns"),
        own_checkpoint_id=pl.when(is_same_task).then("id"),
        own_task_id=pl.coalesce(task, "task"),
        own_node=pl.coalesce(node, "node"),
    )
    return spans.with_columns(fields.fill_null("").get_columns())


def join_checkpoints(spans: pl.DataFrame, events: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    histories = tree.build_histories(events) if has_events(events, event_parser.NAMES) else {}
    has_checkpoint_id = pl.col("own_checkpoint_id") != ""
    spans = spans.with_columns(
        checkpoint_ns="own_checkpoint_ns",
        checkpoint_id="own_checkpoint_id",
        next_checkpoint_id=TEXT.default_literal,
        task_id="own_task_id",
        node="own_node",
        joined_by=LABEL.default_literal,
    )
    has_any_checkpoint_id = (spans["own_checkpoint_id"] != "").any()
    if not histories and not has_any_checkpoint_id:
        return spans, TABLE.build_empty_frame()
    for key in spans.filter(has_checkpoint_id).select(KEY).unique().iter_rows():
        histories.setdefault(key, CheckpointHistory())
    runs = _group_runs_by_thread(spans, [key for key, history in histories.items() if history.resumes])
    rows = [row for key, history in histories.items() for row in _iter_checkpoint_rows(key, history, runs[key])]
    return _add_join_columns(spans, histories), _build_frame(rows, {**THREAD, **TABLE.columns})


def build_review_rows(spans: pl.DataFrame, events: pl.DataFrame, *, include_gated: bool = False) -> pl.DataFrame:
    """Return one row for each action under human review, and for each pause without an action."""
    if not has_events(events, [event_parser.PAUSED, event_parser.RESUMED]):
        return build_empty_frame(REVIEW_COLUMNS)
    paused_threads = (
        events.filter(pl.col("name").is_in([event_parser.PAUSED, event_parser.RESUMED])).select(KEY).unique()
    )
    histories = tree.build_histories(events.join(paused_threads, on=KEY, how="semi"))
    runs = _group_runs_by_thread(spans, histories)
    rows = [
        (*key, *(getattr(review, name) for name in PauseReview.__slots__))
        for key, history in histories.items()
        for review in pauses.pair_pauses(history, runs[key])
        if include_gated or not review.gated
    ]
    return _build_frame(rows, REVIEW_COLUMNS)


def has_events(events: pl.DataFrame, names: list[str]) -> bool:
    return bool(events.height) and events["name"].is_in(names).any()


def _build_frame(rows: list[tuple[Any, ...]], columns: Columns) -> pl.DataFrame:
    """Build a frame from `rows`. List values are JSON text, which polars parses much faster than Python lists."""
    list_dtypes = {name: column.dtype for name, column in columns.items() if column is LABELS}
    schema = {name: pl.String() if name in list_dtypes else column.dtype for name, column in columns.items()}
    frame = pl.DataFrame(rows, schema=schema, orient="row")
    return frame.with_columns(pl.col(name).str.json_decode(dtype) for name, dtype in list_dtypes.items())


def _filter_by_threads(spans: pl.DataFrame, threads: Iterable[ThreadKey]) -> pl.DataFrame:
    return spans.join(_build_frame(list(threads), THREAD), on=KEY, how="semi")


def _group_runs_by_thread(spans: pl.DataFrame, threads: Iterable[ThreadKey]) -> dict[ThreadKey, list[TraceRun]]:
    runs: dict[ThreadKey, list[TraceRun]] = defaultdict(list)
    if threads:
        thread_spans = _filter_by_threads(spans.select(*KEY, "trace_id", "start", "end", "own_task_id"), threads)
        traces = thread_spans.group_by(*KEY, "trace_id").agg(
            pl.min("start"), pl.max("end"), pl.col("own_task_id").unique()
        )
        for tenant, thread_id, _, start, end, tasks in traces.iter_rows():
            runs[tenant, thread_id].append((start, end, tasks))
    return runs


def _add_join_columns(spans: pl.DataFrame, histories: dict[ThreadKey, CheckpointHistory]) -> pl.DataFrame:
    evidence = spans.with_columns(
        is_tool=pl.col("operation") == "execute_tool", is_model=pl.col("operation").is_in(_MODEL_OPERATIONS)
    )
    ids = ("trace_id", "span_id", "parent_span_id")
    evidence = _filter_by_threads(evidence.select(*KEY, *ids, *SpanEvidence._fields).with_row_index("row"), histories)
    if not evidence.height:
        return spans
    by_thread = {key: Joiner(histories[key]) for key in evidence.select(KEY).unique().iter_rows()}
    joiners = [by_thread[key] for key in evidence.select(KEY).iter_rows()]
    span_evidence = [SpanEvidence._make(row) for row in evidence.select(SpanEvidence._fields).iter_rows()]
    direct = [joiner.join_directly(span) for joiner, span in zip(joiners, span_evidence, strict=True)]
    nearest = SpanTree.from_spans(evidence).find_nearest(np.array([join is not None for join in direct])).tolist()
    joins = [
        direct_join
        or joiner.join_through_parent(
            span, direct[ancestor_row] if ancestor_row >= 0 and joiners[ancestor_row] is joiner else None
        )
        for direct_join, joiner, span, ancestor_row in zip(direct, joiners, span_evidence, nearest, strict=True)
    ]
    join_rows = _build_frame([tuple(join) for join in joins], DERIVED_COLUMNS).with_columns(evidence["row"])
    aligned_rows = pl.select(row=pl.int_range(spans.height, dtype=pl.UInt32)).join(
        join_rows, on="row", how="left", maintain_order="left"
    )
    return spans.with_columns(pl.coalesce(aligned_rows[name], pl.col(name)).alias(name) for name in DERIVED_COLUMNS)


def _to_json(value: object) -> str:
    return orjson.dumps(value).decode()


def _iter_checkpoint_rows(
    key: ThreadKey, history: CheckpointHistory, runs: list[TraceRun]
) -> Iterator[tuple[Any, ...]]:
    reviews_by_address: dict[event_parser.Address, list[PauseReview]] = defaultdict(list)
    for review in pauses.pair_pauses(history, runs) if history.pauses or history.resumes else []:
        reviews_by_address[review.checkpoint_ns, review.checkpoint_id].append(review)
    waiting = {
        caller
        for address in reviews_by_address
        for caller in _iter_waiting_checkpoints(history, address, reviews_by_address[address])
    }
    for address, checkpoint in history.checkpoints.items():
        event, caller = checkpoint.event, checkpoint.caller
        tasks = sorted(checkpoint.tasks.values(), key=lambda task: (task.node, task.id))
        task_rows = [
            {
                "id": task.id,
                "node": task.node,
                "status": task.status,
                "error": task.error,
                "tool_call_ids": task.tool_call_ids,
            }
            for task in tasks
        ]
        yield (
            *key,
            *address,
            checkpoint.parent_id,
            caller.ns if caller else "",
            event.get_text("threadledger.checkpoint.caller_id"),
            checkpoint.ns.removeprefix(caller.ns).partition(":")[2].partition("|")[0] if caller else "",
            checkpoint.step,
            checkpoint.source,
            checkpoint.time,
            _to_json(event.get_texts("threadledger.checkpoint.changed")),
            event.get_text("threadledger.checkpoint.digest"),
            event.get_count("threadledger.checkpoint.size"),
            _to_json(event.get_list("threadledger.checkpoint.channels")),
            event.get_text("threadledger.checkpoint.unreadable"),
            _to_json(list(dict.fromkeys(task.node for task in tasks if task.node))),
            _to_json(task_rows),
            _to_json(reviews_by_address.get(address, [])),
            "waiting" if checkpoint in waiting else _get_step_state(checkpoint),
            checkpoint.branch,
            checkpoint.abandoned,
            event.get_flag("threadledger.checkpoint.has_values"),
            event.log_id,
            event.seq,
        )


def _iter_waiting_checkpoints(
    history: CheckpointHistory, address: event_parser.Address, reviews: list[PauseReview]
) -> Iterator[Checkpoint]:
    checkpoint = history.checkpoints.get(address) if any(review.open for review in reviews) else None
    while checkpoint:
        yield checkpoint
        checkpoint = checkpoint.caller


def _get_step_state(checkpoint: Checkpoint) -> str:
    """Return the state of the step that starts at `checkpoint`, or '' if the client reported no tasks."""
    if any(task.status == "failed" for task in checkpoint.tasks.values()):
        return "failed"
    if checkpoint.open_until_ns < MAX_TIMESTAMP_NS:
        return "finished"
    if "threadledger.checkpoint.tasks" not in checkpoint.event.data:
        return ""
    return "running" if checkpoint.tasks else "finished"
