"""The stored form of records: the attributes in three parts, two of which are erasable.

A part is a sequence of fields, each `0xFF key 0xFE type value`. Keys and values are UTF-8, in which those two bytes
never occur, so nothing is escaped and SQL can search a part directly.
"""

import hashlib
from collections.abc import Callable
from enum import IntEnum

import numpy as np
import orjson
import polars as pl
import pyarrow as pa

from threadledger.records import arrays
from threadledger.records.arrays import Array
from threadledger.records.batch import PART_PREFIX, ROW_SCHEMA, Batch, build_attribute_table
from threadledger.records.record import BOOL, DOUBLE, INT, JSON

FIELD_DELIMITER, VALUE_DELIMITER = b"\xff", b"\xfe"
SALT_BYTES = 16
TYPE_CODES = b"sidbjyn"
PERSONAL_RESOURCE = "@resource"


class Part(IntEnum):
    ENVELOPE = 0
    CONTENT = 1
    PERSONAL = 2

    @property
    def column(self) -> str:
        return self.name.lower()


ERASABLE_PARTS = (Part.CONTENT, Part.PERSONAL)
PACKED_SCHEMA = pa.schema(
    [
        *ROW_SCHEMA,
        *((part.column, pa.large_binary()) for part in Part),
        *((f"{part.column}_{suffix}", pa.large_binary()) for suffix in ("salt", "digest") for part in ERASABLE_PARTS),
    ]
)

_TYPE_INDEX = np.zeros(256, np.int32)
_TYPE_INDEX[list(TYPE_CODES)] = range(len(TYPE_CODES))


def _get_parts_by_type(key: str, get_part: Callable[[str], Part]) -> list[Part]:
    if prefix_match := PART_PREFIX.match(key):
        return [Part[prefix_match[1].upper()]] * len(TYPE_CODES)
    part = Part.PERSONAL if key == PERSONAL_RESOURCE else get_part(key)
    numeric_part = Part.ENVELOPE if part == Part.CONTENT and key != "@body" else part
    return [numeric_part if type_ in (INT, DOUBLE, BOOL) else part for type_ in TYPE_CODES]


def _encode_key_and_type(batch: Batch) -> Array:
    keys, types = batch.key_codes * len(TYPE_CODES), _TYPE_INDEX[batch.types]
    return np.asarray(keys + types)


def assign_parts(batch: Batch, get_part: Callable[[str], Part]) -> Array:
    """Return the part of each attribute. Numbers and booleans are not content, except as a log body."""
    by_key_and_type = [part for key in batch.key_names for part in _get_parts_by_type(key, get_part)]
    return np.array(by_key_and_type, np.uint8)[_encode_key_and_type(batch)]


def pack_batch(batch: Batch, get_part: Callable[[str], Part], seed: bytes) -> pa.Table:
    """Pack `batch`. Salts are derived from `seed`, so that packing a spool segment again produces the same bytes."""
    batch = _extract_personal_resource(batch, get_part)
    keys = [PART_PREFIX.sub("", key).encode() for key in batch.key_names]
    field_headers = pa.array(
        [FIELD_DELIMITER + key + VALUE_DELIMITER + bytes([type_]) for key in keys for type_ in TYPE_CODES],
        pa.large_binary(),
    )
    # polars keeps views of the bytes, so each value is copied only once, directly to its destination.
    segments = pl.concat([pl.Series(field_headers), pl.Series(batch.values.view(pa.large_binary()))], rechunk=True)
    header_indices, parts = _encode_key_and_type(batch), assign_parts(batch, get_part)

    columns = {}
    for part in Part:
        positions = np.flatnonzero(parts == part)
        rows = batch.attr_rows[positions]
        if (rows[1:] < rows[:-1]).any():
            positions = positions[np.argsort(rows, kind="stable")]
        counts = np.bincount(rows, minlength=len(batch))
        fields = segments.gather(
            np.column_stack((header_indices[positions], positions + len(field_headers))).astype(np.uint32).ravel()
        )
        columns[part.column] = arrays.join_groups(fields.to_arrow(compat_level=pl.CompatLevel.oldest()), 2 * counts)
        if part in ERASABLE_PARTS:
            salts = hashlib.shake_128(seed + bytes([part])).digest(SALT_BYTES * int(np.count_nonzero(counts)))
            columns[f"{part.column}_salt"] = arrays.scatter_values(salts, SALT_BYTES, counts > 0)
            columns[f"{part.column}_digest"] = arrays.scatter_values(b"", 0, counts > 0)
    return pa.table(dict(zip(ROW_SCHEMA.names, batch.rows.columns, strict=True)) | columns, schema=PACKED_SCHEMA)


