"""The records that an erasure selects, each with the reason for it."""

from collections.abc import Collection
from enum import StrEnum
from typing import NamedTuple

import polars as pl

from threadledger.governance.erasure.identity_links import IdentityLink
from threadledger.records.packing import ERASABLE_PARTS, Part
from threadledger.storage.queries.erasure import RECORD_COLUMNS


class Scope(StrEnum):
    """Why a record is erased. The values are the keys of a receipt's `records_by_reason`."""

    THREAD = "thread"
    TURN = "own_turn"
    RELATED = "related"
    QUOTATION = "quotation"
    REVIEW = "review"

    @property
    def parts(self) -> tuple[Part, ...]:
        """The parts that a record loses."""
        return {Scope.QUOTATION: (Part.CONTENT,), Scope.REVIEW: (Part.PERSONAL,)}.get(self, ERASABLE_PARTS)


HAS_ERASABLE_PART = (pl.col("has_content") & (pl.col("scope") != Scope.REVIEW)) | (
    (pl.col("personal") != b"") & (pl.col("scope") != Scope.QUOTATION)
)


class Selection(NamedTuple):
    rows: pl.DataFrame
    """The result of `assign_scope`."""
    links: Collection[IdentityLink] = ()
    """The links to attest before the rows lose their identifiers."""
    shared_threads: Collection[str] = ()


def assign_scope(rows: pl.DataFrame, scope: Scope) -> pl.DataFrame:
    """Return the `RECORD_COLUMNS` of `rows`, with the columns `has_span` and `scope`."""
    has_span = pl.col("has_span").fill_null(False) if "has_span" in rows.columns else pl.lit(True)
    return rows.select(*RECORD_COLUMNS, has_span=has_span, scope=pl.lit(scope.value))
