"""Keeps the first version of each resent span, and determines whether a later version differs from it."""

from collections.abc import Callable, Iterable

import polars as pl
import pyarrow as pa

from threadledger.processors.derivation import events
from threadledger.processors.derivation.derive import ExtractedFields
from threadledger.processors.derivation.fingerprint import compute_fingerprint
from threadledger.processors.derivation.record_order import LogOrder
from threadledger.records import packing
from threadledger.records.batch import ROW_SCHEMA
from threadledger.records.packing import ERASABLE_PARTS

type PackedLoader = Callable[[pl.DataFrame], Iterable[pa.Table]]
"""Returns the packed records at the `log_id` and `seq` of a frame."""

_POINTER = ["log_id", "seq"]
_PAYLOAD_COLUMNS = [
    *("parent_span_id", "name", "start", "end", "span_kind", "status"),
    *("source", "envelope", "content", "personal"),
]
_COMPARISON_BATCH_SIZE = 4096


def deduplicate_spans(
    fields: ExtractedFields, log_order: LogOrder, digest_key: bytes, load_packed: PackedLoader
) -> ExtractedFields:
    """Return `fields` with each resend turned into an event, whose column `differs` is true if it conflicts."""
    spans, event_rows, resent_spans = events.collapse_resends(fields.spans, fields.events, log_order)
    if resent_spans.is_empty():
        return ExtractedFields(spans, event_rows)
    originals = resent_spans.select(*events.SPAN, first_log_id="log_id", first_seq="seq")
    pairs = event_rows.filter(events.IS_RESEND).join(originals, on=events.SPAN).sort("first_log_id", "first_seq")
    results = (_compare_pairs(batch, digest_key, load_packed) for batch in pairs.iter_slices(_COMPARISON_BATCH_SIZE))
    return ExtractedFields(spans, event_rows.update(pl.concat(results), on=_POINTER))


def _compare_pairs(pairs: pl.DataFrame, digest_key: bytes, load_packed: PackedLoader) -> pl.DataFrame:
    """Return `differs` for each resend. Most are byte-identical to their original, and need no fingerprint."""
    original_pointers = pairs.select(log_id="first_log_id", seq="first_seq")
    chunks = list(load_packed(pl.concat([original_pointers, pairs[_POINTER]]).unique()))
    if not chunks:
        return pairs[[*_POINTER, "differs"]]
    packed = pa.concat_tables(chunks)
    payload_hashes = (
        pl.DataFrame(packed.select([*_POINTER, *_PAYLOAD_COLUMNS]))
        .with_columns(pl.col(pl.Categorical).cast(pl.String))
        .select(*_POINTER, payload_hash=pl.struct(_PAYLOAD_COLUMNS).hash())
        .with_row_index("row_index")
    )
    pairs = pairs.join(payload_hashes, on=_POINTER).join(
        payload_hashes, left_on=["first_log_id", "first_seq"], right_on=_POINTER, suffix="_first"
    )
    candidates = pairs.filter(pl.col("payload_hash") != pl.col("payload_hash_first"))
    has_conflict = [
        _do_fingerprints_differ(packed.take(list(row_indexes)), digest_key)
        for row_indexes in candidates["row_index", "row_index_first"].iter_rows()
    ]
    results = candidates.select(*_POINTER, differs=pl.Series(has_conflict, dtype=pl.Boolean))
    return pairs.select(*_POINTER, differs=False).update(results, on=_POINTER)


def _do_fingerprints_differ(packed_pair: pa.Table, digest_key: bytes) -> bool:
    # A part that was erased from one of the two records cannot be compared.
    if any(any(packed_pair[f"{part.column}_digest"].to_pylist()) for part in ERASABLE_PARTS):
        packed_pair = packed_pair.select([*ROW_SCHEMA.names, "envelope"])
    resend, original = (
        compute_fingerprint(record, digest_key) for record in packing.unpack_batch(packed_pair).to_records()
    )
    return resend != original
