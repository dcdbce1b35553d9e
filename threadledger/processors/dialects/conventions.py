"""The OpenTelemetry GenAI conventions, including deprecated attribute names. Most other dialects extend this one."""

import re
from typing import Any

import polars as pl

from threadledger.processors.dialects.base import (
    CHAT,
    COMPLETE,
    EMBED,
    RETRIEVAL,
    ContentFields,
    Dialect,
    FieldValues,
    JsonExtractor,
    PromptKeys,
    replace_field,
)
from threadledger.processors.dialects.fields import COUNT_FIELDS
from threadledger.processors.dialects.payloads import get_nested, select_numbers
from threadledger.processors.dialects.values import Attributes, get_first, select_by_prefix


def _build_usage_keys(suffixes: str) -> list[str]:
    return [f"gen_ai.usage.{suffix}" for suffix in suffixes.split()]


_ARGUMENTS_KEY = "gen_ai.tool.call.arguments"
_KEYS_BY_FIELD = {
    "thread": ["gen_ai.conversation.id", "session.id", "gen_ai.session.id", "gen_ai.thread.id"],
    "user": ["user.id", "enduser.id", "enduser.pseudo.id", "gen_ai.user.id", "gen_ai.request.user"],
    "agent": ["gen_ai.agent.name"],
    "agent_version": ["gen_ai.agent.version"],
    "workflow": ["gen_ai.workflow.name"],
    "workflow_version": ["gen_ai.workflow.version"],
    "operation": ["gen_ai.operation.name"],
    "provider": ["gen_ai.provider.name", "gen_ai.system"],
    "request_model": ["gen_ai.request.model"],
    "response_model": ["gen_ai.response.model"],
    "response_id": ["gen_ai.response.id"],
    "service_tier": [
        f"{prefix}{side}.service_tier"
        for side in ("response", "request")
        for prefix in ("openai.", "gen_ai.openai.", "anthropic.", "gen_ai.")
    ],
    "cost": _build_usage_keys("cost.amount cost"),
    "tool": ["gen_ai.tool.name"],
    "tool_call_id": ["gen_ai.tool.call.id"],
    "error_type": ["error.type"],
    "input_tokens": _build_usage_keys("input_tokens prompt_tokens"),
    "output_tokens": _build_usage_keys("output_tokens completion_tokens"),
    "total_tokens": _build_usage_keys("total_tokens"),
    "cached_input_tokens": _build_usage_keys(
        "cache_read.input_tokens cache_read_input_tokens cache_read_tokens cached_tokens cached_input_tokens"
        " input_tokens.cached input_tokens.cache_read"
    ),
    "cache_write_tokens": _build_usage_keys(
        "cache_write.input_tokens cache_creation.input_tokens cache_write_input_tokens cache_creation_input_tokens"
        " cache_write_tokens cache_creation_tokens input_tokens.cache_write"
    ),
    "cache_write_1h_tokens": ["anthropic.usage.cache_creation.ephemeral_1h_input_tokens"],
    "reasoning_tokens": _build_usage_keys("reasoning.output_tokens reasoning_tokens output_tokens.reasoning"),
    "input_audio_tokens": _build_usage_keys("audio.input_tokens input_audio_tokens"),
    "output_audio_tokens": _build_usage_keys("audio.output_tokens output_audio_tokens"),
}
_MODEL_CALL_FIELDS = (*COUNT_FIELDS, "operation", "provider", "request_model", "response_model", "response_id")
_FIELD_BY_EVENT_KEY = {key: name for name in _MODEL_CALL_FIELDS for key in _KEYS_BY_FIELD[name]}
_EXCEPTION_CLASS_PATTERN = re.compile(r"\(?((?:[A-Z]\w{0,60})?(?:Error|Exception|Interrupt)|ParentCommand)[(:]")


def _extract_event_usage(events: Any) -> FieldValues:
    """Sum the usage of the responses in `events`.

    Usage within one response is cumulative, so its last event is used.
    """
    responses: dict[str, dict[str, Any]] = {}
    for event in events:
        field_values = {
            _FIELD_BY_EVENT_KEY[key]: value for key, value in event["attributes"].items() if key in _FIELD_BY_EVENT_KEY
        }
        if not field_values.keys().isdisjoint(COUNT_FIELDS):
            responses.setdefault(str(field_values.get("response_id")), {}).update(field_values)
    if len(responses) <= 1:
        return next(iter(responses.values()), {})
    totals = {
        name: sum(select_numbers(response).get(name, 0) for response in responses.values()) for name in COUNT_FIELDS
    }
    return {name: value for response in responses.values() for name, value in response.items()} | totals


