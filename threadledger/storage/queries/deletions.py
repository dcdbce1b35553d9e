"""Removes erased and expired data from ClickHouse's tables and files."""

import contextlib
import time

from threadledger.errors import UnavailableError
from threadledger.records.attested.base import SeqRanges
from threadledger.records.packing import Part
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.errors import ClickHouseError
from threadledger.storage.clickhouse.escaping import (
    format_literals,
)
from threadledger.storage.queries.filters import build_seq_ranges_predicate
from threadledger.storage.schema.derived_tables import TABLE_COLUMNS

_SYNCHRONOUS_MUTATION_SETTINGS = {"mutations_sync": 2, "alter_sync": 2}
_CLEANUP_TIMEOUT_SECONDS = 600
_CLEANUP_POLL_INTERVAL_SECONDS = 0.4
_ERASABLE_TABLES = ("records", *TABLE_COLUMNS)


def erase_part(client: ClickHouseClient, part: Part, ranges_by_log: SeqRanges) -> None:
    """Replace `part` and its salt by their digest, in the records of `ranges_by_log`."""
    column, salt = part.column, f"{part.column}_salt"
    predicate = f"{build_seq_ranges_predicate(ranges_by_log)} AND {salt} != ''"
    if client.query_frame(f"SELECT count() FROM records WHERE {predicate}").item():
        # The digest goes through hex, because a cast to String would drop its trailing zero bytes.
        assignments = f"{column}_digest = unhex(hex(SHA256(concat({salt}, {column})))), {column} = '', {salt} = ''"
        mutation = f"UPDATE {assignments} WHERE {predicate}"
        client.mutate_table("records", mutation, settings=_SYNCHRONOUS_MUTATION_SETTINGS)


def delete_records(client: ClickHouseClient, ranges_by_log: SeqRanges) -> None:
    """Delete the records of `ranges_by_log`, and keep their leaf hashes."""
    predicate = build_seq_ranges_predicate(ranges_by_log)
    client.execute(f"INSERT INTO absent_leaves SELECT log_id, seq, leaf FROM records WHERE {predicate}")
    client.mutate_table("records", f"DELETE WHERE {predicate}", settings=_SYNCHRONOUS_MUTATION_SETTINGS)


def purge_replaced_rows(client: ClickHouseClient, first_time_ns: int, last_time_ns: int) -> None:
    """Merge the derived rows of the threads first received in this period, so that no replaced row stays on disk."""
    month = "toYYYYMM(toDateTime(intDiv({}, 1000000000), 'UTC'))"
    is_in_period = (
        f"toUInt32OrZero(partition_id) BETWEEN {month.format(first_time_ns)} AND {month.format(last_time_ns)}"
    )
    partitions = client.query_frame(  # a single part contains no duplicate key
        f"SELECT DISTINCT table, partition_id FROM {client.parts_table} WHERE active AND table IN "
        f"({format_literals(TABLE_COLUMNS)})"
        f" AND (table IN ('threads', 'volumes') OR {is_in_period})"
        " GROUP BY host, table, partition_id HAVING count() > 1"
    )
    for table, partition in partitions.iter_rows():
        client.merge_partition(table, partition)


def wait_for_part_cleanup(client: ClickHouseClient) -> None:
    """Block until ClickHouse has deleted the files of the parts and tables that are inactive now."""
    sql = (
        f"SELECT host, table, name FROM {client.parts_table} WHERE NOT active AND _state != 'PreActive'"
        f" AND table IN ({format_literals(_ERASABLE_TABLES)}) UNION ALL"
        " SELECT '', '', toString(uuid) FROM system.dropped_tables WHERE database = currentDatabase()"
    )
    inactive_parts, deadline = set(client.query_frame(sql).iter_rows()), time.monotonic() + _CLEANUP_TIMEOUT_SECONDS
    while inactive_parts:
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"ClickHouse has not deleted {len(inactive_parts)} inactive parts after {_CLEANUP_TIMEOUT_SECONDS} s;"
                " the erasure continues in the background"
            )
        time.sleep(_CLEANUP_POLL_INTERVAL_SECONDS)
        for table in {table for _, table, _ in inactive_parts} - {""}:
            # Without this privilege, the wait lasts until the table's periodic cleanup, which runs every few minutes.
            with contextlib.suppress(ClickHouseError):
                client.start_cleanup(table)
        inactive_parts &= set(client.query_frame(sql).iter_rows())


def count_detached_parts(client: ClickHouseClient) -> int:
    """Count the parts that ClickHouse detached, as it does with a corrupt one. No mutation applies to them."""
    return int(
        client.query_frame("SELECT count() FROM system.detached_parts WHERE database = currentDatabase()").item()
    )
