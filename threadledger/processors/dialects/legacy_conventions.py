"""Content in the deprecated forms of the GenAI conventions: prompt and completion, or one event per message."""

from typing import Any

from threadledger.processors.dialects.base import TOOL, ContentFields, ContentPrecedence, Dialect, Events
from threadledger.processors.dialects.values import Attributes, get_first, parse_container, to_dict, unflatten_list

PROMPT_KEY = "gen_ai.prompt"
COMPLETION_KEY = "gen_ai.completion"
_ROLE_BY_EVENT_NAME = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_BODY_KEYS = ("@body", "gen_ai.event.content")


def _read_content(attributes: Attributes) -> ContentFields:
    """Read the prompt and completion, either as single values (LangSmith, OpenLIT) or flattened (older OpenLLMetry)."""
    prompt = get_first(attributes, PROMPT_KEY, "gen_ai.content.prompt")
    completion = get_first(attributes, COMPLETION_KEY, "gen_ai.content.completion")
    return {
        "input": unflatten_list(attributes, PROMPT_KEY) or prompt,
        "output": unflatten_list(attributes, COMPLETION_KEY) or completion,
        "tools": unflatten_list(attributes, "llm.request.functions"),
    }


def _read_message_events(events: Events, operation: str) -> ContentFields:
    """Read one message from each event: the body of a log record, or the attributes of a span event (Strands)."""
    inputs: list[Any] = []
    outputs: list[Any] = []
    for name, attributes in events:
        has_body = any(key in attributes for key in _BODY_KEYS)
        body = get_first(attributes, *_BODY_KEYS) if has_body else attributes
        body = to_dict(body) or {"content": body}
        if name in _ROLE_BY_EVENT_NAME:
            content = body.get("content") if has_body else _parse_blocks(body.get("content"))
            inputs.append({"role": _ROLE_BY_EVENT_NAME[name], **body, "content": content})
        elif name == "gen_ai.choice":
            reply = body.get("message")
            outputs.append({**body, "content": _parse_blocks(reply)} if isinstance(reply, str) else body)
    if operation == TOOL:
        return {
            "arguments": inputs[0]["content"] if inputs else None,
            "result": outputs[0].get("content") if outputs else None,
        }
    return {"input": inputs or None, "output": outputs or None}


def _parse_blocks(content: Any) -> Any:
    blocks = parse_container(content)
    return blocks if isinstance(blocks, list) and all(isinstance(block, dict) for block in blocks) else content


DIALECT = Dialect(
    content_reader=_read_content,
    content_precedence=ContentPrecedence.DEPRECATED,
    content_event_names=["gen_ai.content.prompt", "gen_ai.content.completion"],
    event_content_reader=_read_message_events,
)
