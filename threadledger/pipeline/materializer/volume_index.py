"""Bounds the memory and the duration of a batch, however long a thread or a trace grows.

When linked threads exceed a record limit, their older records are moved into closed volumes. Each volume is derived
separately, from its records and the ancestors of its spans. New records go into the open volume, number 0, which is
the only volume of most threads. A new record that affects a closed volume reopens that volume first.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Self

import polars as pl

from threadledger.pipeline.materializer.bloom_filter import BloomFilter
from threadledger.pipeline.materializer.row_keys import THREAD_KEY, TRACE_KEY, hash_rows
from threadledger.processors.derivation import base_columns
from threadledger.processors.derivation.derive import EMPTY_FIELDS, ExtractedFields, Frames, concat_frames
from threadledger.processors.derivation.duplicate_rules import MAX_CLOCK_SKEW_NS
from threadledger.processors.derivation.events import SPAN
from threadledger.processors.derivation.volumes import PROPOSAL_ID, merge_thread_rows
from threadledger.records.batch import EMPTY_TRACE_ID
from threadledger.records.record import Kind
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import derived_rows, volumes
from threadledger.storage.queries.filters import ThreadFilter

# Each level in another volume costs a query, and a leaked context can make every turn a child of the previous one.
MAX_ANCESTOR_DEPTH = 16
_IS_CLOSED = pl.col("volume") != 0


class VolumeIndex:
    """A Bloom filter of the threads and traces in closed volumes avoids any query for the others."""

    def __init__(self, client: ClickHouseClient) -> None:
        self._client = client
        self._closed_keys: BloomFilter | None = None  # allocated when the first volume is closed
        self._max_closed_end_ns = 0

    @classmethod
    def load(cls, client: ClickHouseClient) -> Self:
        index = cls(client)
        for page in derived_rows.iter_key_pages(client, "volumes", "thread_id"):
            index._add_keys(page)
        if index._closed_keys:
            index._max_closed_end_ns = volumes.get_max_timestamp_ns(client)
            for page in derived_rows.iter_key_pages(client, "traces", "trace_id", only_closed_volumes=True):
                index._add_keys(page)
        return index

    def prepare_to_close(self, frames: Frames) -> None:
        """Index `frames`, some of whose rows are about to be moved into closed volumes."""
        self._add_keys(frames["threads"][THREAD_KEY])
        self._add_keys(frames["traces"][TRACE_KEY])
        self._max_closed_end_ns = max([self._max_closed_end_ns, *frames["threads"]["latest"]])

    def find_volumes_to_reopen(
        self, new_fields: ExtractedFields, find_duplicate_calls: Callable[[pl.DataFrame], list[pl.DataFrame]]
    ) -> set[int]:
        """Return the closed volumes that must be derived together with `new_fields`."""
        if not self._closed_keys:
            return set()
        duplicates = find_duplicate_calls(
            new_fields.spans.filter(pl.col("start") - MAX_CLOCK_SKEW_NS <= self._max_closed_end_ns)
        )
        duplicate_volumes = {volume for rows in duplicates for volume in rows["volume"]}
        return (duplicate_volumes | self._find_by_trace(new_fields) | self._find_by_thread(new_fields)) - {0}

    def find_dependent_volumes(self, spans: pl.DataFrame) -> set[int]:
        """Return the closed volumes that contain descendants or log records of `spans`."""
        if not self._closed_keys or (span_keys := self._filter_candidates(spans[SPAN], TRACE_KEY)).is_empty():
            return set()
        locations = volumes.locate_traces(self._client, span_keys[TRACE_KEY])
        dependencies = locations.explode("external_ancestor_id", empty_as_null=False)
        ancestor_key = [*TRACE_KEY, "external_ancestor_id"]
        return set(dependencies.join(span_keys, left_on=ancestor_key, right_on=SPAN, how="semi")["volume"])

    def find_dependents(self, threads: pl.DataFrame) -> tuple[set[int], set[int], pl.DataFrame]:
        """Return the closed volumes of `threads`, the closed volumes that depend on them, and open threads that may."""
        thread_volumes, dependent_volumes, linked_threads = set[int](), set[int](), threads.clear()
        if not self._closed_keys:
            return thread_volumes, dependent_volumes, linked_threads
        thread_volumes.update(volumes.list_closed_volumes(self._client, ThreadFilter(keys=threads)))
        for volume in (0, *thread_volumes):
            span_keys = volumes.list_span_keys(self._client, threads, volume)
            dependent_volumes |= self.find_dependent_volumes(span_keys)
            if volume:
                trace_threads = derived_rows.find_threads_by_trace(self._client, span_keys[TRACE_KEY].unique())
                linked_threads = concat_frames([linked_threads, trace_threads.cast(pl.String)]).unique()
        return thread_volumes, dependent_volumes, linked_threads

    def load_ancestors(
        self, fields: ExtractedFields, volume: int | None, load_fields: Callable[[pl.DataFrame], list[ExtractedFields]]
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the ancestors of `fields` outside `volume`, and the keys of all that were searched for."""
        ancestors, searched_keys = [EMPTY_FIELDS.spans], [EMPTY_FIELDS.spans[SPAN]]
        parent_keys = searched_keys[0]
        if self._closed_keys:
            parent_keys = self._filter_candidates(
                concat_frames([_get_parent_keys(fields.spans), fields.events[SPAN]]), TRACE_KEY
            )
        if parent_keys.height:
            locations = volumes.locate_traces(self._client, parent_keys[TRACE_KEY])
            locations = locations.filter(pl.col("volume").ne_missing(volume))

            def load_spans(span_keys: pl.DataFrame) -> pl.DataFrame:
                searched_keys.append(span_keys)
                spans = ExtractedFields.concat(
                    load_fields(volumes.locate_spans(self._client, locations, span_keys))
                ).spans
                return spans.join(span_keys, SPAN, "semi").sort(base_columns.ARRIVAL_ORDER).unique(SPAN, keep="first")

            ancestors += _walk_ancestors(parent_keys, fields.spans, load_spans)
        return concat_frames(ancestors), concat_frames(searched_keys)

    def pin_sort_keys(self, frames: Frames) -> Frames:
        """Keep `opened` of each split thread at its value at the first split, so that all its rows share one."""
        if not self._closed_keys:
            return frames
        self._add_keys(frames["threads"].filter(_IS_CLOSED)[THREAD_KEY])
        if (threads := self._filter_candidates(frames["threads"], THREAD_KEY)).is_empty():
            return frames
        stored_keys = volumes.read_thread_sort_keys(self._client, threads[THREAD_KEY])
        joined = threads[[*THREAD_KEY, "opened", "volume"]].join(stored_keys, THREAD_KEY, "left", suffix="_stored")
        is_split = (pl.col("volumes").fill_null(0) > 0) | _IS_CLOSED.any().over(THREAD_KEY)
        pinned = joined.filter(is_split).group_by(THREAD_KEY).agg(opened=pl.coalesce("opened_stored", "opened").min())
        if pinned.is_empty():
            return frames
        return {
            table: rows.with_columns(rows[[*THREAD_KEY, "opened"]].update(pinned, on=THREAD_KEY)["opened"])
            for table, rows in frames.items()
        }

    def convert_to_stored_form(self, before: Frames, after: Frames) -> tuple[Frames, Frames]:
        """Move the per-volume rows of split threads to `volumes`, and put their sums in `threads`."""
        if not self._closed_keys:
            return before, after
        rows = self._filter_candidates(concat_frames([before["threads"], after["threads"]]), THREAD_KEY)
        if rows.is_empty():
            return before, after
        already_split = volumes.read_thread_sort_keys(self._client, rows[THREAD_KEY]).filter(pl.col("volumes") > 0)
        split_keys = concat_frames([already_split[THREAD_KEY], rows.filter(_IS_CLOSED)[THREAD_KEY]]).unique()
        if split_keys.is_empty():
            return before, after
        old_sums = derived_rows.read_threads(self._client, split_keys)
        old_volume_rows = volumes.read_volume_rows(self._client, split_keys)
        stored_rows = concat_frames([old_volume_rows, old_sums.filter(pl.col("volumes") == 0)])
        unchanged_rows = stored_rows.join(rows, [*THREAD_KEY, "volume"], "anti")
        new_volume_rows = concat_frames([unchanged_rows, after["threads"].join(split_keys, THREAD_KEY, "semi")])

        def replace_split_threads(frames: Frames, sums: pl.DataFrame, volume_rows: pl.DataFrame) -> Frames:
            unsplit_threads = frames["threads"].join(split_keys, THREAD_KEY, "anti")
            return frames | {"threads": concat_frames([unsplit_threads, sums]), "volumes": volume_rows}

        return (
            replace_split_threads(before, old_sums, old_volume_rows),
            replace_split_threads(after, merge_thread_rows(new_volume_rows), new_volume_rows),
        )

    def _add_keys(self, keys: pl.DataFrame) -> None:
        if keys.height:
            self._closed_keys = self._closed_keys or BloomFilter()
            self._closed_keys.add(hash_rows(keys, keys.columns))

    def _filter_candidates(self, rows: pl.DataFrame, key: list[str]) -> pl.DataFrame:
        """Return a superset of the `rows` whose thread was split, or whose trace is in a closed volume."""
        return rows.filter(self._closed_keys.may_contain(hash_rows(rows, key))) if self._closed_keys else rows.clear()

    def _find_by_trace(self, new_fields: ExtractedFields) -> set[int]:
        span_keys = concat_frames([new_fields.spans[SPAN], new_fields.events[SPAN]]).filter(
            pl.col("trace_id") != EMPTY_TRACE_ID
        )
        if (span_keys := self._filter_candidates(span_keys, TRACE_KEY)).is_empty():
            return set()
        locations = volumes.locate_traces(self._client, span_keys[TRACE_KEY])
        is_in_one_volume = pl.len().over(TRACE_KEY) == 1
        if (split_locations := locations.filter(~is_in_one_volume)).is_empty():
            return set(locations["volume"])
        locate_spans = partial(volumes.locate_spans, self._client, split_locations)
        # An ancestor that is counted now may turn out to be the total of the new spans, or a duplicate of one.
        levels = _walk_ancestors(_get_parent_keys(new_fields.spans), new_fields.spans, locate_spans)
        counted_ancestors = [spans.filter("has_usage") for spans in levels]
        matches = (locations.filter(is_in_one_volume), locate_spans(span_keys), *counted_ancestors)
        return {volume for rows in matches for volume in rows["volume"]}

    def _find_by_thread(self, new_fields: ExtractedFields) -> set[int]:
        """Find volumes through checkpoints and approvals, which affect their entire thread, unlike ordinary spans."""
        events = self._filter_candidates(new_fields.events.with_columns(thread_id="own_thread_id"), THREAD_KEY)
        span_threads = new_fields.spans.select("tenant", thread_id="own_thread_id").unique()
        span_threads = self._filter_candidates(span_threads, THREAD_KEY)
        if span_threads.is_empty() and events.is_empty():
            return set()
        threads = volumes.find_single_volume_threads(
            self._client, concat_frames([span_threads, events[THREAD_KEY].unique()])
        )
        log_digests = events.filter(pl.col("kind") == Kind.LOG, pl.col("data") != "")["tenant", "digest"]
        proposals = events.select("tenant", approval_id=PROPOSAL_ID).drop_nulls()
        return {
            *threads.filter(pl.col("event_count") > 0)["only_volume"],
            *threads.join(events, THREAD_KEY, "semi")["only_volume"],
            *volumes.find_volumes_containing(self._client, "events", log_digests),
            *volumes.find_volumes_containing(self._client, "approvals", proposals),
        }


def _get_parent_keys(spans: pl.DataFrame) -> pl.DataFrame:
    return spans.select(*TRACE_KEY, span_id="parent_span_id")


def _walk_ancestors(
    span_keys: pl.DataFrame, excluded_spans: pl.DataFrame, find_spans: Callable[[pl.DataFrame], pl.DataFrame]
) -> Iterator[pl.DataFrame]:
    """Yield the spans with `span_keys`, then their parents, level by level, skipping `excluded_spans`."""
    visited_keys = excluded_spans[SPAN]
    for _ in range(MAX_ANCESTOR_DEPTH):
        span_keys = span_keys.filter(pl.col("span_id") != 0).unique().join(visited_keys, SPAN, "anti")
        if span_keys.is_empty():
            return
        yield (spans := find_spans(span_keys))
        span_keys, visited_keys = _get_parent_keys(spans), concat_frames([visited_keys, span_keys])
