"""Loads every stored row that a set of threads and new records could change or depend on."""

import itertools
import math

import numpy as np
import polars as pl

from threadledger.pipeline.materializer.errors import WorkingSetTooLargeError
from threadledger.pipeline.materializer.row_keys import THREAD_KEY, TRACE_KEY, hash_rows, is_in
from threadledger.pipeline.materializer.thread_cache import ThreadCache
from threadledger.processors.derivation.derive import (
    EMPTY_FRAMES,
    ExtractedFields,
    Frames,
    concat_frames,
    count_records,
)
from threadledger.processors.derivation.duplicate_rules import HAS_LONG_ID, MAX_CLOCK_SKEW_NS
from threadledger.processors.derivation.span_fields import MODEL_OPERATIONS
from threadledger.processors.derivation.thread_assignment import CALL, UNNAMED
from threadledger.processors.derivation.volumes import RECORD_COUNT
from threadledger.records.arrays import Array
from threadledger.records.batch import EMPTY_TRACE_ID
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import derived_rows, duplicate_calls

_MAX_TIME_RANGE_SPLITS = 64
_RESPONSE_KEY = ["tenant", "response_id"]
_HAS_RESPONSE_ID = pl.col("response_id") != ""
_IS_COMPARABLE = (pl.col("call_key") != 0) | pl.col("error")
_IS_CALL = pl.col("own_operation").is_in(MODEL_OPERATIONS) & (_IS_COMPARABLE | _HAS_RESPONSE_ID)
_HAS_NAMED_THREAD = ~pl.col("thread_source").is_in([UNNAMED, CALL])


class WorkingSet:
    """A set of threads with their rows. It includes every thread that shares a trace or a model call with one of them.

    Without a `cache`, all rows are read from ClickHouse, and the row counts in `threads` are not trusted.
    """

    def __init__(self, client: ClickHouseClient, call_scopes: set[tuple[str, str]], cache: ThreadCache | None) -> None:
        self.frames = EMPTY_FRAMES
        self._client, self._call_scopes, self._cache = client, call_scopes, cache
        self._visited_hashes: Array = np.empty(0, np.uint64)

    def add_affected_threads(self, fields: ExtractedFields, max_record_count: float = math.inf) -> None:
        """Add the threads that the new `fields` affect.

        Raise `WorkingSetTooLargeError` if those that they name or share a trace with exceed `max_record_count`.
        """
        frames = (fields.spans, fields.events)
        named_threads = [frame.select("tenant", thread_id="own_thread_id") for frame in frames]
        duplicate_threads = self.find_duplicate_call_threads(fields.spans)
        trace_threads = self._find_threads_by_trace(concat_frames([frame[TRACE_KEY] for frame in frames]))
        self.add_threads(concat_frames([*named_threads, *trace_threads]), max_record_count)
        if duplicate_threads:
            self.add_threads(concat_frames(duplicate_threads))

    def add_threads(self, threads: pl.DataFrame, max_record_count: float = math.inf) -> bool:
        """Add `threads` and, transitively, their linked threads. Return whether any stored thread was added."""
        has_grown = False
        while (loaded := self._load_threads(threads, math.inf if has_grown else max_record_count))["threads"].height:
            has_grown = True
            self.frames = {table: concat_frames([rows, loaded[table]]) for table, rows in self.frames.items()}
            threads = self._find_linked_threads(loaded["traces"][TRACE_KEY], loaded["spans"])
        return has_grown

    def add_derived_threads(self, derived: Frames) -> bool:
        """Add the threads that only the result of a derivation reveals, and return whether there were any.

        They are the threads in `derived`, and those with a duplicate of a call that is no longer in a named thread.
        """
        threads, stored_spans = [derived["threads"][THREAD_KEY]], self.frames["spans"]
        if stored_spans.height and len(self._call_scopes) > 1:
            previously_named_seqs = stored_spans["seq"].filter(stored_spans.select(_HAS_NAMED_THREAD).to_series())
            was_named = pl.col("seq").is_in(previously_named_seqs.implode())
            unnamed_calls = derived["spans"].filter(_IS_CALL, ~_HAS_NAMED_THREAD, was_named)
            threads += self.find_duplicate_call_threads(unnamed_calls)
        return self.add_threads(_stack_thread_keys(threads))

    def find_duplicate_call_threads(self, spans: pl.DataFrame) -> list[pl.DataFrame]:
        """Return the threads and volumes that may contain duplicates of the model calls in `spans`.

        Only another instrumentation scope can duplicate a call, so a tenant with one scope needs no query.
        """
        is_named = _HAS_NAMED_THREAD if "thread_source" in spans.columns else False  # new records have no thread yet
        calls = spans.select(*duplicate_calls.CALL_COLUMNS, is_named=is_named).filter(_IS_CALL)
        self._call_scopes |= set(calls["tenant", "scope"].unique().iter_rows())
        tenants = pl.Series([tenant for tenant, _ in self._call_scopes], dtype=pl.String)
        calls = calls.filter(pl.col("tenant").is_in(tenants.filter(tenants.is_duplicated()).implode()))
        if calls.is_empty():
            return []
        stored_calls = duplicate_calls.find_candidates(self._client, calls, _build_time_ranges(calls)).sort("end")
        calls = calls.with_columns(has_id=_HAS_RESPONSE_ID).sort("start")
        matches = []
        for (scope, is_group_named, has_id), group in calls.partition_by(
            "scope", "is_named", "has_id", as_dict=True
        ).items():
            candidates = stored_calls.filter(pl.col("scope") != scope)
            are_both_named = _HAS_NAMED_THREAD & is_group_named
            if has_id:
                matches += _find_same_responses(candidates.filter(~are_both_named | HAS_LONG_ID), group)
            # Without a common response id, two spans that both have an id, or both a named thread, are two calls.
            candidates = candidates.filter(_IS_COMPARABLE, ~(are_both_named | (_HAS_RESPONSE_ID & has_id)))
            key = ["tenant", "service", "call_key"]
            matches.append(_find_overlapping_calls(candidates, group.filter(_IS_COMPARABLE), key))
        return [rows[[*THREAD_KEY, "volume"]] for rows in matches]

    def _visit_keys(self, keys: pl.DataFrame) -> tuple[pl.DataFrame, Array]:
        """Mark `keys` as visited, and return the distinct ones that were not, with their hashes."""
        hashes = hash_rows(keys, keys.columns)
        indexes = pl.Series(hashes).arg_unique().to_numpy()
        indexes = indexes[~is_in(hashes[indexes], self._visited_hashes)]
        self._visited_hashes = np.concatenate([self._visited_hashes, new_hashes := hashes[indexes]])
        return keys[indexes], new_hashes

    def _load_threads(self, threads: pl.DataFrame, max_record_count: float) -> Frames:
        threads, hashes = self._visit_keys(threads[THREAD_KEY])
        results, is_miss = self._cache.get_thread_rows(hashes) if self._cache else ([], np.ones(len(hashes), bool))
        if (remaining_record_count := max_record_count - sum(map(count_records, results))) < 0:
            raise WorkingSetTooLargeError
        if (threads := threads.filter(is_miss).filter(pl.col("thread_id") != "")).height:
            threads, volume = derived_rows.read_open_volumes(self._client, threads)
            if threads.select(RECORD_COUNT.sum()).item() > remaining_record_count:
                raise WorkingSetTooLargeError
            results.append(derived_rows.load_thread_rows(self._client, threads, self._cache is not None, volume))
        return {
            table: concat_frames([rows, *(frames[table] for frames in results)]) for table, rows in EMPTY_FRAMES.items()
        }

    def _find_linked_threads(self, traces: pl.DataFrame, spans: pl.DataFrame) -> pl.DataFrame:
        return _stack_thread_keys([*self._find_threads_by_trace(traces), *self.find_duplicate_call_threads(spans)])

    def _find_threads_by_trace(self, traces: pl.DataFrame) -> list[pl.DataFrame]:
        traces, hashes = self._visit_keys(traces)
        threads, is_miss = self._cache.get_threads_by_trace(hashes) if self._cache else ([], np.ones(len(hashes), bool))
        if (traces := traces.filter(is_miss).filter(pl.col("trace_id") != EMPTY_TRACE_ID)).height:
            threads.append(derived_rows.find_threads_by_trace(self._client, traces))
        return threads


