"""LangGraph integration: the checkpointer wrapper and the store readers of `threadledger-sync`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from langgraph.checkpoint.base import BaseCheckpointSaver
    from opentelemetry.sdk.trace import TracerProvider


def record(
    checkpointer: BaseCheckpointSaver[Any], *, send_values: bool = False, tracer_provider: TracerProvider | None = None
) -> BaseCheckpointSaver[Any]:
    """Wrap a sync or async `checkpointer` to record its checkpoints and add their ids to spans."""
    from threadledger_sdk.langgraph.saver import RecordingSaver  # lazy: `threadledger-sync` does not load LangChain

    return RecordingSaver(checkpointer, send_values, tracer_provider)
