"""A pooled client that runs the same SQL on the embedded engine, a ClickHouse server or a cluster."""

import contextlib
import logging
import queue
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from operator import methodcaller
from pathlib import Path
from typing import Any

import clickhouse_connect
import polars as pl
import pyarrow as pa
from clickhouse_connect.driver.client import Client as Connection
from clickhouse_connect.driver.exceptions import ClickHouseError as DriverError

from threadledger.common.retry import Backoff, call_with_retries
from threadledger.errors import BadInput, ConflictError, UnavailableError
from threadledger.storage.clickhouse import arrow_ipc
from threadledger.storage.clickhouse.ddl import LOCAL_SUFFIX, Cluster, SingleNode, TableDefinition
from threadledger.storage.clickhouse.embedded import WriteFailureMonitor
from threadledger.storage.clickhouse.errors import QUORUM_PENDING_CODES, ClickHouseError, translate_errors
from threadledger.storage.clickhouse.escaping import format_literal, format_settings
from threadledger.storage.clickhouse.settings import (
    CLUSTER_SESSION_SETTINGS,
    DROP_SETTINGS,
    EMBEDDED_SESSION_SETTINGS,
    INSERT_SETTINGS,
    SESSION_SETTINGS,
    build_embedded_options,
    parse_server_url,
)

type Params = Mapping[str, Any] | None
type Rows = pa.Table | pl.DataFrame | memoryview

# These libraries log every attempt during an outage. The caller that catches the ClickHouseError logs it once.
for _logger_name in ("clickhouse_connect", "urllib3"):
    logging.getLogger(_logger_name).setLevel(logging.ERROR)

MAX_CONNECTIONS = 8
_MAX_ATTEMPTS = 12
_MERGE_BACKOFF = Backoff(initial_seconds=0.1, max_seconds=0.8)
_QUORUM_BACKOFF = Backoff(initial_seconds=0.01, max_seconds=0.2)
_QUORUM_JITTER_SECONDS = 0.05  # so that competing receivers do not retry at the same time


def _is_quorum_pending(error: Exception) -> bool:
    return isinstance(error, ClickHouseError) and error.code in QUORUM_PENDING_CODES


