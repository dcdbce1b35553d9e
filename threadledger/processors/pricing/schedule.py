"""The rates of one model by time and input token count: the prices file overlaid on the catalog."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from threadledger.common.timestamps import DAY_NS
from threadledger.processors.pricing import catalog, model_resolver
from threadledger.processors.pricing.schema import ModelEntry, normalize_name

IntArray = NDArray[np.int64]

# A token kind without a rate falls back to the broader kinds that include it, in this order.
FALLBACK_KINDS = {
    "input": (),
    "cached_input": ("input",),
    "cache_write": ("input",),
    "cache_write_1h": ("cache_write", "input"),
    "input_audio": ("input",),
    "cached_input_audio": ("cached_input", "input_audio", "input"),
    "output": (),
    "reasoning": ("output",),
    "output_audio": ("output",),
}
_STANDARD_TIERS = {"", "default", "auto", "standard", "standard_only", "on_demand"}


@dataclass(frozen=True)
class Quote:
    """Dollars per token of each kind in `FALLBACK_KINDS` and per call, and the source of these rates."""

    rates: dict[str, Decimal]
    source: str
    is_from_file: bool = False
    is_input_only: bool = False


class PriceSchedule:
    """The quotes for one combination of provider, model and service tier. Each is computed once."""

    def __init__(
        self, entries: Sequence[ModelEntry], file_label: str, provider: str, model: str, request_model: str, tier: str
    ) -> None:
        provider, model, request_model = map(normalize_name, (provider, model, request_model))
        self._provider = provider
        self._tier = normalize_name(tier).removeprefix("on_demand_")
        self._file_label = file_label
        self._catalog_entry = model_resolver.resolve_model(provider, model, request_model)
        self._entries = self._select_entries(entries, model, request_model)
        self._quotes: dict[int, Quote | None] = {}

        breakpoints = catalog.Breakpoints()
        for catalog_entry in filter(None, [self._catalog_entry, *map(self._get_base_entry, self._entries)]):
            catalog.add_breakpoints(catalog_entry, breakpoints)
        for entry in self._entries:
            breakpoints.times.update({entry.start, entry.before} - {-(2**63), 2**63 - 1})
            breakpoints.input_tokens.update(tier.above + 1 for tier in entry.tiers)
        self._breakpoints = [np.array(sorted(points), np.int64) for points in vars(breakpoints).values()]

    def get_quotes(self, times: IntArray, input_tokens: IntArray) -> tuple[list[Quote | None], IntArray]:
        """Return the distinct quotes for these calls, and the index of each call's quote."""
        cells = np.zeros(len(times), np.int64)
        times_of_day = times % DAY_NS if len(self._breakpoints[1]) else times
        for points, values in zip(self._breakpoints, (times, times_of_day, input_tokens), strict=True):
            if len(points):
                cells = cells * (len(points) + 1) + np.searchsorted(points, values, side="right")
        if cells.min() == cells.max():
            distinct_cells, first_rows, quote_indices = cells[:1], np.zeros(1, np.int64), np.zeros(len(times), np.int64)
        else:
            distinct_cells, first_rows, quote_indices = np.unique(cells, return_index=True, return_inverse=True)
        for cell, row in zip(distinct_cells.tolist(), first_rows.tolist(), strict=True):
            if cell not in self._quotes:
                self._quotes[cell] = self.compute_quote(int(times[row]), int(input_tokens[row]))
        return [self._quotes[cell] for cell in distinct_cells.tolist()], quote_indices

    def compute_quote(self, time_ns: int, input_tokens: int) -> Quote | None:
        for entry in self._entries:
            if entry.is_active(time_ns) and (quote := self._compute_file_quote(entry, time_ns, input_tokens)):
                return quote
        rates = (
            catalog.get_rates(self._catalog_entry, self._tier, time_ns, input_tokens) if self._catalog_entry else None
        )
        if self._catalog_entry is None or rates is None:
            return None
        return Quote(
            _convert_to_per_token(rates), self._format_catalog_source(self._catalog_entry, self._tier, time_ns)
        )

    def _select_entries(self, entries: Sequence[ModelEntry], model: str, request_model: str) -> list[ModelEntry]:
        """Return the entries that apply to this model, in descending precedence."""
        if not entries:
            return []
        model_names = [model, self._catalog_entry.model.id.lower() if self._catalog_entry else ""]
        requested_entry = model_resolver.resolve_model(self._provider, request_model)
        if not (requested_entry and self._catalog_entry) or requested_entry.model is self._catalog_entry.model:
            model_names.append(request_model)  # unless a different model served the request
        ranked_entries = []
        for entry in entries:
            rank = next((rank for rank, name in enumerate(model_names) if name and entry.matches_name(name)), None)
            if rank is not None and self._is_in_scope(entry):
                ranked_entries.append((entry.precedence[:3], -rank, entry.precedence, entry))
        return [entry for *_, entry in sorted(ranked_entries, key=lambda item: item[:3], reverse=True)]

    def _is_in_scope(self, entry: ModelEntry) -> bool:
        if entry.service_tier and entry.service_tier != self._tier:
            return {entry.service_tier, self._tier} <= _STANDARD_TIERS and self._is_provider(entry.provider)
        return self._is_provider(entry.provider)

    def _is_provider(self, name: str) -> bool:
        if name in ("", self._provider):
            return True
        billing_provider = (
            self._catalog_entry.provider if self._catalog_entry else model_resolver.find_provider(self._provider)
        )
        return billing_provider is not None and model_resolver.find_provider(name) is billing_provider

    def _get_base_entry(self, entry: ModelEntry) -> model_resolver.CatalogEntry | None:
        return model_resolver.resolve_model("", entry.same_as) if entry.same_as else self._catalog_entry

    def _compute_file_quote(self, entry: ModelEntry, time_ns: int, input_tokens: int) -> Quote | None:
        file_rates = entry.rates
        for tier in sorted(entry.tiers, key=lambda tier: tier.above):
            if input_tokens > tier.above:
                file_rates |= tier.rates
        base = self._get_base_entry(entry)
        inherited_rates = catalog.get_rates(base, self._tier, time_ns, input_tokens) if base else None
        if inherited_rates is None and not file_rates.keys() & {"input", "per_call"}:
            return None
        rates = (inherited_rates or {}) | file_rates
        if "cached_input" in rates and "cached_input" not in file_rates and "input" in file_rates:
            rates["cached_input"] = min(rates["cached_input"], file_rates["input"])
        multiplier = 1 - entry.discount / 100
        source = f"{self._file_label}: {entry.name}"
        if base and inherited_rates and inherited_rates.keys() - file_rates.keys():
            source += f", based on {self._format_catalog_source(base, '' if file_rates else self._tier, time_ns)}"
        if file_rates and not entry.service_tier and self._tier not in _STANDARD_TIERS:
            source += f" (no {self._tier} price, so the standard one)"
        is_input_only = inherited_rates is None and not file_rates.keys() & {"output", "per_call"}
        return Quote(
            _convert_to_per_token({kind: rate * multiplier for kind, rate in rates.items()}),
            source,
            True,
            is_input_only,
        )

    @staticmethod
    def _format_catalog_source(catalog_entry: model_resolver.CatalogEntry, tier: str, time_ns: int) -> str:
        notes = [catalog_entry.note] if catalog_entry.note else []
        if tier not in _STANDARD_TIERS:
            notes.append(
                tier
                if catalog.has_tier_price(catalog_entry, tier, time_ns)
                else f"no {tier} price, so the standard one"
            )
        source = f"{catalog.get_version()}: {catalog_entry.provider.id}/{catalog_entry.model.id}"
        return f"{source} ({'; '.join(notes)})" if notes else source


def _convert_to_per_token(rates: dict[str, Decimal]) -> dict[str, Decimal]:
    token_rates = {
        kind: next((rates[name] for name in (kind, *fallback_kinds) if name in rates), Decimal(0)).scaleb(-6)
        for kind, fallback_kinds in FALLBACK_KINDS.items()
    }
    return token_rates | {"per_call": rates.get("per_call", Decimal(0))}
