"""Filtered and grouped totals. They come from `usage_hours` where possible, and from `spans` otherwise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from threadledger.common.timestamps import HOUR_NS
from threadledger.errors import BadInput, TooLargeError
from threadledger.processors.derivation.aggregates import SUMS
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.errors import ClickHouseError, ErrorCode
from threadledger.storage.clickhouse.escaping import format_timestamp
from threadledger.storage.queries import search
from threadledger.storage.queries.derived_rows import IN_THREAD

ATTRIBUTE_PREFIX = "attribute:"
MAX_DIMENSIONS = 6
MAX_ATTRIBUTES = 3
PERCENTILES = (50, 90, 95, 99)
LATENCY_PREDICATES = {"spans": "1", "model_calls": "model_calls > 0", "tool_calls": "tool_calls > 0"}

PERIOD_EXPRESSIONS = {
    "minute": "toStartOfMinute(local_time)",
    "hour": "toStartOfHour(local_time)",
    "day": "toStartOfDay(local_time)",
    "week": "toMonday(local_time)",
    "month": "toStartOfMonth(local_time)",
}
HOURLY_DIMENSIONS = ("operation", "provider", "model", "agent", "tool", "service", "environment")
DIMENSIONS = (
    *HOURLY_DIMENSIONS,
    "user",
    "thread_id",
    "agent_version",
    "workflow",
    "service_tier",
    "error_type",
    "price_source",
)

_HOURLY_ROW_KEYS = {*HOURLY_DIMENSIONS, "hour", "day", "week", "month"}
_MAX_ATTRIBUTE_VALUE_LENGTH = 500
_EMBEDDED_MEMORY_LIMIT_BYTES = 768 * 2**20
_COMPUTED_MEASURES = {"spans": "1", "errors": "error"}  # the measures that have no column in `spans`
_QUERY_SETTINGS = {
    "prefer_column_name_to_alias": 1,
    "enable_extended_results_for_datetime_functions": 1,
    "join_use_nulls": 0,
    "max_recursive_cte_evaluation_depth": 100_000,
}


@dataclass(frozen=True)
class UsageFilter:
    """`values_by_dimension` gives, for a dimension or an attribute, the values of which a span must have one."""

    tenant: str
    group_by: Sequence[str] = ()
    values_by_dimension: Mapping[str, Sequence[str]] = field(default_factory=dict)
    since_ns: int | None = None
    until_ns: int | None = None
    timezone: ZoneInfo = field(default_factory=lambda: ZoneInfo("UTC"))
    include_latency: bool = False

    def __post_init__(self) -> None:
        valid_names = [*PERIOD_EXPRESSIONS, *DIMENSIONS]
        for name in self.group_by:
            is_attribute = name.startswith(ATTRIBUTE_PREFIX) and name != ATTRIBUTE_PREFIX
            if name not in valid_names and not is_attribute:
                raise BadInput(f"cannot group by {name[:80]!r}; use {', '.join(valid_names)} or {ATTRIBUTE_PREFIX}KEY")
        if len(self.group_by) > MAX_DIMENSIONS or len(self.attributes) > MAX_ATTRIBUTES:
            raise BadInput(f"a query may use at most {MAX_DIMENSIONS} `group_by` keys and {MAX_ATTRIBUTES} attributes")
        if self.since_ns is not None and self.until_ns is not None and self.since_ns > self.until_ns:
            raise BadInput("`since` is later than `until`")

    @property
    def attributes(self) -> list[str]:
        return [
            name
            for name in dict.fromkeys([*self.group_by, *self.values_by_dimension])
            if name.startswith(ATTRIBUTE_PREFIX)
        ]

    @property
    def can_use_hourly_rows(self) -> bool:
        """Whether `usage_hours` can serve this filter. It cannot if the UTC offset is not in whole hours."""
        if self.include_latency or not {*self.group_by, *self.values_by_dimension} <= _HOURLY_ROW_KEYS:
            return False
        offsets = (self.timezone.utcoffset(datetime.now(UTC).replace(month=month, day=1)) for month in (1, 7))
        return not any(offset and offset % timedelta(hours=1) for offset in offsets)


def query_totals(
    client: ClickHouseClient,
    usage_filter: UsageFilter,
    sort: str,
    limit: int,
    sum_columns: Sequence[str] = (),
    interval: str | None = None,
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the overall sums, and those of the first `limit` groups, each with its `key`.

    A few `sum_columns` are several times faster than all. With an `interval` of an hour or longer, each row's
    `over_time` maps the Unix time at which each period starts to its cost.
    """
    query = _UsageQueryBuilder(usage_filter, list(dict.fromkeys(["spans", *(sum_columns or SUMS)])))
    keys = [f"key_{index}" for index in range(len(usage_filter.group_by))]
    periods = [key for key, name in zip(keys, usage_filter.group_by, strict=True) if name in PERIOD_EXPRESSIONS]
    map_arguments = {} if sum_columns else {"tools": "[toString(tool)], [tool_calls], tool_calls > 0"}
    if interval:
        map_arguments["over_time"] = f"[{query.build_dimension_expression(interval)}], [cost_usd], cost_usd != 0"
    measures = [
        *(f"sum({name}) AS {name}" for name in query.sum_columns),
        *(f"sumMapIf({arguments}) AS {name}" for name, arguments in map_arguments.items()),
    ]
    if usage_filter.include_latency:
        levels = ", ".join(str(percentile / 100) for percentile in PERCENTILES)
        measures += [
            f"quantilesExactIf({levels})(duration_ns, {predicate}) AS {name}_ns"
            for name, predicate in LATENCY_PREDICATES.items()
        ]
    sql = f"SELECT {', '.join(measures)}"
    if keys:
        key_expressions = (
            f"{query.build_dimension_expression(name)} AS {key}"
            for key, name in zip(keys, usage_filter.group_by, strict=True)
        )
        sql = (
            f"SELECT * FROM ({sql}, {', '.join(keys)}, grouping({keys[0]}) AS overall"
            f" FROM (SELECT *, {', '.join(key_expressions)} FROM ({query.build_source_query()}))"
            f" GROUP BY GROUPING SETS (({', '.join(keys)}), ())) WHERE overall OR spans > 0"
            f" ORDER BY {', '.join(['overall DESC', *periods, '{sort:Identifier} DESC', *keys])} LIMIT {limit + 1}"
        )
    else:
        sql += f" FROM ({query.build_source_query()})"
    rows = _query_with_memory_limit(client, query.build_attribute_ctes() + sql, query.parameters | {"sort": sort})
    for row in rows:
        row |= {name: dict(zip(*row[name].values(), strict=True)) for name in map_arguments}
    for row in rows[1:]:
        row["key"] = {name: row[key] for key, name in zip(keys, usage_filter.group_by, strict=True)}
    return (rows[0] if rows else {"tools": {}}), rows[1:]


