from decimal import Decimal

import pytest

from tests.processors.pricing.frames import build_model_call, parse_time_ns, price_span, price_spans
from threadledger.errors import BadInput
from threadledger.processors.pricing import Prices

DATED_PRICES = """
models:
  - {model: gpt-4o, from: 2026-03-01, input: 2, output: 8}
  - {model: gpt-4o, from: 2026-05-01, before: 2026-07-01, input: 1, output: 4}
"""


def compute_cost(row, *entries):
    return price_span(row, f"models: [{', '.join(entries)}]")["cost_usd"]


def test_rate_depends_on_call_date():
    days = ["2026-02-28T23:59:59", "2026-03-01", "2026-05-01", "2026-07-01"]
    rows = price_spans([build_model_call("gpt-4o-2024-08-06", start=parse_time_ns(day)) for day in days], DATED_PRICES)[
        0
    ]
    assert rows["cost_usd"].to_list() == [Decimal(text) for text in ("0.0035", "0.0028", "0.0014", "0.0028")]
    assert [source.split()[0] for source in rows["price_source"]] == ["genai-prices", "prices", "prices", "prices"]


def test_same_as_resolves_deployment_name():
    assert compute_cost(
        build_model_call("Prod-Chat", "azure.ai.openai"), "{model: prod-chat, same_as: openai/gpt-4o}"
    ) == Decimal("0.0035")


def test_discount_is_scoped_to_provider():
    entry = "{model: '*', provider: azure, discount: 20%}"
    assert compute_cost(build_model_call(provider="azure.ai.openai"), entry) == Decimal("0.0028")
    assert compute_cost(build_model_call(), entry) == Decimal("0.0035")
    assert price_span(build_model_call("acme", "azure"), f"models: [{entry}]")["unpriced_calls"] == 1


def test_override_inherits_catalog_cache_rate():
    row = build_model_call(cached_input_tokens=1000, output_tokens=0)
    assert compute_cost(row, "{model: gpt-4o, input: 2, output: 8}") == Decimal("0.00125")
    assert compute_cost(row, "{model: gpt-4o, input: 1, output: 8}") == Decimal("0.001")


def test_entry_ignores_fallback_model():
    assert compute_cost(
        build_model_call("gpt-4o-mini", request_model="gpt-4o"), "{model: gpt-4o, input: 9}"
    ) == Decimal("0.00021")


def test_precedence_ignores_entry_order():
    entries = [
        "{model: 'llama*', input: 1, output: 0}",
        "{model: 'llama*70b*', input: 2, output: 0}",
        "{model: llama-70b, input: 3, output: 0, tiers: [{above: 1000, input: 5}]}",
        "{model: llama-70b, service_tier: batch, input: 4, output: 0}",
    ]
    calls = [build_model_call(name, "vllm") for name in ("llama-8b", "llama-3-70b-it", "llama-70b")]
    calls += [
        build_model_call("llama-70b", "vllm", service_tier="batch"),
        build_model_call("llama-70b", "vllm", input_tokens=2000),
    ]
    for ordered_entries in (entries, entries[::-1]):
        assert [compute_cost(row, *ordered_entries) * 1000 for row in calls] == [1, 2, 3, 4, 10]


def test_missing_output_rate_is_unpriced():
    text = "models: [{model: acme, input: 1}]"
    assert price_span(build_model_call("acme"), text)["unpriced_calls"] == 1
    assert price_span(build_model_call("acme", output_tokens=0), text)["cost_usd"] == Decimal("0.001")


def test_per_call_price_needs_no_usage():
    assert (
        compute_cost(
            build_model_call("whisper-1", input_tokens=0, output_tokens=0), "{model: whisper-1, per_call: 0.01}"
        )
        * 100
        == 1
    )


@pytest.mark.parametrize(
    "date", ["2026/03/01", "2026-3-1", "1 March 2026", "'March 1, 2026'", "20260301", "2026-03-01T01:00+01:00"]
)
def test_digest_ignores_formatting(date):
    reformatted = (
        "\ufeff"
        + DATED_PRICES.replace("2026-03-01", date).replace("gpt", "GPT").replace("\n", "\r\n\r\n")
        + "tools:\r\n"
    )
    assert Prices.parse(reformatted).digest == Prices.parse(DATED_PRICES).digest != Prices.parse("").digest


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{model: b, input: -1}", "greater than or equal to 0"),
        ("{model: b, input: '2,50'}", "without a comma"),
        ("{model: b, input: nan}", "finite"),
        ("{model: b, inptu: 1}", "did you mean `input`"),
        ("{model: b}", "sets no price"),
        ("{model: b, discount: 0.2}", "percentage"),
        ("{model: b, input: 1, from: 01/02/2026}", "ambiguous"),
        ("{model: b, input: 1, from: 2026-03}", "incomplete"),
        ("{model: b, input: 1, from: 2026-13-01}", "should be a date"),
        ("{model: b, input: 1, from: 2026-03-01 09:00 PST}", "should be a date"),
        ("{model: b, input: 1, from: 2026-03-01, before: 2026-02-01}", "later than"),
        ("{model: A, input: 2}", "already priced on line 2"),
        ("{model: b, same_as: acme/nothing}", "is not in genai-prices"),
    ],
)
def test_validation_error_names_line_and_cause(entry, cause):
    with pytest.raises(BadInput, match=f"line 3: .*{cause}"):
        Prices.parse_and_validate(f"models:\n- {{model: a, input: 1}}\n- {entry}\n")
