"""Finds the records that an erasure, a legal hold or retention applies to."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import orjson
import polars as pl

from threadledger.common.timestamps import MAX_TIMESTAMP_NS
from threadledger.processors.content import evaluations
from threadledger.records.attested.base import SeqRanges
from threadledger.records.attested.erasure import IdentityLinks
from threadledger.records.attested.registry import NON_EXPIRING_NAMES
from threadledger.records.batch import EMPTY_TRACE_ID
from threadledger.records.packing import FIELD_DELIMITER, VALUE_DELIMITER
from threadledger.records.record import Kind
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import (
    build_in_predicate,
    format_literal,
    format_literals,
    format_timestamp,
)
from threadledger.storage.queries import records
from threadledger.storage.queries.filters import build_seq_ranges_predicate

_NO_QUERY_LOG_SETTINGS = {"log_queries": 0}  # a server's query log would retain the id that is being erased
_RESPONSE_ID_KEY = "gen_ai.response.id"
_MAX_TIME_NS = 2**62  # differences of times stay within Int64
_RECEIVED_SQL = "toUnixTimestamp64Nano(received)"
_START_SQL = (
    f"if(kind = {Kind.ATTESTED} OR greatest(start, end) = 0, {_RECEIVED_SQL},"
    f" toInt64(least(if(start > 0, start, end), {_MAX_TIME_NS})))"
)
_END_SQL = f"if(kind = {Kind.SPAN}, greatest(toInt64(least(end, {_MAX_TIME_NS})), {_START_SQL}), {_START_SQL})"
_SENDER_SQL = (
    "cityHash64(JSONExtractString(source, 'resource', 'service.name'),"
    " JSONExtractString(source, 'resource', 'host.name'))"
)
_HAS_ERASABLE_PART_SQL = "(content_salt != '' OR personal_salt != '')"

RECORD_COLUMNS = [
    *("log_id", "seq", "kind", "is_span", "name", "operation", "trace_id", "span_id", "parent_span_id", "response_id"),
    *("thread_id", "thread_source", "own_thread_id", "own_user", "personal", "has_content", "is_erased"),
    *("received", "start", "end", "sender"),
]
"""`is_span` is false for a resent span. `start` and `end` are never 0, and are equal for a log record."""


class UserFilter(NamedTuple):
    """Matches the records whose personal part has one of `part_hashes`, or whose user is one of `user_ids`."""

    part_hashes: Collection[int]
    user_ids: Collection[str] = ()


class LateRecordFilter(NamedTuple):
    """Matches the erasable records in `ranges_by_log` that may have started by `time_ns`, despite any clock offset."""

    ranges_by_log: SeqRanges
    time_ns: int
    max_delivery_delay_ns: int


class PersonalPart(NamedTuple):
    tenant: str
    data: bytes
    hash: int


def load_records_by_pointer(client: ClickHouseClient, tenant: str, pointers: pl.DataFrame) -> pl.DataFrame:
    """Return `RECORD_COLUMNS` of the records at `pointers`."""
    return _load_records(client, tenant, build_in_predicate(pointers[records.POINTER].unique()))


def load_records_by_span(client: ClickHouseClient, tenant: str, span_keys: Iterable[tuple[bytes, int]]) -> pl.DataFrame:
    """Return `RECORD_COLUMNS` of the records with these pairs of trace id and span id."""
    return _load_records(client, tenant, _build_membership_predicate("(trace_id, span_id)", span_keys))


def load_records_by_range(client: ClickHouseClient, tenant: str, ranges_by_log: SeqRanges) -> pl.DataFrame:
    """Return `RECORD_COLUMNS` of the records in `ranges_by_log`."""
    return _load_records(client, tenant, build_seq_ranges_predicate(ranges_by_log))


def load_trace_records(
    client: ClickHouseClient,
    tenant: str,
    thread_ids: Collection[str],
    trace_ids: Collection[bytes],
    user: UserFilter | None,
) -> pl.DataFrame:
    """Return `RECORD_COLUMNS` of the matching records, and of all records in their traces and in `trace_ids`.

    A record matches if it is in one of `thread_ids`, names one, or passes `user`.
    """
    is_match = (
        f"({_build_membership_predicate('thread_id', thread_ids)}"
        f" OR {_build_membership_predicate('own_thread_id', thread_ids)}"
        f" OR {_build_user_predicate(tenant, user) if user else '0'})"
    )
    traces = _build_union_sql(
        "trace_id", f"{_build_tenant_predicate(tenant)} AND {is_match} AND trace_id != {format_literal(EMPTY_TRACE_ID)}"
    )
    predicate = f"({is_match} OR trace_id IN ({traces}) OR {_build_membership_predicate('trace_id', trace_ids)})"
    return _load_records(client, tenant, predicate)


def load_sender_offsets(client: ClickHouseClient, tenant: str, senders: Iterable[int], before_ns: int) -> pl.DataFrame:
    """Return the clock offsets of `senders` in the day up to `before_ns`, in buckets of 10 seconds.

    `offset` is a bucket's greatest end time less arrival time, and `duration` is the time between its arrivals.
    """
    return client.query_frame(
        f"SELECT {_SENDER_SQL} AS sender, max({_END_SQL} - {_RECEIVED_SQL}) AS offset,"
        f" max({_RECEIVED_SQL}) - min({_RECEIVED_SQL}) AS duration FROM records"
        f" WHERE {_build_tenant_predicate(tenant)} AND kind != {Kind.ATTESTED}"
        f" AND {_build_membership_predicate('sender', senders)}"
        f" AND received BETWEEN {format_timestamp(before_ns - 86_400 * 10**9)} AND {format_timestamp(before_ns)}"
        f" GROUP BY sender, intDiv({_END_SQL} - {_RECEIVED_SQL}, {10 * 10**9})"
    )


def load_calls(client: ClickHouseClient, tenant: str, response_ids: Iterable[str]) -> pl.DataFrame:
    return client.query_frame(
        "SELECT response_id, thread_id, trace_id, span_id, toUnixTimestamp64Nano(spans.start) AS start_ns"
        f" FROM spans FINAL WHERE {_build_tenant_predicate(tenant)}"
        f" AND {_build_membership_predicate('response_id', response_ids)}"
    ).rename({"start_ns": "start"})


def load_part_sizes(client: ClickHouseClient, pointers: pl.DataFrame) -> pl.DataFrame:
    columns = "log_id, seq, length(content) AS content_bytes, length(personal) AS personal_bytes"
    return client.query_frame(f"SELECT {columns} FROM records WHERE {records.build_pointer_predicate(pointers)}")


def load_personal_parts(client: ClickHouseClient) -> list[PersonalPart]:
    """Return the distinct personal parts of all tenants."""
    return _load_personal_parts(client, "1")


def search_personal_parts(client: ClickHouseClient, tenant: str, texts: Collection[str]) -> list[PersonalPart]:
    """Return the distinct personal parts that contain one of `texts`, as it is or JSON-encoded."""
    has_text = _build_search_predicate("personal", [*texts, *(orjson.dumps(text).decode() for text in texts)])
    return _load_personal_parts(client, f"{_build_tenant_predicate(tenant)} AND {has_text}")


def load_late_personal_parts(
    client: ClickHouseClient, tenant: str, late_filter: LateRecordFilter
) -> list[PersonalPart]:
    return _load_personal_parts(client, f"{_build_tenant_predicate(tenant)} AND {_build_late_predicate(late_filter)}")


def load_erasable_records(client: ClickHouseClient, late_filter: LateRecordFilter) -> pl.DataFrame:
    """Return the ids of the erasable records in the filter's ranges. `is_late` marks those that match it."""
    return client.query_frame(
        f"SELECT log_id, seq, tenant, kind, trace_id, span_id, {_START_SQL} AS start_ns,"
        f" {_RECEIVED_SQL} AS received_ns, toBool({_build_late_predicate(late_filter)}) AS is_late"
        f" FROM records WHERE {build_seq_ranges_predicate(late_filter.ranges_by_log)} AND {_HAS_ERASABLE_PART_SQL}"
    ).rename(lambda name: name.removesuffix("_ns"))


