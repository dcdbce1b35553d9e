"""The `Dialect` declaration and the helpers that sender modules use to build one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any

import polars as pl

from threadledger.processors.dialects.values import Attributes

LIFTED_PREFIX = "@lifted."
CHAT, GENERATE, COMPLETE, EMBED = "chat", "generate_content", "text_completion", "embeddings"
TOOL, AGENT, WORKFLOW, RETRIEVAL = "execute_tool", "invoke_agent", "invoke_workflow", "retrieval"

FieldValues = Mapping[str, Any]
"""Values by field name (see `fields.py`) or by metadata name."""

ContentFields = dict[str, Any]
"""The raw content of a span; `ContentParser` normalizes it. A value of None counts as missing.

The keys are `system`, `tools`, `arguments`, `result`, `query`, `documents`, `memories`, `parameters`, `input` and
`output`. Depending on the operation, the last two are messages, a tool's arguments and result, or a retrieval's query
and documents.
"""

Events = Iterable[tuple[str, Attributes]]
"""The name and attributes of each span event and log record of a span."""


class ContentPrecedence(IntEnum):
    """The order in which content readers run; ties use the registry order. The first value of a content field wins."""

    OVERRIDE = auto()  # the sender also writes the standard attributes, but with wrapped values
    DEFAULT = auto()
    UNPREFIXED = auto()  # the keys have no namespace, so an application can use them for other data
    SECONDARY = auto()  # the sender adds its attributes to the spans of other instrumentations
    DEPRECATED = auto()


@dataclass(frozen=True)
class JsonExtractor:
    """Extracts fields that exist only in the JSON value of the attribute `source`.

    To limit parsing, `where` selects spans by an attribute key and its accepted values, and `containing` selects
    values by substring.
    """

    source: str
    read: Callable[[Any], FieldValues]
    where: tuple[str, Sequence[str]] | None = None
    containing: str = ""


@dataclass(frozen=True)
class PromptKeys:
    """The attribute keys that identify a prompt template. If a span has several, the highest `priority` wins."""

    name: str
    version: str
    priority: int = 0


@dataclass(frozen=True, eq=False)
class Dialect:
    """Everything that is specific to one sender. Every field is optional."""

    keys: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The attribute keys of each field in `fields.py`, in order of precedence."""
    operations: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For an attribute key, the operation that each of its values means."""
    metadata_prefixes: Sequence[str] = ()
    """Key prefixes under which the sender flattens application metadata."""
    extractors: Sequence[JsonExtractor] = ()
    """Fields to copy from content into the envelope at ingest."""
    corrections: Sequence[Mapping[str, pl.Expr]] = ()
    """Steps that replace fields, in order. An expression can reference fields, `name`, `scope` and any attribute."""
    trigger_keys: Sequence[str] = ()
    """Attribute keys, or `scope:NAME`. The `corrections` run only on a batch that contains one of them."""
    provider_aliases: Mapping[str, str] = field(default_factory=dict)
    """The standard provider name for each lowercase name that the sender uses, or '' if it is not a provider."""
    pause_exceptions: Sequence[str] = ()
    """Class names of exceptions that suspend a run for human input. Such a span is paused, not failed."""
    control_flow_exceptions: Sequence[str] = ()
    """Class names of other exceptions that do not indicate a failure."""

    argument_keys: Sequence[str] = ()
    """Attribute keys that contain tool arguments, for policy evaluation."""
    event_argument_reader: Callable[[Any], Any] | None = None
    """Returns the tool arguments in the parsed `@events` of a tool span that has none of the `argument_keys`."""
    tool_marker_keys: Sequence[str] = ()
    """Attribute keys that identify a tool span whose operation is only set by `corrections`."""

    envelope_patterns: Sequence[str] = ()
    """Glob patterns of additional keys that contain neither content nor personal data, and are never erased."""
    personal_patterns: Sequence[str] = ()
    """Glob patterns of additional keys that identify a person."""

    content_reader: Callable[[Attributes], ContentFields] | None = None
    """Returns the content in the attributes of a span. It is called for the spans of every sender."""
    content_precedence: ContentPrecedence = ContentPrecedence.DEFAULT
    content_preprocessor: Callable[[Attributes], Attributes] | None = None
    """Removes the sender's wrappers from attributes that another dialect's `content_reader` reads."""
    content_event_names: Sequence[str] = ()
    """Names of events whose attributes are passed to the content readers, like those of a span."""
    event_content_reader: Callable[[Events, str], ContentFields] | None = None
    """Returns the content in the events of a span with the given operation. Attribute content takes precedence."""
    quoted_reply_prefixes: Sequence[str] = ()
    """Prefixes of a multi-part user message in which the framework quotes the turn of another agent."""
    error_message_keys: Sequence[str] = ()
    """Attribute keys of the error message of a span that has no status message."""
    prompt_keys: PromptKeys | None = None


def build_path_reader(**paths_by_field: str) -> Callable[[Any], dict[str, Any]]:
    """Return a function that reads each field from the first of its space-separated JSON paths, such as `choices.0.id`,
    that has a value.
    """
    tree: dict[str, Any] = {}
    for name, field_paths in paths_by_field.items():
        for path in field_paths.split():
            node = tree
            for segment in path.split("."):
                node = node.setdefault(segment, {})
            node[""] = name

    def read_paths(node: dict[str, Any], value: Any, field_values: dict[str, Any]) -> dict[str, Any]:
        if type(value) is list:
            value = {"0": value[0]} if value else None
        if type(value) is dict:
            for segment, child in node.items():
                if segment and (child_value := value.get(segment)) is not None:
                    if "" in child and type(child_value) is not dict and not field_values.get(child[""]):
                        field_values[child[""]] = child_value
                    elif len(child) > ("" in child):
                        read_paths(child, child_value, field_values)
        return field_values

    return lambda document: read_paths(tree, document, {})


def replace_field(field_name: str, value: pl.Expr | str, *, when: pl.Expr) -> dict[str, pl.Expr]:
    """Return a correction that sets `field_name` to `value` on the spans that match `when`."""
    return {
        field_name: pl.when(when).then(pl.lit(value) if isinstance(value, str) else value).otherwise(pl.col(field_name))
    }
