"""The queries and results of `CheckpointService`. Content fields are null for a caller without `read_content`."""

from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from pydantic import BaseModel, Field

from threadledger.common.money import Money

RunState = Literal["running", "waiting", "failed", "finished"]


class StepUsage(BaseModel):
    spans: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    unpriced_calls: int = 0
    cost_usd: Money = Decimal(0)


class CheckpointTask(BaseModel):
    id: str
    node: str
    status: Literal["pending", "finished", "failed"] = Field(description="Pending: not started, paused or killed")
    error: str | None = Field(description="Content. A finished task has an error if an earlier attempt failed")
    tool_call_ids: list[str]


class Pause(BaseModel):
    """One action that awaits a person's decision, or an interrupt that names no action."""

    pause_id: str
    checkpoint_ns: str
    checkpoint_id: str
    task_id: str
    tool: str
    tool_call_id: str
    open: bool
    decision: Literal["approve", "edit", "reject", "respond"] | None
    role: str
    paused_at: datetime | None
    decided_at: datetime | None
    estimated: bool = Field(description="The times are inferred, because a checkpoint store does not record them")
    value: Any = Field(None, description="Content: the interrupt value")
    answer: Any = Field(None, description="Content: the resume value")
    reviewer: str | None = Field(None, description="Content")


class Channel(BaseModel):
    name: str = ""
    digest: str = ""
    size: int = 0


class Checkpoint(BaseModel):
    checkpoint_ns: str = Field(description="Empty in the outermost graph")
    checkpoint_id: str
    parent_id: str | None
    children: list[str] = Field(description="Oldest first; more than one is a fork")
    caller_ns: str | None = Field(description="In a subgraph: the step that called it")
    caller_id: str | None
    caller_task_id: str | None
    depth: int = Field(description="How many graphs enclose this one")
    step: int
    source: str = Field(description="input, loop, update (a state edit) or fork (a replay)")
    time: datetime
    changed: list[str]
    size: int
    digest: str | None = Field(description="Content")
    channels: list[Channel] | None = Field(description="Content")
    unreadable: str | None = Field(description="The encoding of state that the client did not decode, such as pickle")
    has_values: bool
    state: RunState | None = Field(description="The state of the step that starts here")
    tasks: list[CheckpointTask]
    pauses: list[Pause]
    branch: str = Field(description="The id of its branch's first checkpoint")
    abandoned: bool = Field(description="It is not an ancestor of the thread's newest checkpoint")
    spent: StepUsage = Field(description="Usage of the spans that ran from this checkpoint")
    cost_with_subgraphs_usd: Money
    write_cost_usd: Money = Field(description="The cost of storing it, if the prices file has a rate")


class Branch(BaseModel):
    """The checkpoints between two forks, with the subgraphs that they called."""

    id: str
    checkpoint_ns: str
    forked_from: str | None
    origin: Literal["start", "original", "replay", "edit", "resume", "input"]
    checkpoints: int
    abandoned: bool
    spent: StepUsage = Field(description="A step counts in the branch that contains its result")


class CheckpointTree(BaseModel):
    thread_id: str
    state: RunState
    total: int = Field(description="Checkpoints in the thread. All fields except `items` cover all pages")
    forks: int = Field(description="The sum over parents of children minus one")
    replays: int
    branches: list[Branch]
    abandoned: StepUsage
    outside_steps: StepUsage = Field(description="Spans with no recorded step: entire runs, and unresolved joins")
    unresolved_spans: int
    items: list[Checkpoint] = Field(description="In time order")
    next_cursor: str | None


class CheckpointWithValues(Checkpoint):
    values: Any = Field(description="The state; null unless the client is configured to send it")


class StateChange(BaseModel):
    path: list[str | int]
    kind: Literal["added", "removed", "changed"]
    before: Any = None
    after: Any = None


class ChannelChange(BaseModel):
    name: str
    kind: Literal["added", "removed", "changed", "written"] = Field(
        description="Written: a step in between wrote it, and there are no digests to compare"
    )
    size_before: int | None
    size_after: int | None


class DiffQuery(BaseModel):
    after: str
    before: str | None = Field(default=None, description="By default, the parent of `after`")
    after_ns: str | None = None
    before_ns: str | None = None


class CheckpointDiff(BaseModel):
    before: Checkpoint
    after: Checkpoint
    common_ancestor: str | None
    undone: list[str] = Field(description="Checkpoints from `before` back to the common ancestor")
    done: list[str] = Field(description="Checkpoints from there on to `after`")
    channels: list[ChannelChange]
    changes: list[StateChange] | None = Field(description="Null unless both checkpoints have their values")
    more_changes: bool


class ThreadState(BaseModel):
    thread_id: str
    state: RunState
    checkpoint: Checkpoint | None = Field(description="The newest of the outermost graph")
    waiting_for: list[Pause]
    last_activity: datetime | None


class OpenSpan(BaseModel):
    trace_id: str
    span_id: str
    name: str
    operation: str
    start: datetime


class ThreadSnapshot(BaseModel):
    thread_id: str
    time: datetime
    state: RunState | Literal["not started"]
    checkpoint: CheckpointWithValues | None = Field(
        description="The newest of the outermost graph at `time`, with its current data"
    )
    subgraphs: list[Checkpoint] = Field(description="The newest of each subgraph that its step was inside")
    checkpoints: int
    waiting_for: list[Pause]
    in_progress: list[OpenSpan]
    spent: StepUsage = Field(description="Usage of the spans that had ended")