def load_late_assignments(client: ClickHouseClient, tenant: str, late_filter: LateRecordFilter) -> pl.DataFrame:
    """Return the threads and traces of the records that match `late_filter`, including those of replaced rows."""
    is_tenant = _build_tenant_predicate(tenant)
    pointers = f"SELECT log_id, seq FROM records WHERE {is_tenant} AND {_build_late_predicate(late_filter)}"
    predicate = (
        f"{is_tenant} AND {build_seq_ranges_predicate(late_filter.ranges_by_log)} AND (log_id, seq) IN ({pointers})"
    )
    rows = _build_union_sql("thread_id, own_thread_id, trace_id", predicate, final=False)
    return client.query_frame(f"SELECT DISTINCT * FROM ({rows})")


def find_surviving_traces(client: ClickHouseClient, tenant: str, ranges_by_log: SeqRanges) -> list[bytes]:
    """Return the traces that have records both inside and outside `ranges_by_log`."""
    is_tenant, is_in_range = _build_tenant_predicate(tenant), build_seq_ranges_predicate(ranges_by_log)
    inside = _build_union_sql("trace_id", f"{is_tenant} AND {is_in_range}")
    outside = _build_union_sql("trace_id", f"{is_tenant} AND NOT {is_in_range} AND trace_id IN ({inside})")
    return client.query_frame(f"SELECT DISTINCT trace_id FROM ({outside})")["trace_id"].to_list()


