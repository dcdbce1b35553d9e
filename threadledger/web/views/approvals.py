"""The approval inbox and history, the page of one proposal, and its decision form."""

from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from pydantic import ValidationError
from starlette.datastructures import FormData

from threadledger.api.authorization import ApproverCaller, ReviewerCaller
from threadledger.api.dependencies import ApprovalGateDep, ApprovalHistoryServiceDep
from threadledger.api.query_parameters import declare_query_parameters
from threadledger.errors import BadInput, ConflictError, ForbiddenError
from threadledger.governance.approvals.gate import EMPTY_EDIT_MESSAGE, OUTDATED_DIGEST_MESSAGE
from threadledger.governance.approvals.models import POLICY_TOOL, DecisionRequest, Proposal, State
from threadledger.governance.approvals.proposal_history import find_voting_role
from threadledger.governance.auth.identity import Identity, Permission
from threadledger.services.approval_history import ApprovalQuery
from threadledger.web import forms, urls
from threadledger.web.line_diff import compute_line_diff
from threadledger.web.page_route import create_page_router, format_validation_error
from threadledger.web.rendering import build_redirect, render_page
from threadledger.web.sessions import CSRF_CHECK, SessionsDep

router = create_page_router()

HISTORY_FILTERS = ("source", "approver", "tool", "cursor")


@router.get("/approvals")
def show_inbox(request: Request, gate: ApprovalGateDep, caller: ReviewerCaller, cursor: str | None = None) -> Response:
    page = gate.list_proposals(caller, state=State.PENDING, cursor=cursor, limit=25)
    return render_page(request, "approvals/inbox", caller, page=page)


@router.get("/approvals/history", openapi_extra=declare_query_parameters(*HISTORY_FILTERS, repeatable=["decision"]))
def show_history(request: Request, service: ApprovalHistoryServiceDep, caller: ReviewerCaller) -> Response:
    query = request.query_params
    filters = {name: query.get(name) for name in HISTORY_FILTERS}
    approval_query = ApprovalQuery.model_validate(filters | {"decision": query.getlist("decision"), "limit": 50})
    return render_page(request, "approvals/history", caller, page=service.list_approvals(caller, approval_query))


@router.get("/approvals/{proposal_id}")
def show_proposal(
    request: Request, gate: ApprovalGateDep, sessions: SessionsDep, caller: ReviewerCaller, proposal_id: str
) -> Response:
    proposal = gate.get_proposal(caller, proposal_id)
    draft_key = sessions.get_session_id(request), request.scope["path"]
    draft = sessions.drafts.get_form(*draft_key)
    if _can_decide(caller, proposal):
        sessions.drafts.delete_form(*draft_key)
    error_message = "your sign-in had expired when you sent your decision" if draft else ""
    return _render_proposal(request, caller, proposal, draft, error_message=error_message)


def _can_decide(caller: Identity, proposal: Proposal) -> bool:
    return caller.has_permission(Permission.APPROVE) and find_voting_role(caller, proposal.roles) is not None


def _render_proposal(
    request: Request,
    caller: Identity,
    proposal: Proposal,
    form: Mapping[str, Any],
    status_code: int = 200,
    error_message: str = "",
) -> Response:
    """Refill the page from `form`. Its edits are dropped if they were made to other values than those of `proposal`."""
    policy_write = proposal.write if proposal.tool == POLICY_TOOL else None
    fields = forms.build_fields(proposal)
    is_outdated = bool(form) and form.get("digest") != proposal.digest
    return render_page(
        request,
        "approvals/proposal",
        caller,
        status_code,
        proposal=proposal,
        diff_lines=compute_line_diff(str(policy_write.before), str(policy_write.after)) if policy_write else [],
        can_decide=_can_decide(caller, proposal),
        fields=fields,
        has_edits=not is_outdated and any(field.is_modified(form) for field in fields),
        submitted_values={} if is_outdated else form,
        is_outdated=is_outdated,
        comment=str(form.get("comment", "")),
        error_message=error_message,
    )


def _parse_decision(proposal: Proposal, form: Mapping[str, Any]) -> DecisionRequest:
    """Return the decision in `form`. Approving with a modified field is an edit, whichever button was pressed."""
    vote = {name: str(form.get(name, "")).replace("\r\n", "\n") for name in ("decision", "digest", "comment")}
    if vote["decision"] not in ("approve", "edit"):
        return DecisionRequest.model_validate(vote)
    if vote["digest"] != proposal.digest:
        raise ConflictError(OUTDATED_DIGEST_MESSAGE)
    if edit := forms.parse_edit(proposal, form):
        return DecisionRequest.model_validate(vote | edit | {"decision": "edit"})
    if vote["decision"] == "edit":
        raise BadInput(EMPTY_EDIT_MESSAGE)
    return DecisionRequest.model_validate(vote)


async def _parse_form(request: Request) -> FormData:
    return await request.form()


@router.post("/approvals/{proposal_id}")
def submit_decision(
    request: Request,
    gate: ApprovalGateDep,
    caller: ApproverCaller,
    proposal_id: str,
    _: Annotated[None, CSRF_CHECK],
    form: Annotated[FormData, Depends(_parse_form)],
) -> Response:
    try:
        gate.record_decision(caller, proposal_id, _parse_decision(gate.get_proposal(caller, proposal_id), form))
    except ValidationError as error:
        return _render_proposal(
            request,
            caller,
            gate.get_proposal(caller, proposal_id),
            form,
            BadInput.status,
            format_validation_error(error),
        )
    except (BadInput, ConflictError, ForbiddenError) as error:
        return _render_proposal(request, caller, gate.get_proposal(caller, proposal_id), form, error.status, str(error))
    return build_redirect(f"/approvals/{urls.encode_segment(proposal_id)}")
