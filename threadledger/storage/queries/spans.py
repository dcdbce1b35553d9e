"""Queries on the `spans` table, in order of start time or of arrival."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import build_in_predicate, format_literal, format_timestamp
from threadledger.storage.queries import records
from threadledger.storage.queries.derived_rows import IN_THREAD, load_progress

Row = dict[str, Any]
LogOffsets = Mapping[str, int]
"""A position in the order of arrival: the next sequence number of each log id."""

MAX_TAIL_RECORDS_PER_LOG = 2000

_PREDICATE_TEMPLATES = {"data_class": "has(splitByChar(',', data_classes), {})", "trace_id": "trace_id = unhex({})"}


@dataclass(frozen=True, kw_only=True)
class SpanFilter:
    tenant: str
    since_ns: int | None = None
    until_ns: int | None = None
    column_values: Mapping[str, str | bool] = field(default_factory=dict)
    """The required value of each column, or of `data_class`. The keys must not come from a request."""


def list_spans(
    client: ClickHouseClient,
    span_filter: SpanFilter,
    thread_id: str | None,
    after: tuple[int, int, str] | None,
    limit: int,
) -> list[Row]:
    """Return the spans of `thread_id` oldest first, or of all threads newest first. Each row gets a `start_ns`."""
    return _query_spans(client, span_filter, [], limit, thread_id, after)


def get_materialized_offsets(client: ClickHouseClient) -> dict[str, int]:
    """Return the offsets below which every span has a row."""
    return dict(load_progress(client).offsets)


def list_latest_spans(
    client: ClickHouseClient, span_filter: SpanFilter, end_offsets: LogOffsets, limit: int
) -> list[Row]:
    """Return the `limit` spans below `end_offsets` that started last, oldest first."""
    if not (end_offsets and limit):
        return []
    predicate = " OR ".join(
        f"(log_id = {format_literal(log_id)} AND seq < {seq})" for log_id, seq in end_offsets.items()
    )
    return _query_spans(client, span_filter, [f"({predicate})"], limit)[::-1]


def list_spans_after(
    client: ClickHouseClient, span_filter: SpanFilter, start_offsets: LogOffsets, end_offsets: LogOffsets
) -> tuple[list[Row], dict[str, int]]:
    """Return the next spans from `start_offsets`, oldest first, and the offsets that follow them.

    The rows are located through their trace ids, which avoids a table scan.
    """
    next_offsets, rows = dict(start_offsets), []
    tenant_predicate = f"tenant = {format_literal(span_filter.tenant)}"
    for log_id, end_offset in end_offsets.items():
        start = start_offsets.get(log_id, 0)
        if (end := min(end_offset, start + MAX_TAIL_RECORDS_PER_LOG)) <= start:
            continue
        next_offsets[log_id] = end
        range_predicate = records.build_range_predicate(log_id, start, end)
        thread_keys = client.query_frame(
            f"SELECT DISTINCT opened, thread_id FROM traces FINAL WHERE {tenant_predicate}"
            f" AND trace_id IN (SELECT trace_id FROM records WHERE {range_predicate} AND {tenant_predicate})"
        )
        if thread_keys.height:
            predicates = [
                build_in_predicate(thread_keys),
                f"log_id = {format_literal(log_id)} AND seq >= {start} AND seq < {end}",
            ]
            rows += _query_spans(client, span_filter, predicates, MAX_TAIL_RECORDS_PER_LOG)
    return sorted(rows, key=lambda row: row["start_ns"]), next_offsets


def _query_spans(
    client: ClickHouseClient,
    span_filter: SpanFilter,
    extra_predicates: Sequence[str],
    limit: int,
    thread_id: str | None = None,
    after: tuple[int, int, str] | None = None,
) -> list[Row]:
    scope, operator, direction = (
        ("tenant = {tenant:String}", "<", "DESC") if thread_id is None else (IN_THREAD, ">", "ASC")
    )
    predicates = [scope, *_build_predicates(span_filter), *extra_predicates]
    if after:
        bound = format_literal((after[0], after[1], after[2].upper()))
        predicates.append(f"(toUnixTimestamp64Nano(start), span_id, hex(trace_id)) {operator} {bound}")
    parameters = {"tenant": span_filter.tenant, "thread_id": thread_id or ""}
    order_by = f"ORDER BY start {direction}, span_id {direction}, trace_id {direction} LIMIT {limit}"
    where = " AND ".join(predicates)
    if thread_id is None:
        keys = client.query_frame(
            f"SELECT tenant, opened, thread_id, seq FROM spans FINAL WHERE {where} {order_by}", parameters
        )
        where += f" AND {build_in_predicate(keys)}"
    sql = f"SELECT *, toUnixTimestamp64Nano(start) AS start_ns FROM spans FINAL WHERE {where} {order_by}"
    return client.query_rows(sql, parameters)


def _build_predicates(span_filter: SpanFilter) -> list[str]:
    predicates = [
        _PREDICATE_TEMPLATES.get(name, f"`{name}` = {{}}").format(format_literal(value))
        for name, value in span_filter.column_values.items()
    ]
    bounds = ((">=", span_filter.since_ns), ("<", span_filter.until_ns))
    return predicates + [
        f"start {operator} {format_timestamp(bound)}" for operator, bound in bounds if bound is not None
    ]
