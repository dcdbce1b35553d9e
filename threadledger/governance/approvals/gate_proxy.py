"""Forwards gate requests from a receiver to the coordinator. A request that gets no response fails."""

from typing import Any
from urllib.parse import quote

import httpx
from pydantic import BaseModel

from threadledger.common.component import BaseComponent
from threadledger.errors import ThreadledgerError, UnavailableError
from threadledger.governance.approvals.interface import ApprovalGate
from threadledger.governance.approvals.models import (
    Action,
    Claim,
    DecisionRequest,
    OutcomeRequest,
    Proposal,
    ProposalRequest,
    Proposals,
    State,
)
from threadledger.governance.auth.identity import Identity

FORWARDED_HEADER = "Threadledger-Forwarded"
_ERRORS_BY_STATUS = {error.status: error for error in ThreadledgerError.__subclasses__()}


class ApprovalGateProxy(BaseComponent, ApprovalGate):
    def __init__(self, coordinator_url: str, coordinator_key: str | None) -> None:
        """`coordinator_key` authenticates callers that have no credential of their own, such as the policy file."""
        self._url = coordinator_url.rstrip("/")
        self._coordinator_key = coordinator_key
        self._http = httpx.Client(base_url=f"{self._url}/api/v1", timeout=httpx.Timeout(15, connect=3))

    def stop(self) -> None:
        self._http.close()

    def create_proposal(self, caller: Identity, request: ProposalRequest) -> Proposal:
        return Proposal.model_validate(self._post_model(caller, "/proposals", request))

    def get_proposal(self, caller: Identity, proposal_id: str) -> Proposal:
        return Proposal.model_validate(self._send_request(caller, "GET", _build_path(proposal_id)))

    def list_proposals(
        self,
        caller: Identity,
        *,
        state: State | None = None,
        thread_id: str | None = None,
        cursor: str | None = None,
        limit: int = 50,
    ) -> Proposals:
        query = {"state": state, "thread_id": thread_id, "cursor": cursor, "limit": limit}
        params = {name: str(value) for name, value in query.items() if value is not None}
        return Proposals.model_validate(self._send_request(caller, "GET", "/proposals", params=params))

    def record_decision(self, caller: Identity, proposal_id: str, request: DecisionRequest) -> Proposal:
        return Proposal.model_validate(self._post_model(caller, f"{_build_path(proposal_id)}/decisions", request))

    def claim_proposal(self, caller: Identity, proposal_id: str, action: Action) -> Claim:
        return Claim.model_validate(self._post_model(caller, f"{_build_path(proposal_id)}/claim", action))

    def report_outcome(self, caller: Identity, proposal_id: str, request: OutcomeRequest) -> Proposal:
        return Proposal.model_validate(self._post_model(caller, f"{_build_path(proposal_id)}/outcome", request))

    def change_policy(self, caller: Identity, text: str) -> Proposal | None:
        proposal = self._send_request(caller, "PUT", "/policy", json={"text": text})["proposal"]
        return Proposal.model_validate(proposal) if proposal else None

    def _send_request(self, caller: Identity, method: str, path: str, **options: Any) -> Any:
        """Forward the caller's credential. The coordinator checks it, so a receiver cannot impersonate a voter."""
        authorization = caller.authorization or (f"Bearer {self._coordinator_key}" if self._coordinator_key else "")
        headers = {FORWARDED_HEADER: "1"} | ({"Authorization": authorization} if authorization else {})
        try:
            response = self._http.request(method, path, headers=headers, **options)
            response_body = response.json()
        except (httpx.HTTPError, ValueError) as error:
            raise UnavailableError(f"no response from the coordinator at {self._url}: {error!r}") from None
        if response.is_success:
            return response_body
        raise _ERRORS_BY_STATUS.get(response.status_code, UnavailableError)(
            str(response_body.get("detail", response.reason_phrase))
        )

    def _post_model(self, caller: Identity, path: str, body: BaseModel) -> Any:
        return self._send_request(caller, "POST", path, json=body.model_dump(exclude_unset=True))


def _build_path(proposal_id: str) -> str:
    return f"/proposals/{quote(proposal_id, safe='').replace('.', '%2E')}"
