"""The dashboard of one thread. It ignores the time range."""

from grafana_foundation_sdk.builders.dashboard import TextBoxVariable
from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards import panels
from dashboards.cost import SUM_EXPRESSIONS, UNITS
from dashboards.panels import COUNT, MILLISECONDS, PAGES_URL, USD, Panel, Variable, build_stat, build_table, format_cell
from dashboards.sql import TENANT_PREDICATE, format_variable

_THREAD_PREDICATE = f"{TENANT_PREDICATE} AND thread_id = {format_variable('thread_id')}"
_THREAD_ROWS_PREDICATE = f"{_THREAD_PREDICATE} AND opened = (SELECT max(opened) FROM threads WHERE {_THREAD_PREDICATE})"
_THREAD_PATH = "/threads/${thread_id:percentencode}"


def _build_variables() -> list[Variable]:
    thread_sql = f"""
        SELECT thread_id FROM threads
        WHERE {TENANT_PREDICATE}
            AND (thread_id = {format_variable("thread")} OR {format_variable("thread")} = '' AND listed)
        ORDER BY ended DESC, thread_id LIMIT 1"""
    traces_sql = f"""
        SELECT trace_id, concat(toString(toDateTime(min(start), 'UTC')), ' UTC ', argMin(name, start))
        FROM spans WHERE {_THREAD_ROWS_PREDICATE}
        GROUP BY trace_id ORDER BY min(start), trace_id LIMIT 1000"""
    return [
        panels.build_tenant_variable(),
        TextBoxVariable("thread").label("Thread").description("A thread's id. Leave it empty for the latest."),
        panels.build_hidden_variable("thread_id", "The thread that is shown.", thread_sql),
        panels.build_query_variable("trace", "The run that the trace view shows.", traces_sql),
    ]


def _build_total_panels() -> list[Panel]:
    return [
        build_stat(
            title,
            description,
            f"SELECT {column} FROM threads WHERE {_THREAD_PREDICATE}",
            unit,
            warning_threshold=warning_threshold,
        )
        for title, description, column, unit, warning_threshold in (
            ("Cost", "The sum of all priced usage.", "cost_usd", USD, None),
            ("Model calls", "Each call once, however many spans report it.", "model_calls", COUNT, None),
            ("Unpriced calls", "Model calls that are excluded from the cost.", "unpriced_calls", COUNT, 1),
            ("Tool calls", "Executions, failed attempts included.", "tool_calls", COUNT, None),
            ("Errors", "Failed spans. A pause is not an error.", "errors", COUNT, 1),
            ("Findings", "Of any severity.", "findings", COUNT, 1),
        )
    ]


def _build_step_table() -> Panel:
    sql = f"""
        SELECT start AS "Start", name AS "Step", agent AS "Agent", node AS "Node", duration_ms AS "Duration",
            multiIf(error, concat('failed ', toString(error_type)), paused, 'paused', 'ok') AS "Outcome",
            input_tokens AS "Input tokens", output_tokens AS "Output tokens",
            if(unpriced_calls > 0, NULL, cost_usd) AS "Cost", approval_state AS "Approval",
            checkpoint_id AS "Checkpoint", trace_id AS "Trace", span_id AS "Span"
        FROM spans WHERE {_THREAD_ROWS_PREDICATE} AND (model_calls > 0 OR tool_calls > 0 OR cost_usd != 0 OR error)
        ORDER BY start, span_id LIMIT 2000"""
    span_url = f"{PAGES_URL}/traces/{format_cell('Trace')}/spans/{format_cell('Span')}"
    trace_url = panels.build_dashboard_url("thread", thread="${thread_id:percentencode}", trace=format_cell("Trace"))
    return build_table(
        "Steps of ${thread_id}",
        "The first 2,000 spans that called a model or a tool, cost money or failed. An unpriced call has no cost.",
        sql,
        {"Duration": MILLISECONDS, "Input tokens": COUNT, "Output tokens": COUNT, "Cost": USD},
        {
            "Step": {"Why did this happen?": f"{span_url}/why", "Read it": span_url},
            "Trace": {"Show this trace": trace_url},
        },
        width=24,
    )


