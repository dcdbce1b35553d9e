"""The transcript of a thread: each message once and in order, although every model call repeats the history.

The entries of a step depend only on its `ModelTurn` and the previous one, so a page loads few extra records.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cache
from typing import Any

from pydantic import Field

from threadledger.common.money import Money
from threadledger.processors.content import matching
from threadledger.processors.content.evaluations import Evaluation
from threadledger.processors.content.messages import (
    Message,
    MessagePart,
    filter_tool_calls,
    filter_tool_responses,
    flatten_parts,
)
from threadledger.processors.content.span_content import ContentParser, is_reply
from threadledger.processors.content.timeline import ModelTurn, Step, Timeline, TimelineSpan
from threadledger.processors.dialects.base import TOOL


class Turn(Step):
    """One message and its source span. The cost and tokens of a span appear on only one of its turns."""

    role: str
    parts: list[MessagePart]
    depth: int
    arguments: Any = None
    error_message: str = ""
    from_history: bool = False
    truncated: bool = False
    checkpoint_id: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: Money = Decimal(0)
    unpriced: bool = False
    evaluations: list[Evaluation] = Field(default_factory=list)


def build_turns(timeline: Timeline, steps: Sequence[tuple[TimelineSpan, int]]) -> list[Turn]:
    """Return the turns of `steps`, which is a slice of `timeline.list_steps()`."""
    model_turns = dict.fromkeys(
        timeline.previous_turn_by_call.get(span) or timeline.turn_by_span[span] for span, _ in steps
    )
    timeline.prefetch(
        span for model_turn in model_turns for span in (model_turn.call, *model_turn.tools, model_turn.next_call)
    )
    builder = _TurnBuilder(timeline)
    timeline.prefetch(timeline.agent_span[span] for span, _ in steps if builder.lacks_content(span))
    return [
        turn
        for span, depth in steps
        for turn in (
            [builder.build_tool_turn(span, depth)] if span.operation == TOOL else builder.build_call_turns(span, depth)
        )
    ]


class _TurnBuilder:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._get_new_messages = cache(self._find_new_messages)
        self._get_requests = cache(self._match_requests)
        self._get_responses = cache(self._match_responses)

    def lacks_content(self, span: TimelineSpan) -> bool:
        content = self._timeline.get_content(span)
        return span.operation != TOOL and not content.has_input and not content.output_messages

    def build_call_turns(self, call: TimelineSpan, depth: int) -> Iterator[Turn]:
        timeline = self._timeline
        content, previous_turn = timeline.get_content(call), timeline.previous_turn_by_call[call]
        step: dict[str, Any] = call.get_step_fields() | {"depth": depth, "checkpoint_id": call.checkpoint_id}
        previous_instructions = (
            timeline.get_content(previous_turn.call).system_instructions if previous_turn.call else []
        )
        new_messages, replies = self._get_new_messages(call), content.output_messages
        if self.lacks_content(call):
            new_messages, replies = self._read_agent_messages(call)
        tool_response_ids = {id(part) for part in self._get_responses(previous_turn).values()}
        if content.system_instructions and content.system_instructions != previous_instructions:
            index = next(
                (index for index, message in enumerate(new_messages) if message["role"] != "tool"), len(new_messages)
            )
            new_messages = [
                *new_messages[:index],
                {"role": "system", "parts": content.system_instructions},
                *new_messages[index:],
            ]
        requested_calls = (
            timeline.get_content(previous_turn.call).requested_calls
            if previous_turn.call
            else filter_tool_calls(flatten_parts(new_messages))
        )
        names = {part["id"]: part["name"] for part in requested_calls}
        last_reply_index = max((index for index, message in enumerate(new_messages) if is_reply(message)), default=-1)
        for index, message in enumerate(new_messages):
            if parts := [_add_tool_name(part, names) for part in message["parts"] if id(part) not in tool_response_ids]:
                is_history = index <= last_reply_index and message["role"] != "system"
                yield Turn(**step, role=message["role"], parts=_strip_parts(parts), from_history=is_history)
        if not (replies or call.model_calls or call.counted):
            return  # an agent span that represents its calls and has no output
        yield Turn(
            **step,
            **_build_usage_fields(call, content),
            role="assistant",
            parts=_strip_parts(flatten_parts(replies)),
            truncated=content.is_truncated,
        )

    def build_tool_turn(self, tool: TimelineSpan, depth: int) -> Turn:
        content = self._timeline.get_content(tool)
        recorded_response = self._get_responses(self._timeline.turn_by_span[tool]).get(tool)
        request = self._get_requests(self._timeline.turn_by_span[tool]).get(tool)
        result = recorded_response["response"] if recorded_response and content.result is None else content.result
        call_id = tool.tool_call_id or (request["id"] if request else "")
        response: MessagePart = {"type": "tool_call_response", "id": call_id, "name": tool.tool, "response": result}
        return Turn(
            **tool.get_step_fields(),
            **_build_usage_fields(tool, content),
            role="tool",
            parts=[response],
            depth=depth,
            arguments=content.arguments,
            checkpoint_id=tool.checkpoint_id,
        )

    def _match_requests(self, model_turn: ModelTurn) -> dict[TimelineSpan, MessagePart]:
        calls = (
            self._timeline.get_content(model_turn.call).requested_calls if model_turn.call and model_turn.tools else []
        )
        return {
            tool: call for tool, (call, _) in matching.match_tool_calls(self._timeline, model_turn.tools, calls).items()
        }

    def _match_responses(self, model_turn: ModelTurn) -> dict[TimelineSpan, MessagePart]:
        """Return the result of each tool in `model_turn` as it appears in the input of the next call."""
        if not model_turn.next_call or not model_turn.tools:
            return {}
        responses = filter_tool_responses(flatten_parts(self._get_new_messages(model_turn.next_call)))
        id_counts = Counter(part["id"] for part in responses)  # responses that share an id are matched by order
        by_id = {part["id"]: part for part in responses if part["id"] and id_counts[part["id"]] == 1}
        responses_without_id = [part for part in responses if part["id"] not in by_id]
        response_by_tool = {}
        for tool in reversed(model_turn.tools):  # the response belongs to the last of several attempts
            request = self._get_requests(model_turn).get(tool)
            if response := by_id.pop(tool.tool_call_id, None) or (request and by_id.pop(request["id"], None)):
                response_by_tool[tool] = response
            elif responses_without_id:
                response_by_tool[tool] = responses_without_id.pop()
        return response_by_tool

    def _find_new_messages(self, call: TimelineSpan) -> list[Message]:
        """Return the input messages of `call` that no earlier turn contains."""
        content, previous_call = self._timeline.get_content(call), self._timeline.previous_turn_by_call[call].call
        if not previous_call and not self._timeline.caller[call]:
            return content.input_messages
        tail, reply = _split_at_last_reply(content)
        if not previous_call:
            return tail
        previous_content = self._timeline.get_content(previous_call)
        if (
            reply
            and previous_content.output_messages
            and _build_comparison_key([reply]) == _build_comparison_key(previous_content.output_messages)
        ):
            return tail
        history = [*previous_content.input_messages, *previous_content.output_messages]
        inputs = content.input_messages
        if (
            previous_content.has_input
            and len(history) < len(inputs)
            and _build_comparison_key(inputs[: len(history)]) == _build_comparison_key(history)
        ):
            return [
                message for message in inputs[len(history) :] if message["role"] == "assistant" or not is_reply(message)
            ]
        # The history was trimmed, rewritten or truncated, or the call repeats an earlier input.
        is_new_request = (
            call.trace_id != previous_call.trace_id and previous_content.output_messages and not content.is_truncated
        )
        if content.is_truncated:
            tail = tail[:-1]
        remaining_counts = Counter(_build_comparison_key([message]) for message in history)
        new_messages = []
        for index, message in enumerate(tail):
            key = _build_comparison_key([message])
            remaining_counts[key] -= 1
            if remaining_counts[key] < 0 or (is_new_request and index == len(tail) - 1):
                new_messages.append(message)
        return new_messages

    def _read_agent_messages(self, call: TimelineSpan) -> tuple[list[Message], list[Message]]:
        """Return the request and the final reply from the agent span, for a `call` without content."""
        timeline = self._timeline
        if not (agent := timeline.agent_span[call]):
            return [], []
        previous_call, next_call = timeline.previous_turn_by_call[call].call, timeline.turn_by_span[call].next_call
        is_first_call = not previous_call or timeline.agent_span[previous_call] is not agent
        is_last_call = not next_call or timeline.agent_span[next_call] is not agent
        content = timeline.get_content(agent)
        request_messages = _split_at_last_reply(content)[0] if is_first_call else []
        replies = content.output_messages[-1:] if is_last_call else []
        return request_messages, replies


def _split_at_last_reply(content: ContentParser) -> tuple[list[Message], Message | None]:
    tail: list[Message] = []
    for message in content.iter_input_reversed():
        if is_reply(message):
            return tail[::-1], message
        tail.append(message)
    return tail[::-1], None


def _build_comparison_key(messages: Sequence[Message]) -> tuple[str, ...]:
    """Return a key that is unchanged when a framework stores `messages` and sends them again."""
    return tuple(
        part["type"] + (part.get("id") or part.get("content", "").strip() or matching.canonicalize(dict(part)))
        for part in flatten_parts(messages)
        if part["type"] not in ("reasoning", "custom")
    )


def _add_tool_name(part: MessagePart, names: dict[str, str]) -> MessagePart:
    return {**part, "name": names[part["id"]]} if "response" in part and part["id"] in names else part


def _strip_parts(parts: Sequence[MessagePart]) -> list[MessagePart]:
    """Remove inline media data and provider-specific parts, which remain available on the span."""
    return [{**part, "content": ""} if part["type"] == "blob" else part for part in parts if part["type"] != "custom"]


def _build_usage_fields(span: TimelineSpan, content: ContentParser) -> dict[str, Any]:
    return {
        "input_tokens": span.input_tokens,
        "output_tokens": span.output_tokens,
        "cost_usd": span.cost_usd,
        "unpriced": span.unpriced_calls > 0,
        "error_message": content.error_message if span.error else "",
    }
