"""The result type of the protobuf and JSON decoders."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from threadledger.receiver import ids, limits
from threadledger.records import arrays
from threadledger.records.arrays import Array
from threadledger.records.batch import ROW_SCHEMA, Batch
from threadledger.records.record import JSON, Kind

Signal = Literal["traces", "logs"]
Encoding = Literal["protobuf", "json"]


@dataclass(frozen=True)
class DecodeResult:
    batch: Batch
    request_indices: Array  # for each row, the index of its request body
    refusals: list[Counter[str]]  # for each body, the number of refused records by reason

    @classmethod
    def from_columns(
        cls, signal: Signal, columns: dict[str, Any], attrs: list[pa.Table], record_counts: Array
    ) -> DecodeResult:
        """Build a result that excludes the refused records.

        `columns` has the columns of `ROW_SCHEMA` that the requests supply. `record_counts` has the record count of each
        body.
        """
        request_indices = np.repeat(np.arange(len(record_counts)), record_counts)
        empty_strings, zeros = (
            arrays.build_constant_labels("", len(request_indices)),
            pa.array(np.zeros(len(request_indices), np.uint64)),
        )
        defaults = dict.fromkeys(("log_id", "tenant", "redaction"), empty_strings) | {
            **dict.fromkeys(("seq", "parent_span_id"), zeros),
            "received": zeros.view(pa.int64()),
            "status": np.zeros(len(request_indices), np.int32),
            "kind": np.full(len(request_indices), Kind.SPAN if signal == "traces" else Kind.LOG, np.uint8),
        }
        batch = Batch(pa.table(defaults | columns, schema=ROW_SCHEMA), attrs[0]).with_attrs(*attrs[1:])

        masks_by_reason = {limits.TOO_DEEP: _find_too_deep_rows(batch)}
        if signal == "traces":
            trace_id_halves = arrays.fixed_binary_to_numpy(columns["trace_id"]).view(np.uint64)
            masks_by_reason |= {
                ids.NO_TRACE_ID: (trace_id_halves[::2] | trace_id_halves[1::2]) == 0,
                ids.NO_SPAN_ID: columns["span_id"] == 0,
            }
        refusals: list[Counter[str]] = [Counter() for _ in record_counts]
        is_accepted = np.ones(len(request_indices), bool)
        for reason, mask in masks_by_reason.items():
            for body_index in request_indices[mask & is_accepted].tolist():
                refusals[body_index][reason] += 1
            is_accepted &= ~mask
        if is_accepted.all():
            return cls(batch, request_indices, refusals)
        batch = batch.filter(is_accepted)
        # An empty source is invalid JSON, so remove it from the dictionary together with its records.
        return cls(
            batch.with_columns(source=arrays.prune_dictionary(batch.get_column("source"))),
            request_indices[is_accepted],
            refusals,
        )


def _is_empty(texts: pa.Array) -> Array:
    offsets = arrays.get_offsets(texts)
    return np.asarray(offsets[1:] == offsets[:-1])


def _find_too_deep_rows(batch: Batch) -> Array:
    """Return a mask of the rows for which `json_values.to_json` returned empty bytes."""
    sources = batch.get_column("source")
    rows: Array = _is_empty(sources.dictionary)[np.asarray(sources.indices)]
    rows[batch.attr_rows[(batch.types == JSON) & _is_empty(batch.values)]] = True
    return rows
