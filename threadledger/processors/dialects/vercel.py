"""The Vercel AI SDK: `ai.*` up to version 6, the conventions plus `ai.settings.context.*` from 7."""

import polars as pl

from threadledger.processors.dialects.base import (
    AGENT,
    CHAT,
    EMBED,
    TOOL,
    ContentFields,
    Dialect,
    JsonExtractor,
    build_path_reader,
)
from threadledger.processors.dialects.values import Attributes, get_first

_ARGUMENT_KEYS = ("ai.toolCall.args", "ai.toolCall.input")
_REPLY_KEYS = ("ai.response.text", "ai.response.object")
_TOOL_CALLS_KEY = "ai.response.toolCalls"
_FINISH_REASON_KEY = "ai.response.finishReason"
KIND_KEY = "ai.operationId"
_MODEL_CALL_BY_FUNCTION = {
    "generateText": "doGenerate",
    "streamText": "doStream",
    "generateObject": "doGenerate",
    "streamObject": "doStream",
}
_API_SUFFIX_PATTERN = r"\.(chat|completion|responses|messages|embedding|generative-ai)$"


def _read_content(attributes: Attributes) -> ContentFields:
    if KIND_KEY not in attributes:
        return {}
    reasoning = {"type": "reasoning", "text": attributes.get("ai.response.reasoning")}
    reply = {
        "role": "assistant",
        "content": [reasoning, get_first(attributes, *_REPLY_KEYS)],
        "tool_calls": attributes.get(_TOOL_CALLS_KEY),
        "finish_reason": attributes.get(_FINISH_REASON_KEY),
    }
    has_reply = any(key in attributes for key in (*_REPLY_KEYS, _TOOL_CALLS_KEY))
    return {
        "input": get_first(attributes, "ai.prompt.messages", "ai.prompt"),
        "output": [reply] if has_reply else None,
        "tools": attributes.get("ai.prompt.tools"),
        "arguments": get_first(attributes, *_ARGUMENT_KEYS),
        "result": get_first(attributes, "ai.toolCall.result", "ai.toolCall.output"),
    }


DIALECT = Dialect(
    keys={
        "agent": ["ai.telemetry.functionId"],
        "provider": ["ai.model.provider"],
        "request_model": ["ai.model.id"],
        "response_model": ["ai.response.model"],
        "response_id": ["ai.response.id"],
        "tool": ["ai.toolCall.name"],
        "tool_call_id": ["ai.toolCall.id"],
        "input_tokens": ["ai.usage.inputTokens", "ai.usage.promptTokens", "ai.usage.tokens"],
        "output_tokens": ["ai.usage.outputTokens", "ai.usage.completionTokens"],
        "total_tokens": ["ai.usage.totalTokens"],
        "cached_input_tokens": ["ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens"],
        "cache_write_tokens": ["ai.usage.inputTokenDetails.cacheWriteTokens"],
        "reasoning_tokens": ["ai.usage.outputTokenDetails.reasoningTokens", "ai.usage.reasoningTokens"],
    },
    operations={
        KIND_KEY: {
            **{f"ai.{function}": AGENT for function in _MODEL_CALL_BY_FUNCTION},
            **{f"ai.{function}.{call}": CHAT for function, call in _MODEL_CALL_BY_FUNCTION.items()},
            **dict.fromkeys(("ai.embed", "ai.embedMany"), "embed_values"),
            **dict.fromkeys(("ai.embed.doEmbed", "ai.embedMany.doEmbed"), EMBED),
            "ai.toolCall": TOOL,
        }
    },
    metadata_prefixes=["ai.telemetry.metadata.", "ai.settings.context."],
    extractors=[
        JsonExtractor(
            "ai.response.providerMetadata",
            build_path_reader(
                cache_write_1h_tokens="anthropic.usage.cache_creation.ephemeral_1h_input_tokens",
                service_tier="openai.serviceTier anthropic.usage.service_tier",
            ),
            where=(KIND_KEY, [f"ai.{function}.{call}" for function, call in _MODEL_CALL_BY_FUNCTION.items()]),
        )
    ],
    trigger_keys=[KIND_KEY],
    corrections=[{"provider": pl.col("provider").str.replace(_API_SUFFIX_PATTERN, "")}],
    argument_keys=_ARGUMENT_KEYS,
    envelope_patterns=[_FINISH_REASON_KEY],
    content_reader=_read_content,
)
