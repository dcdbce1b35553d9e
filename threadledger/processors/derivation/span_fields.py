"""Extraction of the field columns of each span from its attributes, in any dialect."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import polars as pl
import pyarrow as pa

from threadledger.processors.derivation.schema import COUNT, FLAG, ID, LABEL, MONEY, TEXT, Columns
from threadledger.processors.dialects import DIALECTS, FIELD_KEYS
from threadledger.processors.dialects.base import CHAT, COMPLETE, EMBED, GENERATE, TOOL, Dialect
from threadledger.processors.dialects.fields import COUNT_FIELDS, TEXT_FIELDS, TOKEN_FIELDS
from threadledger.processors.dialects.payloads import get_nested, parse_json_or_text, unwrap_arguments
from threadledger.processors.dialects.tool_arguments import parse_arguments
from threadledger.records import arrays
from threadledger.records.arrays import Array
from threadledger.records.batch import Batch

MODEL_OPERATIONS = [CHAT, GENERATE, COMPLETE, EMBED]
MAX_TOKEN_COUNT = 2**32 - 1  # a count outside 0..MAX_TOKEN_COUNT is a sender bug and is treated as missing
MAX_COST_USD = 1e6
STATUS_ERROR = 2

# `own_*` columns contain the span's raw values. Derivation produces the column without the prefix.
FIELD_COLUMNS: Columns = {
    "own_thread_id": TEXT,
    "own_user": TEXT,
    "own_agent": LABEL,
    "own_agent_version": LABEL,
    "own_workflow": LABEL,
    "own_workflow_version": LABEL,
    "own_operation": LABEL,
    "own_provider": LABEL,
    "own_service_tier": LABEL,
    "own_cost": TEXT,
    "request_model": LABEL,
    "response_model": LABEL,
    "response_id": TEXT,
    "tool": LABEL,
    "tool_call_id": TEXT,
    "error": FLAG,
    "error_type": LABEL,
    "paused": FLAG,
    "call_key": ID,
    **{f"own_{name}": COUNT for name in TOKEN_FIELDS},
}


def _build_exception_pattern(class_names: Iterable[str]) -> str:
    """Return a regular expression that matches each of `class_names`, with or without a module prefix."""
    return rf"(^|\.)({'|'.join(map(re.escape, class_names))})$"


_PROVIDER_ALIASES = {alias: name for dialect in DIALECTS for alias, name in dialect.provider_aliases.items()}
_PAUSE_PATTERN = _build_exception_pattern(name for dialect in DIALECTS for name in dialect.pause_exceptions)
_CONTROL_FLOW_PATTERN = _build_exception_pattern(
    name for dialect in DIALECTS for name in dialect.control_flow_exceptions
)
_ARGUMENT_KEYS = [*(key for dialect in DIALECTS for key in dialect.argument_keys), "@events"]
_TOOL_MARKER_KEYS = [key for dialect in DIALECTS for key in dialect.tool_marker_keys]
_EVENT_ARGUMENT_READERS = [dialect.event_argument_reader for dialect in DIALECTS if dialect.event_argument_reader]


@dataclass(frozen=True)
class AttributeMapping:
    """User-configured attribute keys for the thread and the user, which take precedence over those of the dialects."""

    thread_attributes: tuple[str, ...] = ()
    user_attributes: tuple[str, ...] = ()


def _collect_correction_keys(dialect: Dialect) -> list[str]:
    """Return the attribute keys that the corrections of `dialect` reference."""
    column_names = {
        name for step in dialect.corrections for expression in step.values() for name in expression.meta.root_names()
    }
    return sorted(column_names - {*TEXT_FIELDS, *COUNT_FIELDS, "name", "scope"})


def _merge_operations() -> dict[str, dict[str, str]]:
    """Merge the `operations` of all dialects by attribute key."""
    operations: dict[str, dict[str, str]] = {}
    for dialect in DIALECTS:
        for key, operation_by_value in dialect.operations.items():
            operations.setdefault(key, {}).update(operation_by_value)
    return operations


_CORRECTION_KEYS = {dialect: _collect_correction_keys(dialect) for dialect in DIALECTS}
_OPERATIONS = _merge_operations()
INPUT_KEYS = frozenset(key for keys in (*FIELD_KEYS.values(), *_CORRECTION_KEYS.values(), _OPERATIONS) for key in keys)


def add_span_fields(spans: pl.DataFrame, batch: Batch, mapping: AttributeMapping) -> pl.DataFrame:
    """Add `FIELD_COLUMNS` to `spans`, and the call columns that apply until another span reports the same call."""
    fields = _read_fields(batch, mapping).with_columns(spans["name"], spans["scope"], spans["status"])
    batch_triggers = batch.keys | {f"scope:{scope}" for scope in spans["scope"].unique()}
    for dialect in DIALECTS:
        if not batch_triggers.isdisjoint(dialect.trigger_keys):
            fields = fields.with_columns(_read_text(batch, [key]).alias(key) for key in _CORRECTION_KEYS[dialect])
            for correction in dialect.corrections:
                fields = fields.with_columns(**correction)
    for step in (_normalize_usage, _normalize_call_fields, _classify_errors):
        fields = fields.with_columns(**step(fields))
    fields = fields.rename({"thread": "own_thread_id"})
    raw_fields = fields.rename({name[4:]: name for name in FIELD_COLUMNS if name not in fields.columns})
    return add_call_columns(spans.hstack(raw_fields[list(FIELD_COLUMNS)]))


def add_call_columns(spans: pl.DataFrame) -> pl.DataFrame:
    """Add the columns that describe the call, using only each span's raw values."""
    has_cost = spans["own_cost"] != ""
    return spans.with_columns(
        operation=spans["own_operation"],
        provider=spans["own_provider"],
        service_tier=spans["own_service_tier"],
        model=spans["response_model"].zip_with(spans["response_model"] != "", spans["request_model"]),
        has_reported_cost=has_cost,
        reported_cost=parse_money(pl.col("own_cost")) if has_cost.any() else MONEY.default_literal,
    )


