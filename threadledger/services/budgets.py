"""Reports the remaining budget of a thread or a user."""

import time
from datetime import datetime
from decimal import Decimal, localcontext

from pydantic import BaseModel, Field

from threadledger.common.money import Money
from threadledger.common.timestamps import MAX_TIMESTAMP_NS, ns_to_datetime
from threadledger.errors import BadInput
from threadledger.governance.auth.identity import Identity
from threadledger.governance.budget_monitor import Spending, compute_period
from threadledger.governance.config.active_policy import ActivePolicy
from threadledger.pipeline.ingest_config import IngestConfig
from threadledger.pipeline.pipeline import Pipeline
from threadledger.processors.policy import Budget
from threadledger.processors.policy.patterns import matches_patterns
from threadledger.services.status import mask_server_count
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries.threads import list_thread_users


class BudgetQuery(BaseModel):
    thread_id: str = ""
    user: str = ""
    agent: str | None = None
    environment: str | None = None


class BudgetBalance(BaseModel):
    """Dollar amounts are exact decimals in strings; counts are numbers."""

    budget: str
    per: str
    period: str
    measure: str
    limit: int | Money
    spent: int | Money
    remaining: int | Money
    resets: datetime | None
    unpriced_calls: int


class BudgetBalances(BaseModel):
    policy_version: str
    exhausted: bool = Field(description="At least one item has nothing remaining")
    backlog: int = Field(description="Above 0 while some acknowledged records are not counted yet")
    items: list[BudgetBalance]


class BudgetService:
    def __init__(
        self, client: ClickHouseClient, pipeline: Pipeline, active_policy: ActivePolicy, ingest_config: IngestConfig
    ) -> None:
        self._client = client
        self._pipeline = pipeline
        self._active_policy = active_policy
        self._ingest_config = ingest_config

    def get_balances(self, caller: Identity, query: BudgetQuery) -> BudgetBalances:
        """Return one balance for each limit of the active policy that applies to `query`."""
        if not query.thread_id and not query.user:
            raise BadInput("set thread_id, user or both")
        policy, backlog = self._active_policy.current, mask_server_count(caller, self._pipeline.backlog)
        budgets = [
            budget
            for budget in policy.document.budgets
            if (query.agent is None or matches_patterns(budget.agents, query.agent))
            and (query.environment is None or matches_patterns(budget.environments, query.environment))
        ]
        ids_by_scope = {"thread": self._list_id_variants(query.thread_id), "user": self._list_id_variants(query.user)}
        if not query.user and any(budget.per == "user" for budget in budgets):
            ids_by_scope["user"] = self._find_sole_user(caller.tenant, ids_by_scope["thread"])
        items = [
            balance
            for budget in budgets
            if ids_by_scope[budget.per]
            for balance in self._compute_balances(caller.tenant, budget, ids_by_scope[budget.per])
        ]
        is_exhausted = any(not balance.remaining for balance in items)
        return BudgetBalances(policy_version=policy.version, exhausted=is_exhausted, backlog=backlog, items=items)

    def _list_id_variants(self, client_id: str) -> set[str]:
        """Return `client_id` and its pseudonym: an agent knows only the id that it sent, which may be redacted."""
        return {client_id, self._ingest_config.redactor.redact_id(client_id)} - {""}

    def _find_sole_user(self, tenant: str, thread_ids: set[str]) -> set[str]:
        """Return the users of `thread_ids` if there is exactly one, else an empty set."""
        users = {user for thread_id in thread_ids for user in list_thread_users(self._client, tenant, thread_id)}
        return users if len(users) == 1 else set()

    def _compute_balances(self, tenant: str, budget: Budget, subject_ids: set[str]) -> list[BudgetBalance]:
        period = compute_period(budget, time.time_ns())
        spending = Spending.load(self._client, tenant, budget, subject_ids, period)
        balances = []
        for measure, limit in budget.limits.items():
            number_type, spent = type(limit), spending.get_amount(measure)
            with localcontext(prec=60):
                remaining = max(limit - spent, Decimal(0))
            balances.append(
                BudgetBalance(
                    budget=budget.name,
                    per=budget.per,
                    period=budget.period,
                    measure=measure,
                    limit=limit,
                    spent=number_type(spent),
                    remaining=number_type(remaining),
                    resets=None if period[1] == MAX_TIMESTAMP_NS else ns_to_datetime(period[1]),
                    unpriced_calls=spending.unpriced_calls,
                )
            )
        return balances
