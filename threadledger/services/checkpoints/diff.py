"""Compares two checkpoints of a thread, on the same branch or on different ones."""

from collections.abc import Iterator
from itertools import islice

from threadledger.errors import BadInput
from threadledger.processors.derivation.checkpoints import state_diff
from threadledger.services.checkpoints.models import Channel, ChannelChange, CheckpointDiff, StateChange
from threadledger.services.checkpoints.tree import Row, ThreadCheckpoints, get_checkpoint_key, parse_channels

MAX_CHANGES = 1000


def compute_diff(thread: ThreadCheckpoints, before: Row | None, after: Row) -> CheckpointDiff:
    """Compare `before` with `after`. If `before` is None, use the parent of `after`."""
    before = before or thread.get_parent(after)
    if before is None:
        raise BadInput(f"checkpoint {after['checkpoint_id']!r} has no recorded parent; set `before` to compare it")
    old_lineage, new_lineage = _get_lineage(thread, before), _get_lineage(thread, after)
    reverted_rows = [row for key, row in old_lineage.items() if key not in new_lineage]
    applied_rows = [row for key, row in reversed(new_lineage.items()) if key not in old_lineage]
    old_values, new_values = thread.load_values(before), thread.load_values(after)
    changes = None
    if old_values is not None and new_values is not None:
        changes = list(islice(state_diff.iter_changes(old_values, new_values), MAX_CHANGES + 1))
    return CheckpointDiff(
        before=thread.build_checkpoint(before),
        after=thread.build_checkpoint(after),
        common_ancestor=next((key[1] for key in old_lineage if key in new_lineage), None),
        undone=[row["checkpoint_id"] for row in reverted_rows],
        done=[row["checkpoint_id"] for row in applied_rows],
        channels=list(
            _diff_channels(before, after, {name for row in reverted_rows + applied_rows for name in row["changed"]})
        ),
        changes=None if changes is None else [StateChange(**change._asdict()) for change in changes[:MAX_CHANGES]],
        more_changes=len(changes or ()) > MAX_CHANGES,
    )


def _get_lineage(thread: ThreadCheckpoints, row: Row | None) -> dict[tuple[str, str], Row]:
    """Return `row` and its ancestors by key, newest first."""
    lineage = {}
    while row and get_checkpoint_key(row) not in lineage:
        lineage[get_checkpoint_key(row)] = row
        row = thread.get_parent(row)
    return lineage


def _diff_channels(before: Row, after: Row, written_names: set[str]) -> Iterator[ChannelChange]:
    is_comparable = all(row["digest"] and not row["unreadable"] for row in (before, after))
    old_channels, new_channels = (
        {channel.name: channel for channel in parse_channels(row)} if is_comparable else {} for row in (before, after)
    )
    for name in sorted({*old_channels, *new_channels, *written_names}):
        old_channel, new_channel = old_channels.get(name), new_channels.get(name)
        if old_channel and new_channel and old_channel.digest == new_channel.digest:
            continue
        if not (old_channel or new_channel) and is_comparable and name.startswith("__"):
            continue  # LangGraph's input channel, which was written and cleared in between
        yield _build_channel_change(name, old_channel, new_channel)


def _build_channel_change(name: str, old_channel: Channel | None, new_channel: Channel | None) -> ChannelChange:
    return ChannelChange(
        name=name,
        kind=("changed" if new_channel else "removed") if old_channel else ("added" if new_channel else "written"),
        size_before=old_channel.size if old_channel else None,
        size_after=new_channel.size if new_channel else None,
    )
