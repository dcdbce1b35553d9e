"""The schema of the prices file."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Self

from dateutil import parser as date_parser
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from threadledger.common import yaml_loader
from threadledger.common.timestamps import EPOCH, datetime_to_ns
from threadledger.errors import BadInput

MAX_ENTRIES = 5_000


def parse_timestamp_ns(text: Any) -> int:
    """Parse a date in any unambiguous format to Unix nanoseconds. The default time zone is UTC."""
    date_text = str(text).strip()[:80]
    is_year_first = bool(re.match(r"\d{4}", date_text))

    def resolve_timezone(name: str | None, offset: int | None) -> int | None:
        if name and offset is None:
            raise ValueError(name)
        return offset

    try:
        # Parsing with two defaults detects a missing component, and with both field orders an ambiguous day and month.
        interpretations = {
            date_parser.parse(
                date_text, default=default, dayfirst=day_first and not is_year_first, tzinfos=resolve_timezone
            )
            for default, day_first in ((EPOCH, False), (EPOCH.replace(1971, 3, 2), True))
        }
    except ValueError, OverflowError:
        raise ValueError("should be a date such as 2026-03-01 or 2026-03-01T09:00+01:00") from None
    if len(interpretations) > 1 or not re.search(r"\d{4}", date_text):
        raise ValueError("is incomplete or ambiguous; write it as year-month-day, such as 2026-03-01")
    timestamp = interpretations.pop()
    if not 1970 <= timestamp.year <= 2200:
        raise ValueError("should be between 1970 and 2200")
    return datetime_to_ns(timestamp)


def normalize_name(name: str) -> str:
    """Return `name` in the form used for comparison."""
    return unicodedata.normalize("NFKC", name).strip().lower()


def _parse_dollars(text: Any) -> Any:
    if isinstance(text, str) and "," in text:
        raise ValueError("should be written without a comma, such as 2.50 or 1200")
    return text.strip().removeprefix("$") if isinstance(text, str) else text


def _parse_percentage(text: Any) -> Any:
    if not str(text).endswith("%"):
        raise ValueError("should be a percentage, such as 15%")
    return _parse_dollars(str(text).removesuffix("%"))


TimestampNs = Annotated[int, BeforeValidator(parse_timestamp_ns)]
Dollars = Annotated[Decimal, Field(ge=0, le=100_000, decimal_places=12), BeforeValidator(_parse_dollars)]
Percentage = Annotated[Decimal, Field(ge=0, le=100, decimal_places=4), BeforeValidator(_parse_percentage)]
Name = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=500), AfterValidator(normalize_name)
]
Pattern = Annotated[Name, AfterValidator(lambda name: re.sub(r"\*+", "*", name))]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class TokenRates(_Section):
    """US dollars per million tokens of each kind, and per call."""

    input: Dollars | None = None
    cached_input: Dollars | None = None
    cache_write: Dollars | None = None
    cache_write_1h: Dollars | None = None
    input_audio: Dollars | None = None
    cached_input_audio: Dollars | None = None
    output: Dollars | None = None
    reasoning: Dollars | None = None
    output_audio: Dollars | None = None
    per_call: Dollars | None = None

    @property
    def rates(self) -> dict[str, Decimal]:
        return {name: rate for name in TokenRates.model_fields if (rate := getattr(self, name)) is not None}


class Tier(TokenRates):
    above: Annotated[int, Field(ge=0, le=10**12)]


class PriceEntry(_Section):
    """A price for the names that match a pattern, during a period."""

    name: Pattern
    start: TimestampNs = Field(default=-(2**63), alias="from")
    before: TimestampNs = 2**63 - 1

    @model_validator(mode="after")
    def _check_period(self) -> Self:
        if self.before <= self.start:
            raise ValueError("`before` should be later than `from`")
        return self

    def is_active(self, time_ns: int) -> bool:
        return self.start <= time_ns < self.before

    def matches_name(self, name: str) -> bool:
        """Match `name` against the pattern.

        Only `*` is special, because model names contain brackets and question marks.
        """
        if "*" not in self.name:
            return name == self.name
        prefix, *middle, suffix = self.name.split("*")
        if len(name) < len(prefix) + len(suffix) or not name.startswith(prefix) or not name.endswith(suffix):
            return False
        remainder = name[len(prefix) : len(name) - len(suffix)]
        for segment in middle:
            _, separator, remainder = remainder.partition(segment)
            if not separator:
                return False
        return True

    @property
    def scope(self) -> tuple[str, ...]:
        """The entry's filters other than its name and period."""
        return ()

    @cached_property
    def precedence(self) -> tuple[Any, ...]:
        """Sort key: the applicable entry with the greatest value is used."""
        literal_length = len(self.name.replace("*", ""))
        return "*" not in self.name, literal_length, [bool(part) for part in self.scope], self.start, self.name