def find_records_by_attribute(
    client: ClickHouseClient, tenant: str, keys: Iterable[str], values: Collection[str]
) -> pl.DataFrame:
    """Return the pointers of the records whose envelope has one of `values` under one of `keys`."""
    fields = [
        key.encode() + VALUE_DELIMITER + type_ + value.encode()
        for key in keys
        for type_ in (b"s", b"i")
        for value in values
    ]
    is_match = _build_membership_predicate("field", fields)
    has_field = f"arrayExists(field -> {is_match}, splitByString({format_literal(FIELD_DELIMITER)}, envelope))"
    predicate = f"{_build_tenant_predicate(tenant)} AND {_build_search_predicate('envelope', values)} AND {has_field}"
    return client.query_frame(f"SELECT log_id, seq FROM records WHERE {predicate}")


def find_identity_links(client: ClickHouseClient, tenant: str, search_keys: Collection[str]) -> list[str]:
    """Return, as JSON, the elements of `IdentityLinks.links` that contain one of `search_keys`."""
    predicate = (
        f"kind = {Kind.ATTESTED} AND name = {format_literal(IdentityLinks.NAME)} AND {_build_tenant_predicate(tenant)}"
    )
    _, value = _build_field_sql("links", b"j")
    links = f"SELECT arrayJoin(JSONExtractArrayRaw({value})) AS link FROM records WHERE {predicate}"
    has_key = f"arrayExists(key -> {_build_membership_predicate('key', search_keys)}, splitByChar('\"', link))"
    return client.query_frame(f"SELECT DISTINCT link FROM ({links}) WHERE {has_key}")["link"].to_list()


def resolve_thread_hashes(client: ClickHouseClient, tenant: str, hashes: Collection[str]) -> set[str]:
    has_hash = _build_membership_predicate("lower(hex(substring(SHA256(thread_id), 1, 16)))", hashes)
    sql = f"SELECT thread_id FROM threads FINAL WHERE {_build_tenant_predicate(tenant)} AND {has_hash}"
    return set(client.query_frame(sql)["thread_id"])


def find_response_references(client: ClickHouseClient, tenant: str, response_ids: Iterable[str]) -> pl.DataFrame:
    """Return the log records and evaluations that name one of `response_ids`."""
    has_id = _build_membership_predicate("response_id", response_ids)
    return _load_response_references(client, _build_tenant_predicate(tenant), has_id)


def load_response_references(client: ClickHouseClient, ranges_by_log: SeqRanges) -> pl.DataFrame:
    """Return the log records and evaluations in `ranges_by_log` that name any response."""
    return _load_response_references(client, build_seq_ranges_predicate(ranges_by_log), "response_id != ''")


