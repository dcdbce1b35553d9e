import csv
import io
import random
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import polars as pl
import pytest

from tests.support import otlp
from threadledger.api.downloads import build_table_response

MINUTE_NS = 60 * 10**9
MARCH_1_NS = int(datetime(2026, 3, 1, tzinfo=UTC).timestamp()) * 10**9
PRICES = {"gpt-4o": Decimal("0.0035"), "gpt-4o-mini": Decimal("0.00021"), "acme": Decimal(0)}
AGENTS = ["support", "=cmd|' /C calc'!A0", 'a,"b"\n會']


@pytest.fixture(scope="module")
def calls(server):
    """Sixty runs over three days. Each has an agent span, a step span, a model call and a tool call."""
    rng, expected_calls = random.Random(3), []
    for index in range(60):
        start, model, agent = (
            MARCH_1_NS + rng.randrange(3 * 1440) * MINUTE_NS,
            rng.choice(list(PRICES)),
            rng.choice(AGENTS),
        )
        customer, region = rng.choice(["c1", "c2", ""]), rng.choice(["eu", "us"])
        tags = {"user.id": f"u{index % 2}"} | ({"customer": customer} if customer else {})
        root = otlp.build_agent_span(agent, tags, thread=f"run-{index}", start=start, seconds=50)
        step = otlp.build_span(parent=root, start=start)
        chat = otlp.build_chat_span(model=model, parent=step, start=start, seconds=(index + 1) / 2)
        tool = otlp.build_tool_span(
            "search", {"customer": "own"}, parent=step, start=start, error="no" if index < 6 else None
        )
        server.send(otlp.encode_traces(root, step, chat, tool, resource={"service.name": "shop", "region": region}))
        expected_calls.append({"start": start, "model": model, "agent": agent, "user": tags["user.id"]})
        expected_calls[-1] |= {"attribute:customer": customer, "attribute:region": region, "cost": PRICES[model]}
    server.wait_for_backlog()
    return expected_calls


