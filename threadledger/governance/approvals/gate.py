"""The rules for proposals, decisions and claims. Only the coordinator applies them, which serializes each proposal."""

import threading
from collections.abc import Container
from dataclasses import replace

from threadledger.common.component import PeriodicComponent
from threadledger.errors import BadInput, ConflictError, ForbiddenError
from threadledger.governance.approvals import action_values, edit_values
from threadledger.governance.approvals.action_values import Bindings
from threadledger.governance.approvals.interface import ApprovalGate
from threadledger.governance.approvals.models import (
    POLICY_TOOL,
    Action,
    Claim,
    DecisionRequest,
    OutcomeRequest,
    Proposal,
    ProposalRequest,
    Proposals,
    State,
    Write,
)
from threadledger.governance.approvals.proposal_cache import ProposalCache
from threadledger.governance.approvals.proposal_history import ERASED_MESSAGE, ProposalHistory, find_voting_role
from threadledger.governance.approvals.proposal_writer import ProposalWriter, build_action_fields, build_verdict_fields
from threadledger.governance.auth.identity import (
    DEFAULT_TENANT,
    POLICY_FILE_IDENTITY,
    SERVER_IDENTITY,
    Identity,
    Permission,
)
from threadledger.governance.config.active_policy import ActivePolicy
from threadledger.processors.derivation.proposal_state import CLAIMABLE, OPEN
from threadledger.processors.policy import Policy, Verdict
from threadledger.records.attested.approvals import ApprovalsReset, ClaimAttempted, DecisionMade, OutcomeReported
from threadledger.records.attested.base import THREAD_KEY, Actor

MAX_DECISIONS = 500
OUTDATED_DIGEST_MESSAGE = "the proposal changed after you loaded it, probably because it was edited; review it again"
EMPTY_EDIT_MESSAGE = "the edit changes nothing; approve instead"
_TERMINAL_REFUSALS = {
    "stale_baseline": "the target no longer holds the value that the proposal started from",
    "target_changed": "the edited action has another target than the one that reviewers saw",
    "policy_changed": "the active policy does not accept this approval",
}
_REFUSALS = _TERMINAL_REFUSALS | {
    "erased": "the proposal's content was erased, so no values can be compared with it; propose again",
    "other_values": "these are not the values that were proposed and approved",
    State.CLAIMED: "it was claimed before and the outcome is unknown; check the target before proposing again",
}
_ERASED_CALL_WARNING = (
    "A proposal with this thread, call id and tool was claimed, and its values were then erased or expired."
    " Check whether this action already ran."
)
_RESET_NOTE = (
    "the store was restored from a backup, which voids earlier approvals;"
    " check whether the action ran after the backup was taken"
)


