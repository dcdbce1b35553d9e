"""Decode OTLP protobuf one column at a time."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from threadledger.receiver import ids, json_values, limits, protobuf_schema
from threadledger.receiver.decode_result import DecodeResult, Signal
from threadledger.receiver.json_values import to_json
from threadledger.receiver.nested_values import NestedValueReader, split_by_lists
from threadledger.records import arrays
from threadledger.records.arrays import Array
from threadledger.records.batch import build_attribute_table
from threadledger.records.packing import decode_utf8
from threadledger.records.record import BOOL, BYTES, DOUBLE, EMPTY, INT, JSON, STRING, escape_client_key, to_text

_TYPES = {"int": INT, "double": DOUBLE, "bool": BOOL, "bytes": BYTES, "array": JSON, "map": JSON}

SourceKey = tuple[bytes, bytes, bytes, bytes]
"""A resource and a scope, each with its schema URL."""
# Exporters repeat their sources in every request. `lru_cache` cannot decode all cache misses in one call.
_SOURCE_CACHE: dict[SourceKey, bytes] = {}
_MAX_CACHED_SOURCES, _MAX_CACHED_SOURCE_BYTES = 1024, 8192
_MAX_CACHED_CONTAINER_BYTES = 256


def decode_requests(bodies: list[bytes], signal: Signal) -> DecodeResult:
    for body in bodies:
        if len(body) > limits.PRECOUNT_THRESHOLD_BYTES:
            _count_values(protobuf_schema.to_arrow(f"{signal}_outline_request", [body]))
    return _ProtobufDecoder(protobuf_schema.to_arrow(f"{signal}_request", bodies), signal).decode_records()


def _count_values(requests: pa.RecordBatch) -> int:
    """Return the number of values in `requests`. Raise if the record or value count exceeds its limit."""
    scopes = requests["resources"].values.field("scopes").values
    records = scopes.field("records").values
    value_count = protobuf_schema.count_list_elements(map(records.field, range(records.type.num_fields)))
    limits.check_counts(max(len(records), len(scopes), len(requests["resources"].values)), value_count)
    return value_count


def _get_parent_indices(lists: pa.Array) -> Array:
    return np.arange(len(lists), dtype=np.int32).repeat(protobuf_schema.get_list_lengths(lists))


def _build_labels(column: pa.Array, rename: Callable[[str], str] | None = None) -> pa.Array:
    encoded = arrays.fill_nulls_with_defaults(column).dictionary_encode()
    names = decode_utf8(encoded.dictionary)
    return arrays.build_labels(encoded.indices, [*map(rename, names.to_pylist())] if rename else names)


def _normalize_ids(column: pa.Array, size: int) -> bytes:
    """Return the concatenated ids of `column`, with zeros for a missing or invalid id."""
    offsets = arrays.get_offsets(column)
    lengths = offsets[1:] - offsets[:-1]
    has_exact_size = lengths == size
    irregular_rows = (~has_exact_size & (lengths > 0)).nonzero()[0].tolist()
    regular_ids = column.filter(pa.array(has_exact_size)) if irregular_rows else column
    normalized_ids = np.zeros(len(column), f"V{size}")
    normalized_ids[has_exact_size] = np.frombuffer(
        regular_ids.buffers()[2] or b"", normalized_ids.dtype, np.count_nonzero(has_exact_size)
    )
    for row in irregular_rows:
        normalized_ids[row] = bytes.fromhex(ids.from_bytes(column[row].as_py(), size)) or bytes(size)
    return normalized_ids.tobytes()


def _to_string_array(texts: list[bytes]) -> pa.Array:
    return pa.array(texts, pa.large_binary()).view(pa.large_string())


def _serialize_containers(reader: NestedValueReader, name: str, messages: pa.Array) -> pa.Array:
    distinct, indices = reader.read_containers(name, messages)
    return _to_string_array([*map(to_json, distinct)]).take(indices)


@lru_cache(256)
def _serialize_small_containers(name: str, messages: tuple[bytes, ...]) -> pa.Array:
    """Serialize and cache `messages`. Most requests repeat a few small arrays, such as finish reasons."""
    return _serialize_containers(NestedValueReader(), name, pa.array(messages, pa.large_binary()))


class _ProtobufDecoder:
    def __init__(self, requests: pa.RecordBatch, signal: Signal) -> None:
        self._reader = NestedValueReader(_count_values(requests))
        self._requests = requests["resources"]
        self._resources = self._requests.values
        self._scopes = self._resources.field("scopes").values
        self._records = self._scopes.field("records").values
        self._signal = signal

    def decode_records(self) -> DecodeResult:
        get_field = self._records.field
        scope_indices = _get_parent_indices(self._scopes.field("records"))
        resource_indices = _get_parent_indices(self._resources.field("scopes"))
        columns = {
            "trace_id": arrays.to_fixed_binary(
                _normalize_ids(get_field("trace_id"), ids.TRACE_ID_BYTES), ids.TRACE_ID_BYTES
            ),
            "span_id": ids.to_uint64(_normalize_ids(get_field("span_id"), ids.SPAN_ID_BYTES)),
            "name": _build_labels(get_field("name")),
            "source": self._build_sources(scope_indices, resource_indices),
            **{
                name: arrays.fill_nulls_with_defaults(get_field(name))
                for name in ("start", "end", "span_kind", "flags")
            },
        }
        if self._signal == "traces":
            columns["parent_span_id"] = ids.to_uint64(_normalize_ids(get_field("parent_span_id"), ids.SPAN_ID_BYTES))
            columns["status"] = arrays.fill_nulls_with_defaults(get_field("status").field("code"))
        record_counts = np.bincount(
            _get_parent_indices(self._requests)[resource_indices][scope_indices], minlength=len(self._requests)
        )
        return DecodeResult.from_columns(
            self._signal,
            columns,
            [self._build_attributes(get_field("attributes")), *self._build_field_attributes()],
            record_counts,
        )

    def _build_sources(self, scope_indices: Array, resource_indices: Array) -> pa.Array:
        def pair_with_schema_urls(structs: pa.Array, name: str) -> list[tuple[bytes, bytes]]:
            columns = (
                arrays.fill_nulls_with_defaults(structs.field(field_name)).to_pylist()
                for field_name in (name, "schema_url")
            )
            return list(zip(*columns, strict=True))

        resources, distinct = pair_with_schema_urls(self._resources, "resource"), dict[SourceKey, int]()
        codes = [
            distinct.setdefault(resources[resource] + scope, len(distinct))
            for resource, scope in zip(
                resource_indices.tolist(), pair_with_schema_urls(self._scopes, "scope"), strict=True
            )
        ]
        limits.check_size(sum(len(source[0]) + len(source[1]) for source in distinct))
        texts_by_source = {source: _SOURCE_CACHE.get(source, b"") for source in distinct}
        if uncached_sources := [source for source, text in texts_by_source.items() if not text]:
            texts_by_source |= self._read_sources(uncached_sources)
        return arrays.build_labels(
            np.array(codes, np.int32)[scope_indices], _to_string_array(list(texts_by_source.values()))
        )

    def _read_sources(self, sources: list[SourceKey]) -> dict[SourceKey, bytes]:
        columns = [pa.array(column, pa.large_binary()) for column in zip(*sources, strict=True)]
        decoded_sources = zip(
            sources, self._reader.read_resources(*columns[:2]), self._reader.read_scopes(*columns[2:]), strict=True
        )
        texts = {source: to_json(resource | {"scope": scope}) for source, resource, scope in decoded_sources}
        for source, text in texts.items():
            if len(_SOURCE_CACHE) >= _MAX_CACHED_SOURCES:
                _SOURCE_CACHE.clear()
            if sum(map(len, source)) <= _MAX_CACHED_SOURCE_BYTES:
                _SOURCE_CACHE[source] = text
        return texts

    def _build_attributes(self, lists: pa.Array) -> pa.Table:
        encoded = lists.values.dictionary_encode()
        distinct = protobuf_schema.to_arrow("Attribute", encoded.dictionary)
        keys = _build_labels(distinct["key"], escape_client_key).take(encoded.indices)
        return self._build_typed_attributes(
            _get_parent_indices(lists), keys, distinct["value"], np.asarray(encoded.indices)
        )

    def _build_typed_attributes(self, rows: Array, keys: Any, values: pa.Array, value_indices: Array) -> pa.Table:
        """Build an attribute table in which `rows[i]` has `values[value_indices[i]]`, converted to text."""
        strings = values.field("string")
        types = np.full(len(values), EMPTY, np.uint8)
        types[protobuf_schema.find_non_null_indices(strings)] = STRING
        chunks, text_indices, offset = (
            [decode_utf8(arrays.fill_nulls_with_defaults(strings))],
            np.arange(len(values)),
            len(values),
        )
        for name, type_ in _TYPES.items():
            if len(positions := protobuf_schema.find_non_null_indices(column := values.field(name))):
                chunks.append(self._convert_to_text(name, column.take(positions)))
                types[positions], text_indices[positions] = type_, np.arange(offset, offset := offset + len(positions))
        texts = pa.concat_arrays(chunks) if len(chunks) > 1 else chunks[0]
        return build_attribute_table(
            rows, keys, types.take(value_indices), texts.take(text_indices.take(value_indices))
        )

    def _convert_to_text(self, name: str, values: pa.Array) -> pa.Array:
        if name in ("int", "bool"):
            return pc.cast(values, pa.large_string())
        if name in ("array", "map"):
            if values.nbytes <= _MAX_CACHED_CONTAINER_BYTES:
                return _serialize_small_containers(name, tuple(values.to_pylist()))
            return _serialize_containers(self._reader, name, values)
        return pa.array([to_text(value)[1] for value in values.to_pylist()], pa.large_string())

    def _build_field_attributes(self) -> list[pa.Table]:
        get_field, count_fields = self._records.field, ["dropped"]
        if self._signal == "traces":
            count_fields += ["dropped_events", "dropped_links"]
            tables = [
                self._build_text_field("@trace_state", get_field("trace_state")),
                self._build_text_field("@status.message", get_field("status").field("message")),
                self._build_list_field("@events", get_field("events"), self._reader.read_events),
                self._build_list_field("@links", get_field("links"), self._reader.read_links),
            ]
        else:
            rows = protobuf_schema.find_non_null_indices(get_field("body"))
            body = self._build_typed_attributes(rows, "@body", get_field("body"), rows)
            if not (has_body := np.asarray(body["type"]) != EMPTY).all():
                body = body.filter(has_body)
            tables = [self._build_text_field("@severity_text", get_field("severity_text")), body]
        if any(get_field(name).null_count < len(self._records) for name in count_fields):
            dropped = np.column_stack(
                [np.asarray(arrays.fill_nulls_with_defaults(get_field(name))) for name in count_fields]
            )
            rows = np.flatnonzero(dropped.any(axis=1))
            texts = [to_json(json_values.build_dropped_counts(*row_counts)) for row_counts in dropped[rows].tolist()]
            tables.append(build_attribute_table(rows, "@dropped", JSON, texts))
        return [table for table in tables if table is not None]

    def _build_text_field(self, key: str, column: pa.Array) -> pa.Table | None:
        if column.null_count == len(column) or not len(rows := np.flatnonzero(np.diff(arrays.get_offsets(column)))):
            return None
        return build_attribute_table(rows, key, STRING, decode_utf8(column.take(rows)))

    def _build_list_field(
        self, key: str, lists: pa.Array, read_elements: Callable[[pa.Array], Iterator[Any]]
    ) -> pa.Table | None:
        if not len(lists.values):
            return None
        rows = np.flatnonzero(protobuf_schema.get_list_lengths(lists))
        texts = [
            to_json(elements) for elements in map(list, split_by_lists(read_elements(lists.values), lists)) if elements
        ]
        return build_attribute_table(rows, key, JSON, _to_string_array(texts))