def _query_with_memory_limit(client: ClickHouseClient, sql: str, parameters: dict[str, Any]) -> list[dict[str, Any]]:
    """Run `sql`. The embedded engine shares the server's process, so limit its memory."""
    try:
        return client.query_rows(
            sql,
            parameters,
            _QUERY_SETTINGS | ({"max_memory_usage": _EMBEDDED_MEMORY_LIMIT_BYTES} if client.is_embedded else {}),
        )
    except ClickHouseError as error:
        if error.code == ErrorCode.BAD_ARGUMENTS and parameters["zone"] != "UTC":
            raise BadInput(f"ClickHouse does not know the timezone {parameters['zone']!r}") from None
        if error.code != ErrorCode.MEMORY_LIMIT_EXCEEDED:
            raise
        raise TooLargeError("this query needs too much memory; use a shorter period or fewer groups") from None


def get_active_range(client: ClickHouseClient, tenant: str) -> tuple[datetime, datetime] | None:
    """Return the first and the last hour in which a span started."""
    predicate = "tenant = {tenant:String} AND spans > 0"
    sql = f"SELECT min(hour), max(hour) FROM usage_hours FINAL WHERE {predicate} GROUP BY tenant"
    return next(client.query_frame(sql, {"tenant": tenant}).iter_rows(), None)


