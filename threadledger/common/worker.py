"""A background thread that repeats one function, and retries it with backoff when it raises."""

import logging
import threading
from collections.abc import Callable

from polars.exceptions import PanicException

from threadledger.common import metrics
from threadledger.common.retry import Backoff
from threadledger.errors import ThreadledgerError

log = logging.getLogger(__name__)

CAUGHT_EXCEPTIONS = (Exception, PanicException)
_RETRY_BACKOFF = Backoff(initial_seconds=0.1, max_seconds=2.0)
_JOIN_TIMEOUT_SECONDS = 30


class Worker:
    """Calls `run_step` in a loop. It returns the seconds until the next call, or None to wait for `wake`."""

    def __init__(self, name: str, run_step: Callable[[], float | None]) -> None:
        self.name = name
        self.error: str | None = None
        """The error message of the last step, if it failed."""
        self._run_step = run_step
        self._wake_event, self._stop_event = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._wake_event.set()

    def stop(self) -> None:
        self._stop_event.set()
        self.wake()
        if self._thread.is_alive():
            self._thread.join(_JOIN_TIMEOUT_SECONDS)

    def _run_loop(self) -> None:
        failure_count = 0
        while not self._stop_event.is_set():
            self._wake_event.clear()
            try:
                delay_seconds = self._run_step()
            except CAUGHT_EXCEPTIONS as error:
                self._report_failure(error)
                failure_count += 1
                self._stop_event.wait(_RETRY_BACKOFF.get_delay_seconds(failure_count))
                continue
            if self.error:
                log.info("%s recovered", self.name)
            self.error, failure_count = None, 0
            self._wake_event.wait(delay_seconds)

    def _report_failure(self, error: BaseException) -> None:
        metrics.FAILURES.labels(self.name).inc()
        is_expected = isinstance(error, ThreadledgerError | OSError)
        if (message := str(error) if is_expected else type(error).__name__) != self.error:
            log.warning("%s failed and will be retried: %s", self.name, message, exc_info=not is_expected)
        self.error = message
