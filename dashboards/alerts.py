"""Alert rules. Each query returns labels and one numeric value for each monitored series."""

from collections.abc import Sequence
from dataclasses import dataclass

from grafana_foundation_sdk.builders import alerting, expr
from grafana_foundation_sdk.models.alerting import RelativeTimeRange
from grafana_foundation_sdk.models.dashboard import Dashboard, Panel

from dashboards.governance import IS_SEVERE
from dashboards.sql import DATA_SOURCE, Query, build_time_predicate

MAX_USD_PER_HOUR = 100
_MINUTE_SECONDS, _HOUR_SECONDS = 60, 3600


@dataclass(frozen=True)
class Alert:
    """A `summary` uses `.Labels`, because some Grafana versions expand `$labels` in a file as a variable."""

    name: str
    title: str
    summary: str
    sql: str
    window_seconds: int
    threshold: float
    severity: str
    panel: tuple[str, str]


_SPEND_SQL = (
    f"SELECT tenant, toFloat64(sum(cost_usd)) AS cost FROM spans WHERE {build_time_predicate('start')} GROUP BY tenant"
)
ALERTS = [
    Alert(
        "spend",
        "Spend is high",
        f"The tenant {{{{ .Labels.tenant }}}} spent more than {MAX_USD_PER_HOUR} USD in the last hour.",
        _SPEND_SQL,
        window_seconds=_HOUR_SECONDS,
        threshold=MAX_USD_PER_HOUR,
        severity="warning",
        panel=("cost", "Cost by agent"),
    ),
    Alert(
        "spend-surge",
        "Spend is surging",
        "The tenant {{ .Labels.tenant }} spent over three times as much in the last hour as in any of the week before.",
        f"""
        SELECT tenant, recent.cost / greatest(usual.peak, 1) AS value
        FROM ({_SPEND_SQL}) AS recent
        JOIN (
            SELECT tenant, toFloat64(max(cost)) AS peak FROM (
                SELECT tenant, sum(cost_usd) AS cost FROM usage
                WHERE hour >= $__fromTime_ms - INTERVAL 7 DAY AND hour <= $__fromTime_ms - INTERVAL 1 HOUR
                GROUP BY tenant, hour
            ) GROUP BY tenant
        ) AS usual USING (tenant)""",
        window_seconds=_HOUR_SECONDS,
        threshold=3,
        severity="warning",
        panel=("cost", "Cost by agent"),
    ),
    Alert(
        "severe-findings",
        "Severe findings",
        "The tenant {{ .Labels.tenant }} has findings of the kind {{ .Labels.kind }} from the last hour.",
        f"SELECT tenant, kind, count() AS value FROM findings WHERE {build_time_predicate('time')} AND {IS_SEVERE}"
        " GROUP BY tenant, kind",
        window_seconds=_HOUR_SECONDS,
        threshold=0,
        severity="critical",
        panel=("governance", "Latest findings"),
    ),
    Alert(
        "stalled",
        "The pipeline is stalled",
        "For five minutes the receiver {{ .Labels.log_id }} has not materialized, not sealed, or had a failing worker.",
        f"""
        SELECT log_id, toInt64(dateDiff('second', min(time), max(time)) >= 210 AND (
            min(backlog) > 0 AND min(settled_records) = max(settled_records) AND min(stale_threads) = max(stale_threads)
            OR min(unsealed_records) > 0 AND argMax(seconds_since_seal, time) > 300
            OR min(notEmpty(problems))
        )) AS value
        FROM health WHERE {build_time_predicate("time")} GROUP BY log_id""",
        window_seconds=5 * _MINUTE_SECONDS,
        threshold=0,
        severity="critical",
        panel=("pipeline", "Receivers"),
    ),
    Alert(
        "silent",
        "The coordinator is silent",
        "No coordinator has reported for five minutes, so no records are being materialized.",
        f"SELECT toInt64(count() = 0) AS value FROM health WHERE coordinator AND {build_time_predicate('time')}",
        window_seconds=5 * _MINUTE_SECONDS,
        threshold=0,
        severity="critical",
        panel=("pipeline", "Last coordinator report"),
    ),
]


def _build_rule(alert: Alert, dashboards: Sequence[Dashboard]) -> dict[str, object]:
    evaluator = expr.ExprTypeThresholdConditionsEvaluator().type("gt").params([alert.threshold])
    threshold = expr.TypeThreshold().ref_id("B").expression("A")
    threshold.conditions([expr.ExprTypeThresholdConditions().evaluator(evaluator)])
    time_range = RelativeTimeRange(alert.window_seconds, 0)
    rule = (
        alerting.Rule(alert.title)
        .uid(f"threadledger-{alert.name}")
        .with_query(
            alerting.Query("A")
            .datasource_uid(str(DATA_SOURCE.uid))
            .relative_time_range(time_range)
            .model(Query(alert.sql))
        )
        .with_query(alerting.Query("B").datasource_uid("__expr__").model(threshold))
        .condition("B")
        .for_val("1m")
        .no_data_state("OK")
        .exec_err_state("Error")
        .labels({"severity": alert.severity})
        .annotations({"summary": alert.summary})
    )
    uid, title = f"threadledger-{alert.panel[0]}", alert.panel[1]
    panels = next(dashboard.panels or [] for dashboard in dashboards if dashboard.uid == uid)
    panel = next(candidate for candidate in panels if isinstance(candidate, Panel) and candidate.title == title)
    # The SDK builds rules for the HTTP API. In a provisioning file these fields belong to the group.
    group_fields = ("folderUID", "orgID", "ruleGroup")
    fields = {name: field for name, field in rule.build().to_json().items() if name not in group_fields}
    return fields | {"dashboardUid": uid, "panelId": panel.id_val}


def build_provisioning(dashboards: Sequence[Dashboard]) -> dict[str, object]:
    rules = [_build_rule(alert, dashboards) for alert in ALERTS]
    group = {"orgId": 1, "name": "threadledger", "folder": "threadledger", "interval": "1m", "rules": rules}
    return {"apiVersion": 1, "groups": [group]}
