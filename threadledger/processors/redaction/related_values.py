"""Credentials that only another attribute of the batch identifies: stream chunks and unnamed tool arguments."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import cache, lru_cache

import numpy as np
import orjson
import pyarrow as pa

from threadledger.processors import dialects
from threadledger.processors.redaction import chunks, credentials, private_keys
from threadledger.processors.redaction.detector import MatchSpans
from threadledger.processors.redaction.scanner import Scanner, get_scanner
from threadledger.processors.redaction.sensitive_keys import KeyClassifier, normalize_key
from threadledger.records import arrays
from threadledger.records.arrays import Array
from threadledger.records.batch import Batch
from threadledger.records.record import STRING

_MAX_CHUNK_LENGTH = 4096
_STREAM_KEY = re.compile(r"(?i)(?:chunk|delta|result|output|output\.value|content|body|completion|response|text)$")
_THREAD_KEYS = [key for key in dialects.FIELD_KEYS["thread"] if not key.startswith("@")]
_VERB_WITH_SECRET_ARGUMENT = re.compile(r"_(?:set|check|verify|validate|store|save|update|hash|enter|submit|use)_")


@cache
def get_prefix_scanner() -> Scanner:
    """Return a scanner of literal prefixes.

    They compile ten times faster than the triggers, which compile on the first match.
    """
    literals = [literal for prefix in credentials.TOKEN_PREFIXES for literal in credentials.expand_prefix(prefix)]
    return Scanner([[*map(re.escape, literals), "eyJ", *private_keys.LITERALS]])


def _get_chunk_scanner() -> Scanner:
    return get_scanner(((*credentials.TOKEN_TRIGGERS, credentials.JWT_TRIGGER, *private_keys.DETECTOR.triggers),))


@lru_cache(maxsize=8192)
def _is_stream_key(name: str) -> bool:
    return bool(_STREAM_KEY.search(name))


def _select_short_strings(batch: Batch, indexes: Array) -> Array:
    """Return the `indexes` of the attributes that are short strings and not JSON objects or arrays."""
    offsets = arrays.get_offsets(batch.values)
    lengths = offsets[indexes + 1] - offsets[indexes]
    indexes = indexes[(batch.types[indexes] == STRING) & (lengths > 0) & (lengths <= _MAX_CHUNK_LENGTH)]
    first_bytes = np.frombuffer(batch.values.buffers()[2] or b"", np.uint8)[offsets[indexes]]
    return np.asarray(indexes[(first_bytes != ord("{")) & (first_bytes != ord("["))])


def _has_credential(batch: Batch, indexes: Array) -> bool:
    """Return whether a trigger matches the concatenated values at `indexes`."""
    values = batch.values.take(pa.array(indexes))
    data = memoryview(values.buffers()[2])[: arrays.get_offsets(values)[-1]]
    return bool(get_prefix_scanner().scan(data)[0] and _get_chunk_scanner().scan(data)[0])


def find_chunk_fragments(batch: Batch, find_credentials: Callable[[str], MatchSpans]) -> Iterator[tuple[int, int, int]]:
    """Yield the attribute index, start and end of each fragment of a credential that is split between records.

    A stream is the values of one attribute in one thread of one tenant, or in one trace if there is no thread id.
    """
    for code in [code for code, name in enumerate(batch.key_names) if _is_stream_key(name)]:
        indexes = _select_short_strings(batch, np.flatnonzero(batch.key_codes == code))
        if len(indexes) < 2:
            continue
        rows = batch.attr_rows[indexes]
        trace_ids = arrays.fixed_binary_to_numpy(batch.get_column("trace_id"))[rows]
        by_trace = indexes[np.argsort(trace_ids.view(np.uint64)[1::2], kind="stable")]
        if not _has_credential(batch, np.concatenate((indexes, by_trace))):
            continue
        threads, tenants = batch.get_text(*_THREAD_KEYS).gather(rows), batch.get_series("tenant").gather(rows)
        streams: defaultdict[object, list[int]] = defaultdict(list)
        for index, tenant, thread, trace_id in zip(indexes.tolist(), tenants, threads, trace_ids.tolist(), strict=True):
            streams[tenant, thread or trace_id].append(index)
        for stream in (stream for stream in streams.values() if len(stream) > 1):
            for position, start, end in chunks.find_fragments(batch.values.take(stream).to_pylist(), find_credentials):
                yield stream[position], start, end


@lru_cache(maxsize=1024)
def _get_parameter_name(tool_name: str, parameters: str | None) -> str:
    """Return the name of a tool's only parameter, from its JSON Schema or from a tool name such as `set_password`."""
    try:
        schema = orjson.loads(parameters or "")
    except orjson.JSONDecodeError:
        schema = None
    properties = schema.get("properties", schema) if isinstance(schema, dict) else None
    if isinstance(properties, dict) and len(properties) == 1:
        return str(next(iter(properties)))
    normalized_name = normalize_key(tool_name)
    return normalized_name[verb.end() :] if (verb := _VERB_WITH_SECRET_ARGUMENT.search(normalized_name)) else ""


def find_unnamed_arguments(
    batch: Batch, keys: KeyClassifier, removed_values: Collection[str]
) -> Iterator[tuple[int, str, str]]:
    """Yield the attribute index, value and class of each secret that OpenInference records as a tool's only argument.

    `removed_values` were redacted elsewhere in the batch, as in the model call that requested the tool.
    """
    if "tool.name" not in batch.key_names or "input.value" not in batch.keys:
        return
    indexes = batch.positions["input.value"]
    indexes = _select_short_strings(
        batch, indexes[batch.find_attribute_indices("tool.name")[batch.attr_rows[indexes]] >= 0]
    )
    if not len(indexes):
        return
    rows = batch.attr_rows[indexes]
    tools = zip(batch.get_text("tool.name").gather(rows), batch.get_text("tool.parameters").gather(rows), strict=True)
    for index, value, tool in zip(indexes.tolist(), batch.values.take(indexes).to_pylist(), tools, strict=True):
        key = keys(_get_parameter_name(*tool))
        if value in removed_values or (key.is_secret and key.is_secret(value)):
            yield index, value, key.secret_class
