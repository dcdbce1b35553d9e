"""The registry of dialects: one module for each sender, which maps its attributes to span fields and content."""

from importlib import import_module

from threadledger.processors.dialects.base import LIFTED_PREFIX, Dialect
from threadledger.processors.dialects.fields import COUNT_FIELDS, METADATA_NAMES_BY_FIELD, TEXT_FIELDS

# If a span has a field in two dialects, the earlier dialect takes precedence.
_MODULE_NAMES = (
    "conventions",
    "native",
    "openinference",
    "openllmetry",
    "langsmith",
    "langfuse",
    "openlit",
    "mcp",
    "pydantic_ai",
    "vercel",
    "strands",
    "agent_framework",
    "google_adk",
    "langchain",
    "legacy_conventions",
)
DIALECTS: list[Dialect] = [import_module(f"{__name__}.{name}").DIALECT for name in _MODULE_NAMES]


def build_metadata_keys(*names: str) -> tuple[str, ...]:
    """Return the attribute keys under which the application metadata entries `names` can arrive."""
    prefixes = [*(prefix for dialect in DIALECTS for prefix in dialect.metadata_prefixes), LIFTED_PREFIX]
    return tuple(prefix + name for name in names for prefix in prefixes)


def _collect_field_keys(field_name: str) -> tuple[str, ...]:
    declared_keys = (key for dialect in DIALECTS for key in dialect.keys.get(field_name, ()))
    metadata_keys = build_metadata_keys(*METADATA_NAMES_BY_FIELD.get(field_name, ()))
    return tuple(dict.fromkeys((*declared_keys, LIFTED_PREFIX + field_name, *metadata_keys)))


FIELD_KEYS = {name: _collect_field_keys(name) for name in (*TEXT_FIELDS, *COUNT_FIELDS)}
"""The attribute keys of each field, in order of precedence."""

_PROMPT_KEYS = sorted(filter(None, (dialect.prompt_keys for dialect in DIALECTS)), key=lambda keys: -keys.priority)
PROMPT_NAME_KEYS = tuple(keys.name for keys in _PROMPT_KEYS)
PROMPT_VERSION_KEYS = tuple(keys.version for keys in _PROMPT_KEYS)
