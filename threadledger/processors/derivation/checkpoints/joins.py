"""Finds the step that each span of a thread ran in, from the strongest evidence that the span has."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from threadledger.common.timestamps import MAX_TIMESTAMP_NS
from threadledger.processors.derivation.checkpoints.event_parser import Checkpoint, CheckpointHistory, Task

# Some instrumentations round timestamps to microseconds through a float conversion.
_ROUNDING_NS = 2_000


class SpanEvidence(NamedTuple):
    start: int
    end: int
    is_tool: bool
    is_model: bool
    tool_call_id: str
    response_id: str
    own_checkpoint_ns: str
    own_checkpoint_id: str
    own_task_id: str
    own_node: str


class CheckpointJoin(NamedTuple):
    checkpoint_ns: str = ""
    checkpoint_id: str = ""
    next_checkpoint_id: str = ""
    task_id: str = ""
    node: str = ""
    joined_by: str = ""


StepReference = tuple[Checkpoint, Task | None]
AMBIGUOUS = CheckpointJoin(joined_by="unresolved")


class StepIndex:
    """The steps that contain one id, searchable by time. Replays and some providers reuse ids."""

    def __init__(self) -> None:
        self._steps: list[StepReference] = []
        self._times: list[int] = []
        self._max_end_times: list[int] = []

    def add(self, checkpoint: Checkpoint, task: Task | None) -> None:
        """Append a step. Calls must be in ascending order of `checkpoint.time`."""
        self._steps.append((checkpoint, task))
        self._times.append(checkpoint.time)
        self._max_end_times.append(
            max(checkpoint.open_until_ns, self._max_end_times[-1]) if self._max_end_times else checkpoint.open_until_ns
        )

    def find_open_steps(self, start: int, end: int) -> list[StepReference]:
        """Return each namespace's latest step that was open from `start` to `end`, except enclosing steps."""
        latest: dict[str, list[StepReference]] = {}
        index = bisect_right(self._times, start + _ROUNDING_NS) - 1
        min_time = 0  # the start of the matched step in the outermost graph; all earlier steps had ended by then
        while index >= 0 and self._max_end_times[index] >= end and self._times[index] >= min_time:
            checkpoint, _ = step = self._steps[index]
            if checkpoint.open_until_ns >= end:
                namespace_steps = latest.setdefault(checkpoint.ns, [])
                outermost = [checkpoint, *_iter_callers(checkpoint)][-1]
                min_time = max(min_time, 0 if outermost.ns else outermost.time)
                if not namespace_steps or namespace_steps[0][0] is checkpoint:
                    namespace_steps.append(step)
            index -= 1
        enclosing = {caller for steps in latest.values() for caller in _iter_callers(steps[0][0])}
        return [step for steps in latest.values() for step in steps if step[0] not in enclosing]


def _iter_callers(checkpoint: Checkpoint) -> Iterator[Checkpoint]:
    while checkpoint.caller:
        yield (checkpoint := checkpoint.caller)


class Joiner:
    def __init__(self, history: CheckpointHistory) -> None:
        self._checkpoints = history.checkpoints
        self._tasks: dict[str, StepReference] = {}
        self._calls: dict[str, StepIndex] = defaultdict(StepIndex)
        self._pending_calls: dict[str, StepIndex] = defaultdict(StepIndex)
        self._responses: dict[str, StepIndex] = defaultdict(StepIndex)
        self._model_steps = StepIndex()
        callers = {checkpoint.caller for checkpoint in history.checkpoints.values()}
        for checkpoint in history.checkpoints.values():
            if has_next_step := _is_next_step_stored(checkpoint):
                for call_id in checkpoint.event.get_texts("threadledger.checkpoint.tool_call_ids"):
                    self._pending_calls[call_id].add(checkpoint, None)
            for task in checkpoint.tasks.values():
                self._tasks.setdefault(task.id, (checkpoint, task))
                for call_id in task.tool_call_ids:
                    self._calls[call_id].add(checkpoint, task)
                for response_id in task.response_ids:
                    self._responses[response_id].add(checkpoint, task)
                if task.response_ids and has_next_step and checkpoint not in callers:
                    self._model_steps.add(checkpoint, task)

    def join_directly(self, span: SpanEvidence) -> CheckpointJoin | None:
        if span.own_checkpoint_id:
            if checkpoint := self._checkpoints.get((span.own_checkpoint_ns, span.own_checkpoint_id)):
                return _build_join(span, (checkpoint, checkpoint.tasks.get(span.own_task_id)), "stamp")
            for level in reversed(span.own_checkpoint_ns.split("|")):  # a subgraph may store no checkpoints
                if (task_id := level.partition(":")[2]) and (caller := self._tasks.get(task_id)):
                    return self.join_through_parent(span, _build_join(span, caller, "parent"))
            return CheckpointJoin(
                span.own_checkpoint_ns, span.own_checkpoint_id, "", span.own_task_id, span.own_node, "stamp"
            )
        if span.own_task_id:
            step = self._tasks.get(span.own_task_id)
            return _build_join(span, step, "task_id") if step else None
        if span.is_tool and span.tool_call_id:
            indexes = (self._calls.get(span.tool_call_id), self._pending_calls.get(span.tool_call_id))
            return _join_unique_step(span, indexes, span.start, "tool_call_id")
        if span.is_model:
            by_id = _join_unique_step(span, [self._responses.get(span.response_id)], span.start, "response_id")
            return by_id or _join_unique_step(span, [self._model_steps], span.end, "time")
        return None

    def join_through_parent(self, span: SpanEvidence, parent: CheckpointJoin | None) -> CheckpointJoin:
        if parent and parent.checkpoint_id:
            task_fields = (span.own_task_id, span.own_node) if span.own_task_id else (parent.task_id, parent.node)
            return CheckpointJoin(*parent[:3], *task_fields, "parent")
        is_join_expected = bool(self._checkpoints) and (span.is_tool or span.is_model or bool(span.own_task_id))
        return CheckpointJoin(
            task_id=span.own_task_id, node=span.own_node, joined_by="unresolved" if is_join_expected else ""
        )


def _is_next_step_stored(checkpoint: Checkpoint) -> bool:
    """Return False where durability="exit" may have skipped storing the checkpoint from which a call ran."""
    if not checkpoint.children:
        return checkpoint.open_until_ns == MAX_TIMESTAMP_NS or checkpoint.caller is not None
    return any(child.step <= checkpoint.step + 1 for child in checkpoint.children)


def _build_join(span: SpanEvidence, step: StepReference, joined_by: str) -> CheckpointJoin:
    checkpoint, task = step
    result = checkpoint.find_step_result(span.start)
    task_id, node = (task.id, task.node) if task else (span.own_task_id, "")
    return CheckpointJoin(
        checkpoint.ns, checkpoint.id, result.id if result else "", task_id, span.own_node or node, joined_by
    )


def _join_unique_step(
    span: SpanEvidence, indexes: Iterable[StepIndex | None], end: int, joined_by: str
) -> CheckpointJoin | None:
    for index in indexes:
        if steps := index.find_open_steps(span.start, end - _ROUNDING_NS) if index else []:
            checkpoint, task = steps[0]
            if any(other is not checkpoint for other, _ in steps):
                return AMBIGUOUS
            if task is None and len(checkpoint.tasks) == 1:
                (task,) = checkpoint.tasks.values()
            return _build_join(span, (checkpoint, task if len(steps) == 1 else None), joined_by)
    return None
