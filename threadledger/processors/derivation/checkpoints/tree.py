"""Links a thread's checkpoints into a tree, and finds its branches and what was abandoned."""

from collections import defaultdict
from collections.abc import Iterator

import polars as pl

from threadledger.common.timestamps import MAX_TIMESTAMP_NS
from threadledger.processors.derivation.checkpoints import event_parser
from threadledger.processors.derivation.checkpoints.event_parser import Checkpoint, CheckpointHistory, ThreadKey


def build_histories(events: pl.DataFrame) -> dict[ThreadKey, CheckpointHistory]:
    histories = event_parser.parse_histories(events)
    for history in histories.values():
        link_checkpoints(history)
    return histories


def link_checkpoints(history: CheckpointHistory) -> None:
    """Link the checkpoints of `history`, and sort them and each list of children by time."""
    ordered = sorted(history.checkpoints.values(), key=_get_sort_key)
    history.checkpoints = {(checkpoint.ns, checkpoint.id): checkpoint for checkpoint in ordered}
    by_id: dict[str, list[Checkpoint]] = defaultdict(list)
    roots: list[Checkpoint] = []
    for checkpoint in ordered:
        by_id[checkpoint.id].append(checkpoint)
        parent = history.checkpoints.get((checkpoint.ns, checkpoint.parent_id))
        (parent.children if parent and parent is not checkpoint else roots).append(checkpoint)
    for checkpoint in ordered:
        callers = by_id.get(checkpoint.event.get_text("threadledger.checkpoint.caller_id"), [])
        checkpoint.caller = next((caller for caller in callers if len(caller.ns) < len(checkpoint.ns)), None)
        checkpoint.branch = checkpoint.id
    for root in sorted(roots, key=lambda checkpoint: len(checkpoint.ns)):  # callers before their subgraphs
        _assign_branches(root, history)
    _close_at_gaps(roots, ordered)


def _close_at_gaps(roots: list[Checkpoint], ordered: list[Checkpoint]) -> None:
    """End each leaf checkpoint at the next checkpoint in its namespace whose parent is missing."""
    orphans, next_orphan = set(roots), dict[str, int]()
    for checkpoint in reversed(ordered):
        if not checkpoint.children:
            checkpoint.open_until_ns = min(checkpoint.open_until_ns, next_orphan.get(checkpoint.ns, MAX_TIMESTAMP_NS))
        if checkpoint in orphans:
            next_orphan[checkpoint.ns] = checkpoint.time


def _get_sort_key(checkpoint: Checkpoint) -> tuple[int, str, str]:
    return checkpoint.time, checkpoint.id, checkpoint.ns


def _iter_subtree(root: Checkpoint) -> Iterator[Checkpoint]:
    stack = [root]
    while stack:
        yield (checkpoint := stack.pop())
        stack += checkpoint.children


def _assign_branches(root: Checkpoint, history: CheckpointHistory) -> None:
    """Set `branch` and `abandoned` below `root`. Only the path to the newest checkpoint is not abandoned."""
    subtree = list(_iter_subtree(root))
    active_path = {checkpoint := max((member for member in subtree if not member.children), key=_get_sort_key)}
    while checkpoint is not root:
        active_path.add(checkpoint := history.checkpoints[checkpoint.ns, checkpoint.parent_id])
    branch_by_checkpoint: dict[Checkpoint, str] = {}
    for checkpoint in subtree:
        checkpoint.abandoned = checkpoint not in active_path
        checkpoint.branch = root.id
        if checkpoint.caller:
            _inherit_from_caller(checkpoint, checkpoint.caller)
        if checkpoint.children:
            checkpoint.open_until_ns = checkpoint.children[-1].time
        checkpoint.branch = branch_by_checkpoint.get(checkpoint, checkpoint.branch)
        if len(checkpoint.children) > 1:
            branch_by_checkpoint |= {child: child.id for child in checkpoint.children}
        elif checkpoint in branch_by_checkpoint:
            branch_by_checkpoint |= dict.fromkeys(checkpoint.children, checkpoint.branch)


def _inherit_from_caller(checkpoint: Checkpoint, caller: Checkpoint) -> None:
    """Copy the branch, end time and `abandoned` flag of the calling step to a subgraph's checkpoint."""
    result = caller.find_step_result(checkpoint.time)
    checkpoint.open_until_ns = next(
        (child.time for child in caller.children if child.time >= checkpoint.time), caller.open_until_ns
    )
    checkpoint.branch = (result or caller).branch
    is_interrupted = checkpoint.time <= caller.open_until_ns < MAX_TIMESTAMP_NS
    checkpoint.abandoned |= result.abandoned if result else caller.abandoned or is_interrupted
    if checkpoint.open_until_ns < checkpoint.time:  # the caller was run again and has not finished
        checkpoint.open_until_ns = MAX_TIMESTAMP_NS
