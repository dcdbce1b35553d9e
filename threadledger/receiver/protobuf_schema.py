"""OTLP's protobuf messages, declared so that ptars can decode them into Arrow. Only this module imports ptars.

The declarations are wire-compatible with the official ones. Strings are `bytes`, so that invalid UTF-8 does not fail
the request. Arrays and maps are `bytes`, because Arrow has no recursive types. A record's attributes are also `bytes`:
most are duplicates, and only the distinct ones are decoded further.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import ptars
import pyarrow as pa
from google.protobuf import descriptor_pb2, descriptor_pool

from threadledger.errors import BadInput
from threadledger.records.arrays import Array

# Each field is its name, its number and its type, with * for a repeated one.
_MESSAGES = {
    "Value": "string 1 bytes, bool 2 bool, int 3 int64, double 4 double, array 5 bytes, map 6 bytes, bytes 7 bytes",
    "Attribute": "key 1 bytes, value 2 Value",
    "Array": "values 1 Value*",
    "Map": "values 1 Attribute*",
    "Entity": "schema_url 1 bytes, type 2 bytes, id_keys 3 bytes*, description_keys 4 bytes*",
    "Resource": "attributes 1 Attribute*, dropped 2 uint32, entities 3 Entity*",
    "Scope": "name 1 bytes, version 2 bytes, attributes 3 Attribute*, dropped 4 uint32",
    "Event": "time 1 fixed64, name 2 bytes, attributes 3 Attribute*, dropped 4 uint32",
    "Link": "trace_id 1 bytes, span_id 2 bytes, trace_state 3 bytes, attributes 4 Attribute*, dropped 5 uint32,"
    " flags 6 fixed32",
    "Status": "message 2 bytes, code 3 int32",
    "traces": "trace_id 1 bytes, span_id 2 bytes, trace_state 3 bytes, parent_span_id 4 bytes, name 5 bytes,"
    " span_kind 6 int32, start 7 fixed64, end 8 fixed64, attributes 9 bytes*, dropped 10 uint32, events 11 bytes*,"
    " dropped_events 12 uint32, links 13 bytes*, dropped_links 14 uint32, status 15 Status, flags 16 fixed32",
    "logs": "start 1 fixed64, span_kind 2 int32, severity_text 3 bytes, body 5 Value, attributes 6 bytes*,"
    " dropped 7 uint32, flags 8 fixed32, trace_id 9 bytes, span_id 10 bytes, end 11 fixed64, name 12 bytes",
    "members": "values 1 bytes*",
    "metrics": "gauge 5 members, sum 7 members, histogram 9 members, exponential 10 members, summary 11 members",
}
# An outline declares only the repeated fields, to count a message's values before it is decoded.
for _name in ("traces", "logs", "Array", "Map", "Resource", "Scope", "Event", "Link"):
    _lists = (
        declaration.rpartition(" ")[0] for declaration in _MESSAGES[_name].split(",") if declaration.endswith("*")
    )
    _MESSAGES[f"{_name}_outline"] = ",".join(f"{declaration} bytes*" for declaration in _lists)
for _record in ("traces", "logs", "metrics", "traces_outline", "logs_outline"):
    _MESSAGES |= {
        f"{_record}_scope": f"scope 1 bytes, records 2 {_record}*, schema_url 3 bytes",
        f"{_record}_resource": f"resource 1 bytes, scopes 2 {_record}_scope*, schema_url 3 bytes",
        f"{_record}_request": f"resources 1 {_record}_resource*",
    }


def _build_file_descriptor() -> Any:
    field_descriptor = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="wire.proto", package="wire", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for declaration in fields.split(","):
            field_name, number, type_name = declaration.split()
            label = field_descriptor.LABEL_REPEATED if type_name.endswith("*") else field_descriptor.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if (type_name := type_name.rstrip("*")) in _MESSAGES:
                field.type, field.type_name = field_descriptor.TYPE_MESSAGE, f".wire.{type_name}"
            else:
                field.type = getattr(field_descriptor, f"TYPE_{type_name.upper()}")
    return descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())


_FILE = _build_file_descriptor()
_HANDLERS = ptars.HandlerPool([_FILE], ptars.PtarsConfig(use_large_binary=True))


def to_arrow(message: str, payloads: list[bytes] | pa.Array) -> pa.RecordBatch:
    handler = _HANDLERS.get_for_message(_FILE.message_types_by_name[message])
    try:
        if isinstance(payloads, list):
            return handler.list_to_record_batch(payloads)
        return handler.array_to_record_batch(payloads.cast(pa.binary()))
    except KeyboardInterrupt, SystemExit, MemoryError:
        raise
    except BaseException as error:  # a length overflow makes ptars panic, which is not an Exception
        raise BadInput(f"the body is not OTLP protobuf: {error}") from None


def count_list_elements(columns: Iterable[pa.Array]) -> int:
    """Return the total number of elements in the list-typed `columns`."""
    return sum(len(column.values) for column in columns if pa.types.is_list(column.type))


def get_list_lengths(lists: pa.Array) -> Array:
    offsets = np.frombuffer(lists.buffers()[1], np.int32, len(lists) + 1, lists.offset * 4)
    return offsets[1:] - offsets[:-1]


def find_non_null_indices(column: pa.Array) -> Array:
    """Return the indices of the non-null values. `column` must not be a slice."""
    if (null_count := column.null_count) in (0, len(column)):
        return np.arange(len(column) - null_count)
    validity_bitmap = np.frombuffer(column.buffers()[0], np.uint8)
    return np.unpackbits(validity_bitmap, count=len(column), bitorder="little").nonzero()[0]


def count_data_points(body: bytes) -> int:
    metrics = to_arrow("metrics_request", [body])["resources"].values.field("scopes").values.field("records").values
    return sum(len(metrics.field(kind.name).field("values").values) for kind in metrics.type)