def count_records(client: ClickHouseClient, tenant: str) -> int:
    return int(client.query_frame(f"SELECT count() FROM records WHERE {_build_tenant_predicate(tenant)}").item())


def find_mentions(client: ClickHouseClient, tenant: str, texts: Collection[str]) -> pl.DataFrame:
    """Return the records that contain one of `texts` in any letter case, and in which parts."""
    in_envelope = " OR ".join(_build_search_predicate(column, texts) for column in ("name", "source", "envelope"))
    return client.query_frame(
        f"SELECT log_id, seq, toBool({in_envelope}) AS in_envelope,"
        f" toBool({_build_search_predicate('content', texts)}) AS in_content,"
        f" toBool({_build_search_predicate('personal', texts)}) AS in_personal FROM records"
        f" WHERE {_build_tenant_predicate(tenant)} AND (in_envelope OR in_content OR in_personal)",
        settings=_NO_QUERY_LOG_SETTINGS,
    )


def find_affected_threads(client: ClickHouseClient, ranges_by_log: SeqRanges) -> pl.DataFrame:
    """Return the threads of the records in `ranges_by_log`, including those of replaced rows, oldest first.

    `first_time_ns` is when the thread was first received, and `last_time_ns` when the last of these records was.
    """
    rows = _build_union_sql(
        "tenant, thread_id, opened, received", build_seq_ranges_predicate(ranges_by_log), final=False
    )
    return client.query_frame(
        "SELECT tenant, thread_id, min(opened) AS first_time_ns,"
        f" max(greatest(toUInt64({_RECEIVED_SQL}), opened)) AS last_time_ns"
        f" FROM ({rows}) GROUP BY tenant, thread_id ORDER BY first_time_ns"
    )


def find_expiry_candidates(
    client: ClickHouseClient, log_id: str, cutoff_ns: int, start_seq: int, limit: int, *, deletes_records: bool
) -> pl.DataFrame:
    """Return a range of up to `limit` records received before `cutoff_ns`, from the first due one at `start_seq` on.

    `can_expire` marks the records that retention applies to, and `is_due` those of them that have data left to remove.
    """
    can_expire = f"NOT (kind = {Kind.ATTESTED} AND (tenant = '' OR name IN ({format_literals(NON_EXPIRING_NAMES)})))"
    is_old = f"log_id = {format_literal(log_id)} AND received < {format_timestamp(cutoff_ns)}"
    is_due = can_expire if deletes_records else f"{can_expire} AND content_salt != ''"
    sql = f"SELECT minOrNull(seq) FROM records WHERE {is_old} AND seq >= {start_seq} AND {is_due}"
    first_seq = client.query_frame(sql).item()
    is_in_range = build_seq_ranges_predicate({} if first_seq is None else {log_id: [(first_seq, first_seq + limit)]})
    return client.query_frame(
        f"SELECT seq, tenant, toBool({is_due}) AS is_due, toBool({can_expire}) AS can_expire FROM records"
        f" WHERE {is_old} AND {is_in_range}"
    )


def _load_records(client: ClickHouseClient, tenant: str, predicate: str) -> pl.DataFrame:
    """Return `RECORD_COLUMNS` of the records whose row in `spans` or `events` matches `predicate`."""
    predicate = f"{_build_tenant_predicate(tenant)} AND {predicate}"
    common_columns = "log_id, seq, thread_id, own_thread_id, own_user, name"
    assignments = client.query_frame(
        f"SELECT {common_columns}, response_id, own_operation AS operation, thread_source, true AS is_span"
        f" FROM spans FINAL WHERE {predicate} UNION ALL"
        f" SELECT {common_columns}, '', '', '', false FROM events FINAL WHERE {predicate} AND position = 0",
        settings=_NO_QUERY_LOG_SETTINGS,
    )
    stored = client.query_frame(
        f"SELECT log_id, seq, kind, trace_id, span_id, parent_span_id, {_RECEIVED_SQL} AS received_ns,"
        f" {_START_SQL} AS start_ns, {_END_SQL} AS end_ns, {_SENDER_SQL} AS sender, personal,"
        " toBool(content_salt != '') AS has_content, toBool(personal_digest != '' OR content_digest != '') AS is_erased"
        f" FROM records WHERE {records.build_pointer_predicate(assignments)}",
        settings=records.STRINGS_AS_BYTES_SETTINGS,
    )
    stored = stored.cast({"log_id": pl.String}).rename(lambda name: name.removesuffix("_ns"))
    return assignments.join(stored, on=records.POINTER).sort(records.POINTER)[RECORD_COLUMNS]


