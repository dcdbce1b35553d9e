"""Caches the rows of recently derived threads, so that most batches read nothing from ClickHouse."""

from collections import deque
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from threadledger.pipeline.materializer.bloom_filter import BloomFilter
from threadledger.pipeline.materializer.row_keys import THREAD_KEY, TRACE_KEY, hash_rows, is_in, take_rows
from threadledger.processors.derivation.derive import Frames, concat_frames, count_records
from threadledger.records.arrays import Array
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import derived_rows

MAX_CACHED_RECORDS = 50_000
MAX_MERGED_ENTRY_RECORDS = 2_000
_NO_INDEXES = np.empty(0, np.int64)


@dataclass(frozen=True)
class _CacheEntry:
    """The rows that one commit wrote."""

    frames: Frames
    thread_hashes: Array
    """Of every thread in the commit, including those that it left with no rows."""
    trace_hashes: Array
    row_thread_hashes: dict[str, Array]
    """By table, the hash of each row's thread."""

    @classmethod
    def from_frames(cls, frames: Frames, thread_hashes: Array) -> Self:
        row_thread_hashes = {table: hash_rows(rows, THREAD_KEY) for table, rows in frames.items() if rows.height}
        return cls(frames, thread_hashes, hash_rows(frames["traces"], TRACE_KEY), row_thread_hashes)

    @property
    def record_count(self) -> int:
        return count_records(self.frames)

    def merge_older(self, older: Self) -> Self:
        """Return one entry with the rows of `self`, and those of `older` for all other threads."""
        frames = dict(self.frames)
        for table, row_hashes in older.row_thread_hashes.items():
            current_rows = take_rows(older.frames[table], np.flatnonzero(~is_in(row_hashes, self.thread_hashes)))
            frames[table] = concat_frames([current_rows, frames[table]]).rechunk()
        return self.from_frames(frames, np.union1d(self.thread_hashes, older.thread_hashes))


class ThreadCache:
    """A Bloom filter of all stored threads and traces also avoids the query for those that are new."""

    def __init__(self, call_scopes: set[tuple[str, str]]) -> None:
        self.call_scopes = call_scopes
        """The pairs of tenant and instrumentation scope with model calls. Working sets add to it."""
        self._stored_keys = BloomFilter()
        self._entries: deque[_CacheEntry] = deque()  # newest first

    @classmethod
    def load(cls, client: ClickHouseClient) -> Self:
        cache = cls(derived_rows.list_call_scopes(client))
        for table, id_column in (("threads", "thread_id"), ("traces", "trace_id")):
            for page in derived_rows.iter_key_pages(client, table, id_column):
                cache._stored_keys.add(hash_rows(page, page.columns))
        return cache

    def add_commit(self, before: Frames, after: Frames) -> None:
        thread_hashes = np.concatenate([hash_rows(frames["threads"], THREAD_KEY) for frames in (before, after)])
        entry = _CacheEntry.from_frames(after, thread_hashes)
        self._stored_keys.add(entry.thread_hashes)
        self._stored_keys.add(entry.trace_hashes)
        # Without merging, a low ingest rate would leave thousands of entries to search.
        if self._entries and entry.record_count + self._entries[0].record_count < MAX_MERGED_ENTRY_RECORDS:
            entry = entry.merge_older(self._entries.popleft())
        self._entries.appendleft(entry)
        while len(self._entries) > 1 and sum(cached.record_count for cached in self._entries) > MAX_CACHED_RECORDS:
            self._entries.pop()

    def evict_rows(self) -> None:
        self._entries.clear()

    def get_thread_rows(self, thread_hashes: Array) -> tuple[list[Frames], Array]:
        """Return the cached rows of these threads, and a mask of the threads that must be queried."""
        hits, is_miss = [], self._stored_keys.may_contain(thread_hashes)
        for entry in self._entries:
            if not is_miss.any():
                break
            is_hit = is_miss & is_in(thread_hashes, entry.thread_hashes)
            if is_hit.any():
                indexes = {
                    table: np.flatnonzero(is_in(row_hashes, thread_hashes[is_hit]))
                    for table, row_hashes in entry.row_thread_hashes.items()
                }
                hits.append(
                    {table: take_rows(rows, indexes.get(table, _NO_INDEXES)) for table, rows in entry.frames.items()}
                )
                is_miss &= ~is_hit
        return hits, is_miss

    def get_threads_by_trace(self, trace_hashes: Array) -> tuple[list[pl.DataFrame], Array]:
        """Return the keys of the cached threads with these traces, and a mask of the traces that must be queried.

        A commit includes all threads of its traces, so the newest entry with a trace is complete for it.
        """
        hits, is_miss = [], self._stored_keys.may_contain(trace_hashes)
        for entry in self._entries:
            if not is_miss.any():
                break
            if (row_mask := is_in(entry.trace_hashes, trace_hashes[is_miss])).any():
                hits.append(entry.frames["traces"][THREAD_KEY].filter(row_mask))
                is_miss &= ~is_in(trace_hashes, entry.trace_hashes[row_mask])
        return hits, is_miss
