"""OpenInference, for any framework: LangChain, CrewAI, OpenAI Agents, the provider SDKs."""

import polars as pl

from threadledger.processors.dialects import payloads
from threadledger.processors.dialects.base import (
    AGENT,
    CHAT,
    EMBED,
    RETRIEVAL,
    TOOL,
    ContentFields,
    Dialect,
    JsonExtractor,
    PromptKeys,
    build_path_reader,
    replace_field,
)
from threadledger.processors.dialects.values import Attributes, unflatten_list

_INPUT_KEY = "input.value"
_OUTPUT_KEY = "output.value"
_TOOL_NAME_KEY = "tool.name"
KIND_KEY = "openinference.span.kind"
_is_agent, _has_tool = pl.col(KIND_KEY) == "AGENT", pl.col("tool") != ""


def _read_content(attributes: Attributes) -> ContentFields:
    if KIND_KEY not in attributes and _INPUT_KEY not in attributes:
        return {}
    # On a chain span, the flattened messages contain only the first message of `input.value`.
    flattened = attributes if attributes.get(KIND_KEY) == "LLM" else {}
    # A long history exceeds the SDK's limit of 128 attributes, so some flattened messages are dropped.
    complete_input = attributes.get(_INPUT_KEY) if "@dropped" in attributes else None
    return {
        "input": complete_input or unflatten_list(flattened, "llm.input_messages") or attributes.get(_INPUT_KEY),
        "output": unflatten_list(flattened, "llm.output_messages") or attributes.get(_OUTPUT_KEY),
        "tools": unflatten_list(attributes, "llm.tools"),
        "documents": unflatten_list(attributes, "retrieval.documents")
        or unflatten_list(attributes, "reranker.output_documents"),
        "query": attributes.get("reranker.query"),
        "parameters": attributes.get("llm.invocation_parameters"),
    }


DIALECT = Dialect(
    keys={
        "agent": ["agent.name"],
        "provider": ["llm.provider", "llm.system"],
        "response_model": ["llm.model_name", "embedding.model_name"],
        "cost": ["llm.cost.total"],
        "tool": [_TOOL_NAME_KEY],
        "tool_call_id": ["tool.id", "tool_call.id"],
        "input_tokens": ["llm.token_count.prompt"],
        "output_tokens": ["llm.token_count.completion"],
        "total_tokens": ["llm.token_count.total"],
        "cached_input_tokens": ["llm.token_count.prompt_details.cache_read"],
        "cache_write_tokens": ["llm.token_count.prompt_details.cache_write"],
        "reasoning_tokens": ["llm.token_count.completion_details.reasoning"],
        "input_audio_tokens": ["llm.token_count.prompt_details.audio"],
        "output_audio_tokens": ["llm.token_count.completion_details.audio"],
    },
    operations={
        KIND_KEY: {"LLM": CHAT, "EMBEDDING": EMBED, "TOOL": TOOL, "AGENT": AGENT, "RETRIEVER": RETRIEVAL},
    },
    extractors=[
        JsonExtractor("metadata", payloads.extract_metadata),
        JsonExtractor(_OUTPUT_KEY, payloads.extract_response_fields, where=(KIND_KEY, ["LLM"])),
        JsonExtractor(
            _OUTPUT_KEY,
            build_path_reader(tool_call_id="data.tool_call_id"),
            where=(KIND_KEY, ["TOOL"]),
            containing="tool_call_id",
        ),
    ],
    trigger_keys=[KIND_KEY],
    corrections=[
        # The LangChain instrumentation sets the kind AGENT on every run with "agent" in its name, including tools.
        replace_field("operation", TOOL, when=_is_agent & _has_tool),
        replace_field(
            "operation",
            "handoff",
            when=(pl.col(KIND_KEY) == "TOOL") & ~_has_tool & pl.col("name").str.contains("^handoff"),
        ),
        replace_field("agent", pl.col("graph.node.id"), when=_is_agent & (pl.col("agent") == "")),
    ],
    argument_keys=[_INPUT_KEY],
    envelope_patterns=["llm.finish_reason", "llm.prompt_template.version", "*put.mime_type", "graph.node.*"],
    tool_marker_keys=[_TOOL_NAME_KEY],
    content_reader=_read_content,
    prompt_keys=PromptKeys("prompt.id", "llm.prompt_template.version"),
)
