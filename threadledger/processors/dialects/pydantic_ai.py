"""Pydantic AI."""

import polars as pl

from threadledger.processors.dialects.base import TOOL, ContentFields, ContentPrecedence, Dialect, replace_field
from threadledger.processors.dialects.values import Attributes, parse_container, to_list

_ARGUMENTS_KEY = "tool_arguments"
_DETAILS_PREFIX = "gen_ai.usage.details."


def _read_content(attributes: Attributes) -> ContentFields:
    messages = to_list(parse_container(attributes.get("pydantic_ai.all_messages")))
    request_index = attributes.get("pydantic_ai.new_message_index")
    reply_index = request_index + 1 if isinstance(request_index, int) else 1
    return {
        "input": messages[:reply_index] or None,
        "output": messages[reply_index:] or None,
        "arguments": attributes.get(_ARGUMENTS_KEY),
        "result": attributes.get("tool_response"),
    }


DIALECT = Dialect(
    keys={
        "agent": ["agent_name"],
        "cost": ["operation.cost"],
        "cached_input_tokens": [_DETAILS_PREFIX + "cache_read_tokens", _DETAILS_PREFIX + "cache_read_input_tokens"],
        "cache_write_tokens": [_DETAILS_PREFIX + "cache_write_tokens", _DETAILS_PREFIX + "cache_creation_input_tokens"],
        "cache_write_1h_tokens": [
            _DETAILS_PREFIX + "cache_write_1h_tokens",
            _DETAILS_PREFIX + "ephemeral_1h_input_tokens",
        ],
        "reasoning_tokens": [_DETAILS_PREFIX + "reasoning_tokens", _DETAILS_PREFIX + "thoughts_tokens"],
        "input_audio_tokens": [_DETAILS_PREFIX + "input_audio_tokens"],
        "output_audio_tokens": [_DETAILS_PREFIX + "output_audio_tokens"],
    },
    trigger_keys=["scope:pydantic-ai"],
    # Before version 3 of the instrumentation, a tool span has no operation attribute.
    corrections=[
        replace_field("operation", TOOL, when=(pl.col("name") == "running tool") & (pl.col("operation") == ""))
    ],
    argument_keys=[_ARGUMENTS_KEY],
    envelope_patterns=["gen_ai.agent.call.id", "model_name", "pydantic_ai.root_conversation_id"],
    pause_exceptions=["ApprovalRequired", "CallDeferred"],
    content_reader=_read_content,
    content_precedence=ContentPrecedence.UNPREFIXED,
)
