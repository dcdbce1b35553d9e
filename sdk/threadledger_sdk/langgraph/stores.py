"""The interface between `threadledger-sync` and a checkpoint store."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from threadledger_sdk.langgraph.event_builder import StoredCheckpoint, StoredWrite

Bookmark = dict[str, Any]


class CheckpointWithWrites(NamedTuple):
    checkpoint: StoredCheckpoint
    writes: Sequence[StoredWrite]


class StoreError(Exception):
    pass


class StoreUnavailableError(StoreError):
    """A transient failure: the store is locked, is restarting or has no tables yet."""


class CheckpointStore(Protocol):
    name: str

    def read_changes(self, bookmark: Bookmark) -> Iterator[CheckpointWithWrites | Bookmark]:
        """Yield the checkpoints that changed since `bookmark`, and bookmarks that each cover all earlier items."""
