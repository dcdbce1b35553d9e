"""Pairs each pause with its resume: one PauseReview for each action under review and each decision on it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from threadledger.common.timestamps import MAX_TIMESTAMP_NS
from threadledger.processors.derivation.checkpoints.event_parser import (
    TASK_ID,
    Checkpoint,
    CheckpointEvent,
    CheckpointHistory,
)

DECISIONS = ("approve", "edit", "reject", "respond")

TraceRun = tuple[int, int, list[str]]  # a trace's first start, its last end, and the tasks that its spans name


@dataclass(slots=True)
class PauseReview:
    pause_id: str
    position: int
    interrupt_id: str
    checkpoint_ns: str
    checkpoint_id: str
    task_id: str
    tool: str
    tool_call_id: str
    arguments: str
    value: str
    decision: str
    answer: str
    reviewer: str
    role: str
    comment: str
    edited_tool: str
    edited_arguments: str
    paused_at: int
    decided_at: int
    open: bool
    estimated: bool
    gated: bool  # whether the pause waited for the gate, which writes the attested record
    log_id: str
    seq: int


_GATED = "threadledger.review.gated"
_VOTE_KEYS = [f"threadledger.review.{name}" for name in ("decision", "reviewer", "role", "comment", "edited_arguments")]
_MISSING_EVENT = CheckpointEvent(0, "", 0, {})


def pair_pauses(history: CheckpointHistory, runs: list[TraceRun]) -> list[PauseReview]:
    resumes = _deduplicate_events(history.resumes)
    resumes_without_id = sorted(
        (event for event in resumes.values() if not event.get_text("threadledger.pause.id")),
        key=lambda event: event.time,
    )
    pairs: dict[tuple[str, int], tuple[CheckpointEvent, CheckpointEvent]] = {}
    paired_resume_ids: set[int] = set()
    for key, pause in _deduplicate_events(history.pauses, "threadledger.interrupt.id").items():
        resume = resumes.get(key[:2]) or next(
            (event for event in resumes_without_id if event.time >= pause.time), _MISSING_EVENT
        )
        paired_resume_ids.add(id(resume))
        # An interrupt propagates through every parent graph; the resume applies to the innermost event.
        identity = (pause.get_text("threadledger.interrupt.id") or key[0], key[1])
        if identity not in pairs or _get_pair_rank(pause, resume) > _get_pair_rank(*pairs[identity]):
            pairs[identity] = pause, resume
    unpaired_resumes = [(_MISSING_EVENT, resume) for resume in resumes.values() if id(resume) not in paired_resume_ids]
    votes = _group_votes(history.resumes)
    reviews = [
        _build_review(history, pause, vote, runs)
        for pause, resume in [*pairs.values(), *unpaired_resumes]
        for vote in votes.get(_get_pause_key(resume)) or [resume]
    ]
    return sorted(reviews, key=lambda review: (review.paused_at or review.decided_at, review.pause_id, review.position))


def _get_pause_id(event: CheckpointEvent) -> str:
    return event.get_text("threadledger.pause.id") or f"at:{event.time}"


def _get_pause_key(event: CheckpointEvent) -> tuple[str, int]:
    return _get_pause_id(event), event.get_count("threadledger.pause.position")


def _group_votes(resumes: Iterable[CheckpointEvent]) -> dict[tuple[str, int], list[CheckpointEvent]]:
    """Return the resumes of each pause in time order, without estimated ones and consecutive duplicates."""
    votes: dict[tuple[str, int], list[CheckpointEvent]] = {}
    for resume in sorted((event for event in resumes if not event.estimated), key=lambda event: event.time):
        earlier = votes.setdefault(_get_pause_key(resume), [])
        if not earlier or not _is_duplicate_vote(resume, earlier[-1]):
            earlier.append(resume)
    return votes


def _is_duplicate_vote(resume: CheckpointEvent, previous: CheckpointEvent) -> bool:
    """Return whether `resume` duplicates `previous`.

    Without a reviewer (which erasure removes) or a task id, equal votes with different timestamps are from different
    reviewers.
    """
    is_same_voter = bool(resume.get_text("threadledger.review.reviewer") or resume.get_text(TASK_ID))
    is_equal = all(resume.get_text(key) == previous.get_text(key) for key in _VOTE_KEYS)
    return is_equal and (is_same_voter or resume.time == previous.time)


def _deduplicate_events(events: Iterable[CheckpointEvent], *extra_keys: str) -> dict[tuple[Any, ...], CheckpointEvent]:
    """Keep the first event for each key, unless its time is estimated and a later event's is not."""
    events_by_key: dict[tuple[Any, ...], CheckpointEvent] = {}
    for event in events:
        key = (*_get_pause_key(event), *map(event.get_text, extra_keys))
        if key not in events_by_key or (events_by_key[key].estimated and not event.estimated):
            events_by_key[key] = event
    return events_by_key


