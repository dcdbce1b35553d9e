"""What the derived tables reflect, and its encoding as the key-value rows of the `progress` table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

# The column `log_id` is the key. A key that starts with "@" is not a log id.
_CONFIG_HASH_KEY = "@rules"
_MAPPING_HASH_KEY = "@reading"
_FAILED_BACKFILL_KEY = "@backfill_failed"
_SKIPPED_KEY_PREFIX = "@skipped/"
MAX_VERSION_KEY = "@versioned"

MIXED_HASH = 0
"""Stored in place of a hash while rows that were derived under different configurations coexist."""


@dataclass(frozen=True, kw_only=True)
class Progress:
    offsets: Mapping[str, int] = field(default_factory=dict)
    """By log id, the first sequence number that is not materialized."""
    config_hash: int | None = None
    """The configuration under which all history is derived. None until the first commit."""
    mapping_hash: int | None = None
    """The equivalent hash for the events that belong to no thread, which depend only on the attribute mapping."""
    skipped_pointers: frozenset[tuple[str, int]] = frozenset()
    """The log id and sequence number of each record below `offsets` whose derivation failed."""
    failed_backfill_count: int = 0
    """The count of threads, volumes and events whose backfill awaits a retry."""
    has_max_version: bool = False
    """Whether `progress` has the highest row version of all derived tables."""

    @classmethod
    def from_rows(cls, rows: Mapping[str, int]) -> Self:
        offsets, skipped_pointers = {}, set()
        for key, value in rows.items():
            log_id, _, seq = key.removeprefix(_SKIPPED_KEY_PREFIX).rpartition("/")
            if not key.startswith("@"):
                offsets[key] = value
            elif key.startswith(_SKIPPED_KEY_PREFIX) and seq.isdecimal():
                skipped_pointers.add((log_id, int(seq)))
        return cls(
            offsets=offsets,
            config_hash=rows.get(_CONFIG_HASH_KEY),
            mapping_hash=rows.get(_MAPPING_HASH_KEY),
            skipped_pointers=frozenset(skipped_pointers),
            failed_backfill_count=rows.get(_FAILED_BACKFILL_KEY, 0),
            has_max_version=MAX_VERSION_KEY in rows,
        )

    def to_rows(self) -> dict[str, int]:
        optional_rows = {
            _CONFIG_HASH_KEY: self.config_hash,
            _MAPPING_HASH_KEY: self.mapping_hash,
            _FAILED_BACKFILL_KEY: self.failed_backfill_count or None,
            MAX_VERSION_KEY: 1 if self.has_max_version else None,
        }
        return {
            **self.offsets,
            **{key: value for key, value in optional_rows.items() if value is not None},
            **{f"{_SKIPPED_KEY_PREFIX}{log_id}/{seq}": 1 for log_id, seq in self.skipped_pointers},
        }

    @property
    def is_empty(self) -> bool:
        return self == Progress()
