"""Totals of simulated traffic whose true number of calls is known."""

import random
from collections import Counter

import pytest

from tests.support.derived_spans import build_agent_span, build_chat_span, build_span, build_tool_span, derive_spans

THREAD = "gen_ai.conversation.id"
LONG_ID = "chatcmpl-B9MHDbslfkBeAs8l4bebGdFOJ6PeG"
SHOP, SEARCH = {"service.name": "shop"}, {"service.name": "search"}


def get_totals(*spans):
    return derive_spans(spans)["model_calls", "input_tokens"].sum().row(0)


def build_detached_call(usage=(100, 10), thread="t", trace=2, **options):
    return build_chat_span(
        usage, trace=trace, extra_attributes={THREAD: thread} | options.pop("extra_attributes", {}), **options
    )


def simulate_fleet(rng, create_response_id):
    """Return spans, and the expected thread id ('' for none) and input tokens of each call."""
    spans, calls = [], []
    for index in range(2400):
        service, replica = rng.choice(["shop", "search", "support"]), rng.randrange(3)
        resource = {"service.name": service, "service.instance.id": f"{service}-{replica}"}
        scope, start = rng.choice(["framework", "sdk"]), rng.uniform(1, 240)
        thread = f"t{index}" if scope == "framework" else ""
        kind = rng.choices(["embeddings", "chat", "failed"], [2, 2, 1])[0]
        usage = {"embeddings": (rng.randint(4, 20),), "chat": (rng.randint(200, 3000), rng.randint(20, 300))}.get(kind)
        end = start + (4.5 if kind == "chat" else 0.25) * rng.lognormvariate(0, 0.6)
        response_id = create_response_id(rng) if kind == "chat" else ""
        call = {"operation": "embeddings" if kind == "embeddings" else "chat", "status": 2 * (kind == "failed")}
        span_options = {
            "resource": resource,
            "response": rng.choice([response_id, response_id, ""]),
            "extra_attributes": {THREAD: thread},
        }
        spans.append(
            build_chat_span(usage, trace=2 * index + 1, scope=scope, time_range=(start, end), **span_options, **call)
        )
        calls.append((thread, usage[0] if usage else 0))
        call |= {"trace": 2 * index + 2, "response": response_id}
        if scope == "framework" and rng.random() < 0.4:
            times = start + rng.uniform(0.001, 0.005), end - rng.uniform(0.0003, 0.002)
            spans.append(build_chat_span(usage, scope="sdk", resource=resource, time_range=times, **call))
        elif scope == "framework" and span_options["response"] and rng.random() < 0.5:
            skew = rng.choice([0, 30])
            times = start + skew + 0.02, end + skew - 0.02
            spans.append(
                build_chat_span(usage, scope="gateway", resource={"service.name": "gateway"}, time_range=times, **call)
            )
    return spans, calls


@pytest.mark.parametrize(
    "create_response_id",
    [
        lambda rng: f"chatcmpl-{rng.randbytes(16).hex()}",
        lambda rng: f"chatcmpl-{rng.randrange(999)}",
        lambda rng: "chatcmpl-mock",
    ],
    ids=["random", "999 values", "constant"],
)
@pytest.mark.parametrize("seed", range(2))
def test_fleet_totals(create_response_id, seed):
    spans, calls = simulate_fleet(random.Random(seed), create_response_id)
    counted = derive_spans(spans).filter("counted")
    rows = counted["thread_id", "thread_source", "input_tokens"].rows()
    actual = Counter((thread if source == "span" else "", tokens) for thread, source, tokens in rows)
    assert not actual - Counter(calls)
    # Failed calls have no counts, so two with similar times in one process are indistinguishable from duplicates.
    missing = Counter(calls) - actual
    assert {tokens for _, tokens in missing} <= {0}
    assert missing.total() <= 0.01 * sum(tokens == 0 for _, tokens in calls)


