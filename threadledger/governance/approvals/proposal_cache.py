"""Caches pending and recent proposals, loads the others from ClickHouse, and owns the locks that serialize changes.

Lock order: a call lock, then a proposal lock, then `_cache_lock`.
"""

import secrets
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import reduce
from itertools import batched

from threadledger.errors import NotFoundError, UnavailableError
from threadledger.governance.approvals.models import POLICY_TOOL, State
from threadledger.governance.approvals.proposal_history import ProposalHistory
from threadledger.processors.derivation.proposal_state import get_step_order
from threadledger.records.attested.approvals import ProposalCreated
from threadledger.records.record import Record
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import proposals

MAX_RECENT_BYTES = 32 << 20
MAX_PENDING_BYTES_PER_TENANT = 64 << 20
MAX_CACHED_CALLS = 100_000
LOCK_STRIPE_COUNT = 61
READ_BATCH_SIZE = 500


def generate_proposal_id() -> str:
    """Return an id that starts with the time, so that ids sort by age and queries can skip older records."""
    return f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(10)}"


def _is_pinned(history: ProposalHistory) -> bool:
    """Return whether `history` must not be evicted: it is pending, or an approved policy change that is not active."""
    return history.state == State.PENDING or (history.state == State.APPROVED and history.is_policy_change)


def _build_histories(records: Iterable[Record]) -> list[ProposalHistory]:
    records_by_id = defaultdict(list)
    for record in sorted(records, key=get_step_order):
        records_by_id[record.attributes["proposal_id"]].append(record)
    # A proposal whose first record has expired no longer exists.
    return [
        reduce(ProposalHistory.with_record, updates, ProposalHistory((first_record,)))
        for first_record, *updates in records_by_id.values()
        if first_record.name == ProposalCreated.NAME
    ]


