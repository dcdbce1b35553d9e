"""Builds one review for each action that was submitted to a person or to the gate."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import orjson
import polars as pl
import xxhash

from threadledger.common import formatting
from threadledger.processors.derivation import checkpoints
from threadledger.processors.derivation.proposal_state import (
    GateEvent,
    State,
    group_proposals,
)
from threadledger.processors.derivation.schema import (
    COUNT,
    FLAG,
    ID,
    LABEL,
    LABELS,
    TEXT,
    TEXTS,
    THREAD,
    TIME,
    TRACE_ID,
    Table,
)
from threadledger.processors.policy import PolicyTimeline, compute_action_digest
from threadledger.records.attested.approvals import ClaimAttempted, DecisionMade, ProposalCreated

TABLE = Table(
    "approvals",
    {
        "approval_id": TEXT,
        "source": LABEL,  # reported or attested
        "state": LABEL,  # as recorded; read it through proposal_state.get_effective_state
        "decision": LABEL,  # the latest: approve, edit, reject or respond
        "decided_by": LABEL,  # user, rule or empty
        "decisions": TEXT,  # every Vote in order, as JSON
        "edited": FLAG,  # whether any decision was an edit
        "tool": LABEL,
        "tool_call_id": TEXT,
        "requested": TIME,
        "decided": TIME,
        "expires": TIME,
        "estimated": FLAG,  # the times are inferred from checkpoints
        "approvers": TEXTS,  # the authors of the latest decision; `roles` is parallel to it
        "roles": LABELS,
        "comment": TEXT,
        "arguments": TEXT,
        "edited_tool": LABEL,
        "edited_arguments": TEXT,
        "write": TEXT,  # `target: before → after`, after the latest edit
        "original_write": TEXT,  # as proposed, if an edit changed it
        "action_digest": TEXT,
        "approved_digest": TEXT,
        "policy_version": LABEL,
        "policy_rule": LABEL,
        "required_roles": LABELS,
        "quorum": COUNT,
        "workflow_version": LABEL,
        "checkpoint_ns": TEXT,
        "checkpoint_id": TEXT,
        "trace_id": TRACE_ID,  # the first tool call that it was matched to
        "span_id": ID,
        "matched_by": LABEL,  # call_id, task, digest, within, tool or order
        "log_id": LABEL,
        "seq": ID,
    },
    key=("approval_id",),
)

GRANTED_STATES = ("allowed", "approved", "claimed", "committed", "failed")

_LOCAL_CALL_PREFIX = "local:"  # marks a call id that the proposer generated as an idempotency key
_REPORTED_STATES = {"": "pending", "approve": "approved", "edit": "approved", "reject": "rejected"}


@dataclass(frozen=True, slots=True)
class Vote:
    name: str
    role: str
    decision: str
    comment: str
    time: int


@dataclass(eq=False, slots=True)
class Review:
    """A row of `TABLE`, plus the fields for matching. Reported votes are matched separately, then merged."""

    tenant: str
    thread_id: str
    approval_id: str
    source: str
    state: str = "pending"
    decision: str = ""
    decided_by: str = ""
    votes: list[Vote] = field(default_factory=list)
    edited: bool = False
    tool: str = ""
    tool_call_id: str = ""
    requested: int = 0
    decided: int = 0
    expires: int = 0
    estimated: bool = False
    approvers: list[str] = field(default_factory=list)
    roles: list[str] = field(default_factory=list)
    comment: str = ""
    arguments: str = ""
    edited_tool: str = ""
    edited_arguments: str = ""
    write: str = ""
    original_write: str = ""
    action_digest: str = ""
    approved_digest: str = ""
    policy_version: str = ""
    policy_rule: str = ""
    required_roles: list[str] = field(default_factory=list)
    quorum: int = 0
    workflow_version: str = ""
    checkpoint_ns: str = ""
    checkpoint_id: str = ""
    trace_id: bytes = TRACE_ID.default
    span_id: int = 0
    matched_by: str = ""
    log_id: str = ""
    seq: int = 0
    task_id: str = ""
    claimed: int = 0  # the timestamp of the granted claim, or 0

    @property
    def decisions(self) -> str:
        return orjson.dumps(self.votes).decode()

    @property
    def granted(self) -> bool:
        return self.state in GRANTED_STATES

    @property
    def final_tool(self) -> str:
        return self.edited_tool or self.tool

    @property
    def final_digest(self) -> str:
        return self.approved_digest if self.granted else self.action_digest


def to_frame(reviews: list[Review]) -> pl.DataFrame:
    columns = {**THREAD, **TABLE.columns}
    merged: dict[tuple[str, str, str], Review] = {}
    for review in reviews:
        key = review.tenant, review.thread_id, review.approval_id
        merged[key] = _merge_votes(merged[key], review) if key in merged else review
    return pl.DataFrame(
        {name: [getattr(review, name) for review in merged.values()] for name in columns},
        schema={name: column.dtype for name, column in columns.items()},
    )


def _merge_votes(earlier: Review, latest: Review) -> Review:
    """Return `latest` with the votes, the edit and the matched tool call of `earlier`. Mutates `earlier.votes`."""
    earlier.votes += latest.votes
    merged = replace(latest, votes=earlier.votes, requested=earlier.requested, policy_version=earlier.policy_version)
    inherited = [] if merged.edited else ["edited", "edited_tool", "edited_arguments"]
    if earlier.matched_by:
        inherited += ["trace_id", "span_id", "matched_by", "policy_rule", "required_roles", "quorum"]
    for name in inherited:
        setattr(merged, name, getattr(earlier, name))
    if latest.decision == "approve" and earlier.granted and earlier.approved_digest == latest.approved_digest:
        roles_by_name = dict(zip(earlier.approvers + latest.approvers, earlier.roles + latest.roles, strict=True))
        merged.approvers, merged.roles = list(roles_by_name), list(roles_by_name.values())
    return merged


def _inherit_action(review: Review, previous: Review) -> None:
    """Copy the action of `previous`, the preceding vote on the same pause, unless `review` names another action."""
    compatible_arguments = ("", previous.arguments or review.arguments, previous.edited_arguments)
    if review.tool not in ("", previous.tool or review.tool) or review.arguments not in compatible_arguments:
        review.approval_id = xxhash.xxh3_128_hexdigest(f"{previous.approval_id}/next".encode())
        return
    review.approval_id = previous.approval_id
    review.tool, review.arguments = previous.tool or review.tool, previous.arguments or review.arguments
    review.tool_call_id = review.tool_call_id or previous.tool_call_id
    # A graph that resumes a task again starts from the proposed values. Elsewhere an edit stays in effect.
    if previous.edited and not review.edited and not review.task_id:
        review.edited = True
        review.edited_tool, review.edited_arguments = previous.edited_tool, previous.edited_arguments


def _compute_optional_digest(tool: str, arguments: str) -> str:
    return compute_action_digest(tool, arguments) if tool and arguments else ""


def iter_reported_reviews(spans: pl.DataFrame, events: pl.DataFrame, policies: PolicyTimeline) -> Iterator[Review]:
    """Yield the reviews that the agent reported. Their names and roles are unverified."""
    copied_fields = (
        "tool",
        "tool_call_id",
        "decision",
        "estimated",
        "comment",
        "arguments",
        "edited_tool",
        "edited_arguments",
    )
    previous_by_pause: dict[bytes, Review] = {}
    rows = checkpoints.build_review_rows(spans, events)
    request_times = rows.select(
        "tenant", "thread_id", time=pl.coalesce(pl.col("paused_at").replace(0, None), "decided_at")
    )
    rows = rows.with_columns(policy_version=policies.find_governing_versions(request_times, events))
    for row in rows.iter_rows(named=True):
        key = orjson.dumps([row["tenant"], row["thread_id"], row["pause_id"], row["position"]])
        review = Review(row["tenant"], row["thread_id"], xxhash.xxh3_128_hexdigest(key), "reported")
        for name in (*copied_fields, "checkpoint_ns", "checkpoint_id", "task_id", "log_id", "seq"):
            setattr(review, name, row[name])
        review.state = _REPORTED_STATES.get(review.decision, "responded")
        if not review.decision and not row["open"]:
            review.state = "abandoned"
        review.requested, review.decided = row["paused_at"] or row["decided_at"], row["decided_at"]
        if row["reviewer"] or row["role"]:
            review.approvers, review.roles = [row["reviewer"]], [row["role"]]
        if review.decision:
            review.decided_by = "user"
            review.votes = [Vote(row["reviewer"], row["role"], review.decision, review.comment, review.decided)]
        review.edited = review.decision == "edit"
        if key in previous_by_pause:
            _inherit_action(review, previous_by_pause[key])
        previous_by_pause[key] = review
        review.action_digest = _compute_optional_digest(review.tool, review.arguments)
        if review.granted:
            review.approved_digest = (
                _compute_optional_digest(review.final_tool, review.edited_arguments)
                if review.edited
                else review.action_digest
            )
        review.policy_version = row["policy_version"]
        yield review


def iter_attested_reviews(events: pl.DataFrame) -> Iterator[Review]:
    """Yield one review for each proposal that the gate recorded in `events`."""
    for key, proposal in group_proposals(events):
        first, last, attributes = proposal.records[0], proposal.records[-1], proposal.current_attributes
        review = Review(*key, "attested", proposal.recorded_state.value, log_id=last.log_id, seq=last.seq)
        review.policy_version, review.policy_rule = attributes.get("policy_version", ""), attributes.get("rule", "")
        review.required_roles, review.quorum = attributes.get("roles", []), attributes.get("quorum", 0)
        review.expires, review.write = proposal.expires_ns, _format_write(attributes)
        if first.name == ProposalCreated.NAME:
            _copy_request(review, first)
        if proposal.edits:
            review.edited, review.edited_arguments = True, proposal.edits[-1].attributes.get("arguments", "")
            if (
                first.name == ProposalCreated.NAME
                and (original_write := _format_write(first.attributes)) != review.write
            ):
                review.original_write = original_write
        review.votes, review.decided_by = list(map(_build_vote, proposal.decisions)), proposal.decided_by or ""
        if votes := list(map(_build_vote, proposal.deciding_votes)):
            review.decision, review.comment = votes[-1].decision, votes[-1].comment
            review.approvers, review.roles = [vote.name for vote in votes], [vote.role for vote in votes]
        for record in proposal.records:
            _apply_record(review, record)
        yield review


def _build_vote(record: GateEvent) -> Vote:
    name, role, decision, comment = (record.attributes.get(key, "") for key in ("actor", "role", "decision", "comment"))
    return Vote(name, role, decision, comment, record.received)


def _format_write(attributes: dict[str, Any]) -> str:
    if "target" not in attributes:
        return ""
    before, after = (formatting.format_write_value(json.loads(attributes[side])) for side in ("before", "after"))
    return f"{attributes['target']}: {before} → {after}"


def _copy_request(review: Review, proposal: GateEvent) -> None:
    data = proposal.attributes
    review.requested, review.tool, call_id = proposal.received, data["tool"], data.get("call_id", "")
    review.tool_call_id = "" if call_id.startswith(_LOCAL_CALL_PREFIX) else call_id
    review.arguments, review.action_digest = data.get("arguments", ""), data.get("action_digest", "")
    review.workflow_version, review.checkpoint_id = data.get("workflow_version", ""), data.get("checkpoint_id", "")


def _apply_record(review: Review, record: GateEvent) -> None:
    """Update the times of `review`, and the digest of what was approved, from the next record of its proposal."""
    data = record.attributes
    if record.name in (ProposalCreated.NAME, DecisionMade.NAME):
        review.approved_digest = data.get("action_digest", "") if data["state"] in GRANTED_STATES else ""
    if data["state"] == State.PENDING:
        review.decided, review.approved_digest = 0, ""
    elif record.name == DecisionMade.NAME or (not review.decided and data["state"] != State.EXPIRED):
        review.decided = record.received
    if record.name == ClaimAttempted.NAME and data.get("granted"):
        review.claimed = record.received
