"""Numbered migrations of the base tables. Derived tables are rebuilt instead of migrated."""

from threadledger.errors import ConflictError
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.schema import base_tables

MIGRATIONS = {
    "0001_records": (base_tables.RECORDS,),
    "0002_ledger": (base_tables.SEALS, base_tables.TREE_HASHES, base_tables.ABSENT_LEAVES),
    "0003_health": (base_tables.HEALTH,),
    "0004_coordinators": (base_tables.COORDINATORS,),
}
"""The tables that each migration creates. The names are stored in the `migrations` table and in backups."""


def list_applied_migrations(client: ClickHouseClient) -> set[str]:
    return set(client.query_frame("SELECT name FROM migrations")["name"])


def apply_migrations(client: ClickHouseClient) -> None:
    """Apply the missing migrations. Each is idempotent, so a crash or a concurrent receiver does no harm."""
    if not client.query_frame("EXISTS TABLE migrations").item():  # in a cluster, DDL waits for every host
        client.create_table(base_tables.MIGRATIONS)
    applied_names = list_applied_migrations(client)
    if unknown_names := applied_names - MIGRATIONS.keys():
        raise ConflictError(
            f"this store was written by a newer threadledger (migration {min(unknown_names)}); upgrade to open it"
        )
    for name, tables in MIGRATIONS.items():
        if name not in applied_names:
            for table in tables:
                client.create_table(table)
            client.execute("INSERT INTO migrations (name) SELECT {name:String}", {"name": name})
