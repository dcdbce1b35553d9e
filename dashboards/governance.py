"""Findings, approvals, policy versions and sensitive data."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards import panels
from dashboards.panels import (
    COUNT,
    PAGES_URL,
    SECONDS,
    SEVERITY_COLOURS,
    THREAD_LINKS,
    Panel,
    build_chart,
    build_stat,
    build_table,
    format_cell,
)
from dashboards.sql import TENANT_PREDICATE, build_time_predicate, format_series_label

IS_SEVERE = "severity IN ('high', 'critical')"
_FINDINGS = f"findings WHERE {TENANT_PREDICATE} AND {build_time_predicate('time')}"
_APPROVALS = f"approvals WHERE {TENANT_PREDICATE} AND {build_time_predicate('requested')}"
_DECIDED_APPROVALS = f"{_APPROVALS} AND decision != ''"
_PENDING_APPROVALS = f"approvals WHERE {TENANT_PREDICATE} AND state = 'pending'"
_SENSITIVE_DATA = f"sensitive_data WHERE {TENANT_PREDICATE} AND {build_time_predicate('time')}"


def _build_total_panels() -> list[Panel]:
    return [
        build_stat("Findings", "Of any severity.", f"SELECT count() FROM {_FINDINGS}", COUNT),
        build_stat(
            "Severe findings",
            "High or critical.",
            f"SELECT count() FROM {_FINDINGS} AND {IS_SEVERE}",
            COUNT,
            warning_threshold=1,
        ),
        build_stat(
            "Approvals", "Actions submitted to a reviewer or to the gate.", f"SELECT count() FROM {_APPROVALS}", COUNT
        ),
        build_stat(
            "Waiting now",
            "Approvals that are pending, whatever the period.",
            f"SELECT count() FROM {_PENDING_APPROVALS}",
            COUNT,
        ),
        build_stat(
            "Median wait",
            "From the request to a person's decision.",
            f"SELECT quantileExactOrNull(0.5)(waited_seconds) FROM {_DECIDED_APPROVALS}",
            SECONDS,
        ),
        build_stat(
            "Credentials redacted",
            "Records in which a credential was removed on arrival. The agent still handled it.",
            f"SELECT count() FROM {_SENSITIVE_DATA} AND data_class = 'credential'",
            COUNT,
            warning_threshold=1,
        ),
    ]


def _build_count_query(source: str, time_column: str, dimension: str) -> str:
    return f"""
        SELECT $__timeInterval({time_column}) AS bucket, toString({dimension}) AS series, count() AS value
        FROM {source}
        GROUP BY bucket, series ORDER BY bucket"""


def _build_finding_panels() -> list[Panel]:
    kinds_sql = f"""
        SELECT kind AS "Kind", severity AS "Severity", count() AS "Findings", uniqExact(thread_id) AS "Threads"
        FROM {_FINDINGS}
        GROUP BY kind, severity ORDER BY indexOf({list(SEVERITY_COLOURS)}, severity), "Findings" DESC"""
    latest_sql = f"""
        SELECT time AS "Time", severity AS "Severity", kind AS "Kind", thread_id AS "Thread", summary AS "Summary"
        FROM {_FINDINGS}
        ORDER BY time DESC LIMIT 100"""
    return [
        build_chart(
            "Findings by severity",
            "By the time of their evidence. A late record can clear one.",
            _build_count_query(_FINDINGS, "time", "severity"),
            COUNT,
            colours=SEVERITY_COLOURS,
        ),
        build_table(
            "Findings by kind",
            "The most severe first.",
            kinds_sql,
            {"Findings": COUNT, "Threads": COUNT},
            {"Kind": {"List them in threadledger": f"{PAGES_URL}/findings?kind={format_cell('Kind')}"}},
        ),
        build_table("Latest findings", "The latest 100.", latest_sql, {}, THREAD_LINKS, width=24),
    ]


def _build_approval_panels() -> list[Panel]:
    wait_time_sql = f"""
        SELECT $__timeInterval(requested) AS time, {format_series_label("tool")} AS series, max(waited_seconds) AS value
        FROM {_DECIDED_APPROVALS}
        GROUP BY time, series ORDER BY time"""
    by_tool_sql = f"""
        SELECT {format_series_label("tool")} AS "Tool", source AS "Source", count() AS "Requests",
            countIf(decision = 'approve') AS "Approved", countIf(decision = 'edit') AS "Edited",
            countIf(decision = 'reject') AS "Rejected",
            quantileExactOrNullIf(0.5)(waited_seconds, decision != '') AS "Median wait",
            maxOrNullIf(waited_seconds, decision != '') AS "Longest wait"
        FROM {_APPROVALS}
        GROUP BY tool, source ORDER BY "Requests" DESC LIMIT 100"""
    pending_sql = f"""
        SELECT requested AS "Requested", dateDiff('second', requested, now64()) AS "Waiting", tool AS "Tool",
            thread_id AS "Thread", source AS "Source", arrayStringConcat(required_roles, ', ') AS "Roles"
        FROM {_PENDING_APPROVALS}
        ORDER BY requested LIMIT 100"""
    units = dict.fromkeys(("Requests", "Approved", "Edited", "Rejected"), COUNT)
    return [
        build_chart(
            "Approvals by state",
            "By the time of the request.",
            _build_count_query(_APPROVALS, "requested", "state"),
            COUNT,
        ),
        build_chart(
            "Longest wait by tool", "From the request to a person's decision.", wait_time_sql, SECONDS, stacked=False
        ),
        build_table(
            "Approvals by tool",
            ("By the latest decision. The gate authenticated attested decisions; reported ones come from the agent."),
            by_tool_sql,
            units | dict.fromkeys(("Median wait", "Longest wait"), SECONDS),
        ),
        build_table(
            "Waiting for a decision",
            "The oldest 100, whatever the period.",
            pending_sql,
            {"Waiting": SECONDS},
            THREAD_LINKS,
        ),
    ]


def _build_policy_panels() -> list[Panel]:
    versions_sql = f"""
        SELECT policy_version AS "Version", min(start) AS "First span", max(start) AS "Last span", count() AS "Spans",
            countIf(verdict = 'hold') AS "Held", countIf(verdict = 'deny') AS "Denied"
        FROM spans WHERE {TENANT_PREDICATE} AND {build_time_predicate("start")}
        GROUP BY policy_version ORDER BY "Last span" DESC LIMIT 100"""
    return [
        build_table(
            "Policy versions",
            "A span is governed by the version that was active at its start.",
            versions_sql,
            dict.fromkeys(("Spans", "Held", "Denied"), COUNT),
            {"Version": {"Read it in threadledger": f"{PAGES_URL}/policies/{format_cell('Version')}"}},
        ),
        build_chart(
            "Redactions and personal data",
            (
                "Records that contained each class. Credentials are always redacted; the policy decides for "
                "the other classes."
            ),
            _build_count_query(_SENSITIVE_DATA, "time", "data_class"),
            COUNT,
        ),
    ]


def build_dashboard() -> Dashboard:
    return panels.build_dashboard(
        "governance",
        "Governance",
        "Findings, approvals and their waiting time, policy versions and redactions.",
        variables=[panels.build_tenant_variable()],
        pages={"Findings in threadledger": "/findings", "Approval inbox": "/approvals"},
        panel_builders=[
            *_build_total_panels(),
            *_build_finding_panels(),
            *_build_approval_panels(),
            *_build_policy_panels(),
        ],
    )
