"""Queries that find a thread's or a period's records without its derived rows, and the rows that reference them."""

from collections.abc import Iterator, Sequence

import polars as pl

from threadledger.records.packing import FIELD_DELIMITER, TYPE_CODES, VALUE_DELIMITER
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.escaping import format_literal, format_literals, format_timestamp
from threadledger.storage.queries.consistency import MAX_RESULT_ROWS, build_record_rows_sql
from threadledger.storage.queries.filters import ThreadFilter
from threadledger.storage.schema.base_tables import BLOCK_SIZE

_MAX_LITERAL_COUNT = 20_000
_SCAN_SETTINGS = {"max_threads": 2}


def count_records_by_block(client: ClickHouseClient, log_id: str, end_seq: int) -> dict[int, int]:
    """Return, by block index, the count of distinct stored sequence numbers below `end_seq`."""
    sql = (
        f"SELECT intDiv(seq, {BLOCK_SIZE}) AS block, groupBitmap(toUInt16(seq % {BLOCK_SIZE})) FROM records"
        f" WHERE log_id = {format_literal(log_id)} AND seq < {end_seq} GROUP BY block"
    )
    return dict(client.query_frame(sql, settings=_SCAN_SETTINGS).iter_rows())


def list_stored_seqs(client: ClickHouseClient, log_id: str, blocks: Sequence[int]) -> pl.Series:
    predicate = f"log_id = {format_literal(log_id)} AND intDiv(seq, {BLOCK_SIZE}) IN ({format_literals(blocks)})"
    return client.query_frame(f"SELECT seq FROM records WHERE {predicate}")["seq"]


def find_records_naming_thread(
    client: ClickHouseClient, tenant: str, thread_id: str, keys: Sequence[str], mapping_changed_ns: int
) -> pl.DataFrame:
    """Return `log_id`, `seq` and `trace_id` of a superset of the records in which one of `keys` is `thread_id`.

    A custom key is stored outside the envelope, or on the resource, only if there is a custom mapping. Pass the time
    of its last change as `mapping_changed_ns`, or 0 if there is none.
    """
    values = [VALUE_DELIMITER + bytes([value_type]) + thread_id.encode() for value_type in TYPE_CODES]
    fields = format_literals(key.encode() + value for key in keys for value in values)

    def build_predicate(column: str) -> str:
        return (
            f"(position({column}, {format_literal(thread_id)}) > 0 AND multiSearchAny({column}, "
            f"[{format_literals(values)}])"
            f" AND arrayExists(field -> field IN ({fields}), splitByString({format_literal(FIELD_DELIMITER)}, "
            f"{column})))"
        )

    predicates = [build_predicate("envelope")]
    if mapping_changed_ns:
        predicates += [
            f"received <= {format_timestamp(mapping_changed_ns)} AND {build_predicate(column)}"
            for column in ("content", "personal")
        ]
        has_value = f"{format_literal(thread_id)} IN (member.2, JSONExtractString(member.2))"
        members = "JSONExtractKeysAndValuesRaw(source, 'resource')"
        predicates.append(f"arrayExists(member -> member.1 IN ({format_literals(keys)}) AND {has_value}, {members})")
    selects = (
        f"SELECT log_id, seq, trace_id FROM records WHERE tenant = {format_literal(tenant)} AND {search_predicate}"
        for search_predicate in predicates
    )
    return client.query_frame(" UNION ALL ".join(selects), settings=_SCAN_SETTINGS)


def find_records_of_traces(client: ClickHouseClient, tenant: str, trace_ids: Sequence[bytes]) -> Iterator[pl.DataFrame]:
    for index in range(0, len(trace_ids), _MAX_LITERAL_COUNT):
        predicate = (
            f"tenant = {format_literal(tenant)} AND trace_id IN "
            f"({format_literals(trace_ids[index : index + _MAX_LITERAL_COUNT])})"
        )
        yield client.query_frame(f"SELECT log_id, seq FROM records WHERE {predicate}", settings=_SCAN_SETTINGS)


def find_derived_rows(client: ClickHouseClient, tenant: str, pointers: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield `log_id`, `seq` and `thread_id` of the rows for `pointers` that a query by thread would return."""
    for batch in pointers["log_id", "seq"].iter_slices(_MAX_LITERAL_COUNT):
        predicate = f"tenant = {format_literal(tenant)} AND (log_id, seq) IN ({format_literals(batch.iter_rows())})"
        rows = build_record_rows_sql("log_id, seq, opened, thread_id", predicate)
        threads = f"SELECT opened, thread_id FROM threads FINAL WHERE tenant = {format_literal(tenant)}"
        yield client.query_frame(
            f"SELECT log_id, seq, thread_id FROM ({rows}) WHERE thread_id = '' OR (opened, thread_id) IN ({threads})"
        )


def _build_range_predicate(log_id: str, first_seq: int, end_seq: int) -> str:
    return f"log_id = {format_literal(log_id)} AND seq >= {first_seq} AND seq < {end_seq}"


def find_arrival_range(
    client: ClickHouseClient, log_id: str, end_seq: int, since_ns: int | None, until_ns: int | None
) -> tuple[int, int]:
    """Return the smallest half-open range below `end_seq` with the records that arrived in the period."""
    predicate = _build_range_predicate(log_id, 0, end_seq)
    predicate += "" if since_ns is None else f" AND received >= {format_timestamp(since_ns)}"
    predicate += "" if until_ns is None else f" AND received < {format_timestamp(until_ns)}"
    first_seq, last_seq = client.query_frame(
        f"SELECT minOrNull(seq), maxOrNull(seq) FROM records WHERE {predicate}"
    ).row(0)
    return (0, 0) if first_seq is None else (first_seq, last_seq + 1)


def find_threads_outside(
    client: ClickHouseClient, log_id: str, first_seq: int, end_seq: int, thread_filter: ThreadFilter
) -> pl.DataFrame:
    """Return the threads that have rows for this range, but no row in `threads` that matches `thread_filter`."""
    key = "tenant, opened, thread_id"
    predicate = f"{_build_range_predicate(log_id, first_seq, end_seq)} AND thread_id != ''"
    return client.query_frame(
        f"SELECT DISTINCT {key} FROM ({build_record_rows_sql(key, predicate)})"
        f" WHERE ({key}) NOT IN (SELECT {key} FROM threads FINAL WHERE {thread_filter.to_sql()}) LIMIT "
        f"{MAX_RESULT_ROWS}"
    )


def find_events_without_thread(client: ClickHouseClient, log_id: str, first_seq: int, end_seq: int) -> pl.DataFrame:
    predicate = f"{_build_range_predicate(log_id, first_seq, end_seq)} AND thread_id = ''"
    return client.query_frame(f"SELECT log_id, seq FROM events FINAL WHERE {predicate}")


def find_calls_of_thread(client: ClickHouseClient, tenant: str, thread_id: str) -> pl.DataFrame:
    sql = "SELECT DISTINCT call_key, response_id FROM spans FINAL"
    return client.query_frame(
        f"{sql} WHERE tenant = {format_literal(tenant)} AND thread_id = {format_literal(thread_id)}"
    )
