"""Incrementally reads the tables of a PostgresSaver.

They have no column that increases with each commit, so rows are selected by `xmin`, the id of the writing transaction.
A scan reads all rows written since the oldest transaction that was open when the previous scan started.
"""

from collections.abc import Iterator
from typing import Any

import orjson
import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.json import set_json_loads

from threadledger_sdk.langgraph.blobs import Blob
from threadledger_sdk.langgraph.event_builder import StoredCheckpoint
from threadledger_sdk.langgraph.stores import Bookmark, CheckpointWithWrites, StoreError, StoreUnavailableError

_PAGE_ROW_COUNT = 500
_FETCH_ROW_COUNT = 50  # limits memory use, because each row includes its state
_MAX_TRANSACTION_AGE = 2**30  # transaction ids wrap around, and older ones cannot be compared

_IDENTITY_AND_SNAPSHOT_QUERY = """
SELECT concat_ws('/', (SELECT oid FROM pg_database WHERE datname = current_database()), 'checkpoints'::regclass::oid),
       has_function_privilege('pg_control_system()', 'execute')
           AND has_function_privilege('pg_control_checkpoint()', 'execute'),
       pg_current_snapshot()::text
"""
_CLUSTER_ID_QUERY = (
    "SELECT concat_ws('/', system_identifier, timeline_id) FROM pg_control_system(), pg_control_checkpoint()"
)
_KEY_COLUMNS = "thread_id, checkpoint_ns, checkpoint_id"
_RECENT_PREDICATE = "age(xmin) <= age(%(since)s::text::xid)"
_CHANGED_PREDICATE = f"""
AND ({_KEY_COLUMNS}) IN (
    SELECT {_KEY_COLUMNS} FROM checkpoints WHERE {_RECENT_PREDICATE}
    UNION SELECT {_KEY_COLUMNS} FROM checkpoint_writes WHERE {_RECENT_PREDICATE}
)
"""
_CHECKPOINTS_QUERY = f"""
SELECT {_KEY_COLUMNS}, parent_checkpoint_id, checkpoint, metadata, blobs.*, writes.*
FROM checkpoints c,
LATERAL (
    SELECT array_agg(b.channel), array_agg(b.type), array_agg(b.blob)
    FROM jsonb_each_text(c.checkpoint -> 'channel_versions') v,
    LATERAL (
        SELECT * FROM checkpoint_blobs b
        WHERE (b.thread_id, b.checkpoint_ns, b.channel, b.version) = (c.thread_id, c.checkpoint_ns, v.key, v.value)
        LIMIT 1
    ) b
    WHERE b.type <> 'empty'
) blobs,
LATERAL (
    SELECT array_agg(task_id), array_agg(task_path), array_agg(channel), array_agg(type), array_agg(blob)
    FROM (
        SELECT * FROM checkpoint_writes w
        WHERE (w.thread_id, w.checkpoint_ns, w.checkpoint_id) = (c.thread_id, c.checkpoint_ns, c.checkpoint_id)
        ORDER BY task_id, idx
    ) w
) writes
WHERE ({_KEY_COLUMNS}) > (%(thread)s, %(ns)s, %(id)s) {{changed}}
ORDER BY {_KEY_COLUMNS}
"""


class PostgresStore:
    def __init__(self, url: str) -> None:
        self._url = url
        try:
            parts = conninfo_to_dict(url)
        except psycopg.Error:
            raise StoreError("SOURCE is not a valid PostgreSQL URL") from None  # the cause would quote the password
        self.name = " ".join(f"{key}={parts[key]}" for key in ("host", "port", "dbname", "options") if key in parts)
        self._defaults: dict[str, Any] = {} if "connect_timeout" in parts else {"connect_timeout": 10}

    def read_changes(self, bookmark: Bookmark) -> Iterator[CheckpointWithWrites | Bookmark]:
        try:
            with psycopg.connect(self._url, **self._defaults) as db:
                db.read_only, db.isolation_level = True, psycopg.IsolationLevel.REPEATABLE_READ
                set_json_loads(orjson.loads, db)
                yield from _scan_changes(db, bookmark)
        except psycopg.Error as error:
            is_transient = isinstance(error, psycopg.OperationalError | psycopg.errors.UndefinedTable)
            cause = str(error).strip().splitlines()[0]
            message = f"PostgreSQL ({self.name}) cannot be read as a LangGraph checkpoint store: {cause}"
            raise (StoreUnavailableError if is_transient else StoreError)(message) from error


def _scan_changes(db: psycopg.Connection[Any], bookmark: Bookmark) -> Iterator[CheckpointWithWrites | Bookmark]:
    ((identity, can_read_cluster_id, snapshot),) = db.execute(_IDENTITY_AND_SNAPSHOT_QUERY).fetchall()
    if can_read_cluster_id:
        identity += "/" + db.execute(_CLUSTER_ID_QUERY).fetchall()[0][0]
    oldest_open_xid = int(snapshot.partition(":")[0])
    since_xid = bookmark.get("since")
    if (
        bookmark.get("identity") != identity
        or not 0 <= oldest_open_xid - (since_xid or oldest_open_xid) < _MAX_TRANSACTION_AGE
    ):
        bookmark, since_xid = {}, None  # another database, or this one restored from a backup
    if bookmark.get("snapshot") == snapshot:
        return
    # An interrupted scan continues after its last key. A second scan then covers the changes made in between.
    start_xid, last_key = bookmark.get("began", oldest_open_xid), bookmark.get("after", ["", "", ""])
    parameters = {"since": (since_xid or 0) % 2**32, "thread": last_key[0], "ns": last_key[1], "id": last_key[2]}
    db.execute("SET LOCAL jit = off")
    with db.cursor("changed", binary=True) as cursor:
        cursor.itersize = _FETCH_ROW_COUNT
        cursor.execute(_CHECKPOINTS_QUERY.format(changed=_CHANGED_PREDICATE if since_xid else ""), parameters)
        for row_count, row in enumerate(cursor, 1):
            yield _parse_row(row)
            if row_count % _PAGE_ROW_COUNT == 0:
                yield {"identity": identity, "since": since_xid, "began": start_xid, "after": list(row[:3])}
    if "after" in bookmark:
        yield from _scan_changes(db, {"identity": identity, "since": start_xid})
    else:
        yield {"identity": identity, "since": start_xid, "snapshot": snapshot}


def _parse_row(row: tuple[Any, ...]) -> CheckpointWithWrites:
    thread_id, namespace, checkpoint_id, parent_id, header, metadata = row[:6]
    channels = {name: Blob.from_value(value) for name, value in (header.get("channel_values") or {}).items()}
    if row[6]:
        channels |= {name: Blob(type_, data or b"") for name, type_, data in zip(*row[6:9], strict=True)}
    writes = list(zip(*row[9:], strict=True)) if row[9] else []
    return CheckpointWithWrites(
        StoredCheckpoint(thread_id, namespace, checkpoint_id, parent_id, header, metadata, channels), writes
    )
