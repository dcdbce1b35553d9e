"""A thread's checkpoint tree, the diff of two checkpoints, and its state now or at an earlier time."""

from typing import Annotated

from fastapi import APIRouter, Query

from threadledger.api.authorization import ContentReader, TotalsReader
from threadledger.api.dependencies import CheckpointServiceDep, ThreadId
from threadledger.services.checkpoints.models import (
    CheckpointDiff,
    CheckpointTree,
    CheckpointWithValues,
    DiffQuery,
    ThreadSnapshot,
    ThreadState,
)
from threadledger.services.models.filters import Timestamp

router = APIRouter(prefix="/api/v1", tags=["Checkpoints"])


@router.get("/threads/{thread_id}/checkpoints")
def get_checkpoint_tree(
    service: CheckpointServiceDep,
    caller: TotalsReader,
    thread_id: ThreadId,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
    cursor: str | None = None,
) -> CheckpointTree:
    """Return every checkpoint, with subgraphs, forks, replays, and the cost of each step and branch."""
    return service.get_tree(caller, thread_id, limit, cursor)


@router.get("/threads/{thread_id}/checkpoint")
def get_checkpoint(
    service: CheckpointServiceDep, caller: ContentReader, thread_id: ThreadId, id: str, ns: str | None = None
) -> CheckpointWithValues:
    """Return one checkpoint, with its values if they were sent."""
    return service.get_checkpoint(caller, thread_id, id, ns)


@router.get("/threads/{thread_id}/checkpoints/diff")
def diff_checkpoints(
    service: CheckpointServiceDep, caller: ContentReader, thread_id: ThreadId, query: Annotated[DiffQuery, Query()]
) -> CheckpointDiff:
    """Return the channels that differ between two checkpoints and, if their values were sent, each change."""
    return service.diff_checkpoints(caller, thread_id, query)


@router.get("/threads/{thread_id}/state")
def get_thread_state(service: CheckpointServiceDep, caller: TotalsReader, thread_id: ThreadId) -> ThreadState:
    """Return whether the thread is running, waiting for a person, failed or finished."""
    return service.get_state(caller, thread_id)


@router.get("/threads/{thread_id}/at")
def get_thread_snapshot(
    service: CheckpointServiceDep, caller: TotalsReader, thread_id: ThreadId, time: Timestamp
) -> ThreadSnapshot:
    """Return the state of the thread at `time`."""
    return service.get_snapshot(caller, thread_id, time)
