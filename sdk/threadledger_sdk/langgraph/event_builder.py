"""Builds events from a checkpoint and its task writes, for both `RecordingSaver` and `threadledger-sync`."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import orjson
from xxhash import xxh3_128_hexdigest

from threadledger_sdk import events
from threadledger_sdk.events import Attributes, Event, to_json
from threadledger_sdk.langgraph import pending_tasks, reviews
from threadledger_sdk.langgraph.blobs import READABLE_TYPES, Blob, convert_to_json_value, unpack_extension
from threadledger_sdk.langgraph.pending_tasks import TaskPlan

NULL_TASK_ID = "00000000-0000-0000-0000-000000000000"
ERROR_CHANNEL, INTERRUPT_CHANNEL, RESUME_CHANNEL = "__error__", "__interrupt__", "__resume__"
_CONTROL_CHANNELS = (ERROR_CHANNEL, INTERRUPT_CHANNEL, RESUME_CHANNEL, "__scheduled__", "__error_source_node__")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNIX_EPOCH_UUID_TICKS = 0x01B21DD213814000  # 100 ns intervals since the Gregorian epoch

Writes = Sequence[tuple[str, Blob]]


@dataclass(slots=True)
class StoredCheckpoint:
    """A checkpoint. `header` is LangGraph's checkpoint dictionary, whose values are read from `channels` instead.

    `header` is empty if it could not be decoded.
    """

    thread_id: str
    namespace: str
    id: str
    parent_id: str | None
    header: Mapping[str, Any]
    metadata: Mapping[str, Any]
    channels: Mapping[str, Blob]

    def build_plan(self) -> TaskPlan:
        if not self.header:
            return TaskPlan(self.namespace)
        return pending_tasks.build_task_plan(self.namespace, self.header, self.get_step() or 0, self.channels)

    def get_step(self) -> int | None:
        step = self.metadata.get("step")
        return step if type(step) is int and abs(step) < 2**63 else None

    def get_caller_id(self) -> str | None:
        callers = self.metadata.get("parents")
        return str(callers[max(callers, key=len)]) if self.namespace and callers and isinstance(callers, dict) else None

    def get_time_ns(self) -> int:
        if timestamp := self.header.get("ts"):
            return (datetime.fromisoformat(timestamp).astimezone(UTC) - _EPOCH) // timedelta.resolution * 1000
        digits = uuid.UUID(self.id).hex  # version 6
        return max(int(digits[:12] + digits[13:16], 16) - _UNIX_EPOCH_UUID_TICKS, 0) * 100


def build_checkpoint_attributes(thread_id: str, namespace: str, checkpoint_id: str) -> Attributes:
    return {events.THREAD_ID: thread_id, events.NAMESPACE: namespace, events.CHECKPOINT_ID: checkpoint_id}


def build_checkpoint_event(checkpoint: StoredCheckpoint, plan: TaskPlan, send_values: bool) -> Event:
    state = {name: blob for name, blob in checkpoint.channels.items() if pending_tasks.is_state_channel(name)}
    call_ids = [str(call["id"]) for call in plan.pending_tool_calls if call.get("id")]
    unreadable_type = next(
        (blob.type for blob in checkpoint.channels.values() if blob.type not in READABLE_TYPES), None
    )
    are_sends_readable = (
        pending_tasks.SENDS_CHANNEL not in checkpoint.channels
        or checkpoint.channels[pending_tasks.SENDS_CHANNEL].type in READABLE_TYPES
    )
    changed_channels = _get_changed_channels(checkpoint)
    tasks_json = _serialize_list([*plan.tasks.values()]) if checkpoint.header and are_sends_readable else None
    attributes = build_checkpoint_attributes(checkpoint.thread_id, checkpoint.namespace, checkpoint.id) | {
        "threadledger.checkpoint.parent_id": checkpoint.parent_id,
        "threadledger.checkpoint.caller_id": checkpoint.get_caller_id(),
        "threadledger.checkpoint.step": checkpoint.get_step(),
        "threadledger.checkpoint.source": reviews.to_text(checkpoint.metadata.get("source")),
        "threadledger.checkpoint.changed": _serialize_list(changed_channels) if changed_channels else None,
        "threadledger.checkpoint.tasks": tasks_json,
        "threadledger.checkpoint.tool_call_ids": _serialize_list(call_ids) if call_ids else None,
        "threadledger.checkpoint.unreadable": unreadable_type,
    }
    attributes |= events.build_channel_attributes({name: blob.data for name, blob in state.items()})
    if send_values and checkpoint.header:
        attributes |= events.build_values_attributes(
            to_json({name: blob.to_json_value() for name, blob in sorted(state.items())})
        )
    return Event(events.CHECKPOINTED, checkpoint.get_time_ns(), attributes)


def _serialize_list(names: list[Any]) -> str:
    """Serialize names and ids, which do not need the slower fallbacks of `to_json`."""
    return orjson.dumps(names).decode()


def _get_changed_channels(checkpoint: StoredCheckpoint) -> list[str]:
    names = checkpoint.header.get("updated_channels")
    # `update_state` lists no channels, but increments their versions.
    if names is None and checkpoint.metadata.get("source") != "fork":
        versions = {
            name: str(version).zfill(32)[:32] for name, version in checkpoint.header.get("channel_versions", {}).items()
        }
        max_version = max(versions.values(), default="")
        names = [name for name, version in versions.items() if version == max_version and name in checkpoint.channels]
    return sorted(name for name in names or () if pending_tasks.is_state_channel(name))


@dataclass(slots=True)
class TaskWrites:
    """One task's writes for one checkpoint: from a single call or, when read from a store, from all attempts."""

    checkpoint_attributes: Attributes
    plan: TaskPlan
    id: str
    path: str
    writes: Writes

    def build_events(
        self, time_ns: int, resumed_at_ns: int, *, is_from_store: bool, last_resume_value: Blob | None = None
    ) -> Iterator[Event]:
        node = self.plan.get_node(self.id, self.path)
        common_attributes = self.checkpoint_attributes | {
            events.TASK_ID: self.id,
            events.NODE: node,
            "threadledger.time.estimated": is_from_store or None,
        }
        control_writes = {channel: blob for channel, blob in self.writes if channel in _CONTROL_CHANNELS}
        results = [
            blob
            for channel, blob in self.writes
            if channel not in _CONTROL_CHANNELS and pending_tasks.is_state_channel(channel)
        ]
        is_finished = any(channel not in _CONTROL_CHANNELS for channel, _ in self.writes) and (
            is_from_store or ERROR_CHANNEL not in control_writes
        )
        if ERROR_CHANNEL in control_writes:
            failure: Attributes = {
                "threadledger.task.status": "failed",
                "threadledger.task.error": str(control_writes[ERROR_CHANNEL].to_json_value()),
            }
            yield Event(events.TASK_ENDED, time_ns, common_attributes | failure)
        if is_finished:
            yield Event(
                events.TASK_ENDED,
                time_ns,
                common_attributes | {"threadledger.task.status": "finished"} | _build_result_id_attributes(results),
            )
        if INTERRUPT_CHANNEL in control_writes or RESUME_CHANNEL in control_writes:
            resume_values = _decode_list(control_writes.get(RESUME_CHANNEL))
            for interrupt in _decode_list(control_writes.get(INTERRUPT_CHANNEL)):
                interrupt = interrupt if isinstance(interrupt, dict) else {"value": interrupt}
                interrupt_index = self._find_interrupt_index(node, interrupt.get("id"), len(resume_values))
                if interrupt_index == len(resume_values) and is_finished and last_resume_value:
                    # A store saves a task's last resume value only under NULL_TASK_ID.
                    resume_values.append(last_resume_value.to_json_value())
                if interrupt_index is None:
                    interrupt_index = max(len(resume_values) - is_finished, 0)
                interrupt_attributes = common_attributes | {
                    "threadledger.interrupt.id": reviews.to_text(interrupt.get("id"))
                }
                actions = reviews.parse_actions(interrupt.get("value"), self.plan.pending_tool_calls)
                yield from self._build_pause_events(
                    events.PAUSED, time_ns, interrupt_attributes, interrupt_index, actions
                )
            for interrupt_index, resume_value in enumerate(resume_values):
                is_readable = control_writes.get(RESUME_CHANNEL, Blob.from_value(None)).type in READABLE_TYPES
                yield from self._build_pause_events(
                    events.RESUMED,
                    resumed_at_ns,
                    common_attributes,
                    interrupt_index,
                    reviews.parse_decisions(resume_value if is_readable else None),
                )

    def _find_interrupt_index(self, node: str, interrupt_id: object, resume_count: int) -> int | None:
        """Return the index of `interrupt_id` among this task's interrupts, or None if a subgraph raised it."""
        namespace = f"{self.plan.get_task_namespace(node)}:{self.id}"
        candidates = range(resume_count, -1, -1)
        return next(
            (
                index
                for index in candidates
                if xxh3_128_hexdigest((f"{namespace}|{index}" if index else namespace).encode()) == interrupt_id
            ),
            None,
        )

    def _build_pause_events(
        self, name: str, time_ns: int, common_attributes: Attributes, interrupt_index: int, entries: list[Attributes]
    ) -> Iterator[Event]:
        for index, entry in enumerate(entries):
            pause: Attributes = {events.PAUSE_ID: f"{self.id}:{interrupt_index}", "threadledger.pause.position": index}
            yield Event(name, time_ns, common_attributes | pause | entry)


