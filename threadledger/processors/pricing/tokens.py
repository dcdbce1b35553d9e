"""Price the tokens of a frame of calls. Python code runs once per model; the arithmetic is exact and columnar."""

from collections.abc import Iterable
from decimal import Decimal

import numpy as np
import polars as pl

from threadledger.processors.derivation.schema import MONEY, MONEY_SCALE
from threadledger.processors.pricing import Prices
from threadledger.processors.pricing.schedule import FALLBACK_KINDS, IntArray, Quote

# Far above any real call. A larger count could overflow the totals that include it.
MAX_TOKENS = 10**10

_MODEL_KEY = ("provider", "model", "request_model", "service_tier")
_EMPTY_QUOTE = Quote(dict.fromkeys([*FALLBACK_KINDS, "per_call"], Decimal(0)), "")
_CACHE_KINDS = ("cached_input", "cached_input_audio", "cache_write", "cache_write_1h")


def to_money_series(amounts: Iterable[Decimal]) -> pl.Series:
    return pl.Series([format(amount, f".{MONEY_SCALE}f") for amount in amounts], dtype=pl.String).cast(MONEY.dtype)


def build_zero_costs(length: int) -> pl.Series:
    return to_money_series([Decimal(0)]).new_from_index(0, length)


def price_tokens(spans: pl.DataFrame, is_billable: pl.Series, times: IntArray, prices: Prices) -> pl.DataFrame:
    """Return the columns `cost`, `cache_savings`, `source`, `from_file` and `priced`, with one row per span."""
    input_tokens, output_tokens = _get_token_counts(spans, "input_tokens"), _get_token_counts(spans, "output_tokens")
    is_plausible = (input_tokens <= MAX_TOKENS) & (output_tokens <= MAX_TOKENS)
    has_usage = (input_tokens > 0) | (output_tokens > 0)
    quotes, quote_indices = _collect_quotes(spans, is_billable.to_numpy() & is_plausible, times, input_tokens, prices)

    # The cost of a call without usage is unknown, unless the model is priced per call.
    is_priced_per_call = np.array([quote.rates["per_call"] > 0 and not quote.rates["input"] for quote in quotes])[
        quote_indices
    ]
    is_input_only = np.array([quote.is_input_only for quote in quotes])[quote_indices]
    has_known_cost = (has_usage | (is_priced_per_call & ~spans["error"].to_numpy())) & ~(
        is_input_only & (output_tokens > 0)
    )
    quote_indices *= has_known_cost

    index = pl.Series(quote_indices.astype(np.uint32))
    counts = _split_token_counts(spans, input_tokens, output_tokens) | {"per_call": np.minimum(quote_indices, 1)}
    rates = {kind: [quote.rates[kind] for quote in quotes] for kind in counts}
    savings = {
        kind: [quote.rates["input_audio" if "audio" in kind else "input"] - quote.rates[kind] for quote in quotes]
        for kind in _CACHE_KINDS
    }
    return pl.DataFrame(
        {
            "cost": _compute_costs(rates, counts, index),
            "cache_savings": _compute_costs(savings, counts, index),
            "source": pl.Series([quote.source for quote in quotes]).gather(index),
            "from_file": np.array([quote.is_from_file for quote in quotes])[quote_indices],
            "priced": quote_indices > 0,
        }
    )


def _get_token_counts(spans: pl.DataFrame, name: str) -> IntArray:
    return np.asarray(np.clip(spans[name].to_numpy(), 0, MAX_TOKENS + 1), np.int64)


def _collect_quotes(
    spans: pl.DataFrame, mask: np.ndarray, times: IntArray, input_tokens: IntArray, prices: Prices
) -> tuple[list[Quote], IntArray]:
    """Return the quotes for the spans in `mask`, and each span's index among them. Index 0 means unpriced."""
    quotes, quote_indices = [_EMPTY_QUOTE], np.zeros(spans.height, np.int64)
    models = spans.select(_MODEL_KEY).with_row_index("rows").filter(mask).group_by(_MODEL_KEY).agg("rows")
    for names, row_indices in zip(models.select(_MODEL_KEY).iter_rows(), models["rows"], strict=True):
        rows = row_indices.to_numpy()
        model_quotes, model_quote_indices = prices.get_schedule(*names).get_quotes(times[rows], input_tokens[rows])
        quote_indices[rows] = np.array(
            [len(quotes) + index if quote else 0 for index, quote in enumerate(model_quotes)]
        )[model_quote_indices]
        quotes += [quote or _EMPTY_QUOTE for quote in model_quotes]
    return quotes, quote_indices


def _split_token_counts(spans: pl.DataFrame, input_tokens: IntArray, output_tokens: IntArray) -> dict[str, IntArray]:
    """Split overlapping token counts into disjoint kinds."""

    def get_capped_count(name: str, maximum: IntArray) -> IntArray:
        return np.minimum(_get_token_counts(spans, name), maximum)

    cached = get_capped_count("cached_input_tokens", input_tokens)
    cache_writes = get_capped_count("cache_write_tokens", input_tokens - cached)
    cache_writes_1h = get_capped_count("cache_write_1h_tokens", cache_writes)
    uncached = input_tokens - cached - cache_writes
    input_audio = get_capped_count("input_audio_tokens", uncached + cached)
    # Spans do not report cached audio tokens, so assume the minimum that is consistent with the counts.
    uncached_audio = np.minimum(input_audio, uncached)
    reasoning = get_capped_count("reasoning_tokens", output_tokens)
    output_audio = get_capped_count("output_audio_tokens", output_tokens - reasoning)
    return {
        "input": uncached - uncached_audio,
        "input_audio": uncached_audio,
        "cached_input": cached - (input_audio - uncached_audio),
        "cached_input_audio": input_audio - uncached_audio,
        "cache_write": cache_writes - cache_writes_1h,
        "cache_write_1h": cache_writes_1h,
        "output": output_tokens - reasoning - output_audio,
        "reasoning": reasoning,
        "output_audio": output_audio,
    }


def _compute_costs(rates: dict[str, list[Decimal]], counts: dict[str, IntArray], index: pl.Series) -> pl.Series:
    terms = [
        to_money_series(rates[kind]).gather(index) * pl.Series(counts[kind])
        for kind in rates
        if any(rates[kind]) and counts[kind].any()
    ]
    return sum(terms[1:], terms[0]) if terms else build_zero_costs(len(index))