class ProposalCache:
    def __init__(self, client: ClickHouseClient, flush_spool: Callable[[], None]) -> None:
        self._client, self._flush_spool = client, flush_spool
        # With a single lock, every proposal would wait for the fsync of another.
        self._call_locks = [threading.Lock() for _ in range(LOCK_STRIPE_COUNT)]
        self._proposal_locks = [threading.Lock() for _ in range(LOCK_STRIPE_COUNT)]
        self._cache_lock = threading.Lock()
        self._pinned: dict[str, ProposalHistory] = {}
        self._pinned_bytes_by_tenant: defaultdict[str, int] = defaultdict(int)
        self._recent: OrderedDict[str, ProposalHistory] = OrderedDict()
        self._recent_bytes = 0
        self._ids_by_call_key: OrderedDict[str, str] = OrderedDict()
        self.erased_calls: set[tuple[str, ...]] = set()
        """See `proposals.find_erased_calls`."""

    def reload(self) -> None:
        with ExitStack() as locks:
            for lock in (*self._call_locks, *self._proposal_locks):
                locks.enter_context(lock)
            self._flush_spool()
            calls = proposals.list_latest_calls(self._client, MAX_CACHED_CALLS)
            self.erased_calls = proposals.find_erased_calls(self._client, MAX_CACHED_CALLS)
            pinned = self._load_histories(proposals.find_pending_ids(self._client, time.time_ns(), POLICY_TOOL))
            with self._cache_lock:
                self._ids_by_call_key = OrderedDict(calls)
                for proposal_id in [*self._pinned, *self._recent]:
                    self._evict(proposal_id)
            for history in pinned:
                self.put(history)

    def lock_call(self, call_key: str) -> AbstractContextManager[bool]:
        """Return the lock that prevents two proposals for one `call_key`."""
        return self._call_locks[hash(call_key or threading.get_ident()) % LOCK_STRIPE_COUNT]

    @contextmanager
    def lock_proposal(self, tenant: str, proposal_id: str) -> Iterator[ProposalHistory]:
        """Yield the proposal, which no other thread changes until the block ends."""
        with self._proposal_locks[hash(proposal_id) % LOCK_STRIPE_COUNT]:
            history = self._get_cached(proposal_id)
            if history is None and proposals.is_proposal_id(proposal_id):
                self._flush_spool()
                if history := next(iter(self._load_histories([proposal_id])), None):
                    self.put(history)
            if history is None or history.tenant != tenant:
                raise NotFoundError(f"no proposal has the id {proposal_id[:64]!r}")
            yield history

    def put(self, history: ProposalHistory) -> ProposalHistory:
        with self._cache_lock:
            self._evict(history.id)
            if _is_pinned(history):
                self._pinned[history.id] = history
                self._pinned_bytes_by_tenant[history.tenant] += history.size_bytes
            else:
                self._recent[history.id] = history
                self._recent_bytes += history.size_bytes
            while self._recent_bytes > MAX_RECENT_BYTES:
                self._evict(next(iter(self._recent)))
        return history

    def put_call(self, call_key: str, proposal_id: str) -> None:
        with self._cache_lock:
            self._ids_by_call_key[call_key] = proposal_id
            if len(self._ids_by_call_key) > MAX_CACHED_CALLS:
                self._ids_by_call_key.popitem(last=False)

    def find_call(self, call_key: str, *, query_on_miss: bool) -> str | None:
        """Return the id of the proposal for `call_key`. With `query_on_miss`, also search the evicted calls."""
        proposal_id = self._ids_by_call_key.get(call_key)
        if proposal_id or not query_on_miss or len(self._ids_by_call_key) < MAX_CACHED_CALLS:
            return proposal_id
        self._flush_spool()
        return proposals.find_id_by_call_key(self._client, call_key)

    def check_capacity(self, tenant: str) -> None:
        if self._pinned_bytes_by_tenant[tenant] >= MAX_PENDING_BYTES_PER_TENANT:
            raise UnavailableError("too many proposals are pending; retry after some are decided or have expired")

    def list_pinned(self) -> list[ProposalHistory]:
        """Return the pending proposals and the approved policy changes that are not active yet, oldest first."""
        with self._cache_lock:
            for history in [history for history in self._pinned.values() if not _is_pinned(history)]:
                self._evict(history.id)
            return [self._pinned[proposal_id] for proposal_id in sorted(self._pinned)]

    def list_page(
        self, tenant: str, state: State | None, thread_id: str | None, before_id: str, limit: int
    ) -> list[ProposalHistory]:
        """Return up to `limit` proposals whose ids sort before `before_id`, newest first."""
        if state == State.PENDING:
            return [
                history
                for history in reversed(self.list_pinned())
                if history.tenant == tenant and history.state == state and history.id < before_id
                if thread_id is None or history.thread_id == thread_id
            ][:limit]
        self._flush_spool()
        proposal_ids = proposals.list_proposal_ids(
            self._client, tenant, state, thread_id, before_id, limit, time.time_ns()
        )
        return sorted(self._load_histories(proposal_ids), key=lambda history: history.id, reverse=True)

    def iterate_claimable(self) -> Iterator[ProposalHistory]:
        """Yield the claimable proposals of all tenants, loaded in batches."""
        self._flush_spool()
        claimable_ids = proposals.find_claimable_ids(self._client, time.time_ns())
        for proposal_ids in batched(claimable_ids, READ_BATCH_SIZE, strict=False):
            yield from self._load_histories(list(proposal_ids))

    def _load_histories(self, proposal_ids: list[str]) -> list[ProposalHistory]:
        return _build_histories(proposals.load_proposal_records(self._client, proposal_ids)) if proposal_ids else []

    def _get_cached(self, proposal_id: str) -> ProposalHistory | None:
        with self._cache_lock:
            return self._pinned.get(proposal_id) or self._recent.get(proposal_id)

    def _evict(self, proposal_id: str) -> None:
        if history := self._pinned.pop(proposal_id, None):
            self._pinned_bytes_by_tenant[history.tenant] -= history.size_bytes
        elif history := self._recent.pop(proposal_id, None):
            self._recent_bytes -= history.size_bytes
