"""Pricing: the genai-prices catalog, overlaid with the user's prices file."""

import hashlib
from functools import cached_property, lru_cache, partial

from threadledger.common import yaml_loader
from threadledger.errors import BadInput
from threadledger.processors.pricing import catalog, model_resolver, schema
from threadledger.processors.pricing.schedule import PriceSchedule

__all__ = ["Prices"]


class Prices:
    """One version of the prices. Files with the same entries in the same order have the same digest."""

    def __init__(self, prices_file: schema.PricesFile | None = None) -> None:
        self.file = prices_file or schema.PricesFile.model_construct()
        content = self.file.model_dump_json(exclude_defaults=True) if prices_file else "{}"
        self.version = hashlib.sha256(content.encode()).hexdigest()[:8]
        self.label = f"prices file {self.version}"
        self.get_schedule = lru_cache(maxsize=10_000)(partial(PriceSchedule, self.file.models, self.label))

    @classmethod
    def parse(cls, text: str) -> Prices:
        """Parse the prices file `text`. Empty text selects only the catalog. An error names the invalid line."""
        return cls(schema.parse_prices_file(text) if text.strip() else None)

    @classmethod
    def parse_and_validate(cls, text: str) -> Prices:
        """Parse a new file, and also reject `same_as` references that the installed catalog cannot resolve.

        A recorded file is only parsed, so that a model's removal from the catalog cannot prevent the server from
        starting.
        """
        prices = cls.parse(text)
        for index, entry in enumerate(prices.file.models):
            if entry.same_as and not model_resolver.resolve_model("", entry.same_as):
                raise BadInput(
                    f"line {yaml_loader.find_line_number(text, 'models', index, 'same_as')}: "
                    f"`{entry.same_as}` is not in "
                    f"{catalog.get_version()}; write it as provider/model, such as openai/gpt-4o"
                )
        return prices

    @cached_property
    def digest(self) -> str:
        """Hash of the catalog version and the file version. It changes whenever a price may have changed."""
        return hashlib.sha256(f"{catalog.get_version()} {self.version}".encode()).hexdigest()
