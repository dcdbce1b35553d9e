"""The evidence rows that detectors yield."""

import polars as pl

THREAD_KEY = ("tenant", "thread_id")
ORDER = ("start", "trace_id", "span_id")
EVIDENCE_COLUMNS = (*THREAD_KEY, *ORDER, "approval_id", "agent", "tool", "policy_version", "policy_rule")
SPAN_KEY = pl.format("{}/{}", pl.col("trace_id").bin.encode("hex"), "span_id")

_MAX_NAME_LENGTH = 80


def truncate_name(column: str | pl.Expr) -> pl.Expr:
    """Truncate a client-supplied name for use in a summary."""
    return (pl.col(column) if isinstance(column, str) else column).str.slice(0, _MAX_NAME_LENGTH)


def build_evidence_rows(rows: pl.DataFrame, subject: pl.Expr, summary: pl.Expr) -> pl.DataFrame:
    """Select the `EVIDENCE_COLUMNS` of `rows`. `subject` distinguishes the findings of one kind in a thread."""
    return rows.select(*EVIDENCE_COLUMNS, subject=subject, summary=summary)
