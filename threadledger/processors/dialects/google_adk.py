"""Google's Agent Development Kit, versions 1 and 2."""

from typing import Any

import polars as pl

from threadledger.processors.dialects import payloads
from threadledger.processors.dialects.base import GENERATE, ContentFields, Dialect, JsonExtractor, replace_field
from threadledger.processors.dialects.values import Attributes, to_dict

SCOPE = "gcp.vertex.agent"
_RESPONSE_KEY = "gcp.vertex.agent.llm_response"
_ARGUMENTS_KEY = "gcp.vertex.agent.tool_call_args"

_is_adk = pl.col("scope") == SCOPE
_name, _model = pl.col("name"), pl.col("request_model")
_is_native_model = _model.str.contains("^(gemini-|gemma|claude|projects/|models/|publishers/|tunedModels/)")
_reasoning_tokens = pl.col("reasoning_tokens")
# Version 2 adds reasoning tokens to the output count, although LiteLlm's count already includes them.
_is_reasoning_double_counted = (
    _is_adk
    & ~_is_native_model
    & (pl.col("gen_ai.usage.reasoning.output_tokens") != "")
    & (pl.col("output_tokens") >= 2 * _reasoning_tokens)
)


def _read_content(attributes: Attributes) -> ContentFields:
    def read_object(key: str) -> dict[str, Any] | None:
        # ADK writes `{}` for a missing value, and for every value when content capture is disabled.
        return to_dict(attributes.get(key)) or None

    request = read_object("gcp.vertex.agent.llm_request")
    config = to_dict(to_dict(request).get("config"))
    return {
        "input": request,
        "output": read_object(_RESPONSE_KEY),
        "system": config.get("system_instruction"),
        "tools": config.get("tools"),
        "arguments": read_object(_ARGUMENTS_KEY),
        "result": read_object("gcp.vertex.agent.tool_response"),
    }


DIALECT = Dialect(
    keys={
        "thread": ["gcp.vertex.agent.session_id"],
        "reasoning_tokens": ["gen_ai.usage.experimental.reasoning_tokens"],
    },
    extractors=[JsonExtractor(_RESPONSE_KEY, payloads.extract_response_fields, containing="usage_metadata")],
    trigger_keys=[f"scope:{SCOPE}"],
    corrections=[
        replace_field("operation", GENERATE, when=_is_adk & (_name == "call_llm")),
        replace_field("operation", "merge_tool_results", when=_is_adk & (_name == "execute_tool (merged)"))
        | replace_field("output_tokens", pl.col("output_tokens") - _reasoning_tokens, when=_is_reasoning_double_counted)
        # Version 1 reports the provider "gemini" for every model.
        | replace_field(
            "provider",
            _model.str.extract("^([^/]+)/").fill_null(""),
            when=_is_adk & ~_is_native_model & _model.str.contains("/"),
        ),
    ],
    argument_keys=[_ARGUMENTS_KEY],
    envelope_patterns=["gcp.vertex.agent.invocation_id", "gcp.vertex.agent.event_id"],
    provider_aliases={SCOPE: ""},
    content_reader=_read_content,
    quoted_reply_prefixes=["For context:"],
)
