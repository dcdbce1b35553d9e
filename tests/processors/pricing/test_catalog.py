import random
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from genai_prices import Usage, calc_price

from tests.processors.pricing.frames import SECOND_NS, build_model_call, parse_time_ns, price_span, price_spans
from threadledger.common.timestamps import DAY_NS
from threadledger.processors.pricing import catalog, model_resolver

CONTEXTS = {
    "": None,
    "default": {"service_tier": "default"},
    "flex": {"service_tier": "flex"},
    "priority": {"service_tier": "priority"},
    "batch": {"processing": "batch"},
    "fast": {"service_tier": "fast", "speed": "fast"},
}


def generate_usage(rng, breakpoints):
    """Return random usage as span columns and as a genai-prices `Usage`."""
    boundaries = [boundary + step for boundary in breakpoints.input_tokens for step in (-1, 0)]
    input_tokens, output_tokens = (
        rng.choice([rng.randint(1, 5000), rng.randint(1, 10**6), *boundaries]),
        rng.randint(0, 9000),
    )

    def sample_subset(total):
        return rng.choice([0, rng.randint(0, total)])

    cached = sample_subset(input_tokens)
    cache_writes = sample_subset(input_tokens - cached)
    cache_writes_1h, audio, reasoning = (
        sample_subset(cache_writes),
        sample_subset(input_tokens - cache_writes),
        sample_subset(output_tokens),
    )
    output_audio = sample_subset(output_tokens - reasoning)
    common_fields = {"input_tokens": input_tokens, "output_tokens": output_tokens, "input_audio_tokens": audio}
    common_fields |= {
        "cache_write_tokens": cache_writes,
        "cache_write_1h_tokens": cache_writes_1h,
        "output_audio_tokens": output_audio,
    }
    reference_usage = Usage(
        **common_fields,
        cache_read_tokens=cached,
        output_reasoning_tokens=reasoning,
        cache_audio_read_tokens=max(0, cached + cache_writes + audio - input_tokens),
        cache_image_read_tokens=0,
    )
    return common_fields | {"cached_input_tokens": cached, "reasoning_tokens": reasoning}, reference_usage


def generate_time_ns(rng, breakpoints):
    day = rng.randint(parse_time_ns("2023-01-01"), parse_time_ns("2028-01-01")) // DAY_NS * DAY_NS
    boundaries = [*breakpoints.times, *(day + boundary for boundary in breakpoints.times_of_day)]
    return rng.choice(
        [
            day + rng.randrange(86_400) * SECOND_NS,
            *(boundary + step for boundary in boundaries for step in (-SECOND_NS, 0)),
        ]
    )


