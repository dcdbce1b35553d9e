"""Spend over time, as stacked columns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from dateutil.relativedelta import relativedelta

from threadledger.common import formatting

UsageRow = dict[str, Any]

MAX_SERIES = 5
MAX_COLUMNS = 120


class _TimeUnit(NamedTuple):
    step: relativedelta
    max_period: timedelta


_TIME_UNITS = {
    "hour": _TimeUnit(relativedelta(hours=1), timedelta(days=3)),
    "day": _TimeUnit(relativedelta(days=1), timedelta(days=100)),
    "week": _TimeUnit(relativedelta(weeks=1), timedelta(weeks=100)),
    "month": _TimeUnit(relativedelta(months=1), timedelta.max),
}


@dataclass(frozen=True)
class SpendSegment:
    """`series` is the colour index; 0 is the remainder, "Other"."""

    series: int
    name: str
    cost: Decimal


@dataclass(frozen=True)
class SpendColumn:
    title: str
    label: str
    date_range: Mapping[str, str]
    cost: Decimal
    segments: list[SpendSegment]


@dataclass(frozen=True)
class SpendChart:
    unit: str
    columns: list[SpendColumn]
    legend: list[SpendSegment]
    axis_max: Decimal
    ticks: list[tuple[Decimal, str]]

    def get_series_index(self, name: str) -> int:
        return next((segment.series for segment in self.legend if segment.name == name), 0)


def select_time_unit(period_length: timedelta) -> str:
    return next(name for name, unit in _TIME_UNITS.items() if period_length <= unit.max_period)


def build_spend_chart(
    unit: str, since: datetime, until: datetime, total: UsageRow, groups: Mapping[str, UsageRow]
) -> SpendChart | None:
    """Return a chart with one series for each of `groups`, or None if no column has a cost."""
    if not total["over_time"]:
        return None
    aligned_start = datetime.fromtimestamp(min(total["over_time"]), UTC)
    columns = []
    for start in list(_iter_column_starts(aligned_start, since, until, unit))[-MAX_COLUMNS:]:
        epoch_seconds = int(start.timestamp())
        costs = {name: group["over_time"].get(epoch_seconds, 0) for name, group in groups.items()}
        columns.append(_build_column(start, unit, total["over_time"].get(epoch_seconds, Decimal(0)), costs))
    if not any(column.cost for column in columns):
        return None
    ticks = _compute_ticks(max(column.cost for column in columns))
    legend = _build_segments(total["cost_usd"], {name: group["cost_usd"] for name, group in groups.items()})
    return SpendChart(unit, columns, legend, ticks[-1][0], ticks)


def _iter_column_starts(start: datetime, since: datetime, until: datetime, unit: str) -> Iterator[datetime]:
    """Yield the start of every column from `since` to `until`. `start` is the start of any one column."""
    step = _TIME_UNITS[unit].step
    if start >= until:
        return
    while start > since:
        start -= step
    while start < until:
        yield start
        start += step


def _build_segments(total: Decimal, costs: Mapping[str, Decimal]) -> list[SpendSegment]:
    segments = [SpendSegment(series, name, cost) for series, (name, cost) in enumerate(costs.items(), 1) if cost]
    remainder = total - sum(segment.cost for segment in segments)
    return [*segments, SpendSegment(0, "Other", remainder)] if remainder > total / 10**9 else segments


def _build_column(start: datetime, unit: str, total: Decimal, costs: Mapping[str, Decimal]) -> SpendColumn:
    short_date, full_date = f"{start.day} {start:%b}", formatting.format_date(start)
    title, label = {
        "hour": (f"{full_date}, {start:%H:%M} UTC", f"{start:%H:%M}" if start.hour else short_date),
        "day": (f"{start:%a} {full_date}", short_date),
        "week": (f"Week of {full_date}", short_date),
        "month": (f"{start:%B %Y}", f"{start:%b %Y}"),
    }[unit]
    end = start + _TIME_UNITS[unit].step - timedelta(seconds=1)
    date_range = {"from": start.date().isoformat(), "to": end.date().isoformat()}
    return SpendColumn(title, label, date_range, total, _build_segments(total, costs))


def _compute_ticks(max_value: Decimal) -> list[tuple[Decimal, str]]:
    """Return the axis values and labels from 0 to at least `max_value`, in at most five round steps."""
    magnitude = Decimal(1).scaleb(max_value.adjusted() - 1)
    step = next(factor * magnitude for factor in (2, 5, 10, 20) if 5 * factor * magnitude >= max_value).normalize()
    precision = max(-step.adjusted(), 2) if step < 1 else 0
    values = [step * index for index in range(6) if step * (index - 1) < max_value]
    return [
        (value, f"${value:.{precision}f}" if precision else f"${formatting.format_compact(int(value))}")
        for value in values
    ]
