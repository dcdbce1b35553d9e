"""Vectorized conversions between Arrow, NumPy and polars."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]
LABELS = pa.dictionary(pa.int32(), pa.large_string())


def build_labels(codes: Array, values: Sequence[str] | pa.Array) -> pa.DictionaryArray:
    dictionary = pa.array(values, pa.large_string())
    return pa.DictionaryArray.from_arrays(pa.array(codes, pa.int32()), dictionary, safe=False)


def build_constant_labels(value: str, length: int) -> pa.DictionaryArray:
    return build_labels(np.zeros(length, np.int32), [value])


def prune_dictionary(column: pa.DictionaryArray) -> pa.DictionaryArray:
    """Remove the dictionary values that no row references."""
    used_codes = column.indices.dictionary_encode()
    return pa.DictionaryArray.from_arrays(used_codes.indices, column.dictionary.take(used_codes.dictionary), safe=False)


def fill_nulls_with_defaults(column: pa.Array) -> pa.Array:
    """Replace nulls with empty bytes or zero, which ptars and `take` store in null slots, by dropping the bitmap."""
    if not column.null_count:
        return column
    return pa.Array.from_buffers(column.type, len(column), [None, *column.buffers()[1:]], offset=column.offset)


def combine_chunks(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def get_offsets(array: pa.Array) -> Array:
    """Return the offsets buffer of a large string or large binary array."""
    if not len(array):
        return np.zeros(1, np.int64)
    return np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, array.offset * 8)


def join_groups(values: pa.Array, counts: Array) -> pa.Array:
    """Concatenate each group of `counts[i]` adjacent `values`, without copying."""
    group_offsets = get_offsets(values)[np.concatenate(([0], np.cumsum(counts)))]
    data = values.buffers()[2] or pa.py_buffer(b"")
    return pa.Array.from_buffers(pa.large_binary(), len(counts), [None, pa.py_buffer(group_offsets), data])


def to_fixed_binary(data: bytes | Array, width: int) -> pa.Array:
    buffer = pa.py_buffer(data)
    return pa.Array.from_buffers(pa.binary(width), buffer.size // width, [None, buffer])


def fixed_binary_to_numpy(array: pa.Array) -> Array:
    """View a fixed-size binary array as one NumPy void value per row."""
    width = array.type.byte_width
    return np.frombuffer(array.buffers()[1] or b"", f"V{width}", len(array), array.offset * width)


def scatter_values(data: bytes | Array, width: int, mask: Array) -> pa.Array:
    """Assign consecutive `width`-byte values of `data` to the rows in `mask`, and empty values to the other rows."""
    value_offsets = np.concatenate(([0], np.cumsum(mask, dtype=np.int64) * width))
    return pa.Array.from_buffers(pa.large_binary(), len(mask), [None, pa.py_buffer(value_offsets), pa.py_buffer(data)])


def to_series(array: pa.Array, name: str = "") -> pl.Series:
    if pa.types.is_dictionary(array.type):
        values = pl.Series(name, array.dictionary)
        if len(values) == 1:
            return values.new_from_index(0, len(array))
        return values.gather(pl.Series(array.indices.to_numpy().astype(np.uint32)))
    return pl.Series(name, array)


def to_list(array: pa.Array) -> list[Any]:
    if pa.types.is_dictionary(array.type):
        return list(map(array.dictionary.to_pylist().__getitem__, array.indices.to_numpy().tolist()))
    return pl.Series(array).to_list()
