"""The time range that a page covers. Days are UTC days."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Annotated, Literal

from fastapi import Depends, Query

from threadledger.common import formatting
from threadledger.errors import BadInput

Preset = Literal["24h", "7d", "30d", "90d", "all"]
_DAYS_BY_PRESET = {"7d": 7, "30d": 30, "90d": 90}
_MIN_DATE, _MAX_DATE = date(1970, 1, 1), date(2261, 12, 31)


@dataclass(frozen=True)
class Period:
    """`name` is a preset, `dates`, or empty if the request specifies no period."""

    name: str = ""
    since: datetime | None = None
    until: datetime | None = None

    @classmethod
    def from_preset(cls, preset: Preset) -> Period:
        """Align the start to an hour or a day, so that queries read the hourly totals and no spans."""
        hour = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
        if preset in _DAYS_BY_PRESET:
            return cls(preset, hour.replace(hour=0) - timedelta(_DAYS_BY_PRESET[preset] - 1))
        return cls(preset, hour - timedelta(hours=23) if preset == "24h" else None)

    def get_previous_period(self) -> Period | None:
        """Return the period before a preset, truncated to the same length because the current day is incomplete."""
        if not self.since or self.name == "dates":
            return None
        length = timedelta(_DAYS_BY_PRESET.get(self.name, 1))
        return Period("dates", self.since - length, datetime.now(UTC) - length)

    @property
    def bounds(self) -> dict[str, datetime]:
        """The `since` and `until` fields of a service query."""
        return {name: timestamp for name, timestamp in (("since", self.since), ("until", self.until)) if timestamp}

    @property
    def query_parameters(self) -> dict[str, str]:
        """The parameters that select this period in a page URL."""
        if self.name != "dates":
            return {"period": self.name}
        days = {"from": self.since, "to": self.until and self.until - timedelta(1)}
        return {name: day.date().isoformat() for name, day in days.items() if day}

    @property
    def title(self) -> str:
        if self.name == "24h":
            return "Last 24 hours"
        if self.name in _DAYS_BY_PRESET:
            return f"Last {_DAYS_BY_PRESET[self.name]} days"
        first_day, last_day = (
            day and formatting.format_date(day) for day in (self.since, self.until and self.until - timedelta(1))
        )
        if first_day and last_day:
            return first_day if first_day == last_day else f"{first_day} to {last_day}"
        return f"From {first_day}" if first_day else f"Up to {last_day}" if last_day else "All time"


async def _parse_period(
    period: Preset | None = None,
    first_day: Annotated[date | None, Query(alias="from", ge=_MIN_DATE, le=_MAX_DATE)] = None,
    last_day: Annotated[date | None, Query(alias="to", ge=_MIN_DATE, le=_MAX_DATE)] = None,
) -> Period:
    if first_day and last_day and first_day > last_day:
        raise BadInput(f"the period ends on {last_day}, before it begins on {first_day}")
    if first_day or last_day:
        since, until = (datetime.combine(day, time(), UTC) if day else None for day in (first_day, last_day))
        return Period("dates", since, until and until + timedelta(1))
    return Period.from_preset(period) if period else Period()


PeriodDep = Annotated[Period, Depends(_parse_period)]
