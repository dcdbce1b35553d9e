"""Limits the share of time that a periodic task takes as the store grows."""

import math


def compute_throttled_interval(
    work_seconds: float, *, idle_ratio: float, min_seconds: float = 0.0, max_seconds: float = math.inf
) -> float:
    """Return `idle_ratio` times `work_seconds`, clamped to the range from `min_seconds` to `max_seconds`."""
    return min(max(work_seconds * idle_ratio, min_seconds), max_seconds)
