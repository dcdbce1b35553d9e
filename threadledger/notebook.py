"""Derivation without a server: reads OTLP and returns a polars frame."""

import io
import os
import secrets
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import polars as pl
import pyarrow as pa

from threadledger.common import yaml_loader
from threadledger.errors import BadInput
from threadledger.processors.derivation import attribute_parts
from threadledger.processors.derivation.config import DerivationConfig
from threadledger.processors.derivation.derive import COLUMNS, TABLES, ExtractedFields, derive_tables
from threadledger.processors.derivation.resends import deduplicate_spans
from threadledger.processors.derivation.schema import ID, IDS, TIME, TRACE_ID, Column
from threadledger.processors.derivation.span_fields import AttributeMapping
from threadledger.processors.policy import DEFAULT_TEXT
from threadledger.processors.pricing import Prices
from threadledger.processors.redaction import Redactor
from threadledger.receiver import file_reader
from threadledger.records import packing
from threadledger.records.batch import EMPTY_TRACE_ID, Batch

FilePath = str | os.PathLike[str]
OtlpSource = bytes | bytearray | memoryview | FilePath
TableName = Literal["spans", "threads", "events", "checkpoints", "approvals", "findings"]

_SOURCE_TYPES = (bytes, bytearray, memoryview, str, os.PathLike)
_DIGEST_KEY = secrets.token_bytes(32)  # per process, so that hashed values are consistent between calls
_SPAN_ID_COLUMNS = ("span_id", "parent_span_id", "counted_in")
_SERVER_ONLY_COLUMNS = (
    "tenant",
    "opened",
    "volume",
    "volumes",
    "log_id",
    "seq",
    "received",
    "updated",
    "latest",
    "rules",
)


def read_otlp(
    source: OtlpSource | Iterable[OtlpSource],
    table: TableName = "spans",
    *,
    policy: FilePath | None = None,
    prices: FilePath | None = None,
    thread_attributes: str | Sequence[str] = (),
    user_attributes: str | Sequence[str] = (),
) -> pl.DataFrame:
    """Redact, normalize, count, price and evaluate OTLP traces and logs as a server would, and return `table`.

    `source` is the bytes of a request or a file, a path, or an iterable of these: protobuf or JSON, optionally
    compressed. Raise `threadledger.errors.BadInput`, with the location, for input that a server would refuse entirely.
    """
    if table not in get_args(TableName):
        raise BadInput(f"unknown table {table!r}; expected one of {', '.join(get_args(TableName))}")
    attribute_names = (
        (keys,) if isinstance(keys, str) else tuple(keys) for keys in (thread_attributes, user_attributes)
    )
    config = DerivationConfig(
        AttributeMapping(*attribute_names),
        Prices.parse_and_validate(yaml_loader.read_text(Path(prices)) if prices else ""),
    )
    config = config.with_policy(yaml_loader.read_text(Path(policy)) if policy else DEFAULT_TEXT, 0)

    sources: Iterable[Any] = [source] if isinstance(source, (*_SOURCE_TYPES, dict, io.IOBase)) else source
    batch = Batch.concat(
        [batch for source_number, item in enumerate(sources, 1) for batch in _read_batches(item, source_number)]
    )
    batch = batch.with_columns(tenant="default", log_id="", seq=np.arange(len(batch)), received=time.time_ns())
    if len(batch):
        batch = attribute_parts.add_lifted_attributes(
            Redactor(config.policies.current.redaction, _DIGEST_KEY, config.mapping).redact(batch)
        )
    pack_records = partial(_pack_records, batch, config.mapping)
    fields = deduplicate_spans(ExtractedFields.from_batch(batch, config), config.log_order, _DIGEST_KEY, pack_records)
    rows = derive_tables(fields, config)[table].sort("thread_id", *TABLES[table].key)
    output_columns = {name: column for name, column in COLUMNS[table].items() if name not in _SERVER_ONLY_COLUMNS}
    return rows.with_columns(_format_column(name, column).alias(name) for name, column in output_columns.items())[
        list(output_columns)
    ]


def _read_batches(source: OtlpSource, source_number: int) -> Iterator[Batch]:
    if not isinstance(source, _SOURCE_TYPES):
        raise BadInput(f"source {source_number} is a {type(source).__name__}; pass bytes or a path")
    is_path = isinstance(source, str | os.PathLike)
    if isinstance(source, str) and source.lstrip("\ufeff \t\r\n").startswith("{"):
        raise BadInput(f"source {source_number} is JSON text, but a str is read as a path; pass text.encode()")
    name = source if is_path else f"source {source_number}"
    try:
        with Path(source).open("rb") if isinstance(source, str | os.PathLike) else io.BytesIO(source) as file:
            for message in file_reader.read_messages(file):
                decoded, refusals = message.decode_records()
                for refusal in refusals:
                    warnings.warn(f"{name!s}: {refusal}", stacklevel=2)
                yield from (result.batch for result in decoded.values())
    except BadInput as error:
        raise BadInput(f"{name!s}: {error}") from None


def _pack_records(batch: Batch, mapping: AttributeMapping, pointers: pl.DataFrame) -> list[pa.Table]:
    """Return the records of `batch` at `pointers` in the form in which a server stores them."""
    selected = batch.filter(np.isin(np.arange(len(batch)), pointers["seq"].to_numpy()))
    return [packing.pack_batch(selected, partial(attribute_parts.get_part, mapping=mapping), _DIGEST_KEY)]


def _format_column(name: str, column: Column) -> pl.Expr:
    """Convert ids to hex and timestamps to datetimes. Absent values become null."""
    values = pl.col(name)
    if column is TIME:
        return values.replace(0, None).cast(pl.Datetime("ns", "UTC"))
    if column is TRACE_ID:
        return pl.when(values != EMPTY_TRACE_ID).then(values.bin.encode("hex"))
    if column is ID and name in _SPAN_ID_COLUMNS:
        return _format_span_ids(values)
    return values.list.eval(_format_span_ids(pl.element())) if column is IDS else values


def _format_span_ids(ids: pl.Expr) -> pl.Expr:
    return ids.replace(0, None).map_elements("{:016x}".format, pl.String)
