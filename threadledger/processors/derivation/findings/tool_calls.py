"""Distinguishes tool calls to which a provider gave one call id."""

import polars as pl

from threadledger.processors.derivation.duplicate_rules import MIN_RANDOM_ID_BYTES
from threadledger.processors.derivation.findings.evidence import ORDER, SPAN_KEY, THREAD_KEY

_CALL_ID = (*THREAD_KEY, "tool", "tool_call_id")


def add_call_subject(spans: pl.DataFrame) -> pl.DataFrame:
    """Add `call_subject`, which is equal for the executions of one call: same tool, call id and arguments.

    If any execution under a call id has no captured arguments, all are one call. A subject contains no digest, because
    finding ids outlive content: later calls under a reused id are identified by their first span.
    """
    digest = pl.col("action_digest")
    is_first_call = ((digest == digest.first()) | (digest == "").any()).over(_CALL_ID)
    subject = (
        pl.when(pl.col("tool_call_id") == "")
        .then(SPAN_KEY)
        .when(is_first_call)
        .then(pl.format("{} {}", "tool", "tool_call_id"))
        .otherwise(SPAN_KEY.first().over(*_CALL_ID, digest))
    )
    return spans.sort(ORDER).with_columns(call_subject=subject)


def split_by_request(executions: pl.DataFrame, spans: pl.DataFrame) -> pl.DataFrame:
    """Assign a new `call_subject` to each of `executions` that a new model call in `spans` requested under a reused id.

    This applies to short ids whose executions lack arguments. A replay or a retry runs without a new model call.
    """
    is_ambiguous = (pl.col("action_digest") == "").any().over(_CALL_ID) & (
        pl.col("tool_call_id").str.len_bytes() < MIN_RANDOM_ID_BYTES
    )
    if not executions.select(is_ambiguous.any()).item():
        return executions
    trace = [*THREAD_KEY, "trace_id"]
    requests = spans.filter(pl.col("model_calls") > 0, ~pl.col("error")).select(*trace, request_start="start")
    executions = executions.sort(ORDER).join_asof(
        requests.sort("request_start"), left_on="start", right_on="request_start", by=trace, check_sortedness=False
    )
    is_new_request = (pl.col("request_start") > pl.col("start").shift()).fill_null(False)
    executions = executions.with_columns(request_index=is_new_request.cum_sum().over(_CALL_ID))
    repeats_arguments = (pl.col("action_digest") != "") & (pl.len().over(*_CALL_ID, "action_digest") > 1)
    subject = (
        pl.when(is_ambiguous & ~repeats_arguments & (pl.col("request_index") > 0))
        .then(SPAN_KEY.first().over(*_CALL_ID, "request_index"))
        .otherwise("call_subject")
    )
    return executions.with_columns(call_subject=subject).drop("request_start", "request_index")