def parse_money(text: pl.Expr) -> pl.Expr:
    return text.cast(MONEY.dtype, strict=False).fill_null(MONEY.default_literal)


def extract_thread_ids(batch: Batch, mapping: AttributeMapping) -> pl.Series:
    """Return the thread id in each record's attributes, or ''."""
    return _read_mapped_text(batch, mapping.thread_attributes, FIELD_KEYS["thread"]).alias("own_thread_id")


def extract_users(batch: Batch, mapping: AttributeMapping) -> pl.Series:
    return _read_mapped_text(batch, mapping.user_attributes, FIELD_KEYS["user"]).alias("own_user")


def extract_token_counts(batch: Batch) -> list[pl.Series]:
    """Return the token columns of `batch` without dialect corrections, or an empty list if no record has a count."""
    if all(batch.keys.isdisjoint(FIELD_KEYS[name]) for name in COUNT_FIELDS):
        return []
    fields = pl.DataFrame(
        {"operation": _read_operations(batch)} | {name: _read_count(batch, FIELD_KEYS[name]) for name in COUNT_FIELDS}
    )
    fields = fields.with_columns(**_normalize_usage(fields))
    return [fields[name].alias(f"own_{name}") for name in TOKEN_FIELDS]


def extract_tool_arguments(batch: Batch) -> pl.Series:
    """Return each tool span's arguments as JSON text; null if they were not captured or the span is not a tool span."""
    arguments = pl.Series("arguments", dtype=pl.String).clear(len(batch))
    if batch.keys.isdisjoint(_ARGUMENT_KEYS):
        return arguments
    operations = _read_operations(batch)
    is_tool = (operations == TOOL).to_numpy() | (
        operations.ne(CHAT).to_numpy() & (find_attribute_indices(batch, _TOOL_MARKER_KEYS) >= 0)
    )
    positions = find_attribute_indices(batch, _ARGUMENT_KEYS)
    rows = np.flatnonzero(is_tool & (positions >= 0))
    is_in_events = positions[rows] == find_attribute_indices(batch, ["@events"])[rows]
    texts = pl.Series(batch.values.take(positions[rows])).to_list()
    return arguments.scatter(
        rows, pl.Series(list(map(_normalize_arguments, texts, is_in_events.tolist(), strict=True)), dtype=pl.String)
    )


def _read_event_arguments(events: Any) -> Any:
    return next((arguments for read in _EVENT_ARGUMENT_READERS if (arguments := read(events)) is not None), None)