def _get_pair_rank(pause: CheckpointEvent, resume: CheckpointEvent) -> tuple[bool, int, str]:
    return resume is not _MISSING_EVENT, len(pause.address[0]), _get_pause_id(pause)


def _build_review(
    history: CheckpointHistory, pause: CheckpointEvent, resume: CheckpointEvent, runs: list[TraceRun]
) -> PauseReview:
    def get_pair_text(key: str) -> str:
        return pause.get_text(key) or resume.get_text(key)

    is_resumed = resume is not _MISSING_EVENT
    first, last = (resume if pause is _MISSING_EVENT else pause), (resume if is_resumed else pause)
    checkpoint = history.checkpoints.get(first.address)
    task = checkpoint.tasks.get(get_pair_text(TASK_ID)) if checkpoint else None
    is_superseded = checkpoint is not None and (checkpoint.open_until_ns < MAX_TIMESTAMP_NS or checkpoint.abandoned)
    decision = resume.get_text("threadledger.review.decision").lower()
    return PauseReview(
        pause_id=_get_pause_id(first),
        position=max(first.get_count("threadledger.pause.position"), 0),
        interrupt_id=pause.get_text("threadledger.interrupt.id"),
        checkpoint_ns=first.address[0],
        checkpoint_id=first.address[1],
        task_id=get_pair_text(TASK_ID),
        tool=get_pair_text("gen_ai.tool.name"),
        tool_call_id=get_pair_text("gen_ai.tool.call.id"),
        arguments=get_pair_text("gen_ai.tool.call.arguments"),
        value=pause.get_text("threadledger.interrupt.value"),
        decision=decision if decision in DECISIONS or not is_resumed else "respond",
        answer=resume.get_text("threadledger.resume.value"),
        reviewer=resume.get_text("threadledger.review.reviewer"),
        role=resume.get_text("threadledger.review.role"),
        comment=resume.get_text("threadledger.review.comment"),
        edited_tool=resume.get_text("threadledger.review.edited_tool"),
        edited_arguments=resume.get_text("threadledger.review.edited_arguments"),
        paused_at=pause.time,
        decided_at=_estimate_resume_time(checkpoint, get_pair_text(TASK_ID), runs)
        if checkpoint and resume.estimated
        else resume.time,
        open=not (is_resumed or is_superseded or (task is not None and task.status == "finished")),
        estimated=pause.estimated or resume.estimated,
        gated=pause.get_flag(_GATED) or resume.get_flag(_GATED),
        log_id=last.log_id,
        seq=last.seq,
    )


def _estimate_resume_time(checkpoint: Checkpoint, task_id: str, runs: list[TraceRun]) -> int:
    """Return the start of the last run of the task, or else of its step, because a checkpoint store has no resume time.

    The tasks of one step can be resumed separately.
    """
    if task_starts := [start for start, _, tasks in runs if start > checkpoint.time and task_id and task_id in tasks]:
        return max(task_starts)
    result = checkpoint.find_step_result(checkpoint.time)
    if result is None:
        return min((start for start, _, _ in runs if start > checkpoint.time), default=checkpoint.time)
    return max((start for start, end, _ in runs if checkpoint.time < start <= result.time <= end), default=result.time)
