"""Sender attribute variants that the recordings do not cover."""

import json

import pytest

from tests.support.derived_spans import derive_span

OPERATION, INPUT, OUTPUT = "gen_ai.operation.name", "gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"
REASONING, MODEL = "gen_ai.usage.reasoning.output_tokens", "gen_ai.request.model"
ANTHROPIC_REPLY = {
    "id": "msg_1",
    "usage": {
        **{"input_tokens": 500, "output_tokens": 5, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 30},
        "cache_creation": {"ephemeral_1h_input_tokens": 12, "ephemeral_5m_input_tokens": 18},
    },
}
GEMINI_USAGE = {
    "prompt_token_count": 9,
    "candidates_token_count": 50,
    "thoughts_token_count": 20,
    "total_token_count": 79,
}


def build_langfuse_attributes(**buckets):
    return {"langfuse.observation.type": "generation", "langfuse.observation.usage_details": json.dumps(buckets)}


CASES = {
    "old conventions": (
        {"gen_ai.system": "az.ai.openai", MODEL: "m", "gen_ai.usage.prompt_tokens": 7},
        {"operation": "chat", "provider": "azure.ai.openai", "input_tokens": 7, "model_calls": 1},
    ),
    "old OpenLLMetry": (
        {"llm.request.type": "embedding", "gen_ai.system": "OpenAI", "llm.usage.total_tokens": 8},
        {"operation": "embeddings", "provider": "openai", "input_tokens": 8},
    ),
    "a LangSmith retriever": (
        {"langsmith.span.kind": "retriever", OPERATION: "embeddings"},
        {"operation": "retrieval", "model_calls": 0},
    ),
    "a LangSmith prompt template": ({"langsmith.span.kind": "prompt", OPERATION: "chat"}, {"model_calls": 0}),
    "an OpenInference tool with agent in its name": (
        {"openinference.span.kind": "AGENT", "tool.name": "refund_agent"},
        {"operation": "execute_tool", "tool": "refund_agent", "tool_calls": 1},
    ),
    "Anthropic usage inside a reply": (
        {"openinference.span.kind": "LLM", "output.value": json.dumps(ANTHROPIC_REPLY)},
        {"input_tokens": 550, "cached_input_tokens": 20, "cache_write_1h_tokens": 12, "response_id": "msg_1"},
    ),
    "a model's structured output": (
        {"openinference.span.kind": "LLM", "output.value": '{"id": "patient-7", "model": "Fiesta"}'},
        {"response_id": "", "model": ""},
    ),
    "a truncated reply": (
        {"openinference.span.kind": "LLM", "output.value": '{"id": "r", "usa', "llm.token_count.prompt": 3},
        {"input_tokens": 3},
    ),
    "Langfuse buckets that exclude each other": (
        build_langfuse_attributes(input=500, output=50, input_cache_read=20, output_reasoning=5),
        {"input_tokens": 520, "cached_input_tokens": 20, "output_tokens": 55, "reasoning_tokens": 5},
    ),
    "Langfuse buckets that overlap": (
        build_langfuse_attributes(input=500, output=50, total=550, input_cache_read=20),
        {"input_tokens": 500, "cached_input_tokens": 20},
    ),
    "Langfuse with Anthropic's names": (
        build_langfuse_attributes(input=500, output=5, cache_read_input_tokens=20, input_cache_creation_1h=30),
        {"input_tokens": 550, "cache_write_tokens": 30, "cache_write_1h_tokens": 30},
    ),
    "Vercel embeddings": (
        {"ai.operationId": "ai.embed.doEmbed", "ai.usage.tokens": 4, "ai.model.provider": "openai.embedding"},
        {"operation": "embeddings", "input_tokens": 4, "provider": "openai"},
    ),
}
SCOPED_CASES = {
    "ADK 2 on Gemini": (
        "gcp.vertex.agent",
        {OPERATION: "generate_content", MODEL: "gemini-2.5-pro", OUTPUT: 70, REASONING: 20},
        {"output_tokens": 70},
    ),
    "ADK 2 on LiteLlm with a bare model name": (
        "gcp.vertex.agent",
        {OPERATION: "generate_content", MODEL: "gpt-5", OUTPUT: 70, REASONING: 20},
        {"output_tokens": 50},
    ),
    "ADK 1 on Gemini": (
        "gcp.vertex.agent",
        {
            MODEL: "gemini-2.5-pro",
            INPUT: 9,
            OUTPUT: 50,
            "gcp.vertex.agent.llm_response": json.dumps({"usage_metadata": GEMINI_USAGE}),
        },
        {"output_tokens": 70, "reasoning_tokens": 20},
    ),
    "Agent Framework's previous response": (
        "agent_framework",
        {"gen_ai.conversation.id": "resp_1"},
        {"own_thread_id": ""},
    ),
    "a Strands turn with no model call": (
        "strands.telemetry.tracer",
        {OPERATION: "invoke_agent", INPUT: 900},
        {"input_tokens": 0},
    ),
    "the Anthropic SDK's one-hour cache": (
        "com.anthropic.sdk.python",
        {INPUT: 90, "anthropic.usage.cache_creation.ephemeral_1h_input_tokens": 40},
        {"cache_write_tokens": 40, "cache_write_1h_tokens": 40},
    ),
    "OpenLIT with no price": ("openlit.x", {INPUT: 1, "gen_ai.usage.cost": 0}, {"has_reported_cost": False}),
    "another sender's free call": ("x", {INPUT: 1, "gen_ai.usage.cost": 0}, {"has_reported_cost": True}),
}
ALL_CASES = {name: ("any", *case) for name, case in CASES.items()} | SCOPED_CASES


@pytest.mark.parametrize(("scope", "attributes", "expected"), ALL_CASES.values(), ids=ALL_CASES)
def test_attribute_variant_is_normalized(scope, attributes, expected):
    row = derive_span(attributes, scope=scope)
    assert {key: row[key] for key in expected} == expected


def test_mcp_client_span_counts_as_tool_call():
    row = derive_span({"mcp.method.name": "tools/call"}, name="MCP send tools/call read file")
    assert (row["tool"], row["tool_calls"]) == ("read file", 1)


def test_old_pydantic_ai_tool_span_is_counted():
    assert derive_span({"gen_ai.tool.name": "lookup"}, name="running tool", scope="pydantic-ai")["tool_calls"] == 1