def test_busy_process_with_disjoint_instrumentations():
    rng, spans = random.Random(1), []
    for index in range(3000):
        start = rng.uniform(1, 300)
        times = start, start + 0.25 * rng.lognormvariate(0, 0.6)
        options = {"operation": "embeddings", "scope": rng.choice("ab"), "resource": SHOP}
        spans.append(build_chat_span((rng.randint(4, 20),), trace=index + 1, time_range=times, **options))
    assert get_totals(*spans)[0] == 3000


@pytest.mark.parametrize(
    ("resource", "expected"),
    [(SHOP | {"process.pid": 1}, 1), (SHOP, 1), (SHOP | {"process.pid": 2}, 2), (SEARCH | {"process.pid": 1}, 2)],
)
@pytest.mark.parametrize("outcome", [{"usage": (100, 10)}, {"usage": None, "status": 2}])
def test_match_without_id_needs_one_process(resource, expected, outcome):
    outer = build_chat_span(resource=SHOP | {"process.pid": 1}, **outcome)
    assert (
        get_totals(outer, build_chat_span(trace=2, scope="sdk", resource=resource, time_range=(1.01, 1.99), **outcome))[
            0
        ]
        == expected
    )


@pytest.mark.parametrize(
    ("response_id", "other", "expected"),
    [
        (LONG_ID, {"model": "alias", "extra_attributes": {THREAD: "gateway-session"}}, 1),
        (LONG_ID, {"usage": None, "time_range": (1.5, 1.6)}, 1),
        (LONG_ID, {"usage": (40, 10)}, 1),
        (LONG_ID, {"usage": (40, 10), "time_range": (1.5, 1.6)}, 2),
        (LONG_ID, {"usage": (40, 4)}, 2),
        (LONG_ID, {"resource": SHOP, "time_range": (40, 41)}, 2),
        ("chatcmpl-7", {"time_range": (40, 41)}, 1),
        ("chatcmpl-7", {"time_range": (40, 45)}, 2),
        ("chatcmpl-7", {"usage": (40, 10)}, 2),
        ("chatcmpl-7", {"usage": None, "time_range": (1.5, 1.6)}, 2),
        ("chatcmpl-7", {"extra_attributes": {THREAD: "other"}}, 2),
    ],
)
def test_shared_response_id(response_id, other, expected):
    client = build_chat_span(response=response_id, resource=SHOP, extra_attributes={THREAD: "t"})
    other = {"trace": 2, "scope": "gateway", "resource": SEARCH, "time_range": (1.02, 1.98)} | other
    assert get_totals(client, build_chat_span(response=response_id, **other))[0] == expected


@pytest.mark.parametrize("layout", ["detached", "threads", "one trace"])
def test_hundreds_of_concurrent_duplicates(layout):
    rng, spans = random.Random(3), []
    for index in range(400):
        start, end = 1 + rng.random() / 10, rng.uniform(3, 9)
        common = {"extra_attributes": {THREAD: f"t{index}"}} if layout == "threads" else {}
        traces = (1, 1) if layout == "one trace" else (2 * index + 1, 2 * index + 2)
        spans.append(build_chat_span(trace=traces[0], time_range=(start, end), **common))
        inner_usage = None if layout == "one trace" else (100, 10)
        spans.append(
            build_chat_span(inner_usage, trace=traces[1], scope="sdk", time_range=(start + 0.2, end - 0.0005), **common)
        )
    assert get_totals(*spans) == (400, 40_000)


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([], (1, 300)),
        ([{"usage": (300, 30)}], (1, 300)),
        ([{}, {"usage": (200, 20), "trace": 3}], (2, 300)),
        ([{}], (2, 300)),
        ([{"usage": None}, {"usage": None, "trace": 3}], (2, 300)),
        ([{"usage": (293, 30)}, {"usage": (7,), "operation": "embeddings"}], (2, 300)),
        ([{"usage": (7,), "operation": "embeddings"}], (2, 307)),
        ([{"usage": (900, 90)}], (2, 1200)),
        ([{"usage": (300, 30), "thread": "other"}], (2, 600)),
        ([{"usage": (300, 30), "time_range": (101, 102)}], (2, 600)),
        ([{"usage": (300, 30), "extra_attributes": {"gen_ai.agent.name": "other"}}], (2, 600)),
    ],
)
def test_agent_total_with_detached_calls(calls, expected):
    total = build_agent_span("t", (300, 30), name="support")
    assert get_totals(total, *(build_detached_call(**call) for call in calls)) == expected


