"""Approvals, reported by the agent or attested by the gate, and the actions that they cover."""

import polars as pl

from threadledger.processors.derivation import policy_columns
from threadledger.processors.derivation.approvals import matching
from threadledger.processors.derivation.approvals.reviews import (
    TABLE,
    iter_attested_reviews,
    iter_reported_reviews,
    to_frame,
)
from threadledger.processors.derivation.schema import LABEL, TEXT, Columns
from threadledger.processors.policy import PolicyTimeline

__all__ = ["DERIVED_COLUMNS", "TABLE", "derive_approvals"]

DERIVED_COLUMNS: Columns = {**policy_columns.VERDICT_COLUMNS, "approval_state": LABEL, "approval_id": TEXT}


def derive_approvals(
    spans: pl.DataFrame, events: pl.DataFrame, checkpoint_rows: pl.DataFrame, policies: PolicyTimeline
) -> tuple[pl.DataFrame, pl.DataFrame]:
    spans = policy_columns.add_verdicts(spans, policies).with_columns(
        approval_state=pl.when(pl.col("verdict") == "hold").then(pl.lit("missing")).otherwise(pl.lit("")),
        approval_id=pl.lit(""),
    )
    reviews = (
        [] if events.is_empty() else [*iter_attested_reviews(events), *iter_reported_reviews(spans, events, policies)]
    )
    if not reviews:
        return spans, TABLE.build_empty_frame()
    return matching.match_reviews(spans, reviews, policies), to_frame(reviews)
