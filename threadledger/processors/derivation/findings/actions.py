"""Detectors for single actions: calls that the policy denies, and calls that ran without their approval."""

from collections.abc import Iterator

import polars as pl

from threadledger.processors.derivation.findings.evidence import EVIDENCE_COLUMNS, build_evidence_rows, truncate_name
from threadledger.processors.derivation.findings.rule import DetectorInput
from threadledger.processors.derivation.findings.tool_calls import add_call_subject

_COLUMNS = (
    *EVIDENCE_COLUMNS,
    *("verdict", "approval_state", "tool_call_id", "action_digest", "tool_calls"),
    *("model", "request_model", "error", "paused"),
)
_PHRASE_BY_UNAPPROVED_STATE = {
    "missing": "with no approval on record",
    "late": "before it was approved",
    "pending": "while its approval was still pending",
    "expired": "after its approval had expired",
    "insufficient": "without enough approvals from the required roles",
    "not_granted": "although its review gave no approval",
}
_RULE_PHRASE = (
    pl.when(pl.col("policy_rule") != "")
    .then(pl.format("rule {}", "policy_rule"))
    .otherwise(pl.lit("the policy's default"))
)
_EXECUTION_PHRASE = pl.format(
    "{} {}", truncate_name("tool"), pl.when("error").then(pl.lit("was attempted")).otherwise(pl.lit("ran"))
)
_CALL_SUBJECT, _STATE, _VERDICT = pl.col("call_subject"), pl.col("approval_state"), pl.col("verdict")
_MODEL = pl.when(pl.col("model") != "").then("model").otherwise("request_model")
_IS_TOOL_CALL = pl.col("tool_calls") > 0


def detect_forbidden_tools(inputs: DetectorInput) -> Iterator[pl.DataFrame]:
    return _detect_denied_calls(inputs, _IS_TOOL_CALL, pl.col("tool"))


def detect_forbidden_models(inputs: DetectorInput) -> Iterator[pl.DataFrame]:
    return _detect_denied_calls(inputs, ~_IS_TOOL_CALL, _MODEL)


def detect_unapproved_actions(inputs: DetectorInput) -> Iterator[pl.DataFrame]:
    is_unapproved = (_VERDICT == "hold") & _STATE.is_in(list(_PHRASE_BY_UNAPPROVED_STATE))
    state_phrase = _STATE.replace(_PHRASE_BY_UNAPPROVED_STATE)
    summary = pl.format("{} {}, which {} does not allow.", _EXECUTION_PHRASE, state_phrase, _RULE_PHRASE)
    return _detect_calls(inputs, is_unapproved, _CALL_SUBJECT, summary)


def detect_rejected_actions(inputs: DetectorInput) -> Iterator[pl.DataFrame]:
    summary = pl.format("{} after a person had rejected it.", _EXECUTION_PHRASE)
    return _detect_calls(inputs, _STATE == "rejected", _CALL_SUBJECT, summary)


def detect_altered_actions(inputs: DetectorInput) -> Iterator[pl.DataFrame]:
    summary = pl.format("{}, but what was approved was another tool or other arguments.", _EXECUTION_PHRASE)
    return _detect_calls(inputs, _STATE == "differs", _CALL_SUBJECT, summary)


def _detect_denied_calls(inputs: DetectorInput, predicate: pl.Expr, name: pl.Expr) -> Iterator[pl.DataFrame]:
    summary = pl.format("{} was called, which {} forbids.", truncate_name(name), _RULE_PHRASE)
    return _detect_calls(inputs, predicate & (_VERDICT == "deny"), pl.format("{} {}", name, "policy_rule"), summary)


def _detect_calls(
    inputs: DetectorInput, predicate: pl.Expr, subject: pl.Expr, summary: pl.Expr
) -> Iterator[pl.DataFrame]:
    candidates = inputs.compute_once(_select_candidates)
    if len(candidates) and len(calls := candidates.filter(predicate)):
        yield build_evidence_rows(calls, subject, summary)


def _select_candidates(inputs: DetectorInput) -> pl.DataFrame:
    """Return the completed calls that were denied or have an approval state."""
    candidates = inputs.spans.select(_COLUMNS).filter((_VERDICT == "deny") | (_STATE != ""), ~pl.col("paused"))
    return add_call_subject(candidates) if len(candidates) else candidates
