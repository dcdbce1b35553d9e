"""Starts and stops components and their workers in order."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

from threadledger.common.component import BaseComponent, Component, PeriodicComponent
from threadledger.common.worker import Worker
from threadledger.errors import UnavailableError


class StartupTask(BaseComponent):
    """Calls `task` once, at its position in the start order."""

    def __init__(self, task: Callable[[], object]) -> None:
        self._task = task

    def start(self) -> None:
        self._task()


class StatusProvider(BaseComponent):
    """Contributes status fields that belong to no other component."""

    def __init__(self, get_fields: Callable[[], Mapping[str, Any]]) -> None:
        self._get_fields = get_fields

    def get_status(self) -> Mapping[str, Any]:
        return self._get_fields()


class ComponentGroup:
    def __init__(self) -> None:
        self._components: list[Component] = []
        self._started_components: list[Component] = []
        self._early_components: list[Component] = []
        self._workers: list[Worker] = []
        self._workers_lock = threading.Lock()
        self._is_stopping = False

    def add[Added: Component](self, component: Added) -> Added:
        """Append `component` to the start order, and return it."""
        self._components.append(component)
        return component

    def start_early(self, component: Component) -> None:
        """Start `component` before its dependencies are available. `start` later starts it again, in its position."""
        component.start()
        self._early_components.append(component)

    def start(self) -> None:
        for component in self._components:
            component.start()
            self._started_components.append(component)

    def start_worker(self, worker: Worker) -> None:
        """Start `worker`, unless it is running or `stop_workers` was called."""
        with self._workers_lock:
            if not self._is_stopping and worker not in self._workers:
                worker.start()
                self._workers = [*self._workers, worker]

    def start_periodic_workers(self) -> None:
        """Start the worker of each periodic component that needs one now. Can be called repeatedly."""
        for component in self._started_components:
            if isinstance(component, PeriodicComponent) and component.needs_worker:
                self.start_worker(component.worker)

    def stop_workers(self) -> None:
        with self._workers_lock:
            self._is_stopping = True
        for worker in reversed(self._workers):
            worker.stop()

    def stop(self) -> None:
        for component in reversed(self._started_components):
            with contextlib.suppress(UnavailableError):
                component.stop()

    def get_status(self) -> dict[str, Any]:
        components = [*self._early_components, *self._started_components]
        return {key: value for component in components for key, value in component.get_status().items()}

    def get_worker_errors(self) -> dict[str, str]:
        """Return the error message of each failing worker, by worker name."""
        return {worker.name: worker.error for worker in self._workers if worker.error}
