"""Price non-token usage: tool calls, retrievals, checkpoint writes and run time."""

from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import polars as pl

from threadledger.common.timestamps import DAY_NS
from threadledger.processors.derivation.schema import MONEY
from threadledger.processors.pricing.schema import Charge, normalize_name
from threadledger.processors.pricing.tokens import to_money_series

# A longer span indicates a clock error. The cap also prevents totals from overflowing.
MAX_DURATION_NS = 31 * DAY_NS
_THREAD_KEY = ["tenant", "thread_id"]
_SECONDS_PER_NS = pl.lit(Decimal("1e-9"), MONEY.dtype)


def apply_charges(usage: pl.DataFrame, entries: Sequence[Charge], label: str) -> pl.DataFrame:
    """Add `cost`, `source` and `priced` to rows of `name`, `time` and `nanoseconds`."""
    ranked_entries = sorted(entries, key=lambda entry: entry.precedence)
    times, entry_numbers = usage["time"].to_numpy(), np.zeros(usage.height, np.uint32)
    for name, row_indices in usage.select("name").with_row_index("rows").group_by("name").agg("rows").iter_rows():
        rows, name = np.array(row_indices), normalize_name(name)
        for entry_number, entry in enumerate(ranked_entries, 1):
            if entry.matches_name(name):
                entry_numbers[rows[(entry.start <= times[rows]) & (times[rows] < entry.before)]] = entry_number
    unit_prices = to_money_series([Decimal(0), *(entry.unit_price for entry in ranked_entries)]).gather(entry_numbers)
    hourly_rates = to_money_series([Decimal(0), *(entry.hourly_rate for entry in ranked_entries)]).gather(entry_numbers)
    seconds = _SECONDS_PER_NS * pl.col("nanoseconds").clip(0, MAX_DURATION_NS)
    # The product can reach 1e15, which overflows MONEY. Seconds have scale 9 and rates scale 12, so scale 21 is exact.
    duration_cost = (
        (seconds.cast(pl.Decimal(38, 21)) * hourly_rates.cast(pl.Decimal(38, 21)) / 3600).round(12).cast(MONEY.dtype)
    )
    return usage.with_columns(
        cost=unit_prices + duration_cost if hourly_rates.gt(0).any() else unit_prices,
        source=pl.Series(["", *(f"{label}: {entry.name}" for entry in ranked_entries)]).gather(entry_numbers),
        priced=pl.Series(entry_numbers > 0),
    )


def find_active_intervals(spans: pl.DataFrame) -> pl.DataFrame:
    """Return the intervals in which a service had an open span in a thread, each with the `row` of its first span.

    Nested and parallel spans count once, and idle time between turns is excluded.
    """
    service_key = [*_THREAD_KEY, "service"]
    open_until = pl.col("end").cum_max().shift().over(service_key)
    return (
        spans.select("row", *service_key, "time", "trace_id", "span_id", "parent_span_id", "nanoseconds")
        .with_columns(end=pl.col("time") + pl.col("nanoseconds"), nested=pl.col("parent_span_id") != 0)
        .sort("time", "end", "nested", "trace_id", "span_id", descending=[False, True, False, False, False])
        .with_columns(run=(pl.col("time") >= open_until).fill_null(True).cum_sum().over(service_key))
        .group_by(*service_key, "run", maintain_order=True)
        .agg(pl.first("row", "time"), nanoseconds=pl.max("end") - pl.first("time"))
        .rename({"service": "name"})
    )


def attribute_checkpoint_writes(checkpoints: pl.DataFrame, intervals: pl.DataFrame) -> pl.DataFrame:
    """Assign each checkpoint the `row` and service of its thread's latest preceding interval, or else of the first."""
    candidates = intervals.select(*_THREAD_KEY, "time", "row", "name")
    first_intervals = candidates.drop("time").unique(_THREAD_KEY, keep="first")
    return (
        checkpoints.select(*_THREAD_KEY, "time")
        .with_row_index("checkpoint")
        .sort("time")
        .join_asof(candidates, on="time", by=_THREAD_KEY, check_sortedness=False)
        .join(first_intervals, on=_THREAD_KEY, how="left", suffix="_first")
        .sort("checkpoint")
        .select(
            "time",
            row=pl.coalesce("row", "row_first"),
            name=pl.coalesce("name", "name_first", pl.lit("")),
            nanoseconds=pl.lit(0, pl.Int64),
        )
    )
