"""Assignment of attributes to record parts, and extraction of fields from content attributes."""

import fnmatch
import re
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import polars as pl
import pyarrow as pa

from threadledger.processors import dialects
from threadledger.processors.derivation import span_fields
from threadledger.processors.dialects import DIALECTS, fields
from threadledger.processors.dialects.base import LIFTED_PREFIX, JsonExtractor
from threadledger.processors.dialects.payloads import parse_json_or_text
from threadledger.records.arrays import Array
from threadledger.records.batch import Batch, build_attribute_table
from threadledger.records.packing import Part
from threadledger.records.record import STRING, Kind, to_text

MAX_LIFTED_LENGTH = 1024  # characters; a longer value is not a name or an id, and must remain erasable


def _compile_patterns(patterns: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns)))


_PERSONAL_PATTERN = _compile_patterns(
    [*dialects.FIELD_KEYS["user"], *(pattern for dialect in DIALECTS for pattern in dialect.personal_patterns)]
)
_ENVELOPE_PATTERN = _compile_patterns(
    [LIFTED_PREFIX + "*", *(pattern for dialect in DIALECTS for pattern in dialect.envelope_patterns)]
)
_DERIVATION_KEYS = span_fields.INPUT_KEYS | set(dialects.build_metadata_keys(*fields.LANGGRAPH_METADATA_NAMES))


@lru_cache(maxsize=16_384)
def _get_default_part(key: str) -> Part:
    if _PERSONAL_PATTERN.match(key):
        return Part.PERSONAL
    return Part.ENVELOPE if key in _DERIVATION_KEYS or _ENVELOPE_PATTERN.match(key) else Part.CONTENT


def get_part(key: str, mapping: span_fields.AttributeMapping) -> Part:
    """Return the record part of the attribute `key`. An unknown key is content, because its value may be sensitive."""
    if key in mapping.thread_attributes:
        return Part.ENVELOPE
    return Part.PERSONAL if key in mapping.user_attributes else _get_default_part(key)


def add_lifted_attributes(batch: Batch) -> Batch:
    """Add an `@lifted.*` attribute for each field that a span has only inside content. Idempotent.

    Content and personal parts can be erased, so every input of threads, counts and costs must be in the envelope.
    """
    presence_masks: dict[str, Array] = {}
    tables = []
    for extractor in (
        extractor for dialect in DIALECTS for extractor in dialect.extractors if extractor.source in batch.keys
    ):
        for name, rows, types, values in _run_extractor(batch, extractor):
            if name not in presence_masks:
                presence_masks[name] = _build_presence_mask(batch, name)
            is_new = ~presence_masks[name][rows]
            presence_masks[name][rows] = True
            tables.append(
                build_attribute_table(
                    rows[is_new], LIFTED_PREFIX + name, types[is_new], values.filter(pa.array(is_new))
                )
            )
    return batch.with_attrs(*tables)


def _build_presence_mask(batch: Batch, field_name: str) -> Array:
    """Return a mask of the rows that already have `field_name`, ignoring metadata keys, which have lower precedence."""
    keys = dialects.FIELD_KEYS.get(field_name, (LIFTED_PREFIX + field_name,))
    return span_fields.find_attribute_indices(batch, keys[: keys.index(LIFTED_PREFIX + field_name) + 1]) >= 0


def _run_extractor(batch: Batch, extractor: JsonExtractor) -> Iterator[tuple[str, Array, Array, pa.Array]]:
    positions = batch.positions[extractor.source]
    row_mask = np.asarray(batch.get_column("kind")) == Kind.SPAN
    if extractor.where:
        row_mask &= batch.get_text(extractor.where[0]).is_in(extractor.where[1]).fill_null(False).to_numpy()
    attribute_rows = batch.attr_rows[positions]
    attribute_mask = row_mask[attribute_rows]
    positions = positions[attribute_mask]
    texts = pl.Series(batch.values.take(positions))
    if extractor.containing:
        text_mask = texts.str.contains(extractor.containing, literal=True)
        positions, texts = positions[text_mask.to_numpy()], texts.filter(text_mask)

    # Parsing each document once in Python is several times cheaper than one polars JSON path scan per field.
    columns: dict[str, list[tuple[int, int, str]]] = {}
    for row, text in zip(batch.attr_rows[positions].tolist(), texts.to_list(), strict=True):
        for name, value in extractor.read(parse_json_or_text(text)).items():
            if value and type(value) is str and len(value) <= MAX_LIFTED_LENGTH:
                columns.setdefault(name, []).append((row, STRING, value))
            elif type(value) in (int, float) and (value or name not in fields.COUNT_FIELDS):
                columns.setdefault(name, []).append((row, *to_text(value)))
    for name, column in columns.items():
        rows, types, values = zip(*column, strict=True)
        yield name, np.array(rows, np.int32), np.array(types, np.uint8), pa.array(values, pa.large_string())
