"""Parses checkpoint events, in any order and with duplicates, into one `CheckpointHistory` for each thread."""

from dataclasses import dataclass, field
from typing import Any

import orjson
import polars as pl

from threadledger.common.timestamps import MAX_TIMESTAMP_NS
from threadledger.processors.derivation.record_order import sort_events

CHECKPOINTED = "gen_ai.agent.checkpointed"
PAUSED = "gen_ai.agent.paused"
RESUMED = "gen_ai.agent.resumed"
TASK_ENDED = "threadledger.task.ended"
NAMES = [CHECKPOINTED, PAUSED, RESUMED, TASK_ENDED]

CHECKPOINT_ID = "gen_ai.agent.checkpoint.id"
NAMESPACE = "threadledger.checkpoint.ns"
VALUES = "threadledger.checkpoint.values"
TASK_ID = "threadledger.task.id"
NODE = "threadledger.task.node"


Address = tuple[str, str]  # namespace, checkpoint id
ThreadKey = tuple[str, str]  # tenant, thread id


def _to_text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def _to_count(value: object) -> int:
    try:
        number = int(value)  # type: ignore[call-overload]
    except TypeError, ValueError, OverflowError:
        return 0
    return int(number) if abs(number) < MAX_TIMESTAMP_NS else 0


def _to_texts(values: object) -> list[str]:
    return [_to_text(value) for value in values] if isinstance(values, list) else []


@dataclass(slots=True)
class CheckpointEvent:
    """The attributes of one event. Clients can send any value, so every accessor has a default."""

    time: int
    log_id: str
    seq: int
    data: dict[str, Any]

    def get_text(self, key: str) -> str:
        return _to_text(self.data.get(key))

    def get_count(self, key: str) -> int:
        return _to_count(self.data.get(key, 0))

    def get_flag(self, key: str) -> bool:
        return self.data.get(key) in (True, "true")

    def get_list(self, key: str) -> list[Any]:
        value = self.data.get(key)
        if isinstance(value, str):
            try:
                value = orjson.loads(value)
            except orjson.JSONDecodeError:
                return []
        return value if isinstance(value, list) else []

    def get_texts(self, key: str) -> list[str]:
        return _to_texts(self.get_list(key))

    @property
    def address(self) -> Address:
        return self.get_text(NAMESPACE), self.get_text(CHECKPOINT_ID)

    @property
    def estimated(self) -> bool:
        return self.get_flag("threadledger.time.estimated")


@dataclass(slots=True)
class Task:
    id: str
    node: str = ""
    status: str = "pending"
    error: str = ""
    tool_call_ids: list[str] = field(default_factory=list)
    response_ids: list[str] = field(default_factory=list)
    planned: bool = False


@dataclass(slots=True, eq=False)
class Checkpoint:
    ns: str
    id: str
    time: int
    source: str
    parent_id: str
    event: CheckpointEvent
    tasks: dict[str, Task]
    # The remaining fields are set by tree.link_checkpoints.
    children: list[Checkpoint] = field(default_factory=list)
    caller: Checkpoint | None = None
    branch: str = ""
    abandoned: bool = False
    open_until_ns: int = MAX_TIMESTAMP_NS  # no step ran from this checkpoint after that time

    @property
    def step(self) -> int:
        return self.event.get_count("threadledger.checkpoint.step")

    def find_step_result(self, time: int) -> Checkpoint | None:
        """Return the checkpoint written by the step that ran at `time`. Edits, replays and input are not results."""
        later = (child for child in self.children if child.time >= time)
        following = next(later, None)
        return following if following and following.source not in ("input", "update", "fork") else None


@dataclass(slots=True)
class CheckpointHistory:
    checkpoints: dict[Address, Checkpoint] = field(default_factory=dict)
    pauses: list[CheckpointEvent] = field(default_factory=list)
    resumes: list[CheckpointEvent] = field(default_factory=list)


def parse_histories(events: pl.DataFrame) -> dict[ThreadKey, CheckpointHistory]:
    checkpoint_events = events.filter(pl.col("name").is_in(NAMES) & ~pl.col("repeat"))
    checkpoint_events = sort_events(checkpoint_events)
    histories: dict[ThreadKey, CheckpointHistory] = {}
    task_end_events: list[tuple[CheckpointHistory, CheckpointEvent]] = []
    columns = ("tenant", "thread_id", "name", "time", "log_id", "seq", "data")
    for tenant, thread_id, name, time, log_id, seq, data in checkpoint_events.select(columns).iter_rows():
        history = histories.get((tenant, thread_id)) or histories.setdefault((tenant, thread_id), CheckpointHistory())
        event = CheckpointEvent(time, log_id, seq, orjson.loads(data or "{}"))
        if name == CHECKPOINTED:
            _add_checkpoint(history, event)
        elif name == TASK_ENDED:
            task_end_events.append((history, event))
        else:
            (history.pauses if name == PAUSED else history.resumes).append(event)
    for history, event in task_end_events:
        if checkpoint := history.checkpoints.get(event.address):
            _end_task(checkpoint, event)
    for history in histories.values():
        for pause in history.pauses:
            if (checkpoint := history.checkpoints.get(pause.address)) and (task_id := pause.get_text(TASK_ID)):
                _get_or_add_task(checkpoint, task_id, pause.get_text(NODE))
    return histories


def _add_checkpoint(history: CheckpointHistory, event: CheckpointEvent) -> None:
    ns, checkpoint_id = address = event.address
    if not checkpoint_id:
        return
    if existing := history.checkpoints.get(address):
        has_values = "threadledger.checkpoint.has_values"
        if event.get_flag(has_values) and not existing.event.get_flag(has_values):
            existing.event = CheckpointEvent(
                existing.time, event.log_id, event.seq, event.data | existing.event.data | {has_values: True}
            )
        return
    planned = (task for task in event.get_list("threadledger.checkpoint.tasks") if isinstance(task, dict))
    tasks = [
        Task(
            _to_text(task.get("id")),
            _to_text(task.get("node")),
            tool_call_ids=_to_texts(task.get("tool_call_ids")),
            planned=True,
        )
        for task in planned
    ]
    source, parent_id = (
        event.get_text("threadledger.checkpoint.source"),
        event.get_text("threadledger.checkpoint.parent_id"),
    )
    by_id = {task.id: task for task in tasks}
    history.checkpoints[address] = Checkpoint(ns, checkpoint_id, event.time, source, parent_id, event, by_id)


def _get_or_add_task(checkpoint: Checkpoint, task_id: str, node: str) -> Task:
    if task_id not in checkpoint.tasks:
        # A planned task id is computed without the graph. It is replaced when the node reports a different id.
        for stale_task in [
            task for task in checkpoint.tasks.values() if task.planned and task.node in (node, "__start__")
        ]:
            del checkpoint.tasks[stale_task.id]
        checkpoint.tasks[task_id] = Task(task_id)
    task = checkpoint.tasks[task_id]
    task.node, task.planned = task.node or node, False
    return task


def _end_task(checkpoint: Checkpoint, event: CheckpointEvent) -> None:
    task = _get_or_add_task(checkpoint, event.get_text(TASK_ID), event.get_text(NODE))
    if event.get_text("threadledger.task.status") != "failed":
        task.status = "finished"
    elif task.status == "pending":
        task.status = "failed"
    task.error = task.error or event.get_text("threadledger.task.error")
    task.response_ids = sorted({*task.response_ids, *event.get_texts("threadledger.task.response_ids")})
    task.tool_call_ids = sorted({*task.tool_call_ids, *event.get_texts("threadledger.task.tool_call_ids")})
