"""Lists threads with their totals."""

import re
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any

import polars as pl
from pydantic import BaseModel, Field

from threadledger.governance.auth.identity import Identity, Permission
from threadledger.processors.content.messages import join_text
from threadledger.processors.content.span_content import (
    AGENT_OPERATIONS,
    GENERATION_OPERATIONS,
    ContentParser,
    SpanData,
    find_last_request,
)
from threadledger.processors.derivation.proposal_state import get_thread_state
from threadledger.records.batch import format_span_id
from threadledger.services.models.filters import HEX_TRACE_ID_PATTERN, Timestamp, parse_key_value, to_ns_range
from threadledger.services.models.pagination import Page, decode_cursor, paginate_rows
from threadledger.services.models.totals import Totals
from threadledger.services.thread_access import ErasureTimeLookup, ThreadNotFoundError
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import provenance, threads

_MAX_THREADS_PER_TRACE = 10
_MAX_FIRST_MESSAGE_CONTENT_BYTES = 2**18
_SortValue = Annotated[Decimal, Field(decimal_places=24, gt=-(2**63), lt=2**63)]


class Thread(Totals):
    thread_id: str
    state: str = Field(description="running, waiting, failed or finished")
    started: datetime
    ended: datetime
    users: list[str]
    agents: list[str]
    models: list[str]
    services: list[str]
    environments: list[str]
    checkpoints: int
    approvals: int
    findings: int
    volumes: int = Field(description="How many volumes it is split into; 0 if it was never too long to derive at once")
    rules: str = Field(description="A digest of the prices, policy, mapping and code that produced these figures")
    erased: datetime | None = Field(default=None, description="When the thread's content and identifiers were erased")


class ThreadQuery(BaseModel):
    sort: threads.SortKey = Field(default="recent", description="In descending order")
    since: Timestamp | None = Field(default=None, description="Threads that were active at or after this time")
    until: Timestamp | None = Field(default=None, description="Threads that were active before this time")
    q: str | None = Field(default=None, description="Text in messages, arguments or results; requires `read_content`")
    user: str | None = None
    agent: str | None = None
    model: str | None = None
    tool: str | None = None
    service: str | None = None
    environment: str | None = None
    state: str | None = None
    error: bool | None = Field(default=None, description="Whether any span failed")
    finding: bool | None = Field(default=None, description="Whether the thread has findings")
    attribute: list[str] = Field(default=[], description="key=value; requires `read_content`")
    limit: int = Field(default=50, ge=1, le=1000)
    cursor: str | None = None

    def to_filter(self, tenant: str) -> threads.ThreadSearchFilter:
        since_ns, until_ns = to_ns_range(self.since, self.until)
        return threads.ThreadSearchFilter(
            tenant=tenant,
            since_ns=since_ns,
            until_ns=until_ns,
            text=self.q,
            has_errors=self.error,
            has_findings=self.finding,
            attributes=[parse_key_value(pair, "attribute") for pair in self.attribute],
            **self.model_dump(include={"user", "agent", "model", "tool", "service", "environment", "state"}),
        )


class ThreadService:
    def __init__(self, client: ClickHouseClient, get_erasure_time: ErasureTimeLookup) -> None:
        self._client = client
        self._get_erasure_time = get_erasure_time

    def list_threads(self, caller: Identity, query: ThreadQuery) -> Page[Thread]:
        """Return one page of threads. Filters on text or attributes require `read_content`."""
        if query.q or query.attribute:
            caller.require_permission(Permission.READ_CONTENT)
        after = decode_cursor(query.cursor, tuple[_SortValue, str])
        rows = threads.list_threads(self._client, query.to_filter(caller.tenant), query.sort, after, query.limit + 1)
        rows, cursor = paginate_rows(rows, query.limit, lambda row: (str(row["sort_key"]), row["thread_id"]))
        return Page[Thread](items=[self._build_thread(caller.tenant, row) for row in rows], next_cursor=cursor)

    def get_thread(self, caller: Identity, thread_id: str) -> Thread:
        if row := threads.get_thread(self._client, caller.tenant, thread_id):
            return self._build_thread(caller.tenant, row)
        raise ThreadNotFoundError(thread_id)

    def find_threads_by_id(self, caller: Identity, thread_or_trace_id: str) -> list[Thread]:
        """Return the thread with this id, or else the threads of the trace with this id."""
        if row := threads.get_thread(self._client, caller.tenant, thread_or_trace_id):
            return [self._build_thread(caller.tenant, row)]
        if not re.fullmatch(HEX_TRACE_ID_PATTERN, thread_or_trace_id):
            return []
        readers = provenance.list_trace_threads(self._client, caller.tenant, thread_or_trace_id)
        return [self.get_thread(caller, reader.thread_id) for reader in readers[:_MAX_THREADS_PER_TRACE]]

    def get_first_messages(self, caller: Identity, thread_ids: Sequence[str]) -> dict[str, str]:
        """Map thread ids to the user message of the first model call, or else of the first agent span.

        The result is empty if `caller` lacks `read_content`.
        """
        if not thread_ids or not caller.has_permission(Permission.READ_CONTENT):
            return {}
        spans = provenance.list_first_spans(
            self._client, caller.tenant, thread_ids, [*GENERATION_OPERATIONS], [*AGENT_OPERATIONS]
        )
        messages = self._parse_first_messages(spans, spans)
        if (remaining_spans := spans.filter(~pl.col("thread_id").is_in(list(messages)))).height:
            log_pointers = provenance.list_log_pointers(self._client, caller.tenant, remaining_spans)
            messages |= self._parse_first_messages(remaining_spans, log_pointers)
        return messages

    def _parse_first_messages(self, spans: pl.DataFrame, pointers: pl.DataFrame) -> dict[str, str]:
        """Return each thread's first user message among `spans`, reading only the records at `pointers`."""
        records_by_span = provenance.load_content_records(self._client, pointers, _MAX_FIRST_MESSAGE_CONTENT_BYTES)
        messages: dict[str, str] = {}
        for span in spans.iter_rows(named=True):
            records = records_by_span.get((span["trace_id"].hex(), format_span_id(span["span_id"])))
            if not records or span["thread_id"] in messages:
                continue
            if message := find_last_request(
                ContentParser(span["operation"], [SpanData.from_records(records)]).iter_input_reversed()
            ):
                messages[span["thread_id"]] = join_text(message["parts"])
        return messages

    def _build_thread(self, tenant: str, row: Mapping[str, Any]) -> Thread:
        row = {
            **row,
            "erased": self._get_erasure_time(tenant, row["thread_id"]),
            "state": get_thread_state(row, time.time_ns()),
        }
        thread_fields = {name: row[name] for name in Thread.model_fields.keys() - Totals.model_fields.keys()}
        return Thread.from_sums(row, dict(zip(row["tools"], row["tool_counts"], strict=False)), **thread_fields)
