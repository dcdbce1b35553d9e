"""The state of a thread now, and at an earlier time."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

import orjson
import polars as pl

from threadledger.common.timestamps import MAX_TIMESTAMP_NS, datetime_to_ns, ns_to_datetime
from threadledger.processors.derivation import checkpoints, volumes
from threadledger.processors.derivation.proposal_state import get_thread_state
from threadledger.records.batch import format_span_id, format_trace_id
from threadledger.services.checkpoints.models import OpenSpan, ThreadSnapshot, ThreadState
from threadledger.services.checkpoints.tree import Row, ThreadCheckpoints, build_pause, sum_usage
from threadledger.storage.queries.checkpoints import load_events, load_spans


def _find_head(rows: Iterable[Row]) -> Row | None:
    return max(rows, key=lambda row: (-len(row["checkpoint_ns"]), row["time"], row["checkpoint_id"]), default=None)


def _load_frames(thread: ThreadCheckpoints) -> tuple[pl.DataFrame, pl.DataFrame]:
    arguments = thread.client, thread.tenant, thread.thread_id
    return load_spans(*arguments), load_events(*arguments)


def get_current_state(thread: ThreadCheckpoints) -> ThreadState:
    spans, events = _load_frames(thread)
    head = _find_head(thread.rows.values())
    reviews = checkpoints.build_review_rows(spans, events, include_gated=True).filter("open").to_dicts()
    last_activity_ns = max([*spans["end"], *events["time"]], default=0)
    return ThreadState(
        thread_id=thread.thread_id,
        state=thread.state,
        checkpoint=thread.build_checkpoint(head) if head else None,
        waiting_for=[build_pause(review, thread.include_content) for review in reviews if thread.state == "waiting"],
        last_activity=ns_to_datetime(last_activity_ns) if last_activity_ns else None,
    )


def build_snapshot(thread: ThreadCheckpoints, timestamp: datetime) -> ThreadSnapshot:
    """Return the state at `timestamp`, including its entire microsecond, since responses show no nanoseconds."""
    time_ns = max(min(datetime_to_ns(timestamp) + 999, MAX_TIMESTAMP_NS), -1)
    spans, events = _load_frames(thread)
    volumes.check_span_limit(spans.height)
    rows = [row for row in thread.rows.values() if row["time"] <= time_ns]
    head = _find_head(rows)
    newest_by_namespace = {row["checkpoint_ns"]: row for row in rows}
    caller_chains = {
        ns: callers
        for ns, row in newest_by_namespace.items()
        if (callers := thread.list_callers(row)) and callers[-1] is head
    }
    subgraph_heads = {
        ns: newest_by_namespace[ns]
        for ns in caller_chains
        if all(newest_by_namespace.get(row["checkpoint_ns"]) is row for row in caller_chains[ns])
    }
    current_ids = {row["checkpoint_id"] for row in (head, *subgraph_heads.values()) if row}
    ended = spans.filter(pl.col("end") <= time_ns)
    running = spans.filter(pl.col("start") <= time_ns, pl.col("end") > time_ns)
    reviews = checkpoints.build_review_rows(spans, events, include_gated=True).to_dicts()
    waiting = [review for review in reviews if _was_open(review, time_ns, current_ids)]
    states = checkpoints.derive_thread_states(
        ended, _get_historical_head(thread, head), _select_gate_records(events, time_ns)
    )
    state: Any = get_thread_state(states.row(0, named=True), time_ns) if len(states) else "not started"
    if waiting:
        state = "waiting"
    elif running.height and state != "waiting":
        state = "running"
    return ThreadSnapshot(
        thread_id=thread.thread_id,
        time=timestamp,
        state=state,
        checkpoint=thread.load_with_values(head) if head else None,
        subgraphs=[thread.build_checkpoint(row) for row in subgraph_heads.values()],
        checkpoints=len(rows),
        waiting_for=[build_pause(review, thread.include_content) for review in waiting],
        in_progress=[_build_open_span(span) for span in running.iter_rows(named=True)],
        spent=sum_usage(ended.iter_rows(named=True)),
    )


def _was_open(review: Row, time_ns: int, current_ids: set[str]) -> bool:
    if not 0 < review["paused_at"] <= time_ns:
        return False
    return bool(
        review["decided_at"] > time_ns
        if review["decision"]
        else review["open"] or review["checkpoint_id"] in current_ids
    )


def _get_historical_head(thread: ThreadCheckpoints, head: Row | None) -> pl.DataFrame:
    """Return the row of `head`, with the state that it had before the thread advanced."""
    if head is None:
        return thread.frame.clear()
    row = thread.frame.filter(checkpoint_ns=head["checkpoint_ns"], checkpoint_id=head["checkpoint_id"])
    is_last = head is _find_head(thread.rows.values())
    if is_last and head["state"] != "waiting":
        return row
    has_pending_tasks = any(task["node"] for task in orjson.loads(head["tasks"]))
    return row.with_columns(state=pl.lit("running" if has_pending_tasks else "finished"))


def _select_gate_records(events: pl.DataFrame, time_ns: int) -> pl.DataFrame:
    return events.filter(pl.col("time") <= time_ns, ~pl.col("name").str.starts_with("gen_ai."))


def _build_open_span(span: Row) -> OpenSpan:
    ids = {"trace_id": format_trace_id(span["trace_id"]), "span_id": format_span_id(span["span_id"])}
    return OpenSpan(**ids, name=span["name"], operation=span["operation"], start=ns_to_datetime(span["start"]))
