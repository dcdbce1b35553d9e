"""Builders of panels, variables and links with a common style."""

from collections.abc import Mapping, Sequence

from grafana_foundation_sdk.builders import common, stat, table, timeseries
from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model

from dashboards.sql import ALL_VALUES, DATA_SOURCE, TENANT_PREDICATE, Format, Query, normalize_sql

Panel = Builder[model.Panel]
Variable = Builder[model.VariableModel]

USD, COUNT, RATIO, MILLISECONDS, SECONDS = "currencyUSD", "locale", "percentunit", "ms", "s"
SEVERITY_COLOURS = {"critical": "dark-red", "high": "orange", "medium": "yellow", "low": "blue"}
PAGES_URL = "${pages:raw}"
_TAG = "threadledger"


def format_cell(column: str) -> str:
    """Return the Grafana expression that expands, in a link, to the current row's value of `column`."""
    return f"${{__data.fields.{column}:percentencode}}"


def build_dashboard_url(name: str, **variables: str) -> str:
    parameters = {"tenant": "${tenant:percentencode}", **variables}
    query = "&".join(f"var-{key}={text}" for key, text in parameters.items())
    return f"/d/threadledger-{name}?{query}&${{__url_time_range}}"


Links = Mapping[str, Mapping[str, str]]
"""For each column, the title and the URL of each of its links."""
THREAD_LINKS: Links = {
    "Thread": {
        "Open this thread's dashboard": build_dashboard_url("thread", thread=format_cell("Thread")),
        "Read it in threadledger": f"{PAGES_URL}/threads/{format_cell('Thread')}",
    }
}


def _configure_panel[Kind: (stat.Panel, table.Panel, timeseries.Panel, build.Panel)](
    panel: Kind, title: str, description: str, query: Query, width: int, height: int
) -> Kind:
    return (
        panel.title(title)
        .description(description)
        .datasource(DATA_SOURCE)
        .with_target(query)
        .span(width)
        .height(height)
    )


def _build_fixed_colour(colour: str) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": colour})]


