import random
from dataclasses import replace

import polars as pl
import pytest

from tests.support.derived_spans import build_agent_span, build_chat_span, build_span, build_tool_span, derive_spans

CACHED_TOKENS_KEY = "gen_ai.usage.cache_read.input_tokens"
NESTED_TIME_RANGE = (1.1, 1.9)


def get_totals(*spans):
    return derive_spans(spans)["model_calls", "input_tokens"].sum().row(0)


def count_executions(*spans):
    rows = derive_spans(spans)
    assert (rows["tool_calls"] == (rows["operation"] == "execute_tool")).all()
    return rows["tool_calls"].sum()


@pytest.fixture
def root():
    return build_agent_span("t")


@pytest.fixture(params=["child", "sibling", "detached"])
def build_duplicate_options(request, root):
    """Return a function that builds the span options of a second instrumentation."""
    return lambda outer: (
        {"scope": "sdk"}
        | {"child": {"parent": outer}, "sibling": {"parent": root}, "detached": {"trace": 2}}[request.param]
    )


@pytest.mark.parametrize("ids", [("r", "r"), ("", "r"), ("", "")])
def test_duplicates_merge_fields(root, build_duplicate_options, ids):
    outer = build_chat_span(response=ids[0], parent=root)
    extra_attributes = {
        CACHED_TOKENS_KEY: 60,
        "gen_ai.response.model": "gpt-4o-2024-08-06",
        "openai.response.service_tier": "Flex",
    }
    rows = derive_spans(
        [
            root,
            outer,
            build_chat_span(
                response=ids[1],
                time_range=NESTED_TIME_RANGE,
                extra_attributes=extra_attributes,
                **build_duplicate_options(outer),
            ),
        ]
    )
    assert rows["counted", "counted_in", "cached_input_tokens"].rows()[1:] == [
        (True, 0, 60),
        (False, rows["span_id"][1], 0),
    ]
    assert rows["model", "service_tier"].row(1) == ("gpt-4o-2024-08-06", "flex")
    assert set(rows["thread_id"]) == {"t"}


def test_missing_usage_comes_from_duplicate(root, build_duplicate_options):
    outer = build_chat_span(None, response="r", parent=root)
    rows = derive_spans(
        [root, outer, build_chat_span(response="r", time_range=NESTED_TIME_RANGE, **build_duplicate_options(outer))]
    )
    assert rows["input_tokens"].to_list() == [0, 100, 0]


def test_input_without_cache_is_completed(root, build_duplicate_options):
    outer = build_chat_span((100, 10), response="r", parent=root)
    assert get_totals(
        root,
        outer,
        build_chat_span(
            (160, 10),
            response="r",
            time_range=NESTED_TIME_RANGE,
            extra_attributes={CACHED_TOKENS_KEY: 60},
            **build_duplicate_options(outer),
        ),
    ) == (1, 160)


def test_distinct_ids_are_distinct_calls(root, build_duplicate_options):
    outer = build_chat_span(response="a", parent=root)
    assert get_totals(
        root, outer, build_chat_span(response="b", time_range=NESTED_TIME_RANGE, **build_duplicate_options(outer))
    ) == (2, 200)


def test_missing_id_does_not_merge_responses(root):
    outer = build_chat_span(response="a", parent=root)
    middle = build_chat_span(parent=outer, scope="b")
    assert get_totals(root, outer, middle, build_chat_span(response="c", parent=middle, scope="c")) == (2, 200)


@pytest.mark.parametrize(
    "other",
    [
        {"time_range": NESTED_TIME_RANGE},
        {"time_range": (3, 4), "scope": "sdk"},
        {"time_range": (1.5, 2.5), "scope": "sdk"},
        {"time_range": NESTED_TIME_RANGE, "scope": "sdk", "model": "gpt-4o-mini"},
        {"time_range": NESTED_TIME_RANGE, "scope": "sdk", "tenant": "other"},
        {"time_range": NESTED_TIME_RANGE, "scope": "sdk", "extra_attributes": {"gen_ai.conversation.id": "another"}},
    ],
)
def test_equal_usage_is_not_a_match(root, other):
    assert get_totals(root, build_chat_span(parent=root), build_chat_span(trace=2, **other)) == (2, 200)


