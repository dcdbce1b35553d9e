"""Runs every finding rule, and aggregates the evidence into rows of the `findings` table."""

import polars as pl
import xxhash

from threadledger.processors.derivation.findings.evidence import ORDER, THREAD_KEY
from threadledger.processors.derivation.findings.registry import FINDING_RULES
from threadledger.processors.derivation.findings.rule import DetectorInput, FindingRule
from threadledger.processors.derivation.schema import COUNT, ID, IDS, LABEL, TEXT, TEXTS, THREAD, TIME, TRACE_ID, Table

MAX_EVIDENCE_SPANS = 20

TABLE = Table(
    "findings",
    {
        "finding_id": TEXT,
        "kind": LABEL,
        "severity": LABEL,
        "summary": TEXT,
        "time": TIME,
        "occurrences": COUNT,
        "trace_id": TRACE_ID,  # of the earliest evidence
        "span_id": ID,
        "evidence_traces": TEXTS,  # hex; parallel to evidence_spans
        "evidence_spans": IDS,
        "approval_id": TEXT,
        "agent": LABEL,
        "tool": LABEL,
        "policy_version": LABEL,
        "policy_rule": LABEL,
    },
    key=("finding_id",),
)

_FINDING_KEY = (*THREAD_KEY, "kind", "subject")
# The thread id comes last and a subject's length precedes it, so no two findings share this text.
_IDENTITY = pl.concat_str("tenant", "kind", pl.col("subject").str.len_bytes(), "subject", "thread_id", separator="\n")


def detect_findings(inputs: DetectorInput) -> pl.DataFrame:
    """Return the findings in `inputs`. Each takes its values from its earliest evidence, so it is stable."""
    evidence = [
        _add_kind_and_severity(rows, rule, inputs)
        for rule in FINDING_RULES
        for rows in rule.detect(inputs)
        if len(rows)
    ]
    if not evidence:
        return TABLE.build_empty_frame()
    findings = (
        pl.concat(evidence)
        .with_columns(trace_hex=pl.col("trace_id").bin.encode("hex"))
        .sort(*ORDER, "approval_id", "summary")
        .group_by(_FINDING_KEY)
        .agg(
            pl.exclude(*_FINDING_KEY, "trace_hex").first(),
            occurrences=pl.len().cast(pl.Int64),
            evidence_traces=pl.col("trace_hex").head(MAX_EVIDENCE_SPANS),
            evidence_spans=pl.col("span_id").head(MAX_EVIDENCE_SPANS),
        )
        .with_columns(time="start", identity=_IDENTITY)
    )
    finding_ids = pl.Series([xxhash.xxh3_128_hexdigest(text.encode()) for text in findings["identity"].to_list()])
    findings = findings.with_columns(finding_id=finding_ids)
    return findings.filter(pl.col("severity") != "off").select(*THREAD, *TABLE.columns)


def _add_kind_and_severity(evidence: pl.DataFrame, rule: FindingRule, inputs: DetectorInput) -> pl.DataFrame:
    severity_by_version = {
        version: inputs.policies.get_policy(version).document.findings.severity.get(rule.kind, rule.severity)
        for version in evidence["policy_version"].unique()
    }
    return evidence.with_columns(
        kind=pl.lit(rule.kind), severity=pl.col("policy_version").replace_strict(severity_by_version)
    )
