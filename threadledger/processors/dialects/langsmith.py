"""LangSmith's OpenTelemetry exporter."""

import polars as pl

from threadledger.processors.dialects import payloads
from threadledger.processors.dialects.base import (
    CHAT,
    EMBED,
    RETRIEVAL,
    TOOL,
    Dialect,
    JsonExtractor,
    PromptKeys,
    replace_field,
)
from threadledger.processors.dialects.legacy_conventions import COMPLETION_KEY, PROMPT_KEY
from threadledger.processors.dialects.values import Attributes, parse_container

KIND_KEY = "langsmith.span.kind"


def _unwrap_completion(attributes: Attributes) -> Attributes:
    """Parse the completion, and remove the `output` wrapper that LangSmith adds to a value that is not a dict."""
    if KIND_KEY not in attributes:
        return attributes
    completion = parse_container(attributes.get(COMPLETION_KEY))
    if isinstance(completion, dict) and completion.keys() == {"output"}:
        completion = completion["output"]
    return {**attributes, COMPLETION_KEY: completion}


DIALECT = Dialect(
    operations={KIND_KEY: {"llm": CHAT, "tool": TOOL, "embedding": EMBED}},
    metadata_prefixes=["langsmith.metadata."],
    extractors=[
        JsonExtractor("langsmith.metadata.usage_metadata", payloads.extract_usage),
        JsonExtractor(COMPLETION_KEY, payloads.extract_response_fields, where=(KIND_KEY, ["llm"])),
    ],
    trigger_keys=[KIND_KEY],
    corrections=[
        # LangSmith reports the operation "embeddings" for a retriever and "chat" for a prompt template.
        replace_field("operation", RETRIEVAL, when=pl.col(KIND_KEY) == "retriever"),
        replace_field("operation", "chain", when=pl.col(KIND_KEY) == "prompt"),
        # LangSmith infers gen_ai.system from the model name, so ls_provider is more reliable.
        replace_field(
            "provider",
            pl.col("langsmith.metadata.ls_provider"),
            when=pl.col("langsmith.metadata.ls_provider") != "",
        ),
    ],
    argument_keys=[PROMPT_KEY],
    envelope_patterns=["langsmith.trace.session_name", "langsmith.metadata.revision_id"],
    content_preprocessor=_unwrap_completion,
    prompt_keys=PromptKeys("langsmith.metadata.lc_hub_repo", "langsmith.metadata.lc_hub_commit_hash"),
)