def test_detached_call_reduces_one_total_only():
    totals = [build_agent_span("t", (100, 10), trace=trace) for trace in (1, 3)]
    assert get_totals(*totals, build_detached_call()) == (2, 200)


def test_call_below_another_total_is_not_subtracted():
    other = build_agent_span("t", (100, 10), trace=2)
    assert get_totals(build_agent_span("t", (100, 10)), other, build_chat_span(parent=other)) == (2, 200)


def test_detached_tool_call_is_not_subtracted():
    execution = build_tool_span(parent=build_span({THREAD: "t"}, trace=2))
    assert get_totals(build_agent_span("t", (300, 30)), execution, build_chat_span(parent=execution)) == (2, 400)


def test_total_points_at_detached_call():
    rows = derive_spans([build_agent_span("t", (100, 10)), build_detached_call()])
    assert rows["counted", "counted_in", "counted_in_trace"].row(0) == (False, rows["span_id"][1], f"{2:032x}")


def test_remainder_for_child_without_usage():
    total = build_agent_span("t", (300, 30), extra_attributes={"gen_ai.usage.cost": 5})
    rows = derive_spans([total, build_chat_span(parent=total), build_chat_span(None, parent=total, time_range=(3, 4))])
    assert rows["model_calls", "input_tokens", "output_tokens"].rows() == [(0, 200, 20), (1, 100, 10), (1, 0, 0)]
    assert rows["own_cost"][0] and not rows["has_reported_cost"][0]


def test_no_remainder_when_sum_equals_total():
    total = build_agent_span("t", (100, 10))
    execution = build_tool_span(parent=total)
    assert get_totals(total, execution, build_chat_span(parent=execution), build_chat_span(None, parent=total)) == (
        2,
        100,
    )


@pytest.mark.parametrize("scopes", [["sdk"], ["sdk", "framework"]])
@pytest.mark.parametrize(("response_id", "output_step"), [("chatcmpl-1", 0), ("chatcmpl-1", 1), (LONG_ID, 1)])
def test_parallel_calls_under_a_constant_id(scopes, response_id, output_step):
    rng, root = random.Random(3), build_agent_span("t")
    times = [(1 + index / 1000, rng.uniform(2, 3)) for index in range(10)]
    reports = [
        build_chat_span(
            (500, 20 + index * output_step), response=response_id, parent=root, scope=scope, time_range=time_range
        )
        for index, time_range in enumerate(times)
        for scope in scopes
    ]
    assert get_totals(root, *reports) == (10, 5000)


@pytest.mark.parametrize(("response_id", "report_count"), [("chatcmpl-1", 2), (LONG_ID, 3)])
def test_handler_registered_repeatedly(response_id, report_count):
    root = build_agent_span("t")
    reports = [
        build_chat_span(response=response_id, parent=root, time_range=(1 + n / 1000, 2 + n / 1000))
        for n in range(report_count)
    ]
    assert get_totals(root, *reports) == (1, 100)


@pytest.mark.parametrize(
    ("model", "expected"), [("gpt-4o-2024-08-06", 300), ("openai/gpt-4o", 300), ("gpt-4o-mini", 400)]
)
def test_total_includes_a_call_to_its_model_alias(model, expected):
    total = build_agent_span("t", (300, 30), extra_attributes={"gen_ai.request.model": "gpt-4o"})
    assert get_totals(total, build_detached_call(model=model))[1] == expected
