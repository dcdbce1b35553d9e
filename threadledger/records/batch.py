"""A batch of records as two flat Arrow tables."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import orjson
import polars as pl
import pyarrow as pa

from threadledger.records import arrays
from threadledger.records.arrays import LABELS, Array
from threadledger.records.record import STRING, Kind, Record, from_text, to_text

ROW_SCHEMA = pa.schema(
    {
        "log_id": LABELS,
        "seq": pa.uint64(),
        "tenant": LABELS,
        "received": pa.int64(),
        "kind": pa.uint8(),
        "trace_id": pa.binary(16),
        "span_id": pa.uint64(),
        "parent_span_id": pa.uint64(),
        "name": LABELS,
        "start": pa.uint64(),
        "end": pa.uint64(),
        "span_kind": pa.int32(),
        "status": pa.int32(),
        "flags": pa.uint32(),
        "source": LABELS,
        "redaction": LABELS,
    }
)
ATTRIBUTE_SCHEMA = pa.schema({"row": pa.int32(), "key": LABELS, "type": pa.uint8(), "value": pa.large_string()})
EMPTY_TRACE_ID = bytes(16)
# Until an attested record is packed, this key prefix specifies the part that stores each attribute.
PART_PREFIX = re.compile("^@(envelope|content|personal):")


def format_span_id(span_id: int) -> str:
    return f"{span_id:016x}" if span_id else ""


def format_trace_id(trace_id: bytes) -> str:
    return "" if trace_id == EMPTY_TRACE_ID else trace_id.hex()


def build_attribute_table(row: Any, key: Any, type_: Any, value: Any) -> pa.Table:
    """Build an attribute table from its four columns. A scalar `key` or `type_` is broadcast to all rows."""
    if isinstance(key, str):
        key = arrays.build_constant_labels(key, len(row))
    elif not isinstance(key, pa.DictionaryArray):
        key = pa.array(key, pa.large_string()).dictionary_encode()
    if isinstance(type_, int):
        type_ = np.full(len(row), type_, np.uint8)
    if isinstance(value, pl.Series):
        value = value.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
    return pa.Table.from_arrays([row, key, type_, value], schema=ATTRIBUTE_SCHEMA)


def _concat_tables(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables).unify_dictionaries().combine_chunks()


@dataclass(frozen=True)
class Batch:
    """`attrs.row` is an index into `rows`. Each column is one chunk, and no value is null."""

    rows: pa.Table
    attrs: pa.Table

    def __len__(self) -> int:
        return int(self.rows.num_rows)

    @property
    def nbytes(self) -> int:
        return int(self.rows.nbytes + self.attrs.nbytes)

    @classmethod
    def from_records(cls, records: Iterable[Record]) -> Batch:
        records = list(records)
        sources: dict[int, str] = {}
        for record in records:
            if id(record.source) not in sources:
                sources[id(record.source)] = orjson.dumps(record.source).decode()
        columns = {
            "trace_id": [bytes.fromhex(record.trace_id) or EMPTY_TRACE_ID for record in records],
            "span_id": [int(record.span_id or "0", 16) for record in records],
            "parent_span_id": [int(record.parent_span_id or "0", 16) for record in records],
            "source": [sources[id(record.source)] for record in records],
        }
        columns |= {name: [*map(attrgetter(name), records)] for name in ROW_SCHEMA.names if name not in columns}
        texts = list(chain.from_iterable(record.attributes.values() for record in records))
        types = bytearray([STRING]) * len(texts)
        for index in [index for index, value in enumerate(texts) if type(value) is not str]:
            types[index], texts[index] = to_text(texts[index])
        attrs = build_attribute_table(
            np.repeat(np.arange(len(records), dtype=np.int32), [len(record.attributes) for record in records]),
            list(chain.from_iterable(record.attributes for record in records)),
            np.frombuffer(types, np.uint8),
            texts,
        )
        return cls(pa.table(columns, schema=ROW_SCHEMA), attrs)

    @classmethod
    def concat(cls, batches: Sequence[Batch]) -> Batch:
        if len(batches) <= 1:
            return batches[0] if batches else cls.from_records([])
        starts = np.cumsum([0, *map(len, batches)]).tolist()
        attrs = [
            batch.attrs.set_column(0, "row", pa.array(batch.attr_rows + start))
            for batch, start in zip(batches, starts, strict=False)
        ]
        return cls(_concat_tables([batch.rows for batch in batches]), _concat_tables(attrs))

    def to_records(self) -> list[Record]:
        columns = {name: arrays.to_list(self.get_column(name)) for name in ROW_SCHEMA.names}
        sources = {text: orjson.loads(text) for text in set(columns["source"])}
        columns |= {
            "kind": [Kind(kind) for kind in columns["kind"]],
            "trace_id": [format_trace_id(trace_id) for trace_id in columns["trace_id"]],
            "span_id": [format_span_id(span_id) for span_id in columns["span_id"]],
            "parent_span_id": [format_span_id(span_id) for span_id in columns["parent_span_id"]],
            "source": [sources[text] for text in columns["source"]],
        }
        records = [Record(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]
        names = [PART_PREFIX.sub("", name) for name in self.key_names]
        for row, code, type_, text in zip(
            self.attr_rows.tolist(),
            self.key_codes.tolist(),
            self.types.tolist(),
            pl.Series(self.values).to_list(),
            strict=True,
        ):
            records[row].attributes[names[code]] = from_text(type_, text)
        return records

    def get_column(self, name: str) -> pa.Array:
        return arrays.combine_chunks(self.rows[name])

    def get_series(self, name: str) -> pl.Series:
        return arrays.to_series(self.get_column(name), name)

    @cached_property
    def attr_rows(self) -> Array:
        return np.asarray(arrays.combine_chunks(self.attrs["row"]))

    @cached_property
    def key_names(self) -> list[str]:
        """The dictionary that `key_codes` index. It may contain unreferenced keys."""
        return list(arrays.combine_chunks(self.attrs["key"]).dictionary.to_pylist())

    @cached_property
    def key_codes(self) -> Array:
        return np.asarray(arrays.combine_chunks(self.attrs["key"]).indices)

    @cached_property
    def types(self) -> Array:
        return np.asarray(arrays.combine_chunks(self.attrs["type"]))

    @cached_property
    def values(self) -> pa.Array:
        return arrays.combine_chunks(self.attrs["value"])

    @cached_property
    def positions(self) -> dict[str, Array]:
        """For each key that is present, its row indices in `attrs`."""
        narrow_codes = self.key_codes.astype(np.min_scalar_type(len(self.key_names)))  # small integers get a radix sort
        order = np.argsort(narrow_codes, kind="stable")
        boundaries = np.searchsorted(
            narrow_codes[order], np.arange(len(self.key_names) + 1, dtype=narrow_codes.dtype)
        ).tolist()
        positions_by_key: dict[str, Array] = {}
        for name, start, end in zip(self.key_names, boundaries, boundaries[1:], strict=False):
            if start < end:
                positions_by_key[name] = (
                    np.concatenate((positions_by_key[name], order[start:end]))
                    if name in positions_by_key
                    else order[start:end]
                )
        return positions_by_key

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(self.positions)

    def find_attribute_indices(self, *keys: str) -> Array:
        """Return, for each row, the index in `attrs` of the first of `keys` that it has, or -1."""
        indices = np.full(len(self), -1, np.int64)
        for key in reversed(keys):
            if (positions := self.positions.get(key)) is not None:
                indices[self.attr_rows[positions]] = positions
        return indices

    def get_text(self, *keys: str) -> pl.Series:
        """Return, for each row, the value of the first of `keys` that it has, or null."""
        if self.keys.isdisjoint(keys):
            return pl.Series(keys[0] if keys else "", dtype=pl.String).clear(len(self))
        indices = self.find_attribute_indices(*keys)
        return pl.Series(keys[0], self.values.take(pa.array(indices, mask=indices < 0)))

    def filter(self, mask: Any) -> Batch:
        row_mask = np.asarray(mask, bool)
        if row_mask.all():
            return self
        attribute_mask = row_mask[self.attr_rows]
        new_row_indices = (np.cumsum(row_mask, dtype=np.int32) - 1)[self.attr_rows[attribute_mask]]
        attrs = self.attrs.filter(pa.array(attribute_mask)).set_column(0, "row", pa.array(new_row_indices))
        return Batch(self.rows.filter(pa.array(row_mask)), attrs)

    def filter_by_kind(self, *kinds: Kind) -> Batch:
        return self.filter(np.isin(np.asarray(self.get_column("kind")), kinds))

    def with_attrs(self, *tables: pa.Table) -> Batch:
        """Return a batch with the attributes of `tables` appended. See `build_attribute_table`."""
        non_empty_tables = [table for table in tables if table.num_rows]
        return Batch(self.rows, _concat_tables([self.attrs, *non_empty_tables])) if non_empty_tables else self

    def filter_attrs(self, mask: Any) -> Batch:
        return Batch(self.rows, self.attrs.filter(pa.array(np.asarray(mask, bool))))

    def with_columns(self, **columns: Any) -> Batch:
        """Return a batch with `columns` of `rows` replaced. A string or an integer is broadcast to all rows."""
        rows = self.rows
        for name, value in columns.items():
            field = ROW_SCHEMA.field(name)
            if isinstance(value, str):
                value = arrays.build_constant_labels(value, len(self))
            elif isinstance(value, int):
                value = np.full(len(self), value)
            column = value if isinstance(value, pa.Array) else pa.array(value, field.type)
            rows = rows.set_column(ROW_SCHEMA.get_field_index(name), field, column.cast(field.type))
        return Batch(rows, self.attrs)
