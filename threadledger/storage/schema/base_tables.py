"""Definitions of the tables that are not derived. Each belongs to a migration, so a released one must not change."""

from threadledger.storage.clickhouse.ddl import TableDefinition
from threadledger.storage.clickhouse.settings import MERGE_IDLE_PARTITION_SETTINGS

BLOCK_SIZE = 16_384
"""The count of consecutive records that the sort key of `records` reorders by `near`."""

_LABEL = "LowCardinality(String)"
_SEQ = "UInt64 CODEC(Delta, LZ4)"
_HASH = "FixedString(32) CODEC(NONE)"
_COMPRESSED_TEXT = "String CODEC(ZSTD(1))"

MIGRATIONS = TableDefinition(
    name="migrations", columns={"name": "String", "applied": "DateTime DEFAULT now()"}, order_by="name"
)

RECORDS = TableDefinition(
    name="records",
    columns={
        "log_id": _LABEL,
        "seq": _SEQ,
        "tenant": _LABEL,
        "received": "DateTime64(9, 'UTC') CODEC(LZ4)",
        "kind": "UInt8",
        "trace_id": "FixedString(16)",
        "span_id": "UInt64 CODEC(NONE)",
        "parent_span_id": "UInt64",
        "name": _LABEL,
        "start": "UInt64",
        "end": "UInt64",
        "span_kind": "Int32",
        "status": "Int32",
        "flags": "UInt32",
        "source": _LABEL,
        "redaction": _LABEL,
        "envelope": _COMPRESSED_TEXT,
        "content": _COMPRESSED_TEXT,
        "personal": "String",
        "content_salt": "String",
        "personal_salt": "String",
        "content_digest": "String",
        "personal_digest": "String",
        "leaf": _HASH,
        # A locality hash. It makes a thread's records adjacent within a block, so their repeated history compresses.
        "near": "UInt16 DEFAULT toUInt16(cityHash64(trace_id))",
        # Used only to choose how many rows to read with one query.
        "size": "UInt32 MATERIALIZED length(envelope) + length(content)",
    },
    minmax_indexes=("kind", "received"),
    engine="MergeTree",
    partition_by="toYYYYMM(received)",
    order_by=("log_id", f"intDiv(seq, {BLOCK_SIZE})", "near", "seq"),
    settings={
        "index_granularity": 2048,
        "index_granularity_bytes": 2**20,
        "min_parts_to_merge_at_once": 32,
        **MERGE_IDLE_PARTITION_SETTINGS,
        "merge_max_block_size": 512,
        "enable_vertical_merge_algorithm": 0,
        "non_replicated_deduplication_window": 100,
    },
)

# After a crash, a row of the next three tables may be inserted twice, with identical values.
SEALS = TableDefinition(
    name="seals",
    columns={
        "log_id": _LABEL,
        "size": "UInt64",
        "number": "UInt64",
        "sealed": "DateTime64(9, 'UTC')",
        "note": _COMPRESSED_TEXT,
        "public_key": _LABEL,
        "voucher": _COMPRESSED_TEXT,
    },
    order_by=("log_id", "size"),
    settings={"index_granularity": 1024},
)

TREE_HASHES = TableDefinition(
    name="tree_hashes",
    columns={"log_id": _LABEL, "level": "UInt8", "position": "UInt64", "hash": _HASH},
    order_by=("log_id", "level", "position"),
    settings={"index_granularity": 1024},
)
"""A hash of level n is the Merkle root of 256^n records. Level 0 is `records.leaf`."""

ABSENT_LEAVES = TableDefinition(
    name="absent_leaves",
    columns={"log_id": _LABEL, "seq": _SEQ, "leaf": _HASH},
    order_by=("log_id", "seq"),
    settings={"index_granularity": 1024},
)
"""The leaves of records that expired or were set aside. The inclusion proofs of adjacent records need them."""

HEALTH = TableDefinition(
    name="health",
    columns={
        "tenant": _LABEL,  # always empty, but a row policy on the whole database requires the column
        "time": "DateTime64(3, 'UTC')",
        "log_id": _LABEL,
        "coordinator": "Bool",
        "public_url": _LABEL,
        "seconds": "Float64",
        "accepted_records": "Int64",
        "refused_records": "Int64",
        "refused_requests": "Int64",
        "backlog": "Int64",
        "settled_records": "Int64",
        "stale_threads": "Int64",
        "spool_bytes": "Int64",
        "spool_limit_bytes": "Int64",
        "unsealed_records": "Int64",
        "seconds_since_seal": "Float64",
        "unforwarded_records": "Int64",
        "problems": f"Array({_LABEL})",
    },
    order_by=("time", "log_id"),
    ttl="toDateTime(time) + INTERVAL 30 DAY",
    is_durable=False,
)
"""Samples for dashboards. They are neither sealed nor derived, and nothing depends on them."""

COORDINATORS = TableDefinition(
    name="coordinators",
    columns={"step": "UInt64", "log_id": "String", "state": _LABEL, "key_check": "String"},
    order_by=("step", "log_id"),
)
"""The state of `CoordinatorLock`. No query result and no verification depends on it."""
