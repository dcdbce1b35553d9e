"""The policy columns of a span: the governing version and its verdict."""

from collections import defaultdict

import numpy as np
import polars as pl

from threadledger.processors.derivation import span_fields
from threadledger.processors.derivation.schema import FLAG, LABEL, TEXT, Columns
from threadledger.processors.policy import PolicyTimeline, Verdict, compute_action_digest
from threadledger.processors.redaction import classify_records, was_redacted
from threadledger.records.batch import Batch

FIELD_COLUMNS: Columns = {
    "policy_version": LABEL,
    "action_digest": TEXT,  # empty where the arguments were not captured
    "conditions_met": LABEL,  # see Policy.evaluate_conditions
    "data_classes": LABEL,  # seen in the span; sorted and joined by commas
    "remote_parent": FLAG,
}
VERDICT_COLUMNS: Columns = {
    "actor": TEXT,
    "verdict": LABEL,
    "policy_rule": LABEL,
    "risk": LABEL,
    "side_effects": LABEL,
    "tool_data_class": LABEL,
}

IS_TOOL_CALL = pl.col("tool_calls") > 0

_MAX_NAME_LENGTH = 1000  # verdicts are cached by name
_REMOTE_PARENT = 0x200  # SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK
_CALL = ("policy_version", "tool_calls", "model_calls", "tool", "conditions_met", "agent", "environment")
_MODEL = ("model", "request_model", "provider")
_VERDICT_FIELDS = {
    "verdict": "effect",
    "policy_rule": "rule",
    "risk": "risk",
    "side_effects": "side_effects",
    "tool_data_class": "data_class",
}


def add_policy_fields(spans: pl.DataFrame, batch: Batch, policies: PolicyTimeline) -> pl.DataFrame:
    """Add `FIELD_COLUMNS`, which depend on one span only. `batch` has the same rows as `spans`."""
    policy_indexes = policies.find_governing_indexes(spans, "start")
    spans = spans.with_columns(
        policy_version=policies.get_versions(policy_indexes),
        data_classes=_classify_spans(batch, policies, policy_indexes),
        remote_parent=pl.Series(np.asarray(batch.get_column("flags")) & _REMOTE_PARENT != 0),
    )
    return _add_argument_columns(spans, span_fields.extract_tool_arguments(batch), policies, policy_indexes)


def _classify_spans(batch: Batch, policies: PolicyTimeline, policy_indexes: np.ndarray) -> pl.Series:
    """Search each span for the data classes that its governing policy defines."""
    by_rules = defaultdict(list)
    for index in np.flatnonzero(np.bincount(policy_indexes)).tolist():
        by_rules[policies[index].redaction].append(index)
    if len(by_rules) == 1:
        return classify_records(batch, *by_rules)
    classes = pl.repeat("", len(batch), eager=True)
    for rules, indices in by_rules.items():
        mask = np.isin(policy_indexes, indices)
        classes.scatter(np.flatnonzero(mask), classify_records(batch.filter(mask), rules))
    return classes


def _add_argument_columns(
    spans: pl.DataFrame, arguments: pl.Series, policies: PolicyTimeline, policy_indexes: np.ndarray
) -> pl.DataFrame:
    captured = ((arguments != "") & (spans["tool"] != "")).arg_true()
    if captured.is_empty():
        return spans.with_columns(action_digest=pl.lit(""), conditions_met=pl.lit(""))
    tools, texts = (
        spans["tool"].gather(captured).str.slice(0, _MAX_NAME_LENGTH).to_list(),
        arguments.gather(captured).to_list(),
    )
    indices = policy_indexes[captured.to_numpy()].tolist()
    versions = {index: policies[index] for index in set(indices)}
    condition_results = [
        versions[index].evaluate_conditions(tool, text, _is_redacted)
        for index, tool, text in zip(indices, tools, texts, strict=True)
    ]
    empty_column = pl.repeat("", len(spans), eager=True)
    return spans.with_columns(
        action_digest=empty_column.clone().scatter(
            captured, list(map(compute_action_digest, tools, texts, strict=True))
        ),
        conditions_met=empty_column.scatter(captured, condition_results),
    )


def _is_redacted(value: object) -> bool:
    return isinstance(value, str) and was_redacted(value)


def add_verdicts(spans: pl.DataFrame, policies: PolicyTimeline) -> pl.DataFrame:
    """Add `VERDICT_COLUMNS` after thread assignment. The policy is evaluated once for each distinct call."""
    calls = spans.select(*_CALL, *_MODEL)
    identity = calls.hash_rows()
    first = identity.arg_unique()
    distinct = calls[first].with_columns(pl.col(pl.String).str.slice(0, _MAX_NAME_LENGTH))
    verdicts = [_evaluate_call(policies, *call) for call in distinct.iter_rows()]
    verdict_indexes = identity.replace_strict(
        identity.gather(first), pl.int_range(len(first), dtype=pl.UInt32, eager=True)
    )
    verdict_rows = pl.DataFrame(
        {name: [getattr(verdict, field, "") for verdict in verdicts] for name, field in _VERDICT_FIELDS.items()},
        schema=dict.fromkeys(_VERDICT_FIELDS, pl.String),
    )
    user, agent = pl.col("user"), pl.col("agent")
    actor = pl.when(user != "").then(user).when(agent != "").then(agent).otherwise("service")
    return spans.with_columns(*verdict_rows[verdict_indexes.cast(pl.UInt32)], actor=actor)


def _evaluate_call(
    policies: PolicyTimeline,
    version: str,
    tool_calls: int,
    model_calls: int,
    tool: str,
    conditions_met: str,
    agent: str,
    environment: str,
    *model: str,
) -> Verdict | None:
    if tool_calls:
        return policies.get_policy(version).decide_tool(tool, conditions_met, agent, environment)
    return policies.get_policy(version).decide_model(*model, agent, environment) if model_calls else None
