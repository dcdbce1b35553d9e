"""The columns that every record has, independent of its dialect."""

from typing import Any

import numpy as np
import orjson
import polars as pl
import pyarrow as pa
import xxhash

from threadledger.common.timestamps import MAX_TIMESTAMP_NS
from threadledger.processors.derivation.schema import FLAG, ID, LABEL, TIME, TRACE_ID, UINT8, Columns
from threadledger.records import arrays
from threadledger.records.batch import Batch

POINTER: Columns = {"log_id": LABEL, "seq": ID, "received": TIME, "trace_id": TRACE_ID, "span_id": ID}
FIELD_COLUMNS: Columns = {
    **POINTER,
    "parent_span_id": ID,
    "name": LABEL,
    "start": TIME,
    "end": TIME,
    "span_kind": UINT8,
    "status": UINT8,
    "service": LABEL,
    "environment": LABEL,
    "scope": LABEL,
    "process_key": ID,  # a hash of `_PROCESS_ATTRIBUTES`, or 0 if the resource has none
}
DERIVED_COLUMNS: Columns = {"resent_differently": FLAG}
_PROCESS_ATTRIBUTES = (
    "service.instance.id",
    "process.pid",
    "container.id",
    "k8s.pod.name",
    "host.name",
    "faas.instance",
)
ARRIVAL_ORDER = ["received", "log_id", "seq"]  # the order in which records count as received


def get_clipped_series(batch: Batch, name: str, low: int, high: int, dtype: type[np.integer]) -> pl.Series:
    """Return the column `name` clipped to a valid range. The record keeps the original value."""
    return pl.Series(name, np.clip(np.asarray(batch.get_column(name)), low, high).astype(dtype))


def get_pointer_series(batch: Batch) -> list[pl.Series]:
    return [batch.get_series(name) for name in ("tenant", *POINTER)]


def extract_base_fields(batch: Batch) -> pl.DataFrame:
    return pl.DataFrame(
        [
            *get_pointer_series(batch),
            batch.get_series("parent_span_id"),
            batch.get_series("name"),
            *(get_clipped_series(batch, name, 0, MAX_TIMESTAMP_NS, np.int64) for name in ("start", "end")),
            *(get_clipped_series(batch, name, 0, 255, np.uint8) for name in ("span_kind", "status")),
            *_extract_source_columns(batch.get_column("source")),
        ]
    )


def _extract_source_columns(column: pa.DictionaryArray) -> list[pl.Series]:
    sources = [orjson.loads(text) for text in column.dictionary.to_pylist()]
    resources = [source.get("resource", {}) for source in sources]
    values_by_column = {
        "service": [resource.get("service.name") for resource in resources],
        "environment": [
            resource.get("deployment.environment.name") or resource.get("deployment.environment")
            for resource in resources
        ],
        "scope": [source.get("scope", {}).get("name") for source in sources],
    }
    codes = np.asarray(column.indices)
    process_keys = np.array([_hash_process(resource) for resource in resources], np.uint64)
    return [
        *(
            arrays.to_series(arrays.build_labels(codes, [str(value or "") for value in values]), name)
            for name, values in values_by_column.items()
        ),
        pl.Series("process_key", process_keys[codes]),
    ]


def _hash_process(resource: dict[str, Any]) -> int:
    values = [resource.get(key) for key in _PROCESS_ATTRIBUTES]
    return xxhash.xxh3_64_intdigest(repr(values).encode()) if any(values) else 0
