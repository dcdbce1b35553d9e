"""The pipeline dashboard: ingest, materialization and sealing, for all tenants."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards import panels
from dashboards.panels import COUNT, RATIO, SECONDS, Panel, build_chart, build_stat, build_table
from dashboards.sql import build_time_predicate

_RATE_UNIT = "suffix: records/s"
_SAMPLES = f"health WHERE {build_time_predicate('time')}"
_RECEIVERS = "(SELECT * FROM health WHERE time > now() - INTERVAL 3 MINUTE ORDER BY time DESC LIMIT 1 BY log_id)"


def _build_current_stat(
    title: str, description: str, expression: str, unit: str, warning_threshold: float | None = None
) -> Panel:
    return build_stat(
        title, description, f"SELECT {expression} FROM {_RECEIVERS}", unit, warning_threshold=warning_threshold
    )


def _build_total_panels() -> list[Panel]:
    return [
        build_stat(
            "Accepted", "Records acknowledged in the period.", f"SELECT sum(accepted_records) FROM {_SAMPLES}", COUNT
        ),
        build_stat(
            "Refusals",
            "Records and whole requests refused in the period. /api/v1/status gives the reasons.",
            f"SELECT sum(refused_records + refused_requests) FROM {_SAMPLES}",
            COUNT,
            warning_threshold=1,
        ),
        _build_current_stat(
            "Backlog", "The largest that any receiver reports now.", "maxOrNull(backlog)", COUNT, 100_000
        ),
        _build_current_stat(
            "Unsealed records", "Acknowledged, and not yet sealed.", "sumOrNull(unsealed_records)", COUNT
        ),
        _build_current_stat(
            "Age of the last seal",
            "The oldest of the receivers' latest seals. It also grows while no records arrive.",
            "maxOrNull(seconds_since_seal + dateDiff('second', time, now64()))",
            SECONDS,
        ),
        build_stat(
            "Last coordinator report",
            "An idle server reports once a minute.",
            "SELECT dateDiff('second', maxOrNull(time), now64()) FROM health WHERE coordinator",
            SECONDS,
            warning_threshold=120,
        ),
    ]


def _build_receiver_chart(title: str, description: str, expression: str, unit: str, stacked: bool = False) -> Panel:
    sql = f"""
        SELECT $__timeInterval(time) AS bucket, toString(log_id) AS series, {expression} AS value
        FROM {_SAMPLES}
        GROUP BY bucket, series ORDER BY bucket"""
    return build_chart(title, description, sql, unit, stacked=stacked, min_interval="30s")


def _build_charts() -> list[Panel]:
    refusals_sql = f"""
        SELECT $__timeInterval(time) AS bucket, series, sum(refused) AS value
        FROM health ARRAY JOIN ['records', 'whole requests'] AS series, [refused_records, refused_requests] AS refused
        WHERE {build_time_predicate("time")}
        GROUP BY bucket, series ORDER BY bucket"""
    return [
        _build_receiver_chart(
            "Rate", "Records acknowledged by each receiver.", "sum(accepted_records) / sum(seconds)", _RATE_UNIT
        ),
        _build_receiver_chart(
            "Backlog by receiver", "Acknowledged records that queries do not reflect yet.", "max(backlog)", COUNT
        ),
        build_chart(
            "Refused",
            "An exporter sends a request again after a 503, and not after a 400.",
            refusals_sql,
            COUNT,
            min_interval="30s",
        ),
        _build_receiver_chart(
            "Seal age while records wait",
            "The age of each receiver's last seal, or zero when it covers everything.",
            "max(if(unsealed_records > 0, seconds_since_seal, 0))",
            SECONDS,
        ),
        _build_receiver_chart(
            "Spool in use", "When it is full, senders get 503.", "max(spool_bytes / spool_limit_bytes)", RATIO
        ),
        _build_receiver_chart(
            "Not yet forwarded", "Records that wait for --forward-url.", "max(unforwarded_records)", COUNT
        ),
    ]


def _build_receiver_table() -> Panel:
    sql = f"""
        SELECT log_id AS "Log", if(coordinator, 'coordinator', 'receiver') AS "Role", time AS "Last report",
            backlog AS "Backlog", stale_threads AS "Stale threads", spool_bytes AS "Spool",
            unsealed_records AS "Unsealed", arrayStringConcat(problems, ', ') AS "Failing workers"
        FROM {_SAMPLES}
        ORDER BY time DESC LIMIT 1 BY log_id"""
    units = {"Spool": "bytes", **dict.fromkeys(("Backlog", "Stale threads", "Unsealed"), COUNT)}
    return build_table("Receivers", "Each receiver's last report in the period.", sql, units, width=24)


def build_dashboard() -> Dashboard:
    return panels.build_dashboard(
        "pipeline",
        "Pipeline health",
        "Rate, backlog, refusals and seals, for all tenants.",
        variables=[],
        pages={"Overview in threadledger": "/"},
        panel_builders=[*_build_total_panels(), *_build_charts(), _build_receiver_table()],
        time_range="now-6h",
        refresh="1m",
    )
