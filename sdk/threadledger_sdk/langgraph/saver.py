"""A checkpointer that delegates every call to another one and emits events for the stored data."""

import copy
import inspect
import threading
import time
from annotationlib import Format
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from opentelemetry.sdk.trace import TracerProvider

from threadledger_sdk import telemetry
from threadledger_sdk.events import Event
from threadledger_sdk.langgraph import event_builder
from threadledger_sdk.langgraph.blobs import Blob
from threadledger_sdk.langgraph.event_builder import StoredCheckpoint
from threadledger_sdk.langgraph.pending_tasks import MAX_RECENT_MESSAGES, TaskPlan, is_state_channel

CheckpointKey = tuple[str, str, str]  # thread, namespace, checkpoint

_MAX_CACHED_CHECKPOINTS = 10_000
_SERIALIZER = JsonPlusSerializer()  # the checkpointer's serializer may encrypt


def _serialize_value(value: object) -> Blob:
    try:
        return Blob(*_SERIALIZER.dumps_typed(value))
    except TypeError:
        return Blob("unserialisable", b"")


def _get_checkpoint_key(config: RunnableConfig) -> CheckpointKey:
    configurable = config["configurable"]
    return (
        str(configurable["thread_id"]),
        configurable.get("checkpoint_ns", ""),
        configurable.get("checkpoint_id") or "",
    )


def _build_checkpoint(
    config: RunnableConfig, header: Checkpoint, metadata: Mapping[str, Any], values: Mapping[str, Any]
) -> StoredCheckpoint:
    thread_id, namespace, parent_id = _get_checkpoint_key(config)
    return StoredCheckpoint(
        thread_id,
        namespace,
        header["id"],
        parent_id,
        header,
        metadata,
        {name: _serialize_value(values[name]) for name in values},
    )


class RecordingSaver(BaseCheckpointSaver[Any]):
    def __init__(self, inner: BaseCheckpointSaver[Any], send_values: bool, provider: TracerProvider | None) -> None:
        self.inner = inner
        self._send_values = send_values
        self._provider = provider
        self._plan_cache = _PlanCache()
        self._accepts_task_path = {
            name: "task_path" in inspect.signature(getattr(inner, name), annotation_format=Format.FORWARDREF).parameters
            for name in ("put_writes", "aput_writes")
        }
        telemetry.install_context_processor(provider)

    def __getattr__(self, name: str) -> Any:
        if name == "inner" or name.startswith("__"):  # copying makes an instance that has no attributes yet
            raise AttributeError(name)
        return getattr(self.inner, name)

    @property
    def serde(self) -> Any:  # type: ignore[override]
        return self.inner.serde

    @property
    def config_specs(self) -> list[Any]:
        return self.inner.config_specs

    def __enter__(self) -> RecordingSaver:
        self.inner.__enter__()  # type: ignore[attr-defined]
        return self

    def __exit__(self, *error: object) -> Any:
        return self.inner.__exit__(*error)  # type: ignore[attr-defined]

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> BaseCheckpointSaver[Any]:
        clone = copy.copy(self)
        clone.inner = self.inner.with_allowlist(extra_allowlist)
        return clone

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._cache_loaded_checkpoint(self.inner.get_tuple(config))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._cache_loaded_checkpoint(await self.inner.aget_tuple(config))

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        events = self._build_checkpoint_events(config, checkpoint, metadata)
        saved_config = self.inner.put(config, checkpoint, metadata, new_versions)
        self._emit_checkpoint_events(events)
        return saved_config

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        events = self._build_checkpoint_events(config, checkpoint, metadata)
        saved_config = await self.inner.aput(config, checkpoint, metadata, new_versions)
        self._emit_checkpoint_events(events)
        return saved_config

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.inner.put_writes(config, writes, task_id, *[task_path] * self._accepts_task_path["put_writes"])
        self._record_writes(config, writes, task_id, task_path)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self.inner.aput_writes(config, writes, task_id, *[task_path] * self._accepts_task_path["aput_writes"])
        self._record_writes(config, writes, task_id, task_path)

    def _cache_loaded_checkpoint(self, checkpoint_tuple: CheckpointTuple | None) -> CheckpointTuple | None:
        """Cache the task plan of `checkpoint_tuple`. For a paused run, the load time is the resume time."""
        with telemetry.suppress_errors("reading a checkpoint"):
            telemetry.install_context_processor(self._provider)
            if checkpoint_tuple:
                values = checkpoint_tuple.checkpoint["channel_values"]
                plan_values = {
                    name: value for name, value in values.items() if not is_state_channel(name) or name == "__start__"
                }
                if isinstance(messages := values.get("messages"), list):
                    plan_values["messages"] = messages[-MAX_RECENT_MESSAGES:]
                self._plan_cache.add_checkpoint(
                    _build_checkpoint(
                        checkpoint_tuple.config, checkpoint_tuple.checkpoint, checkpoint_tuple.metadata, plan_values
                    )
                )
        return checkpoint_tuple

    def _build_checkpoint_events(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: CheckpointMetadata
    ) -> list[Event]:
        with telemetry.suppress_errors("describing a checkpoint"):
            stored_checkpoint = _build_checkpoint(config, checkpoint, metadata, checkpoint["channel_values"])
            plan, deferred = self._plan_cache.add_checkpoint(stored_checkpoint)
            return [event_builder.build_checkpoint_event(stored_checkpoint, plan, self._send_values), *deferred]
        return []

    def _emit_checkpoint_events(self, events: list[Event]) -> None:
        with telemetry.suppress_errors("buffering a checkpoint"):
            telemetry.emit_events(events)

    def _record_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> None:
        if task_id == event_builder.NULL_TASK_ID:
            return
        with telemetry.suppress_errors("recording a task"):
            key = _get_checkpoint_key(config)
            blobs = [
                (channel, _serialize_value(value if is_state_channel(channel) else None)) for channel, value in writes
            ]
            task = event_builder.TaskWrites(
                event_builder.build_checkpoint_attributes(*key), TaskPlan(key[1]), task_id, task_path, blobs
            )
            telemetry.emit_events(self._plan_cache.build_task_events(key, task))


