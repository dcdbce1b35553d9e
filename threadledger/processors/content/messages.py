"""Conversion of provider and framework message formats to the format of the GenAI conventions.

Senders forward their framework's messages unchanged, so the attribute key does not determine the format.
`parse_message` accepts all of them: OpenAI (chat and responses), Anthropic, Gemini, Bedrock,
Vercel AI, LangChain, OpenInference and MCP.
"""

from collections.abc import Iterable
from typing import Any, NotRequired

from typing_extensions import TypedDict

from threadledger.processors.dialects.tool_arguments import parse_repr
from threadledger.processors.dialects.values import get_first, parse_container, parse_literal, to_dict, to_list, to_text


class MessagePart(TypedDict):
    """`type` is text, reasoning, tool_call, tool_call_response, blob, uri, file, or a sender-specific value."""

    type: str
    content: NotRequired[str]
    id: NotRequired[str]
    name: NotRequired[str]
    arguments: NotRequired[Any]
    response: NotRequired[Any]
    modality: NotRequired[str]
    mime_type: NotRequired[str]
    uri: NotRequired[str]
    file_id: NotRequired[str]


class Message(TypedDict):
    role: str
    parts: list[MessagePart]
    name: NotRequired[str]
    finish_reason: NotRequired[str]


class ToolDefinition(TypedDict):
    type: str
    name: str
    description: NotRequired[str]
    parameters: NotRequired[Any]


_ROLE_ALIASES = {
    "human": "user",
    "ai": "assistant",
    "model": "assistant",
    "chatbot": "assistant",
    "developer": "system",
    "function": "tool",
}
_FINISH_REASON_ALIASES = {
    "tool_calls": "tool_call",
    "tool_use": "tool_call",
    "function_call": "tool_call",
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
}
_CALL_TYPES = {"tool_call", "tool-call", "tool_use", "function_call", "function", "custom_tool_call"}
_RESPONSE_TYPES = {
    "tool_call_response",
    "tool-result",
    "tool_result",
    "function_call_output",
    "custom_tool_call_output",
}
_TEXT_TYPES = {"text", "input_text", "output_text", "refusal", "summary_text"}
_REASONING_TYPES = {"reasoning", "thinking"}
_MEDIA_TYPES = {
    "blob",
    "uri",
    "file",
    "image",
    "image_url",
    "input_image",
    "input_audio",
    "input_file",
    "audio",
    "document",
}
# In Gemini and Bedrock, the key that contains a part determines its type.
_TYPE_BY_KEY = {
    "function_call": "tool_call",
    "functionCall": "tool_call",
    "toolUse": "tool_call",
    "function_response": "tool_call_response",
    "functionResponse": "tool_call_response",
    "toolResult": "tool_call_response",
    "inline_data": "blob",
    "inlineData": "blob",
    "file_data": "uri",
    "fileData": "uri",
    "image": "image",
}
_CALL_ID_KEYS = ("call_id", "tool_call_id", "toolCallId", "tool_use_id", "toolUseId", "id")


def parse_message(raw: Any, role: str) -> Message:
    """Normalize the message `raw`. `role` is the default for a message without a role."""
    if isinstance(raw, list) and len(raw) == 2 and raw[0] in ("user", "assistant", "system", *_ROLE_ALIASES):
        raw = {"role": raw[0], "content": raw[1]}
    if not isinstance(raw, dict):
        return {"role": role, "parts": parse_parts(raw)}
    body = _unwrap_message(raw)
    kind = to_text(body.get("type"))
    if kind in _CALL_TYPES | _RESPONSE_TYPES | _REASONING_TYPES and "role" not in body:  # an item of the Responses API
        return {"role": "tool" if kind in _RESPONSE_TYPES else "assistant", "parts": parse_parts(body)}
    raw_role = to_text(body.get("role")) or (kind if kind in ("system", "tool", *_ROLE_ALIASES) else role)
    role = _ROLE_ALIASES.get(raw_role.lower(), raw_role.lower())
    content = get_first(body, "parts", "contents", "content", "text", "refusal")
    message_parts = parse_parts(content)
    if role == "tool" and not filter_tool_responses(message_parts):
        message_parts = [_parse_tool_response({**to_dict(body.get("additional_kwargs")), **body, "response": content})]
    if not filter_tool_calls(message_parts):
        calls = to_list(parse_container(get_first(body, "tool_calls", "toolCalls", "function_call")))
        message_parts += [_parse_tool_call(to_dict(call)) for call in calls]
    if not message_parts and not body.keys() & {"role", "parts", "content"}:
        message_parts = parse_parts(to_text(body) if body else None)
    if message_parts and len(filter_tool_responses(message_parts)) == len(message_parts):
        role = "tool"  # Anthropic and Gemini send results as the user
    result: Message = {"role": role, "parts": message_parts}
    if body.get("name") and role != "tool":
        result["name"] = to_text(body["name"])
    if (
        reason := _parse_finish_reason(body)
        or _parse_finish_reason(raw)
        or _parse_finish_reason(to_dict(raw.get("generation_info")))
    ):
        result["finish_reason"] = reason
    return result


