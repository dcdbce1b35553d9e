"""The single writer of the derived tables. It owns their lock, their progress and the caches of their rows."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

import polars as pl

from threadledger.errors import ConflictError
from threadledger.pipeline.materializer.deriver import Deriver
from threadledger.pipeline.materializer.diff import diff_frames, diff_progress
from threadledger.pipeline.materializer.errors import TooManyVolumesError, WorkingSetTooLargeError
from threadledger.pipeline.materializer.hourly_rollup import HourlyRollup
from threadledger.pipeline.materializer.journal import Journal
from threadledger.pipeline.materializer.progress_update import NO_UPDATE, ProgressUpdate
from threadledger.pipeline.materializer.row_keys import get_record_pointers
from threadledger.pipeline.materializer.thread_cache import ThreadCache
from threadledger.pipeline.materializer.volume_index import VolumeIndex
from threadledger.pipeline.materializer.working_set import WorkingSet
from threadledger.processors.derivation import volumes
from threadledger.processors.derivation.config import DerivationConfig
from threadledger.processors.derivation.derive import (
    EMPTY_FRAMES,
    ExtractedFields,
    Frames,
    concat_frames,
    count_records,
)
from threadledger.processors.derivation.schema import concat_compact
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import derived_rows
from threadledger.storage.queries.filters import UnassignedEventFilter
from threadledger.storage.queries.retained_verdicts import RetainedVerdictIndex
from threadledger.storage.queries.volumes import load_volume
from threadledger.storage.schema.derived_tables import TABLE_COLUMNS, are_tables_current, recreate_tables
from threadledger.storage.schema.progress import Progress

MAX_REOPENED_VOLUMES = 2
_WORKING_SET_HEADROOM = 1.25  # so that a few more records do not split a batch whose threads are at the volume limit


class DerivedTableWriter:
    def __init__(self, client: ClickHouseClient, journal: Journal, digest_key: bytes, is_coordinator: bool) -> None:
        self.client, self.is_coordinator = client, is_coordinator
        self.progress = Progress()
        """Immutable and replaced by each commit, so other threads read it without the lock."""
        self.version = 0
        """The row version of the last commit."""
        self.volume_index = VolumeIndex(client)
        self.retained_verdicts = RetainedVerdictIndex(client)
        self._journal, self._digest_key = journal, digest_key
        self._lock = threading.RLock()
        self._cache: ThreadCache | None = None  # None if the in-memory state must be reloaded before the next write
        self._rollup = HourlyRollup(client)
        self._needs_recreation = False

    def start(self) -> None:
        """Recreate outdated tables, finish an interrupted commit, and load the progress."""
        with self._lock:
            self.retained_verdicts.reload_ranges()
            if self.is_coordinator and not are_tables_current(self.client):
                self.recreate_tables()
            self._recover_state()

    def require_coordinator(self) -> None:
        if not self.is_coordinator:
            raise ConflictError("this server is only a receiver; send the request to the coordinator")

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Block commits by other threads. Reentrant."""
        with self._lock:
            yield

    @contextlib.contextmanager
    def acquire(self) -> Iterator[ThreadCache]:
        """Like `pause`, but require the coordinator role, and first finish any interrupted commit or rebuild."""
        self.require_coordinator()
        with self._lock:
            if self._needs_recreation:
                self.recreate_tables()
            if self._cache is None:
                self._recover_state()
                self._cache, self._rollup = ThreadCache.load(self.client), HourlyRollup(self.client)
            yield self._cache

    def recreate_tables(self) -> None:
        """Recreate the derived tables. If this is interrupted, the next write or the next start repeats it."""
        self._cache, self.progress, self._needs_recreation = None, Progress(), True
        self._journal.discard()
        recreate_tables(self.client)
        self._needs_recreation = False

    def reload_progress(self) -> None:
        self.progress = derived_rows.load_progress(self.client)

    def create_deriver(self, config: DerivationConfig) -> Deriver:
        return Deriver(self.client, config, self._digest_key, self.volume_index, self.retained_verdicts)

    def create_uncached_working_set(self) -> WorkingSet:
        call_scopes = self._cache.call_scopes if self._cache else derived_rows.list_call_scopes(self.client)
        return WorkingSet(self.client, call_scopes, None)

    def add_records(self, new_fields: ExtractedFields, config: DerivationConfig, offsets: Mapping[str, int]) -> int:
        """Materialize `new_fields`, advance to `offsets`, and return the count of stored records that were rederived.

        This may take several commits, and only the last has the offsets. Repeating it after a failure is harmless.
        """
        update = ProgressUpdate(offsets=offsets)
        with self.acquire() as cache:
            dependent_volumes = self._reopen_volumes(cache, config, new_fields)
            pending_fields, oversized_groups, rederived_count = [new_fields], list[pl.DataFrame](), 0
            while pending_fields:
                working_set, fields, remaining_fields = self._load_working_set(cache, pending_fields.pop())
                pending_fields += remaining_fields
                if fields is not new_fields:
                    cache.evict_rows()  # the rows of the previous part of the batch would only use memory
                after = self.create_deriver(config).derive_open_rows(working_set, fields)
                is_last_commit = not (pending_fields or dependent_volumes)
                self._commit(cache, config, working_set.frames, after, update if is_last_commit else NO_UPDATE)
                oversized_groups += volumes.find_oversized_groups(after)
                rederived_count += count_records(working_set.frames)
                del working_set, after
            if dependent_volumes:
                self.rederive_closed_volumes(dependent_volumes, config)
                self.commit_progress(config, update)
            self._close_volumes(cache, config, oversized_groups)
            return rederived_count

    def rederive_threads(self, threads: pl.DataFrame, config: DerivationConfig, *, from_records: bool = False) -> None:
        with self.acquire() as cache:
            if from_records:
                cache.evict_rows()
            (working_set := self._create_working_set(cache)).add_threads(threads)
            after = self.create_deriver(config).derive_open_rows(working_set, from_records=from_records)
            self._commit(cache, config, working_set.frames, after)
            self._close_volumes(cache, config, volumes.find_oversized_groups(after))

    def rederive_closed_volumes(self, closed_volumes: Iterable[int], config: DerivationConfig) -> None:
        for volume in closed_volumes:
            with self.acquire() as cache:
                before = load_volume(self.client, volume)
                after = self.create_deriver(config).derive_closed_volume(volume, get_record_pointers(before))
                self._commit(cache, config, before, after)

    def rederive_unassigned_events(self, event_filter: UnassignedEventFilter, config: DerivationConfig) -> None:
        """Rederive events that belong to no thread. Under a new configuration, some of them may get one."""
        with self.acquire() as cache:
            events = derived_rows.read_unassigned_events(self.client, event_filter)
            self._rederive_as_new(cache, config, EMPTY_FRAMES | {"events": events})

    def commit_progress(self, config: DerivationConfig, update: ProgressUpdate) -> None:
        with self.acquire() as cache:
            self._commit(cache, config, EMPTY_FRAMES, EMPTY_FRAMES, update)

    def discard_failed_commit(self) -> None:
        self._journal.discard()

    def _create_working_set(self, cache: ThreadCache) -> WorkingSet:
        return WorkingSet(self.client, cache.call_scopes, cache)

    def _load_working_set(
        self, cache: ThreadCache, fields: ExtractedFields
    ) -> tuple[WorkingSet, ExtractedFields, list[ExtractedFields]]:
        """Halve `fields` until their threads fit in memory. Return the working set, its fields and the others."""
        max_record_count, remaining_fields = _WORKING_SET_HEADROOM * volumes.MAX_THREAD_RECORDS, list[ExtractedFields]()
        while True:
            working_set = self._create_working_set(cache)
            try:
                working_set.add_affected_threads(fields, max_record_count)
                return working_set, fields, remaining_fields
            except WorkingSetTooLargeError:
                if halves := fields.split_in_half():
                    *other_halves, fields = halves
                    remaining_fields += other_halves
                else:
                    max_record_count = math.inf

    def _reopen_volumes(self, cache: ThreadCache, config: DerivationConfig, new_fields: ExtractedFields) -> set[int]:
        """Reopen the volumes that `new_fields` affect, and return the dependent volumes that stay closed.

        A late root span can have descendants in more volumes than fit in memory.
        """
        dependent_volumes = self.volume_index.find_dependent_volumes(new_fields.spans)
        find_duplicate_calls = self._create_working_set(cache).find_duplicate_call_threads
        reopened_volumes = self.volume_index.find_volumes_to_reopen(new_fields, find_duplicate_calls)
        exceeds_limit = len(dependent_volumes | reopened_volumes) > MAX_REOPENED_VOLUMES
        if exceeds_limit and get_record_pointers(vars(new_fields)).n_unique() > 1:
            raise TooManyVolumesError
        if dependent_volumes:
            # An agent's direct model calls, which show that its usage is a total, are its first and last children.
            reopened_volumes |= {min(dependent_volumes), max(dependent_volumes)}
        if reopened_volumes:
            closed_rows = _concat_frames([load_volume(self.client, volume) for volume in reopened_volumes])
            self._rederive_as_new(cache, config, closed_rows)
        return dependent_volumes - reopened_volumes

    def _rederive_as_new(self, cache: ThreadCache, config: DerivationConfig, stored_rows: Frames) -> None:
        """Replace `stored_rows`, which are in no open volume, by deriving their records as if they were new."""
        deriver, working_set = self.create_deriver(config), self._create_working_set(cache)
        fields = ExtractedFields.concat(deriver.load_fields(get_record_pointers(stored_rows)))
        working_set.add_affected_threads(fields)
        after = deriver.derive_open_rows(working_set, fields)
        self._commit(cache, config, _concat_frames([working_set.frames, stored_rows]), after)
        cache.evict_rows()

    def _close_volumes(
        self, cache: ThreadCache, config: DerivationConfig, oversized_groups: Iterable[pl.DataFrame]
    ) -> None:
        """Move the older records of each group of linked threads into closed volumes."""
        for threads in oversized_groups:
            (working_set := self._create_working_set(cache)).add_threads(threads)
            self.volume_index.prepare_to_close(working_set.frames)
            deriver, volume_pointers = (
                self.create_deriver(config),
                volumes.split_into_volumes(working_set.frames, threads),
            )
            # Volume numbers are taken from the version counter, which makes them unique.
            first_volume = max(self.version, time.time_ns())
            self.version = first_volume + len(volume_pointers)
            if volume_pointers:
                closed_rows = itertools.starmap(deriver.derive_closed_volume, enumerate(volume_pointers, first_volume))
                after = _concat_frames(
                    [
                        *closed_rows,
                        deriver.derive_open_rows(working_set, closing_pointers=concat_frames(volume_pointers)),
                    ]
                )
                self._commit(cache, config, working_set.frames, self.volume_index.pin_sort_keys(after))

    def _recover_state(self) -> None:
        self._journal.replay()
        self.volume_index = VolumeIndex.load(self.client)
        self.reload_progress()
        tables = ["progress"] if self.progress.has_max_version or not self.is_coordinator else TABLE_COLUMNS
        self.version = max(self.version, derived_rows.get_max_version(self.client, tables))

    def _commit(
        self,
        cache: ThreadCache,
        config: DerivationConfig,
        before: Frames,
        after: Frames,
        update: ProgressUpdate = NO_UPDATE,
    ) -> None:
        progress = update.apply_to(self.progress, config)
        self._cache = None  # after a partial failure, no in-memory state can be trusted
        diffs = diff_frames(*self.volume_index.convert_to_stored_form(before, after), self._rollup)
        diffs["progress"] = diff_progress(self.progress, progress)
        self.version = max(self.version + 1, time.time_ns())
        self._journal.commit(diffs, self.version)
        cache.add_commit(before, after)
        if before["threads"]["volume"].max() or after["threads"]["volume"].max():
            cache.evict_rows()
        self._cache, self.progress = cache, progress


def _concat_frames(frame_sets: Sequence[Frames]) -> Frames:
    return {table: concat_compact([frames[table] for frames in frame_sets]) for table in EMPTY_FRAMES}
