"""The views, dashboards and alerts, queried on demo data as the Compose stack's database user."""

import re
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from urllib.parse import quote

import pytest

from tests.support import otlp
from tests.support.grafana import ALERTS, DASHBOARDS, Dashboard, Reader, build_alert_sql, get_firing_alerts
from tests.support.server import ROOT, Server, wait_until
from tests.support.stack import Stack
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.schema import views

DEMO_DIRECTORY = ROOT / "threadledger/demo"
NOW = datetime.now(UTC).replace(microsecond=0)
SPECIAL_TEXT = "it's \\' a \"thread\"/$tenant,{50%} + ü--"
CONTENT_TEXT = "customer message text"
PAST_TIME = datetime(2024, 3, 1, 10, tzinfo=UTC)
NUMBER_TYPE_PATTERN = re.compile(r"(Nullable\()?(U?Int(8|16|32|64)|Float64|Decimal\(.*?\))\)?")
TEXT_TYPE_PATTERN = re.compile(r"String|LowCardinality\(String\)")


def to_ns(timestamp):
    return int(timestamp.timestamp()) * 10**9


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """The tenant `demo` has the demo's traffic, and `default` has edge cases."""
    options = ("--policy", DEMO_DIRECTORY / "policy.yaml", "--prices", DEMO_DIRECTORY / "prices.yaml")
    with Stack(tmp_path_factory.mktemp("stack"), *options) as stack:
        server, headers = stack.server, stack.get_auth_headers("agents")
        root = otlp.build_agent_span(SPECIAL_TEXT, thread=SPECIAL_TEXT, start=to_ns(NOW) - 10**10)
        attributes = {
            "gen_ai.input.messages": f'[{{"role":"user","parts":[{{"type":"text","content":"{CONTENT_TEXT}"}}]}}]',
            "@own": 1,
        }
        event = {
            "name": "note",
            "time_unix_nano": to_ns(NOW),
            "attributes": otlp.build_attributes({"text": CONTENT_TEXT, "n": 2}),
        }
        link = {"trace_id": b"t" * 16, "span_id": b"s" * 8}
        call = otlp.build_chat_span(
            attributes, parent=root, start=to_ns(NOW) - 10**10, error=CONTENT_TEXT, events=[event], links=[link], kind=3
        )
        # Spans near hour boundaries, where queries combine hourly rows and span rows.
        boundary_spans = [
            otlp.build_chat_span(
                thread="edges", start=to_ns(PAST_TIME + timedelta(minutes=minutes)), tokens=(2**number, 0)
            )
            for number, minutes in enumerate((0, 10, 59, 60, 61, 119, 120, 150, 180))
        ]
        body = otlp.encode_traces(root, call, *boundary_spans, resource={"service.name": "shop", "user.id": "u-1"})
        for _ in range(2):
            server.send(body, headers=headers)
        server.send(b"no protobuf", headers=headers, expect=400)
        proposal = {
            "thread_id": "waiting",
            "tool": "issue_refund",
            "call_id": "c1",
            "arguments": {"amount": 900, "reason": CONTENT_TEXT},
        }
        response = server.http.post("/api/v1/proposals", json=proposal, headers=stack.get_auth_headers("demo"))
        assert response.json().get("state") == "pending", response.text
        stack.send_demo("--days", "2")
        assert server.stop() == 0  # shutdown writes a health sample
        server.start().wait_for_backlog()
        stack.call = call
        yield stack


@pytest.fixture(scope="module")
def api(stack):
    def get(path, board=None, key="demo", **params):
        period = {"since": board.since.isoformat(), "until": board.until.isoformat()} if board else {}
        return stack.server.get(path, stack.get_auth_headers(key), **period, **params)

    return get


@pytest.fixture(scope="module")
def dashboards(stack):
    forked_thread_id = stack.grafana.query_value(
        "SELECT thread_id FROM threads WHERE findings > 0 AND thread_id IN"
        " (SELECT thread_id FROM checkpoints WHERE abandoned) ORDER BY thread_id LIMIT 1"
    )
    until = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=1)
    week = {"since": until - timedelta(days=8), "until": until}
    return {
        name: Dashboard(
            stack.grafana, name, tenant="demo", thread=forked_thread_id, **({} if name == "pipeline" else week)
        )
        for name in DASHBOARDS
    }


