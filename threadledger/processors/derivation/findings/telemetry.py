"""Detectors for faults in the telemetry: exposed secrets, conflicting resends and missing spans."""

from collections.abc import Iterator

import polars as pl

from threadledger.processors.derivation.findings.evidence import (
    EVIDENCE_COLUMNS,
    SPAN_KEY,
    build_evidence_rows,
    truncate_name,
)
from threadledger.processors.derivation.findings.rule import DetectorInput

_SUMMARY_BY_SECRET_CLASS = {
    "credential": "A credential appeared in this thread. It was not stored here, but the agent handled it: rotate it.",
    "payment_card": "A payment card number appeared in this thread.",
}


def detect_exposed_secrets(inputs: DetectorInput) -> Iterator[pl.DataFrame]:
    yield from _build_secret_evidence(inputs.spans, "data_classes")
    if len(inputs.events) and len(events := inputs.events.filter(pl.col("redacted") != "", ~pl.col("repeat"))):
        versions = inputs.policies.get_versions(inputs.policies.find_governing_indexes(events, "time"))
        defaults = dict.fromkeys(("approval_id", "agent", "tool", "policy_rule"), pl.lit(""))
        yield from _build_secret_evidence(
            events.with_columns(start="time", policy_version=versions, **defaults), "redacted"
        )


def detect_conflicting_resends(inputs: DetectorInput) -> Iterator[pl.DataFrame]:
    if (has_conflict := inputs.spans["resent_differently"]).any():
        summary = pl.lit("A span was sent again with different data. The first version stands; both are kept.")
        yield build_evidence_rows(inputs.spans.select(EVIDENCE_COLUMNS).filter(has_conflict), SPAN_KEY, summary)


def detect_incomplete_traces(inputs: DetectorInput) -> Iterator[pl.DataFrame]:
    if len(orphans := _select_orphans(inputs.spans, inputs.ancestors)):
        summary = pl.format(
            "A trace from {} lacks spans: they are still running, were sampled, or were lost.", truncate_name("service")
        )
        yield build_evidence_rows(orphans, pl.col("trace_id").bin.encode("hex"), summary)


def _build_secret_evidence(rows: pl.DataFrame, column: str) -> Iterator[pl.DataFrame]:
    class_lists = rows[column].filter(rows[column] != "").unique().to_list()
    for name, summary in _SUMMARY_BY_SECRET_CLASS.items():
        if matching_lists := [
            classes for classes in class_lists if name in classes.strip("[]").replace('"', "").split(",")
        ]:
            yield build_evidence_rows(
                rows.select(EVIDENCE_COLUMNS).filter(rows[column].is_in(matching_lists)), pl.lit(name), pl.lit(summary)
            )


def _select_orphans(spans: pl.DataFrame, ancestors: pl.DataFrame) -> pl.DataFrame:
    """Return the spans of agent traces whose parent has not arrived. A remote parent is not required."""
    trace = spans.select("tenant", "trace_id").hash_rows()
    parent = spans["parent_span_id"]
    span_hashes = trace ^ spans["span_id"]
    if ancestors.height:
        span_hashes = pl.concat([span_hashes, ancestors["tenant", "trace_id"].hash_rows() ^ ancestors["span_id"]])
    is_parent_missing = (parent != 0) & ~spans["remote_parent"] & ~(trace ^ parent).is_in(span_hashes.implode())
    if not is_parent_missing.any():
        return spans.clear()
    is_agent_trace = trace.is_in(trace.filter(spans["operation"] != "").implode())
    return spans.select(*EVIDENCE_COLUMNS, "service").filter(is_parent_missing & is_agent_trace)
