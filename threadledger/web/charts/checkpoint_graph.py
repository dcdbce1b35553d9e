"""The checkpoint tree, drawn like a commit graph: one row per checkpoint, and one lane per open branch."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from threadledger.services.checkpoints.models import Checkpoint


@dataclass
class GraphRow:
    """The edge mappings have a lane as key, and as value whether the edge leads to an abandoned checkpoint."""

    checkpoint: Checkpoint
    lane: int
    has_incoming_edge: bool = False
    through_edges: dict[int, bool] = field(default_factory=dict)
    outgoing_edges: dict[int, bool] = field(default_factory=dict)


def build_rows(checkpoints: Sequence[Checkpoint]) -> list[GraphRow]:
    """Return one row for each of `checkpoints`, in the same order."""
    children = _index_children(checkpoints)
    rows, target_by_lane = [], dict[int, int]()  # the index of the row to which each occupied lane leads
    for index, checkpoint in enumerate(checkpoints):
        incoming_lane = next((lane for lane, target in target_by_lane.items() if target == index), None)
        row = GraphRow(
            checkpoint,
            _find_free_lane(target_by_lane, 0) if incoming_lane is None else incoming_lane,
            has_incoming_edge=incoming_lane is not None or bool(checkpoint.parent_id),
        )
        target_by_lane.pop(row.lane, None)
        row.through_edges = {lane: checkpoints[target].abandoned for lane, target in target_by_lane.items()}
        # The child on which the thread continued sorts first, so it stays in the parent's lane.
        for child in sorted(
            children[index], key=lambda child: (checkpoints[child].depth, checkpoints[child].abandoned)
        ):
            lane = _find_free_lane(target_by_lane, row.lane + (checkpoints[child].depth > checkpoint.depth))
            target_by_lane[lane] = child
            row.outgoing_edges[lane] = checkpoints[child].abandoned
        rows.append(row)
    return rows


def count_lanes(rows: Sequence[GraphRow]) -> int:
    return max((lane for row in rows for lane in (row.lane, *row.outgoing_edges)), default=0) + 1


def _index_children(checkpoints: Sequence[Checkpoint]) -> list[list[int]]:
    """Return the child indexes of each checkpoint. A subgraph's first checkpoint is a child of the calling step."""
    index_by_key = {
        (checkpoint.checkpoint_ns, checkpoint.checkpoint_id): index for index, checkpoint in enumerate(checkpoints)
    }
    children: list[list[int]] = [[] for _ in checkpoints]
    for index, checkpoint in enumerate(checkpoints):
        if checkpoint.parent_id:
            parent_key = checkpoint.checkpoint_ns, checkpoint.parent_id
        else:
            parent_key = checkpoint.caller_ns or "", checkpoint.caller_id or ""
        if (parent_index := index_by_key.get(parent_key, index)) < index:
            children[parent_index].append(index)
    return children


def _find_free_lane(occupied_lanes: Container[int], lane: int) -> int:
    while lane in occupied_lanes:
        lane += 1
    return lane