def test_concurrent_unrelated_calls():
    starts = [1.0001 + n / 100_000 for n in range(44)]
    assert get_totals(
        *(build_chat_span(trace=n + 1, scope=f"s{n}", time_range=(start, start + 1)) for n, start in enumerate(starts))
    ) == (44, 4400)


def test_handlers_match_within_tolerance(root):
    second = build_chat_span(
        trace=2, scope="b", time_range=(1.003, 2.004), extra_attributes={"gen_ai.conversation.id": "t"}
    )
    assert get_totals(root, build_chat_span(parent=root), second) == (1, 100)


def test_parallel_calls_pair_one_to_one(root):
    outer = [build_chat_span(parent=root, time_range=(1 + n / 2000, 2)) for n in range(500)]
    inner = [build_chat_span(trace=2 + n, scope="sdk", time_range=(1.3 + n / 2000, 1.99)) for n in range(500)]
    assert get_totals(root, *outer, *inner) == (500, 50_000)


@pytest.mark.parametrize(("usage", "cached", "expected"), [((160, 10), 60, (1, 160)), ((160, 10), 0, (2, 260))])
def test_siblings_match_on_uncached_usage(root, usage, cached, expected):
    sibling = build_chat_span(
        usage, parent=root, scope="sdk", time_range=NESTED_TIME_RANGE, extra_attributes={CACHED_TOKENS_KEY: cached}
    )
    assert get_totals(root, build_chat_span(parent=root), sibling) == expected


def test_reused_response_id(root):
    spans = [
        build_chat_span(response="same", parent=root, scope=scope, time_range=(n, n + 0.5))
        for n in range(5)
        for scope in "ab"
    ]
    assert get_totals(root, *spans) == (5, 500)


def test_clock_skew_matches_by_response_id(root):
    assert get_totals(
        root,
        build_chat_span(response="r", parent=root),
        build_chat_span(response="r", trace=2, scope="gateway", time_range=(40, 41)),
    ) == (
        1,
        100,
    )


def test_span_with_thread_id_is_canonical(root):
    request = build_span(trace=2)
    rows = derive_spans(
        [
            root,
            build_chat_span(parent=root, time_range=NESTED_TIME_RANGE),
            request,
            build_chat_span(parent=request, scope="sdk"),
        ]
    )
    assert rows["counted"].to_list() == [False, True, False, False]
    assert set(rows["thread_id"]) == {"t"}


def test_failed_attempt_is_counted(root):
    outer = build_chat_span(parent=root, time_range=(1, 5))
    failed = build_chat_span(None, parent=outer, scope="sdk", status=2)
    rows = derive_spans([root, outer, failed, build_chat_span(parent=outer, scope="sdk", time_range=(3, 4))])
    assert rows["model_calls"].to_list() == [0, 1, 1, 0]


def test_embedding_batches_count_once(root):
    outer = build_chat_span((300,), operation="embeddings", parent=root)
    assert get_totals(
        root, outer, *(build_chat_span((n,), operation="embeddings", parent=outer) for n in (100, 200))
    ) == (2, 300)


def test_wrapper_matches_one_child(root):
    outer = build_chat_span(parent=root, time_range=(1, 5))
    assert get_totals(
        root, outer, *(build_chat_span(parent=outer, scope="sdk", time_range=(n, n + 1)) for n in (1, 3))
    ) == (2, 200)


def test_tool_calls_inside_stream(root):
    stream = build_chat_span(parent=root, time_range=(1, 9))
    tool_span = build_tool_span(parent=stream)
    assert get_totals(root, stream, tool_span, build_chat_span(parent=tool_span, time_range=(2, 3))) == (2, 200)


def test_agent_total_is_not_counted():
    agent_span = build_agent_span("t", (900, 90))
    assert get_totals(agent_span, build_chat_span(parent=agent_span)) == (1, 100)