def _build_trace_panel() -> Panel:
    def format_tags(column: str) -> str:
        return f"arrayMap(key -> map('key', key, 'value', {column}[key]), mapKeys({column}))"

    sql = f"""
        SELECT TraceId AS traceID, SpanId AS spanID, ParentSpanId AS parentSpanID, ServiceName AS serviceName,
            SpanName AS operationName, toUnixTimestamp64Micro(Timestamp) / 1000 AS startTime,
            Duration / 1e6 AS duration,
            {format_tags("SpanAttributes")} AS tags,
            {format_tags("ResourceAttributes")} AS serviceTags,
            toInt64(if(StatusCode = 'Error', 2, 0)) AS statusCode
        FROM otel_traces WHERE {TENANT_PREDICATE} AND TraceId = {format_variable("trace")}
            AND (opened, thread_id) IN (
                SELECT opened, thread_id FROM traces WHERE {TENANT_PREDICATE} AND trace_id = {format_variable("trace")})
        ORDER BY Timestamp LIMIT 5000"""
    return panels.build_trace_view("Trace", "The selected run, with costs and checkpoints, and no message text.", sql)


def _build_checkpoint_table() -> Panel:
    sql = f"""
        SELECT time AS "Time", step AS "Step", arrayStringConcat(nodes, ', ') AS "Nodes", source AS "Source",
            state AS "State", spent.cost AS "Cost", size AS "Size", abandoned AS "Abandoned", branch AS "Branch",
            checkpoint_ns AS "Namespace", checkpoint_id AS "Checkpoint", parent_id AS "Parent"
        FROM (SELECT * FROM checkpoints WHERE {_THREAD_ROWS_PREDICATE}) AS saved
        LEFT JOIN (
            SELECT checkpoint_ns, checkpoint_id, sum(cost_usd) AS cost FROM spans WHERE {_THREAD_ROWS_PREDICATE}
            GROUP BY checkpoint_ns, checkpoint_id
        ) AS spent USING (checkpoint_ns, checkpoint_id)
        ORDER BY time, checkpoint_id LIMIT 2000"""
    return build_table(
        "Checkpoints",
        "The first 2,000, each with the cost of the steps that ran from it.",
        sql,
        {"Step": "none", "Cost": USD, "Size": "bytes"},
        {"Checkpoint": {"See the tree in threadledger": f"{PAGES_URL}{_THREAD_PATH}/checkpoints"}},
        width=24,
    )


def _build_branch_table() -> Panel:
    sql = f"""
        WITH saved AS (SELECT checkpoint_ns, checkpoint_id, branch, abandoned
            FROM checkpoints WHERE {_THREAD_ROWS_PREDICATE})
        SELECT
            multiIf(result.branch != '', result.branch, origin.branch != '', origin.branch, '(none)') AS "Branch",
            if(result.branch != '', result.abandoned, origin.abandoned) AS "Abandoned",
            {SUM_EXPRESSIONS}
        FROM (SELECT * FROM spans WHERE {_THREAD_ROWS_PREDICATE}) AS step
        LEFT JOIN saved AS result
            ON result.checkpoint_ns = step.checkpoint_ns AND result.checkpoint_id = step.next_checkpoint_id
        LEFT JOIN saved AS origin
            ON origin.checkpoint_ns = step.checkpoint_ns AND origin.checkpoint_id = step.checkpoint_id
        GROUP BY "Branch", "Abandoned" ORDER BY min(step.start)"""
    return build_table("Cost by branch", "A step belongs to the branch of the checkpoint that it made.", sql, UNITS)


def _build_finding_table() -> Panel:
    sql = f"""
        SELECT time AS "Time", severity AS "Severity", kind AS "Kind", summary AS "Summary"
        FROM findings WHERE {_THREAD_ROWS_PREDICATE} ORDER BY time LIMIT 200"""
    links = {"Kind": {"See the evidence in threadledger": f"{PAGES_URL}{_THREAD_PATH}/findings"}}
    return build_table("Findings of this thread", "Policy violations and anomalies in this thread.", sql, {}, links)


def build_dashboard() -> Dashboard:
    return panels.build_dashboard(
        "thread",
        "One thread",
        "A thread's steps, traces, checkpoints and branches. The time range is ignored.",
        variables=_build_variables(),
        pages={"Transcript in threadledger": _THREAD_PATH},
        panel_builders=[
            *_build_total_panels(),
            _build_step_table(),
            _build_trace_panel(),
            _build_branch_table(),
            _build_finding_table(),
            _build_checkpoint_table(),
        ],
    )
