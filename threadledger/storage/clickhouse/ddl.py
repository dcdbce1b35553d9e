"""Table definitions, and the DDL statements that they render to on a single node or on a cluster."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from threadledger.errors import BadInput
from threadledger.storage.clickhouse.escaping import format_settings
from threadledger.storage.clickhouse.settings import DURABLE_TABLE_SETTINGS, ClickHouseSettings

LOCAL_SUFFIX = "_local"


@dataclass(frozen=True, kw_only=True)
class TableDefinition:
    name: str
    columns: Mapping[str, str]
    """The type of each column, followed by its default and codec, if any."""
    order_by: str | tuple[str, ...]
    """The sort key: one column, or a tuple of columns and expressions."""
    engine: str = "ReplacingMergeTree"
    engine_arguments: tuple[str, ...] = ()
    minmax_indexes: tuple[str, ...] = ()
    partition_by: str = ""
    ttl: str = ""
    is_durable: bool = True
    settings: ClickHouseSettings = field(default_factory=dict)
    embedded_settings: ClickHouseSettings = field(default_factory=dict)
    """Further settings for the embedded engine only, because older servers reject them."""
    comment: str = ""

    @property
    def sharding_key(self) -> str:
        """A subset of the sort key, so that all versions of a row are on one shard and FINAL is correct.

        A log is on one shard too, so each of its inserts becomes visible atomically and leaves no gap.
        """
        if isinstance(self.order_by, str):
            return self.order_by
        if "thread_id" in self.order_by:
            return "tenant, thread_id"
        return "log_id" if "log_id" in self.order_by else self.order_by[0]

    def render_body(self, engine: str, engine_arguments: tuple[str, ...], *, is_embedded: bool = False) -> str:
        """Return the part of CREATE TABLE between the table name and the comment."""
        elements = [f"`{name}` {declaration}" for name, declaration in self.columns.items()]
        elements += [f"INDEX by_{name} `{name}` TYPE minmax GRANULARITY 1" for name in self.minmax_indexes]
        clauses = [
            f"({', '.join(elements)})",
            f"ENGINE = {engine}({', '.join(engine_arguments)})" if engine_arguments else f"ENGINE = {engine}",
            self.partition_by and f"PARTITION BY {self.partition_by}",
            f"ORDER BY {self._render_sort_key()}",
            self.ttl and f"TTL {self.ttl}",
        ]
        settings = {
            **(DURABLE_TABLE_SETTINGS if self.is_durable else {}),
            **self.settings,
            **(self.embedded_settings if is_embedded else {}),
        }
        return " ".join(filter(None, clauses)) + format_settings(settings)

    def render_comment(self) -> str:
        return f" COMMENT '{self.comment}'" if self.comment else ""

    def _render_sort_key(self) -> str:
        if isinstance(self.order_by, str):
            return f"`{self.order_by}`"
        return f"({', '.join(f'`{key}`' if key in self.columns else key for key in self.order_by)})"


@dataclass(frozen=True)
class SingleNode:
    """Renders DDL for the embedded engine or for one server."""

    is_embedded: bool
    on_cluster_clause = ""

    def render_storage_table(self, table: str) -> str:
        """Return the target of a statement that acts on the parts of `table`."""
        return table

    def render_create_table(self, table: TableDefinition, *, replace: bool = False) -> list[str]:
        statement = "CREATE OR REPLACE TABLE" if replace else "CREATE TABLE IF NOT EXISTS"
        body = table.render_body(table.engine, table.engine_arguments, is_embedded=self.is_embedded)
        return [f"{statement} {table.name} {body}{table.render_comment()}"]

    def render_drop_table(self, table: str) -> list[str]:
        return [f"DROP TABLE IF EXISTS {table} SYNC"]

    def render_start_cleanup(self, table: str) -> str:
        return f"SYSTEM START CLEANUP {table}"

    def render_all_replicas(self, subquery: str) -> str:
        return subquery


@dataclass(frozen=True)
class Cluster:
    """Renders DDL for a cluster, in which each table is a Distributed table over a Replicated one."""

    name: str
    database: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w-]+", self.name, re.ASCII):
            raise BadInput(f"--cluster must be a name from ClickHouse's remote_servers, not {self.name!r}")

    @property
    def on_cluster_clause(self) -> str:
        return f" ON CLUSTER '{self.name}'"

    def render_storage_table(self, table: str) -> str:
        """Return the target of a statement that acts on the parts of `table`."""
        return self._qualify_table(table + LOCAL_SUFFIX)

    def render_create_table(self, table: TableDefinition, *, replace: bool = False) -> list[str]:
        local_name = table.name + LOCAL_SUFFIX
        # The path has no {uuid}: repeating a statement that reached only some hosts would split their replicas.
        keeper_path = f"'/clickhouse/tables/{{shard}}/{self.database}/{table.name}'"
        body = table.render_body(f"Replicated{table.engine}", (keeper_path, "'{replica}'", *table.engine_arguments))
        engine = f"Distributed('{self.name}', '{self.database}', '{local_name}', cityHash64({table.sharding_key}))"
        return [
            *(self.render_drop_table(table.name) if replace else []),
            f"CREATE TABLE IF NOT EXISTS {self._qualify_table(local_name)} {body}",
            f"CREATE TABLE IF NOT EXISTS {self._qualify_table(table.name)} AS `{self.database}`.{local_name}"
            f" ENGINE = {engine}{table.render_comment()}",
        ]

    def render_drop_table(self, table: str) -> list[str]:
        return [f"DROP TABLE IF EXISTS {self._qualify_table(name)} SYNC" for name in (table, table + LOCAL_SUFFIX)]

    def render_start_cleanup(self, table: str) -> str:
        return f"SYSTEM START CLEANUP{self.on_cluster_clause} `{self.database}`.{table}{LOCAL_SUFFIX}"

    def render_all_replicas(self, subquery: str) -> str:
        return f"clusterAllReplicas('{self.name}', view{subquery})"

    def _qualify_table(self, table: str) -> str:
        return f"`{self.database}`.{table}{self.on_cluster_clause}"