def test_agent_total_with_missing_parent():
    agent_span = build_agent_span("t", (100, 10))
    assert get_totals(agent_span, build_chat_span(parent=build_span(parent=agent_span))) == (1, 100)


def test_agent_usage_without_call_usage():
    agent_span = build_agent_span("t", (200, 20))
    rows = derive_spans(
        [
            agent_span,
            build_chat_span(None, parent=agent_span),
            build_chat_span(None, parent=agent_span, time_range=(3, 4)),
        ]
    )
    assert rows["model_calls", "input_tokens"].sum().row(0) == (2, 200)
    assert rows["model"][0] == "gpt-4o"


@pytest.mark.parametrize(("reported", "expected"), [((500, 50), (2, 600)), ((100, 10), (1, 100))])
def test_agent_total_with_tool_model_call(reported, expected):
    agent_span = build_agent_span("t", reported)
    tool_span = build_tool_span(parent=agent_span)
    assert get_totals(agent_span, tool_span, build_chat_span(parent=tool_span)) == expected


def test_embedding_keeps_agent_usage():
    agent_span = build_agent_span("t", (500, 50))
    assert get_totals(agent_span, build_chat_span((7,), operation="embeddings", parent=agent_span)) == (2, 507)


def test_mcp_tool_counts_once(root):
    outer = build_tool_span("orders_lookup", call="c", parent=root)
    client = build_span({"mcp.method.name": "tools/call"}, name="tools/call lookup", parent=outer, scope="mcp")
    assert count_executions(root, outer, client, build_tool_span(parent=client, scope="mcp", span_kind=2)) == 1


def test_duplicate_tool_counts_once(root, build_duplicate_options):
    outer = build_tool_span(call="c", parent=root, time_range=(1, 2))
    second = build_tool_span(
        call="c",
        time_range=NESTED_TIME_RANGE,
        extra_attributes={"gen_ai.conversation.id": "t"},
        **build_duplicate_options(outer),
    )
    assert count_executions(root, outer, second) == 1


def test_retries_and_nested_tools_count(root):
    first = build_tool_span(call="c", parent=root, time_range=(1, 2), status=2)
    retry = build_tool_span(call="c", parent=root, time_range=(3, 4))
    assert (
        count_executions(
            root,
            first,
            retry,
            build_tool_span(parent=retry),
            build_tool_span("other", call="c", parent=first, scope="b"),
        )
        == 4
    )


def generate_spans(rng, tenant):
    """Generate spans with random parents and few distinct values, so that heuristic matches are frequent."""
    spans = []
    for _ in range(rng.randint(1, 30)):
        start = rng.randint(0, 3)
        options = {
            "time_range": (start, start + rng.randint(0, 3)),
            "scope": rng.choice("ab"),
            "trace": rng.randint(1, 3),
        }
        options |= {"tenant": tenant, "parent": rng.choice([None, *spans])}
        usage, name = rng.choice([None, (100, 10), (100, 10), (200, 20), (100, 5)]), rng.choice(["", "", "x", "y"])
        spans.append(
            rng.choice(
                [
                    build_agent_span(name, usage, **options),
                    build_tool_span(call=name, **options),
                    *[build_chat_span(usage, response=name, **options)] * 2,
                ]
            )
        )
    spans[0] = replace(spans[0], parent_span_id=rng.choice(spans).span_id)
    return [candidate for candidate in spans if rng.random() < 0.9]


def test_order_and_tenant_independence():
    rng = random.Random(1)
    tenants = [generate_spans(rng, f"tenant-{n}") for n in range(400)]
    spans = [tenant_span for tenant in tenants for tenant_span in tenant]
    combined = derive_spans(spans).sort("span_id")
    assert combined.equals(derive_spans(rng.sample(spans, len(spans))).sort("span_id"))
    for tenant in filter(None, tenants[:40]):
        assert derive_spans(tenant).equals(combined.filter(tenant=tenant[0].tenant))

    duplicates = combined.filter(~pl.col("counted"), pl.col("own_input_tokens") > 0)
    assert len(duplicates) > 500
    assert set(duplicates["counted_in"]) <= set(combined.filter("counted")["span_id"])