def get_overrides(panel, property_id):
    return {
        override["matcher"]["options"]: override_property["value"]
        for override in panel.get("fieldConfig", {}).get("overrides", ())
        for override_property in override["properties"]
        if override_property["id"] == property_id
    }


@pytest.mark.parametrize("name", DASHBOARDS)
def test_panel_query_result_types(dashboards, name):
    board = dashboards[name]
    for title, panel in board.panels.items():
        result = board.reader.execute_query(board.queries[title])
        types = {column["name"]: column["type"] for column in result["meta"]}
        numbers = {column for column, type_ in types.items() if NUMBER_TYPE_PATTERN.fullmatch(type_)}
        assert result["data"], title
        if panel["type"] == "stat":
            assert (result["rows"], len(types), len(numbers)) == (1, 1, 1), (title, types)
            assert None not in result["data"][0].values(), title
        elif panel["type"] == "timeseries":
            time_column, *other_columns = types
            assert types[time_column].startswith("DateTime") and other_columns == ["series", "value"], title
            assert TEXT_TYPE_PATTERN.fullmatch(types["series"]) and numbers == {"value"}, (title, types)
            times = [row[time_column] for row in result["data"]]
            assert times == sorted(times), title
        elif panel["type"] == "table":
            assert numbers == set(get_overrides(panel, "unit")), (title, types)
            assert all(
                re.match(rf"{TEXT_TYPE_PATTERN.pattern}|Bool|DateTime", types[column])
                for column in types.keys() - numbers
            ), types
            assert set(get_overrides(panel, "links")) <= set(types), title
        else:
            assert numbers == {"startTime", "duration", "statusCode"}
            assert types["tags"] == types["serviceTags"] == "Array(Map(String, String))"
            ids = {row["spanID"] for row in result["data"]}
            assert [row["parentSpanID"] for row in result["data"] if row["parentSpanID"] not in ids] == [""]


def test_links_resolve(stack, dashboards):
    visited_paths = set()
    for board in dashboards.values():
        links = [(link["url"], {}) for link in board.json["links"] if link["type"] == "link"]
        for title, panel in board.panels.items():
            for column_links in get_overrides(panel, "links").values():
                links += [(link["url"], board.query_rows(title)[0]) for link in column_links]
        for url, row in links:
            values = board.variables | {f"__data.fields.{column}": cell for column, cell in row.items()}
            for variable, text in values.items():
                url = url.replace(f"${{{variable}:percentencode}}", quote(str(text), safe=""))
            if match := re.fullmatch(r"/d/threadledger-(\w+)\?([^$]*)&\$\{__url_time_range}", url):
                assert set(re.findall(r"var-(\w+)=", match[2])) <= set(dashboards[match[1]].variables)
            elif (path := url.removeprefix("${pages:raw}")) not in visited_paths:
                assert path.startswith("/") and "$" not in path, url
                assert stack.server.http.get(path, headers=stack.get_auth_headers("demo")).status_code == 200, path
                visited_paths.add(path)
        assert board.variables["pages"] == "http://localhost:14318"
    assert len(visited_paths) > 12


def get_usage_by_field(api, board, field, measure="cost_usd", **filters):
    groups = api("usage", board, group_by=field, limit=1000, **filters)["groups"]
    return {group["key"][field] or "": Decimal(group[measure]) for group in groups if Decimal(group[measure])}


def select_nonzero_values(rows, key, value):
    return {row[key]: row[value] for row in rows if row[value]}


