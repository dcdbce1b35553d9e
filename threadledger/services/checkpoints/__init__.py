"""Checkpoint trees, diffs and snapshots of one thread."""
