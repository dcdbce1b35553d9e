"""The normalized content of one call, merged from every record that describes it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal

from pydantic import BaseModel

from threadledger.processors.content import messages
from threadledger.processors.content.messages import Message, MessagePart, ToolDefinition
from threadledger.processors.dialects import DIALECTS
from threadledger.processors.dialects.base import (
    AGENT,
    CHAT,
    COMPLETE,
    GENERATE,
    RETRIEVAL,
    TOOL,
    WORKFLOW,
    ContentFields,
)
from threadledger.processors.dialects.tool_arguments import parse_repr
from threadledger.processors.dialects.values import (
    Attributes,
    TruncatedList,
    get_first,
    parse_container,
    parse_first_items,
    parse_last_items,
    parse_partial,
    to_dict,
    to_list,
    to_number,
    to_text,
)
from threadledger.records.record import Kind, Record

RETRIEVAL_OPERATIONS = (RETRIEVAL, "search_memory", "rerank")
AGENT_OPERATIONS = (AGENT, WORKFLOW)
GENERATION_OPERATIONS = (CHAT, GENERATE, COMPLETE)

_DIALECTS = sorted(DIALECTS, key=lambda dialect: dialect.content_precedence)
_PREPROCESSORS = [dialect.content_preprocessor for dialect in _DIALECTS if dialect.content_preprocessor]
_CONTENT_READERS = [dialect.content_reader for dialect in _DIALECTS if dialect.content_reader]
_EVENT_READERS = [dialect.event_content_reader for dialect in _DIALECTS if dialect.event_content_reader]
_CONTENT_EVENT_NAMES = {name for dialect in DIALECTS for name in dialect.content_event_names}
_QUOTED_REPLY_PREFIXES = tuple(prefix for dialect in DIALECTS for prefix in dialect.quoted_reply_prefixes)
_ERROR_MESSAGE_KEYS = [key for dialect in DIALECTS for key in dialect.error_message_keys]
_MESSAGE_LIST_KEYS = ("messages", "contents", "input", "prompt", "choices", "generations", "candidates", "output")
_NON_PARAMETER_KEYS = {"tools", "functions", "messages", "input", "system", "instructions"}


class Document(BaseModel):
    kind: Literal["document", "memory"]
    id: str
    content: str
    score: float | None
    metadata: dict[str, Any]


class SpanContent(BaseModel):
    system_instructions: list[MessagePart]
    input_messages: list[Message]
    output_messages: list[Message]
    tool_definitions: list[ToolDefinition]
    parameters: dict[str, Any]
    arguments: Any
    result: Any
    query: str
    documents: list[Document]
    truncated: bool


@dataclass(frozen=True)
class SpanData:
    """The attributes of one span, and the names and attributes of its events and log records."""

    attributes: Attributes
    events: Sequence[tuple[str, Attributes]] = ()
    records: Sequence[Record] = ()

    @classmethod
    def from_records(cls, records: Sequence[Record]) -> SpanData:
        """Build the data of a span from its span record and its log records."""
        span_attributes = next((_decode_attributes(record) for record in records if record.kind == Kind.SPAN), {})
        events = [(event["name"], event["attributes"]) for event in to_list(span_attributes.get("@events"))]
        events += [(get_log_name(record), _decode_attributes(record)) for record in records if record.kind == Kind.LOG]
        return cls(span_attributes, events, records)


def _decode_attributes(record: Record) -> Attributes:
    """Return the attributes of `record` with bytes decoded, because some senders put text or JSON in bytes values."""
    return {
        key: value.decode(errors="replace") if isinstance(value, bytes) else value
        for key, value in record.attributes.items()
    }


def get_log_name(record: Record) -> str:
    return record.name or to_text(_decode_attributes(record).get("event.name"))


class ContentParser:
    """Parses the content of one call. Each field is parsed lazily, because a call contains its entire history."""

    def __init__(self, operation: str, sources: Sequence[SpanData]) -> None:
        self.operation = operation
        self.sources = sources

    @cached_property
    def _fields(self) -> ContentFields:
        merged: ContentFields = {}
        for fields in self._run_readers():
            for field, value in fields.items():
                if field == "parameters":
                    merged[field] = to_dict(value) | merged.get(field, {})
                elif value is not None:
                    merged.setdefault(field, value)
        return merged

    def _run_readers(self) -> Iterator[ContentFields]:
        for source in self.sources:
            yield from _read_attributes(source.attributes)
            for name, attributes in source.events:
                if name in _CONTENT_EVENT_NAMES:
                    yield from _read_attributes(attributes)
            yield from (read(source.events, self.operation) for read in _EVENT_READERS)

    def get_attribute(self, *keys: str) -> str:
        return next(filter(None, (to_text(get_first(source.attributes, *keys)) for source in self.sources)), "")

    @property
    def error_message(self) -> str:
        exception_messages = (
            to_text(event.get("exception.message")) for source in self.sources for _, event in source.events
        )
        status_message = self.get_attribute("@status.message", *_ERROR_MESSAGE_KEYS, "error.type")
        return next(filter(None, exception_messages), status_message)

    @cached_property
    def _input(self) -> Any:
        return parse_partial(self._fields.get("input"))

    @cached_property
    def _input_tail(self) -> list[Any]:
        """The last messages of a long history, which are all that a transcript needs from most calls."""
        return parse_last_items(self._fields.get("input")) if self.operation in GENERATION_OPERATIONS else []

    @cached_property
    def _prompt(self) -> tuple[list[Message], list[Any]]:
        return _split_system_messages(self._extract_message_list(self._input))

    def _extract_message_list(self, value: Any) -> list[Any]:
        if self.operation == TOOL or self.operation in RETRIEVAL_OPERATIONS:
            return []
        nested_value = get_first(value, *_MESSAGE_LIST_KEYS) if isinstance(value, dict) else None
        items = to_list(nested_value if isinstance(nested_value, list | str) else value)
        if len(items) == 1 and isinstance(items[0], list) and all(isinstance(item, dict) for item in items[0]):
            items = items[0]  # a LangChain batch of size 1
        if self.operation in GENERATION_OPERATIONS or (self.operation in AGENT_OPERATIONS and isinstance(value, str)):
            return items
        # Other spans can contain arbitrary data, so only values with the structure of a message are accepted.
        return items if isinstance(nested_value, str) or all(map(messages.is_message, items)) else []

    @property
    def is_truncated(self) -> bool:
        return not self._input_tail and isinstance(self._input, TruncatedList)

    @cached_property
    def system_instructions(self) -> list[MessagePart]:
        if self._input_tail and "system" not in self._fields:
            system_messages, other_messages = _split_system_messages(parse_first_items(self._fields["input"]))
            if other_messages:
                return messages.flatten_parts(system_messages)
        instructions = get_first(self._fields, "system") or get_first(to_dict(self._input), "system", "instructions")
        instructions = parse_partial(instructions)
        if isinstance(instructions, dict):
            instructions = instructions.get("parts", instructions)
        return messages.parse_parts(instructions) or messages.flatten_parts(self._prompt[0])

    @cached_property
    def input_messages(self) -> list[Message]:
        return [messages.parse_message(item, "user") for item in self._prompt[1]]

    def iter_input_reversed(self) -> Iterator[Message]:
        yield from (messages.parse_message(item, "user") for item in reversed(self._input_tail))
        earlier_items = self._prompt[1][: -len(self._input_tail) or None]
        yield from (messages.parse_message(item, "user") for item in reversed(earlier_items))

    @property
    def has_input(self) -> bool:
        return bool(self._input_tail or self._prompt[1])

    @cached_property
    def output_messages(self) -> list[Message]:
        parsed_messages = (
            messages.parse_message(item, "assistant") for item in self._extract_message_list(self._output)
        )
        return [message for message in parsed_messages if message["parts"]]

    @cached_property
    def _output(self) -> Any:
        value = self._fields.get("output")
        parsed_value = parse_partial(value)
        # A reply in JSON mode is also valid JSON, but remains text unless it contains messages.
        has_message_list = isinstance(parsed_value, dict) and isinstance(
            get_first(parsed_value, *_MESSAGE_LIST_KEYS), list
        )
        if isinstance(value, str) and not has_message_list and not any(map(messages.is_message, to_list(parsed_value))):
            return value
        return parsed_value

    @cached_property
    def requested_calls(self) -> list[MessagePart]:
        return messages.filter_tool_calls(messages.flatten_parts(self.output_messages))

    @cached_property
    def arguments(self) -> Any:
        if self.operation != TOOL and "arguments" not in self._fields:
            return None
        value = parse_repr(parse_container(get_first(self._fields, "arguments", "input")))
        return next((part["arguments"] for part in messages.filter_tool_calls(_unwrap_message_parts(value))), value)

    @cached_property
    def result(self) -> Any:
        if self.operation != TOOL and "result" not in self._fields:
            return None
        value = messages.unwrap_tool_result(get_first(self._fields, "result", "output"))
        return next((part["response"] for part in messages.filter_tool_responses(_unwrap_message_parts(value))), value)

    @cached_property
    def documents(self) -> list[Document]:
        if "memories" in self._fields:
            return _parse_documents("memory", self._fields["memories"])
        raw = get_first(self._fields, "documents", *(["output"] if self.operation in RETRIEVAL_OPERATIONS else []))
        return _parse_documents("memory" if "memory" in self.operation else "document", raw)

    @cached_property
    def parameters(self) -> dict[str, Any]:
        parameters = self._fields.get("parameters", {})
        return {key: value for key, value in parameters.items() if value is not None and key not in _NON_PARAMETER_KEYS}

    @cached_property
    def tool_definitions(self) -> list[ToolDefinition]:
        request_tools = to_dict(self._input).get("tools") if self.operation in GENERATION_OPERATIONS else None
        return messages.parse_tool_definitions(self._fields.get("tools") or request_tools)

    def to_model(self) -> SpanContent:
        query = self._fields.get("query") or (self._input if self.operation in RETRIEVAL_OPERATIONS else None)
        return SpanContent(
            system_instructions=self.system_instructions,
            input_messages=self.input_messages,
            output_messages=self.output_messages,
            tool_definitions=self.tool_definitions,
            parameters=self.parameters,
            arguments=self.arguments,
            result=self.result,
            query=to_text(to_dict(query).get("query", query)),
            documents=self.documents,
            truncated=self.is_truncated,
        )


def _read_attributes(attributes: Attributes) -> list[ContentFields]:
    """Return the result of every dialect's content reader for `attributes`, in order of precedence."""
    for preprocess in _PREPROCESSORS:
        attributes = preprocess(attributes)
    return [read(attributes) for read in _CONTENT_READERS]