def test_cost_dashboard_matches_api(api, dashboards):
    board = dashboards["cost"]
    usage = api("usage", board)
    for title, field in {
        "Cost": "cost_usd",
        "Model calls": "model_calls",
        "Unpriced calls": "unpriced_calls",
        "Cache savings": "cache_savings_usd",
        "Cost of failures": "failed_cost_usd",
    }.items():
        assert board.query_number(title) == Decimal(usage[field]) > 0, title
    assert float(board.query_number("Input from cache")) == pytest.approx(
        usage["cached_input_tokens"] / usage["input_tokens"]
    )
    for field in ("model", "agent", "user"):
        assert select_nonzero_values(
            board.query_rows(f"{field.capitalize()}s"), field.capitalize(), "Cost"
        ) == get_usage_by_field(api, board, field)
    for title, field, measure in (
        ("Cost by model", "model", "cost_usd"),
        ("Cost by agent", "agent", "cost_usd"),
        ("Cache savings by model", "model", "cache_savings_usd"),
    ):
        assert board.sum_series(title) == {
            name or "(none)": cost for name, cost in get_usage_by_field(api, board, field, measure).items()
        }
    assert board.sum_series("Cost by component") == {
        name: Decimal(component["cost_usd"]) for name, component in usage["components"].items()
    }
    assert select_nonzero_values(board.query_rows("Unpriced models"), "Model", "Calls") == get_usage_by_field(
        api, board, "model", "unpriced_calls"
    )
    top_threads = api("threads", board, sort="cost", limit=50)["items"]
    assert select_nonzero_values(board.query_rows("Most expensive threads"), "Thread", "Cost") == {
        thread["thread_id"]: Decimal(thread["cost_usd"]) for thread in top_threads if Decimal(thread["cost_usd"])
    }


@pytest.mark.parametrize("minutes", [(0, 180), (5, 150), (10, 59), (59, 61), (60, 120), (61, 200), (0, 60), (30, 30)])
def test_time_range_at_hour_boundaries(stack, api, minutes):
    board = Dashboard(stack.grafana, "cost", *(PAST_TIME + timedelta(minutes=offset) for offset in minutes))
    assert board.query_number("Cost") == Decimal(api("usage", board, "reader")["cost_usd"])


def test_variables_are_escaped_and_filter(stack, api):
    board = Dashboard(stack.grafana, "cost", agent=SPECIAL_TEXT)
    assert board.variables["tenant"] == "default"
    assert board.query_number("Cost") == Decimal(api("usage", board, "reader", agent=SPECIAL_TEXT)["cost_usd"]) > 0
    assert [row["Thread"] for row in board.query_rows("Most expensive threads")] == [SPECIAL_TEXT]
    assert Dashboard(stack.grafana, "thread", thread=SPECIAL_TEXT).query_number("Model calls") == 1
    assert Dashboard(stack.grafana, "thread").variables["thread_id"] == SPECIAL_TEXT
    other_tenant_board = Dashboard(stack.grafana, "thread", thread=SPECIAL_TEXT, tenant="demo")
    assert [title for title in other_tenant_board.panels if other_tenant_board.query_rows(title)] == []


def test_thread_dashboard_matches_api(api, dashboards):
    board = dashboards["thread"]
    path = f"threads/{board.variables['thread_id']}"
    thread, tree = api(path), api(f"{path}/checkpoints")
    thread["tool_calls"] = sum(thread["tool_calls"].values())
    for title in ("Model calls", "Unpriced calls", "Tool calls", "Errors", "Findings"):
        assert board.query_number(title) == thread[title.lower().replace(" ", "_")]
    steps = board.query_rows("Steps of ${thread_id}")
    assert board.query_number("Cost") == sum(row["Cost"] for row in steps) == Decimal(thread["cost_usd"])
    assert {row["Checkpoint"]: row["Cost"] for row in board.query_rows("Checkpoints")} == {
        checkpoint["checkpoint_id"]: Decimal(checkpoint["spent"]["cost_usd"]) for checkpoint in tree["items"]
    }
    branches = {branch["id"]: branch["spent"] for branch in tree["branches"]} | {"(none)": tree["outside_steps"]}
    rows = board.query_rows("Cost by branch")
    assert select_nonzero_values(rows, "Branch", "Cost") == {
        name: Decimal(usage["cost_usd"]) for name, usage in branches.items() if Decimal(usage["cost_usd"])
    }
    assert sum(row["Cost"] for row in rows if row["Abandoned"]) == Decimal(tree["abandoned"]["cost_usd"]) > 0
    spans = api(f"{path}/spans", trace_id=board.variables["trace"], limit=1000)["items"]
    assert sorted(row["spanID"] for row in board.query_rows("Trace")) == sorted(span["span_id"] for span in spans)