def _normalize_arguments(text: str, is_in_events: bool) -> str | None:
    raw_arguments = _read_event_arguments(parse_json_or_text(text)) if is_in_events else text
    if type(raw_arguments) is not str:
        return None
    try:
        return orjson.dumps(unwrap_arguments(parse_arguments(raw_arguments))).decode()
    except orjson.JSONEncodeError:  # orjson parses deeper nesting than it serializes
        return raw_arguments


def find_attribute_indices(batch: Batch, keys: Sequence[str]) -> Array:
    """Return, for each row, the index in `batch.attrs` of the first of `keys` that has a value, or -1."""
    indices = np.full(len(batch), -1, np.int64)
    offsets = arrays.get_offsets(batch.values)
    for key in reversed(keys):
        if (positions := batch.positions.get(key)) is not None:
            has_value = offsets[positions + 1] > offsets[positions]
            positions = positions[has_value]
            indices[batch.attr_rows[positions]] = positions
    return indices


def _read_text(batch: Batch, keys: Sequence[str]) -> pl.Series:
    if batch.keys.isdisjoint(keys):
        return pl.Series([""]).new_from_index(0, len(batch))
    positions = find_attribute_indices(batch, keys)
    return pl.Series(arrays.fill_nulls_with_defaults(batch.values.take(pa.array(positions, mask=positions < 0))))


def _read_count(batch: Batch, keys: Sequence[str]) -> pl.Series:
    """Return the maximum over `keys` for each row, because some senders write zero under unused keys."""
    counts = np.zeros(len(batch), np.int64)
    for key in batch.keys.intersection(keys):
        positions = batch.positions[key]
        values = pl.Series(batch.values.take(positions)).cast(pl.Float64, strict=False).to_numpy()
        rows = batch.attr_rows[positions]
        valid_counts = np.where((values >= 0) & (values <= MAX_TOKEN_COUNT), values, 0)
        counts[rows] = np.maximum(counts[rows], valid_counts)
    return pl.Series(counts)


def _read_mapped_text(batch: Batch, mapped_keys: Sequence[str], default_keys: Sequence[str]) -> pl.Series:
    """Read a field from `mapped_keys` on the record, then on its resource, then from `default_keys` on the record."""
    values = _read_text(batch, [*mapped_keys, *default_keys])
    if not mapped_keys:
        return values
    sources = batch.get_column("source")
    resources = [get_nested(parse_json_or_text(text), "resource") or {} for text in sources.dictionary.to_pylist()]
    source_values = [
        next((str(resource[key]) for key in mapped_keys if resource.get(key) not in (None, "")), "")
        for resource in resources
    ]
    resource_values = pl.Series(source_values, dtype=pl.String).gather(np.asarray(sources.indices))
    return resource_values.zip_with(
        (resource_values != "") & pl.Series(find_attribute_indices(batch, mapped_keys) < 0), values
    )


def _replace_aliases(values: pl.Series, aliases: dict[str, str], lowercase: bool = False) -> pl.Series:
    distinct_values = values.unique().to_list()
    replacements = [
        aliases.get(value, value) for value in (map(str.lower, distinct_values) if lowercase else distinct_values)
    ]
    return values if replacements == distinct_values else values.replace_strict(distinct_values, replacements)


def _read_operations(batch: Batch) -> pl.Series:
    operations = _replace_aliases(_read_text(batch, FIELD_KEYS["operation"]), _OPERATIONS[FIELD_KEYS["operation"][0]])
    for key, operation_by_value in _OPERATIONS.items():
        if key in batch.keys and key not in FIELD_KEYS["operation"]:
            mapped_operations = _read_text(batch, [key]).replace_strict(operation_by_value, default="")
            operations = operations.zip_with(operations != "", mapped_operations)
    return operations


def _read_fields(batch: Batch, mapping: AttributeMapping) -> pl.DataFrame:
    special_fields = {
        "thread": extract_thread_ids(batch, mapping),
        "user": extract_users(batch, mapping),
        "operation": _read_operations(batch),
    }
    texts = {name: _read_text(batch, FIELD_KEYS[name]) for name in TEXT_FIELDS if name not in special_fields}
    return pl.DataFrame(special_fields | texts | {name: _read_count(batch, FIELD_KEYS[name]) for name in COUNT_FIELDS})


