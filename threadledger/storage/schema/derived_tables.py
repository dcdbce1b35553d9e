"""Definitions of the derived tables, built from the columns that the processors declare.

Rows are sorted by `opened`, the arrival time of their thread's first record. New rows therefore go to the end, merges
and FINAL have little to do, and the cost of materializing does not grow with the size of the store.
"""

from dataclasses import astuple, replace

import orjson
import xxhash

from threadledger.processors.derivation import aggregates
from threadledger.processors.derivation.derive import COLUMNS, TABLES
from threadledger.processors.derivation.schema import ID, TEXT, Columns
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.ddl import TableDefinition
from threadledger.storage.clickhouse.settings import MERGE_IDLE_PARTITION_SETTINGS

TABLE_COLUMNS: dict[str, Columns] = {
    **COLUMNS,
    "volumes": COLUMNS["threads"],
    "usage_hours": aggregates.HOURS,
    "progress": {"log_id": TEXT, "settled": ID},
}
RECORD_TABLES = ("spans", "events")
"""Their sort keys omit `volume`: a record is in one volume, while a finding or checkpoint may be in several."""
SORT_KEYS: dict[str, tuple[str, ...]] = {
    **{
        name: ("tenant", "opened", "thread_id", *table.key, *(() if name in RECORD_TABLES else ("volume",)))
        for name, table in TABLES.items()
    },
    "traces": ("tenant", "trace_id", "thread_id", "volume"),
    "threads": ("tenant", "thread_id"),
    "volumes": ("tenant", "thread_id", "volume"),
    "usage_hours": tuple(aggregates.HOUR_KEY),
    "progress": ("log_id",),
}
INDEXED_TIME_COLUMNS = {"spans": ("start", "end"), "events": ("time",)}

_VERSION_COLUMNS = {"version": ID.sql, "deleted": "UInt8"}
_TYPE_OVERRIDES = {"action_digest": "String CODEC(ZSTD(1))"}  # LZ4 does not compress hex digits
_PARTITION_BY_MONTH = "toYYYYMM(toDateTime(intDiv(opened, 1000000000), 'UTC'))"
# The more parts a merge waits for, the less often a row is rewritten. Parts of `spans` barely overlap, so having many
# of them costs queries little.
_MIN_PARTS_PER_MERGE = {"spans": 24, "progress": 30}
# A merge pays for each granule of each column, and in any one workload half the columns of `spans` have only defaults.
# A mutation fails on a part that lacks a sort key column, so these settings must not be used on `records`.
_SKIP_EMPTY_COLUMNS: dict[str, str | int] = {
    "serialization_info_version": "with_missing_columns",
    "skip_empty_columns_on_insert": 1,
}


def _define_table(name: str) -> TableDefinition:
    columns = {key: _TYPE_OVERRIDES.get(key, column.sql) for key, column in TABLE_COLUMNS[name].items()}
    return TableDefinition(
        name=name,
        columns=columns | _VERSION_COLUMNS,
        minmax_indexes=INDEXED_TIME_COLUMNS.get(name, ()),
        engine_arguments=tuple(_VERSION_COLUMNS),
        partition_by=_PARTITION_BY_MONTH if "opened" in SORT_KEYS[name] else "",
        order_by=SORT_KEYS[name],
        settings={
            "min_parts_to_merge_at_once": _MIN_PARTS_PER_MERGE.get(name, 6),
            **MERGE_IDLE_PARTITION_SETTINGS,
            "index_granularity": 8192 if name == "spans" else 2048,
        },
        embedded_settings=_SKIP_EMPTY_COLUMNS if name == "spans" else {},
    )


DEFINITIONS = {name: _define_table(name) for name in TABLE_COLUMNS}
SCHEMA_FINGERPRINT = xxhash.xxh3_64_hexdigest(orjson.dumps([astuple(table) for table in DEFINITIONS.values()]))
"""A hash of the values in the definitions. It depends neither on the DDL text nor on any name in the source code."""


def are_tables_current(client: ClickHouseClient) -> bool:
    """Return whether all derived tables exist, and were created from the current definitions."""
    tables = client.query_frame("SELECT name, comment FROM system.tables WHERE database = currentDatabase()")
    return ("progress", SCHEMA_FINGERPRINT) in tables.rows() and set(DEFINITIONS) <= set(tables["name"])


def invalidate_tables(client: ClickHouseClient) -> None:
    """Make the next coordinator that starts rebuild the derived tables."""
    client.drop_table("progress")


def recreate_tables(client: ClickHouseClient) -> None:
    """Recreate all derived tables. `progress` is dropped first and created last, so a crash is detected."""
    invalidate_tables(client)
    for name, table in DEFINITIONS.items():
        client.create_table(replace(table, comment=SCHEMA_FINGERPRINT) if name == "progress" else table, replace=True)