def test_tools_dashboard_matches_api(api, dashboards):
    board = dashboards["tools"]
    usage = api("usage", board)
    assert (
        board.sum_series("Calls by tool")
        == select_nonzero_values(board.query_rows("Tools"), "Tool", "Calls")
        == usage["tool_calls"]
    )
    assert board.query_number("Tool calls") == sum(usage["tool_calls"].values())
    assert (
        board.query_number("Failed spans")
        == sum(row["Failed"] for row in board.query_rows("Errors"))
        == usage["errors"]
    )
    failures = get_usage_by_field(api, board, "tool", "errors", operation="execute_tool")
    assert board.sum_series("Failures by tool") == failures and board.query_number("Failed tool calls") == sum(
        failures.values()
    )
    for field in ("tool", "model"):
        groups = {group["key"][field]: group for group in api("usage", board, group_by=field, latency=True)["groups"]}
        for row in board.query_rows(f"{field.capitalize()}s"):
            latency = groups[row[field.capitalize()]]["latency_ms"][f"{field}_calls"]
            actual = [float(row[column]) for column in ("Median", "p95", "p99")]
            assert actual == pytest.approx([latency["p50"], latency["p95"], latency["p99"]], abs=0.001)
    loops = api("findings", board, kind=["stalled_loop", "retry_storm"])["items"]
    assert [row["Summary"] for row in board.query_rows("Loops and retry storms")] == [
        finding["summary"] for finding in loops
    ]
    attempts = api("spans", board, operation="execute_tool", limit=5000)["items"][::-1]
    failed_calls, retry_count = set(), 0
    for span in attempts:
        call = span["thread_id"], span["tool_call_id"]
        retry_count += call in failed_calls
        (failed_calls.add if span["error"] else failed_calls.discard)(call)
    assert board.query_number("Retries") == retry_count > 0


