"""The inputs of derivation other than the records. The configuration is itself built from attested records."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version

import polars as pl
import xxhash

from threadledger.processors.derivation.record_order import UNLINKED, LogOrder, Position, sort_records
from threadledger.processors.derivation.span_fields import AttributeMapping
from threadledger.processors.policy import PolicyTimeline
from threadledger.processors.pricing import Prices
from threadledger.records.attested.config import MappingVersion, PolicyVersion, PricesVersion
from threadledger.records.record import Record


def _compute_digest(*texts: str) -> str:
    return xxhash.xxh3_64_hexdigest("\0".join(texts).encode())


DERIVATION_VERSION = 2
"""Increment this when the content of derived rows changes. Stored rows are then derived again, so that an upgrade
is not reported as tampering. tests/golden fails when the rows of the corpus change under the same version."""
_BUILD_DIGEST = _compute_digest(str(DERIVATION_VERSION), version("genai-prices"))


@dataclass(frozen=True, eq=False)
class DerivationConfig:
    mapping: AttributeMapping = field(default_factory=AttributeMapping)
    prices: Prices = field(default_factory=lambda: Prices.parse(""))
    policies: PolicyTimeline = field(default_factory=PolicyTimeline)
    policy_changes: tuple[int, ...] = ()  # when the first version took effect, then the others in ascending order
    log_order: LogOrder = UNLINKED

    @classmethod
    def from_records(cls, records: Iterable[Record]) -> DerivationConfig:
        ordered = sort_records(records)
        config = cls(log_order=LogOrder.from_records(ordered))
        latest = {record.name: record for record in ordered}
        if prices := latest.get(PricesVersion.NAME):
            config = replace(config, prices=Prices.parse(PricesVersion.from_record(prices).text))
        if mapping_record := latest.get(MappingVersion.NAME):
            mapping = MappingVersion.from_record(mapping_record)
            config = replace(
                config, mapping=AttributeMapping(tuple(mapping.thread_attributes), tuple(mapping.user_attributes))
            )
        for record in ordered:
            if record.name == PolicyVersion.NAME:
                position = config.log_order.get_position(record.log_id, record.seq)
                config = config.with_policy(PolicyVersion.from_record(record).text, record.received, position)
        return config

    def with_policy(self, text: str, effective: int, position: Position | None = None) -> DerivationConfig:
        policies = self.policies.with_version(text, effective, position)
        first_time, *later_times = (*self.policy_changes, effective)
        return replace(self, policies=policies, policy_changes=(first_time, *sorted(later_times)))

    @cached_property
    def config_hashes(self) -> list[str]:
        """The values of `threads.rules`, indexed by the last policy change before the thread's latest record."""
        base = (_BUILD_DIGEST, self.prices.digest, repr(self.mapping))
        return [_compute_digest(*base, str(change)) for change in enumerate(self.policy_changes or (0,))]

    @cached_property
    def mapping_hash(self) -> str:
        """The hash of the configuration that affects events without a thread."""
        return _compute_digest(_BUILD_DIGEST, repr(self.mapping))

    def get_config_hashes(self, latest_times: pl.Series) -> pl.Series:
        """Return the `rules` column for threads whose latest timestamps are `latest_times`."""
        versions = pl.Series(self.policy_changes[1:], dtype=pl.Int64).search_sorted(latest_times, "right")
        return pl.Series("rules", self.config_hashes).gather(versions)