def _normalize_usage(fields: pl.DataFrame) -> dict[str, pl.Series]:
    """Add cache tokens to the input count and reasoning tokens to the output count where the counts exclude them."""
    raw_counts = {name: fields[name].to_numpy() for name in COUNT_FIELDS}
    input_tokens, output_tokens = raw_counts["input_tokens"], raw_counts["output_tokens"]
    reasoning = raw_counts["reasoning_tokens"]
    cache_writes = np.maximum(raw_counts["cache_write_tokens"], raw_counts["cache_write_1h_tokens"])
    cache = raw_counts["cached_input_tokens"] + cache_writes
    remainder = raw_counts["total_tokens"] - input_tokens - output_tokens
    excludes_both = remainder == cache + reasoning
    input_tokens = input_tokens + cache * ((cache > input_tokens) | (remainder == cache) | excludes_both)
    output_tokens = output_tokens + reasoning * (
        (reasoning > output_tokens) | ((remainder == reasoning) & (remainder != cache)) | excludes_both
    )
    is_embedding = (fields["operation"] == EMBED).to_numpy()
    input_tokens = np.where(is_embedding & (input_tokens == 0), raw_counts["total_tokens"], input_tokens)
    normalized_counts = {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "cache_write_tokens": cache_writes,
        "input_audio_tokens": np.minimum(raw_counts["input_audio_tokens"], input_tokens),
        "output_audio_tokens": np.minimum(raw_counts["output_audio_tokens"], output_tokens),
    }
    return {name: pl.Series(counts) for name, counts in normalized_counts.items()}


def _normalize_call_fields(fields: pl.DataFrame) -> dict[str, pl.Expr | pl.Series]:
    operation, tool = fields["operation"], fields["tool"]
    input_tokens, output_tokens = fields["input_tokens"], fields["output_tokens"]
    if (lacks_operation := (operation == "") & (input_tokens + output_tokens > 0)).any():
        # Older senders omit the operation; a span with a model and usage is a model call.
        has_model = (fields["request_model"] != "") | (fields["response_model"] != "")
        operation = operation.clone().set(lacks_operation & has_model, CHAT)
    is_tool, is_call = operation == TOOL, operation.is_in(MODEL_OPERATIONS)
    if (lacks_tool_name := is_tool & (tool == "")).any():
        tool = fields["name"].str.strip_prefix(f"{TOOL} ").zip_with(lacks_tool_name, tool)
    cost = pl.col("cost").cast(pl.Float64, strict=False)
    valid_cost = pl.when(cost.is_between(0, MAX_COST_USD, closed="left")).then(cost.round(12).cast(pl.Decimal(38, 12)))
    return {
        "operation": operation,
        "provider": _replace_aliases(fields["provider"], _PROVIDER_ALIASES, lowercase=True),
        "service_tier": _replace_aliases(fields["service_tier"], {}, lowercase=True),
        "cost": valid_cost.cast(pl.String).fill_null("") if (fields["cost"] != "").any() else fields["cost"],
        # Senders also set these fields on the ancestors and descendants of the span that they describe.
        "tool": _clear_unless(tool, is_tool),
        "tool_call_id": _clear_unless(fields["tool_call_id"], is_tool),
        "response_id": _clear_unless(fields["response_id"], is_call),
        "call_key": (input_tokens.cast(pl.UInt64) * 2**32 + output_tokens.cast(pl.UInt64)) * is_call.cast(pl.UInt64),
    }


def _clear_unless(values: pl.Series, mask: pl.Series) -> pl.Series:
    should_clear = ~mask & (values != "")
    return values.clone().set(should_clear, "") if should_clear.any() else values


def _classify_errors(fields: pl.DataFrame) -> dict[str, pl.Expr | pl.Series]:
    has_error_status = fields["status"] == STATUS_ERROR
    if not (fields["error_type"] != "").any():
        return {"error": has_error_status, "paused": pl.lit(False)}
    is_paused = fields["error_type"].str.contains(_PAUSE_PATTERN)
    is_error = has_error_status & ~is_paused & ~fields["error_type"].str.contains(_CONTROL_FLOW_PATTERN)
    return {"error": is_error, "paused": is_paused, "error_type": _clear_unless(fields["error_type"], is_error)}
