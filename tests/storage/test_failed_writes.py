"""A file size limit makes a write fail at a chosen time, as a full disk would."""

import contextlib
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support.server import wait_until
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.ddl import TableDefinition
from threadledger.storage.clickhouse.errors import ClickHouseError
from threadledger.storage.clickhouse.settings import OLD_PARTS_LIFETIME_SECONDS

TABLE = TableDefinition(name="samples", columns={"n": "UInt64", "text": "String"}, engine="MergeTree", order_by=("n",))
INSERT_SQL = "INSERT INTO samples SELECT number, randomString(100) FROM numbers(1000)"


@contextlib.contextmanager
def limit_file_size():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def fail_insert(client):
    with limit_file_size(), pytest.raises(ClickHouseError, match="cannot write to its disk") as raised:
        client.execute(INSERT_SQL)
    assert not raised.value.is_corruption
    with contextlib.suppress(ClickHouseError):  # a merge may have failed since, which any statement detects
        client.execute("SELECT 1")


def fail_mutation(client):
    with client.acquire_connection() as connection:
        connection.command("SYSTEM START MERGES")
    client.execute("OPTIMIZE TABLE samples FINAL")
    with limit_file_size(), contextlib.suppress(ClickHouseError):
        client.execute("ALTER TABLE samples UPDATE text = reverse(text) WHERE 1", settings={"mutations_sync": 2})
    with contextlib.suppress(ClickHouseError):  # the mutation may have been retried since
        client.execute("SELECT 1")


def fail_background_merge(client):
    failed_writes_sql = "SELECT sum(value) FROM system.events WHERE event LIKE 'WriteBuffer%WriteFailed'"
    with limit_file_size():
        with client.acquire_connection() as connection:
            connection.command("SYSTEM START MERGES")
        wait_until(lambda: client.query_frame(failed_writes_sql).item())
    time.sleep(OLD_PARTS_LIFETIME_SECONDS + 0.5)
    with client.acquire_connection() as connection:
        connection.command("SYSTEM START CLEANUP samples")
    time.sleep(0.5)


def count_rows_and_detached_parts(directory, inject_fault):
    with contextlib.closing(ClickHouseClient(directory)) as client:
        client.open()
        client.create_table(TABLE)
        client.execute("SYSTEM STOP MERGES")
        for _ in range(12):
            client.execute(INSERT_SQL)
        inject_fault(client)
        sql = "SELECT uniqExact(text), (SELECT count() FROM system.detached_parts) FROM samples"
        return client.query_frame(sql).row(0)


@pytest.mark.parametrize("inject_fault", [fail_insert, fail_mutation, fail_background_merge])
def test_failed_write_loses_no_row_and_leaves_no_part(disk_path, inject_fault):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert executor.submit(count_rows_and_detached_parts, disk_path, inject_fault).result() == (12_000, 0)