def test_governance_dashboard_matches_api(api, dashboards):
    board = dashboards["governance"]
    findings, approvals = (api(name, board, limit=1000)["items"] for name in ("findings", "approvals"))
    severities = Counter(item["severity"] for item in findings)
    assert board.sum_series("Findings by severity") == severities and board.query_number("Findings") == len(findings)
    assert board.query_number("Severe findings") == severities["high"] + severities["critical"]
    assert select_nonzero_values(board.query_rows("Findings by kind"), "Kind", "Findings") == Counter(
        item["kind"] for item in findings
    )
    assert board.sum_series("Approvals by state") == Counter(item["state"] for item in approvals)
    assert board.query_number("Waiting now") == len(api("approvals", state="pending")["items"]) > 0
    wait_seconds = sorted(
        (datetime.fromisoformat(item["decided"]) - datetime.fromisoformat(item["requested"])).total_seconds()
        for item in approvals
        if item["decision"]
    )
    assert float(board.query_number("Median wait")) == pytest.approx(wait_seconds[len(wait_seconds) // 2])
    spans = api("spans", board, limit=5000)["items"]
    assert select_nonzero_values(board.query_rows("Policy versions"), "Version", "Spans") == Counter(
        item["policy_version"] for item in spans
    )
    assert board.sum_series("Redactions and personal data") == Counter(
        name for item in spans for name in item["data_classes"]
    )


def test_pipeline_dashboard_counts(stack, dashboards):
    board = dashboards["pipeline"]
    assert board.query_number("Accepted") == stack.admin.query_value(
        "SELECT count() FROM threadledger.records WHERE kind != 3"
    )
    assert board.sum_series("Refused") == {"records": 0, "whole requests": 1}
    [receiver] = board.query_rows("Receivers")
    assert (receiver["Log"], receiver["Failing workers"]) == (stack.server.get_status()["log_id"], "")


def test_alerts_are_valid_and_inactive(stack):
    now = datetime.now(UTC)
    for name in ALERTS:
        *labels, value = (column["type"] for column in stack.grafana.execute_query(build_alert_sql(name, now))["meta"])
        assert NUMBER_TYPE_PATTERN.fullmatch(value) and all(map(TEXT_TYPE_PATTERN.fullmatch, labels)), name
        assert not get_firing_alerts(stack.grafana, name, now), name
    assert get_firing_alerts(stack.grafana, "silent", now + timedelta(hours=1)) == {()}


def test_severe_finding_alert(stack, api):
    for finding in api("findings")["items"]:
        evaluation_time = datetime.fromisoformat(finding["time"]) + timedelta(minutes=1)
        is_firing = ("demo", finding["kind"]) in get_firing_alerts(stack.grafana, "severe-findings", evaluation_time)
        assert is_firing == (finding["severity"] in ("high", "critical"))


def test_spend_alerts(stack):
    start = datetime(2025, 6, 1, tzinfo=UTC)
    cost_usd_by_hour = {0: 2, 5: 5, 10: 20, 15: 150}
    calls = [
        otlp.build_chat_span(thread="expensive", start=to_ns(start + timedelta(hours=hour)), tokens=(400_000 * cost, 0))
        for hour, cost in cost_usd_by_hour.items()
    ]
    stack.server.send(otlp.encode_traces(*calls), headers=stack.get_auth_headers("agents"))
    stack.server.wait_for_backlog()
    firing_hours = {
        name: [
            hour
            for hour in cost_usd_by_hour
            if get_firing_alerts(stack.grafana, name, start + timedelta(hours=hour, minutes=30))
        ]
        for name in ("spend", "spend-surge")
    }
    assert firing_hours == {"spend": [15], "spend-surge": [10, 15]}


def test_stall_alert(stack):
    cases = {  # backlog, settled_records, unsealed_records, seconds_since_seal and problems of sample `number`
        "idle": "0, 7, 0, 9000 + number * 15, []",
        "resumed": "number = 19, 7, number = 19, 9000 + number * 15, []",
        "busy": "5000, number * 1000, 100, 3, if(number = 3, ['shipping'], [])",
        "unmaterialized": "5000, 7, 0, 3, []",
        "unsealed": "0, number, 100, 100 + number * 15, []",
        "failing": "0, 7, 0, 3, ['webhooks']",
    }
    start = NOW - timedelta(days=2)
    for name, values in cases.items():
        stack.admin.execute_query(
            "INSERT INTO threadledger.health (time, log_id, backlog, settled_records, unsealed_records,"
            f" seconds_since_seal, problems) SELECT toDateTime({int(start.timestamp())} + number * 15), '{name}',"
            f" {values} FROM numbers(20)"
        )
    firing_alerts = get_firing_alerts(stack.grafana, "stalled", start + timedelta(minutes=5))
    assert firing_alerts == {("unmaterialized",), ("unsealed",), ("failing",)}


def test_view_totals_match_api(stack, api):
    for tenant, key in (("demo", "demo"), ("default", "reader")):
        usage = api("usage", key=key)
        fields = [name for name in usage if name.endswith(("_tokens", "_usd", "model_calls")) and usage[name]]
        for view in ("spans", "threads", "usage"):
            sums = ", ".join(f"sum({name})" for name in fields)
            [row] = stack.grafana.query_rows(f"SELECT {sums} FROM {view} WHERE tenant = '{tenant}'")
            assert list(row.values()) == [Decimal(usage[name]) for name in fields], view
        for view in ("spans", "otel_traces", "threadledger_content.otel_traces"):
            assert stack.admin.query_value(f"SELECT count() FROM {view} WHERE tenant = '{tenant}'") == usage["spans"]


def test_trace_explorer_query(stack):
    """Run the expressions that the Grafana plugin generates for the ClickHouse exporter's tables."""
    trace_id, span_id = stack.call.trace_id.hex(), stack.call.span_id.hex()
    sql = f"""
        WITH '{trace_id}' AS id,
            (SELECT min(Start) FROM otel_traces_trace_id_ts WHERE TraceId = id) AS first,
            (SELECT max(End) + 1 FROM otel_traces_trace_id_ts WHERE TraceId = id) AS last
        SELECT "SpanId", "ParentSpanId", "ServiceName", "SpanKind", "StatusCode", "StatusMessage", "TraceState",
            multiply("Duration", 0.000001) AS ms, "SpanAttributes", "ResourceAttributes",
            arrayMap((name, time, attributes) -> [name, toString(toUnixTimestamp64Milli(time)), attributes['n']],
                "Events".Name, "Events".Timestamp, "Events".Attributes) AS logs,
            arrayMap((trace, span, attributes) -> span, "Links".TraceId, "Links".SpanId, "Links".Attributes) AS links
        FROM {{}}.otel_traces WHERE TraceId = id AND Timestamp >= first AND Timestamp <= last"""
    envelope_row, content_row = (
        {row["SpanId"]: row for row in reader.query_rows(sql.format(database))}[span_id]
        for reader, database in ((stack.grafana, "threadledger_views"), (stack.admin, "threadledger_content"))
    )
    for row in (envelope_row, content_row):
        assert [row[name] for name in ("ServiceName", "SpanKind", "StatusCode", "ms")] == [
            "shop",
            "Client",
            "Error",
            1000,
        ]
        assert row["ParentSpanId"] == stack.call.parent_span_id.hex()
    assert envelope_row["SpanAttributes"]["threadledger.thread_id"] == SPECIAL_TEXT
    assert (
        CONTENT_TEXT in content_row["SpanAttributes"]["gen_ai.input.messages"]
        and content_row["SpanAttributes"]["@own"] == "1"
    )
    assert content_row["ResourceAttributes"] == {"service.name": "shop", "user.id": "u-1"}
    assert (content_row["StatusMessage"], content_row["links"]) == (CONTENT_TEXT, [(b"s" * 8).hex()])
    assert content_row["logs"] == [["note", str(to_ns(NOW) // 10**6), "2"]]


def list_readable_columns(stack, reader):
    """Return the columns that `reader` may select, for each table and view."""
    where = "database LIKE 'threadledger%'"
    columns_by_table = {}
    for row in stack.admin.query_rows(
        f"SELECT database, table, groupArray(name) AS names FROM system.columns WHERE {where} GROUP BY ALL"
    ):
        table, names = f"{row['database']}.{row['table']}", row["names"]
        if reader.post(f"SELECT count() FROM {table}").status_code != 200:
            continue
        if reader.post(f"SELECT * FROM {table} LIMIT 0").status_code != 200:
            names = [name for name in names if reader.post(f"SELECT `{name}` FROM {table} LIMIT 0").status_code == 200]
        columns_by_table[table] = names
    return columns_by_table


def test_grafana_user_is_read_only_without_content(stack):
    tables = list_readable_columns(stack, stack.grafana)
    assert {f"threadledger_views.{view}" for view in views.VIEWS_BY_DATABASE_SUFFIX["_views"]} <= set(tables)
    assert not [table for table in tables if "content" in table or "records" in table]
    for table, names in tables.items():
        response = stack.grafana.post(f"SELECT DISTINCT `{'`, `'.join(names)}` FROM {table} FORMAT TSV")
        assert response.status_code == 200 and CONTENT_TEXT not in response.text, table
    for view in views.VIEWS_BY_DATABASE_SUFFIX["_content"]:
        assert (
            CONTENT_TEXT
            in stack.admin.post(
                f"SELECT * FROM threadledger_content.{view} WHERE toString(tuple(*)) LIKE '%{CONTENT_TEXT}%'"
            ).text
        )
    assert not {"channels", "tasks", "pauses", "digest"} & set(tables["threadledger.checkpoints"])
    assert not {"approvers", "comment", "data"} & {*tables["threadledger.approvals"], *tables["threadledger.events"]}
    for sql in (
        "DROP VIEW spans",
        "CREATE VIEW new_view AS SELECT 1",
        "INSERT INTO threadledger.health (log_id) SELECT 'x'",
    ):
        assert re.search("ACCESS_DENIED|READONLY", stack.grafana.post(sql).text), sql


def test_view_predicates_use_indexes(stack):
    for view in ("spans", "otel_traces", "checkpoints", "findings"):
        result = stack.grafana.execute_query(f"SELECT * FROM {view} WHERE tenant = 'zz' AND opened = 1")
        assert result["statistics"]["rows_read"] == 0, view


def test_documented_grants_isolate_tenant(stack):
    page = (ROOT / "docs/sql.md").read_text()
    [example] = [block for block in re.findall(r"```sql\n(.*?)```", page, re.DOTALL) if "ROW POLICY" in block]
    roles = re.sub("--.*", "", (ROOT / "deploy/readers.sql").read_text())
    for statement in (roles * 2 + example.replace("'acme'", "'demo'")).split(";")[:-1]:
        stack.admin.execute_query(statement)
    stack.admin.execute_query("CREATE OR REPLACE VIEW spans AS SELECT 'an older version' AS tenant")
    with closing(ClickHouseClient(stack.directory, stack.server.env["THREADLEDGER_CLICKHOUSE_URL"])) as client:
        client.open()
        views.publish_views(client)

    reader = Reader(stack.clickhouse, "acme_auditor")
    for suffix, view_names in views.VIEWS_BY_DATABASE_SUFFIX.items():
        for view in view_names:
            assert reader.query_rows(f"SELECT * FROM threadledger{suffix}.{view} LIMIT 1")
            tenants = reader.query_rows(f"SELECT DISTINCT tenant FROM threadledger{suffix}.{view}")
            assert tenants == [{"tenant": "" if view == "health" else "demo"}], view
    assert reader.query_value("SELECT count() FROM threadledger.records WHERE tenant != 'demo' OR kind = 3") == 0
    assert reader.query_value("SELECT count() FROM spans WHERE NOT throwIf(thread_id = 'edges')") > 0
    assert "ACCESS_DENIED" in reader.post("SELECT content_salt FROM threadledger.records").text
    assert stack.grafana.query_value("SELECT uniqExact(tenant) FROM spans") == 2


def test_sql_docs_columns_and_examples(stack):
    page = (ROOT / "docs/sql.md").read_text()
    columns = stack.admin.query_rows("SELECT table, name FROM system.columns WHERE database LIKE 'threadledger\\\\_%'")
    names = {column["table"] for column in columns} | {
        column["name"] for column in columns if "otel" not in column["table"]
    }
    assert {name for name in names if f"`{name}`" not in page} == set()
    examples = re.findall(r"```sql\n(SELECT.*?)```", page, re.DOTALL)
    assert examples and all(stack.admin.query_rows(sql.replace("'default'", "'demo'")) for sql in examples)


def test_ingest_without_view_privileges(stack, tmp_path):
    stack.admin.execute_query("CREATE USER restricted")
    stack.admin.execute_query("GRANT ALL ON restricted.* TO restricted")
    with Server(
        tmp_path / "data", "--clickhouse-url", f"http://restricted@127.0.0.1:{stack.clickhouse.port}/restricted"
    ) as server:
        server.send(otlp.encode_traces(otlp.build_chat_span()))
        assert server.wait_for_backlog().get("usage")["model_calls"] == 1
        wait_until(lambda: "restricted_views and restricted_content" in server.log.read_text())
        assert (server.get_status()["views_published"], server.get_status()["problems"]) == (False, {})


def test_secrets_are_stable_unique_and_unlogged(stack):
    def read_secrets():
        return {str(path.relative_to(stack.secrets)): path.read_text() for path in stack.secrets.glob("*/*")}

    initial_secrets = read_secrets()
    stack.create_secrets()
    assert read_secrets() == initial_secrets
    assert len(set(initial_secrets.values())) == len(initial_secrets) and min(map(len, initial_secrets.values())) >= 40
    output, log = stack.create_secrets("show"), stack.server.log.read_text()
    assert all(
        initial_secrets[name].strip() in output for name in ("grafana/admin-password", "threadledger/agents.key")
    )
    assert not any(text.strip() in log for text in initial_secrets.values())
    assert stack.server.http.get("/api/v1/usage").status_code == 401
    assert stack.server.http.get("/api/v1/usage", headers=stack.get_auth_headers("agents")).status_code == 403


def test_verify_with_compose_privileges(stack):
    operator_headers = {"Authorization": f"Bearer {stack.server.token}"}
    assert stack.server.http.post("/api/v1/ledger/verify", headers=operator_headers).json()["intact"]
