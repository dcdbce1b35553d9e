"""The change to `Progress` that is committed atomically with a set of derived rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from threadledger.processors.derivation.config import DerivationConfig
from threadledger.storage.schema.progress import MIXED_HASH, Progress


def get_config_hash(config: DerivationConfig) -> int:
    return int(config.config_hashes[-1], 16)


def get_mapping_hash(config: DerivationConfig) -> int:
    return int(config.mapping_hash, 16)


@dataclass(frozen=True, kw_only=True)
class ProgressUpdate:
    offsets: Mapping[str, int] = field(default_factory=dict)
    skipped_pointers: frozenset[tuple[str, int]] = frozenset()
    recovered_pointers: frozenset[tuple[str, int]] = frozenset()
    failed_backfill_count: int | None = None
    is_backfill_complete: bool = False

    def apply_to(self, progress: Progress, config: DerivationConfig) -> Progress:
        """Return the state after a commit whose rows were derived under `config`."""
        is_all_current = self.is_backfill_complete or progress.is_empty

        def merge_hash(stored_hash: int | None, current_hash: int) -> int | None:
            if is_all_current:
                return current_hash
            # Mixed history must count as stale even if the earlier configuration is restored.
            return stored_hash if stored_hash in (None, current_hash) else MIXED_HASH

        failed_count = (
            progress.failed_backfill_count if self.failed_backfill_count is None else self.failed_backfill_count
        )
        return Progress(
            offsets={**progress.offsets, **self.offsets},
            config_hash=merge_hash(progress.config_hash, get_config_hash(config)),
            mapping_hash=merge_hash(progress.mapping_hash, get_mapping_hash(config)),
            skipped_pointers=(progress.skipped_pointers | self.skipped_pointers) - self.recovered_pointers,
            failed_backfill_count=0 if self.is_backfill_complete else failed_count,
            has_max_version=True,
        )


NO_UPDATE = ProgressUpdate()
