"""The records of the approval gate. docs/approvals.md describes their attributes."""

from threadledger.records.attested.base import THREAD_KEY, USER_KEY, AttestedRecord, content, envelope, personal


class GateRecord(AttestedRecord):
    """One step in the life of a proposal. The approvals API lists these, so the audit trail does not."""

    IN_AUDIT_TRAIL = False


class ProposalCreated(GateRecord):
    NAME = "threadledger.proposal"

    tool: str = envelope()
    call_id: str = envelope()
    agent: str = envelope()
    environment: str = envelope()
    workflow_version: str = envelope()
    checkpoint_id: str = envelope()
    actor: str = envelope()
    credential: str = envelope(default="")
    verdict: str = envelope()
    state: str = envelope()
    policy_version: str = envelope()
    rule: str = envelope()
    roles: list[str] = envelope()
    quorum: int = envelope()
    expires_ns: int = envelope("expires")
    bound_subject: str = envelope("bound.subject")
    bound_arguments: str = envelope("bound.arguments")
    bound_before: str = envelope("bound.before")
    bound_after: str = envelope("bound.after")
    proposal_id: str = envelope()
    step: int = envelope(default=0)
    is_salted: bool = envelope("salted")
    digest: str = envelope()
    is_editable: bool = envelope("editable")
    thread_id: str | None = envelope(THREAD_KEY)
    """None for a policy change."""

    arguments: str | None = content(default=None)
    action_digest: str | None = content(default=None)
    target: str | None = content(default=None)
    after_argument: str | None = content(default=None)
    before: str | None = content(default=None)
    after: str | None = content(default=None)
    target_arguments: str | None = content(default=None)
    reason: str | None = content(default=None)
    # The salt and `call_key` are content, so that no digest confirms a guess at values that are erased or expired.
    salt: str | None = content()
    call_key: str | None = content(default=None)

    names: list[str] | None = personal()
    user: str | None = personal(USER_KEY, default=None)
    user_digest: str | None = personal(default=None)


class ProposalUpdate(GateRecord):
    """A later step. It repeats the proposal's labels, so that it can be read on its own."""

    thread_id: str | None = envelope(THREAD_KEY)
    proposal_id: str = envelope()
    digest: str = envelope()
    policy_version: str = envelope()
    rule: str = envelope()
    tool: str = envelope()
    call_id: str = envelope()
    agent: str = envelope()
    environment: str = envelope()
    workflow_version: str = envelope()
    checkpoint_id: str = envelope()
    actor: str = envelope()
    credential: str = envelope(default="")
    step: int = envelope()

    names: list[str] | None = personal()


class DecisionMade(ProposalUpdate):
    """A vote. The optional fields other than `comment` and `action_digest` describe the result of an edit."""

    NAME = "threadledger.decision"

    decision: str = envelope()
    role: str = envelope()
    approves: bool = envelope()
    verdict: str | None = envelope(default=None)
    state: str = envelope()
    roles: list[str] | None = envelope(default=None)
    quorum: int | None = envelope(default=None)
    expires_ns: int | None = envelope("expires", default=None)
    bound_arguments: str | None = envelope("bound.arguments", default=None)
    bound_after: str | None = envelope("bound.after", default=None)

    comment: str | None = content(default=None)
    arguments: str | None = content(default=None)
    action_digest: str | None = content(default=None)
    target: str | None = content(default=None)
    after_argument: str | None = content(default=None)
    before: str | None = content(default=None)
    after: str | None = content(default=None)
    target_arguments: str | None = content(default=None)


class ClaimAttempted(ProposalUpdate):
    NAME = "threadledger.claim"

    is_granted: bool = envelope("granted")
    refusal: str = envelope()
    state: str = envelope()

    note: str | None = content(default=None)


class OutcomeReported(ProposalUpdate):
    NAME = "threadledger.outcome"

    state: str = envelope()

    note: str | None = content(default=None)


class ApprovalsReset(ProposalUpdate):
    """A restore voided the votes of a claimable proposal."""

    NAME = "threadledger.reset"

    state: str = envelope()
    verdict: str = envelope(default="hold")
    quorum: int = envelope()
    expires_ns: int = envelope("expires")

    note: str | None = content(default=None)
