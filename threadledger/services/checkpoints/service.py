"""The use cases on a thread's checkpoints."""

from datetime import datetime

from threadledger.governance.auth.identity import Identity, Permission
from threadledger.services.checkpoints import snapshot
from threadledger.services.checkpoints.diff import compute_diff
from threadledger.services.checkpoints.models import (
    CheckpointDiff,
    CheckpointTree,
    CheckpointWithValues,
    DiffQuery,
    ThreadSnapshot,
    ThreadState,
)
from threadledger.services.checkpoints.tree import ThreadCheckpoints
from threadledger.storage.clickhouse.client import ClickHouseClient


class CheckpointService:
    """Fields that hold content are null in every result unless the caller has `read_content`."""

    def __init__(self, client: ClickHouseClient) -> None:
        self._client = client

    def load_checkpoints(self, caller: Identity, thread_id: str) -> ThreadCheckpoints:
        """Load the thread's checkpoints once, for a client that needs several results from them."""
        return ThreadCheckpoints(
            self._client, caller.tenant, thread_id, include_content=caller.has_permission(Permission.READ_CONTENT)
        )

    def get_tree(self, caller: Identity, thread_id: str, limit: int, cursor: str | None) -> CheckpointTree:
        return self.load_checkpoints(caller, thread_id).build_tree(limit, cursor)

    def get_checkpoint(
        self, caller: Identity, thread_id: str, checkpoint_id: str, namespace: str | None
    ) -> CheckpointWithValues:
        checkpoints = self.load_checkpoints(caller, thread_id)
        return checkpoints.load_with_values(checkpoints.find_row(checkpoint_id, namespace))

    def diff_checkpoints(self, caller: Identity, thread_id: str, query: DiffQuery) -> CheckpointDiff:
        checkpoints = self.load_checkpoints(caller, thread_id)
        before = checkpoints.find_row(query.before, query.before_ns) if query.before else None
        return compute_diff(checkpoints, before, checkpoints.find_row(query.after, query.after_ns))

    def get_state(self, caller: Identity, thread_id: str) -> ThreadState:
        return snapshot.get_current_state(self.load_checkpoints(caller, thread_id))

    def get_snapshot(self, caller: Identity, thread_id: str, timestamp: datetime) -> ThreadSnapshot:
        return snapshot.build_snapshot(self.load_checkpoints(caller, thread_id), timestamp)