def format_timestamp(time_ns):
    return datetime.fromtimestamp(time_ns // 10**9, UTC).isoformat()


def get_costs_by_key(usage):
    groups = (group for group in usage["groups"] if group["model_calls"])
    return {tuple(group["key"].values()): Decimal(group["cost_usd"]) for group in groups}


def sum_expected_costs(calls, get_key):
    sums = {}
    for call in calls:
        sums[get_key(call)] = sums.get(get_key(call), 0) + call["cost"]
    return sums


def test_totals_and_unpriced_counts(server, calls):
    usage = server.get("usage")
    assert (usage["spans"], usage["model_calls"], usage["tool_calls"], usage["errors"]) == (240, 60, {"search": 60}, 6)
    assert Decimal(usage["cost_usd"]) == sum(call["cost"] for call in calls)
    assert usage["unpriced_calls"] == Counter(call["model"] for call in calls)["acme"]
    assert usage["components"]["inference"]["status"] == "partly priced"
    assert usage["components"]["tools"] == {"status": "not priced", "cost_usd": None, "priced": 0, "unpriced": 60}


@pytest.mark.parametrize(
    "names", ["model", "agent,model", "user", "attribute:customer", "attribute:region,attribute:customer,model"]
)
def test_groups_sum_to_total(server, calls, names):
    usage = server.get("usage", group_by=names)
    assert get_costs_by_key(usage) == sum_expected_costs(
        calls, lambda call: tuple(call[name] for name in names.split(","))
    )
    assert sum(group["spans"] for group in usage["groups"]) == usage["spans"] == 240


def test_span_attribute_overrides_ancestor(server, calls):
    usage = server.get("usage", attribute="customer=own")
    assert (usage["spans"], usage["tool_calls"]) == (60, {"search": 60})
    matching_calls = [
        call for call in calls if call["attribute:customer"] == "c1" and call["start"] >= MARCH_1_NS + 900 * MINUTE_NS
    ]
    assert server.get("usage", attribute="customer=c1", since=format_timestamp(MARCH_1_NS + 900 * MINUTE_NS))[
        "model_calls"
    ] == len(matching_calls)


@pytest.mark.parametrize("zone", ["UTC", "America/New_York", "Asia/Kolkata"])
def test_time_range_and_time_zone(server, calls, zone):
    def get_day_key(call):
        local = datetime.fromtimestamp(call["start"] // 10**9, ZoneInfo(zone))
        return local.replace(hour=0, minute=0).isoformat(), call["model"]

    rng = random.Random(zone)
    boundaries = [call["start"] + step for call in calls for step in (0, MINUTE_NS)]
    for since, until in [
        (MARCH_1_NS, MARCH_1_NS + 1440 * MINUTE_NS),
        boundaries[:2],
        *(sorted(rng.sample(boundaries, 2)) for _ in range(4)),
    ]:
        usage = server.get(
            "usage",
            group_by=["day", "model"],
            timezone=zone,
            since=format_timestamp(since),
            until=format_timestamp(until),
        )
        assert get_costs_by_key(usage) == sum_expected_costs(
            [call for call in calls if since <= call["start"] < until], get_day_key
        )


@pytest.mark.parametrize("period", ["minute", "hour", "week", "month"])
def test_hourly_rows_match_span_rows(server, calls, period):
    hourly, by_span = (server.get("usage", group_by=f"{period},agent", latency=flag) for flag in (False, True))
    assert [group | {"latency_ms": None} for group in by_span["groups"]] == hourly["groups"]
    assert hourly["groups"][0]["key"][period].startswith("2026-02-23" if period == "week" else "2026-03-01")


def test_percentiles_and_error_rates(server, calls):
    usage = server.get("usage", group_by="operation", latency=True)
    groups = {group["key"]["operation"]: group for group in usage["groups"]}
    assert usage["latency_ms"]["model_calls"] == {"p50": 15500, "p90": 27500, "p95": 29000, "p99": 30000}
    assert groups["chat"]["latency_ms"]["tool_calls"] is None
    assert (groups["execute_tool"]["error_rate"], groups["chat"]["error_rate"]) == (0.1, 0)


def test_limit_keeps_top_groups_and_total(server, calls):
    usage = server.get("usage", group_by="model", limit=1)
    assert ([group["key"] for group in usage["groups"]], usage["truncated"]) == ([{"model": "gpt-4o"}], True)
    assert usage["cost_usd"] == server.get("usage")["cost_usd"]


def test_thread_filter_matches_thread_totals(server, calls):
    usage, thread = server.get("usage", thread_id="run-7"), server.get_thread("run-7")
    assert all(usage[name] == thread[name] for name in ("spans", "cost_usd", "components", "tool_calls"))
    assert server.get("usage", thread_id=["run-7", "run-8"], agent=AGENTS)["spans"] == 8


@pytest.mark.parametrize(
    "extra_params", [{}, {"group_by": "day,user", "latency": True}, {"group_by": "model", "format": "csv"}]
)
def test_no_match_returns_empty_result(server, calls, extra_params):
    response = server.http.get("/api/v1/usage", params={"model": "x' OR 1=1 --\\"} | extra_params)
    if "format" in extra_params:
        assert len(response.text.splitlines()) == 1
    else:
        assert (response.json()["spans"], response.json()["cost_usd"], response.json()["groups"]) == (0, "0", [])


def test_csv_escapes_formulas(server, calls):
    response = server.http.get("/api/v1/usage", params={"group_by": "agent", "format": "csv"})
    rows = list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"), newline="")))
    assert {row["agent"] for row in rows} == {AGENTS[0], "'" + AGENTS[1], AGENTS[2]}
    assert sum(Decimal(row["cost_usd"]) for row in rows) == sum(call["cost"] for call in calls)
    assert {row["tools_cost_usd"] for row in rows} == {""}


@pytest.mark.parametrize(
    ("text", "expected_cell"),
    [("a;=1+1;", "a;'=1+1;"), ("a\n @b", '"a\n\' @b"'), ("\tx", "'\tx"), ("-1", "'-1"), ("a-b; c=d", "a-b; c=d")],
)
def test_csv_escapes_formula_after_separator(text, expected_cell):
    assert (
        build_table_response(pl.DataFrame({"k": [text]}), "t", "csv").body.decode("utf-8-sig")
        == f"k\r\n{expected_cell}\r\n"
    )


def test_compact_date_not_parsed_as_unix_time(server, calls):
    expected_count = sum(call["start"] >= MARCH_1_NS + 1440 * MINUTE_NS for call in calls)
    for since in ("20260302", "2026-03-02", MARCH_1_NS // 10**9 + 86_400, MARCH_1_NS // 10**6 + 86_400_000):
        assert server.get("usage", since=since)["model_calls"] == expected_count
    assert server.get("usage?since=2026-03-02T01:00+01:00")["model_calls"] == expected_count


def test_parquet_preserves_types_and_text(server, calls):
    params = {"group_by": "day,agent", "format": "parquet", "latency": True, "timezone": "Europe/Paris"}
    table = pl.read_parquet(server.http.get("/api/v1/usage", params=params).content)
    assert set(table["agent"]) == set(AGENTS)
    assert table["cost_usd"].sum() == sum(call["cost"] for call in calls)
    assert table["day"][0] == datetime(2026, 3, 1, tzinfo=ZoneInfo("Europe/Paris"))


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"group_by": "colour"}, "cannot group by"),
        ({"modle": "gpt-4o"}, "modle"),
        ({"attribute": "customer"}, "key=value"),
        ({"timezone": "Mars/Base"}, "timezone"),
        ({"timezone": "localtime", "group_by": "day"}, "timezone"),
        ({"since": "2026"}, "complete date"),
        ({"since": "202603"}, "complete date"),
        ({"since": "2026-03-02", "until": "2026-03-01"}, "later than"),
    ],
)
def test_error_names_invalid_parameter(server, params, cause):
    response = server.http.get("/api/v1/usage", params=params)
    assert response.status_code in (400, 422)
    assert cause in response.text


def test_maximum_time_range(server, calls):
    assert server.get("usage", since="0001-01-01T00:00:01", until="9999-12-31T10:30:00")["spans"] == 240
