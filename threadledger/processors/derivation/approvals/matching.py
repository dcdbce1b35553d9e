"""Matches reviews to tool calls, and checks each match against the policy's requirements."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from operator import attrgetter

import polars as pl

from threadledger.processors.derivation.approvals.reviews import Review
from threadledger.processors.derivation.policy_columns import IS_TOOL_CALL
from threadledger.processors.dialects.tool_arguments import parse_arguments
from threadledger.processors.policy import PolicyTimeline, Verdict, canonicalize_name, compute_action_digest

# The clocks of the gate and the agent may differ. A granted claim proves that the agent waited for the decision.
_CLOCK_SKEW_NS = 5 * 10**9
_MAX_REVIEWS_PER_CALL = 200  # the latest reviews of one call; twice the largest quorum


@dataclass(eq=False, slots=True)
class ToolRun:
    """One execution of a tool."""

    row: int
    tenant: str
    thread_id: str
    trace_id: bytes
    span_id: int
    start: int
    end: int
    tool: str
    tool_call_id: str
    action_digest: str
    task_id: str
    paused: bool
    error: bool
    policy_version: str
    conditions_met: str
    agent: str
    environment: str
    workflow_version: str
    verdict: str

    @property
    def call(self) -> Hashable:
        """The key that is common to the retries, resumes and replays of one call."""
        return (self.tool_call_id, self.tool) if self.tool_call_id else (self.trace_id, self.span_id)


@dataclass
class _ThreadReviews:
    runs: list[ToolRun] = field(default_factory=list)
    reviews: list[Review] = field(default_factory=list)


def match_reviews(spans: pl.DataFrame, reviews: list[Review], policies: PolicyTimeline) -> pl.DataFrame:
    """Set `approval_state` and `approval_id` on the calls of reviewed threads, and link each review to its call."""
    threads: dict[tuple[str, str], _ThreadReviews] = defaultdict(_ThreadReviews)
    for review in sorted(reviews, key=lambda review: (_get_effective_time(review), review.granted, review.approval_id)):
        threads[review.tenant, review.thread_id].reviews.append(review)
    runs = (
        spans.with_row_index("row")
        .select("tool_calls", *(column.name for column in fields(ToolRun)))
        .filter(IS_TOOL_CALL | pl.col("paused"), pl.col("tool") != "")
        .filter(pl.col("thread_id").is_in([thread_id for _, thread_id in threads]))
        .drop("tool_calls")
        .sort("end", "trace_id", "span_id")
    )
    for values in runs.iter_rows():
        run = ToolRun(*values)
        threads[run.tenant, run.thread_id].runs.append(run)
    state_rows = [
        state_row for thread in threads.values() for state_row in _ReviewMatcher(thread, policies).list_states()
    ]
    if not state_rows:
        return spans
    rows, states, ids = map(list, zip(*state_rows, strict=True))
    return spans.with_columns(
        spans["approval_state"].clone().scatter(rows, states), spans["approval_id"].clone().scatter(rows, ids)
    )


def _get_effective_time(review: Review) -> int:
    """Return the time from which `review` applies to an action."""
    return (review.decided or review.requested) - (_CLOCK_SKEW_NS if review.claimed else 0)


def _normalize_unnamed_arguments(thread: _ThreadReviews) -> None:
    """Assign the reviewed digest to each run whose single argument is unnamed.

    OpenInference records `{"to": "ann"}` as `ann`.
    """
    digest_aliases = {}
    for review in thread.reviews:
        for tool, text, digest in (
            (review.tool, review.arguments, review.action_digest),
            (review.final_tool, review.edited_arguments, review.approved_digest),
        ):
            if digest and isinstance(values := parse_arguments(text), dict) and len(values) == 1:
                digest_aliases[compute_action_digest(tool, *values.values())] = digest
    for run in thread.runs if digest_aliases else ():
        run.action_digest = digest_aliases.get(run.action_digest, run.action_digest)


class _ReviewMatcher:
    """Binds the reviews of one thread to its calls, strongest evidence first. A review covers one call."""

    def __init__(self, thread: _ThreadReviews, policies: PolicyTimeline) -> None:
        _normalize_unnamed_arguments(thread)
        self.runs, self.policies = thread.runs, policies
        self.reviews_by_call: dict[Hashable, list[Review]] = defaultdict(list)
        self.paused_calls = {run.call for run in self.runs if run.paused}
        self.digests_by_call: dict[Hashable, set[str]] = defaultdict(set)
        for run in self.runs:
            if run.action_digest and not run.paused:
                self.digests_by_call[run.call].add(run.action_digest)
        self.rejections: dict[str, list[Review]] = defaultdict(list)
        for review in thread.reviews:
            if review.state == "rejected" and review.action_digest:
                self.rejections[review.action_digest].append(review)

        unmatched = self._bind_reviews_by_id(thread.reviews)
        unmatched = self._bind_reviews_in_order(
            unmatched, "digest", attrgetter("final_digest"), attrgetter("action_digest")
        )
        granted = [review for review in self._bind_reviews_by_enclosing_span(unmatched) if review.granted]
        self._bind_reviews_in_order(
            granted, "tool", lambda review: canonicalize_name(review.final_tool), self._get_unreviewed_tool
        )
        reviews_without_tool = [review for review in granted if not review.tool]
        self._bind_reviews_in_order(
            reviews_without_tool,
            "order",
            lambda _: "hold",
            lambda run: "" if run.call in self.reviews_by_call else run.verdict,
        )
        for reviews in self.reviews_by_call.values():
            reviews.sort(key=_get_effective_time)

    def _get_unreviewed_tool(self, run: ToolRun) -> str:
        return "" if run.call in self.reviews_by_call else canonicalize_name(run.tool)

    def _bind_reviews_by_id(self, reviews: list[Review]) -> list[Review]:
        """Bind by call id, or by the task of a tool that raised the interrupt. Return the unmatched reviews."""
        by_call = {run.tool_call_id: run for run in reversed(self.runs) if run.tool_call_id}
        # Some providers restart call ids in each turn, so a call of the reviewed tool is preferred.
        by_tool: dict[tuple[str, ...], list[ToolRun]] = defaultdict(list)
        for run in (run for run in self.runs if run.tool_call_id):
            by_tool[run.tool_call_id, canonicalize_name(run.tool)].append(run)
            by_tool[run.tool_call_id, canonicalize_name(run.tool), run.action_digest].append(run)
        by_task = {run.task_id: run for run in reversed(self.runs) if run.paused and run.task_id}
        unmatched = []
        for review in reviews:
            call_id, tool = review.tool_call_id, canonicalize_name(review.final_tool)
            if runs := by_tool.get((call_id, tool)):
                self._bind_review(
                    review, self._select_run(review, runs, by_tool.get((call_id, tool, review.final_digest))), "call_id"
                )
            elif (review.granted or not tool) and call_id in by_call:
                self._bind_review(review, by_call[call_id], "call_id")
            elif not review.tool and review.task_id in by_task:
                run = by_task[review.task_id]
                review.tool, review.tool_call_id, review.action_digest = run.tool, run.tool_call_id, run.action_digest
                review.approved_digest = run.action_digest if review.granted else ""
                self._bind_review(review, run, "task")
            else:
                unmatched.append(review)
        return unmatched

    def _select_run(self, review: Review, runs: list[ToolRun], same_digest_runs: list[ToolRun] | None) -> ToolRun:
        """Return the first of `runs`, or, if their call id was reused for other arguments, the one under review."""
        if len(self.digests_by_call[runs[0].call]) < 2:
            return runs[0]
        runs = same_digest_runs or runs
        return runs[min(bisect_left(runs, review.requested, key=attrgetter("end")), len(runs) - 1)]

    def _is_for_other_call(self, review: Review, run: ToolRun) -> bool:
        """Return whether `review` shares only a reused call id with `run`."""
        digests = self.digests_by_call[run.call]
        if len(digests) < 2 or not run.action_digest or not review.final_digest:
            return False
        if run.action_digest in (review.action_digest, review.final_digest):
            return False
        is_matched_run = (review.trace_id, review.span_id) == (run.trace_id, run.span_id)
        return review.final_digest in digests or not review.granted or not is_matched_run

    def _bind_reviews_by_enclosing_span(self, reviews: list[Review]) -> list[Review]:
        """Bind each proposal that a tool submitted during its own span. Return the unmatched reviews."""
        unmatched = []
        for review in reviews:
            tool, request_time = canonicalize_name(review.tool), review.requested
            first_index = bisect_left(self.runs, request_time, key=attrgetter("end"))
            lacks_call_id = review.source == "attested" and not review.tool_call_id
            later_runs = self.runs[first_index : first_index + _MAX_REVIEWS_PER_CALL] if lacks_call_id else []
            if enclosing_runs := [
                run for run in later_runs if run.start <= request_time and canonicalize_name(run.tool) == tool
            ]:
                run = max(enclosing_runs, key=lambda run: (run.call not in self.reviews_by_call, run.start))
                if run.tool_call_id or not run.paused:  # otherwise the resumed run can only be matched by order
                    self._bind_review(review, run, "within")
                    continue
            unmatched.append(review)
        return unmatched

    def _bind_reviews_in_order(
        self,
        reviews: list[Review],
        matched_by: str,
        review_key: Callable[[Review], str],
        run_key: Callable[[ToolRun], str],
    ) -> list[Review]:
        """Bind each review to the next call with its key that its voter has not reviewed.

        Return the unmatched reviews.
        """
        candidates: dict[tuple[str, bool], list[ToolRun]] = defaultdict(list)
        for run in self.runs if reviews else ():
            if (key := run_key(run)) and not run.paused:
                candidates[key, False].append(run)
                if not run.tool_call_id:  # two different call ids are two calls
                    candidates[key, True].append(run)
        next_index_by_voter: dict[Hashable, int] = defaultdict(int)
        reviewed_calls: set[Hashable] = set()
        unmatched = []
        for review in reviews:
            group = (review_key(review), bool(review.tool_call_id))
            runs, voter = candidates.get(group, []), (group, review.source, *review.approvers[:1], review.granted)
            index = max(
                next_index_by_voter[voter], bisect_left(runs, _get_effective_time(review), key=attrgetter("end"))
            )
            while index < len(runs) and (voter, runs[index].call) in reviewed_calls:
                index += 1
            next_index_by_voter[voter] = index
            if index < len(runs) and (review.granted or runs[index].call not in self.reviews_by_call):
                reviewed_calls.add((voter, runs[index].call))
                self._bind_review(review, runs[index], matched_by)
            else:
                unmatched.append(review)
        return unmatched

    def _bind_review(self, review: Review, run: ToolRun, matched_by: str) -> None:
        self.reviews_by_call[run.call].append(review)
        review.trace_id, review.span_id, review.matched_by = run.trace_id, run.span_id, matched_by
        if review.source == "reported":
            verdict = self._evaluate_run(run)
            review.policy_rule, review.required_roles, review.quorum = verdict.rule, list(verdict.roles), verdict.quorum
            review.workflow_version = run.workflow_version

    def _evaluate_run(self, run: ToolRun) -> Verdict:
        return self.policies.get_policy(run.policy_version).decide_tool(
            run.tool, run.conditions_met, run.agent, run.environment
        )

    def list_states(self) -> list[tuple[int, str, str]]:
        state_rows = []
        for run in self.runs:
            state, review = self._get_state(run)
            if state:
                state_rows.append((run.row, state, review.approval_id if review else ""))
        return state_rows

    def _get_state(self, run: ToolRun) -> tuple[str, Review | None]:
        call_reviews = self.reviews_by_call.get(run.call, [])
        earlier_reviews = [
            review
            for review in _select_reviews_until(call_reviews, run.end)
            if not self._is_for_other_call(review, run)
        ]
        if run.paused:
            return "asked", next(iter(earlier_reviews[-1:] or call_reviews), None)
        # A rejection also applies when the model requests the same action under a new call id.
        review = next(
            iter(
                earlier_reviews[-1:] or _select_reviews_until(self.rejections.get(run.action_digest, []), run.end)[-1:]
            ),
            None,
        )
        if review is None:
            later_review = next(
                (other for other in call_reviews[:_MAX_REVIEWS_PER_CALL] if not self._is_for_other_call(other, run)),
                None,
            )
            return (
                ("late", later_review)
                if later_review and later_review.granted and run.verdict == "hold"
                else ("", None)
            )
        is_during_run = any(run.start <= time <= run.end for time in (review.requested, review.claimed) if time)
        is_self_gated = run.call in self.paused_calls or (review in call_reviews and is_during_run)
        if not review.granted:
            if is_self_gated or (run.error and review.source == "attested"):
                return "stopped", review
            return review.state if review.state in ("rejected", "pending") else "not_granted", review
        if _differs_from_approved(review, run, is_self_gated):
            return "differs", review
        if review.source == "attested":
            return "expired" if 0 < review.expires < run.start and not review.claimed else _get_attested_state(
                review
            ), review
        return _get_reported_state(earlier_reviews, run, self._evaluate_run(run)), review


def _select_reviews_until(reviews: list[Review], time: int) -> list[Review]:
    end = bisect_right(reviews, time, key=_get_effective_time)
    return reviews[max(end - _MAX_REVIEWS_PER_CALL, 0) : end]


def _differs_from_approved(review: Review, run: ToolRun, is_self_gated: bool) -> bool:
    if is_self_gated and run.action_digest == review.action_digest:
        return False  # the span has the original arguments; the tool applied the edit afterwards
    if review.tool and canonicalize_name(review.final_tool) != canonicalize_name(run.tool):
        return not is_self_gated
    if review.claimed and not review.tool_call_id and (is_self_gated or review.write):
        return False  # the claim compared the actual values, whose format may differ from the tool's arguments
    return bool(review.approved_digest and run.action_digest and review.approved_digest != run.action_digest)


def _get_attested_state(review: Review) -> str:
    return "allowed" if not review.decision else "approved"


def _get_reported_state(reviews: list[Review], run: ToolRun, verdict: Verdict) -> str:
    """Check reported approvals against the rule's roles, quorum and expiry, as far as the agent reported them."""
    if verdict.effect != "hold":
        return "approved"
    latest = reviews[-1]
    if run.start - latest.decided > verdict.expires.total_seconds() * 1e9:
        return "expired"
    required_roles = {role.casefold() for role in verdict.roles}
    verified_voters, unverified_voters = set(), set()
    for review in reversed(reviews):
        if not review.granted or review.approved_digest != latest.approved_digest:
            break
        for approver, role in list(zip(review.approvers, review.roles, strict=True)) or [("", "")]:
            if not required_roles or role.casefold() in required_roles:
                verified_voters.add(approver or review.approval_id)
            elif not role:
                unverified_voters.add(approver or review.approval_id)
    if len(verified_voters | unverified_voters) < verdict.quorum:
        return "insufficient"
    return "approved" if len(verified_voters) >= verdict.quorum and latest.tool else "unverified"
