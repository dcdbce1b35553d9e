"""The scope and the result of a store verification."""

from dataclasses import dataclass

from pydantic import BaseModel, Field

from threadledger.errors import BadInput
from threadledger.ledger.removals import Removal
from threadledger.ledger.verification.failures import VerificationExtent
from threadledger.ledger.verification.violations import THREAD_NOT_CHECKED, Violation, ViolationKind

_FULL_VERIFICATION_ONLY = "the hourly sums behind usage totals and dashboards, and the index of traces"


@dataclass(frozen=True)
class VerificationScope:
    """The entire store, one thread, or the records that arrived from `since` to `until` (in nanoseconds)."""

    tenant: str
    thread_id: str | None = None
    since: int | None = None
    until: int | None = None
    includes_all_tenants: bool = False
    """Whether the report may name and count the data of other tenants. True for an operator."""
    includes_removal_details: bool = False
    """Whether the report may contain the actor and reason of each erasure."""

    def __post_init__(self) -> None:
        if self.thread_id and self.is_period:
            raise BadInput("verify either a thread or a period")
        if self.since is not None and self.until is not None and self.since >= self.until:
            raise BadInput("the period ends before it begins")

    @property
    def extent(self) -> VerificationExtent:
        thread = (self.tenant, self.thread_id) if self.thread_id else None
        return VerificationExtent(thread=thread, since=self.since, until=self.until)

    @property
    def is_period(self) -> bool:
        return self.since is not None or self.until is not None

    @property
    def is_partial(self) -> bool:
        return bool(self.thread_id) or self.is_period

    @property
    def not_checked(self) -> list[str]:
        if self.thread_id:
            return [THREAD_NOT_CHECKED, _FULL_VERIFICATION_ONLY]
        return ["records that arrived at other times", _FULL_VERIFICATION_ONLY] if self.is_period else []


class VerificationReport(BaseModel):
    intact: bool
    records: int = Field(description="The number of records that were rehashed")
    seals: int
    seal_copies: int = Field(description="The number of external seal copies that were compared")
    logs: int
    unsealed_records: int = Field(description="Acknowledged, and not yet protected by a seal")
    problems: list[Violation] = Field(description="The first 200 of each kind")
    problem_counts: dict[ViolationKind, int]
    removals: list[Removal] = Field(description="Erasures and expiries: the authorized deletions")
    warnings: list[str]
    not_checked: list[str] = Field(description="What this scope omits, and only a full verification checks")
    earlier_failure: str | None = Field(default=None, description="A recorded failure that this run did not clear")
