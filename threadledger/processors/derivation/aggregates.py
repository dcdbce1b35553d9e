"""Aggregates of span rows, by thread and by hour."""

from collections.abc import Mapping

import polars as pl

from threadledger.common.timestamps import HOUR_NS
from threadledger.processors.derivation import cost
from threadledger.processors.derivation.config import DerivationConfig
from threadledger.processors.derivation.schema import (
    COUNT,
    COUNTS,
    FLAG,
    ID,
    IDS,
    LABEL,
    LABELS,
    TEXTS,
    THREAD,
    TIME,
    TRACE_ID,
    Columns,
    Table,
    conform_frame,
    is_all_default,
    is_uniform,
)
from threadledger.processors.dialects.fields import TOKEN_FIELDS
from threadledger.records.batch import EMPTY_TRACE_ID

# The totals tables list all input columns before the output columns.
TOKEN_COLUMNS = tuple(sorted(TOKEN_FIELDS, key=lambda name: name.startswith(("output", "reasoning"))))
SUMS: Columns = {
    **dict.fromkeys(("spans", "errors", "model_calls", "tool_calls", *TOKEN_COLUMNS), COUNT),
    **{name: cost.DERIVED_COLUMNS[name] for name in cost.SUMS},
}
DISTINCT_VALUE_COLUMNS = {
    "users": "user",
    "agents": "agent",
    "models": "model",
    "services": "service",
    "environments": "environment",
}
COUNTED_TABLES = ("events", "checkpoints", "approvals", "findings")

THREADS = Table(
    "threads",
    {
        "listed": FLAG,
        "state": LABEL,  # read it through proposal_state.get_thread_state
        "waiting_until_ns": COUNT,
        "running_until_ns": COUNT,
        "started": TIME,
        "ended": TIME,
        "latest": TIME,  # the latest timestamp in any of its records
        "updated": TIME,  # when its last record arrived
        "rules": LABEL,
        **SUMS,
        "tools": LABELS,
        "tool_counts": COUNTS,
        **dict.fromkeys(DISTINCT_VALUE_COLUMNS, LABELS),
        "users": TEXTS,
        **dict.fromkeys(COUNTED_TABLES, COUNT),
        "volumes": COUNT,  # the number of volumes, if the thread was ever split
    },
    (),
)
# `needs`: the ancestor span ids outside a closed volume, stored in one of the trace's rows in that volume
TRACES = Table("traces", {"trace_id": TRACE_ID, "needs": IDS}, ("trace_id",))
HOUR_KEY: Columns = {
    "tenant": LABEL,
    "hour": TIME,
    **dict.fromkeys(("operation", "provider", "model", "agent", "tool", "service", "environment"), LABEL),
}
HOURS: Columns = {**HOUR_KEY, **SUMS}
SORT_KEY_COLUMNS: Columns = {"opened": ID, "volume": ID}

KEY = list(THREAD)


def _build_sum_expressions(spans: pl.DataFrame) -> list[pl.Expr]:
    """Skip the columns that are all zero, which is faster to test than to sum by group."""
    non_zero_columns = [name for name in SUMS if name in spans.columns and not is_all_default(spans[name])]
    return [pl.len().alias("spans"), pl.col("error").sum().alias("errors"), pl.col(non_zero_columns).sum()]


def aggregate_threads(
    tables: Mapping[str, pl.DataFrame], states: pl.DataFrame, config: DerivationConfig
) -> pl.DataFrame:
    spans, events = tables["spans"], tables["events"].filter(pl.col("thread_id") != "")
    arrival_times = {"opened": pl.col("received").min(), "updated": pl.col("received").max()}
    varying_columns = {plural: name for plural, name in DISTINCT_VALUE_COLUMNS.items() if not is_uniform(spans[name])}
    constant_columns = {
        plural: pl.lit([value for value in spans[name].head(1) if value], LABELS.dtype)
        for plural, name in DISTINCT_VALUE_COLUMNS.items()
        if plural not in varying_columns
    }
    rows = spans.group_by(KEY).agg(
        *_build_sum_expressions(spans),
        **arrival_times,
        started=pl.when(pl.col("start") > 0).then("start").min(),
        ended=pl.max_horizontal("start", "end").max(),
        listed=((pl.col("thread_source") != "unnamed") | pl.col("counted") | (pl.col("tool_calls") > 0)).any(),
        **{plural: pl.col(name).filter(pl.col(name) != "").unique() for plural, name in varying_columns.items()},
    )
    rows = rows.with_columns(pl.col(varying_columns).list.sort(), **constant_columns, latest="ended")
    by_tool = spans.select(*KEY, "tool", "tool_calls").filter(pl.col("tool_calls") > 0).group_by(*KEY, "tool").len()
    rows = rows.join(by_tool.sort("tool").group_by(KEY).agg(tools="tool", tool_counts="len"), on=KEY, how="left")
    if events.height:
        has_thread_id = (pl.col("own_thread_id") == pl.col("thread_id")).any()
        event_aggregates = events.group_by(KEY).agg(
            **arrival_times, first=pl.col("time").min(), latest=pl.col("time").max(), has_thread_id=has_thread_id
        )
        rows = rows.join(event_aggregates, on=KEY, how="full", coalesce=True).with_columns(
            opened=pl.min_horizontal("opened", "opened_right"),
            updated=pl.max_horizontal("updated", "updated_right"),
            started=pl.coalesce("started", "first"),
            ended=pl.coalesce("ended", "latest_right"),
            latest=pl.max_horizontal("latest", "latest_right"),
            listed=pl.any_horizontal(pl.col("listed", "has_thread_id").fill_null(False)),
        )
    for name in COUNTED_TABLES:
        if tables[name].height:
            rows = rows.join(tables[name].group_by(KEY).len(name), on=KEY, how="left")
    rows = rows.join(states, on=KEY, how="left")
    return conform_frame(
        rows.with_columns(config.get_config_hashes(rows["latest"])), {**THREAD, **SORT_KEY_COLUMNS, **THREADS.columns}
    )


def build_trace_index(tables: Mapping[str, pl.DataFrame]) -> pl.DataFrame:
    """Return one row for each trace and each thread that contains part of it."""
    rows = pl.concat(tables[name].select(*KEY, *SORT_KEY_COLUMNS, "trace_id") for name in ("spans", "events"))
    return rows.unique(["trace_id", *KEY]).filter(pl.col("trace_id") != EMPTY_TRACE_ID)


def aggregate_hours(spans: pl.DataFrame) -> pl.DataFrame:
    by_hour = spans.with_columns(hour=pl.col("start") // HOUR_NS * HOUR_NS)
    return conform_frame(by_hour.group_by(list(HOUR_KEY)).agg(_build_sum_expressions(spans)), HOURS)


def sum_hours(*frames: pl.DataFrame, subtract: pl.DataFrame | None = None) -> pl.DataFrame:
    negative = [] if subtract is None else [subtract.with_columns(-pl.col(SUMS))]
    return conform_frame(pl.concat([*frames, *negative]).group_by(list(HOUR_KEY)).sum(), HOURS)
