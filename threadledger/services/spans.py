"""Lists spans, and returns one span with its content."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from threadledger.common.timestamps import ns_to_datetime
from threadledger.errors import NotFoundError
from threadledger.governance.auth.identity import Identity
from threadledger.processors.content.evaluations import Evaluation
from threadledger.processors.content.span_content import SpanContent, get_log_name
from threadledger.processors.content.timeline import Step, Timeline, TimelineSpan
from threadledger.records.record import Kind, Record, to_nested_value
from threadledger.services.models.filters import HEX_TRACE_ID_PATTERN, Timestamp, to_ns_range
from threadledger.services.models.pagination import Page, UInt64, decode_cursor, paginate_rows
from threadledger.services.models.spans import Span
from threadledger.services.thread_access import SpanLoader, ThreadNotFoundError, list_thread_evaluations
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import spans, threads
from threadledger.storage.queries.provenance import ThreadReader


class SpanQuery(BaseModel):
    """Each filter except `since` and `until` requires an exact match."""

    since: Timestamp | None = Field(default=None, description="Spans that started at or after this time")
    until: Timestamp | None = Field(default=None, description="Spans that started before this time")
    limit: int = Field(default=100, ge=1, le=5000)
    cursor: str | None = None

    trace_id: str | None = Field(default=None, pattern=HEX_TRACE_ID_PATTERN)
    operation: str | None = None
    provider: str | None = None
    model: str | None = None
    tool: str | None = None
    agent: str | None = None
    agent_version: str | None = None
    workflow_version: str | None = None
    user: str | None = None
    service: str | None = None
    environment: str | None = None
    error: bool | None = None
    counted: bool | None = None
    checkpoint_id: str | None = None
    joined_by: str | None = None
    actor: str | None = None
    policy_version: str | None = None
    policy_rule: str | None = None
    verdict: str | None = None
    risk: str | None = None
    side_effects: str | None = None
    data_class: str | None = Field(default=None, description="One of the span's `data_classes`")
    action_digest: str | None = None
    approval_state: str | None = None

    def to_filter(self, tenant: str) -> spans.SpanFilter:
        since_ns, until_ns = to_ns_range(self.since, self.until)
        column_values = self.model_dump(exclude_none=True, exclude={"since", "until", "limit", "cursor"})
        return spans.SpanFilter(tenant=tenant, since_ns=since_ns, until_ns=until_ns, column_values=column_values)


class SpanEvent(BaseModel):
    name: str
    time: datetime
    attributes: dict[str, Any]


class SpanLink(BaseModel):
    trace_id: str
    span_id: str
    attributes: dict[str, Any]


class LogRecord(SpanEvent):
    severity: int
    severity_text: str
    body: Any
    scope: dict[str, Any]


class SpanDetail(Span):
    """Bytes are `{"@bytes": base64}`, and a number that is not finite is `{"@double": "nan"}`."""

    start_unix_nano: str
    end_unix_nano: str
    received: datetime
    log_id: str
    seq: int
    span_kind: int
    status: int
    status_message: str
    flags: int
    trace_state: str
    dropped: Any = Field(description="The counts of dropped items that the client reported")
    redacted: list[str] = Field(description="The kinds of value that were redacted")
    attributes: dict[str, Any]
    resource: dict[str, Any]
    scope: dict[str, Any]
    events: list[SpanEvent]
    links: list[SpanLink]
    logs: list[LogRecord]
    content: SpanContent = Field(description="In the schema of the GenAI conventions, completed from `other_reports`")
    other_reports: list[Step] = Field(description="Spans in which other instrumentations report the same call")
    evaluations: list[Evaluation]


class SpanService:
    def __init__(self, client: ClickHouseClient, span_loader: SpanLoader) -> None:
        self._client = client
        self._span_loader = span_loader

    def list_spans(self, caller: Identity, query: SpanQuery) -> Page[Span]:
        """Return one page of the spans of all threads, newest first."""
        return self._load_page(caller.tenant, None, query)

    def list_thread_spans(self, caller: Identity, thread_id: str, query: SpanQuery) -> Page[Span]:
        """Return one page of the spans of `thread_id`, oldest first."""
        page = self._load_page(caller.tenant, thread_id, query)
        if not page.items and not threads.get_thread(self._client, caller.tenant, thread_id):
            raise ThreadNotFoundError(thread_id)
        return page

    def get_span(self, caller: Identity, trace_id: str, span_id: str) -> SpanDetail:
        return self._span_loader.read_span(caller.tenant, trace_id, span_id, _build_span_detail)

    def _load_page(self, tenant: str, thread_id: str | None, query: SpanQuery) -> Page[Span]:
        after = decode_cursor(query.cursor, tuple[UInt64, UInt64, str])
        rows = spans.list_spans(self._client, query.to_filter(tenant), thread_id, after, query.limit + 1)
        rows, cursor = paginate_rows(
            rows, query.limit, lambda row: (row["start_ns"], row["span_id"], row["trace_id"].hex())
        )
        return Page[Span](items=[Span.from_row(row) for row in rows], next_cursor=cursor)


def _get_client_attributes(record: Record) -> dict[str, Any]:
    """Return the attributes that the client sent, without the `@` fields that are stored among them."""
    return {
        key.removeprefix("@"): to_nested_value(value)
        for key, value in record.attributes.items()
        if not key.startswith("@") or key.startswith("@@")
    }


def _build_log_record(record: Record) -> LogRecord:
    return LogRecord(
        name=get_log_name(record),
        time=ns_to_datetime(record.start or record.end or record.received),
        attributes=_get_client_attributes(record),
        severity=record.span_kind,
        severity_text=record.attributes.get("@severity_text", ""),
        body=to_nested_value(record.attributes.get("@body")),
        scope=record.source.get("scope", {}),
    )


def _build_span_detail(thread: ThreadReader, timeline: Timeline, span: TimelineSpan) -> SpanDetail | None:
    content, reports = timeline.get_content(span), timeline.list_with_duplicates(span)
    records = content.sources[0].records if content.sources else []
    span_record = next(
        (record for record in records if (record.kind, record.span_id) == (Kind.SPAN, span.span_id)), None
    )
    if not span_record:
        raise NotFoundError(f"the record of span {span.span_id} is no longer stored")
    if not (row := thread.get_span_row(*span.key)):
        return None
    attributes, report_keys = span_record.attributes, {report.key for report in reports}
    return SpanDetail(
        **dict(Span.from_row(row)),
        start_unix_nano=str(span_record.start),
        end_unix_nano=str(span_record.end),
        received=ns_to_datetime(span_record.received),
        log_id=span_record.log_id,
        seq=span_record.seq,
        span_kind=span_record.span_kind,
        status=span_record.status,
        status_message=attributes.get("@status.message", ""),
        flags=span_record.flags,
        trace_state=attributes.get("@trace_state", ""),
        dropped=attributes.get("@dropped"),
        redacted=attributes.get("@redacted", []),
        attributes=_get_client_attributes(span_record),
        resource=span_record.source.get("resource", {}),
        scope=span_record.source.get("scope", {}),
        events=[
            SpanEvent(**event | {"time": ns_to_datetime(event["time"])}) for event in attributes.get("@events", [])
        ],
        links=attributes.get("@links", []),
        logs=[_build_log_record(record) for record in records if record.kind == Kind.LOG],
        content=content.to_model(),
        other_reports=[Step(**report.get_step_fields()) for report in reports[1:]],
        evaluations=[
            evaluation
            for evaluation in list_thread_evaluations(thread)
            if (evaluation.trace_id, evaluation.span_id) in report_keys
        ],
    )
