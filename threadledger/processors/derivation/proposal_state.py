"""The state of a proposal, as a function of its attested records and the time of reading.

Expiry is not recorded. Derived rows store the recorded state and the deadline, and readers compare the deadline with
their clock through `get_effective_state` or `get_thread_state`, or their SQL forms in `storage.schema.state_sql`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import orjson
import polars as pl

from threadledger.records.attested import registry
from threadledger.records.attested.approvals import ApprovalsReset, DecisionMade
from threadledger.records.record import Kind

DecidedBy = Literal["user", "rule"]


class State(StrEnum):
    ALLOWED = "allowed"
    DENIED = "denied"
    PENDING = "pending"
    APPROVED = "approved"
    REJECTED = "rejected"
    RESPONDED = "responded"
    EXPIRED = "expired"
    STALE = "stale"
    CLAIMED = "claimed"
    COMMITTED = "committed"
    FAILED = "failed"


CLAIMABLE = (State.ALLOWED, State.APPROVED)
OPEN = (State.PENDING, *CLAIMABLE)
THREAD_DEADLINES = ("waiting_until_ns", "running_until_ns")


def get_effective_state(recorded_state: str, expires_ns: int, now_ns: int) -> str:
    """Return `expired` for an open state at or after `expires_ns`. A reported review has no deadline, which is 0."""
    return State.EXPIRED.value if recorded_state in OPEN and 0 < expires_ns <= now_ns else recorded_state


def get_thread_state(row: Mapping[str, Any], now_ns: int) -> str:
    """Return the state of a row of `threads`. Open proposals override `state` until they expire."""
    if now_ns < row["waiting_until_ns"]:
        return "waiting"
    return "running" if now_ns < row["running_until_ns"] else str(row["state"])


class GateRecord(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def received(self) -> int: ...
    @property
    def attributes(self) -> dict[str, Any]: ...


def get_step_order(record: GateRecord) -> tuple[int, int]:
    return record.attributes.get("step", 0), record.received


@dataclass(frozen=True)
class ProposalState[R: GateRecord]:
    """`records` are those of one proposal, sorted by `get_step_order`. Each names the state that it resulted in."""

    records: tuple[R, ...]

    @property
    def recorded_state(self) -> State:
        return State(self.records[-1].attributes["state"])

    @property
    def expires_ns(self) -> int:
        return int(self.current_attributes.get("expires", 0))

    def get_state(self, now_ns: int) -> State:
        return State(get_effective_state(self.recorded_state, self.expires_ns, now_ns))

    @cached_property
    def decisions(self) -> list[R]:
        return [record for record in self.records if record.name == DecisionMade.NAME]

    @cached_property
    def edits(self) -> list[R]:
        return [record for record in self.decisions if record.attributes["decision"] == "edit"]

    @cached_property
    def _revisions(self) -> list[R]:
        """The latest edit and the latest reset, in order. Each voids the votes before it."""
        resets = [record for record in self.records if record.name == ApprovalsReset.NAME]
        return sorted([*self.edits[-1:], *resets[-1:]], key=get_step_order)

    @cached_property
    def current_attributes(self) -> dict[str, Any]:
        """The attributes of the first record, overridden by those of the latest edit and reset."""
        return {
            key: value for record in (self.records[0], *self._revisions) for key, value in record.attributes.items()
        }

    @cached_property
    def _valid_decisions(self) -> list[R]:
        first_step = self._revisions[-1].attributes["step"] if self._revisions else 0
        return [vote for vote in self.decisions if vote.attributes.get("step", 0) >= first_step]

    @cached_property
    def approvals(self) -> list[R]:
        """The votes that count towards the quorum, including an edit whose author may approve the result."""
        return [vote for vote in self._valid_decisions if vote.attributes.get("approves")]

    @property
    def deciding_votes(self) -> list[R]:
        """All counted approvals if the latest decision is `approve`, else only the latest decision."""
        latest = self._valid_decisions[-1:]
        return (self.approvals if latest and latest[0].attributes["decision"] == "approve" else []) or latest

    @property
    def decided_by(self) -> DecidedBy | None:
        """None while an action that requires approval has no decision."""
        if self.deciding_votes:
            return "user"
        return "rule" if self.current_attributes.get("verdict", "hold") != "hold" else None


class GateEvent(NamedTuple):
    """A gate record as the `events` table stores it."""

    name: str
    received: int
    attributes: dict[str, Any]
    log_id: str
    seq: int


def group_proposals(events: pl.DataFrame) -> Iterator[tuple[tuple[str, str, str], ProposalState[GateEvent]]]:
    """Yield `(tenant, thread_id, proposal_id)` and the state for each proposal that has a record in `events`."""
    if events.is_empty():
        return
    rows = events.filter(
        pl.col("kind") == int(Kind.ATTESTED), pl.col("name").is_in(registry.GATE_NAMES), ~pl.col("repeat")
    )
    events_by_proposal = defaultdict(list)
    for row in rows.sort("seq").iter_rows(named=True):
        event = GateEvent(row["name"], row["received"], orjson.loads(row["data"]), row["log_id"], row["seq"])
        events_by_proposal[row["tenant"], row["thread_id"], event.attributes["proposal_id"]].append(event)
    for key, gate_events in events_by_proposal.items():
        yield key, ProposalState(tuple(sorted(gate_events, key=get_step_order)))