def _stack_thread_keys(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return concat_frames([frame[THREAD_KEY] for frame in (EMPTY_FRAMES["threads"], *frames)])


def _find_same_responses(candidates: pl.DataFrame, calls: pl.DataFrame) -> list[pl.DataFrame]:
    """Return the `candidates` that `is_same_response` may accept. A reused id alone must not link their threads."""
    if (candidates := candidates.join(calls, _RESPONSE_KEY, "semi", maintain_order="left")).is_empty():
        return []
    lacks_usage = pl.col("call_key") == 0
    uncached_tokens = pl.col("own_input_tokens") - pl.col("own_cached_input_tokens") - pl.col("own_cache_write_tokens")
    left, right = (pl.concat([rows, rows.with_columns(uncached_tokens)]) for rows in (candidates, calls))
    token_columns = ["own_input_tokens", "own_output_tokens"]
    return [
        left.join(right, [*_RESPONSE_KEY, *token_columns], "semi"),
        candidates.filter(lacks_usage),
        candidates.join(calls.filter(lacks_usage), _RESPONSE_KEY, "semi"),
        *(
            _find_overlapping_calls(candidates.filter(HAS_LONG_ID), calls, [*_RESPONSE_KEY, column])
            for column in token_columns
        ),
    ]


def _find_overlapping_calls(candidates: pl.DataFrame, calls: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """Return the `candidates` that overlap in time with one of `calls` with the same `key`, without a cross join."""
    intervals = calls.select(*key, call_start="start", max_call_end=pl.col("end").cum_max().over(key))
    joined = candidates.join_asof(intervals, left_on="end", right_on="call_start", by=key, check_sortedness=False)
    return joined.filter(pl.col("max_call_end") >= pl.col("start"))


def _build_time_ranges(calls: pl.DataFrame) -> list[tuple[int, int]]:
    """Return a few time ranges that cover `calls`, split at their largest gaps."""
    intervals = calls.select("start", end=pl.max_horizontal("start", "end")).sort("start")
    starts, ends = intervals["start"].to_numpy(), intervals["end"].cum_max().to_numpy()
    gaps = starts[1:] - ends[:-1]
    split_count = min(_MAX_TIME_RANGE_SPLITS, int((gaps > 2 * MAX_CLOCK_SKEW_NS).sum()))
    boundaries = [0, *(np.sort(np.argsort(gaps)[::-1][:split_count]) + 1), len(starts)]
    return [(int(starts[first]), int(ends[end - 1])) for first, end in itertools.pairwise(boundaries)]