def is_message(raw: Any) -> bool:
    if not isinstance(raw, dict):
        return False
    body = _unwrap_message(raw)
    return "role" in body or to_text(body.get("type")) in {
        "system",
        "tool",
        *_ROLE_ALIASES,
        *_CALL_TYPES,
        *_RESPONSE_TYPES,
    }


def _unwrap_message(raw: dict[str, Any]) -> dict[str, Any]:
    """Return the message inside a choice, a candidate, a generation or a serialized LangChain object."""
    if isinstance(raw.get("message"), dict):
        raw = raw["message"]
    if isinstance(raw.get("content"), dict) and "parts" in raw["content"]:
        return dict(raw["content"])
    if "lc" in raw and isinstance(raw.get("kwargs"), dict):
        class_name = to_text((to_list(raw.get("id")) or [""])[-1])
        return {**raw["kwargs"], "type": class_name.removesuffix("Chunk").removesuffix("Message").lower()}
    if raw.keys() == {"type", "data"} and isinstance(raw["data"], dict):
        return {**raw["data"], "type": raw["type"]}
    return raw


def _parse_finish_reason(raw: dict[str, Any]) -> str:
    reason = to_text(get_first(raw, "finish_reason", "stop_reason", "finishReason")).lower().replace("-", "_")
    return _FINISH_REASON_ALIASES.get(reason, reason)


def parse_parts(content: Any) -> list[MessagePart]:
    return [part for item in to_list(content) if (part := _parse_part(item))]


def _parse_part(raw: Any) -> MessagePart | None:
    if not isinstance(raw, dict):
        return {"type": "text", "content": text} if (text := to_text(raw)) else None
    raw = to_dict(raw.get("message_content")) or raw
    kind = to_text(raw.get("type"))
    if not kind and (key := next((key for key in _TYPE_BY_KEY if isinstance(raw.get(key), dict)), None)):
        kind, raw = _TYPE_BY_KEY[key], raw[key]
    if kind in _CALL_TYPES:
        return _parse_tool_call(raw)
    if kind in _RESPONSE_TYPES:
        return _parse_tool_response(raw)
    if kind in _MEDIA_TYPES:
        return _parse_media(kind, raw)
    if kind in _REASONING_TYPES or raw.get("thought") is True:
        reasoning = join_text(parse_parts(get_first(raw, "content", "text", "thinking", "reasoning", "summary")))
        return {"type": "reasoning", "content": reasoning} if reasoning else None
    if kind in _TEXT_TYPES or (not kind and "text" in raw):
        return _parse_part(to_text(get_first(raw, "content", "text", "refusal")))
    return {"type": kind or "text", "content": to_text(raw)}


def _parse_tool_call(raw: dict[str, Any]) -> MessagePart:
    raw = to_dict(raw.get("tool_call")) or raw
    raw = raw | to_dict(raw.get("function"))
    return {
        "type": "tool_call",
        "id": to_text(get_first(raw, *_CALL_ID_KEYS)),
        "name": to_text(get_first(raw, "name", "toolName")),
        "arguments": parse_repr(parse_container(get_first(raw, "arguments", "args", "input"))),
    }


