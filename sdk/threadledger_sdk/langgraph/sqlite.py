"""Incrementally reads the file of a SqliteSaver.

Rows are read in rowid order, which is insertion order regardless of the checkpoint's age. Deletion and VACUUM reuse
rowids, so a saved offset (a rowid and its primary key) is valid only while that row still exists.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import orjson

from threadledger_sdk.langgraph.blobs import Blob
from threadledger_sdk.langgraph.event_builder import StoredCheckpoint, StoredWrite
from threadledger_sdk.langgraph.stores import Bookmark, CheckpointWithWrites, StoreError, StoreUnavailableError

_PAGE_ROW_COUNT = 500
_MAX_BATCH_BYTES = 1 << 20
_OFFSET_HISTORY_LENGTH = 32
_KEY_COLUMNS = "thread_id, checkpoint_ns, checkpoint_id"
_KEY_COLUMNS_BY_TABLE = {"checkpoints": _KEY_COLUMNS, "writes": f"{_KEY_COLUMNS}, task_id, idx"}

Row = tuple[Any, ...]


class SqliteStore:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise StoreError(f"{path} is not a file. SOURCE is a SQLite file or a postgresql:// URL")
        self._path = path.resolve()
        self.name = str(self._path)

    def read_changes(self, bookmark: Bookmark) -> Iterator[CheckpointWithWrites | Bookmark]:
        # In a read-only directory, a WAL-mode database opens only as immutable. That is safe if it has no WAL file.
        is_immutable = not os.access(self._path.parent, os.W_OK) and not Path(f"{self._path}-wal").exists()
        uri = f"{self._path.as_uri()}?mode=ro{'&immutable=1' if is_immutable else ''}"
        try:
            with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as db:
                yield from _Scan(db, bookmark).read_changes()
        except sqlite3.OperationalError as error:
            raise StoreUnavailableError(
                f"{self._path} cannot be read as a LangGraph checkpoint store: {error}"
            ) from error
        except sqlite3.Error as error:
            raise StoreError(f"{self._path} cannot be read as a LangGraph checkpoint store: {error}") from error


class _Scan:
    def __init__(self, db: sqlite3.Connection, bookmark: Bookmark) -> None:
        self._db = db
        self._offset_histories = {
            table: self._drop_invalid_offsets(table, bookmark.get(table, [])) for table in _KEY_COLUMNS_BY_TABLE
        }
        columns = [row[1] for row in db.execute("PRAGMA table_info(writes)")]
        self._task_path_column = "task_path" if "task_path" in columns else "''"

    def _read_offset(self, table: str, rowid: int | str) -> list[Any]:
        rows = self._db.execute(
            f"SELECT rowid, {_KEY_COLUMNS_BY_TABLE[table]} FROM {table} WHERE rowid = {rowid}"
        ).fetchall()
        return list(rows[0]) if rows else []

    def _drop_invalid_offsets(self, table: str, history: list[list[Any]]) -> list[list[Any]]:
        while history and self._read_offset(table, int(history[-1][0])) != history[-1]:
            history = history[:-1]
        return history

    def _get_last_rowid(self, table: str) -> int:
        return int(self._offset_histories[table][-1][0]) if self._offset_histories[table] else 0

    def _iter_pages(self, table: str) -> Iterator[tuple[str, Bookmark]]:
        """Yield each page's rowid predicate, with the bookmark that is valid after its rows are sent."""
        while True:
            self._offset_histories[table] = self._drop_invalid_offsets(table, self._offset_histories[table])
            last_rowid = self._get_last_rowid(table)
            page_query = (
                f"SELECT rowid AS id FROM {table} WHERE rowid > {last_rowid} ORDER BY rowid LIMIT {_PAGE_ROW_COUNT}"
            )
            if not (offset := self._read_offset(table, f"(SELECT max(id) FROM ({page_query}))")):
                return
            self._offset_histories[table] = [*self._offset_histories[table][-_OFFSET_HISTORY_LENGTH:], offset]
            yield f"BETWEEN {last_rowid + 1} AND {offset[0]}", dict(self._offset_histories)
            if offset[0] - last_rowid < _PAGE_ROW_COUNT:
                return

    def read_changes(self) -> Iterator[CheckpointWithWrites | Bookmark]:
        """Yield previously read checkpoints that have new writes, and then new checkpoints."""
        last_checkpoint_rowid = self._get_last_rowid("checkpoints")
        for rowid_predicate, bookmark in self._iter_pages("writes"):
            if last_checkpoint_rowid:
                checkpoint_query = (
                    f"SELECT o.rowid FROM writes CROSS JOIN checkpoints o USING ({_KEY_COLUMNS}) WHERE "
                    f"writes.rowid {rowid_predicate}"
                )
                yield from self._iter_checkpoints(f"IN ({checkpoint_query} AND +o.rowid <= {last_checkpoint_rowid})")
            yield bookmark
        for rowid_predicate, bookmark in self._iter_pages("checkpoints"):
            yield from self._iter_checkpoints(rowid_predicate)
            yield bookmark

    def _iter_checkpoints(self, rowid_predicate: str) -> Iterator[CheckpointWithWrites]:
        last_rowid, has_more = 0, True
        while has_more:
            batch, has_more = self._read_batch(f"c.rowid {rowid_predicate} AND +c.rowid > {last_rowid}")
            for row, writes in batch:
                last_rowid = row[0]
                yield CheckpointWithWrites(_parse_row(row), writes)

    def _read_batch(self, predicate: str) -> tuple[list[tuple[Row, list[StoredWrite]]], bool]:
        """Return about `_MAX_BATCH_BYTES` of rows, and whether more may follow.

        The transaction ends before the rows are returned, so no lock is held while they are sent.
        """
        checkpoints_query = (
            f"SELECT rowid, {_KEY_COLUMNS}, parent_checkpoint_id, type, checkpoint, metadata FROM checkpoints c"
        )
        writes_query = (
            f"SELECT c.rowid, task_id, {self._task_path_column}, channel, writes.type, value"
            f" FROM checkpoints c LEFT JOIN writes USING ({_KEY_COLUMNS}) WHERE {predicate} ORDER BY c.rowid, "
            "task_id, idx"
        )
        batch, size_bytes = [], 0
        with self._db, closing(self._db.cursor()) as checkpoint_cursor, closing(self._db.cursor()) as write_cursor:
            self._db.execute("BEGIN")
            rows = checkpoint_cursor.execute(f"{checkpoints_query} WHERE {predicate} ORDER BY rowid")
            for row, (_, group) in zip(rows, groupby(write_cursor.execute(writes_query), itemgetter(0)), strict=True):
                batch.append((row, writes := [write[1:] for write in group if write[1] is not None]))
                size_bytes += len(row[6] or b"") + sum([len(write[4] or b"") for write in writes])
                if size_bytes >= _MAX_BATCH_BYTES:
                    return batch, True
        return batch, False


def _parse_row(row: Row) -> StoredCheckpoint:
    _, thread_id, namespace, checkpoint_id, parent_id, type_, data, metadata = row
    blob = Blob(type_ or "json", data or b"")
    header = blob.decode()
    if isinstance(header, dict) and isinstance(values := header.get("channel_values"), dict):
        try:
            channels = {name: Blob.from_value(value) for name, value in values.items()}
        except TypeError:  # ormsgpack reads deeper nesting than it writes
            header = None
        else:
            return StoredCheckpoint(
                thread_id, namespace, checkpoint_id, parent_id, header, _parse_metadata(metadata), channels
            )
    unreadable_blob = Blob("damaged", blob.data) if header is None and blob.type == "msgpack" else blob
    return StoredCheckpoint(
        thread_id, namespace, checkpoint_id, parent_id, {}, _parse_metadata(metadata), {"*": unreadable_blob}
    )


def _parse_metadata(data: bytes | None) -> dict[str, Any]:
    try:
        metadata = orjson.loads(data or b"{}")
    except orjson.JSONDecodeError:
        return {}
    return metadata if isinstance(metadata, dict) else {}
