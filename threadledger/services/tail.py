"""Returns spans in the order of their arrival."""

from pydantic import BaseModel, Field

from threadledger.governance.auth.identity import Identity
from threadledger.services.models.pagination import UInt63, decode_cursor, encode_cursor
from threadledger.services.models.spans import Span
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import spans


class TailQuery(BaseModel):
    cursor: str | None = None
    limit: int = Field(default=10, ge=0, le=1000, description="Without a cursor: the number of earlier spans to return")
    thread_id: str | None = None
    agent: str | None = None
    model: str | None = None
    tool: str | None = None
    user: str | None = None
    service: str | None = None
    error: bool | None = None


class TailPage(BaseModel):
    items: list[Span]
    cursor: str = Field(description="Pass it as `cursor` to get the spans that arrive after these")
    behind: bool = Field(description="More spans are available now")


class TailService:
    def __init__(self, client: ClickHouseClient) -> None:
        self._client = client

    def get_new_spans(self, caller: Identity, query: TailQuery) -> TailPage:
        """Return the spans that arrived after `query.cursor` or, without a cursor, the latest `query.limit` spans."""
        column_values = query.model_dump(exclude_none=True, exclude={"cursor", "limit"})
        span_filter = spans.SpanFilter(tenant=caller.tenant, column_values=column_values)
        next_offsets = end_offsets = spans.get_materialized_offsets(self._client)
        if after := decode_cursor(query.cursor, tuple[dict[str, UInt63]]):
            rows, next_offsets = spans.list_spans_after(self._client, span_filter, after[0], end_offsets)
        else:
            rows = spans.list_latest_spans(self._client, span_filter, end_offsets, query.limit)
        has_more = any(next_offsets.get(log_id, 0) < seq for log_id, seq in end_offsets.items())
        return TailPage(items=list(map(Span.from_row, rows)), cursor=encode_cursor(next_offsets), behind=has_more)
