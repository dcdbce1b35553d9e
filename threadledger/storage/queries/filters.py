"""Typed filters on the derived tables. Callers build them, and only this package turns them into SQL."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from threadledger.processors.derivation.config import DerivationConfig
from threadledger.storage.clickhouse.escaping import (
    build_in_predicate,
    format_literal,
    format_literals,
    format_timestamp,
)
from threadledger.storage.schema.base_tables import BLOCK_SIZE

type SeqRanges = Sequence[tuple[int, int]]
"""Sorted, disjoint, half-open ranges of sequence numbers."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ThreadFilter:
    """Selects the rows of `threads` or `volumes` that meet all conditions that are set. Times are arrival times."""

    keys: pl.DataFrame | None = None
    """Values of any columns, usually `tenant` and `thread_id`."""
    updated_since_ns: int | None = None
    opened_since_ns: int | None = None
    opened_before_ns: int | None = None
    only_split: bool = False
    """Select only threads that were split into volumes."""
    stale_under: DerivationConfig | None = None
    """Select only rows that were not derived under this configuration."""
    treat_split_as_stale: bool = False
    """The row of a split thread has the configuration hash of only one of its volumes."""

    def to_sql(self) -> str:
        predicates = [] if self.keys is None else [build_in_predicate(self.keys)]
        if self.updated_since_ns is not None:
            predicates.append(f"updated >= {format_timestamp(self.updated_since_ns)}")
        if self.opened_since_ns is not None:
            predicates.append(f"opened >= {max(self.opened_since_ns, 0)}")
        if self.opened_before_ns is not None:
            predicates.append(f"opened < {max(self.opened_before_ns, 0)}")
        if self.only_split:
            predicates.append("volumes > 0")
        if self.stale_under:
            is_stale = _build_stale_predicate(self.stale_under)
            predicates.append(f"(volumes > 0 OR {is_stale})" if self.treat_split_as_stale else is_stale)
        return " AND ".join(predicates) or "1"


@dataclass(frozen=True, kw_only=True, eq=False)
class UnassignedEventFilter:
    """Selects the rows of `events` that belong to no thread and meet all conditions that are set."""

    seq_ranges: Mapping[str, SeqRanges] | None = None
    """By log id."""
    pointers: pl.DataFrame | None = None
    opened_range: tuple[int, int] | None = None

    def to_sql(self) -> str:
        predicates = ["thread_id = ''"]
        if self.seq_ranges is not None:
            predicates.append(build_seq_ranges_predicate(self.seq_ranges))
        if self.pointers is not None:
            predicates.append(build_in_predicate(self.pointers))
        if self.opened_range:
            predicates.append(f"opened >= {self.opened_range[0]} AND opened < {self.opened_range[1]}")
        return " AND ".join(predicates)


def build_seq_ranges_predicate(ranges_by_log: Mapping[str, SeqRanges]) -> str:
    """Return a parenthesized predicate on `records`, `spans` or `events`."""
    predicates = (_build_log_ranges_predicate(log_id, ranges) for log_id, ranges in ranges_by_log.items() if ranges)
    return f"({' OR '.join(predicates) or '0'})"


def _build_log_ranges_predicate(log_id: str, ranges: SeqRanges) -> str:
    starts, ends = (f"CAST([{format_literals(bounds)}], 'Array(UInt64)')" for bounds in zip(*ranges, strict=True))
    blocks = {block for first, end in ranges for block in range(first // BLOCK_SIZE, (end - 1) // BLOCK_SIZE + 1)}
    return (
        f"(log_id = {format_literal(log_id)} AND intDiv(seq, {BLOCK_SIZE}) IN ({format_literals(sorted(blocks))})"
        f" AND seq >= {ranges[0][0]} AND seq < transform(roundDown(seq, {starts}), {starts}, {ends}, toUInt64(0)))"
    )


def _build_stale_predicate(config: DerivationConfig) -> str:
    """Match the rows whose `rules` column differs from the hash that `config` gives for their `latest` time."""
    is_after_change = (f"(latest >= {format_timestamp(change_ns)})" for change_ns in config.policy_changes[1:])
    return f"rules != [{format_literals(config.config_hashes)}][1 + {' + '.join(is_after_change) or '0'}]"
