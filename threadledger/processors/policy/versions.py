"""The policy version that governs each timestamp."""

from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files

import numpy as np
import polars as pl

from threadledger.processors.derivation.record_order import Position
from threadledger.processors.policy.evaluator import Policy

DEFAULT_TEXT = files(__package__).joinpath("default.yaml").read_text(encoding="utf-8")
_THREAD_TIME = ["tenant", "thread_id", "time"]


@dataclass(frozen=True)
class PolicyTimeline:
    """Versions in the order they took effect. The first also governs everything before it."""

    effective_times_ns: tuple[int, ...] = ()
    policies: tuple[Policy, ...] = ()
    positions: tuple[Position, ...] = ()

    def with_version(self, text: str, effective_ns: int, position: Position | None = None) -> PolicyTimeline:
        policy = Policy.parse(text)
        if self.versions[-1:] == (policy.version,):
            return self
        positions = (*self.positions, position or Position({}, {}))
        return PolicyTimeline((*self.effective_times_ns, effective_ns), (*self.policies, policy), positions)

    @cached_property
    def versions(self) -> tuple[str, ...]:
        return tuple(policy.version for policy in self.policies)

    @property
    def current(self) -> Policy:
        return self[-1]

    def find_governing_indexes(self, records: pl.DataFrame, time_column: str) -> np.ndarray:
        """Return, for each row of `records`, the index of the last version in effect at the row's `time_column`.

        If a row's `received` contradicts its position in the log relative to a version, the server's clock stepped
        between the two. The version's time is then meaningless for that row, and the position decides.
        """
        indexes = np.zeros(records.height, np.int64)
        for index in reversed(range(1, len(self.policies))):
            effective, position = self.effective_times_ns[index], self.positions[index]
            in_effect = records[time_column] >= effective
            received_later = records["received"] >= effective
            for log_id, seq in position.following_start_seqs.items():
                in_effect |= ((records["log_id"] == log_id) & (records["seq"] >= seq) & ~received_later).fill_null(
                    False
                )
            for log_id, seq in position.preceding_end_seqs.items():
                in_effect &= ~((records["log_id"] == log_id) & (records["seq"] < seq) & received_later).fill_null(False)
            indexes[(indexes == 0) & in_effect.to_numpy()] = index
            if indexes.all():
                break
        return indexes

    def get_versions(self, indexes: np.ndarray) -> pl.Series:
        return pl.Series(self.versions or [self.current.version]).gather(indexes)

    def find_governing_versions(self, times: pl.DataFrame, records: pl.DataFrame) -> pl.Series:
        """Return the version for each `tenant`, `thread_id` and `time`, by the first of `records` with that time."""
        if len(self.policies) <= 1 or times.is_empty():
            return self.get_versions(np.zeros(times.height, np.int64))
        arrivals = records.select(*_THREAD_TIME, "log_id", "seq", "received").sort("log_id", "seq")
        rows = times.join(arrivals.unique(_THREAD_TIME, keep="first"), _THREAD_TIME, "left", maintain_order="left")
        return self.get_versions(self.find_governing_indexes(rows, "time"))

    def get_policy(self, version: str) -> Policy:
        """Return the policy with `version`, else the built-in default, which is the only one that has no record."""
        return self[self.versions.index(version)] if version in self.versions else Policy.parse(DEFAULT_TEXT)

    def __getitem__(self, index: int) -> Policy:
        return self.policies[index] if self.policies else Policy.parse(DEFAULT_TEXT)
