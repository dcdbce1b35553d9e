"""Instrumentation for frameworks other than LangGraph: threads, checkpoints, pauses and review decisions."""

import contextlib
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Literal

from threadledger_sdk import context, events, telemetry
from threadledger_sdk.context import ExecutionContext
from threadledger_sdk.events import Attributes, Event, to_json


@contextlib.contextmanager
def _activate_context(execution: ExecutionContext) -> Iterator[ExecutionContext]:
    telemetry.install_context_processor()
    token = context.explicit_context.set(execution)
    try:
        yield execution
    finally:
        with contextlib.suppress(ValueError):  # an async generator may be closed in another context
            context.explicit_context.reset(token)


def thread(thread_id: str) -> contextlib.AbstractContextManager[ExecutionContext]:
    """Assign the spans that start inside this block to the thread `thread_id`."""
    return _activate_context(ExecutionContext(str(thread_id)))


@contextlib.contextmanager
def checkpoint(
    thread_id: str,
    checkpoint_id: str,
    *,
    parent_id: str | None = None,
    step: int | None = None,
    node: str = "",
    source: Literal["input", "loop", "update", "fork"] = "loop",
    state: Mapping[str, object] | None = None,
    send_values: bool = False,
) -> Iterator[ExecutionContext]:
    """Record a checkpoint and link the spans that start inside this block to it.

    Only the digests and sizes of `state` are sent, unless `send_values` is True.
    """
    execution = ExecutionContext(str(thread_id), "", str(checkpoint_id), f"{checkpoint_id}:{node}", node)
    with telemetry.suppress_errors("recording a checkpoint"):
        attributes: Attributes = {
            events.THREAD_ID: execution.thread_id,
            events.CHECKPOINT_ID: execution.checkpoint_id,
            "threadledger.checkpoint.parent_id": None if parent_id is None else str(parent_id),
            "threadledger.checkpoint.step": step,
            "threadledger.checkpoint.source": source,
        }
        with telemetry.suppress_errors("describing a checkpoint's state"):
            attributes |= {} if state is None else _build_state_attributes(state, send_values)
        telemetry.emit_events([Event(events.CHECKPOINTED, time.time_ns(), attributes)])
    outcome: Attributes = {"threadledger.task.status": "finished"}
    try:
        with _activate_context(execution):
            yield execution
    except BaseException as error:
        outcome = {"threadledger.task.status": "failed", "threadledger.task.error": repr(error)}
        raise
    finally:
        _emit_event(events.TASK_ENDED, execution, outcome)


def _build_state_attributes(state: Mapping[str, object], send_values: bool) -> Attributes:
    attributes = events.build_channel_attributes(
        {str(name): to_json(state[name]).encode(errors="replace") for name in state}
    )
    return attributes | (events.build_values_attributes(to_json(dict(state))) if send_values else {})


def report_pause(
    *,
    thread_id: str | None = None,
    tool: str | None = None,
    tool_call_id: str | None = None,
    arguments: object = None,
    question: object = None,
    pause_id: str | None = None,
) -> str:
    """Report that the agent is paused for human review. Return the `pause_id` to pass to `report_decision`."""
    pause_id = pause_id or tool_call_id or uuid.uuid4().hex
    values = {"gen_ai.tool.call.arguments": arguments, "threadledger.interrupt.value": question}
    _emit_event(
        events.PAUSED, _resolve_context(thread_id), _build_action_attributes(pause_id, tool, tool_call_id), values
    )
    return pause_id


def report_decision(
    decision: Literal["approve", "edit", "reject", "respond"],
    *,
    thread_id: str | None = None,
    tool: str | None = None,
    tool_call_id: str | None = None,
    arguments: object = None,
    edited_arguments: object = None,
    reviewer: str | None = None,
    role: str | None = None,
    comment: str | None = None,
    pause_id: str | None = None,
) -> None:
    """Report a reviewer's decision, before the action runs. It is recorded as agent-reported, not as attested."""
    if decision not in events.DECISIONS:
        raise ValueError(f"decision must be one of {', '.join(events.DECISIONS)}, not {decision!r}")
    attributes = _build_action_attributes(pause_id or tool_call_id or uuid.uuid4().hex, tool, tool_call_id)
    review = {"decision": decision, "reviewer": reviewer, "role": role, "comment": comment}
    attributes |= {f"threadledger.review.{key}": str(value) for key, value in review.items() if value is not None}
    values = {"gen_ai.tool.call.arguments": arguments, "threadledger.review.edited_arguments": edited_arguments}
    _emit_event(events.RESUMED, _resolve_context(thread_id), attributes, values)


def _build_action_attributes(pause_id: str, tool: str | None, tool_call_id: str | None) -> Attributes:
    return {events.PAUSE_ID: pause_id, "gen_ai.tool.name": tool, "gen_ai.tool.call.id": tool_call_id}


def _resolve_context(thread_id: str | None) -> ExecutionContext:
    """Return the context for `thread_id`, without a task: the pausing block may end long before the decision."""
    execution = context.get_current_context()
    if execution and thread_id in (None, execution.thread_id):
        return ExecutionContext(execution.thread_id, execution.checkpoint_ns, execution.checkpoint_id)
    if thread_id is None:
        raise ValueError("pass thread_id, or call this inside a `thread` or `checkpoint` block")
    return ExecutionContext(str(thread_id))


def _emit_event(
    name: str, execution: ExecutionContext, attributes: Attributes, values: Mapping[str, object] | None = None
) -> None:
    with telemetry.suppress_errors(f"reporting {name}"):
        non_null_values = {key: value for key, value in (values or {}).items() if value is not None}
        serialized_values = {
            key: value if isinstance(value, str) else to_json(value) for key, value in non_null_values.items()
        }
        telemetry.emit_events([Event(name, time.time_ns(), execution.to_attributes() | attributes | serialized_values)])
