"""Rates from the genai-prices catalog, and the breakpoints at which they change."""

from dataclasses import dataclass, field
from datetime import date, datetime, time
from decimal import Decimal
from functools import cache
from importlib import metadata
from typing import Any

from threadledger.common.timestamps import DAY_NS, EPOCH, datetime_to_ns, ns_to_datetime
from threadledger.processors.pricing.model_resolver import CatalogEntry

# Maps each rate name to its key in the catalog.
_CATALOG_KEYS = {
    "input": "input_mtok",
    "cached_input": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
    "input_audio": "input_audio_mtok",
    "cached_input_audio": "cache_audio_read_mtok",
    "output": "output_mtok",
    "reasoning": "output_reasoning_mtok",
    "output_audio": "output_audio_mtok",
    "per_call": "requests_kcount",
}


@dataclass
class Breakpoints:
    """The values at which a model's rates may change. Each is the inclusive start of the new rates."""

    times: set[int] = field(default_factory=set)
    times_of_day: set[int] = field(default_factory=set)
    input_tokens: set[int] = field(default_factory=set)


@cache
def get_version() -> str:
    return f"genai-prices {metadata.version('genai-prices')}"


def get_rates(catalog_entry: CatalogEntry, tier: str, time_ns: int, input_tokens: int) -> dict[str, Decimal] | None:
    """Return the rates, or None for a model priced only per second, page or character, which spans do not report."""
    prices = vars(
        catalog_entry.model.get_prices(
            ns_to_datetime(time_ns), _build_price_context(tier) if _has_provider_prices(catalog_entry) else None
        )
    )
    rates = {
        rate_name: _get_tiered_price(prices[key], input_tokens)
        for rate_name, key in _CATALOG_KEYS.items()
        if prices.get(key) is not None
    }
    if "per_call" in rates:
        rates["per_call"] /= 1000
    return rates if rates or not prices else None


def has_tier_price(catalog_entry: CatalogEntry, tier: str, time_ns: int) -> bool:
    """Return whether the catalog has a price for the service tier `tier` at `time_ns`."""
    return _has_provider_prices(catalog_entry) and any(
        variant.when.items() <= _build_price_context(tier).items()
        and (not variant.constraint or variant.constraint.active(ns_to_datetime(time_ns)))
        for variant in catalog_entry.model.price_variants or ()
    )


def add_breakpoints(catalog_entry: CatalogEntry, breakpoints: Breakpoints) -> None:
    standard_prices = catalog_entry.model.prices
    conditions: list[Any] = [
        *(standard_prices if isinstance(standard_prices, list) else ()),
        *(catalog_entry.model.price_variants or ()),
    ]
    for constraint in (condition.constraint for condition in conditions if condition.constraint):
        if hasattr(constraint, "start_date"):
            breakpoints.times.add(_combine_to_ns(constraint.start_date, time()))
        else:
            boundaries = constraint.start_time, constraint.end_time
            breakpoints.times_of_day.update(_combine_to_ns(EPOCH.date(), boundary) % DAY_NS for boundary in boundaries)
    for prices in [
        *(condition.prices for condition in conditions),
        *([] if isinstance(standard_prices, list) else [standard_prices]),
    ]:
        for price in vars(prices).values():
            breakpoints.input_tokens.update(tier.start + 1 for tier in getattr(price, "tiers", ()))


def _has_provider_prices(catalog_entry: CatalogEntry) -> bool:
    """Return False for a reseller that inherits the vendor's prices, because it does not inherit the service tiers."""
    return any(model is catalog_entry.model for model in catalog_entry.provider.models)


def _build_price_context(tier: str) -> dict[str, str]:
    return {"service_tier": tier, "processing": tier, "speed": tier} if tier else {}


def _get_tiered_price(price: Any, input_tokens: int) -> Decimal:
    if isinstance(price, Decimal):
        return price
    return Decimal(next((tier.price for tier in reversed(price.tiers) if input_tokens > tier.start), price.base))


def _combine_to_ns(day: date, time_of_day: time) -> int:
    return datetime_to_ns(datetime.combine(day, time_of_day))
