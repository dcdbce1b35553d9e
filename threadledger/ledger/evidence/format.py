"""Converts between a stored record and a JSON line from which its leaf hash can be recomputed."""

from base64 import b64decode
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from threadledger.ledger.signed_notes import to_base64
from threadledger.records.packing import ERASABLE_PARTS, FIELD_DELIMITER, PACKED_SCHEMA, VALUE_DELIMITER

FORMAT = "threadledger evidence 1"
STATEMENT = "statement.json"
RECORDS = "records.jsonl"
SEALS = "seals.json"
SUMMARY = "summary.json"
REPORT = "report.html"

Line = dict[str, Any]

_VERBATIM_COLUMNS = ("log_id", "tenant", "kind", "name", "span_kind", "status", "flags", "redaction", "source")
_INT64_COLUMNS = ("seq", "received", "start", "end")  # stored as strings: many JSON parsers round 64-bit numbers
_SPAN_ID_COLUMNS = ("span_id", "parent_span_id")


def encode_lines(packed: pa.Table, paths: Sequence[Sequence[bytes] | None]) -> Iterator[Line]:
    for row, path in zip(packed.to_pylist(), paths, strict=True):
        line = {name: row[name] for name in _VERBATIM_COLUMNS} | {name: str(row[name]) for name in _INT64_COLUMNS}
        line |= {"trace_id": row["trace_id"].hex(), **{name: f"{row[name]:016x}" for name in _SPAN_ID_COLUMNS}}
        line["envelope"] = _unpack_attributes(row["envelope"])
        for name in (part.column for part in ERASABLE_PARTS):
            if row[f"{name}_digest"]:
                line[name] = {"erased": row[f"{name}_digest"].hex()}
            elif row[name]:
                line[name] = {"salt": row[f"{name}_salt"].hex(), "attributes": _unpack_attributes(row[name])}
            else:
                line[name] = None
        yield line | {"proof": list(map(to_base64, path or ()))}


def _unpack_attributes(part: bytes) -> list[tuple[str, str, str]]:
    fields = (field.partition(VALUE_DELIMITER) for field in part.split(FIELD_DELIMITER)[1:])
    return [(key.decode(), typed_value[:1].decode(), typed_value[1:].decode()) for key, _, typed_value in fields]


def decode_lines(lines: Sequence[Line]) -> tuple[pa.Table, list[list[bytes]]]:
    """Return the packed rows and their inclusion proofs. Malformed input raises one of FORMAT_ERRORS."""
    rows = []
    for line in lines:
        row = {name: line[name] for name in _VERBATIM_COLUMNS} | {name: int(line[name]) for name in _INT64_COLUMNS}
        row |= {"trace_id": bytes.fromhex(line["trace_id"]), **{name: int(line[name], 16) for name in _SPAN_ID_COLUMNS}}
        row["envelope"] = _pack_attributes(line["envelope"])
        for name in (part.column for part in ERASABLE_PARTS):
            part_fields = line[name] or {}
            row[name] = _pack_attributes(part_fields.get("attributes", ()))
            row[f"{name}_salt"], row[f"{name}_digest"] = (
                bytes.fromhex(part_fields.get(key, "")) for key in ("salt", "erased")
            )
        if None in row.values():
            raise ValueError("a field is null")
        rows.append(row)
    paths = [[b64decode(node, validate=True) for node in line["proof"]] for line in lines]
    return pa.Table.from_pylist(rows, PACKED_SCHEMA), paths


FORMAT_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError)


def _pack_attributes(attributes: Sequence[tuple[str, str, str]]) -> bytes:
    return b"".join(
        FIELD_DELIMITER + key.encode() + VALUE_DELIMITER + bytes([ord(type_)]) + value.encode()
        for key, type_, value in attributes
    )


def is_erased(line: Line) -> bool:
    return any("erased" in (line[part.column] or ()) for part in ERASABLE_PARTS)