class LocalApprovalGate(PeriodicComponent, ApprovalGate):
    """Lock order: `_policy_change_lock`, then the locks of `ProposalCache`."""

    def __init__(
        self, cache: ProposalCache, writer: ProposalWriter, active_policy: ActivePolicy, digest_key: bytes
    ) -> None:
        super().__init__("coordinator", interval_seconds=1.0)
        self._cache, self._writer, self._active_policy, self._digest_key = cache, writer, active_policy, digest_key
        self._policy_change_lock = threading.Lock()

    def start(self) -> None:
        self.reload_proposals()

    def reload_proposals(self) -> None:
        """Discard the cache and load it from the records again, as is needed after an erasure."""
        self._cache.reload()

    def run_once(self) -> None:
        for history in self._cache.list_pinned():
            if history.state == State.APPROVED:  # the process crashed between the last vote and the activation
                self._activate_policy(history.id)

    def list_pending_proposals(self) -> list[Proposal]:
        """Return the pending proposals of all tenants."""
        return [history.to_proposal() for history in self._cache.list_pinned() if history.state == State.PENDING]

    def void_approvals(self, caller: Identity) -> int:
        """Require new votes for every claimable proposal after a restore, and return their count.

        The backup does not show which of them were claimed or rejected after it was taken.
        """
        reset_count = 0
        for claimable in self._cache.iterate_claimable():
            self._cache.put(claimable)
            with self._cache.lock_proposal(claimable.tenant, claimable.id) as history:
                # Without its values, the action cannot be reviewed again.
                state = State.STALE if history.current.arguments is None else State.PENDING
                reset = ApprovalsReset(
                    **history.build_update_fields(caller),
                    state=state.value,
                    quorum=max(history.current.quorum, 1),
                    expires_ns=history.expires_ns,
                    note=_RESET_NOTE,
                )
                self._writer.append_update(history, reset)
            reset_count += 1
        return reset_count

    def create_proposal(self, caller: Identity, request: ProposalRequest) -> Proposal:
        action_values.validate_action(request)
        if request.tool == POLICY_TOOL:
            raise BadInput(f"the tool name {POLICY_TOOL} is reserved for policy changes")
        verdict = self._evaluate_policy(request, request.agent, request.environment)
        if request.review and verdict.effect == "allow":
            verdict = replace(verdict, effect="hold", quorum=1)
        history = self._find_or_append_proposal(caller, request, verdict)
        _check_owner(caller, history)
        return history.to_proposal()

    def get_proposal(self, caller: Identity, proposal_id: str) -> Proposal:
        with self._cache.lock_proposal(caller.tenant, proposal_id) as history:
            if not caller.has_permission(Permission.APPROVE) and not caller.has_permission(Permission.READ_CONTENT):
                _check_owner(caller, history)
            return self._build_reviewer_view(caller, history)

    def list_proposals(
        self,
        caller: Identity,
        *,
        state: State | None = None,
        thread_id: str | None = None,
        cursor: str | None = None,
        limit: int = 50,
    ) -> Proposals:
        caller.require_permission(Permission.APPROVE, Permission.READ_CONTENT)
        histories = self._cache.list_page(caller.tenant, state, thread_id, cursor or "~", limit + 1)
        items = [self._build_reviewer_view(caller, history) for history in histories[:limit]]
        return Proposals(items=items, next_cursor=items[-1].id if len(histories) > limit else None)

    def record_decision(self, caller: Identity, proposal_id: str, request: DecisionRequest) -> Proposal:
        action_values.to_canonical_json(request.model_dump())  # rejects values that are not valid JSON
        with self._cache.lock_proposal(caller.tenant, proposal_id) as history:
            self._check_decision(caller, history, request)
            vote = DecisionMade(
                **history.build_update_fields(caller),
                decision=request.decision,
                role=find_voting_role(caller, history.current.roles) or "",
                approves=request.decision == "approve",
                state=_get_state_after_vote(history, request).value,
                comment=self._writer.redact_value("comment", request.comment) or None,
                action_digest=history.current.action_digest or None,
            )
            if request.decision == "edit":
                vote = self._add_edit_fields(vote, caller, history, self._build_edited_action(history, request))
            history = self._writer.append_update(history, vote)
        if history.is_policy_change and history.state == State.APPROVED:
            history = self._activate_policy(history.id)
        return self._build_reviewer_view(caller, history)

    def claim_proposal(self, caller: Identity, proposal_id: str, action: Action) -> Claim:
        action_values.validate_action(action)
        with self._cache.lock_proposal(caller.tenant, proposal_id) as history:
            _check_claimant(caller, history)
            verdict = self._evaluate_policy(action, history.current.agent, history.current.environment)
            refusal = self._find_refusal(history, action, verdict)
            note = _TERMINAL_REFUSALS.get(refusal)
            state = State.CLAIMED if not refusal else State.STALE if note else history.recorded_state
            fields = history.build_update_fields(caller)
            fields["policy_version"] = verdict.policy_version
            claim = ClaimAttempted(**fields, is_granted=not refusal, refusal=refusal, state=state.value, note=note)
            history = self._writer.append_update(history, claim)
        detail = _REFUSALS.get(refusal, f"the proposal is {refusal}") if refusal else ""
        return Claim(granted=not refusal, reason=refusal, detail=detail, proposal=history.to_proposal())

    def report_outcome(self, caller: Identity, proposal_id: str, request: OutcomeRequest) -> Proposal:
        action_values.to_canonical_json(request.comment)  # rejects unpaired surrogates
        with self._cache.lock_proposal(caller.tenant, proposal_id) as history:
            if not caller.has_permission(Permission.ADMINISTER):
                _check_claimant(caller, history)
            if history.state == State.CLAIMED:
                note = self._writer.redact_value("comment", request.comment) or None
                outcome = OutcomeReported(**history.build_update_fields(caller), state=request.outcome, note=note)
                history = self._writer.append_update(history, outcome)
            if history.state != request.outcome:
                raise ConflictError(f"the proposal is {history.state}, and only a claimed proposal can have an outcome")
            return history.to_proposal()

    def change_policy(self, caller: Identity, text: str) -> Proposal | None:
        caller.require_permission(Permission.OPERATE)
        draft = Policy.parse(text)
        with self._policy_change_lock:
            current = self._active_policy.current
            if (approval := current.changes) is None:
                self._active_policy.activate(draft.text, caller.actor)
                return None
            if draft.version == current.version:
                return None
            request = ProposalRequest(
                tool=POLICY_TOOL,
                write=Write(target="policy", before=current.text, after=draft.text),
                call_id=f"change-{len(self._active_policy.timeline.versions)}",
                reason=f"policy: {current.version} → {draft.version}",
            )
            verdict = Verdict("hold", "changes", current.version, approval.roles, approval.quorum, approval.expires)
            # A person may resubmit after a rejection. The file watcher would resubmit indefinitely.
            retryable_states = {State.EXPIRED} if caller == POLICY_FILE_IDENTITY else set(State) - set(OPEN)
            return self._find_or_append_proposal(caller, request, verdict, retryable_states).to_proposal()

    def _find_or_append_proposal(
        self, caller: Identity, request: ProposalRequest, verdict: Verdict, retryable_states: Container[State] = ()
    ) -> ProposalHistory:
        """Return the existing proposal for the same call unless it is in `retryable_states`, or else a new one."""
        # The key omits the baseline: a graph node that reruns after the row changed must find its proposal stale.
        write = request.write and [request.write.target, request.write.after]
        call = [caller.tenant, request.thread_id, request.call_id, request.tool, request.arguments, write]
        call_key = action_values.compute_keyed_digest(self._digest_key, "call", call)[:32] if request.call_id else ""
        with self._cache.lock_call(call_key):
            if call_key and (existing_id := self._cache.find_call(call_key, query_on_miss=verdict.effect != "allow")):
                with self._cache.lock_proposal(caller.tenant, existing_id) as history:
                    if history.state not in retryable_states:
                        return history
            if verdict.effect in ("allow", "hold") and self._matches_erased_call(caller, request):
                verdict = replace(verdict, effect="hold", quorum=max(verdict.quorum, 1))
                request = request.model_copy(update={"reason": f"{_ERASED_CALL_WARNING} {request.reason}".strip()})
            if verdict.effect == "hold":
                self._cache.check_capacity(caller.tenant)
            # Reviewers need the values of an action that requires approval, even if the policy stores no content.
            keep_content = verdict.effect == "hold" or self._active_policy.current.redaction.keep_content
            return self._writer.append_proposal(caller, request, verdict, call_key, keep_content=keep_content)

    def _matches_erased_call(self, caller: Identity, request: ProposalRequest) -> bool:
        """Return whether `request` may repeat a claimed call. Erased arguments cannot be compared, so only ids are."""
        if not (erased_calls := self._cache.erased_calls):
            return False
        labels = {THREAD_KEY: request.thread_id, "call_id": request.call_id, "tool": request.tool}
        redacted_labels = (self._writer.redact_value(key, value) for key, value in labels.items())
        return (caller.tenant, *redacted_labels) in erased_calls

    def _activate_policy(self, proposal_id: str) -> ProposalHistory:
        with self._policy_change_lock, self._cache.lock_proposal(DEFAULT_TENANT, proposal_id) as history:
            write = history.action.write
            if history.state != State.APPROVED or write is None:
                return history
            if self._active_policy.current.text == write.before:
                proposer = Actor(actor=history.proposer, credential=history.original.credential)
                self._active_policy.activate(str(write.after), proposer, proposal_id)
            fields = history.build_update_fields(SERVER_IDENTITY)
            if self._active_policy.current.text == write.after:
                return self._writer.append_update(history, OutcomeReported(**fields, state=State.COMMITTED.value))
            refused_claim = ClaimAttempted(
                **fields,
                is_granted=False,
                refusal="stale_baseline",
                state=State.STALE.value,
                note="another policy took effect first",
            )
            return self._writer.append_update(history, refused_claim)

    def _evaluate_policy(self, action: Action, agent: str, environment: str) -> Verdict:
        arguments = action_values.build_policy_arguments(action)
        return self._active_policy.current.evaluate_action(action.tool, arguments, agent, environment)

    def _build_reviewer_view(self, caller: Identity, history: ProposalHistory) -> Proposal:
        return history.to_proposal(history.find_approval_error(caller, self._digest_key))

    def _check_decision(self, caller: Identity, history: ProposalHistory, request: DecisionRequest) -> None:
        is_rejection = request.decision == "reject"
        conflict = None if is_rejection else history.find_conflict_of_interest(caller, self._digest_key)
        if reason := history.find_permission_error(caller) or conflict:
            raise ForbiddenError(reason)
        if history.state not in (OPEN if is_rejection else (State.PENDING,)):
            raise ConflictError(f"the proposal is {history.state}")
        if request.digest != history.current.digest:
            raise ConflictError(OUTDATED_DIGEST_MESSAGE)
        if request.decision in ("approve", "edit") and history.is_erased:
            raise ConflictError(ERASED_MESSAGE)
        if request.decision == "approve" and history.has_approved(caller):
            raise ConflictError(f"{caller.subject} has approved this already")
        if request.decision == "edit" and len(history.decisions) >= MAX_DECISIONS:
            raise ConflictError(f"the proposal has reached the limit of {MAX_DECISIONS} decisions and cannot be edited")

    def _build_edited_action(self, history: ProposalHistory, request: DecisionRequest) -> Action:
        if history.is_policy_change:
            raise BadInput("a policy cannot be edited under review; reject it and submit another")
        if not history.current.is_editable:
            raise BadInput("redaction hid some of these values, so an edit would lose them; reject or respond instead")
        action = history.action
        arguments, write = action.arguments if request.arguments is None else request.arguments, action.write
        if write is None and request.has_after:
            raise BadInput("this proposal has no `write`, so it has no `after`; edit its arguments")
        if write is not None:
            name = write.after_argument
            after = request.after if request.has_after else arguments.get(name, write.after) if name else write.after
            arguments, write = arguments | ({name: after} if name else {}), write.model_copy(update={"after": after})
            edit_values.check_target_unchanged(action.arguments, arguments, write)
        edited_action = Action(tool=action.tool, arguments=arguments, write=write)
        action_values.validate_action(edited_action)
        edit_values.check_number_format(action.arguments, arguments, "")
        if action.write and write:
            edit_values.check_number_format(action.write.after, write.after, "after")
        if action_values.has_equal_editable_values(edited_action, action):
            raise BadInput(EMPTY_EDIT_MESSAGE)
        if not action_values.has_equal_editable_values(edited_action, self._writer.redact_action(edited_action)):
            raise BadInput("redaction would alter this edit, and the gate stores no secret; respond instead")
        return edited_action

    def _add_edit_fields(
        self, vote: DecisionMade, caller: Identity, history: ProposalHistory, edited_action: Action
    ) -> DecisionMade:
        """Evaluate the policy on `edited_action`. The edit is also an approval if `caller` may approve the result."""
        verdict = self._evaluate_policy(edited_action, history.current.agent, history.current.environment)
        if verdict.effect not in ("allow", "hold"):
            raise ConflictError(
                f"the policy denies the edited action ({verdict.rule or 'by default'}); nothing changed"
            )
        edited = action_values.compute_bindings(self._digest_key, history.binding_salt or "", edited_action)
        bindings = Bindings.from_proposal(history.current)._replace(arguments=edited.arguments, after=edited.after)
        vote = replace(
            vote,
            **build_verdict_fields(verdict),
            **build_action_fields(edited_action),
            digest=bindings.compute_digest(self._digest_key),
            bound_arguments=bindings.arguments,
            bound_after=bindings.after,
        )
        if (role := find_voting_role(caller, list(verdict.roles))) is None:
            return vote
        state = State.APPROVED.value if verdict.effect == "hold" and verdict.quorum == 1 else vote.state
        return replace(vote, approves=True, role=role if verdict.roles else vote.role, state=state)

    def _find_refusal(self, history: ProposalHistory, action: Action, verdict: Verdict) -> str:
        """Return the reason to refuse a claim of `action`, or an empty string."""
        if history.state not in CLAIMABLE:
            return history.state.value
        if history.binding_salt is None:
            return "erased"
        claimed = action_values.compute_bindings(self._digest_key, history.binding_salt, action)
        differences = claimed.find_differences(Bindings.from_proposal(history.current))
        if history.edits and action.write and differences - {"before"} == {"subject"}:
            return "target_changed"
        if differences:
            return "stale_baseline" if differences == {"before"} else "other_values"
        roles = [DecisionMade.from_record(vote).role for vote in history.approvals]
        vote_count = sum(not verdict.roles or role in verdict.roles for role in roles)
        is_accepted = verdict.effect == "allow" or (verdict.effect == "hold" and vote_count >= verdict.quorum)
        return "" if is_accepted else "policy_changed"


def _get_state_after_vote(history: ProposalHistory, request: DecisionRequest) -> State:
    if request.decision == "approve" and len(history.approvals) + 1 >= history.current.quorum:
        return State.APPROVED
    return {"reject": State.REJECTED, "respond": State.RESPONDED}.get(request.decision, State.PENDING)


def _check_owner(caller: Identity, history: ProposalHistory) -> None:
    if caller.subject != history.proposer:
        raise ForbiddenError(f"the proposal {history.id} belongs to another proposer")


def _check_claimant(caller: Identity, history: ProposalHistory) -> None:
    _check_owner(caller, history)
    if history.is_policy_change:
        raise BadInput("a policy change cannot be claimed: it is activated on approval")
