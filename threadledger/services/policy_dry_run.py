"""Evaluates a draft policy on stored threads, without writing anything."""

from collections import Counter
from dataclasses import replace
from typing import Any

import polars as pl
from pydantic import BaseModel, Field

from threadledger.common.timestamps import datetime_to_ns
from threadledger.governance.auth.identity import Identity
from threadledger.pipeline.materializer.materializer import Materializer
from threadledger.processors.derivation.findings.finding import Finding
from threadledger.processors.policy import Policy, PolicyTimeline, lint
from threadledger.services.models.filters import Timestamp
from threadledger.services.policies import PolicyDraft
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import history
from threadledger.storage.queries.threads import list_latest_threads

Row = dict[str, Any]

_BATCH_RECORD_COUNT = 30_000
_MAX_EXAMPLES = 100
_EXCLUDED_KIND = "policy_changed_while_paused"  # it depends on the real history of versions, which a draft lacks


class DryRunRequest(PolicyDraft):
    since: Timestamp | None = None
    threads: int = Field(default=1000, ge=1, le=1_000_000, description="How many of the latest threads to evaluate")


class FindingKindChange(BaseModel):
    kind: str
    now: int
    draft: int
    new: int
    gone: int


class RuleMatchCount(BaseModel):
    rule: str = Field(description="Empty for the default")
    verdict: str
    calls: int


class DryRunResult(BaseModel):
    version: str
    warnings: list[str]
    threads: int
    spans: int
    more_threads: bool = Field(description="Older threads were omitted")
    kinds: list[FindingKindChange]
    rules: list[RuleMatchCount]
    unused_rules: list[str]
    new: list[Finding] = Field(description="The first 100 findings that only the draft produces")


class PolicyDryRunService:
    def __init__(self, client: ClickHouseClient, materializer: Materializer) -> None:
        self._client = client
        self._materializer = materializer

    def run_draft(self, caller: Identity, request: DryRunRequest) -> DryRunResult:
        """Derive the latest threads from their records as if the draft had always been active."""
        draft = Policy.parse(request.text)
        config = replace(
            self._materializer.config, policies=PolicyTimeline().with_version(draft.text, 0), policy_changes=()
        )
        since_ns = datetime_to_ns(request.since) if request.since else 0
        latest_threads = list_latest_threads(self._client, caller.tenant, since_ns, request.threads + 1)
        threads, span_count = latest_threads.head(request.threads), 0
        finding_counts: Counter[tuple[str, str]] = Counter()
        match_counts: Counter[tuple[str, str]] = Counter()
        examples: list[Finding] = []
        for _, batch in threads.group_by(pl.col("records").cum_sum() // _BATCH_RECORD_COUNT, maintain_order=True):
            keys = batch.select("tenant", "thread_id")
            frames = self._materializer.preview_threads(keys, config)
            spans, findings = (frames[table].join(keys, on=keys.columns, how="semi") for table in ("spans", "findings"))
            span_count += len(spans)
            match_counts.update(spans.filter(pl.col("verdict") != "").select("policy_rule", "verdict").iter_rows())
            rows_by_field = self._compare_findings(keys, findings)
            finding_counts.update((row["kind"], field) for field, rows in rows_by_field.items() for row in rows)
            examples += map(Finding.from_row, rows_by_field["new"][: _MAX_EXAMPLES - len(examples)])
        matched_rules = {rule for rule, _ in match_counts}
        return DryRunResult(
            version=draft.version,
            warnings=lint.find_warnings(draft),
            threads=len(threads),
            spans=span_count,
            more_threads=len(latest_threads) > request.threads,
            kinds=[
                FindingKindChange(
                    kind=kind, **{field: finding_counts[kind, field] for field in ("now", "draft", "new", "gone")}
                )
                for kind in sorted({kind for kind, _ in finding_counts})
            ],
            rules=[
                RuleMatchCount(rule=rule, verdict=verdict, calls=call_count)
                for (rule, verdict), call_count in sorted(match_counts.items())
            ],
            unused_rules=[rule.name for rule in draft.document.rules if rule.name not in matched_rules],
            new=examples,
        )

    def _compare_findings(self, thread_keys: pl.DataFrame, draft_findings: pl.DataFrame) -> dict[str, list[Row]]:
        """Return the finding rows that each count field of `FindingKindChange` covers."""
        draft_findings = draft_findings.sort("time", descending=True).cast({"time": pl.Datetime("ns", "UTC")})
        draft_rows = _index_by_id(draft_findings.to_dicts())
        stored_rows = _index_by_id(
            [row for row in history.list_thread_findings(self._client, thread_keys) if not row["volume"]]
        )
        return {
            "now": list(stored_rows.values()),
            "draft": list(draft_rows.values()),
            "new": [row for finding_id, row in draft_rows.items() if finding_id not in stored_rows],
            "gone": [row for finding_id, row in stored_rows.items() if finding_id not in draft_rows],
        }


def _index_by_id(rows: list[Row]) -> dict[str, Row]:
    return {row["finding_id"]: row for row in rows if row["kind"] != _EXCLUDED_KIND}
