"""Decode the recursive parts of an OTLP protobuf request into Python values, one nesting level at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, repeat, starmap
from typing import Any

import numpy as np
import pyarrow as pa

from threadledger.receiver import ids, json_values, limits, protobuf_schema
from threadledger.records import arrays
from threadledger.records.arrays import Array
from threadledger.records.packing import decode_utf8
from threadledger.records.record import to_nested_value

JsonObjects = Iterator[dict[str, Any]]


def split_by_lists(elements: Iterator[Any], lists: pa.Array) -> Iterator[Iterator[Any]]:
    """Split `elements` by the list lengths of `lists`. Each group must be consumed before the next."""
    return map(islice, repeat(elements), protobuf_schema.get_list_lengths(lists).tolist(), strict=False)


def _to_texts(column: pa.Array) -> list[str]:
    return list(decode_utf8(arrays.fill_nulls_with_defaults(column)).to_pylist())


def _to_text_lists(lists: pa.Array) -> Iterator[list[str]]:
    return map(list, split_by_lists(iter(_to_texts(lists.values)), lists))


def _to_numbers(column: pa.Array) -> list[int]:
    return list(arrays.fill_nulls_with_defaults(column).to_pylist())


def _to_hex_ids(column: pa.Array, size: int) -> list[str]:
    return [ids.from_bytes(raw or b"", size) for raw in column.to_pylist()]


def _build_objects(build_object: Any, *columns: Any) -> JsonObjects:
    return map(build_object, *columns, strict=True)


@dataclass
class _PendingContainers:
    """Empty lists or dicts that their parents already reference, with their messages and reference counts."""

    containers: list[Any] = field(default_factory=list)
    messages: list[pa.Array] = field(default_factory=list)
    reference_counts: list[Array] = field(default_factory=list)


class NestedValueReader:
    """Decodes nested values and counts them against the request limits.

    Equal arrays or maps are decoded once and shared, because each model call repeats the message history.
    """

    def __init__(self, value_count: int = 0) -> None:
        self._value_count, self._byte_count = value_count, 0
        self._pending = {"array": _PendingContainers(), "map": _PendingContainers()}

    def read_containers(self, name: str, messages: pa.Array) -> tuple[Array, Array]:
        """Return the distinct arrays or maps in `messages`, and the index of each message among them."""
        containers_and_indices = self._allocate_containers(name, messages, np.ones(len(messages)))
        self._fill_containers()
        return containers_and_indices

    def read_events(self, messages: pa.Array) -> JsonObjects:
        events, attributes = self._parse_with_attributes("Event", messages)
        name, time, dropped = _to_texts(events["name"]), _to_numbers(events["time"]), _to_numbers(events["dropped"])
        return _build_objects(json_values.build_event, name, time, attributes, dropped)

    def read_links(self, messages: pa.Array) -> JsonObjects:
        links, attributes = self._parse_with_attributes("Link", messages)
        id_columns = (
            _to_hex_ids(links["trace_id"], ids.TRACE_ID_BYTES),
            _to_hex_ids(links["span_id"], ids.SPAN_ID_BYTES),
        )
        state, flags, dropped = (
            _to_texts(links["trace_state"]),
            _to_numbers(links["flags"]),
            _to_numbers(links["dropped"]),
        )
        return _build_objects(json_values.build_link, *id_columns, attributes, state, flags, dropped)

    def read_resources(self, messages: pa.Array, schema_urls: pa.Array) -> JsonObjects:
        resources, attributes = self._parse_with_attributes("Resource", messages)
        get_entity_field = resources["entities"].values.field
        keys = _to_text_lists(get_entity_field("id_keys")), _to_text_lists(get_entity_field("description_keys"))
        entities = _build_objects(
            json_values.build_entity,
            _to_texts(get_entity_field("schema_url")),
            _to_texts(get_entity_field("type")),
            *keys,
        )
        entity_lists = map(list, split_by_lists(entities, resources["entities"]))
        return _build_objects(
            json_values.build_resource,
            attributes,
            _to_texts(schema_urls),
            _to_numbers(resources["dropped"]),
            entity_lists,
        )

    def read_scopes(self, messages: pa.Array, schema_urls: pa.Array) -> JsonObjects:
        scopes, attributes = self._parse_with_attributes("Scope", messages)
        name, version = _to_texts(scopes["name"]), _to_texts(scopes["version"])
        return _build_objects(
            json_values.build_scope, name, version, attributes, _to_texts(schema_urls), _to_numbers(scopes["dropped"])
        )

    def _parse_messages(self, message: str, payloads: pa.Array) -> pa.RecordBatch:
        self._byte_count += (size := payloads.get_total_buffer_size())
        limits.check_nested_size(self._byte_count)
        if size > limits.PRECOUNT_THRESHOLD_BYTES:
            limits.check_counts(
                value_count=protobuf_schema.count_list_elements(
                    protobuf_schema.to_arrow(f"{message}_outline", payloads).columns
                )
            )
        return protobuf_schema.to_arrow(message, payloads)

    def _parse_with_attributes(self, message: str, payloads: pa.Array) -> tuple[pa.RecordBatch, list[dict[str, Any]]]:
        parsed = self._parse_messages(message, payloads)
        attributes = list(map(dict, self._read_elements(parsed["attributes"], np.ones(len(parsed)), has_keys=True)))
        self._fill_containers()
        return parsed, attributes

    def _read_elements(self, lists: pa.Array, reference_counts: Array, has_keys: bool) -> Iterator[Iterator[Any]]:
        """Return the values or key-value pairs of each list.

        Arrays and maps are empty until `_fill_containers` runs.
        """
        reference_counts = reference_counts.repeat(protobuf_schema.get_list_lengths(lists))
        self._value_count += int(reference_counts.sum())
        limits.check_counts(value_count=self._value_count)
        values = lists.values.field("value") if has_keys else lists.values
        decoded_values = decode_utf8(values.field("string")).to_numpy(zero_copy_only=False, writable=True)
        for name in ("bool", "int", "double", "bytes", "array", "map"):
            if not len(positions := protobuf_schema.find_non_null_indices(column := values.field(name))):
                continue
            if name in self._pending:
                distinct, indices = self._allocate_containers(name, column.drop_null(), reference_counts[positions])
                decoded_values[positions] = distinct.take(indices)
            else:
                decoded_values[positions] = np.fromiter(map(to_nested_value, column.drop_null().to_pylist()), object)
        elements = decoded_values.tolist()
        return split_by_lists(
            zip(_to_texts(lists.values.field("key")), elements, strict=True) if has_keys else iter(elements), lists
        )

    def _allocate_containers(self, name: str, messages: pa.Array, reference_counts: Array) -> tuple[Array, Array]:
        encoded, pending = messages.dictionary_encode(), self._pending[name]
        indices = np.asarray(encoded.indices)
        distinct = list(starmap(list if name == "array" else dict, repeat((), len(encoded.dictionary))))
        pending.containers += distinct
        pending.messages.append(encoded.dictionary)
        pending.reference_counts.append(np.bincount(indices, reference_counts))
        return np.fromiter(distinct, object), indices

    def _pop_pending_level(self) -> tuple[_PendingContainers, _PendingContainers]:
        pending, self._pending = self._pending, {"array": _PendingContainers(), "map": _PendingContainers()}
        return pending["array"], pending["map"]

    def _fill_containers(self) -> None:
        for _ in range(limits.MAX_NESTING_DEPTH):
            sequences, maps = self._pop_pending_level()
            if not (sequences.containers or maps.containers):
                return
            for pending, message, add_elements in ((sequences, "Array", list.extend), (maps, "Map", dict.update)):
                if pending.containers:
                    lists = self._parse_messages(message, pa.concat_arrays(pending.messages))["values"]
                    element_groups = self._read_elements(
                        lists, np.concatenate(pending.reference_counts), has_keys=pending is maps
                    )
                    for container, elements in zip(pending.containers, element_groups, strict=True):
                        add_elements(container, elements)
        sequences, maps = self._pop_pending_level()
        for array in sequences.containers:
            array.append(json_values.TOO_DEEP)
        for map_ in maps.containers:
            map_[""] = json_values.TOO_DEEP
