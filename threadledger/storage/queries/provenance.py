"""Queries for transcripts and provenance: a thread's spans first, then only the records that the caller requests."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import polars as pl

from threadledger.processors.content.span_content import SpanData
from threadledger.processors.content.timeline import Timeline, TimelineSpan
from threadledger.processors.derivation import volumes
from threadledger.records.batch import format_span_id
from threadledger.records.packing import Part
from threadledger.records.record import Kind, Record
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import (
    build_in_predicate,
    format_literal,
    format_literals,
    format_timestamp,
)
from threadledger.storage.queries import records, search
from threadledger.storage.queries.derived_rows import IN_TRACE

Row = dict[str, Any]
RecordsBySpan = dict[tuple[str, str], list[Record]]
"""By trace id and span id: the span's record, then its log records in time order."""

MAX_NEARBY_SPANS = 10_000
"""How many spans of a thread are read to explain one span."""

_MAX_FIRST_LOG_RECORDS = 500
_THREAD_COLUMNS = (
    "tenant, thread_id, opened AS opened_ns, spans AS span_count, events AS event_count,"
    " checkpoints AS checkpoint_count, approvals AS approval_count, findings AS finding_count"
)
_TIMELINE_COLUMNS = [span_field.name for span_field in fields(TimelineSpan)]
_EXECUTION_CONTEXT_COLUMNS = (
    "checkpoint_ns, next_checkpoint_id, node, task_id, joined_by, workflow,"
    " policy_rule, verdict, risk, side_effects, actor, approval_state, approval_id"
)
_CHECKPOINT_COLUMNS = (
    "checkpoint_ns, checkpoint_id, parent_id, caller_ns, caller_id, step, source, time, changed, abandoned"
)
_SPAN_ID_COLUMNS = ("span_id", "parent_span_id", "counted_in")


@dataclass(frozen=True)
class ThreadReader:
    """Reads the rows of one thread by its sort key. The counts avoid queries on tables in which it has no rows."""

    client: ClickHouseClient
    tenant: str
    thread_id: str
    opened_ns: int
    span_count: int
    event_count: int
    checkpoint_count: int
    approval_count: int
    finding_count: int

    def get_span_row(self, trace_id: str, span_id: str) -> Row | None:
        return self._query_span(trace_id, span_id, "*")

    def get_execution_context(self, trace_id: str, span_id: str) -> Row | None:
        """Return the span's graph step and policy columns, which a timeline omits to keep its query fast."""
        return self._query_span(trace_id, span_id, _EXECUTION_CONTEXT_COLUMNS)

    def list_checkpoints(self) -> list[Row]:
        sql = f"SELECT {_CHECKPOINT_COLUMNS} FROM checkpoints FINAL PREWHERE {self._key_predicate}"
        return self.client.query_rows(sql) if self.checkpoint_count else []

    def load_timeline(self) -> Timeline:
        """Return the timeline of all spans. Raise an error if the thread is too long for that."""
        volumes.check_span_limit(self.span_count)
        return self.load_latest_timeline()

    def load_latest_timeline(self) -> Timeline:
        """Return the timeline of all spans or, if the thread is too long, of those that started last."""
        max_spans = volumes.MAX_THREAD_RECORDS
        clauses = f"ORDER BY start DESC LIMIT {max_spans}" if self.span_count > max_spans else ""
        return self._build_timeline(_query_spans(self.client, self._key_predicate, clauses))

    @property
    def _key_predicate(self) -> str:
        return build_thread_key_predicate(self.tenant, self.opened_ns, self.thread_id)

    def _query_span(self, trace_id: str, span_id: str, columns: str) -> Row | None:
        where = _build_span_predicate(trace_id, span_id)
        sql = f"SELECT {columns} FROM spans FINAL PREWHERE {self._key_predicate} WHERE {where}"
        return next(iter(self.client.query_rows(sql)), None)

    def _query_nearby_spans(self, trace_id: str, span_id: str) -> pl.DataFrame:
        """Return the span, the spans that enclose it and those nearest in time."""
        row = self._query_span(trace_id, span_id, "toUnixTimestamp64Nano(start) AS start_ns")
        start_ns = row["start_ns"] if row else 0
        encloses = (
            f"trace_id = unhex({format_literal(trace_id)}) AND {format_timestamp(start_ns)} BETWEEN start AND end"
        )
        distance = f"abs(toUnixTimestamp64Nano(start) - {start_ns})"
        order_by = f"ORDER BY ({_build_span_predicate(trace_id, span_id)}) DESC, ({encloses}) DESC, {distance}"
        return _query_spans(self.client, self._key_predicate, f"{order_by} LIMIT {MAX_NEARBY_SPANS}")

    def _build_timeline(self, spans: pl.DataFrame) -> Timeline:
        columns = {name: spans[name].to_list() for name in _TIMELINE_COLUMNS if name not in ("start", "end")}
        columns |= {name: spans[name].to_physical().to_list() for name in ("start", "end")}
        columns |= {name: list(map(format_span_id, columns[name])) for name in _SPAN_ID_COLUMNS}
        columns["trace_id"] = list(map(bytes.hex, columns["trace_id"]))
        return Timeline(
            map(TimelineSpan, *(columns[name] for name in _TIMELINE_COLUMNS), strict=True), self._load_reports
        )

    def _load_reports(self, spans: Sequence[TimelineSpan]) -> dict[TimelineSpan, SpanData]:
        pointers = [(span.log_id, span.seq) for span in spans]
        if self.event_count:
            span_keys = format_literals((bytes.fromhex(span.trace_id), int(span.span_id, 16)) for span in spans)
            pointers += self.client.query_frame(
                f"SELECT log_id, seq FROM events FINAL WHERE {self._key_predicate} AND kind = {Kind.LOG}"
                f" AND NOT repeat AND (trace_id, span_id) IN ({span_keys})"
            ).rows()
        batch = records.fetch_records(self.client, pl.DataFrame(pointers, records.POINTER, orient="row"))
        records_by_span = _group_by_span(batch.to_records())
        return {span: SpanData.from_records(records_by_span[span.key]) for span in spans if span.key in records_by_span}


