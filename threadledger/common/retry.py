"""Exponential backoff, and a retry loop that uses it."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

_MAX_EXPONENT = 32


@dataclass(frozen=True)
class Backoff:
    """A delay that starts at `initial_seconds` and doubles with each consecutive failure, up to `max_seconds`."""

    initial_seconds: float
    max_seconds: float

    def get_delay_seconds(self, failure_count: int) -> float:
        """Return the delay after `failure_count` consecutive failures, which is 0 if there was none."""
        if failure_count <= 0:
            return 0.0
        return min(self.initial_seconds * (1 << min(failure_count - 1, _MAX_EXPONENT)), self.max_seconds)


def call_with_retries[Result](
    function: Callable[[], Result],
    *,
    is_retryable: Callable[[Exception], bool],
    backoff: Backoff,
    max_attempts: float = math.inf,
    before_retry: Callable[[Exception, int], object] | None = None,
) -> Result:
    """Call `function` until it returns. Re-raise an error that is not retryable, or that of attempt `max_attempts`.

    `before_retry` receives the error and the number of failed attempts, before each delay.
    """
    attempts = itertools.count(1)
    while True:
        try:
            return function()
        except Exception as error:
            if (failure_count := next(attempts)) >= max_attempts or not is_retryable(error):
                raise
            if before_retry:
                before_retry(error, failure_count)
        time.sleep(backoff.get_delay_seconds(failure_count))