def list_unpriced_models(client: ClickHouseClient, usage_filter: UsageFilter, limit: int) -> list[dict[str, Any]]:
    """Return the models whose calls have no price, in descending order of tokens."""
    query = _UsageQueryBuilder(usage_filter)
    scope = query.build_scope_predicate("start", query.since_ns, query.until_ns)
    return client.query_rows(
        "SELECT provider, model, count() AS calls, sum(input_tokens) AS input_tokens,"
        " sum(output_tokens) AS output_tokens, sum(input_tokens + output_tokens) AS tokens,"
        " countIf(input_tokens + output_tokens = 0) AS calls_without_usage, max(start) AS last_seen"
        f" FROM spans FINAL WHERE {scope} AND unpriced_calls > 0"
        f" GROUP BY provider, model ORDER BY tokens DESC, calls DESC, provider, model LIMIT {limit}",
        query.parameters,
        _QUERY_SETTINGS,
    )


class _UsageQueryBuilder:
    def __init__(self, usage_filter: UsageFilter, sum_columns: Sequence[str] = tuple(SUMS)) -> None:
        self._filter, self.sum_columns = usage_filter, sum_columns
        self.since_ns, self.until_ns = usage_filter.since_ns, usage_filter.until_ns
        self.parameters: dict[str, Any] = {"tenant": usage_filter.tenant, "zone": usage_filter.timezone.key}
        self._attribute_aliases = {name: f"attribute_{index}" for index, name in enumerate(usage_filter.attributes)}
        self.parameters |= {
            alias: name.removeprefix(ATTRIBUTE_PREFIX) for name, alias in self._attribute_aliases.items()
        }

    def build_dimension_expression(self, name: str) -> str:
        if name in PERIOD_EXPRESSIONS:
            return f"toUnixTimestamp64Second(toDateTime64({PERIOD_EXPRESSIONS[name]}, 0, {{zone:String}}))"
        return self._attribute_aliases.get(name, name)

    def build_source_query(self) -> str:
        """Return a query for the rows to sum: complete hours from `usage_hours`, and the partial hours from `spans`."""
        if not self._filter.can_use_hourly_rows:
            return self._build_spans_query(self.since_ns, self.until_ns)
        first_hour_ns = None if self.since_ns is None else -(-self.since_ns // HOUR_NS) * HOUR_NS
        end_hour_ns = None if self.until_ns is None else self.until_ns // HOUR_NS * HOUR_NS
        if first_hour_ns is not None and end_hour_ns is not None and first_hour_ns >= end_hour_ns:
            return self._build_spans_query(self.since_ns, self.until_ns)
        parts = [
            f"SELECT {self._build_select_list('hour')}, {', '.join(_COMPUTED_MEASURES)} FROM usage_hours FINAL"
            f" WHERE {self.build_scope_predicate('hour', first_hour_ns, end_hour_ns)}{self._build_value_predicates()}"
        ]
        parts += [
            self._build_spans_query(start_ns, end_ns)
            for start_ns, end_ns in ((self.since_ns, first_hour_ns), (end_hour_ns, self.until_ns))
            if start_ns != end_ns
        ]
        return " UNION ALL ".join(parts)

    def build_scope_predicate(self, time_column: str, since_ns: int | None, until_ns: int | None) -> str:
        predicates = ["tenant = {tenant:String}"]
        if len(thread_ids := self._filter.values_by_dimension.get("thread_id", ())) == 1:
            predicates, self.parameters["thread_id"] = [IN_THREAD], thread_ids[0]
        for operator, bound in ((">=", since_ns), ("<", until_ns)):
            if bound is not None:
                predicates.append(f"{time_column} {operator} {format_timestamp(bound)}")
        return " AND ".join(predicates)

    def build_attribute_ctes(self) -> str:
        """Return a WITH clause that gives each attribute's value for every span that has it or inherits it."""
        if not self._attribute_aliases:
            return ""
        # A parent may start before the time range, so the recursion covers every thread that has a span in it.
        threads = (
            f"SELECT thread_id FROM spans WHERE {self.build_scope_predicate('start', self.since_ns, self.until_ns)}"
        )
        scope = self.build_scope_predicate("start", None, None)
        if self.since_ns is not None or self.until_ns is not None:
            scope += f" AND thread_id IN ({threads})"
        spans = f"SELECT log_id, seq, trace_id, span_id, parent_span_id FROM spans FINAL WHERE {scope}"
        records = f"tenant = {{tenant:String}} AND received >= (SELECT min(received) FROM spans WHERE {scope})"
        ctes = []
        for alias in self._attribute_aliases.values():
            attribute_records = (
                f"SELECT log_id, seq, leftUTF8({search.build_attribute_expression(alias)}, "
                f"{_MAX_ATTRIBUTE_VALUE_LENGTH}) AS value"
                f" FROM records WHERE {records} AND value IS NOT NULL"
            )
            ctes.append(
                f"inherited_{alias} AS (SELECT trace_id, span_id, assumeNotNull(value) AS value"
                f" FROM ({spans}) AS span JOIN ({attribute_records}) AS attribute_records USING (log_id, seq) UNION ALL"
                f" SELECT child.trace_id, child.span_id, parent.value"
                f" FROM ({spans} AND (log_id, seq) NOT IN (SELECT log_id, seq FROM ({attribute_records}))) AS child"
                f" JOIN inherited_{alias} AS parent"
                " ON child.trace_id = parent.trace_id AND child.parent_span_id = parent.span_id)"
            )
        return f"WITH RECURSIVE {', '.join(ctes)} "

    def _build_spans_query(self, since_ns: int | None, until_ns: int | None) -> str:
        duration_column = ", greatest(toUnixTimestamp64Nano(end) - toUnixTimestamp64Nano(start), 0) AS duration_ns"
        computed_columns = ", ".join(f"toInt64({value}) AS {name}" for name, value in _COMPUTED_MEASURES.items())
        joins = "".join(
            f" LEFT JOIN (SELECT trace_id, span_id, value AS {alias} FROM inherited_{alias}) AS values_{alias}"
            " USING (trace_id, span_id)"
            for alias in self._attribute_aliases.values()
        )
        # A direct join on a Distributed table is sent to the shards, where the recursion stops after one step.
        source = f"spans FINAL WHERE {self.build_scope_predicate('start', since_ns, until_ns)}"
        source = f"(SELECT * FROM {source}) AS span{joins} WHERE 1" if joins else source
        return (
            f"SELECT {self._build_select_list('start')}, "
            f"{computed_columns}{duration_column if self._filter.include_latency else ''}"
            f" FROM {source}{self._build_value_predicates()}"
        )

    def _build_select_list(self, time_column: str) -> str:
        keys = [
            self.build_dimension_expression(name) for name in self._filter.group_by if name not in PERIOD_EXPRESSIONS
        ]
        local_time = f"toDateTime64({time_column}, 0, {{zone:String}}) AS local_time"
        return ", ".join(
            [
                local_time,
                *dict.fromkeys(["tool", *keys, *(name for name in self.sum_columns if name not in _COMPUTED_MEASURES)]),
            ]
        )

    def _build_value_predicates(self) -> str:
        predicates = ""
        for index, (name, values) in enumerate(self._filter.values_by_dimension.items()):
            self.parameters[f"values_{index}"] = list(values)
            predicates += f" AND {self.build_dimension_expression(name)} IN {{values_{index}:Array(String)}}"
        return predicates
