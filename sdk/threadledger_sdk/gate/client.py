"""HTTP client for the proposal API. It fails closed: every failure raises `Refused`."""

import dataclasses
import json
import logging
import time
from datetime import date, datetime
from datetime import time as time_of_day
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from threadledger_sdk.connection import Connection, ServerUnreachableError

log = logging.getLogger("threadledger")

TIMEOUT_SECONDS = 20
RETRY_DELAYS_SECONDS = (0.1, 0.5)
UNREACHABLE = "unreachable"


@dataclasses.dataclass(frozen=True)
class Proposal:
    """The last known state of a proposal. `fields` is the complete response body."""

    fields: dict[str, Any]

    @property
    def id(self) -> str:
        return str(self.fields["id"])

    @property
    def state(self) -> str:
        return str(self.fields["state"])

    @property
    def summary(self) -> str:
        return str(self.fields["summary"])

    @property
    def edited(self) -> bool:
        return bool(self.fields["edited"])

    @property
    def was_held(self) -> bool:
        return bool(self.fields["quorum"] or self.edited)

    @property
    def expires(self) -> float:
        return datetime.fromisoformat(self.fields["expires"]).timestamp()

    @property
    def comment(self) -> str:
        """The last reviewer's comment: the rejection reason or the response text."""
        return str(self.fields["decisions"][-1]["comment"]) if self.fields["decisions"] else ""

    def require_approval(self) -> None:
        if self.state in ("allowed", "approved"):
            return
        detail = {
            "denied": f"the policy denies it ({self.fields['rule'] or 'by default'})",
            "pending": "it is still waiting for approval",
            "rejected": f"a reviewer rejected it: {self.comment}".removesuffix(": "),
            "responded": f"a reviewer responded instead: {self.comment}",
            "stale": self.fields["note"],
            "claimed": "it was claimed before and the outcome is unknown; check the target before proposing again",
            "committed": "it was already committed",
            "failed": "it was attempted before and failed",
        }
        raise Refused(self.state, detail.get(self.state, f"it is {self.state}"), self)


class Refused(Exception):
    """The action must not run.

    `reason` is the proposal's state, or `stale_baseline`, `other_values`, `policy_changed`, `unreachable`, or `error`
    if the server rejected the request.
    """

    def __init__(self, reason: str, detail: str, proposal: Proposal | None = None) -> None:
        super().__init__(reason, detail, proposal)
        self.reason, self.detail, self.proposal = reason, detail, proposal

    def __repr__(self) -> str:
        """Omit the proposal, because frameworks copy this string into spans and prompts."""
        return f"Refused({self.reason!r}, {str(self)!r})"

    def __str__(self) -> str:
        return f"{self.proposal.fields['tool']} was not run: {self.detail}" if self.proposal else self.detail


def _serialize_object(value: Any) -> Any:
    if isinstance(value, Decimal | UUID | PurePath):
        return str(value)
    if isinstance(value, date | time_of_day):
        return value.isoformat()
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump()
    raise TypeError(f"{type(value).__name__} is not JSON serializable; pass JSON values, or `exclude` the argument")


def to_json_value(value: Any) -> Any:
    """Return `value` after a JSON round trip, which is the form that the server receives."""
    return json.loads(json.dumps(value, default=_serialize_object, allow_nan=False))


@dataclasses.dataclass(frozen=True)
class ProposalClient:
    connection: Connection

    def create_proposal(self, request: dict[str, Any]) -> Proposal:
        return Proposal(self._send_with_retries("POST", "", request))

    def get_proposal(self, proposal_id: str) -> Proposal:
        return Proposal(self._send_with_retries("GET", f"/{proposal_id}"))

    def claim_proposal(self, proposal_id: str, action: dict[str, Any]) -> Proposal:
        """Claim without retries. If the response is lost, the claim may have succeeded, and its outcome is unknown."""
        response = self._send_request("POST", f"/{proposal_id}/claim", action)
        if response["granted"] is not True:
            raise Refused(response["reason"], response["detail"], Proposal(response["proposal"]))
        return Proposal(response["proposal"])

    def report_outcome(self, proposal_id: str, failure: str | None) -> Proposal | None:
        """Record the outcome. Log errors instead of raising them, which would look like a failure of the action."""
        comment = (failure or "")[:1000].encode(errors="replace").decode()
        outcome = {"outcome": "committed" if failure is None else "failed", "comment": comment}
        try:
            return Proposal(self._send_with_retries("POST", f"/{proposal_id}/outcome", outcome))
        except Refused as refusal:
            log.warning("proposal %s %s, but that could not be recorded: %s", proposal_id, outcome["outcome"], refusal)
            return None

    def _send_with_retries(self, method: str, path: str, body: Any = None) -> Any:
        for delay_seconds in RETRY_DELAYS_SECONDS:
            try:
                return self._send_request(method, path, body)
            except Refused as refusal:
                if refusal.reason != UNREACHABLE:
                    raise
            time.sleep(delay_seconds)
        return self._send_request(method, path, body)

    def _send_request(self, method: str, path: str, body: Any) -> Any:
        data = None if body is None else json.dumps(to_json_value(body)).encode()
        try:
            response = self.connection.send_request(method, f"/api/v1/proposals{path}", data, timeout=TIMEOUT_SECONDS)
        except ServerUnreachableError as error:
            raise Refused(UNREACHABLE, str(error)) from error
        if response.status == 200 and response.headers.get_content_type() == "application/json":
            return json.loads(response.body)
        detail = (
            f"{self.connection.url} returned HTTP {response.status}: {response.body[:500].decode(errors='replace')}"
        )
        raise Refused(UNREACHABLE if response.status >= 500 else "error", detail)
