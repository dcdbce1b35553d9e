"""Defers flushes at a low ingest rate until a read needs them.

A flush and its materialization cost as much for ten records as for a thousand.
"""

import math
import time
from collections.abc import Callable

MIN_BATCH_RECORDS = 1_000
TARGET_LATENCY_SECONDS = 1.0
READER_ACTIVE_INTERVAL_SECONDS, READER_IDLE_INTERVAL_SECONDS = 0.7, 5.0
READER_IDLE_TIMEOUT_SECONDS = 10.0
READ_WAIT_TIMEOUT_SECONDS = 2.0


class FlushPacer:
    def __init__(self, can_defer: Callable[[], bool], get_materialized_offset: Callable[[], int]) -> None:
        """`can_defer` returns whether only requests to this server can observe the materialized offset."""
        self.last_attested_seq = -1
        """An attested record may change the derivation config, so its flush is not deferred."""
        self._can_defer, self._get_materialized_offset = can_defer, get_materialized_offset
        self._reader_active_until, self._deferred_end_seq, self._flush_due_time = 0.0, 0, 0.0

    def compute_delay(
        self, last_flush_time: float, materialization_seconds: float, first_seq: int, end_seq: int
    ) -> float:
        """Return how many more seconds the records from `first_seq` to `end_seq` may stay in the spool."""
        if end_seq - first_seq >= MIN_BATCH_RECORDS or not self._can_defer():
            return 0
        if (now := time.monotonic()) < self._reader_active_until or first_seq <= self.last_attested_seq:
            # Materialization dominates the latency, so on a slow machine the flush must start sooner.
            max_interval_seconds = TARGET_LATENCY_SECONDS - 1.5 * materialization_seconds
            return last_flush_time + min(READER_ACTIVE_INTERVAL_SECONDS, max_interval_seconds) - now
        if now < (due_time := last_flush_time + READER_IDLE_INTERVAL_SECONDS):
            self._deferred_end_seq, self._flush_due_time = end_seq, due_time
        return due_time - now

    def mark_deferred(self, first_seq: int, end_seq: int) -> None:
        """Treat a small backlog at startup as deferred, since a killed server may have been deferring it."""
        if end_seq - first_seq < MIN_BATCH_RECORDS and self._can_defer():
            self._deferred_end_seq, self._flush_due_time = end_seq, math.inf

    def notify_read(self) -> None:
        now = time.monotonic()
        self._reader_active_until = now + READER_IDLE_TIMEOUT_SECONDS
        self._flush_due_time = min(self._flush_due_time, now)

    @property
    def has_deferred_records(self) -> bool:
        """Whether a query would miss records only because their flush was deferred."""
        return (
            self._get_materialized_offset() < self._deferred_end_seq
            and time.monotonic() < self._flush_due_time + READ_WAIT_TIMEOUT_SECONDS
        )