class ClickHouseClient:
    """Thread-safe. Without `url`, it runs the embedded engine in `directory`."""

    def __init__(self, directory: Path, url: str | None = None, cluster: str | None = None) -> None:
        if cluster and not url:
            raise BadInput("--cluster needs --clickhouse-url: the embedded engine cannot join a cluster")
        self.is_embedded, self.is_clustered = url is None, bool(cluster)
        self._directory = directory
        self._driver_options = parse_server_url(url) if url else build_embedded_options(directory)
        self.database = str(self._driver_options.pop("database"))
        self._topology = Cluster(cluster, self.database) if cluster else SingleNode(self.is_embedded)
        self._session_settings = {
            **SESSION_SETTINGS,
            **(CLUSTER_SESSION_SETTINGS if cluster else {}),
            **(EMBEDDED_SESSION_SETTINGS if self.is_embedded else {}),
        }
        self._idle_connections: queue.LifoQueue[Connection] = queue.LifoQueue()
        self._connection_slots = threading.Semaphore(MAX_CONNECTIONS)
        self._admission_lock = threading.Lock()  # blocks new queries while exclusive access is being acquired
        self._admin_connection: Connection | None = None  # also keeps the embedded engine running
        self._executor = ThreadPoolExecutor(MAX_CONNECTIONS, "query")
        self._write_monitor: WriteFailureMonitor | None = None

    def open(self) -> None:
        """Connect, and create the database if it is missing. It may be called again after a failure."""
        with translate_errors():
            connection = self._admin_connection = self._admin_connection or self._connect()
            sql = "SELECT engine FROM system.tables WHERE database = {name:String} AND name = 'migrations'"
            for (engine,) in connection.query(sql, {"name": self.database}).result_rows:
                if (engine == "Distributed") != self.is_clustered:
                    usage = f"{'without' if self.is_clustered else 'with'} --cluster"
                    raise BadInput(f"database {self.database} was created {usage}, and must be opened {usage}")
            if self.is_embedded and not self._write_monitor:
                monitor = WriteFailureMonitor(
                    connection, self._directory, self.database, self._acquire_exclusive_access
                )
                monitor.start()
                self._write_monitor = monitor
        self.create_database(self.database)

    def close(self) -> None:
        self._executor.shutdown()
        if self._write_monitor:
            self._write_monitor.stop()
        while not self._idle_connections.empty():
            self._idle_connections.get().close()
        if self._admin_connection:
            self._admin_connection.close()

    @contextlib.contextmanager
    def acquire_connection(self) -> Iterator[Connection]:
        with self._admission_lock:
            pass
        with self._connection_slots, translate_errors():
            try:
                connection = self._idle_connections.get_nowait()
            except queue.Empty:
                connection = clickhouse_connect.get_client(
                    **self._driver_options, database=self.database, settings=self._session_settings
                )
            try:
                yield connection
            finally:
                self._idle_connections.put(connection)

    def query_arrow(self, sql: str, params: Params = None, settings: Params = None) -> pa.Table:
        sql += format_settings(settings or {})  # passed to the driver, they cost the embedded engine 3 more queries
        with self._detect_failures(is_write=False):
            stream = self._run_with_retries(methodcaller("raw_query", sql, dict(params or {}), fmt="ArrowStream"))
        return pa.ipc.open_stream(stream).read_all()

    def query_frame(self, sql: str, params: Params = None, settings: Params = None) -> pl.DataFrame:
        return pl.DataFrame(self.query_arrow(sql, params, settings))

    def query_rows(self, sql: str, params: Params = None, settings: Params = None) -> list[dict[str, Any]]:
        """Return rows with timestamps as aware datetimes, money as Decimal and trace ids as bytes."""
        return self.query_frame(sql, params, settings).to_dicts()

    def submit_query[*Args, Result](self, query: Callable[[*Args], Result], *args: *Args) -> Future[Result]:
        """Run `query(*args)` in a thread pool. Even a trivial query takes milliseconds, and uses only one core."""
        return self._executor.submit(query, *args)

    def execute(self, sql: str, params: Params = None, settings: Params = None) -> None:
        """Run one statement unchanged. DDL and mutations have their own methods, which also work on a cluster."""
        with self._detect_failures(is_write=True):
            self._run_with_retries(methodcaller("command", sql, dict(params or {}), settings=dict(settings or {})))

    def insert(self, table: str, rows: Rows, settings: Params = None) -> None:
        """Insert a table, a frame or a serialized Arrow stream, and return once the rows are durable."""
        self.insert_all([(table, rows)], settings)

    def insert_all(self, inserts: Iterable[tuple[str, Rows]], settings: Params = None) -> None:
        with self._detect_failures(is_write=True):
            for table, rows in inserts:
                self._insert_rows(table, rows, settings)

    def create_database(self, name: str) -> None:
        """Create the database unless it exists. An existing database requires no CREATE DATABASE privilege."""
        assert self._admin_connection
        with translate_errors():
            sql = "SELECT count() FROM system.databases WHERE name = {name:String}"
            if not self._admin_connection.command(sql, {"name": name}):
                self._admin_connection.command(
                    f"CREATE DATABASE IF NOT EXISTS `{name}`{self._topology.on_cluster_clause}"
                )

    def create_table(self, table: TableDefinition, *, replace: bool = False) -> None:
        for statement in self._topology.render_create_table(table, replace=replace):
            self.execute(statement, settings=DROP_SETTINGS if replace else None)

    def replace_view(self, database: str, name: str, select_sql: str, comment: str) -> None:
        self.execute(
            f"CREATE OR REPLACE VIEW `{database}`.{name}{self._topology.on_cluster_clause} SQL SECURITY INVOKER"
            f" AS ({select_sql}) COMMENT '{comment}'"
        )

    def drop_table(self, table: str) -> None:
        for statement in self._topology.render_drop_table(table):
            self.execute(statement, settings=DROP_SETTINGS)

    def truncate_table(self, table: str) -> None:
        self.execute(f"TRUNCATE TABLE {self._topology.render_storage_table(table)} SYNC", settings=DROP_SETTINGS)

    def mutate_table(self, table: str, mutation: str, settings: Params = None) -> None:
        """Run `ALTER TABLE table mutation` on every shard. `mutation` is an UPDATE or DELETE clause."""
        self.execute(f"ALTER TABLE {self._topology.render_storage_table(table)} {mutation}", settings=settings)

    def start_cleanup(self, table: str) -> None:
        """Wake the background task that deletes the replaced parts of `table`."""
        self.execute(self._topology.render_start_cleanup(table))

    def merge_partition(self, table: str, partition_id: str) -> None:
        """Merge a partition until none of its current parts, and so none of its replaced rows, is active."""
        predicate = f"active AND table = {format_literal(table)} AND partition_id = {format_literal(partition_id)}"
        active_parts_sql = f"SELECT host, name FROM {self.parts_table} WHERE {predicate}"
        merge_sql = f"OPTIMIZE TABLE {self._topology.render_storage_table(table)} PARTITION ID '{partition_id}' FINAL"
        old_parts = set(self.query_frame(active_parts_sql).iter_rows())
        for attempt in range(_MAX_ATTEMPTS):
            time.sleep(_MERGE_BACKOFF.get_delay_seconds(attempt))
            self.execute(merge_sql, settings={"alter_sync": 2})
            old_parts &= set(self.query_frame(active_parts_sql).iter_rows())
            if not old_parts:
                return
        raise UnavailableError(f"ClickHouse has not merged partition {partition_id} of table {table} yet")

    def purge_allocator_cache(self) -> None:
        """Make ClickHouse's allocator return unused memory to the operating system."""
        with self.acquire_connection() as connection:
            connection.command("SYSTEM JEMALLOC PURGE")

    @property
    def parts_table(self) -> str:
        """A table expression for the parts of this database's tables, on every replica."""
        return self._topology.render_all_replicas(
            f"(SELECT hostName() AS host, replaceRegexpOne(part.table, '{LOCAL_SUFFIX}$', '') AS table, partition_id,"
            f" name, active, _state FROM system.parts AS part WHERE database = {format_literal(self.database)})"
        )

    def _connect(self) -> Connection:
        try:
            return clickhouse_connect.get_client(**self._driver_options)
        except (ValueError, DriverError) as error:
            if not self.is_embedded:
                raise
            reason = str(error.__cause__ or error).partition("\n")[0]
            raise ConflictError(f"the embedded ClickHouse cannot open {self._directory}: {reason}") from None

    @contextlib.contextmanager
    def _acquire_exclusive_access(self) -> Iterator[None]:
        with self._admission_lock:
            for _ in range(MAX_CONNECTIONS):
                self._connection_slots.acquire()
        try:
            yield
        finally:
            self._connection_slots.release(MAX_CONNECTIONS)

    @contextlib.contextmanager
    def _detect_failures(self, *, is_write: bool) -> Iterator[None]:
        monitor = self._write_monitor
        with translate_errors(), monitor.detect_failures(is_write=is_write) if monitor else contextlib.nullcontext():
            yield

    def _run_with_retries[Result](self, operation: Callable[[Connection], Result]) -> Result:
        """Run `operation`, and retry it while a replicated table is still committing a previous insert."""

        def run_on_connection() -> Result:
            with self.acquire_connection() as connection:
                return operation(connection)

        return call_with_retries(
            run_on_connection,
            is_retryable=_is_quorum_pending,
            backoff=_QUORUM_BACKOFF,
            max_attempts=_MAX_ATTEMPTS,
            before_retry=lambda *_: time.sleep(random.uniform(0, _QUORUM_JITTER_SECONDS)),
        )

    def _insert_rows(self, table: str, rows: Rows, settings: Params) -> None:
        if isinstance(rows, pl.DataFrame):
            rows = rows.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
        stream = arrow_ipc.serialize_table(rows) if isinstance(rows, pa.Table) else rows
        columns = pa.ipc.open_stream(stream).schema.names
        body = stream if self.is_embedded else bytes(stream)  # after a dropped connection the driver resends only bytes
        settings = {**INSERT_SETTINGS, **(settings or {})}
        self._run_with_retries(methodcaller("raw_insert", table, columns, body, settings, fmt="ArrowStream"))
