"""Whether each thread is running, waiting for a person, failed or finished."""

import polars as pl

from threadledger.processors.derivation.checkpoints.steps import KEY, build_review_rows
from threadledger.processors.derivation.proposal_state import CLAIMABLE, THREAD_DEADLINES, State, group_proposals

_RUN_OPERATIONS = ["invoke_agent", "invoke_workflow"]
_THREAD_STATE_BY_PROPOSAL_STATE = {State.CLAIMED.value: "running", State.FAILED.value: "failed"}


def derive_thread_states(spans: pl.DataFrame, checkpoint_rows: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """Return `state` and `THREAD_DEADLINES` for each thread with a span, a checkpoint, an open pause or a proposal.

    Proposals determine `state` only where nothing else does. `proposal_state.get_thread_state` combines the columns.
    """
    states = _derive_last_run_states(spans)
    if checkpoint_rows.height:
        states = _apply_checkpoint_states(states, checkpoint_rows)
    if (waiting := _find_waiting_threads(spans, events, states)) is not None and waiting.height:
        others = states.join(waiting, on=KEY, how="anti")
        states = pl.concat([others, waiting.unique().with_columns(state=pl.lit("waiting"))], how="diagonal")
    if (proposals := _summarize_proposals(events)) is None:
        return states.select(*KEY, "state", **dict.fromkeys(THREAD_DEADLINES, pl.lit(0, pl.Int64)))
    return states.join(proposals, on=KEY, how="full", coalesce=True).select(
        *KEY,
        pl.coalesce("state", "gate_state"),
        pl.col("waiting_until_ns").fill_null(0),
        running_until_ns=pl.when(pl.col("state").is_null()).then("running_until_ns").otherwise(0),
    )


def _derive_last_run_states(spans: pl.DataFrame) -> pl.DataFrame:
    """Derive each thread's state from its last trace, which has ended once its outermost span has arrived."""
    is_top_level = (pl.col("parent_span_id") == 0) | pl.col("operation").is_in(_RUN_OPERATIONS)
    runs = (
        spans.select(
            *KEY,
            "trace_id",
            "paused",
            "start",
            "end",
            root=pl.col("parent_span_id") == 0,
            top_start=pl.when(is_top_level).then("start"),
            failed_start=pl.when(is_top_level & pl.col("error")).then("start"),
        )
        .group_by(*KEY, "trace_id")
        .agg(
            pl.min("top_start"),
            pl.min("failed_start"),
            pl.col("root").any(),
            pl.col("paused").any(),
            began=pl.min("start"),
            last_start=pl.max("start"),
            ended=pl.max("end"),
        )
        .sort("ended", "began", "trace_id")
        .unique(KEY, keep="last")
    )
    if runs["paused"].any():
        paused_threads = _find_paused_threads(spans, runs.filter("paused"))
        runs = (
            runs.drop("paused").join(paused_threads, on=KEY, how="left").with_columns(pl.col("paused").fill_null(False))
        )
    # If the parent is exported elsewhere there is no root, and the earliest agent span is used instead.
    has_ended = pl.col("root") | (pl.col("top_start") == pl.col("began"))
    state = (
        pl.when("paused")
        .then(pl.lit("waiting"))
        .when(~has_ended.fill_null(False))
        .then(pl.lit("running"))
        .when(pl.col("failed_start") == pl.col("top_start"))
        .then(pl.lit("failed"))
        .otherwise(pl.lit("finished"))
    )
    return runs.select(*KEY, "began", "last_start", "ended", state=state)


def _find_paused_threads(spans: pl.DataFrame, runs: pl.DataFrame) -> pl.DataFrame:
    """Return the threads that are still paused. A pause ends when a later span with the same name starts."""
    members = spans.select(*KEY, "trace_id", "name", "start", "end", "paused").join(
        runs, on=[*KEY, "trace_id"], how="semi"
    )
    rerun = pl.max("start").over(*KEY, "name") > pl.col("end")
    return members.filter(pl.col("paused") & ~rerun).select(*KEY, "paused").unique()


def _apply_checkpoint_states(states: pl.DataFrame, checkpoint_rows: pl.DataFrame) -> pl.DataFrame:
    """Use the state of the outermost graph's newest checkpoint, unless the spans are more recent."""
    latest_checkpoints = (
        checkpoint_rows.select(
            *KEY, "time", "checkpoint_id", head="state", depth=pl.col("checkpoint_ns").str.len_bytes()
        )
        .sort("depth", "time", "checkpoint_id", descending=[True, False, False])
        .unique(KEY, keep="last")
    )
    checkpoint_state, run_state = pl.col("head"), pl.col("state")
    began_later, ended_later = pl.col("began") > pl.col("time"), pl.col("ended") >= pl.col("time")
    state = (
        pl.when(checkpoint_state.is_null() | (checkpoint_state == ""))
        .then(run_state.fill_null("running"))
        .when(checkpoint_state == "waiting")
        .then(checkpoint_state)
        .when(ended_later & (run_state == "failed"))
        .then(run_state)
        .when(
            (checkpoint_state == "running")
            & ended_later
            & (run_state == "finished")
            & (pl.col("last_start") <= pl.col("time"))
        )
        .then(pl.lit("waiting"))  # the run returned with pending tasks, which indicates a breakpoint
        .when((checkpoint_state == "running") & ended_later)
        .then(run_state)  # the later checkpoints have not arrived
        .when(began_later & ~((checkpoint_state == "failed") & (run_state == "finished")))
        .then(run_state)
        .otherwise(checkpoint_state)
    )
    return states.join(latest_checkpoints, on=KEY, how="full", coalesce=True).select(*KEY, "began", state=state)


def _find_waiting_threads(spans: pl.DataFrame, events: pl.DataFrame, states: pl.DataFrame) -> pl.DataFrame | None:
    """Return the threads with an open pause. A pause without a checkpoint ends when a new run begins."""
    pauses = build_review_rows(spans, events, include_gated=True)
    if not pauses.height:
        return None
    pauses = pauses.filter("open").join(states.select(*KEY, "began"), on=KEY, how="left")
    return pauses.filter(
        (pl.col("checkpoint_id") != "") | (pl.col("began").fill_null(0) <= pl.col("paused_at"))
    ).select(KEY)


def _summarize_proposals(events: pl.DataFrame) -> pl.DataFrame | None:
    """Return each thread's `THREAD_DEADLINES` and `gate_state`, its state after them. None if there is no proposal."""
    rows = [
        (
            tenant,
            thread_id,
            proposal.records[-1].received,
            proposal_id,
            proposal.recorded_state.value,
            proposal.expires_ns if proposal.recorded_state == State.PENDING else 0,
            proposal.expires_ns if proposal.recorded_state in CLAIMABLE else 0,
        )
        for (tenant, thread_id, proposal_id), proposal in group_proposals(events)
    ]
    if not rows:
        return None
    proposals = pl.DataFrame(rows, [*KEY, "received", "proposal_id", "state", *THREAD_DEADLINES], orient="row")
    latest = proposals.sort("received", "proposal_id").group_by(KEY).agg(pl.last("state"), pl.max(*THREAD_DEADLINES))
    gate_state = pl.col("state").replace_strict(_THREAD_STATE_BY_PROPOSAL_STATE, default="finished")
    return latest.select(*KEY, *THREAD_DEADLINES, gate_state=gate_state)