def unpack_batch(packed: pa.Table) -> Batch:
    """Build a batch from the `ROW_SCHEMA` columns and the parts that `packed` contains."""
    rows = packed.select(ROW_SCHEMA.names).cast(ROW_SCHEMA).unify_dictionaries().combine_chunks()
    tables = [
        _parse_fields(arrays.combine_chunks(packed[part.column])) for part in Part if part.column in packed.column_names
    ]
    return _restore_personal_resource(Batch(rows, tables[0]).with_attrs(*tables[1:]))


def _parse_fields(part: pa.Array) -> pa.Table:
    part = part.cast(pa.large_binary())
    offsets = arrays.get_offsets(part)
    data = np.frombuffer(part.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    delimiters = np.flatnonzero(data >= VALUE_DELIMITER[0])
    # A field is 0xFF followed by 0xFE. Any other sequence indicates tampering, which the leaf hash detects.
    is_field_start = data[delimiters] == FIELD_DELIMITER[0]
    complete_fields = np.flatnonzero(is_field_start[:-1] & ~is_field_start[1:])
    starts, value_delimiters, ends = (
        delimiters[complete_fields],
        delimiters[complete_fields + 1],
        np.append(delimiters, len(data))[complete_fields + 2],
    )
    keys = _slice_ranges(data, starts + 1, value_delimiters).dictionary_encode()
    return build_attribute_table(
        np.repeat(np.arange(len(part), dtype=np.int32), np.diff(np.searchsorted(starts, offsets - offsets[0]))),
        arrays.build_labels(np.asarray(keys.indices), decode_utf8(keys.dictionary)),
        data.take(value_delimiters + 1, mode="clip"),
        decode_utf8(_slice_ranges(data, np.minimum(value_delimiters + 2, ends), ends)),
    )


def _slice_ranges(data: Array, starts: Array, ends: Array) -> pa.Array:
    offsets = np.zeros(2 * len(starts) + 1, np.int64)
    offsets[1::2], offsets[2::2] = starts, ends
    segments = pa.Array.from_buffers(
        pa.large_binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    )
    return segments.take(np.arange(1, len(offsets), 2, dtype=np.int32))


def decode_utf8(values: pa.Array) -> pa.Array:
    """Decode `values`, replacing invalid UTF-8 with U+FFFD."""
    try:
        return values.cast(pa.large_string())
    except pa.ArrowInvalid:
        texts = [value and value.decode(errors="replace") for value in values.to_pylist()]
        return pa.array(texts, pa.large_binary()).cast(pa.large_string())


def _extract_personal_resource(batch: Batch, get_part: Callable[[str], Part]) -> Batch:
    """Move personal resource attributes into the personal part, so that they are erasable like span attributes."""
    column = batch.get_column("source")
    sources = [orjson.loads(text) for text in column.dictionary.to_pylist()]
    personal_attributes = [
        {key: resource.pop(key) for key in list(resource) if get_part(key) == Part.PERSONAL}
        for resource in (source.get("resource", {}) for source in sources)
    ]
    if not any(personal_attributes):
        return batch
    codes: Array = np.asarray(column.indices)
    rows = np.flatnonzero(np.array([bool(attributes) for attributes in personal_attributes])[codes]).astype(np.int32)
    values = pa.array(
        [orjson.dumps(attributes).decode() for attributes in personal_attributes], pa.large_string()
    ).take(codes[rows])
    stripped_sources = arrays.build_labels(codes, [orjson.dumps(source).decode() for source in sources])
    return batch.with_columns(source=stripped_sources).with_attrs(
        build_attribute_table(rows, PERSONAL_RESOURCE, JSON, values)
    )


def _restore_personal_resource(batch: Batch) -> Batch:
    if PERSONAL_RESOURCE not in batch.key_names:
        return batch
    pairs = list(zip(batch.get_series("source"), batch.get_text(PERSONAL_RESOURCE), strict=True))
    merged_sources = {}
    for text, personal_json in set(pairs):
        source = orjson.loads(text)
        source.setdefault("resource", {}).update(orjson.loads(personal_json or "{}"))
        merged_sources[text, personal_json] = orjson.dumps(source).decode()
    attribute_mask = batch.key_codes != batch.key_names.index(PERSONAL_RESOURCE)
    return batch.filter_attrs(attribute_mask).with_columns(source=[merged_sources[pair] for pair in pairs])
