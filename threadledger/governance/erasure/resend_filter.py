"""Removes the erased parts from records that are sent again, before they reach ClickHouse."""

from collections.abc import Callable

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from threadledger.governance.erasure import retained_verdicts
from threadledger.governance.erasure.erasure_index import ErasureIndexCache
from threadledger.governance.erasure.legal_holds import LegalHolds
from threadledger.processors.derivation.config import DerivationConfig
from threadledger.records import arrays, leaf
from threadledger.records.packing import ERASABLE_PARTS, Part
from threadledger.records.record import Kind


class ResendFilter:
    """A filter of the spool flusher. It matches tombstones only, and leaves other late records to `ErasureSweeper`."""

    def __init__(self, index: ErasureIndexCache, holds: LegalHolds, get_config: Callable[[], DerivationConfig]) -> None:
        self._index, self._holds, self._get_config = index, holds, get_config

    def strip_erased_parts(self, packed: pa.Table) -> pa.Table:
        index = self._index.current
        if not (index.has_erasures and (is_candidate := index.deletions.mark_tombstoned(packed)).any()):
            return packed
        # A hold's coverage depends on the derived tables, so any hold leaves its tenant's records to the sweeper.
        held_tenants = [hold.tenant for hold in self._holds.list_holds()]
        is_log = is_candidate & (packed["kind"].to_numpy() == Kind.LOG)
        is_candidate &= ~retained_verdicts.mark_content_dependent(packed, is_log, self._get_config())
        keys = pl.DataFrame(packed.select(["tenant", "kind", "trace_id", "span_id", "start"]))
        keys = keys.cast({"tenant": pl.String}).with_row_index("row").filter(is_candidate)
        matches = index.match_tombstones(keys.filter(~pl.col("tenant").is_in(held_tenants)))
        for part in ERASABLE_PARTS:
            part_matches = matches if part == Part.CONTENT else matches.filter(is_quotation=False)
            packed = _replace_part_by_digest(packed, part, part_matches["row"])
        return packed


def _replace_part_by_digest(packed: pa.Table, part: Part, row_indices: pl.Series) -> pa.Table:
    has_part = pc.binary_length(packed[part.column]).to_numpy() > 0
    mask = has_part & np.isin(np.arange(packed.num_rows), row_indices.to_numpy())
    digests = leaf.compute_part_digests(packed.filter(mask), part)
    columns = {
        name: pc.if_else(mask, b"", arrays.combine_chunks(packed[name]))
        for name in (part.column, f"{part.column}_salt")
    }
    columns[f"{part.column}_digest"] = arrays.scatter_values(digests.tobytes(), leaf.HASH_BYTES, mask)
    for name, column in columns.items():
        packed = packed.set_column(packed.schema.get_field_index(name), packed.schema.field(name), column)
    return packed
