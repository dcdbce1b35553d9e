from datetime import UTC, datetime

import pytest

from tests.support import check_corpus, otlp
from tests.support.server import Server
from threadledger.common.timestamps import DAY_NS

MARCH_1_NS = int(datetime(2026, 3, 1, tzinfo=UTC).timestamp()) * 10**9


@pytest.fixture(scope="module")
def populated_server(server):
    """Threads t0 to t6 on successive days, in pairs of equal cost, and two unnamed traces, one with a call."""
    calls = [
        otlp.build_chat_span(thread=f"t{day}", tokens=(1000 * (day // 2 + 1), 0), start=MARCH_1_NS + day * DAY_NS)
        for day in range(7)
    ]
    unnamed = otlp.build_chat_span(tokens=(1, 0), start=MARCH_1_NS - DAY_NS)
    server.send(otlp.encode_traces(*calls, otlp.build_span("GET /health"), unnamed))
    server.unnamed = unnamed.trace_id.hex()
    return server.wait_for_backlog()


def fetch_all_items(server, path, **params):
    items, cursor = [], {}
    while True:
        page = server.get(path, **params, **cursor)
        items += page["items"]
        if not page["next_cursor"]:
            return items
        cursor = {"cursor": page["next_cursor"]}


def test_thread_pagination_with_ties(populated_server):
    by_cost = [item["thread_id"] for item in fetch_all_items(populated_server, "threads", sort="cost", limit=2)]
    assert by_cost == ["t6", "t4", "t5", "t2", "t3", "t0", "t1", populated_server.unnamed]
    by_time = [item["thread_id"] for item in fetch_all_items(populated_server, "threads", limit=3)]
    assert by_time == [*(f"t{day}" for day in reversed(range(7))), populated_server.unnamed]


def test_time_range_filters_threads_and_spans(populated_server):
    period = {"since": "2026-03-03", "until": "2026-03-05T01:00:00+01:00"}
    for path in ("threads", "spans"):
        assert [item["thread_id"] for item in fetch_all_items(populated_server, path, limit=1, **period)] == [
            "t3",
            "t2",
        ]


def test_thread_spans_order_and_counted_flag(populated_server):
    root = otlp.build_agent_span(
        attrs={"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100},
        thread="a/b%2F",
        start=MARCH_1_NS - 9 * DAY_NS,
    )
    call = otlp.build_chat_span(parent=root, start=MARCH_1_NS - 9 * DAY_NS + 1)
    populated_server.send(otlp.encode_traces(call, root))
    items = fetch_all_items(populated_server.wait_for_backlog(), "threads/a%2Fb%252F/spans", limit=1)
    assert [(item["counted"], item["counted_in"]) for item in items] == [(False, call.span_id.hex()), (True, None)]
    assert populated_server.get_thread("a/b%2F", "/spans", operation="chat")["items"] == items[1:]


@pytest.mark.parametrize(
    ("path", "status", "expected_text"),
    [
        ("threads/unknown", 404, "unknown"),
        ("threads/unknown/spans", 404, "unknown"),
        ("threads?cursor=nonsense", 400, "cursor"),
        ("threads?sort=colour", 422, "cost"),
        ("threads?modle=gpt", 422, "modle"),
        ("spans?since=yesterday-ish", 422, "since"),
    ],
)
def test_error_names_invalid_parameter(populated_server, path, status, expected_text):
    response = populated_server.http.get(f"/api/v1/{path}")
    assert (response.status_code, expected_text in response.text) == (status, True)


def test_probes_and_openapi_respond(populated_server):
    assert [populated_server.http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
    assert "/api/v1/threads/{thread_id}" in populated_server.http.get("/openapi.json").json()["paths"]


def test_corpus_totals_on_clickhouse_server(tmp_path, corpus, clickhouse):
    directories = sorted(corpus.iterdir())
    with Server(tmp_path / "data", "--clickhouse-url", clickhouse.url) as server:
        for directory in directories:
            check_corpus.replay_recording(server.url, directory)
        server.wait_for_backlog()
        assert [
            difference
            for directory in directories
            for difference in check_corpus.find_thread_differences(server.url, directory)
        ] == []


def test_ranking_ignores_superseded_rows(tmp_path):
    def list_top_thread_ids():
        return [item["thread_id"] for item in server.wait_for_backlog().get("threads", sort="cost", limit=2)["items"]]

    usage = {"gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 9000}
    overcounted_root, late_root = (
        otlp.build_agent_span(attrs=usage, thread="overcounted"),
        otlp.build_agent_span(thread="named late"),
    )
    other_calls = [otlp.build_chat_span(thread=f"t{index}", tokens=(1000 * index, 0)) for index in (1, 2, 3)]
    with Server(tmp_path / "data") as server:
        server.send(
            otlp.encode_traces(
                overcounted_root, *other_calls, otlp.build_chat_span(parent=late_root, tokens=(20_000, 0))
            )
        )
        assert list_top_thread_ids() == [late_root.trace_id.hex(), "overcounted"]
        server.send(otlp.encode_traces(otlp.build_chat_span(parent=overcounted_root, tokens=(1, 0))))
        assert list_top_thread_ids() == [late_root.trace_id.hex(), "t3"]
        server.send(otlp.encode_traces(late_root))
        assert list_top_thread_ids() == ["named late", "t3"]
