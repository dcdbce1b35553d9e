import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from threadledger.processors.content.span_content import ContentParser, SpanData

ARGUMENTS = {"city": "Zürich"}
USER_MESSAGE = {"role": "user", "parts": [{"type": "text", "content": "Weather?"}]}
CALL_MESSAGE = {
    "role": "assistant",
    "parts": [{"type": "tool_call", "id": "c1", "name": "weather", "arguments": ARGUMENTS}],
}
RESULT_MESSAGE = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "rain"}]}
OPENAI_CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}


def build_langchain_message(kind, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "messages", kind], "kwargs": fields}


MESSAGES_BY_FORMAT = {
    "conventions": [USER_MESSAGE, CALL_MESSAGE, RESULT_MESSAGE],
    "openai chat": [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": None, "tool_calls": [OPENAI_CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "rain"},
    ],
    "openai responses": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        {"type": "function_call", "id": "fc1", "call_id": "c1", "name": "weather", "arguments": json.dumps(ARGUMENTS)},
        {"type": "function_call_output", "call_id": "c1", "output": "rain"},
    ],
    "anthropic": [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "weather", "input": ARGUMENTS}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "rain"}]},
    ],
    "gemini": [
        {"role": "user", "parts": [{"text": "Weather?", "function_call": None}]},
        {"role": "model", "parts": [{"functionCall": {"id": "c1", "name": "weather", "args": ARGUMENTS}}]},
        {"role": "user", "parts": [{"function_response": {"id": "c1", "response": "rain"}}]},
    ],
    "bedrock": [
        {"role": "user", "content": [{"text": "Weather?"}]},
        {"role": "assistant", "content": [{"toolUse": {"toolUseId": "c1", "name": "weather", "input": ARGUMENTS}}]},
        {"role": "user", "content": [{"toolResult": {"toolUseId": "c1", "content": [{"text": "rain"}]}}]},
    ],
    "langchain": [
        build_langchain_message("HumanMessage", content="Weather?"),
        build_langchain_message(
            "AIMessageChunk", content="", tool_calls=[{"id": "c1", "name": "weather", "args": ARGUMENTS}]
        ),
        {"type": "tool", "data": {"content": "rain", "tool_call_id": "c1", "id": "message-3"}},
    ],
}
INPUT_KEYS = ["gen_ai.input.messages", "gen_ai.prompt", "input.value", "langfuse.observation.input"]


def parse_content(attributes, operation="chat", events=()):
    return ContentParser(operation, [SpanData(attributes, events)]).to_model()


@pytest.mark.parametrize("input_key", INPUT_KEYS)
@pytest.mark.parametrize("format_name", MESSAGES_BY_FORMAT)
def test_message_formats_parse_identically(format_name, input_key):
    for value in (
        MESSAGES_BY_FORMAT[format_name],
        json.dumps(MESSAGES_BY_FORMAT[format_name]),
        json.dumps({"messages": MESSAGES_BY_FORMAT[format_name]}),
    ):
        assert parse_content({input_key: value}).input_messages == [USER_MESSAGE, CALL_MESSAGE, RESULT_MESSAGE]


def test_flattened_messages_sort_numerically():
    attributes = {f"gen_ai.prompt.{index}.content": str(index) for index in (10, 2, 1)}
    attributes |= {"gen_ai.prompt.0.role": "system", "gen_ai.prompt.0.content": "Be brief.", "gen_ai.prompt.name": "p"}
    attributes |= {f"gen_ai.completion.0.tool_calls.0.{key}": value for key, value in CALL_MESSAGE["parts"][0].items()}
    content = parse_content(attributes)
    assert [message["parts"][0]["content"] for message in content.input_messages] == ["1", "2", "10"]
    assert content.system_instructions == [{"type": "text", "content": "Be brief."}]
    assert content.output_messages == [CALL_MESSAGE]


