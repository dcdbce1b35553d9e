"""Usage and cost totals, filtered and grouped."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple, Self
from zoneinfo import ZoneInfo

import polars as pl
from pydantic import BaseModel, Field

from threadledger.errors import BadInput
from threadledger.governance.auth.identity import Identity, Permission
from threadledger.pipeline.audit_log import AuditLog
from threadledger.processors.derivation.schema import MONEY
from threadledger.records.attested.exports import DataExported
from threadledger.services.models.filters import Timestamp, parse_key_value, to_ns_range
from threadledger.services.models.totals import CostComponents, Totals
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import usage

DEFAULT_GROUP_LIMIT = 1000
MAX_GROUPS = 100_000

FilterValues = Annotated[list[str], Field(max_length=100)]
UsageSortKey = Literal[
    "cost", "spans", "model_calls", "tool_calls", "input_tokens", "output_tokens", "errors", "unpriced_calls"
]


class UsageQuery(BaseModel):
    """A repeated filter matches any of its values."""

    group_by: FilterValues = Field(
        default=[],
        description=f"Any of {', '.join([*usage.PERIOD_EXPRESSIONS, *usage.DIMENSIONS])} and "
        f"{usage.ATTRIBUTE_PREFIX}KEY",
    )
    since: Timestamp | None = Field(default=None, description="Spans that started at or after this time")
    until: Timestamp | None = Field(default=None, description="Spans that started before this time")
    timezone: ZoneInfo = Field(default=ZoneInfo("UTC"), description="The time zone of days, weeks and months")
    operation: FilterValues = []
    provider: FilterValues = []
    model: FilterValues = []
    agent: FilterValues = []
    tool: FilterValues = []
    service: FilterValues = []
    environment: FilterValues = []
    user: FilterValues = []
    thread_id: FilterValues = []
    agent_version: FilterValues = []
    workflow: FilterValues = []
    service_tier: FilterValues = []
    error_type: FilterValues = []
    price_source: FilterValues = []
    attribute: FilterValues = Field(
        default=[], description="KEY=VALUE, on a span, its resource or its nearest ancestor"
    )
    latency: bool = Field(default=False, description="Add percentiles, which requires reading every span")
    sort: UsageSortKey = Field(default="cost", description="In descending order, within each period")
    limit: int | None = Field(
        default=None, ge=1, le=MAX_GROUPS, description=f"In JSON, {DEFAULT_GROUP_LIMIT} by default"
    )
    format: Literal["json", "csv", "parquet"] = "json"


class Percentiles(BaseModel):
    p50: float
    p90: float
    p95: float
    p99: float


class Latency(BaseModel):
    """Exact percentiles of duration in milliseconds; null if there are no such spans."""

    spans: Percentiles | None
    model_calls: Percentiles | None
    tool_calls: Percentiles | None


class UsageMeasures(Totals):
    error_rate: float | None = Field(description="Failed spans as a fraction of all spans")
    latency_ms: Latency | None = Field(description="Only with `latency=true`")

    @classmethod
    def from_row(cls, row: Mapping[str, Any], **fields: Any) -> Self:
        def get_percentiles_ms(name: str) -> dict[str, float] | None:
            pairs = zip(Percentiles.model_fields, row[f"{name}_ns"], strict=True)
            return {level: duration_ns / 1e6 for level, duration_ns in pairs} if row[name] else None

        latency = {name: get_percentiles_ms(name) for name in usage.LATENCY_PREDICATES} if "spans_ns" in row else None
        error_rate = row["errors"] / row["spans"] if row.get("spans") else None
        return cls.from_sums(row, row["tools"], error_rate=error_rate, latency_ms=latency, **fields)


class UsageGroup(UsageMeasures):
    key: dict[str, str] = Field(description="The value of each `group_by`; empty for spans that have none")


class Usage(UsageMeasures):
    groups: list[UsageGroup]
    truncated: bool = Field(description="There are more groups than `limit`; the overall totals still include them")


class UsageSums(NamedTuple):
    """Selected sums by column name. Each group also has a `key`."""

    total: dict[str, Any]
    groups: list[dict[str, Any]]


class UsageService:
    """Filtering or grouping by an attribute requires `read_content`, because any attribute may contain a prompt."""

    def __init__(self, client: ClickHouseClient, audit_log: AuditLog) -> None:
        self._client = client
        self._audit_log = audit_log

    def get_usage(self, caller: Identity, query: UsageQuery) -> Usage:
        return self._load_usage(_build_filter(caller, query), query.sort, query.limit or DEFAULT_GROUP_LIMIT)

    def export_usage(self, caller: Identity, query: UsageQuery) -> pl.DataFrame:
        """Return a table with one row for each group, and record the export in the audit log."""
        usage_filter = _build_filter(caller, query)
        result = self._load_usage(usage_filter, query.sort, query.limit or MAX_GROUPS)
        if result.truncated and not query.limit:
            raise BadInput(f"there are more than {MAX_GROUPS:,} groups; narrow the query or set `limit`")
        table = _build_table(result, usage_filter)
        self._audit_log.append(
            DataExported(
                tenant=caller.tenant,
                **caller.actor,
                dataset="usage",
                format=query.format,
                group_by=list(usage_filter.group_by),
                filters=list(usage_filter.values_by_dimension),
            )
        )
        return table

    def get_sums(
        self, caller: Identity, query: UsageQuery, measures: Sequence[str], limit: int, interval: str | None = None
    ) -> UsageSums:
        """Sum only `measures`, which is several times faster than `get_usage`. Return the top groups by the first.

        With an `interval` of `hour` or longer, each row's `over_time` maps the Unix time of each period to its cost.
        """
        total, groups = usage.query_totals(
            self._client, _build_filter(caller, query), measures[0], limit, measures, interval
        )
        return UsageSums(defaultdict(int, total), groups)

    def get_active_range(self, caller: Identity) -> tuple[datetime, datetime] | None:
        """Return the first and the last hour in which a span started."""
        return usage.get_active_range(self._client, caller.tenant)

    def _load_usage(self, usage_filter: usage.UsageFilter, sort: UsageSortKey, limit: int) -> Usage:
        total, rows = usage.query_totals(self._client, usage_filter, sort.replace("cost", "cost_usd"), limit + 1)

        def format_key(key: Mapping[str, Any]) -> dict[str, str]:
            return {
                name: datetime.fromtimestamp(value, usage_filter.timezone).isoformat()
                if name in usage.PERIOD_EXPRESSIONS
                else value
                for name, value in key.items()
            }

        groups = [UsageGroup.from_row(row, key=format_key(row["key"])) for row in rows[:limit]]
        return Usage.from_row(total, groups=groups, truncated=len(rows) > limit)


def _build_filter(caller: Identity, query: UsageQuery) -> usage.UsageFilter:
    """Convert `query` for storage, and check that `caller` may use its dimensions."""
    values_by_dimension = {name: values for name in usage.DIMENSIONS if (values := getattr(query, name))}
    for pair in query.attribute:
        key, value = parse_key_value(pair, "attribute")
        values_by_dimension.setdefault(usage.ATTRIBUTE_PREFIX + key, []).append(value)
    names = (name.strip() for item in query.group_by for name in item.split(","))
    group_by = list(dict.fromkeys(filter(None, names)))
    since_ns, until_ns = to_ns_range(query.since, query.until)
    usage_filter = usage.UsageFilter(
        caller.tenant, group_by, values_by_dimension, since_ns, until_ns, query.timezone, query.latency
    )
    if usage_filter.attributes:
        caller.require_permission(Permission.READ_CONTENT)
    return usage_filter


def _build_table(result: Usage, usage_filter: usage.UsageFilter) -> pl.DataFrame:
    rows: Sequence[UsageMeasures] = result.groups if usage_filter.group_by else [result]
    columns = []
    for name in usage_filter.group_by:
        keys = pl.Series(name, [group.key[name] for group in result.groups], pl.String)
        columns.append(
            keys.str.to_datetime("%+", time_zone=usage_filter.timezone.key)
            if name in usage.PERIOD_EXPRESSIONS
            else keys
        )
    for name, field in Totals.model_fields.items():
        if (is_money := name.endswith("_usd")) or field.annotation is int:
            columns.append(pl.Series(name, [getattr(row, name) for row in rows], MONEY.dtype if is_money else pl.Int64))
    columns.append(pl.Series("tool_calls", [sum(row.tool_calls.values()) for row in rows], pl.Int64))
    for component in CostComponents.model_fields:
        amounts = [getattr(row.components, component).cost_usd for row in rows]
        columns.append(pl.Series(f"{component}_cost_usd", amounts, MONEY.dtype))
    columns.append(pl.Series("error_rate", [row.error_rate for row in rows], pl.Float64))
    for kind in usage.LATENCY_PREDICATES if usage_filter.include_latency else ():
        for level in Percentiles.model_fields:
            durations_ms = [getattr(getattr(row.latency_ms, kind), level, None) for row in rows]
            columns.append(pl.Series(f"{kind}_{level}_ms", durations_ms, pl.Float64))
    return pl.DataFrame(columns)