def _parse_error_type(message: Any) -> FieldValues:
    """Extract only the exception class name from `message`, because the remaining text is erasable content."""
    match = _EXCEPTION_CLASS_PATTERN.match(message) if isinstance(message, str) else None
    return {"error_type": match[1]} if match else {}


def _extract_exception_type(events: Any) -> FieldValues:
    attributes = get_nested([event["attributes"] for event in events if event["name"] == "exception"], -1) or {}
    exception_type = attributes.get("exception.type")
    # LangSmith wraps every error in a generic Exception whose message is the repr of the original.
    return (exception_type in (None, "Exception") and _parse_error_type(attributes.get("exception.message"))) or {
        "error_type": exception_type
    }


_currency = pl.col("gen_ai.usage.cost.currency").str.to_uppercase()


def _read_content(attributes: Attributes) -> ContentFields:
    record_id = attributes.get("gen_ai.memory.record.id")
    return {
        "input": attributes.get("gen_ai.input.messages"),
        "output": attributes.get("gen_ai.output.messages"),
        "system": attributes.get("gen_ai.system_instructions"),
        "tools": attributes.get("gen_ai.tool.definitions"),
        "arguments": attributes.get(_ARGUMENTS_KEY),
        "result": attributes.get("gen_ai.tool.call.result"),
        "query": get_first(attributes, "gen_ai.retrieval.query.text", "gen_ai.memory.query.text"),
        "documents": attributes.get("gen_ai.retrieval.documents"),
        "memories": attributes.get("gen_ai.memory.records") or ([{"id": record_id}] if record_id else None),
        "parameters": select_by_prefix(attributes, "gen_ai.request."),
    }


DIALECT = Dialect(
    keys=_KEYS_BY_FIELD,
    operations={
        "gen_ai.operation.name": {
            **dict.fromkeys(("chat.completions", "chat_completion", "responses"), CHAT),
            **dict.fromkeys(("completion", "completions"), COMPLETE),
            **dict.fromkeys(("embedding", "embed"), EMBED),
            "retrieve": RETRIEVAL,
        }
    },
    extractors=[
        JsonExtractor("@events", _extract_exception_type, containing='"exception"'),
        JsonExtractor("@events", _extract_event_usage, containing='"gen_ai.usage.'),
        JsonExtractor("@status.message", _parse_error_type),
    ],
    trigger_keys=["gen_ai.usage.cost.currency"],
    corrections=[replace_field("cost", "", when=~_currency.is_in(["", "USD"]))],
    argument_keys=[_ARGUMENTS_KEY],
    envelope_patterns=[
        *("gen_ai.usage.*", "gen_ai.aggregated_usage.*", "gen_ai.response.finish_reasons", "gen_ai.output.type"),
        *("gen_ai.request.temperature", "gen_ai.request.top_?", "gen_ai.request.max_tokens", "gen_ai.request.seed"),
        *("gen_ai.request.*_penalty", "gen_ai.request.encoding_formats", "gen_ai.request.reasoning_effort"),
        *("gen_ai.agent.id", "gen_ai.tool.type", "gen_ai.prompt.name", "gen_ai.prompt.version"),
        *("gen_ai.data_source.id", "gen_ai.evaluation.name", "gen_ai.evaluation.score.*", "*.system_fingerprint"),
        *("server.address", "http.request.method", "http.route", "url.scheme", "db.system.name", "rpc.system"),
        *("service.name", "service.version", "deployment.environment", "deployment.environment.name"),
    ],
    personal_patterns=[
        *("user.*", "enduser.*", "gen_ai.user.*", "client.address", "*.user_id", "*.userId", "user_id"),
        # Some SDKs put these on the resource by default, and a command line can hold the whole prompt.
        *("process.command_args", "process.command_line", "process.owner"),
    ],
    provider_aliases={
        "az.ai.openai": "azure.ai.openai",
        "az.ai.inference": "azure.ai.inference",
        "gemini": "gcp.gemini",
        "vertex_ai": "gcp.vertex_ai",
    },
    content_reader=_read_content,
    content_event_names=["gen_ai.client.inference.operation.details"],
    prompt_keys=PromptKeys("gen_ai.prompt.name", "gen_ai.prompt.version", priority=3),
)
