"""The delivered and pending webhook messages. It stores only ids, so an erasure has nothing to remove here."""

import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS messages (
    id TEXT PRIMARY KEY, type TEXT, tenant TEXT, thread_id TEXT, revision INTEGER,
    due REAL,  -- null once it is delivered
    attempts INTEGER DEFAULT 0
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS waiting ON messages (due) WHERE due IS NOT NULL;
CREATE TABLE IF NOT EXISTS progress (only INTEGER PRIMARY KEY, version INTEGER);
"""


class OutboxMessage(NamedTuple):
    id: str
    type: str
    tenant: str
    thread_id: str
    revision: int = 0
    """When it increases, a pending message's due time is reset."""
    attempts: int = 0


class WebhookOutbox:
    def __init__(self, path: Path) -> None:
        self._connection = sqlite3.connect(path, check_same_thread=False)
        self._connection.executescript(_SCHEMA)

    def close(self) -> None:
        self._connection.close()

    @property
    def enqueued_version(self) -> int | None:
        """The row version below which all findings have been enqueued."""
        return next((int(version) for (version,) in self._connection.execute("SELECT version FROM progress")), None)

    @enqueued_version.setter
    def enqueued_version(self, version: int) -> None:
        with self._connection:
            self._connection.execute("REPLACE INTO progress VALUES (0, ?)", (version,))

    def enqueue(self, messages: Iterable[OutboxMessage], due_time: float | None) -> None:
        """Add `messages`, except those whose id was delivered. If `due_time` is None, they count as delivered."""
        with self._connection:
            self._connection.executemany(
                "INSERT INTO messages VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE"
                " SET due = excluded.due, revision = excluded.revision"
                " WHERE due IS NOT NULL AND revision < excluded.revision",
                ((*message[:5], due_time, 0) for message in messages),
            )

    def limit_due_times(self, now: float, grace_seconds: float, max_backoff_seconds: float) -> None:
        """Reset to `now` each due time that is further ahead than is possible without a backward clock step."""
        with self._connection:
            self._connection.execute(
                "UPDATE messages SET due = :now WHERE due > :now"
                " AND due > :now + max((type = 'finding') * :grace, (attempts > 0) * :backoff)",
                {"now": now, "grace": grace_seconds, "backoff": max_backoff_seconds},
            )

    def list_due_messages(self, now: float, limit: int) -> list[OutboxMessage]:
        """Return the messages that are due at `now`. Proposals are first, because a person is waiting for them."""
        rows = self._connection.execute(
            "SELECT id, type, tenant, thread_id, revision, attempts FROM messages"
            " WHERE due <= ? ORDER BY type = 'finding', due LIMIT ?",
            (now, limit),
        )
        return [OutboxMessage(*row) for row in rows]

    def count_pending(self) -> int:
        return int(self._connection.execute("SELECT count(*) FROM messages WHERE due IS NOT NULL").fetchone()[0])

    def record_attempt(self, message: OutboxMessage, retry_time: float | None) -> None:
        with self._connection:
            self._connection.execute(
                "UPDATE messages SET due = ?, attempts = attempts + 1 WHERE id = ?", (retry_time, message.id)
            )

    def delete_messages(self, messages: Iterable[OutboxMessage]) -> None:
        with self._connection:
            self._connection.executemany("DELETE FROM messages WHERE id = ?", ((message.id,) for message in messages))