def build_stat(
    title: str, description: str, sql: str, unit: str, *, warning_threshold: float | None = None, width: int = 4
) -> Panel:
    """Build a stat panel. `sql` must return one row with one number."""
    steps = [
        model.Threshold(None, "text"),
        *([] if warning_threshold is None else [model.Threshold(warning_threshold, "orange")]),
    ]
    panel = (
        _configure_panel(stat.Panel(), title, description, Query(sql), width, 4)
        .unit(unit)
        .no_value("none")
        .graph_mode(style.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(build.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
    )
    return panel.decimals(2) if unit == USD else panel


def build_chart(
    title: str,
    description: str,
    sql: str,
    unit: str,
    *,
    stacked: bool = True,
    min_interval: str = "1h",
    colours: Mapping[str, str] | None = None,
    width: int = 12,
) -> Panel:
    """Build a time series panel: stacked bars for sums, lines for levels.

    `sql` must return `time`, `series` and `value`, ordered by time.
    """
    legend = common.VizLegendOptions().show_legend(True).placement(style.LegendPlacement.BOTTOM)
    panel = (
        _configure_panel(timeseries.Panel(), title, description, Query(sql, Format.TIMESERIES), width, 9)
        .unit(unit)
        .interval(min_interval)
        .max_data_points(100 if stacked else 300)
        .display_name("${__field.labels.series}")
        .axis_soft_min(0)
        .color_scheme(build.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .legend(legend.display_mode(style.LegendDisplayMode.LIST).calcs(["sum" if stacked else "max"]))
        .tooltip(common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI).sort(style.SortOrder.DESCENDING))
    )
    for series, colour in (colours or {}).items():
        panel.override_by_regexp(f"/\\b{series}\\b/", _build_fixed_colour(colour))
    if stacked:
        panel.draw_style(style.GraphDrawStyle.BARS).bar_alignment(style.BarAlignment.AFTER).fill_opacity(80)
        panel.stacking(common.StackingConfig().mode(style.StackingMode.NORMAL))
    return panel


def build_table(
    title: str, description: str, sql: str, units: Mapping[str, str], links: Links | None = None, *, width: int = 12
) -> Panel:
    """Build a table panel. `units` must name every numeric column."""
    panel = _configure_panel(table.Panel(), title, description, Query(sql), width, 9).filterable(True)
    for column, unit in units.items():
        decimals = [model.DynamicConfigValue("decimals", 4)] if unit == USD else []
        panel.override_by_name(column, [model.DynamicConfigValue("unit", unit), *decimals])
    for column, targets in (links or {}).items():
        data_links = [
            {"title": text, "url": url, "targetBlank": url.startswith(PAGES_URL)} for text, url in targets.items()
        ]
        panel.override_by_name(column, [model.DynamicConfigValue("links", data_links)])
    return panel


def build_trace_view(title: str, description: str, sql: str) -> Panel:
    return _configure_panel(build.Panel().type("traces"), title, description, Query(sql, Format.TRACES), 24, 16)


def build_query_variable(name: str, description: str, sql: str) -> build.QueryVariable:
    """Build a variable from `sql`, which returns each value and optionally its label as a second column."""
    return (
        build.QueryVariable(name)
        .label(name.capitalize())
        .description(description)
        .datasource(DATA_SOURCE)
        .query(normalize_sql(sql))
        .refresh(model.VariableRefresh.ON_DASHBOARD_LOAD)
    )


def build_hidden_variable(name: str, description: str, sql: str) -> Variable:
    variable = build_query_variable(name, description, sql).hide(model.VariableHide.HIDE_VARIABLE)
    variable.build().skip_url_sync = True  # so that a link cannot set it
    return variable


def build_dimension_variable(column: str) -> Variable:
    sql = (
        f"SELECT DISTINCT {column} FROM usage WHERE {TENANT_PREDICATE} AND {column} != '' ORDER BY {column} LIMIT 1000"
    )
    all_option = model.VariableOption(text="All", value="$__all")
    return (
        build_query_variable(column, f"Only this {column}.", sql)
        .include_all(True)
        .all_value(ALL_VALUES)
        .current(all_option)
    )


def build_tenant_variable() -> Variable:
    sql = "SELECT DISTINCT tenant FROM threads WHERE tenant != '' ORDER BY tenant != 'default', tenant"
    return build_query_variable("tenant", "Every panel shows only this tenant.", sql)


def _build_pages_variable() -> Variable:
    sql = """
        SELECT coalesce(nullIf(toString(argMax(public_url, time)), ''), 'http://localhost:4318')
        FROM health WHERE coordinator AND time > now() - INTERVAL 1 DAY"""
    return build_hidden_variable("pages", "The coordinator's --public-url.", sql)


def build_dashboard(
    name: str,
    title: str,
    description: str,
    *,
    variables: Sequence[Variable],
    pages: Mapping[str, str],
    panel_builders: Sequence[Panel],
    time_range: str = "now-7d",
    refresh: str = "",
) -> model.Dashboard:
    """Build a dashboard. `pages` maps the title of each link to the path of a threadledger page."""
    dashboard_links = build.DashboardLink("Dashboards").type(model.DashboardLinkType.DASHBOARDS).tags([_TAG])
    builder = (
        build.Dashboard(title)
        .uid(f"threadledger-{name}")
        .description(description)
        .tags([_TAG])
        .time(time_range, "now")
        .refresh(refresh)
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .variables([*variables, _build_pages_variable()])
        .link(dashboard_links.include_vars(True).keep_time(True))
    )
    for text, path in pages.items():
        link = build.DashboardLink(text).type(model.DashboardLinkType.LINK).url(PAGES_URL + path)
        builder.link(link.icon("external link").target_blank(True))
    for panel_id, panel in enumerate(panel_builders, 1):
        panel.build().id_val = panel_id
        builder.with_panel(panel)
    for built_link in builder.build().links or ():
        # The SDK hides every link in a menu: https://github.com/grafana/grafana-foundation-sdk/issues/1272
        built_link.placement = None  # type: ignore[assignment]
    return builder.build()
