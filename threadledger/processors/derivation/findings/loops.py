"""Detectors for repeated calls: duplicate side effects, loops and retry storms."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import polars as pl

from threadledger.processors.derivation.findings.evidence import (
    EVIDENCE_COLUMNS,
    ORDER,
    THREAD_KEY,
    build_evidence_rows,
    truncate_name,
)
from threadledger.processors.derivation.findings.rule import DetectorInput
from threadledger.processors.derivation.findings.tool_calls import add_call_subject, split_by_request

if TYPE_CHECKING:
    from threadledger.processors.policy import PolicyTimeline
    from threadledger.processors.policy.schema import FindingSettings

_COLUMNS = (
    *EVIDENCE_COLUMNS,
    "tool_call_id",
    "action_digest",
    "side_effects",
    "parent_span_id",
    "model",
    "request_model",
)
_CALL_ID, _DIGEST, _EFFECTS = pl.col("tool_call_id"), pl.col("action_digest"), pl.col("side_effects")


def detect_repeated_side_effects(inputs: DetectorInput) -> Iterator[pl.DataFrame]:
    if len(duplicates := _select_duplicates(inputs.compute_once(_select_successful_tool_calls), "tool_call_id")):
        yield _detect_repeated_calls(duplicates, inputs.spans)
    if len(duplicates := inputs.compute_once(_select_duplicate_actions)):
        yield _detect_repeated_actions(duplicates)


def detect_stalled_loops(inputs: DetectorInput) -> Iterator[pl.DataFrame]:
    if len(duplicates := inputs.compute_once(_select_duplicate_actions)):
        calls = inputs.compute_once(_select_successful_tool_calls)
        yield _build_loop_evidence(calls.join(duplicates, on=THREAD_KEY, how="semi"), inputs.policies)


def detect_retry_storms(inputs: DetectorInput) -> Iterator[pl.DataFrame]:
    spans = inputs.spans
    is_failed_call = spans["error"] & ~spans["paused"] & ((spans["tool_calls"] > 0) | (spans["model_calls"] > 0))
    if is_failed_call.sum() > 1:
        yield _build_storm_evidence(spans.select(*_COLUMNS, "tool_calls").filter(is_failed_call), inputs.policies)


def _select_successful_tool_calls(inputs: DetectorInput) -> pl.DataFrame:
    spans = inputs.spans
    return spans.select(_COLUMNS).filter((spans["tool_calls"] > 0) & ~spans["paused"] & ~spans["error"])


def _select_duplicate_actions(inputs: DetectorInput) -> pl.DataFrame:
    return _select_duplicates(inputs.compute_once(_select_successful_tool_calls), "action_digest")


def _select_duplicates(calls: pl.DataFrame, column: str) -> pl.DataFrame:
    """Return the calls that may share `column` with another call in their thread, compared by hash for speed."""
    has_value = calls[column] != ""
    if not has_value.any():
        return calls.clear()
    return calls.filter(has_value & calls.select("thread_id", column).hash_rows().is_duplicated())


def _build_setting_expression(
    rows: pl.DataFrame, policies: PolicyTimeline, get_setting: Callable[[FindingSettings], int]
) -> pl.Expr:
    values = {
        version: get_setting(policies.get_policy(version).document.findings)
        for version in rows["policy_version"].unique()
    }
    return pl.col("policy_version").replace_strict(values, default=0, return_dtype=pl.Int64)


def _detect_repeated_calls(calls: pl.DataFrame, spans: pl.DataFrame) -> pl.DataFrame:
    calls = add_call_subject(calls.filter(~_EFFECTS.is_in(["none", "idempotent"])))
    calls = split_by_request(calls, spans)
    duplicates = calls.with_columns(call_count=pl.len().over(*THREAD_KEY, "call_subject")).filter(
        pl.col("call_count") > 1
    )
    summary = pl.format(
        "{} completed {} times for one tool call, so its effect may be repeated.", truncate_name("tool"), "call_count"
    )
    return build_evidence_rows(duplicates, pl.col("call_subject"), summary)


def _detect_repeated_actions(calls: pl.DataFrame) -> pl.DataFrame:
    """Detect equal arguments under any call id, for tools whose side effects the policy declares."""
    action = (*THREAD_KEY, "action_digest")
    is_single_call = ((_CALL_ID.n_unique() == 1) & (_CALL_ID.first() != "")).over(action)
    duplicates = (
        calls.filter(_EFFECTS.is_in(["reversible", "irreversible"]))
        .with_columns(call_count=pl.len().over(action))
        .filter(pl.col("call_count") > 1, ~is_single_call)
    )
    summary = pl.format(
        "{} has side effects, and completed {} times with the same arguments.", truncate_name("tool"), "call_count"
    )
    return build_evidence_rows(duplicates, _DIGEST, summary)


def _build_loop_evidence(calls: pl.DataFrame, policies: PolicyTimeline) -> pl.DataFrame:
    """Detect an action that repeats in one run with no new action in between.

    A run is a trace, or the thread if the client creates a trace for each call.
    """
    run = (*THREAD_KEY, "run")
    is_new = pl.col("is_new")
    calls = (
        calls.filter(_DIGEST != "")
        .sort(ORDER)
        .with_columns(run=pl.when(pl.col("parent_span_id") != 0).then("trace_id"))
        .with_columns(is_new=pl.struct(*run, "action_digest").is_first_distinct())
        .with_columns(progress=is_new.cum_sum().over(run))
        # In A B A B, the first A precedes the last progress and still belongs to the loop.
        .with_columns(call_count=((~is_new).sum() + 1).over(*run, "progress", "action_digest"))
    )
    loop_calls = calls.filter(
        pl.col("call_count") >= _build_setting_expression(calls, policies, lambda settings: settings.stalled_loop_after)
    )
    summary = pl.format(
        "{} was called {} times with the same arguments, and nothing new was tried in between.",
        truncate_name("tool"),
        "call_count",
    )
    return build_evidence_rows(loop_calls, _DIGEST, summary)


def _build_storm_evidence(failed_calls: pl.DataFrame, policies: PolicyTimeline) -> pl.DataFrame:
    model = pl.when(pl.col("request_model") != "").then("request_model").otherwise("model")
    failed_calls = failed_calls.with_columns(
        target=pl.when(pl.col("tool_calls") > 0).then("tool").otherwise(model),
        threshold=_build_setting_expression(failed_calls, policies, lambda settings: settings.retry_storm_after),
        window_ns=_build_setting_expression(
            failed_calls, policies, lambda settings: int(settings.retry_storm_within.total_seconds() * 1e9)
        ),
    )
    group = (*THREAD_KEY, "target")
    failed_calls = failed_calls.sort(*group, *ORDER).with_columns(series=pl.struct(group).rle_id())
    window_start = (pl.int_range(pl.len()) - pl.col("threshold") + 1).clip(-1)
    first = window_start.clip(0)
    is_window_end = (
        (window_start >= 0)
        & (pl.col("series").gather(first) == pl.col("series"))
        & (pl.col("start") - pl.col("start").gather(first) <= pl.col("window_ns"))
    )
    # A failure is in a storm if the first window that ends at or after it starts at or before it.
    is_in_storm = pl.when(is_window_end).then(first).backward_fill() <= pl.int_range(pl.len())
    storms = failed_calls.filter(is_in_storm).with_columns(call_count=pl.len().over("series"))
    name = pl.when(pl.col("target") != "").then(truncate_name("target")).otherwise(pl.lit("A call"))
    return build_evidence_rows(
        storms, pl.col("target"), pl.format("{} failed {} times in quick succession.", name, "call_count")
    )
