"""The usage queries behind the rankings and the spend chart of the overview and costs pages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from threadledger.governance.auth.identity import Identity
from threadledger.services.threads import ThreadQuery, ThreadService
from threadledger.services.usage import UsageQuery, UsageService, UsageSums
from threadledger.web.charts.spend import MAX_SERIES, SpendChart, UsageRow, build_spend_chart, select_time_unit
from threadledger.web.periods import Period

_DEFAULT_MEASURES = ("cost_usd", "model_calls", "unpriced_calls", "input_tokens", "output_tokens")


@dataclass(frozen=True)
class Ranking:
    total: UsageRow
    groups: list[UsageRow]
    is_truncated: bool
    chart: SpendChart | None


def select_default_period(usage: UsageService, threads: ThreadService, caller: Identity) -> Period | None:
    """Return the last 30 days, a shorter preset if it has all data, or all time if those days have none.

    Return None if the tenant has no data.
    """
    if not (active_range := usage.get_active_range(caller)):
        has_threads = bool(threads.list_threads(caller, ThreadQuery(limit=1)).items)
        return Period.from_preset("all") if has_threads else None
    first_hour, last_hour = active_range
    for period, hour in (
        (Period.from_preset("24h"), first_hour),
        (Period.from_preset("7d"), first_hour),
        (Period.from_preset("30d"), last_hour),
    ):
        if period.since and hour >= period.since:
            return period
    return Period.from_preset("all")


class UsageReport:
    """The usage of one caller in a period, with filters. Each query reads only the measures that it needs."""

    def __init__(
        self, usage: UsageService, caller: Identity, period: Period, filters: Mapping[str, list[str]] | None = None
    ) -> None:
        self._usage, self._caller, self._period = usage, caller, period
        self.query = UsageQuery.model_validate({**period.bounds, **(filters or {})})

    def get_sums(
        self, *group_by: str, measures: Sequence[str], limit: int = 0, interval: str | None = None
    ) -> UsageSums:
        """Return the total, and the top `limit` groups by the first of `measures`."""
        query = self.query.model_copy(update={"group_by": group_by})
        return self._usage.get_sums(self._caller, query, measures, limit, interval)

    def list_unpriced_models(self) -> list[UsageRow]:
        measures = ("unpriced_calls", "input_tokens", "output_tokens")
        groups = self.get_sums("provider", "model", measures=measures, limit=10).groups
        return [group for group in groups if group["unpriced_calls"]]

    def build_ranking(self, dimension: str, limit: int, *extra_measures: str) -> Ranking:
        now, period = datetime.now(UTC), self._period
        first_hour, last_hour = (not period.since and self._usage.get_active_range(self._caller)) or (now, now)
        # Clamp to `now`, so that one client with clock skew does not push the present out of the chart.
        since, until = period.since or first_hour, period.until or min(last_hour + timedelta(hours=1), now)
        unit = select_time_unit(until - since)
        measures = (*_DEFAULT_MEASURES, *extra_measures)
        total, groups = self.get_sums(dimension, measures=measures, limit=limit + 1, interval=unit)
        charted_groups = [group for group in groups if group["cost_usd"] and group["key"][dimension]][:MAX_SERIES]
        chart = build_spend_chart(
            unit, since, until, total, {group["key"][dimension]: group for group in charted_groups}
        )
        return Ranking(total, groups[:limit], len(groups) > limit, chart)