class ModelEntry(PriceEntry, TokenRates):
    name: Pattern = Field(alias="model")
    provider: Name = ""
    service_tier: Name = ""
    same_as: Name = ""
    discount: Percentage = Decimal(0)
    tiers: Annotated[list[Tier], Field(max_length=20)] = []

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if not (self.rates or self.same_as or self.tiers or "discount" in self.model_fields_set):
            raise ValueError("sets no price; set `input` and `output`, `per_call`, `same_as` or `discount`")
        if len({tier.above for tier in self.tiers}) < len(self.tiers):
            raise ValueError("has two tiers with the same `above`")
        return self

    @property
    def scope(self) -> tuple[str, ...]:
        return self.service_tier, self.provider


class Charge(PriceEntry):
    """A non-token price: per use, and per unit of time."""

    @property
    def unit_price(self) -> Decimal:
        return Decimal(0)

    @property
    def hourly_rate(self) -> Decimal:
        return Decimal(0)


class CallCharge(Charge):
    per_call: Dollars | None = None
    per_second: Dollars | None = None

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if self.per_call is None and self.per_second is None:
            raise ValueError("sets no price; set `per_call` or `per_second`")
        return self

    @property
    def unit_price(self) -> Decimal:
        return self.per_call or Decimal(0)

    @property
    def hourly_rate(self) -> Decimal:
        return (self.per_second or Decimal(0)) * 3600


class ToolCharge(CallCharge):
    name: Pattern = Field(default="*", alias="tool")


class RetrievalCharge(CallCharge):
    name: Pattern = "*"


class CheckpointCharge(Charge):
    name: Pattern = Field(default="*", alias="service")
    per_write: Dollars

    @property
    def unit_price(self) -> Decimal:
        return self.per_write


class RunTimeCharge(Charge):
    name: Pattern = Field(default="*", alias="service")
    per_hour: Dollars

    @property
    def hourly_rate(self) -> Decimal:
        return self.per_hour


class PricesFile(_Section):
    models: list[ModelEntry] = Field(default=[], max_length=MAX_ENTRIES)
    tools: list[ToolCharge] = Field(default=[], max_length=MAX_ENTRIES)
    retrievals: list[RetrievalCharge] = Field(default=[], max_length=MAX_ENTRIES)
    checkpoints: list[CheckpointCharge] = Field(default=[], max_length=MAX_ENTRIES)
    run_time: list[RunTimeCharge] = Field(default=[], max_length=MAX_ENTRIES)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_sections(cls, data: Any) -> Any:
        """Accept a section whose entries are all commented out."""
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


def parse_prices_file(text: str) -> PricesFile:
    """Parse and validate `text`. An error names the line of each invalid value."""
    file = yaml_loader.load_model(text, PricesFile)
    for section in PricesFile.model_fields:
        _check_duplicates(text, section, getattr(file, section))
    return file


def _check_duplicates(text: str, section: str, entries: Sequence[PriceEntry]) -> None:
    first_indices: dict[tuple[Any, ...], int] = {}
    for index, entry in enumerate(entries):
        first_index = first_indices.setdefault((entry.name, entry.scope, entry.start), index)
        if first_index != index:
            raise BadInput(
                f"line {yaml_loader.find_line_number(text, section, index)}: `{entry.name}` is already priced on line "
                f"{yaml_loader.find_line_number(text, section, first_index)}; set a `from` date on one of the entries"
            )
