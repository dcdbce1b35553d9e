"""SQL fragments shared by panels. Table names refer to the views in the data source's default database."""

from dataclasses import dataclass
from enum import IntEnum
from textwrap import dedent
from typing import Self

from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.variants import Dataquery
from grafana_foundation_sdk.models.dashboard import DataSourceRef

DATA_SOURCE = DataSourceRef(type_val="grafana-clickhouse-datasource", uid="threadledger")
ALL_VALUES = "__all__"


class Format(IntEnum):
    TIMESERIES = 0
    TABLE = 1
    TRACES = 3


@dataclass(frozen=True)
class Query(Dataquery, Builder[Dataquery]):
    """A query of the ClickHouse plugin, for which the SDK has no builder."""

    sql: str
    format: Format = Format.TABLE

    def build(self) -> Self:
        return self

    def to_json(self) -> dict[str, object]:
        return {
            "refId": "A",
            "datasource": DATA_SOURCE,
            "pluginVersion": "4.20.0",  # otherwise the plugin parses the query in the format of version 3
            "editorType": "sql",
            "queryType": self.format.name.lower(),
            "format": self.format.value,
            "rawSql": normalize_sql(self.sql),
        }


def normalize_sql(sql: str) -> str:
    return dedent(sql).strip()


def format_variable(variable: str) -> str:
    """Return SQL for the value of `variable`.

    It is percent-encoded because Grafana's SQL formats do not escape a backslash, which ClickHouse reads as an escape
    character.
    """
    return f"decodeURLComponent('${{{variable}:percentencode}}')"


TENANT_PREDICATE = f"tenant = {format_variable('tenant')}"


def build_filter_predicate(*variables: str) -> str:
    """Match the tenant, and each column in `variables` unless its variable is set to All."""
    return " AND ".join(
        [
            TENANT_PREDICATE,
            *(f"({format_variable(name)} = '{ALL_VALUES}' OR {name} = {format_variable(name)})" for name in variables),
        ]
    )


def build_time_predicate(column: str) -> str:
    """Match the time range with an exclusive end, like the API and unlike `$__timeFilter`."""
    return f"{column} >= $__fromTime_ms AND {column} < $__toTime_ms"


def build_thread_prefilter(count_column: str) -> str:
    """Restrict a search for rare spans to threads whose `count_column` is above 0."""
    return (
        f"opened GLOBAL IN (SELECT opened FROM threads WHERE {TENANT_PREDICATE} AND {count_column} > 0 AND ended "
        ">= $__fromTime_ms)"
    )


def format_series_label(column: str) -> str:
    return f"if({column} = '', '(none)', toString({column}))"


def build_usage_subquery(columns: str, predicate: str) -> str:
    """Return a subquery with `timestamp` and `columns`: full hours from `usage`, and partial hours from `spans`."""
    first_hour = "toStartOfHour($__fromTime_ms - INTERVAL 1 MILLISECOND, 'UTC') + INTERVAL 1 HOUR"
    last_hour = "toStartOfHour($__toTime_ms, 'UTC')"
    span_columns = ", ".join("toInt64(error) AS errors" if name == "errors" else name for name in columns.split(", "))
    return (
        f"(SELECT hour AS timestamp, {columns} FROM usage WHERE {predicate} AND hour >= $__fromTime_ms AND "
        f"hour < {last_hour}"
        f" UNION ALL SELECT start AS timestamp, {span_columns} FROM spans WHERE {predicate} AND "
        f"{build_time_predicate('start')}"
        f" AND (start < {first_hour} OR start >= {last_hour}))"
    )
