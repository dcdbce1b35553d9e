"""Context managers that wait for approval, claim the proposal and report the outcome."""

import asyncio
import contextlib
from datetime import date, time
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self
from uuid import UUID

from threadledger_sdk.gate.client import Proposal, to_json_value

if TYPE_CHECKING:
    from threadledger_sdk.gate.gate import Gate


def _restore_type(proposed: Any, approved: Any) -> Any:
    """Return the JSON value `approved` in the Python type of `proposed`, if it serializes back unchanged."""
    if repr(to_json_value(proposed)) == repr(approved):
        return proposed
    if isinstance(proposed, dict) and isinstance(approved, dict):
        return {key: _restore_type(proposed.get(key), value) for key, value in approved.items()}
    if isinstance(proposed, list) and isinstance(approved, list) and len(proposed) == len(approved):
        return [_restore_type(*pair) for pair in zip(proposed, approved, strict=True)]
    if isinstance(proposed, Decimal | UUID | PurePath | Enum | date | time):
        parse: Any = type(proposed).fromisoformat if isinstance(proposed, date | time) else type(proposed)
        with contextlib.suppress(ArithmeticError, AttributeError, TypeError, ValueError):
            if to_json_value(value := parse(approved)) == approved:
                return value
    return approved


class Permit:
    proposal: Proposal
    arguments: dict[str, Any]
    """The approved arguments. They differ from the proposed ones after an edit."""

    def __init__(self, gate: Gate, request: dict[str, Any]) -> None:
        self._gate = gate
        self._request = request
        self._is_claimed = False
        self._failure: str | None = None
        self.arguments = dict(request["arguments"])

    def __enter__(self) -> Self:
        self.apply_decision(self._gate.wait_for_decision(self._gate.client.create_proposal(self._request)))
        return self

    async def __aenter__(self) -> Self:
        proposal = await asyncio.to_thread(self._gate.client.create_proposal, self._request)
        await asyncio.to_thread(self.apply_decision, await self._gate.wait_for_decision_async(proposal))
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self._is_claimed and error is None:
            raise RuntimeError("the block ended without claim(), so the gate did not check this write")
        # After a cancellation or KeyboardInterrupt the action's progress is unknown, so report no outcome.
        if self._is_claimed and isinstance(error, Exception | None):
            self.report_outcome(self._failure if error is None else f"{type(error).__name__}: {error}")

    async def __aexit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        await asyncio.to_thread(self.__exit__, error_type, error, traceback)

    def apply_decision(self, proposal: Proposal) -> None:
        """Apply the decision on `proposal`. Raise `Refused` unless it is allowed or approved."""
        self.proposal = proposal
        proposal.require_approval()
        if proposal.edited:
            self.arguments = dict(_restore_type(self.arguments, proposal.fields["arguments"]))

    def report_outcome(self, failure: str | None) -> None:
        """Report the action as committed if `failure` is None, and otherwise as failed."""
        self.proposal = self._gate.client.report_outcome(self.proposal.id, failure) or self.proposal

    def _claim_proposal(self, write: dict[str, Any] | None) -> None:
        action = {"tool": self._request["tool"], "arguments": self.arguments, "write": write}
        self.proposal = self._gate.client.claim_proposal(self.proposal.id, action)
        self._is_claimed = True


class Action(Permit):
    """Entering the block claims the approval. Run the action with `arguments`."""

    def apply_decision(self, proposal: Proposal) -> None:
        super().apply_decision(proposal)
        self._claim_proposal(None)

    def fail(self, reason: str) -> None:
        """Record the action as failed with `reason`, even if the block raises no exception."""
        self._failure = reason


class Write(Permit):
    """In the block, open a transaction, read the live value under a lock, `claim` with it, write `after`, commit."""

    after: Any

    def apply_decision(self, proposal: Proposal) -> None:
        super().apply_decision(proposal)
        self.after = self._request["write"]["after"]
        if proposal.edited:
            self.after = _restore_type(self.after, (proposal.fields["write"] or {}).get("after"))

    def claim(self, live: Any) -> None:
        """Claim the write. Raise `Refused` if `live` differs from the proposed `before`, or it is already claimed."""
        self._claim_proposal(self._request["write"] | {"before": live, "after": self.after})

    async def aclaim(self, live: Any) -> None:
        await asyncio.to_thread(self.claim, live)