def _load_personal_parts(client: ClickHouseClient, predicate: str) -> list[PersonalPart]:
    sql = f"SELECT DISTINCT tenant, personal, sipHash64(personal) FROM records WHERE personal != '' AND {predicate}"
    rows = client.query_frame(sql, settings=_NO_QUERY_LOG_SETTINGS | records.STRINGS_AS_BYTES_SETTINGS).cast(
        {"tenant": pl.String}
    )
    return [PersonalPart(*row) for row in rows.iter_rows()]


def _load_response_references(client: ClickHouseClient, record_predicate: str, id_predicate: str) -> pl.DataFrame:
    has_id, value = _build_field_sql(_RESPONSE_ID_KEY, b"s")
    event = format_literal(evaluations.EVENT_NAME)
    is_evaluation = f"toBool(name = {event} OR position(envelope, {event}) > 0)"
    return client.query_frame(
        f"SELECT tenant, log_id, seq, {value} AS response_id, {is_evaluation} AS is_evaluation FROM records"
        f" WHERE {record_predicate} AND kind = {Kind.LOG} AND {has_id} AND {id_predicate} UNION ALL"
        f" SELECT tenant, log_id, seq, JSONExtractString(data, {format_literal(_RESPONSE_ID_KEY)}) AS response_id, true"
        f" FROM events WHERE {record_predicate} AND name = {event} AND position > 0 AND {id_predicate}"
    )


def _build_user_predicate(tenant: str, user: UserFilter) -> str:
    has_hash = _build_membership_predicate("sipHash64(personal)", user.part_hashes)
    pointers = (
        f"SELECT log_id, seq FROM records WHERE {_build_tenant_predicate(tenant)} AND personal != '' AND {has_hash}"
    )
    return f"((log_id, seq) IN ({pointers}) OR {_build_membership_predicate('own_user', user.user_ids)})"


def _build_late_predicate(late_filter: LateRecordFilter) -> str:
    latest_arrival_ns = min(late_filter.time_ns + late_filter.max_delivery_delay_ns, MAX_TIMESTAMP_NS)
    return (
        f"{build_seq_ranges_predicate(late_filter.ranges_by_log)} AND {_HAS_ERASABLE_PART_SQL}"
        f" AND ({_START_SQL} <= {late_filter.time_ns}"
        f" OR {_RECEIVED_SQL} - ({_END_SQL} - {_START_SQL}) <= {latest_arrival_ns})"
    )


def _build_search_predicate(column: str, texts: Iterable[str]) -> str:
    return f"multiSearchAnyCaseInsensitive({column}, [{format_literals(texts)}])"


def _build_union_sql(columns: str, predicate: str, *, final: bool = True) -> str:
    modifier = "FINAL" if final else ""
    return " UNION ALL ".join(
        f"SELECT {columns} FROM {table} {modifier} WHERE {predicate}" for table in ("spans", "events")
    )


def _build_field_sql(key: str, type_: bytes) -> tuple[str, str]:
    """Return a predicate that the envelope has `key`, and an expression for its value."""
    prefix = FIELD_DELIMITER + key.encode() + VALUE_DELIMITER + type_
    position = f"position(envelope, {format_literal(prefix)})"
    return f"{position} > 0", f"substringIndex(substring(envelope, {position} + {len(prefix)}), x'ff', 1)"


def _build_tenant_predicate(tenant: str) -> str:
    return f"tenant = {format_literal(tenant)}"


def _build_membership_predicate(expression: str, values: Iterable[Any]) -> str:
    return f"{expression} IN ({members})" if (members := format_literals(values)) else "0"
