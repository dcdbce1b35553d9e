"""Converts between the stored form of a time, nanoseconds since 1970, and datetimes in UTC."""

from datetime import UTC, datetime, timedelta

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
HOUR_NS = 3600 * 10**9
DAY_NS = 24 * HOUR_NS
MAX_TIMESTAMP_NS = 2**63 - 1  # the largest value of a timestamp column


def ns_to_datetime(timestamp_ns: int) -> datetime:
    """Round down to microseconds, so that a query since the displayed time includes the record."""
    return EPOCH + timedelta(microseconds=timestamp_ns // 1000)


def datetime_to_ns(value: datetime) -> int:
    """Interpret a naive `value` as UTC."""
    return (value.replace(tzinfo=value.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1) * 1000