def build_thread_key_predicate(tenant: str, opened_ns: int, thread_id: str) -> str:
    """Return a predicate on the sort key only. It is safe in PREWHERE, which is faster than the planner's choice."""
    return f"tenant = {format_literal(tenant)} AND opened = {opened_ns} AND thread_id = {format_literal(thread_id)}"


def _build_trace_predicate(tenant: str, trace_id: str) -> str:
    return f"tenant = {format_literal(tenant)} AND trace_id = {format_literal(bytes.fromhex(trace_id))}"


def _build_span_predicate(trace_id: str, span_id: str) -> str:
    return f"trace_id = {format_literal(bytes.fromhex(trace_id))} AND span_id = {int(span_id, 16)}"


def _query_spans(client: ClickHouseClient, key_predicate: str, clauses: str) -> pl.DataFrame:
    return client.query_frame(
        f"SELECT {', '.join(_TIMELINE_COLUMNS)} FROM spans FINAL PREWHERE {key_predicate} {clauses}"
    )


def _query_threads(
    client: ClickHouseClient, tenant: str, clauses: str, parameters: dict[str, object] | None = None
) -> list[ThreadReader]:
    sql = f"SELECT {_THREAD_COLUMNS} FROM threads FINAL WHERE tenant = {format_literal(tenant)} AND {clauses}"
    return [ThreadReader(client, **row) for row in client.query_rows(sql, parameters)]


def _group_by_span(span_records: Sequence[Record]) -> RecordsBySpan:
    records_by_span = defaultdict(list)
    for record in sorted(span_records, key=lambda record: (record.kind, record.start or record.end)):
        records_by_span[record.trace_id, record.span_id].append(record)
    return records_by_span


def find_thread(client: ClickHouseClient, tenant: str, thread_id: str) -> ThreadReader | None:
    return next(iter(_query_threads(client, tenant, f"thread_id = {format_literal(thread_id)}")), None)


def list_trace_threads(client: ClickHouseClient, tenant: str, trace_id: str) -> list[ThreadReader]:
    thread_ids = f"SELECT thread_id FROM traces FINAL PREWHERE {_build_trace_predicate(tenant, trace_id)}"
    return _query_threads(client, tenant, f"thread_id IN ({thread_ids})")


def load_span_timeline(
    client: ClickHouseClient, tenant: str, trace_id: str, span_id: str
) -> tuple[ThreadReader, Timeline] | None:
    """Return the only thread that can contain the span, and its timeline, limited to `MAX_NEARBY_SPANS` spans."""
    keys = client.query_arrow(
        f"SELECT opened, thread_id FROM traces FINAL PREWHERE {_build_trace_predicate(tenant, trace_id)}"
    )
    if len(keys) > 1:
        where = f"{IN_TRACE} AND {_build_span_predicate(trace_id, span_id)}"
        parameters = {"tenant": tenant, "trace_id": trace_id}
        keys = client.query_arrow(f"SELECT opened, thread_id FROM spans FINAL WHERE {where}", parameters)
    if not keys:
        return None
    opened_ns, thread_id = (column[0].as_py() for column in keys.columns)
    thread_future = client.submit_query(find_thread, client, tenant, thread_id)
    key_predicate = build_thread_key_predicate(tenant, opened_ns, thread_id)
    spans = _query_spans(client, key_predicate, f"LIMIT {MAX_NEARBY_SPANS + 1}")
    if not (thread := thread_future.result()):
        return None
    if spans.height > MAX_NEARBY_SPANS or thread.opened_ns != opened_ns:
        spans = thread._query_nearby_spans(trace_id, span_id)
    return thread, thread._build_timeline(spans)


