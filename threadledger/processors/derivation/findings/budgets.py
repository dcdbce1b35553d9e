"""The detector for exceeded budgets."""

from collections.abc import Iterator
from decimal import Decimal
from typing import TYPE_CHECKING

import orjson
import polars as pl

from threadledger.processors.derivation.findings.evidence import (
    EVIDENCE_COLUMNS,
    ORDER,
    THREAD_KEY,
    build_evidence_rows,
)
from threadledger.processors.derivation.findings.rule import DetectorInput
from threadledger.processors.derivation.schema import MONEY
from threadledger.records.attested.budgets import BudgetExceeded
from threadledger.records.record import Kind

if TYPE_CHECKING:
    from threadledger.processors.policy import Budget

BUDGET_MEASURE_COLUMNS = {
    "cost_usd": ("cost_usd",),
    "tokens": ("input_tokens", "output_tokens"),
    "model_calls": ("model_calls",),
    "tool_calls": ("tool_calls",),
}
"""For each limit of a `Budget`, the span columns whose sum it applies to."""
_MEASURES = {
    measure: pl.sum_horizontal(columns).cast(MONEY.dtype if measure == "cost_usd" else pl.Int64)
    for measure, columns in BUDGET_MEASURE_COLUMNS.items()
}
PERIODS = {"day": "1d", "week": "1w", "month": "1mo"}


def describe_exceeded_budget(budget: Budget, measure: str) -> str:
    limit = budget.limits[measure]
    amount = f"${limit:,f}" if measure == "cost_usd" else f"{limit:,} {measure.replace('_', ' ')}"
    period = "" if budget.period == "total" else f" a {budget.period}"
    return f"The {budget.per} went over budget {budget.name}, which allows {amount}{period}."


def detect_exceeded_budgets(inputs: DetectorInput) -> Iterator[pl.DataFrame]:
    spans, policies = inputs.spans, inputs.policies
    if len(inputs.events):
        yield from _detect_user_overruns(inputs.events)
    budgets = [
        (version, budget)
        for version in spans["policy_version"].unique()
        for budget in policies.get_policy(version).document.budgets
        if budget.per == "thread"
    ]
    min_limits: dict[str, Decimal | int] = {}
    for _, budget in budgets:
        min_limits |= {name: min(limit, min_limits.get(name, limit)) for name, limit in budget.limits.items()}
    if not min_limits:
        return
    usage = spans.select(*EVIDENCE_COLUMNS, "environment", **{name: _MEASURES[name] for name in min_limits})
    totals = usage.group_by("thread_id").agg(pl.col(*min_limits).sum())
    candidate_threads = totals.filter(
        pl.any_horizontal(_exceeds_limit(pl.col(name), limit) for name, limit in min_limits.items())
    )
    if len(candidate_threads):
        usage = usage.filter(pl.col("thread_id").is_in(candidate_threads["thread_id"].implode())).sort(ORDER)
        for version, budget in budgets:
            yield from _detect_thread_overruns(usage, budget, version)


def _exceeds_limit(amount: pl.Expr, limit: Decimal | int) -> pl.Expr:
    return amount > (pl.lit(limit, MONEY.dtype) if isinstance(limit, Decimal) else limit)


def _detect_thread_overruns(usage: pl.DataFrame, budget: Budget, version: str) -> Iterator[pl.DataFrame]:
    """Yield, as evidence, each call under `version` after which its thread was over a limit of `budget`."""
    if budget.agents:
        usage = usage.filter(pl.col("agent").is_in(list(filter(budget.matches_agent, usage["agent"].unique()))))
    if budget.environments:
        environments = list(filter(budget.matches_environment, usage["environment"].unique()))
        usage = usage.filter(pl.col("environment").is_in(environments))
    period = pl.lit("")
    if interval := PERIODS.get(budget.period):
        period = pl.col("start").cast(pl.Datetime("ns")).dt.truncate(interval).dt.strftime("%F")
    usage = usage.with_columns(period=period, policy_rule=pl.lit(budget.name))
    for measure, limit in budget.limits.items():
        running_total = pl.col(measure).cum_sum().over(*THREAD_KEY, "period")
        calls_over_limit = usage.filter(
            _exceeds_limit(running_total, limit), pl.col(measure) > 0, pl.col("policy_version") == version
        )
        subject = pl.concat_str(pl.lit(f"{budget.name} {measure} "), "period")
        yield build_evidence_rows(calls_over_limit, subject, pl.lit(describe_exceeded_budget(budget, measure)))


def _detect_user_overruns(events: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield the overruns that the budget monitor attested, because a user's usage spans several threads."""
    records = events.filter(pl.col("name") == BudgetExceeded.NAME, pl.col("kind") == int(Kind.ATTESTED))
    for row in records.iter_rows(named=True):
        data = orjson.loads(row["data"])
        evidence = pl.DataFrame([row]).select(
            *THREAD_KEY,
            start=pl.lit(data["time"], pl.Int64),
            trace_id=pl.lit(bytes.fromhex(data["trace_id"])),
            span_id=pl.lit(int(data["span_id"], 16), pl.UInt64),
            approval_id=pl.lit(""),
            agent=pl.lit(data["agent"]),
            tool=pl.lit(""),
            policy_version=pl.lit(data["policy_version"]),
            policy_rule=pl.lit(data["budget"]),
        )
        yield build_evidence_rows(evidence, pl.lit(data["overrun"]), pl.lit(data["summary"]))
