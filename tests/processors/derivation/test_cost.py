import random
from decimal import Decimal

from tests.processors.pricing.frames import (
    NOW_NS,
    SECOND_NS,
    build_model_call,
    build_span,
    build_tool_call,
    compute_totals,
    price_span,
    price_spans,
)
from threadledger.processors.derivation import cost

RATES = """
tools:
  - {tool: search, per_call: 0.005}
  - {tool: "sandbox*", per_second: 0.0001}
retrievals:
  - per_call: 0.0002
checkpoints:
  - per_write: 0.00001
run_time:
  - per_hour: 0.36
"""
TURN = [
    build_span(seconds=10, span_id=1, operation="invoke_agent"),
    build_model_call(parent_span_id=1),
    build_tool_call("search", parent_span_id=1),
    build_tool_call("sandbox_run", parent_span_id=1, seconds=2.5, error=True),
    build_tool_call("lookup", parent_span_id=1),
    build_span(operation="retrieval", span_id=2, parent_span_id=1),
    build_span(operation="retrieval", parent_span_id=2),
    build_span(NOW_NS + 3600 * SECOND_NS, 5, operation="invoke_agent"),
    build_span(thread_id="health-check", seconds=100),
]
CHECKPOINTS = [{"thread_id": "t", "time": NOW_NS + offset * SECOND_NS} for offset in (-1, 2, 4000)]


def build_reported_cost(amount):
    return {"has_reported_cost": True, "reported_cost": Decimal(amount)}


def test_components_sum_to_total():
    totals = compute_totals(TURN, RATES, CHECKPOINTS).model_dump(mode="json")
    assert {name: (part["cost_usd"], part["status"]) for name, part in totals["components"].items()} == {
        "inference": ("0.0035", "priced"),
        "retrieval": ("0.0002", "priced"),
        "tools": ("0.00525", "partly priced"),
        "state": ("0.00003", "priced"),
        "infrastructure": ("0.0015", "priced"),
    }
    assert (totals["cost_usd"], totals["failed_cost_usd"]) == ("0.01048", "0.00025")


def test_component_without_rate_is_unpriced():
    parts = compute_totals(TURN, "", CHECKPOINTS).components
    for part in (parts.retrieval, parts.tools, parts.state, parts.infrastructure):
        assert (part.status, part.cost_usd) == ("not priced", None)
    assert (parts.tools.unpriced, parts.retrieval.unpriced) == (3, 1)
    assert compute_totals([build_tool_call("free")], "tools: [{per_call: 0}]").components.tools.cost_usd == 0


def test_every_cost_has_a_source():
    spans, checkpoints = price_spans(TURN, RATES, CHECKPOINTS)
    for rows in (spans, checkpoints):
        assert ((rows["cost_usd"] > 0) == (rows["price_source"] != "")).all()
    assert checkpoints["cost_usd"].to_list() == [Decimal("0.00001")] * 3


def test_costs_are_order_independent():
    spans = [{"span_id": 100 + number} | row for number, row in enumerate(TURN)]
    expected = price_spans(spans, RATES, CHECKPOINTS)[0].sort("span_id")
    for seed in range(5):
        mixed = spans + [row | {"tenant": "other"} for row in spans]
        random.Random(seed).shuffle(mixed)
        assert price_spans(mixed, RATES, CHECKPOINTS[::-1])[0].filter(tenant="").sort("span_id").equals(expected)


def test_reported_cost_is_a_fallback():
    totals = compute_totals(
        [
            build_model_call(**build_reported_cost("0.004")),
            build_model_call("acme", **build_reported_cost("0.25")),
            build_model_call("acme", **build_reported_cost("0")),
        ]
    )
    assert (totals.cost_usd, totals.reported_cost_usd, totals.unpriced_calls) == (
        Decimal("0.2535"),
        Decimal("0.254"),
        1,
    )
    assert totals.priced_by.model_dump() == {"price_list": 1, "prices_file": 0, "sender": 1}
    assert (
        price_span(build_tool_call("scrape", **build_reported_cost("0.02")))["price_source"]
        == cost.REPORTED_PRICE_SOURCE
    )


def test_nested_reported_cost_counts_once():
    agent = build_span(span_id=1, operation="invoke_agent", counted_in=3, **build_reported_cost("0.5"))
    second_report = build_span(
        span_id=2, parent_span_id=1, operation="chat", counted_in=3, **build_reported_cost("0.25")
    )
    assert compute_totals(
        [agent, second_report, build_model_call("acme", span_id=3, parent_span_id=2)]
    ).cost_usd == Decimal("0.25")


def test_cache_savings_include_write_cost():
    usage = {"input_tokens": 100_010, "cached_input_tokens": 98_000, "cache_write_tokens": 2000}
    cached = price_span(build_model_call("claude-sonnet-4-5", "anthropic", **usage))
    uncached = price_span(build_model_call("claude-sonnet-4-5", "anthropic", input_tokens=100_010))
    assert cached["cost_usd"] == Decimal("0.03843")
    assert cached["cache_savings_usd"] == uncached["cost_usd"] - cached["cost_usd"]


def test_failed_call_cost():
    totals = compute_totals(
        [
            build_model_call(),
            build_model_call(error=True),
            build_model_call("acme", error=True, input_tokens=0, output_tokens=0),
        ]
    )
    assert (totals.cost_usd, totals.failed_cost_usd, totals.unpriced_calls) == (Decimal("0.007"), Decimal("0.0035"), 0)


def test_invalid_timestamps_are_clamped():
    rates = "run_time: [{per_hour: 100000}]\ntools: [{per_second: 100000}]"
    rows = price_spans(
        [
            build_tool_call("a", seconds=-5),
            build_tool_call("a", start=0, end=NOW_NS),
            build_tool_call("a", end=2**63 - 1),
        ],
        rates,
    )[0]
    assert rows["tool_cost_usd"].to_list() == [0, 0, 31 * 86_400 * 100_000]


def test_empty_input():
    spans, checkpoints = price_spans([], RATES, CHECKPOINTS)
    assert (spans.height, checkpoints["cost_usd"].sum()) == (0, Decimal("0.00003"))
