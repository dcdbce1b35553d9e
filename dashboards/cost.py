"""The cost dashboard: spend by time, model, agent, user and component."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards import panels
from dashboards.panels import (
    COUNT,
    PAGES_URL,
    RATIO,
    THREAD_LINKS,
    USD,
    Panel,
    build_chart,
    build_stat,
    build_table,
    format_cell,
)
from dashboards.sql import (
    ALL_VALUES,
    TENANT_PREDICATE,
    build_filter_predicate,
    build_thread_prefilter,
    build_time_predicate,
    build_usage_subquery,
    format_series_label,
    format_variable,
)

FILTERS = ("environment", "agent", "model")
_FILTER_PREDICATE = build_filter_predicate(*FILTERS)
_COMPONENTS = {
    "inference": "inference_cost_usd",
    "retrieval": "retrieval_cost_usd",
    "tools": "tool_cost_usd",
    "state": "state_cost_usd",
    "infrastructure": "run_cost_usd",
}
_SUMMED_COLUMNS = "cost_usd, model_calls, input_tokens, output_tokens, unpriced_calls"
SUM_EXPRESSIONS = (
    'sum(cost_usd) AS "Cost", sum(model_calls) AS "Calls", sum(input_tokens) AS "Input tokens",'
    ' sum(output_tokens) AS "Output tokens", sum(unpriced_calls) AS "Unpriced"'
)
UNITS = {"Cost": USD, **dict.fromkeys(("Calls", "Input tokens", "Output tokens", "Unpriced"), COUNT)}
_HAS_SPEND = "(cost_usd != 0 OR model_calls > 0)"


def _build_total_panel(
    title: str, description: str, column: str, unit: str, warning_threshold: float | None = None
) -> Panel:
    return build_stat(
        title,
        description,
        f"SELECT sum({column}) FROM {build_usage_subquery(column, _FILTER_PREDICATE)}",
        unit,
        warning_threshold=warning_threshold,
    )


def _build_total_panels() -> list[Panel]:
    return [
        _build_total_panel("Cost", "The sum of all priced usage. Unpriced calls are excluded.", "cost_usd", USD),
        _build_total_panel("Model calls", "Each call once, however many spans report it.", "model_calls", COUNT),
        _build_total_panel(
            "Unpriced calls", "Model calls whose price is unknown.", "unpriced_calls", COUNT, warning_threshold=1
        ),
        _build_total_panel(
            "Cache savings", "What cache reads saved, less the surcharge on writes.", "cache_savings_usd", USD
        ),
        build_stat(
            "Input from cache",
            "The share of input tokens that were read from a cache.",
            "SELECT sum(cached_input_tokens) / nullIf(sum(input_tokens), 0)"
            f" FROM {build_usage_subquery('cached_input_tokens, input_tokens', _FILTER_PREDICATE)}",
            RATIO,
        ),
        _build_total_panel(
            "Cost of failures", "What failed model calls, tool calls and retrievals cost.", "failed_cost_usd", USD
        ),
    ]


def _build_time_series(title: str, description: str, column: str, dimension: str) -> Panel:
    sql = f"""
        SELECT $__timeInterval(timestamp) AS time, {format_series_label(dimension)} AS series, sum({column}) AS value
        FROM {build_usage_subquery(f"{dimension}, {column}", _FILTER_PREDICATE)}
        GROUP BY time, series HAVING value != 0 ORDER BY time"""
    return build_chart(title, description, sql, USD)


def _build_charts() -> list[Panel]:
    components_sql = f"""
        SELECT $__timeInterval(timestamp) AS time, series, sum(cost) AS value
        FROM {build_usage_subquery(", ".join(_COMPONENTS.values()), _FILTER_PREDICATE)}
        ARRAY JOIN {list(_COMPONENTS)} AS series, [{", ".join(_COMPONENTS.values())}] AS cost
        GROUP BY time, series HAVING value != 0 ORDER BY time"""
    return [
        _build_time_series(
            "Cost by model", "By the start of each span. Tools and state have no model.", "cost_usd", "model"
        ),
        _build_time_series("Cost by agent", "A sub-agent's calls count as its own.", "cost_usd", "agent"),
        build_chart("Cost by component", "All but inference need rates in the prices file.", components_sql, USD),
        _build_time_series(
            "Cache savings by model", "Below zero, writes cost more than reads saved.", "cache_savings_usd", "model"
        ),
    ]


def _build_ranking(dimension: str, description: str, source: str) -> Panel:
    column = dimension.capitalize()
    sql = f"""
        SELECT toString({dimension}) AS "{column}", {SUM_EXPRESSIONS}
        FROM {source}
        GROUP BY {dimension} ORDER BY "Cost" DESC, {dimension} LIMIT 100"""
    links = {column: {"List its threads in threadledger": f"{PAGES_URL}/threads?{dimension}={format_cell(column)}"}}
    return build_table(f"{column}s", description, sql, UNITS, links)


def _build_tables() -> list[Panel]:
    unpriced_sql = f"""
        SELECT provider AS "Provider", model AS "Model", count() AS "Calls", sum(input_tokens) AS "Input tokens",
            sum(output_tokens) AS "Output tokens", max(start) AS "Last seen"
        FROM spans WHERE {_FILTER_PREDICATE} AND {build_time_predicate("start")} AND unpriced_calls > 0
            AND {build_thread_prefilter("unpriced_calls")}
        GROUP BY provider, model ORDER BY "Calls" DESC LIMIT 100"""
    thread_predicate = " AND ".join(
        f"({format_variable(name)} = '{ALL_VALUES}' OR has({name}s, {format_variable(name)}))" for name in FILTERS
    )
    threads_sql = f"""
        SELECT thread_id AS "Thread", started AS "Started", state AS "State",
            arrayStringConcat(agents, ', ') AS "Agents",
            cost_usd AS "Cost", model_calls AS "Calls", unpriced_calls AS "Unpriced", findings AS "Findings"
        FROM threads WHERE {TENANT_PREDICATE} AND listed AND ended >= $__fromTime_ms AND started < $__toTime_ms
            AND {thread_predicate}
        ORDER BY cost_usd DESC, thread_id LIMIT 50"""
    return [
        _build_ranking(
            "model",
            "The 100 most expensive.",
            f"{build_usage_subquery(f'model, {_SUMMED_COLUMNS}', _FILTER_PREDICATE)} WHERE {_HAS_SPEND}",
        ),
        _build_ranking(
            "agent",
            "The 100 most expensive.",
            f"{build_usage_subquery(f'agent, {_SUMMED_COLUMNS}', _FILTER_PREDICATE)} WHERE {_HAS_SPEND}",
        ),
        _build_ranking(
            "user",
            "The 100 most expensive. The row with no name holds spans that name no user, or whose user was erased.",
            f"spans WHERE {_FILTER_PREDICATE} AND {build_time_predicate('start')} AND {_HAS_SPEND}",
        ),
        build_table(
            "Unpriced models",
            "Their calls are excluded from all costs. Add a price to the prices file, and history is repriced.",
            unpriced_sql,
            dict.fromkeys(("Calls", "Input tokens", "Output tokens"), COUNT),
        ),
        build_table(
            "Most expensive threads",
            "Threads that were active in the period, each with its total cost.",
            threads_sql,
            {"Cost": USD, **dict.fromkeys(("Calls", "Unpriced", "Findings"), COUNT)},
            THREAD_LINKS,
            width=24,
        ),
    ]


def build_dashboard() -> Dashboard:
    return panels.build_dashboard(
        "cost",
        "Cost",
        "What the agents spent, by model, agent, user and component.",
        variables=[panels.build_tenant_variable(), *map(panels.build_dimension_variable, FILTERS)],
        pages={"Costs in threadledger": "/costs"},
        panel_builders=[*_build_total_panels(), *_build_charts(), *_build_tables()],
    )
