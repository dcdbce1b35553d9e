"""Detects failed file writes of the embedded engine, which does not report them, for example on a full disk.

chDB removed ClickHouse's exception from `WriteBufferFromFileDescriptor::nextImpl`. So an insert or a merge that could
not write its files still succeeds, and the parts that such a merge replaced are deleted a few seconds later.
The engine does count those writes. When the counter changes, the tables are detached and attached again: ClickHouse
then finds the truncated files, detaches their parts, and reactivates the parts that they replaced.
"""

import contextlib
import errno
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from clickhouse_connect.driver.client import Client as Connection
from clickhouse_connect.driver.exceptions import ClickHouseError as DriverError

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 1.0  # must be well below OLD_PARTS_LIFETIME_SECONDS
# Reloading repairs only parts. Table definitions and mutations are small files, so a write requires this much space.
_MIN_FREE_BYTES = 2**20
_FAILED_WRITES_SQL = "SELECT sum(value) FROM system.events WHERE event = 'WriteBufferFromFileDescriptorWriteFailed'"


class WriteFailureMonitor:
    """`connection` is not in the pool. `acquire_exclusive_access` waits for all queries, and blocks new ones."""

    def __init__(
        self,
        connection: Connection,
        directory: Path,
        database: str,
        acquire_exclusive_access: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._connection, self._directory, self._database = connection, directory, database
        self._acquire_exclusive_access = acquire_exclusive_access
        self._lock, self._stop_event = threading.Lock(), threading.Event()
        self._last_check_time, self._failure_count = 0.0, 0
        self._thread = threading.Thread(target=self._poll_for_failed_merges, name="write-monitor", daemon=True)

    def start(self) -> None:
        self._last_check_time, self._failure_count = time.time(), self._read_failure_count()
        self._thread.start()

    def stop(self) -> None:
        self._stop_event.set()
        self._thread.join()

    @contextlib.contextmanager
    def detect_failures(self, *, is_write: bool) -> Iterator[None]:
        """Raise `OSError` if a file write fails during the block, replacing its result or its misleading error."""
        if is_write and shutil.disk_usage(self._directory).free < _MIN_FREE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        initial_failure_count, needs_check = self._failure_count, True
        try:
            yield
            needs_check = is_write
        finally:
            if needs_check and self._repair_failed_writes() != initial_failure_count:
                raise OSError(errno.EIO, "a write failed")

    def _repair_failed_writes(self) -> int:
        """Reload the tables if a write has failed since the last call. Return the total count of failed writes."""
        with self._lock:
            now = time.time()
            if self._read_failure_count() != self._failure_count:
                self._connection.command("SYSTEM STOP CLEANUP")  # in effect until each table is attached again
                with self._acquire_exclusive_access():
                    self._reload_tables()
            self._last_check_time = now
            return self._failure_count

    def _read_failure_count(self) -> int:
        return int(self._connection.raw_query(_FAILED_WRITES_SQL))

    def _reload_tables(self) -> None:
        database_predicate = f"database = '{self._database}'"
        tables_sql = f"SELECT name FROM system.tables WHERE {database_predicate} AND engine LIKE '%MergeTree'"
        for (table,) in self._query_rows(tables_sql):
            self._connection.command(f"DETACH TABLE {self._database}.`{table}` SYNC")
        failure_count = self._read_failure_count()
        for (table,) in self._query_rows(f"SELECT table FROM system.detached_tables WHERE {database_predicate}"):
            self._connection.command(f"ATTACH TABLE {self._database}.`{table}`")
        # Broken parts use disk space, and contain copies of content that an erasure could not remove.
        broken_parts_sql = (
            f"SELECT table, name FROM system.detached_parts WHERE {database_predicate}"
            f" AND reason LIKE 'broken%' AND modification_time >= {int(self._last_check_time) - 1}"
        )
        for table, part in self._query_rows(broken_parts_sql):
            drop_sql = f"ALTER TABLE {self._database}.`{table}` DROP DETACHED PART '{part}'"
            self._connection.command(drop_sql, settings={"allow_drop_detached": 1})
        self._failure_count = failure_count
        log.warning("ClickHouse could not write to %s; its incomplete writes were rolled back", self._directory)

    def _query_rows(self, sql: str) -> Sequence[Sequence[str]]:
        return self._connection.query(sql).result_rows

    def _poll_for_failed_merges(self) -> None:
        while not self._stop_event.wait(_POLL_INTERVAL_SECONDS):
            with contextlib.suppress(DriverError):  # the next failing query checks again, and reports the error
                self._repair_failed_writes()