class _PlanCache:
    """An LRU cache of task plans. They supply the node name and tool calls, which a task's writes lack."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._plans: OrderedDict[CheckpointKey, tuple[TaskPlan, int]] = OrderedDict()
        self._deferred_tasks: OrderedDict[CheckpointKey, list[tuple[event_builder.TaskWrites, int]]] = OrderedDict()
        self._max_evicted_id = ""  # checkpoint ids increase with time

    def add_checkpoint(self, stored_checkpoint: StoredCheckpoint) -> tuple[TaskPlan, list[Event]]:
        key, plan = (
            (stored_checkpoint.thread_id, stored_checkpoint.namespace, stored_checkpoint.id),
            stored_checkpoint.build_plan(),
        )
        with self._lock:
            self._plans[key] = plan, time.time_ns()
            self._plans.move_to_end(key)
            if len(self._plans) > _MAX_CACHED_CHECKPOINTS:
                self._max_evicted_id = max(self._max_evicted_id, self._plans.popitem(last=False)[0][2])
            deferred = self._deferred_tasks.pop(key, [])
        return plan, [
            event
            for task, time_ns in deferred
            for event in replace(task, plan=plan).build_events(time_ns, time_ns, is_from_store=False)
        ]

    def build_task_events(self, key: CheckpointKey, task: event_builder.TaskWrites) -> list[Event]:
        """Build the events of `task`. Defer an interrupt that arrives before its checkpoint.

        That order is possible because LangGraph saves checkpoints in the background.
        """
        now_ns = time.time_ns()
        has_interrupt = any(channel == event_builder.INTERRUPT_CHANNEL for channel, _ in task.writes)
        with self._lock:
            if (
                has_interrupt
                and key not in self._plans
                and key[2] > self._max_evicted_id
                and len(self._deferred_tasks) < _MAX_CACHED_CHECKPOINTS
            ):
                self._deferred_tasks.setdefault(key, []).append((task, now_ns))
                return []
            plan, cached_at_ns = self._plans.get(key) or (task.plan, now_ns)
        return list(replace(task, plan=plan).build_events(now_ns, cached_at_ns, is_from_store=False))


def _create_delegate(name: str) -> Callable[..., Any]:
    def delegate(self: RecordingSaver, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.inner, name)(*args, **kwargs)

    return delegate


# Inherited methods would bypass __getattr__, so delegate them explicitly, including those that later LangGraph releases
# add.
for _name, _ in inspect.getmembers(BaseCheckpointSaver, inspect.isfunction):
    if not _name.startswith("_") and _name not in vars(RecordingSaver):
        setattr(RecordingSaver, _name, _create_delegate(_name))
