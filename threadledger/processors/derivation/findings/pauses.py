"""Detectors for version changes during a pause for human review."""

from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from threadledger.processors.derivation.findings.evidence import (
    EVIDENCE_COLUMNS,
    ORDER,
    THREAD_KEY,
    build_evidence_rows,
    truncate_name,
)
from threadledger.processors.derivation.findings.rule import DetectorInput

_VERSION_COLUMNS = {"workflow": "workflow_version", "agent": "agent_version"}
_SPAN_COLUMNS = (
    *EVIDENCE_COLUMNS,
    *("end", "paused", "log_id", "seq", "received", "workflow", "workflow_version", "agent_version"),
)


class _PausedThreads(NamedTuple):
    pauses: pl.DataFrame
    spans: pl.DataFrame


def detect_policy_changes(inputs: DetectorInput) -> Iterator[pl.DataFrame]:
    policies = inputs.policies
    if len(policies.versions) <= 1 or (threads := inputs.compute_once(_find_paused_threads)) is None:
        return
    pauses, spans = threads
    sources = ((inputs.events, "time"), (spans, "start"), (spans, "end"))
    records = pl.concat(rows.select(*THREAD_KEY, "log_id", "seq", "received", time=column) for rows, column in sources)
    changes = pauses.with_columns(
        before=policies.find_governing_versions(pauses.select(*THREAD_KEY, time="since"), records),
        policy_version=policies.find_governing_versions(pauses.select(*THREAD_KEY, time="start"), records),
    ).filter(pl.col("before") != pl.col("policy_version"))
    summary = pl.format(
        "The policy changed from {} to {} while the thread waited for a person.", "before", "policy_version"
    )
    yield build_evidence_rows(changes, pl.format("{} {}", "before", "policy_version"), summary)


def detect_workflow_changes(inputs: DetectorInput) -> Iterator[pl.DataFrame]:
    if (threads := inputs.compute_once(_find_paused_threads)) is None:
        return
    for name_column, version_column in _VERSION_COLUMNS.items():
        spans = threads.spans.filter(pl.col(version_column) != "")
        if spans[version_column].n_unique() > 1:
            spans = spans.with_columns(name=name_column, version=version_column)
            yield _compare_versions(threads.pauses, spans, name_column)


def _find_paused_threads(inputs: DetectorInput) -> _PausedThreads | None:
    """Return the pauses that have ended and the spans of the threads that paused, or None if no pause has ended."""
    spans, approvals = inputs.spans, inputs.approvals
    if approvals.is_empty() and not spans["paused"].any():
        return None
    thread_ids = pl.concat([approvals["thread_id"], spans["thread_id"].filter(spans["paused"])]).unique()
    spans = spans.select(_SPAN_COLUMNS).filter(pl.col("thread_id").is_in(thread_ids.implode()))
    pauses = pl.concat(
        [_select_review_pauses(approvals), _infer_span_pauses(spans.join(approvals, on=THREAD_KEY, how="anti"))]
    )
    return _PausedThreads(pauses, spans) if len(pauses) else None


def _select_review_pauses(approvals: pl.DataFrame) -> pl.DataFrame:
    decided_approvals = approvals.filter(pl.col("decided") > pl.col("requested"))
    return decided_approvals.with_columns(start="decided", agent=pl.lit("")).select(
        *EVIDENCE_COLUMNS, since="requested"
    )


def _infer_span_pauses(spans: pl.DataFrame) -> pl.DataFrame:
    """Infer pauses without checkpoints, each from a paused span's end to the start of the thread's next span."""
    paused = spans.filter("paused").select(*THREAD_KEY, since="end").sort("since")
    later = spans.sort(ORDER).select(EVIDENCE_COLUMNS)
    resumed = paused.join_asof(
        later, left_on="since", right_on="start", by=THREAD_KEY, strategy="forward", check_sortedness=False
    )
    return resumed.drop_nulls("start").unique(EVIDENCE_COLUMNS, keep="first").select(*EVIDENCE_COLUMNS, "since")


def _compare_versions(pauses: pl.DataFrame, spans: pl.DataFrame, name_column: str) -> pl.DataFrame:
    """Compare the version of each workflow or agent's last span before a pause with that of its first span after it."""
    key = (*THREAD_KEY, "name")
    named_pauses = pauses.select(*THREAD_KEY, "since", resumed="start", review="approval_id")
    named_pauses = named_pauses.join(spans.select(key).unique(), on=THREAD_KEY)
    before = spans.sort(ORDER).select(*key, since="start", before="version")
    after = spans.sort("end", *ORDER).with_columns(resumed="end")
    compared = (
        named_pauses.sort("since")
        .join_asof(before, on="since", by=key, check_sortedness=False)
        .sort("resumed")
        .join_asof(after, on="resumed", by=key, strategy="forward", check_sortedness=False)
        .filter(pl.col("before") != pl.col("version"))
        .with_columns(approval_id="review")
        .sort("approval_id")
        .unique([*key, "before", *ORDER], keep="first")
    )
    summary = pl.format(
        f"The {name_column} changed from version {{}} to {{}} while the thread waited for a person.",
        truncate_name("before"),
        truncate_name("version"),
    )
    return build_evidence_rows(compared, pl.format("{} {}", "before", "version"), summary)