def _split_system_messages(raw_messages: list[Any]) -> tuple[list[Message], list[Any]]:
    """Return the leading system messages, parsed, and the remaining `raw_messages`, unparsed."""
    parsed_messages = (messages.parse_message(item, "user") for item in raw_messages)
    system_messages = list(takewhile(lambda message: message["role"] == "system", parsed_messages))
    return system_messages, raw_messages[len(system_messages) :]


def _unwrap_message_parts(value: Any) -> list[MessagePart]:
    """Return the parts of the single message in which Strands can wrap a tool's arguments or result."""
    is_wrapped = isinstance(value, list) and len(value) == 1 and to_dict(value[0]).keys() >= {"role", "parts"}
    return messages.parse_parts(value[0]["parts"]) if is_wrapped else []


def _parse_documents(kind: Literal["document", "memory"], raw: Any) -> list[Document]:
    raw = parse_partial(raw)
    documents = []
    for item in to_list(to_dict(raw).get("documents", raw)):
        entry = to_dict(item) or {"content": item}
        entry = to_dict(get_first(entry, "document", "kwargs")) or entry
        metadata = to_dict(entry.get("metadata"))
        documents.append(
            Document(
                kind=kind,
                id=to_text(get_first(entry, "id", "doc_id", "document_id") or get_first(metadata, "id", "source")),
                content=to_text(get_first(entry, "content", "page_content", "text")),
                score=to_number(entry.get("score")),
                metadata=metadata,
            )
        )
    return documents


def is_reply(message: Message) -> bool:
    """Return whether a model produced `message`, including a reply that a framework quotes in a user message."""
    if message["role"] == "user" and len(message["parts"]) > 1:
        return message["parts"][0].get("content", "").startswith(_QUOTED_REPLY_PREFIXES)
    return message["role"] == "assistant"


def find_last_request(reversed_messages: Iterable[Message]) -> Message | None:
    user_messages = (message for message in reversed_messages if message["role"] == "user" and message["parts"])
    return next((message for message in user_messages if not is_reply(message)), None)