def test_dropped_attributes_fall_back_to_input_value():
    attributes = {
        "openinference.span.kind": "LLM",
        "llm.input_messages.0.message.content": "Weather?",
        "input.value": json.dumps({"messages": MESSAGES_BY_FORMAT["openai chat"]}),
        "@dropped": {"attributes": 5},
    }
    assert parse_content(attributes).input_messages == [USER_MESSAGE, CALL_MESSAGE, RESULT_MESSAGE]


@pytest.mark.parametrize("reply", ['{"answer": 4}', "[1, 2]", '{"output": "x"}', '[{"a": 1}]', "[see above"])
def test_json_reply_stays_text(reply):
    assert parse_content({"gen_ai.completion": reply}).output_messages[0]["parts"] == [
        {"type": "text", "content": reply}
    ]


def test_truncated_messages_parse_partially():
    content = parse_content({"gen_ai.input.messages": json.dumps([USER_MESSAGE, CALL_MESSAGE, RESULT_MESSAGE])[:-60]})
    assert content.truncated
    assert content.input_messages[:2] == [USER_MESSAGE, CALL_MESSAGE]


def test_lone_surrogate_is_replaced():
    content = parse_content({"gen_ai.input.messages": json.dumps([{"role": "user", "content": "😀 \\ud83d \ud83d"}])})
    assert content.input_messages[0]["parts"][0]["content"] == "😀 \\ud83d \ufffd"


def test_images_become_blob_and_uri_parts():
    images = [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
        {"inline_data": {"mime_type": "image/png", "data": "AAAA"}},
        {"message_content": {"type": "image", "image": {"image": {"url": "https://example.com/a.png"}}}},
    ]
    blob = {"type": "blob", "content": "AAAA", "modality": "image", "mime_type": "image/png"}
    uri = {"type": "uri", "uri": "https://example.com/a.png", "modality": "image"}
    content = parse_content({"gen_ai.prompt": [{"role": "user", "content": images}]})
    assert content.input_messages[0]["parts"] == [blob, blob, blob, uri]


@pytest.mark.parametrize(
    "attributes",
    [
        {"gen_ai.retrieval.documents": '[{"id": "d1", "content": "text"}]', "gen_ai.retrieval.query.text": "q"},
        {
            "retrieval.documents.0.document.id": "d1",
            "retrieval.documents.0.document.content": "text",
            "input.value": "q",
        },
        {
            "gen_ai.completion": '{"documents": [{"id": "d1", "page_content": "text"}]}',
            "gen_ai.prompt": '{"query": "q"}',
        },
    ],
)
def test_retrieval_has_query_and_documents(attributes):
    content = parse_content(attributes, "retrieval")
    assert (content.query, [(document.id, document.content) for document in content.documents]) == (
        "q",
        [("d1", "text")],
    )


JSON_KEYS = "role parts content type text message messages kwargs lc id data tool_calls function args name image source"
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.sampled_from(["", "x", "tool", "text", "image", "tool_call"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(JSON_KEYS.split()), inner, max_size=4),
    max_leaves=12,
)
CONTENT_KEYS = [
    *INPUT_KEYS,
    *("gen_ai.output.messages", "gen_ai.system_instructions", "gen_ai.tool.definitions", "gen_ai.tool.call.result"),
    *("gen_ai.retrieval.documents", "gen_ai.prompt.0", "gen_ai.prompt.0.role", "traceloop.entity.input", "@body"),
    *("ai.operationId", "ai.response.toolCalls", "gcp.vertex.agent.llm_request", "pydantic_ai.all_messages"),
]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.dictionaries(st.sampled_from(CONTENT_KEYS), VALUES | VALUES.map(json.dumps), max_size=4),
    st.sampled_from(["chat", "execute_tool", "retrieval", "invoke_agent", ""]),
    st.sampled_from(["gen_ai.choice", "gen_ai.tool.message"]),
)
def test_arbitrary_attributes_give_valid_content(attributes, operation, event):
    content = parse_content(attributes, operation, [(event, attributes)])
    assert type(content).model_validate_json(content.model_dump_json()) == content