def _decode_list(blob: Blob | None) -> list[Any]:
    value = [] if blob is None else blob.to_json_value()
    return value if isinstance(value, list) else [value]


def _build_result_id_attributes(results: list[Blob]) -> Attributes:
    """Return the ids of the model responses and tool results in `results`."""
    response_ids, call_ids = [], []
    for blob in results:
        for message in pending_tasks.iter_recent_messages(blob.decode()):
            if call_id := message.get("tool_call_id"):
                call_ids.append(convert_to_json_value(call_id))
            elif message.get("type") in ("ai", "AIMessageChunk"):
                metadata = unpack_extension(message.get("response_metadata"))
                response_ids.append(
                    convert_to_json_value(
                        (isinstance(metadata, dict) and metadata.get("id")) or message.get("id") or "?"
                    )
                )
    return {
        "threadledger.task.response_ids": _serialize_list(response_ids) if response_ids else None,
        "threadledger.task.tool_call_ids": _serialize_list(call_ids) if call_ids else None,
    }


StoredWrite = tuple[str, str, str, str, bytes]  # task id, task path, channel, type, data


def build_stored_events(checkpoint: StoredCheckpoint, writes: Sequence[StoredWrite], send_values: bool) -> list[Event]:
    """Build all events for a `checkpoint` and its `writes` that were read from a store."""
    plan = checkpoint.build_plan()
    result = [checkpoint_event := build_checkpoint_event(checkpoint, plan, send_values)]
    tasks: dict[str, tuple[str, list[tuple[str, Blob]]]] = {}
    for task_id, path, channel, type_, data in writes:
        tasks.setdefault(task_id, (path, []))[1].append((channel, Blob(type_, data or b"")))
    last_resume_value = dict(tasks.pop(NULL_TASK_ID, ("", []))[1]).get(RESUME_CHANNEL)
    common_attributes = build_checkpoint_attributes(checkpoint.thread_id, checkpoint.namespace, checkpoint.id)
    for task_id, (path, task_writes) in tasks.items():
        task = TaskWrites(common_attributes, plan, task_id, path, task_writes)
        result += task.build_events(
            checkpoint_event.time_ns, checkpoint_event.time_ns, is_from_store=True, last_resume_value=last_resume_value
        )
    return result
