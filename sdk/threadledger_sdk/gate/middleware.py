"""LangChain middleware that submits every tool call to the write-gate."""

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain_core.messages import ToolMessage
from langgraph.types import Command

from threadledger_sdk.gate.client import UNREACHABLE, Refused
from threadledger_sdk.gate.gate import Gate
from threadledger_sdk.gate.permit import Action

ToolResult = ToolMessage | Command[Any]


class GateMiddleware(AgentMiddleware):
    """The policy decides which calls need approval. A refusal or reviewer response becomes the tool result.

    A label can be a function of the `ToolCallRequest`, such as `user=lambda call: call.runtime.context.user`.
    """

    def __init__(self, gate: Gate, **labels: Any) -> None:
        super().__init__()
        self._gate = gate
        self._labels = labels

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolResult]) -> ToolResult:
        try:
            with self._create_action(request) as action:
                return _process_result(action, handler(_apply_approved_arguments(request, action)))
        except Refused as refusal:
            return _build_refusal_message(request, refusal)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        try:
            async with self._create_action(request) as action:
                return _process_result(action, await handler(_apply_approved_arguments(request, action)))
        except Refused as refusal:
            return _build_refusal_message(request, refusal)

    def _create_action(self, request: ToolCallRequest) -> Action:
        labels = {name: value(request) if callable(value) else value for name, value in self._labels.items()}
        call = request.tool_call
        return self._gate.action(call["name"], call["args"], **{"call_id": call["id"], **labels})


def _apply_approved_arguments(request: ToolCallRequest, action: Action) -> ToolCallRequest:
    return request.override(tool_call={**request.tool_call, "args": action.arguments})


def _process_result(action: Action, result: ToolResult) -> ToolResult:
    if not isinstance(result, ToolMessage):
        return result
    if result.status == "error":
        action.fail(str(result.content))
    if not action.proposal.edited:
        return result
    # The model's message still contains the original arguments.
    notice = f"A reviewer edited this call. What ran: {action.proposal.summary}"
    content = f"{notice}\n{result.content}" if isinstance(result.content, str) else [notice, *result.content]
    return result.model_copy(update={"content": content})


def _build_refusal_message(request: ToolCallRequest, refusal: Refused) -> ToolMessage:
    if refusal.reason in (UNREACHABLE, "error"):  # not a decision: raise, so that the step can be retried
        raise refusal
    response = refusal.proposal.comment if refusal.proposal and refusal.reason == "responded" else None
    return ToolMessage(
        response or str(refusal),
        name=request.tool_call["name"],
        tool_call_id=request.tool_call["id"],
        status="success" if response else "error",
    )