def test_costs_match_calc_price():
    rng, calls, expected = random.Random(7), [], []
    for provider in model_resolver.load_providers():
        for model in provider.models:
            if provider.find_model(model.id) is None:
                continue
            breakpoints = catalog.Breakpoints()
            catalog.add_breakpoints(model_resolver.CatalogEntry(provider, model), breakpoints)
            for _ in range(8 if any(vars(breakpoints).values()) or model.price_variants else 1):
                usage_columns, reference_usage = generate_usage(rng, breakpoints)
                time, tier = generate_time_ns(rng, breakpoints), rng.choice(list(CONTEXTS))
                calls.append(build_model_call(model.id, provider.id, start=time, service_tier=tier, **usage_columns))
                timestamp = datetime.fromtimestamp(time // SECOND_NS, UTC)
                options = {"genai_request_timestamp": timestamp, "price_context": CONTEXTS[tier]}
                expected.append(calc_price(reference_usage, model.id, provider_id=provider.id, **options))

    rows = price_spans(calls)[0].iter_rows(named=True)
    assert len(calls) > 4000
    for row, reference in zip(rows, expected, strict=True):
        assert row["cost_usd"] == reference.total_price, row
        units = set(vars(reference.model_price))
        has_only_unsupported_units = bool(units) and not any(
            unit.endswith("mtok") or unit == "requests_kcount" for unit in units
        )
        assert row["unpriced_calls"] == has_only_unsupported_units, row


@pytest.mark.parametrize(
    ("provider", "model", "request_model", "entry"),
    [
        ("OpenAI", "GPT-4o-2024-08-06", "", "openai/gpt-4o"),
        ("openai.chat", "gpt-4o", "", "openai/gpt-4o"),
        ("azure.ai.openai", "gpt-4o-2024-08-06", "prod-chat", "azure/gpt-4o"),
        ("az.ai.openai", "gpt-4o-mini", "gpt-4o", "azure/gpt-4o-mini"),
        ("openai", "azure/gpt-4o", "", "azure/gpt-4o"),
        ("gemini", "anthropic/claude-sonnet-4-5", "", "anthropic/claude-sonnet-4-5"),
        ("gcp.vertex.agent", "openai/gpt-4o-2024-08-06", "", "openai/gpt-4o"),
        ("gcp.gen_ai", "models/gemini-2.5-flash", "", "google/gemini-2.5-flash"),
        (
            "gcp.vertex_ai",
            "projects/p/locations/eu/publishers/google/models/gemini-2.5-pro",
            "",
            "google/gemini-2.5-pro",
        ),
        ("", "vertex_ai/claude-sonnet-4-5@20250929", "", "google/claude-sonnet-4-5"),
        ("", "openai:gpt-4o", "", "openai/gpt-4o"),
        ("litellm", "litellm_proxy/openai/gpt-4o", "", "openai/gpt-4o"),
        ("openai", "@my-key/gpt-4o", "", "openai/gpt-4o"),
        ("litellm", "openrouter/openai/gpt-4o", "", "openrouter/openai/gpt-4o"),
        ("openrouter", "openai/gpt-4o", "", "openrouter/openai/gpt-4o"),
        ("groq.chat", "openai/gpt-oss-120b", "", "groq/openai/gpt-oss-120b"),
        ("x_ai", "grok-3", "", "x-ai/grok-3"),
        ("mistral_ai", "mistral-large-latest", "", "mistral/mistral-large"),
        ("aws.bedrock", "us.amazon.nova-pro-v1:0", "", "aws/amazon.nova-pro-v1:0"),
        ("strands-agents", "us.amazon.nova-pro-v1:0", "", "aws/amazon.nova-pro-v1:0"),
        ("", "bedrock/converse/eu.amazon.nova-pro-v1:0", "", "aws/amazon.nova-pro-v1:0"),
        (
            "aws.bedrock",
            "arn:aws:bedrock:us-east-1:1:inference-profile/us.amazon.nova-pro-v1:0",
            "",
            "aws/amazon.nova-p",
        ),
        ("anthropic", "claude-sonnet-4-5-20250929", "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "aws/regional."),
        ("strands-agents", "", "gpt-4o-mini", "openai/gpt-4o-mini (provider inferred"),
        ("openai", "claude-sonnet-4-5", "gpt-4o", "anthropic/claude-sonnet-4-5 (provider inferred"),
        ("openai", "unheard-of", "gpt-4o", "openai/gpt-4o (the requested model)"),
    ],
)
def test_names_resolve_to_billing_provider(provider, model, request_model, entry):
    row = price_span(build_model_call(model, provider, request_model=request_model))
    assert row["price_source"].startswith(f"{catalog.get_version()}: {entry}")
    assert row["cost_usd"] > 0


def test_response_model_prefix_is_not_an_alias():
    assert price_span(build_model_call("gpt-4o", request_model="openai/gpt-4o-mini"))["cost_usd"] == Decimal("0.0035")


@pytest.mark.parametrize(
    "row",
    [
        build_model_call("acme-1"),
        build_model_call("", ""),
        build_model_call("deepseek-r1", "ollama"),
        build_model_call("ollama/deepseek-r1", "litellm"),
        build_model_call("gpt-oss-20b", "openai", request_model="hosted_vllm/gpt-oss-20b"),
        build_model_call("deepseek-ai/DeepSeek-R1", "openai"),
        build_model_call("claude-sonnet-4-5", "groq"),
        build_model_call("whisper-1"),
        build_model_call("a/" * 5000),
        build_model_call(input_tokens=0, output_tokens=0),
        build_model_call(input_tokens=2**62),
    ],
)
def test_unknown_cost_is_unpriced(row):
    result = price_span(row)
    assert (result["unpriced_calls"], result["cost_usd"], result["price_source"]) == (1, 0, "")


def test_unpriced_tier_is_noted_in_source():
    assert price_span(build_model_call(service_tier="batch", start=parse_time_ns("2027-01-01")))["cost_usd"] == Decimal(
        "0.00175"
    )
    row = price_span(build_model_call(service_tier="scale"))
    assert row["cost_usd"] == Decimal("0.0035")
    assert "no scale price" in row["price_source"]


def test_catalog_is_loaded_lazily():
    script = (
        "import sys; from threadledger.processors import pricing;"
        "from threadledger.processors.derivation import cost;"
        "pricing.Prices.parse('models: [{model: a, input: 1}]').digest; assert 'genai_prices' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
