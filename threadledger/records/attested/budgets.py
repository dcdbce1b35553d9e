"""Overruns of budgets that span several threads."""

from threadledger.records.attested.base import THREAD_KEY, USER_KEY, AttestedRecord, envelope, personal


class BudgetExceeded(AttestedRecord):
    """A user exceeded a budget. The record joins the thread of their last model call, where it becomes a finding."""

    NAME = "threadledger.budget.exceeded"

    thread_id: str = envelope(THREAD_KEY)
    overrun: str = envelope()
    """The budget, measure, limit and period. Each such overrun is recorded once per user."""
    budget: str = envelope()
    summary: str = envelope()
    time_ns: int = envelope("time")
    trace_id: str = envelope()
    span_id: str = envelope()
    agent: str = envelope()
    policy_version: str = envelope()
    user: str | None = personal(USER_KEY)
