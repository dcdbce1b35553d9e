"""Connection options, and the ClickHouse settings of sessions, queries and tables."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from threadledger.errors import BadInput

type ClickHouseSettings = Mapping[str, str | int]

DEFAULT_DATABASE = "threadledger"
OLD_PARTS_LIFETIME_SECONDS = 4
"""The minimum lifetime of a replaced part, and so the deadline for detecting a failed merge."""

DURABLE_TABLE_SETTINGS: ClickHouseSettings = {
    # By default ClickHouse syncs neither an inserted part nor the merged part that replaces it.
    "fsync_after_insert": 1,
    "fsync_part_directory": 1,
    "min_rows_to_fsync_after_merge": 1,
    "min_compressed_bytes_to_fsync_after_merge": 1,
    "min_compressed_bytes_to_fsync_after_fetch": 1,
    "old_parts_lifetime": OLD_PARTS_LIFETIME_SECONDS,
    "min_bytes_for_wide_part": 0,
    "min_rows_for_wide_part": 131072,
}
MERGE_IDLE_PARTITION_SETTINGS: ClickHouseSettings = {
    "min_age_to_force_merge_seconds": 7 * 86_400,
    "min_age_to_force_merge_on_partition_only": 1,
}
"""Merge a partition into one part after a week without inserts."""

SESSION_SETTINGS: ClickHouseSettings = {
    "output_format_arrow_compression_method": "none",
    "output_format_arrow_string_as_string": 1,
    "max_query_size": 256 * 2**20,
    "max_ast_elements": 10_000_000,
    "max_expanded_ast_elements": 10_000_000,
    "do_not_merge_across_partitions_select_final": 1,
    "async_insert": 0,
    "database_atomic_wait_for_drop_and_detach_synchronously": 1,  # or a replaced table's files outlive an erasure
    "input_format_defaults_for_omitted_fields": 0,
    "optimize_on_insert": 0,  # no insert contains a duplicate key, and checking for one doubles the cost
}
EMBEDDED_SESSION_SETTINGS: ClickHouseSettings = {
    "output_format_arrow_use_native_writer": 1,  # chDB still defaults to the slower writer that ClickHouse removed
    "local_filesystem_read_method": "pread",
    "use_skip_indexes_on_data_read": 0,  # or it prepares a read of each part, even one that the index excludes
}
CLUSTER_SESSION_SETTINGS: ClickHouseSettings = {
    # An insert returns once a majority of each shard's replicas has it. Only then is the spool segment released.
    "distributed_foreground_insert": 1,
    "insert_quorum": "auto",
    "insert_quorum_timeout": 60_000,
    # A read sees exactly the committed inserts, or fails. On a lagging replica the materializer would skip records.
    "insert_quorum_parallel": 0,
    "select_sequential_consistency": 1,
    "skip_unavailable_shards": 0,
    # Records and derived rows are sharded by different keys, so a subquery must read every shard.
    "distributed_product_mode": "global",
    "prefer_global_in_and_join": 0,  # with it a recursive query may never end: ClickHouse/ClickHouse#120059
    "distributed_ddl_output_mode": "none",  # wait for every host, and fail if one fails
}

INSERT_SETTINGS: ClickHouseSettings = {"max_threads": 1}
"""An insert is one block, and starting threads adds 10% to the cost of a small one."""
DROP_SETTINGS: ClickHouseSettings = {"max_table_size_to_drop": 0, "max_partition_size_to_drop": 0}
"""By default ClickHouse refuses to drop, replace or truncate a table or a partition over 50 GB."""
BULK_READ_SETTINGS = {"output_format_arrow_low_cardinality_as_dictionary": 1, "max_threads": 1}
"""Halves the CPU time of reading thousands of complete rows."""


def build_embedded_options(directory: Path) -> dict[str, Any]:
    """Return the driver options for an embedded engine that stores its data in `directory`."""
    chdb_options = {"config-file": str(Path(__file__).with_name("engine.xml"))}
    return {"interface": "chdb", "path": str(directory), "chdb_options": chdb_options, "database": DEFAULT_DATABASE}


def parse_server_url(url: str) -> dict[str, Any]:
    """Return the driver options for the value of `--clickhouse-url`."""
    url_parts = urlsplit(url)
    try:
        port = url_parts.port
    except ValueError:
        port = -1
    if url_parts.scheme not in ("http", "https") or not url_parts.hostname or port == -1:
        raise BadInput("--clickhouse-url must look like http://user:password@host:8123/database")
    database = unquote(url_parts.path.strip("/")) or DEFAULT_DATABASE
    if not re.fullmatch(r"[\w-]+", database, re.ASCII):
        raise BadInput("the database name in --clickhouse-url may contain only letters, digits, _ and -")
    return {
        "interface": url_parts.scheme,
        "host": url_parts.hostname,
        "port": port,
        "username": unquote(url_parts.username or "default"),
        "password": unquote(url_parts.password or ""),
        "database": database,
        "compress": False,
        "connect_timeout": 3,
        "autogenerate_session_id": False,
        "query_retries": 1,
    }
