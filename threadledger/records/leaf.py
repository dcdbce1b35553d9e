"""The RFC 9162 leaf hash of a stored record.

The entry is `HEADER` (big-endian, after the 0x00 that marks a leaf), then the name, then the envelope.
"""

from hashlib import sha256

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from threadledger.records import arrays, digests
from threadledger.records.arrays import Array
from threadledger.records.packing import ERASABLE_PARTS, SALT_BYTES, Part

FORMAT_VERSION = 1
HASH_BYTES = 32
NUMERIC_FIELDS = {
    "kind": "u1",
    "seq": ">u8",
    "received": ">i8",
    "span_id": ">u8",
    "parent_span_id": ">u8",
    "start": ">u8",
    "end": ">u8",
    "span_kind": ">i4",
    "status": ">i4",
    "flags": ">u4",
}
HEADER = np.dtype(
    [
        ("leaf", "u1"),
        ("format", "u1"),
        *NUMERIC_FIELDS.items(),
        ("trace_id", "V16"),
        ("context", "V32"),  # SHA-256 of the CONTEXT_COLUMNS, each prefixed with its 4-byte length
        ("content", "V32"),  # SHA-256 of salt and part; zeros for a part that was always empty
        ("personal", "V32"),
        ("name_length", ">u4"),
    ]
)
CONTEXT_COLUMNS = ("log_id", "tenant", "redaction", "source")
_EMPTY_SEPARATOR = pa.scalar(b"", pa.large_binary())


def compute_leaf_hashes(packed: pa.Table) -> pa.Array:
    """Return the 32-byte leaf hash of each row of `packed`, a table with `PACKED_SCHEMA`."""
    header = np.zeros(packed.num_rows, HEADER)
    header["format"] = FORMAT_VERSION
    for name in NUMERIC_FIELDS:
        header[name] = packed[name].to_numpy()
    header["trace_id"] = arrays.fixed_binary_to_numpy(arrays.combine_chunks(packed["trace_id"]))
    header["context"] = _hash_contexts(packed)
    for part in ERASABLE_PARTS:
        header[part.column] = compute_part_digests(packed, part)
    names = _get_binary_column(packed, "name")
    header["name_length"] = np.diff(arrays.get_offsets(names))
    header_bytes = arrays.to_fixed_binary(header.view(np.uint8), HEADER.itemsize).cast(pa.large_binary())
    return arrays.to_fixed_binary(
        _hash_concatenated(header_bytes, names, _get_binary_column(packed, "envelope")), HASH_BYTES
    )


def compute_part_digests(packed: pa.Table, part: Part) -> Array:
    text, salt, stored_digest = (
        _get_binary_column(packed, part.column + suffix) for suffix in ("", "_salt", "_digest")
    )
    text_length, salt_length, digest_length = (
        np.diff(arrays.get_offsets(column)) for column in (text, salt, stored_digest)
    )
    is_present = (text_length > 0) & (salt_length == SALT_BYTES) & (digest_length == 0)
    is_empty = (text_length == 0) & (salt_length == 0)
    is_erased = is_empty & (digest_length == HASH_BYTES)

    result = np.full(packed.num_rows, b"\xff" * HASH_BYTES, "V32")  # any other state indicates tampering
    result[is_empty & (digest_length == 0)] = bytes(HASH_BYTES)
    result[is_erased] = np.frombuffer(b"".join(stored_digest.filter(is_erased).to_pylist()), "V32")
    result[is_present] = np.frombuffer(
        _hash_concatenated(*(_filter_values(column, is_present, is_present | is_empty) for column in (salt, text))),
        "V32",
    )
    return result


def _filter_values(column: pa.Array, mask: Array, is_selected_or_empty: Array) -> pa.Array:
    if is_selected_or_empty.all():  # dropping only empty values needs no copy
        return arrays.join_groups(column, np.diff(np.flatnonzero(mask), prepend=-1))
    return column.filter(mask)


def _get_binary_column(packed: pa.Table, name: str) -> pa.Array:
    column = arrays.combine_chunks(packed[name])
    if pa.types.is_dictionary(column.type):
        return column.dictionary.cast(pa.large_binary()).take(column.indices)
    return column.cast(pa.large_binary())


def _hash_concatenated(*columns: pa.Array) -> bytes:
    return digests.hash_entries(pc.binary_join_element_wise(*columns, _EMPTY_SEPARATOR))


def _hash_contexts(packed: pa.Table) -> Array:
    columns = [arrays.combine_chunks(packed[name]).dictionary_encode() for name in CONTEXT_COLUMNS]
    codes = np.zeros(packed.num_rows, np.int64)
    for column in columns:
        if len(column.dictionary) > 1:
            codes = np.unique(codes * len(column.dictionary) + np.asarray(column.indices), return_inverse=True)[1]
    representative_rows = np.zeros(codes.max(initial=-1) + 1, np.int64)
    representative_rows[codes] = np.arange(len(codes))
    texts = [
        column.dictionary.cast(pa.large_binary()).take(column.indices.take(representative_rows)) for column in columns
    ]
    context_digests = [
        sha256(b"".join(len(text).to_bytes(4) + text for text in context)).digest()
        for context in zip(*(column.to_pylist() for column in texts), strict=True)
    ]
    distinct_digests: Array = np.frombuffer(b"".join(context_digests), "V32")
    return distinct_digests[codes]
