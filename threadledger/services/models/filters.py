"""Filter types and parsers that several services share."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from threadledger.common.timestamps import datetime_to_ns
from threadledger.errors import BadInput
from threadledger.services.models.pagination import Int64, decode_cursor, paginate_rows
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import history

HEX_TRACE_ID_PATTERN = r"^[0-9a-fA-F]{32}$"

_COMPACT_DATE_PATTERN = re.compile(r"(19|20)(\d{2}|\d{4}|\d{6}|\d{10}|\d{12})")
_OFFSET_AFTER_SPACE_PATTERN = re.compile(r"(:\d\d(?:\.\d{1,9})?) (\d\d:?\d\d)$")


def _restore_offset_sign(value: Any) -> Any:
    """Restore the `+` of `09:00+01:00`, which a query string decodes as a space."""
    return _OFFSET_AFTER_SPACE_PATTERN.sub(r"\1+\2", value) if isinstance(value, str) else value


def _parse_compact_date(value: Any) -> Any:
    """Parse `20260301` as a date and reject `2026`. As Unix times both are in 1970, so `since` would match all."""
    if not (isinstance(value, str) and _COMPACT_DATE_PATTERN.fullmatch(value)):
        return value
    if len(value) != len("20260301"):
        raise ValueError("expected a complete date, such as 2026-03-01 or 2026-03-01T09:00")
    return datetime.fromisoformat(value)


Timestamp = Annotated[
    datetime,
    BeforeValidator(_restore_offset_sign),
    BeforeValidator(_parse_compact_date),
    AfterValidator(lambda timestamp: timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)),
]
"""ISO 8601 or Unix time. The default time zone is UTC."""


def to_ns_range(since: datetime | None, until: datetime | None) -> tuple[int | None, int | None]:
    return datetime_to_ns(since) if since else None, datetime_to_ns(until) if until else None


def parse_key_value(pair: str, parameter_name: str) -> tuple[str, str]:
    key, separator, value = pair.partition("=")
    if not key or not separator:
        raise BadInput(f"{parameter_name} must have the format key=value, not {pair!r}")
    return key, value


class HistoryQuery(BaseModel):
    """The filters and pagination of findings and approvals. Each field that a subclass adds must name a column."""

    thread_id: str | None = None
    since: Timestamp | None = None
    until: Timestamp | None = None
    limit: int = Field(default=100, ge=1, le=1000)
    cursor: str | None = None
    tool: str | None = None
    policy_version: str | None = None

    def to_filter(self, tenant: str) -> history.HistoryFilter:
        fields = self.model_dump(exclude={"thread_id", "since", "until", "limit", "cursor"})
        column_values = {name: [value] if isinstance(value, str) else value for name, value in fields.items() if value}
        return history.HistoryFilter(tenant, self.thread_id, *to_ns_range(self.since, self.until), column_values)


def load_history_page(
    client: ClickHouseClient, table: history.HistoryTable, tenant: str, query: HistoryQuery
) -> tuple[list[history.Row], str | None]:
    """Return one page of `table`, newest first, and the cursor of the next page."""
    after = decode_cursor(query.cursor, tuple[Int64, str])
    rows = history.list_history_rows(client, table, query.to_filter(tenant), after, query.limit + 1)
    return paginate_rows(rows, query.limit, lambda row: row["position"])