def _build_threads_predicate(tenant: str, thread_ids: Sequence[str]) -> str:
    scope = f"tenant = {format_literal(tenant)} AND thread_id IN ({format_literals(thread_ids)})"
    return f"{scope} AND (opened, thread_id) IN (SELECT opened, thread_id FROM threads FINAL WHERE {scope})"


def list_first_spans(
    client: ClickHouseClient,
    tenant: str,
    thread_ids: Sequence[str],
    operations: Sequence[str],
    fallback_operations: Sequence[str],
) -> pl.DataFrame:
    """Return each thread's first span with one of `operations`, then its first with one of `fallback_operations`."""
    return client.query_frame(
        "SELECT thread_id, operation, log_id, seq, trace_id, span_id,"
        f" operation IN ({format_literals(fallback_operations)}) AS is_fallback FROM spans FINAL"
        f" WHERE {_build_threads_predicate(tenant, thread_ids)}"
        f" AND operation IN ({format_literals([*operations, *fallback_operations])})"
        " ORDER BY is_fallback, start LIMIT 1 BY thread_id, is_fallback"
    )


def list_log_pointers(client: ClickHouseClient, tenant: str, spans: pl.DataFrame) -> pl.DataFrame:
    """Return pointers to the log records of `spans`, which has `thread_id`, `trace_id` and `span_id`."""
    return client.query_frame(
        "SELECT log_id, seq, trace_id FROM events FINAL"
        f" WHERE {_build_threads_predicate(tenant, spans['thread_id'].unique().to_list())} AND kind = {Kind.LOG}"
        f" AND NOT repeat AND {build_in_predicate(spans['trace_id', 'span_id'])} LIMIT {_MAX_FIRST_LOG_RECORDS}"
    )


def load_content_records(client: ClickHouseClient, pointers: pl.DataFrame, max_content_bytes: int) -> RecordsBySpan:
    """Return the envelope and content of the records at `pointers` that have 1 to `max_content_bytes` of content."""
    size_predicate = f"length(content) BETWEEN 1 AND {max_content_bytes}"
    return _group_by_span(
        records.fetch_records(client, pointers, [Part.ENVELOPE, Part.CONTENT], size_predicate).to_records()
    )


@dataclass(frozen=True, kw_only=True)
class CandidateFilter:
    """A thread must meet every criterion, though not necessarily in the same record."""

    tenant: str
    tool: str | None = None
    texts: Sequence[str] = ()
    """Each must occur in a value of the content or the envelope."""
    attributes: Sequence[tuple[Sequence[str], str]] = ()
    """Pairs of alternative keys and the value that one of them must have."""
    span_values: Mapping[str, str] = field(default_factory=dict)
    """The values that one span must have in these columns. The keys must not come from a request."""


def list_candidate_threads(
    client: ClickHouseClient, candidate_filter: CandidateFilter, after: tuple[int, str] | None, limit: int
) -> list[ThreadReader]:
    """Return the threads that match `candidate_filter`, newest first."""
    tenant = candidate_filter.tenant
    parameters: dict[str, object] = {"tenant": tenant}
    predicates = [f"has(tools, {format_literal(candidate_filter.tool)})"] if candidate_filter.tool else []
    for index, text in enumerate(filter(str.strip, candidate_filter.texts)):
        parameters[f"text_{index}"] = search.build_text_pattern(text[: search.MAX_TEXT_LENGTH])
        alternatives = [search.build_text_predicate(f"text_{index}", part) for part in ("content", "envelope")]
        predicates.append(search.build_thread_predicate(f"({' OR '.join(alternatives)})"))
    for index, (keys, value) in enumerate(candidate_filter.attributes):
        key_parameters = {f"key_{index}_{key_index}": key for key_index, key in enumerate(keys)}
        parameters |= {f"value_{index}": value, **key_parameters}
        alternatives = [search.build_attribute_predicate(name, f"value_{index}") for name in key_parameters]
        predicates.append(search.build_thread_predicate(f"({' OR '.join(alternatives)})"))
    if span_values := candidate_filter.span_values:
        where = " AND ".join(
            f"{name} = {format_literal(value)}" for name, value in {"tenant": tenant, **span_values}.items()
        )
        predicates.append(f"thread_id IN (SELECT thread_id FROM spans FINAL WHERE {where})")
    if after:
        predicates.append(f"(opened, thread_id) < {format_literal(after)}")
    clauses = f"{' AND '.join(predicates) or 1} ORDER BY opened DESC, thread_id DESC LIMIT {limit}"
    return _query_threads(client, tenant, clauses, parameters)
