"""Computes the spending of a thread or a user against a budget, and records users' overruns."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal, localcontext

import polars as pl

from threadledger.common.component import PeriodicComponent
from threadledger.common.throttling import compute_throttled_interval
from threadledger.common.timestamps import MAX_TIMESTAMP_NS
from threadledger.governance.config.active_policy import ActivePolicy
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.pipeline import Pipeline
from threadledger.processors.derivation.config import DerivationConfig
from threadledger.processors.derivation.findings.budgets import PERIODS, describe_exceeded_budget
from threadledger.processors.policy import Budget
from threadledger.processors.policy.patterns import matches_patterns
from threadledger.records.attested.budgets import BudgetExceeded
from threadledger.records.batch import format_span_id
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries.budgets import Row, list_users_near_limits, query_spending

_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 2.0, 60.0
_IDLE_RATIO = 50
_ARRIVAL_MARGIN_NS = 60 * 10**9
"""Allows for the clock skew and the spool delay of other receivers."""

Period = tuple[int, int]


def compute_period(budget: Budget, time_ns: int) -> Period:
    """Return the start and the end, in nanoseconds, of the period of `budget` that contains `time_ns`."""
    if not (length := PERIODS.get(budget.period)):
        return 0, MAX_TIMESTAMP_NS
    start = pl.Series([time_ns], dtype=pl.Datetime("ns")).dt.truncate(length)
    return start.dt.epoch("ns").item(), start.dt.offset_by(length).dt.epoch("ns").item()


@dataclass(frozen=True)
class Spending:
    groups: list[Row]

    @classmethod
    def load(
        cls, client: ClickHouseClient, tenant: str, budget: Budget, subject_ids: Iterable[str], period: Period
    ) -> Spending:
        """Load the usage in `period` that counts against `budget`, for the threads or users in `subject_ids`."""
        return cls(
            [
                row
                for subject_id in subject_ids
                for row in query_spending(client, tenant, budget.per, subject_id, *period)
                if matches_patterns(budget.agents, row["agent"])
                and matches_patterns(budget.environments, row["environment"])
            ]
        )

    def get_amount(self, measure: str) -> Decimal:
        with localcontext(prec=60):
            return sum((row[f"spent_{measure}"] for row in self.groups), Decimal(0))

    @property
    def unpriced_calls(self) -> int:
        return sum(row["unpriced"] for row in self.groups)


class BudgetMonitor(PeriodicComponent):
    """Findings are derived per thread, so a user's overrun is appended as a record to one of their threads."""

    def __init__(
        self,
        client: ClickHouseClient,
        audit_log: AuditLog,
        pipeline: Pipeline,
        active_policy: ActivePolicy,
        get_derivation_config: Callable[[], DerivationConfig],
    ) -> None:
        super().__init__("budgetwatch", _MIN_INTERVAL_SECONDS)
        self._client, self._audit_log, self._pipeline = client, audit_log, pipeline
        self._active_policy, self._get_derivation_config = active_policy, get_derivation_config
        self._recorded_overruns: set[tuple[str, str, str]] | None = None
        self._checked_state: object = None
        self._checked_until_ns = 0

    @property
    def needs_worker(self) -> bool:
        return bool(self._get_user_budgets())

    def run_once(self) -> None:
        pipeline, budgets, now_ns = self._pipeline, self._get_user_budgets(), time.time_ns()
        if not budgets or not pipeline.is_coordinator:
            return
        offsets = [pipeline.get_materialized_offset(log_id) for log_id in pipeline.end_offsets]
        is_caught_up = not pipeline.backlog
        if (state := (offsets, self._get_derivation_config(), is_caught_up)) == self._checked_state:
            return
        if now_ns < self._checked_until_ns:  # the clock stepped back, so new records have earlier times
            self._checked_until_ns = 0
        for budget in budgets:
            current_period = compute_period(budget, now_ns)
            for period in {current_period, compute_period(budget, max(current_period[0] - 1, 0))}:
                for row in list_users_near_limits(self._client, budget.limits, *period, self._checked_until_ns):
                    self._check_user(row["tenant"], row["user"], budget, period)
        self._checked_state = state
        self.interval_seconds = compute_throttled_interval(
            (time.time_ns() - now_ns) / 1e9,
            idle_ratio=_IDLE_RATIO,
            min_seconds=_MIN_INTERVAL_SECONDS,
            max_seconds=_MAX_INTERVAL_SECONDS,
        )
        if is_caught_up:
            self._checked_until_ns = now_ns - _ARRIVAL_MARGIN_NS

    def _get_user_budgets(self) -> list[Budget]:
        return [budget for budget in self._active_policy.current.document.budgets if budget.per == "user"]

    def _check_user(self, tenant: str, user: str, budget: Budget, period: Period) -> None:
        recorded_overruns = self._get_recorded_overruns()
        unrecorded_overruns = {
            measure: overrun
            for measure, limit in budget.limits.items()
            if (tenant, user, overrun := f"{budget.name} {measure} {limit} {period[0]}") not in recorded_overruns
        }
        if not unrecorded_overruns:
            return
        spending = Spending.load(self._client, tenant, budget, [user], period)
        if not (last_group := max(spending.groups, key=lambda row: row["last_start"], default=None)):
            return
        if budget not in self._active_policy.timeline.get_policy(last_group["last_policy_version"]).document.budgets:
            return  # the spending ended before the budget existed
        for measure, overrun in unrecorded_overruns.items():
            if spending.get_amount(measure) > budget.limits[measure]:
                record = BudgetExceeded(
                    tenant=tenant,
                    thread_id=last_group["last_thread_id"],
                    overrun=overrun,
                    budget=budget.name,
                    summary=describe_exceeded_budget(budget, measure),
                    time_ns=last_group["last_start"],
                    trace_id=last_group["last_trace_id"].hex(),
                    span_id=format_span_id(last_group["last_span_id"]),
                    agent=last_group["agent"],
                    policy_version=last_group["last_policy_version"],
                    user=user,
                )
                self._audit_log.append(record)
                recorded_overruns.add((tenant, user, overrun))

    def _get_recorded_overruns(self) -> set[tuple[str, str, str]]:
        if self._recorded_overruns is None:
            records = self._audit_log.query(BudgetExceeded)
            self._recorded_overruns = {(record.tenant, record.user or "", record.overrun) for record in records}
        return self._recorded_overruns