def _parse_tool_response(raw: dict[str, Any]) -> MessagePart:
    part: MessagePart = {
        "type": "tool_call_response",
        "id": to_text(get_first(raw, *_CALL_ID_KEYS)),
        "response": unwrap_tool_result(get_first(raw, "response", "result", "output", "content")),
    }
    if name := to_text(get_first(raw, "name", "toolName")):
        part["name"] = name
    return part


def _parse_media(kind: str, raw: dict[str, Any]) -> MessagePart:
    for _ in range(2):  # OpenInference nests `image.image.url`
        inner = get_first(raw, "source", "image_url", "input_audio", "image", "file")
        raw = {**raw, "image": None, **inner} if isinstance(inner, dict) else raw
    data = to_text(
        get_first(raw, "uri", "url", "file_uri", "fileUri", "content", "data", "file_data", "image_url", "image")
    )
    mime_type = to_text(get_first(raw, "mime_type", "mimeType", "media_type", "mediaType"))
    if data.startswith("data:"):
        header, _, data = data.partition(",")
        mime_type = header.removeprefix("data:").partition(";")[0]
    part: MessagePart = {"type": "blob", "content": data}
    if raw.get("file_id"):
        part = {"type": "file", "file_id": to_text(raw["file_id"])}
    elif kind == "uri" or "://" in data[:20]:
        part = {"type": "uri", "uri": data}
    inferred_modality = next(
        (modality for modality in ("image", "audio", "video") if modality in kind or mime_type.startswith(modality)),
        "document",
    )
    part["modality"] = to_text(raw.get("modality")) or inferred_modality
    if mime_type:
        part["mime_type"] = mime_type
    return part


def unwrap_tool_result(raw: Any) -> Any:
    """Return a tool's result without the wrappers of LangChain, Vercel AI, Bedrock and MCP."""
    value = parse_container(parse_literal(raw) if isinstance(raw, str) and raw.startswith('"') else raw)
    if isinstance(value, dict):
        body = _unwrap_message(value)
        if body.get("type") == "tool" and "content" in body:
            value = body["content"]
        elif value.keys() == {"type", "value"} and value["type"] in ("text", "json", "error-text", "error-json"):
            value = value["value"]
        elif isinstance(value.get("content"), list) and value.keys() & {"isError", "is_error"}:
            value = value["content"]
    if isinstance(value, list) and value and all(map(_is_text_block, value)):
        value = join_text(parse_parts(value))
    return parse_container(value)


def _is_text_block(item: Any) -> bool:
    return isinstance(item, dict) and (item.keys() == {"text"} or (item.get("type") == "text" and "id" not in item))


def parse_tool_definitions(raw: Any) -> list[ToolDefinition]:
    definitions: list[ToolDefinition] = []
    for item in to_list(parse_container(raw)):
        entry = to_dict(item) or {"name": item}
        entry = to_dict(to_dict(entry.get("tool")).get("json_schema")) or entry
        for tool in map(to_dict, to_list(get_first(entry, "function_declarations", "functionDeclarations") or entry)):
            tool = tool | to_dict(get_first(tool, "function", "toolSpec"))
            kind = to_text(tool.get("type")) or "function"
            definition: ToolDefinition = {"type": kind, "name": to_text(tool.get("name")) or kind}
            if tool.get("description"):
                definition["description"] = to_text(tool["description"])
            if schema := get_first(tool, "parameters", "input_schema", "inputSchema", "parameters_json_schema"):
                definition["parameters"] = parse_container(schema)
            definitions.append(definition)
    return definitions


def join_text(message_parts: Iterable[MessagePart]) -> str:
    return "\n".join(part["content"] for part in message_parts if part["type"] == "text")


def filter_tool_calls(message_parts: Iterable[MessagePart]) -> list[MessagePart]:
    return [part for part in message_parts if part["type"] == "tool_call"]


def filter_tool_responses(message_parts: Iterable[MessagePart]) -> list[MessagePart]:
    return [part for part in message_parts if part["type"] == "tool_call_response"]


def flatten_parts(messages: Iterable[Message]) -> list[MessagePart]:
    return [part for message in messages for part in message["parts"]]
