"""Redacts the values of the gate's records, appends the records to the log, and updates the cache."""

import secrets
import time
from typing import Any, TypedDict

from threadledger.governance.approvals import action_values
from threadledger.governance.approvals.models import POLICY_TOOL, Action, ProposalRequest, State, Write
from threadledger.governance.approvals.proposal_cache import ProposalCache, generate_proposal_id
from threadledger.governance.approvals.proposal_history import ProposalHistory
from threadledger.governance.auth.identity import Identity, normalize_names
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.ingest_config import IngestConfig
from threadledger.processors.policy import Verdict, compute_action_digest
from threadledger.records.attested.approvals import ProposalCreated, ProposalUpdate
from threadledger.records.attested.base import THREAD_KEY, USER_KEY

_STATES_BY_EFFECT = {"allow": State.ALLOWED, "hold": State.PENDING}


class VerdictFields(TypedDict):
    """The fields by which a proposal or an edit records the policy's verdict."""

    verdict: str
    state: str
    policy_version: str
    rule: str
    roles: list[str]
    quorum: int
    expires_ns: int


class ActionFields(TypedDict, total=False):
    """The content fields by which a proposal or an edit shows its action to reviewers and auditors."""

    arguments: str
    action_digest: str
    target: str
    after_argument: str
    before: str
    after: str
    target_arguments: str


def build_verdict_fields(verdict: Verdict) -> VerdictFields:
    return VerdictFields(
        verdict=verdict.effect,
        state=_STATES_BY_EFFECT.get(verdict.effect, State.DENIED).value,
        policy_version=verdict.policy_version,
        rule=verdict.rule,
        roles=list(verdict.roles),
        quorum=verdict.quorum,
        expires_ns=time.time_ns() + int(verdict.expires.total_seconds() * 1e9),
    )


def build_action_fields(redacted_action: Action) -> ActionFields:
    fields = ActionFields(
        arguments=action_values.to_json(redacted_action.arguments),
        action_digest=compute_action_digest(redacted_action.tool, redacted_action.arguments),
    )
    if write := redacted_action.write:
        fields["target"], fields["after_argument"] = write.target, write.after_argument
        fields["before"], fields["after"] = action_values.to_json(write.before), action_values.to_json(write.after)
        if write.target_arguments is not None:
            fields["target_arguments"] = action_values.to_json(write.target_arguments)
    return fields


class ProposalWriter:
    def __init__(
        self, audit_log: AuditLog, cache: ProposalCache, ingest_config: IngestConfig, digest_key: bytes
    ) -> None:
        self._audit_log, self._cache = audit_log, cache
        self._ingest_config, self._digest_key = ingest_config, digest_key

    def redact_value(self, key: str, value: Any) -> Any:
        """Redact `value` under `key`, because a key such as `password` marks its value as a secret."""
        redacted = self._ingest_config.redactor.redact_value({key: value})
        return next(iter(redacted.values())) if isinstance(redacted, dict) else redacted

    def redact_action(self, action: Action) -> Action:
        if action.tool == POLICY_TOOL:  # a policy is recorded verbatim
            return action
        write = action.write and action.write.model_copy(
            update={
                "target": self.redact_value("target", action.write.target),
                "after_argument": self.redact_value("after_argument", action.write.after_argument),
                "target_arguments": self.redact_value("target_arguments", action.write.target_arguments),
                "before": self._redact_write_value(action.write, action.write.before),
                "after": self._redact_write_value(action.write, action.write.after),
            }
        )
        arguments = self.redact_value("arguments", action.arguments)
        return Action.model_construct(tool=action.tool, arguments=arguments, write=write)

    def append_proposal(
        self, caller: Identity, request: ProposalRequest, verdict: Verdict, call_key: str, *, keep_content: bool
    ) -> ProposalHistory:
        """The caller holds the lock of `call_key`. Without `keep_content`, the action's values are not stored."""
        proposal_id, salt = generate_proposal_id(), secrets.token_hex(16)
        bindings = action_values.compute_bindings(self._digest_key, proposal_id + salt, request)
        redacted_action, is_policy_change = self.redact_action(request), request.tool == POLICY_TOOL
        user = min(normalize_names([request.user]), default="")
        record = ProposalCreated(
            tenant=caller.tenant,
            tool=self.redact_value("tool", request.tool),
            call_id=self.redact_value("call_id", request.call_id),
            agent=self.redact_value("agent", request.agent),
            environment=self.redact_value("environment", request.environment),
            workflow_version=self.redact_value("workflow_version", request.workflow_version),
            checkpoint_id=self.redact_value("checkpoint_id", request.checkpoint_id),
            actor=caller.subject,
            credential=caller.credential,
            **build_verdict_fields(verdict),
            bound_subject=bindings.subject,
            bound_arguments=bindings.arguments,
            bound_before=bindings.before,
            bound_after=bindings.after,
            proposal_id=proposal_id,
            is_salted=True,
            digest=bindings.compute_digest(self._digest_key),
            is_editable=not is_policy_change and action_values.has_equal_editable_values(redacted_action, request),
            thread_id=None if is_policy_change else self.redact_value(THREAD_KEY, request.thread_id) or proposal_id,
            **(build_action_fields(redacted_action) if keep_content else ActionFields()),
            reason=self.redact_value("reason", request.reason) if keep_content else None,
            salt=salt,
            names=sorted(caller.names),
            call_key=call_key or None,
            user=self.redact_value(USER_KEY, request.user) if user else None,
            user_digest=action_values.compute_keyed_digest(self._digest_key, proposal_id, user) if user else None,
        )
        history = self._cache.put(ProposalHistory((self._audit_log.append(record).stored,)))
        if call_key:
            self._cache.put_call(call_key, proposal_id)
        return history

    def append_update(self, history: ProposalHistory, update: ProposalUpdate) -> ProposalHistory:
        """The caller holds the proposal's lock."""
        return self._cache.put(history.with_record(self._audit_log.append(update).stored))

    def _redact_write_value(self, write: Write, value: Any) -> Any:
        """Both the target, as in `users/7/password`, and the argument's name can mark `value` as a secret."""
        return self.redact_value(write.after_argument or "value", self.redact_value(write.target, value))
