"""Readers for the JSON payloads of providers and LangChain, which several senders forward unchanged."""

from typing import Any

import orjson

from threadledger.processors.dialects.base import FieldValues, build_path_reader
from threadledger.processors.dialects.fields import METADATA_NAMES
from threadledger.processors.dialects.tool_arguments import parse_repr
from threadledger.processors.dialects.values import to_list

_read_usage_paths = build_path_reader(
    input_tokens="input_tokens prompt_tokens prompt_token_count",
    output_tokens="output_tokens completion_tokens candidates_token_count",
    total_tokens="total_tokens total_token_count",
    cached_input_tokens="""prompt_tokens_details.cached_tokens input_tokens_details.cached_tokens
        input_token_details.cache_read input_token_details.priority_cache_read input_token_details.flex_cache_read
        cache_read_input_tokens cached_content_token_count""",
    cache_write_tokens="""prompt_tokens_details.cache_write_tokens input_tokens_details.cache_write_tokens
        input_token_details.cache_creation cache_creation_input_tokens""",
    cache_write_5m_tokens="cache_creation.ephemeral_5m_input_tokens input_token_details.ephemeral_5m_input_tokens",
    cache_write_1h_tokens="cache_creation.ephemeral_1h_input_tokens input_token_details.ephemeral_1h_input_tokens",
    reasoning_tokens="""completion_tokens_details.reasoning_tokens output_tokens_details.reasoning_tokens
        output_token_details.reasoning output_token_details.priority_reasoning output_token_details.flex_reasoning
        thoughts_token_count""",
    input_audio_tokens="prompt_tokens_details.audio_tokens input_tokens_details.audio_tokens input_token_details.audio",
    output_audio_tokens="""completion_tokens_details.audio_tokens output_tokens_details.audio_tokens
        output_token_details.audio""",
)
_read_response_paths = build_path_reader(
    response_id="id", response_model="model model_name model_version", service_tier="service_tier"
)


def parse_json_or_text(text: str) -> Any:
    """Return the JSON value of `text`, or `text` itself if it is not valid JSON."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return text


def get_nested(document: Any, *path: str | int) -> Any:
    """Return the value at `path` in `document`, or None if there is none."""
    try:
        for segment in path:
            document = document[segment]
    except LookupError, TypeError:
        return None
    return document


def select_numbers(values: Any) -> dict[str, float]:
    return {name: value for name, value in values.items() if type(value) in (int, float)}


def extract_usage(document: Any) -> dict[str, float]:
    """Return the token counts in a usage object of OpenAI, Anthropic, Gemini or LangChain."""
    counts = select_numbers(_read_usage_paths(document))
    if cache_writes_by_ttl := counts.pop("cache_write_5m_tokens", 0) + counts.get("cache_write_1h_tokens", 0):
        counts["cache_write_tokens"] = max(counts.get("cache_write_tokens", 0), cache_writes_by_ttl)
    if "input_tokens" in counts and "input_tokens" in document and "cache_read_input_tokens" in document:
        # In Anthropic's usage object, input_tokens excludes cache reads and writes.
        counts["input_tokens"] += counts.get("cached_input_tokens", 0) + counts.get("cache_write_tokens", 0)
    return counts


def extract_response_fields(document: Any) -> FieldValues:
    """Return the fields of a provider response, or of the LangChain result that wraps one."""
    if (message := get_nested(document, "generations", 0, 0, "message")) is not None:
        message = get_nested(message, "kwargs") or message
        response_fields = _read_response_paths(get_nested(document, "llm_output")) | _read_response_paths(
            get_nested(message, "response_metadata")
        )
        return response_fields | extract_usage(get_nested(message, "usage_metadata"))
    usage = get_nested(document, "usage") or get_nested(document, "usage_metadata")
    # Without usage, `document` may be model output, whose `id` and `model` do not describe the call.
    return _read_response_paths(document) | extract_usage(usage) if type(usage) is dict else {}


def extract_metadata(document: Any) -> FieldValues:
    return {name: document[name] for name in METADATA_NAMES if name in document} if type(document) is dict else {}


def unwrap_arguments(value: Any) -> Any:
    """Return tool arguments without the wrapper that a decorator or a callback handler added."""
    if type(value) is not dict:
        return value
    if "input_str" in value and "kwargs" in value:
        return value.get("inputs") or parse_repr(value["input_str"])
    if value.keys() == {"args", "kwargs"} and type(value["kwargs"]) is dict:
        return {"args": value["args"], **value["kwargs"]} if value["args"] else value["kwargs"]
    return value


def unwrap_call_arguments(value: Any) -> Any:
    """Return the arguments in a decorator's `args` and `kwargs` wrapper, unless the call used both kinds."""
    if not isinstance(value, dict) or value.keys() != {"args", "kwargs"} or (value["args"] and value["kwargs"]):
        return value
    positional = to_list(value["args"])
    return positional[0] if len(positional) == 1 else positional or value["kwargs"]
