"""The Langfuse SDK, which sends usage, cost and each metadata value as JSON."""

from collections.abc import Callable
from typing import Any

import polars as pl

from threadledger.processors.dialects import payloads
from threadledger.processors.dialects.base import (
    AGENT,
    CHAT,
    EMBED,
    RETRIEVAL,
    TOOL,
    ContentFields,
    ContentPrecedence,
    Dialect,
    FieldValues,
    JsonExtractor,
    PromptKeys,
    replace_field,
)
from threadledger.processors.dialects.fields import METADATA_NAMES
from threadledger.processors.dialects.payloads import unwrap_call_arguments
from threadledger.processors.dialects.values import Attributes, get_first, parse_container

_INPUT_KEY = "langfuse.observation.input"
KIND_KEY = "langfuse.observation.type"
_BUCKETS_BY_FIELD = {
    "cached_input_tokens": (
        *("input_cache_read", "input_cached_tokens", "cache_read_input_tokens"),
        *("input_priority_cache_read", "input_flex_cache_read"),
    ),
    "cache_write_tokens": (
        *("input_cache_creation", "input_cache_creation_5m", "input_cache_creation_1h", "cache_creation_input_tokens"),
        *("input_ephemeral_5m_input_tokens", "input_ephemeral_1h_input_tokens", "input_cache_write_tokens"),
    ),
    "cache_write_1h_tokens": ("input_cache_creation_1h", "input_ephemeral_1h_input_tokens"),
    "reasoning_tokens": (
        *("output_reasoning", "output_reasoning_tokens", "output_priority_reasoning", "output_flex_reasoning"),
    ),
    "input_audio_tokens": ("input_audio", "input_audio_tokens"),
    "output_audio_tokens": ("output_audio", "output_audio_tokens"),
}


def _extract_usage(details: Any) -> FieldValues:
    """Read `details`: either a provider's usage object, or buckets in which `input` and `output` exclude the other
    buckets.
    """
    if type(details) is not dict or "input" not in details:
        return payloads.extract_usage(details)
    buckets = payloads.select_numbers(details)
    counts = {name: sum(buckets.get(key, 0) for key in keys) for name, keys in _BUCKETS_BY_FIELD.items()}
    is_overlapping = buckets.get("input", 0) + buckets.get("output", 0) == buckets.get("total")
    for direction in ("input", "output"):
        bucket_counts = (count for key, count in buckets.items() if direction in key and "priority" not in key)
        counts[f"{direction}_tokens"] = buckets.get(direction, 0) if is_overlapping else sum(bucket_counts)
    return counts


def _extract_cost(details: Any) -> FieldValues:
    amounts = payloads.select_numbers(details) if type(details) is dict else {}
    return {"cost": amounts.get("total", sum(amounts.values()))} if amounts else {}


def _build_field_reader(field_name: str) -> Callable[[Any], FieldValues]:
    return lambda value: {field_name: value}


def _read_content(attributes: Attributes) -> ContentFields:
    inputs = unwrap_call_arguments(parse_container(get_first(attributes, _INPUT_KEY, "langfuse.trace.input")))
    tools = []
    if isinstance(inputs, list):  # the LangChain handler appends the tool definitions as messages
        end = len(inputs)
        while end and _is_tool_definition(inputs[end - 1]):
            end -= 1
        inputs, tools = inputs[:end], [item["content"] for item in inputs[end:]]
    return {
        "input": inputs,
        "tools": tools or None,
        "output": get_first(attributes, "langfuse.observation.output", "langfuse.trace.output"),
        "parameters": attributes.get("langfuse.observation.model.parameters"),
    }


def _is_tool_definition(item: Any) -> bool:
    is_message = isinstance(item, dict) and item.keys() == {"role", "content"} and isinstance(item["content"], dict)
    return is_message and item["role"] == "tool" and bool(item["content"].keys() & {"function", "input_schema"})


DIALECT = Dialect(
    keys={
        "thread": ["langfuse.session.id"],
        "user": ["langfuse.user.id"],
        "workflow_version": ["langfuse.version"],
        "response_model": ["langfuse.observation.model.name"],
    },
    operations={
        KIND_KEY: {"generation": CHAT, "embedding": EMBED, "tool": TOOL, "agent": AGENT, "retriever": RETRIEVAL}
    },
    extractors=[
        JsonExtractor("langfuse.observation.usage_details", _extract_usage),
        JsonExtractor("langfuse.observation.cost_details", _extract_cost),
        JsonExtractor("langfuse.observation.metadata.tool_call_id", _build_field_reader("tool_call_id")),
        JsonExtractor("langfuse.observation.metadata.service_tier", _build_field_reader("service_tier")),
        *(JsonExtractor(f"langfuse.observation.metadata.{name}", _build_field_reader(name)) for name in METADATA_NAMES),
    ],
    trigger_keys=[KIND_KEY],
    corrections=[replace_field("agent", pl.col("name"), when=(pl.col(KIND_KEY) == "agent") & (pl.col("agent") == ""))],
    argument_keys=[_INPUT_KEY],
    envelope_patterns=[
        "langfuse.observation.level",
        "langfuse.observation.prompt.*",
        "langfuse.environment",
        "langfuse.release",
    ],
    content_reader=_read_content,
    content_precedence=ContentPrecedence.SECONDARY,
    error_message_keys=["langfuse.observation.status_message"],
    prompt_keys=PromptKeys("langfuse.observation.prompt.name", "langfuse.observation.prompt.version", priority=2),
)
