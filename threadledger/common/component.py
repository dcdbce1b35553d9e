"""The lifecycle of the server's long-lived objects."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

from threadledger.common.worker import Worker


class Component(Protocol):
    """An object that `runtime` builds, starts and stops.

    The constructor receives the dependencies and validates options. It runs before ClickHouse is reachable, so it
    queries nothing, starts no thread and registers no listener.
    """

    def start(self) -> None:
        """Load state. ClickHouse is open and all components added earlier have started.

        An exception aborts startup. If ClickHouse is unavailable at startup, the authenticator and the active policy
        also get an earlier call, in which the audit log returns cached records.
        """

    def stop(self) -> None:
        """Save state and release resources. Called in reverse order, only after a successful `start`.

        All workers have stopped, and the spool is flushed if ClickHouse is available. `UnavailableError` is ignored.
        """

    def get_status(self) -> Mapping[str, Any]:
        """Return fields for `GET /api/v1/status`. Called from any thread after `start`, and must not block."""


class BaseComponent:
    """A `Component` whose methods do nothing by default."""

    def start(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def get_status(self) -> Mapping[str, Any]:
        return {}


class PeriodicComponent(BaseComponent, ABC):
    """A component whose `run_once` is called on its own thread, with `interval_seconds` between calls.

    `runtime` starts `worker` after all components have started, and only in a server. A failed call is retried with
    backoff, and its message appears in the status under `problems[worker_name]`.
    """

    def __init__(self, worker_name: str, interval_seconds: float) -> None:
        self.interval_seconds = interval_seconds
        self.worker = Worker(worker_name, self._run_worker_step)

    @property
    def needs_worker(self) -> bool:
        """Whether there is periodic work. While this is False, it is evaluated again after each policy change."""
        return True

    @abstractmethod
    def run_once(self) -> None: ...

    def _run_worker_step(self) -> float:
        self.run_once()
        return self.interval_seconds
