"""The dashboard of tool and model latency and reliability."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards import panels
from dashboards.panels import (
    COUNT,
    MILLISECONDS,
    PAGES_URL,
    RATIO,
    THREAD_LINKS,
    Panel,
    build_chart,
    build_stat,
    build_table,
    format_cell,
)
from dashboards.sql import (
    build_filter_predicate,
    build_thread_prefilter,
    build_time_predicate,
    build_usage_subquery,
    format_series_label,
)

_FILTER_PREDICATE = build_filter_predicate("environment", "agent")
_SPANS = f"spans WHERE {_FILTER_PREDICATE} AND {build_time_predicate('start')}"
_SPANS_IN_FAILED_THREADS = f"{_SPANS} AND {build_thread_prefilter('errors')}"
_EXECUTIONS = build_usage_subquery("tool, tool_calls, errors", f"{_FILTER_PREDICATE} AND operation = 'execute_tool'")
_LOOPS = (
    f"findings WHERE {build_filter_predicate('agent')} AND {build_time_predicate('time')} AND kind IN "
    "('stalled_loop', 'retry_storm')"
)
_RETRIED_CALLS = f"""(
            SELECT tool, least(countIf(error), count() - 1) AS retries, NOT argMax(error, start) AS recovered
            FROM {_SPANS_IN_FAILED_THREADS} AND tool_calls > 0 AND tool_call_id != ''
            GROUP BY thread_id, tool, tool_call_id HAVING retries > 0
        )"""
_RETRY_DESCRIPTION = "A retry is a further attempt, under the same call id, of a tool call that failed."


def _build_total_panels() -> list[Panel]:
    return [
        build_stat(
            "Tool calls", "Executions, failed attempts included.", f"SELECT sum(tool_calls) FROM {_EXECUTIONS}", COUNT
        ),
        build_stat(
            "Failed tool calls",
            "A pause for approval is not a failure.",
            f"SELECT sum(errors) FROM {_EXECUTIONS}",
            COUNT,
        ),
        build_stat(
            "Failure rate",
            "The share of executions that failed.",
            f"SELECT sum(errors) / nullIf(sum(tool_calls), 0) FROM {_EXECUTIONS}",
            RATIO,
            warning_threshold=0.05,
        ),
        build_stat(
            "Failed spans",
            "Of any kind.",
            f"SELECT sum(errors) FROM {build_usage_subquery('errors', _FILTER_PREDICATE)}",
            COUNT,
        ),
        build_stat("Retries", _RETRY_DESCRIPTION, f"SELECT sum(retries) FROM {_RETRIED_CALLS}", COUNT),
        build_stat(
            "Loops",
            "Stalled loops and retry storms, in any environment.",
            f"SELECT count() FROM {_LOOPS}",
            COUNT,
            warning_threshold=1,
        ),
    ]


def _build_count_chart(title: str, description: str, column: str) -> Panel:
    sql = f"""
        SELECT $__timeInterval(timestamp) AS time, {format_series_label("tool")} AS series, sum({column}) AS value
        FROM {_EXECUTIONS}
        GROUP BY time, series HAVING value > 0 ORDER BY time"""
    return build_chart(title, description, sql, COUNT)


def _build_latency_chart(call_type: str) -> Panel:
    sql = f"""
        SELECT $__timeInterval(start) AS time, {format_series_label(call_type)} AS series,
            quantileExact(0.95)(duration_ms) AS value
        FROM {_SPANS} AND {call_type}_calls > 0
        GROUP BY time, {call_type} ORDER BY time"""
    title = f"{call_type.capitalize()} latency, 95th percentile"
    return build_chart(title, "One call in twenty took longer.", sql, MILLISECONDS, stacked=False, min_interval="5m")


def _build_latency_table(call_type: str) -> Panel:
    column = call_type.capitalize()
    sql = f"""
        WITH quantilesExact(0.5, 0.95, 0.99)(duration_ms) AS quantiles_ms
        SELECT {call_type} AS "{column}", count() AS "Calls", countIf(error) AS "Failed",
            "Failed" / "Calls" AS "Failure rate",
            quantiles_ms[1] AS "Median", quantiles_ms[2] AS "p95", quantiles_ms[3] AS "p99"
        FROM {_SPANS} AND {call_type}_calls > 0
        GROUP BY {call_type} ORDER BY "Calls" DESC, {call_type} LIMIT 100"""
    units = {"Calls": COUNT, "Failed": COUNT, "Failure rate": RATIO}
    units |= dict.fromkeys(("Median", "p95", "p99"), MILLISECONDS)
    links = {column: {"List its threads in threadledger": f"{PAGES_URL}/threads?{call_type}={format_cell(column)}"}}
    return build_table(f"{column}s", "The 100 most used. Percentiles are exact.", sql, units, links)


def _build_failure_tables() -> list[Panel]:
    errors_sql = f"""
        SELECT {format_series_label("error_type")} AS "Error", name AS "Span", count() AS "Failed",
            max(start) AS "Last seen", argMax(thread_id, start) AS "Thread"
        FROM {_SPANS_IN_FAILED_THREADS} AND error
        GROUP BY error_type, name ORDER BY "Failed" DESC LIMIT 100"""
    retries_sql = f"""
        SELECT tool AS "Tool", count() AS "Calls retried", sum(retries) AS "Retries", avg(recovered) AS "Recovered"
        FROM {_RETRIED_CALLS}
        GROUP BY tool ORDER BY "Retries" DESC LIMIT 100"""
    loops_sql = f"""
        SELECT time AS "Time", kind AS "Kind", thread_id AS "Thread", tool AS "Tool", occurrences AS "Times",
            summary AS "Summary"
        FROM {_LOOPS}
        ORDER BY time DESC LIMIT 100"""
    return [
        build_table(
            "Errors", "The 100 most frequent, each with its latest thread.", errors_sql, {"Failed": COUNT}, THREAD_LINKS
        ),
        build_table(
            "Retries by tool",
            f"{_RETRY_DESCRIPTION} Recovered is the share whose last attempt succeeded.",
            retries_sql,
            {"Calls retried": COUNT, "Retries": COUNT, "Recovered": RATIO},
        ),
        build_table(
            "Loops and retry storms",
            "The latest 100, in any environment.",
            loops_sql,
            {"Times": COUNT},
            THREAD_LINKS,
            width=24,
        ),
    ]


def build_dashboard() -> Dashboard:
    return panels.build_dashboard(
        "tools",
        "Tools and reliability",
        "Latency, errors, retries and loops.",
        variables=[
            panels.build_tenant_variable(),
            panels.build_dimension_variable("environment"),
            panels.build_dimension_variable("agent"),
        ],
        pages={"Failed threads in threadledger": "/threads?error=true"},
        panel_builders=[
            *_build_total_panels(),
            _build_count_chart("Calls by tool", "Executions, by their start.", "tool_calls"),
            _build_count_chart("Failures by tool", "Executions that ended in an error.", "errors"),
            *map(_build_latency_chart, ("tool", "model")),
            *map(_build_latency_table, ("tool", "model")),
            *_build_failure_tables(),
        ],
    )
