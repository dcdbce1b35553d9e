"""Retries derivations that failed because of the data: with bisection, exponential backoff and a bounded CPU share."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import polars as pl

from threadledger.common.retry import Backoff
from threadledger.common.throttling import compute_throttled_interval
from threadledger.common.worker import CAUGHT_EXCEPTIONS
from threadledger.pipeline.materializer.errors import is_transient

log = logging.getLogger(__name__)

ROUND_BACKOFF = Backoff(initial_seconds=1.0, max_seconds=60.0)
MAX_IMMEDIATE_FAILURES = 64
_IDLE_RATIO_AFTER_FAILURE = 10


@dataclass(frozen=True)
class DerivationTask:
    derive: Callable[[pl.DataFrame], object]
    keys: pl.DataFrame
    """The keys to derive. `derive` accepts any subset of these rows."""
    is_logged: bool = False


class RetryScheduler:
    """Halves a failed task until each failing key is isolated, and retries those keys in rounds until they succeed.

    Each call runs one task, so that new records are materialized between the steps of a bisection.
    """

    def __init__(self, discard_failed_commit: Callable[[], None]) -> None:
        self.key_count = 0
        self._discard_failed_commit = discard_failed_commit
        self._current_round, self._next_round = deque[DerivationTask](), deque[DerivationTask]()
        self._failure_count = self._failed_round_count = 0
        self._resume_time = self._next_round_time = 0.0

    def add_task(self, task: DerivationTask) -> None:
        self._current_round.append(task)
        self.key_count += task.keys.height

    def add_failed_task(self, task: DerivationTask) -> None:
        self._defer_task(task)
        self.key_count += task.keys.height

    def get_delay_seconds(self) -> float | None:
        """Return the time until a task is due, or None if there is no task."""
        if not self.key_count:
            return None
        due_time = self._resume_time if self._current_round else max(self._resume_time, self._next_round_time)
        return max(due_time - time.monotonic(), 0)

    def run_due_task(self, *, start_round: bool = True) -> bool:
        """Run one task, and return whether one was due. The caller holds the writer's lock."""
        if self.get_delay_seconds() != 0 or not (self._current_round or start_round):
            return False
        if not self._current_round:
            self._current_round, self._next_round = self._next_round, deque()
        task, start_time = self._current_round[0], time.monotonic()
        try:
            task.derive(task.keys)
        except CAUGHT_EXCEPTIONS as error:
            if is_transient(error):
                raise
            self._discard_failed_commit()
            self._handle_failure(self._current_round.popleft(), time.monotonic() - start_time)
        else:
            self.key_count -= self._current_round.popleft().keys.height
        return True

    def _handle_failure(self, task: DerivationTask, elapsed_seconds: float) -> None:
        self._failure_count += 1
        if self._failure_count > MAX_IMMEDIATE_FAILURES:
            idle_seconds = compute_throttled_interval(elapsed_seconds, idle_ratio=_IDLE_RATIO_AFTER_FAILURE)
            self._resume_time = time.monotonic() + idle_seconds
        if middle := task.keys.height // 2:
            self._current_round.extendleft(
                replace(task, keys=keys) for keys in (task.keys[middle:], task.keys[:middle])
            )
            return
        if not task.is_logged:
            log.exception("cannot derive %s; it will be retried", task.keys.row(0, named=True))
        self._defer_task(replace(task, is_logged=True))

    def _defer_task(self, task: DerivationTask) -> None:
        if not self._next_round:
            self._failed_round_count += 1
            self._next_round_time = time.monotonic() + ROUND_BACKOFF.get_delay_seconds(self._failed_round_count)
        self._next_round.append(task)
