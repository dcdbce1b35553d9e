"""OpenLLMetry and the Traceloop SDK."""

import polars as pl

from threadledger.processors.dialects.base import (
    AGENT,
    CHAT,
    COMPLETE,
    EMBED,
    TOOL,
    WORKFLOW,
    ContentFields,
    ContentPrecedence,
    Dialect,
    PromptKeys,
    replace_field,
)
from threadledger.processors.dialects.payloads import unwrap_call_arguments
from threadledger.processors.dialects.values import Attributes, get_first, parse_container

_INPUT_KEY = "traceloop.entity.input"
KIND_KEY = "traceloop.span.kind"
_entity_name = pl.col("traceloop.entity.name")


def _read_content(attributes: Attributes) -> ContentFields:
    """Unwrap the input and output, which the decorators and the LangChain handler wrap, also under standard keys."""
    inputs = parse_container(attributes.get(_INPUT_KEY))
    outputs = parse_container(attributes.get("traceloop.entity.output"))
    if isinstance(inputs, dict) and "kwargs" in inputs:
        inputs = (
            unwrap_call_arguments(inputs) if "args" in inputs else get_first(inputs, "inputs", "input_str", "query")
        )
    if isinstance(outputs, dict) and "kwargs" in outputs:
        outputs = get_first(outputs, "output", "outputs", "documents")
    if attributes.get(KIND_KEY) == "tool":
        return {"arguments": inputs, "result": outputs}
    return {} if "gen_ai.input.messages" in attributes else {"input": inputs, "output": outputs}


DIALECT = Dialect(
    keys={
        "workflow": ["traceloop.workflow.name"],
        "total_tokens": ["llm.usage.total_tokens"],
        "reasoning_tokens": ["llm.usage.reasoning_tokens"],
    },
    operations={
        KIND_KEY: {"agent": AGENT, "workflow": WORKFLOW, "tool": TOOL},
        "llm.request.type": {"chat": CHAT, "completion": COMPLETE, "embedding": EMBED},
    },
    metadata_prefixes=["traceloop.association.properties."],
    trigger_keys=[KIND_KEY],
    corrections=[
        replace_field("tool", _entity_name, when=(pl.col(KIND_KEY) == "tool") & (pl.col("tool") == ""))
        | replace_field("agent", _entity_name, when=(pl.col(KIND_KEY) == "agent") & (pl.col("agent") == "")),
        replace_field(
            "workflow_version",
            pl.col("traceloop.entity.version"),
            when=(pl.col(KIND_KEY) == "workflow") & (pl.col("workflow_version") == ""),
        ),
    ],
    argument_keys=[_INPUT_KEY],
    envelope_patterns=[
        "traceloop.entity.path",
        "traceloop.prompt.key",
        "traceloop.prompt.version*",
        "gen_ai.task.status",
    ],
    content_reader=_read_content,
    content_precedence=ContentPrecedence.OVERRIDE,
    prompt_keys=PromptKeys("traceloop.prompt.key", "traceloop.prompt.version", priority=1),
)
