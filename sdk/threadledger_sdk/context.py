"""The thread, checkpoint and task of the running code, and the span attributes that identify them."""

import sys
from contextvars import ContextVar
from dataclasses import dataclass

from threadledger_sdk import events
from threadledger_sdk.events import Attributes


@dataclass(frozen=True)
class ExecutionContext:
    thread_id: str
    checkpoint_ns: str = ""
    checkpoint_id: str = ""
    task_id: str = ""
    node: str = ""

    def to_attributes(self) -> Attributes:
        return {
            events.THREAD_ID: self.thread_id,
            events.NAMESPACE: self.checkpoint_ns,
            events.CHECKPOINT_ID: self.checkpoint_id,
            events.TASK_ID: self.task_id,
            events.NODE: self.node,
        }


explicit_context: ContextVar[ExecutionContext | None] = ContextVar("threadledger_context", default=None)


def get_current_context() -> ExecutionContext | None:
    """Return the context of the running LangGraph node, or else of the enclosing `thread` or `checkpoint` block."""
    return _get_langgraph_context() or explicit_context.get()


def _get_langgraph_context() -> ExecutionContext | None:
    if (module := sys.modules.get("langgraph.config")) is None:
        return None
    try:
        config = module.get_config()["configurable"]
    except RuntimeError, KeyError, AttributeError:
        return None
    checkpoints, thread_id = config.get("checkpoint_map"), config.get("thread_id")
    if thread_id is None or not checkpoints:
        return None
    if not config.get("__pregel_checkpointer"):
        return ExecutionContext(str(thread_id))  # this graph's checkpoints are never stored
    namespace, checkpoint_id = next(reversed(checkpoints.items()))
    node, _, task_id = config.get("checkpoint_ns", "").rpartition("|")[2].partition(":")
    return ExecutionContext(str(thread_id), namespace, checkpoint_id, task_id, node)
