"""Finds the spans that report the same model call or tool execution as another.

Frame operations select the few candidate duplicates, and only those are compared pairwise.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import polars as pl

from threadledger.processors.derivation import duplicate_rules as rules
from threadledger.processors.derivation.duplicate_rules import HAS_LONG_ID, CallObservation
from threadledger.processors.derivation.span_tree import SpanTree
from threadledger.processors.derivation.thread_assignment import UNNAMED
from threadledger.processors.dialects.base import EMBED
from threadledger.records.arrays import Array

MAX_COMPARISONS = 64  # per observation, on each side of its end time; bounds the run time to linear
_MAX_MATCHES = 4
_MAX_SHORT_ID_SPANS = 2  # per instrumentation and trace; a higher count means the server reuses the id
_GET_END = attrgetter("end")

MatchPredicate = Callable[[CallObservation, CallObservation], bool]
Distance = tuple[bool, bool, int, int]


class Bucket(NamedTuple):
    """The key of a list of unmatched observations. A list that cannot contain a match is skipped."""

    scopes: frozenset[str]
    has_thread: bool
    has_id: bool


class DuplicateGroup:
    """The spans of one call."""

    __slots__ = ("id", "rows", "scopes")

    def __init__(self, observation: CallObservation) -> None:
        self.rows, self.scopes, self.id = [observation.row], frozenset([observation.scope]), observation.id


def _get_distance(earlier: CallObservation, later: CallObservation) -> Distance:
    """Return a sort key for a match. Duplicates differ less in end time than in start time. Ties sort by start."""
    return earlier.id != later.id, earlier.has_failed != later.has_failed, abs(earlier.end - later.end), earlier.start


class Deduplicator:
    """Groups duplicate spans. `iter_groups` yields the rows of each call that has more than one span."""

    def __init__(self, spans: pl.DataFrame, tree: SpanTree) -> None:
        self._spans, self._tree = spans, tree
        self._group_by_row: dict[int, DuplicateGroup] = {}

    def iter_groups(self) -> Iterator[list[int]]:
        return (group.rows for group in dict.fromkeys(self._group_by_row.values()) if len(group.rows) > 1)

    def match_calls(self, calls: Array, enclosing: Array) -> None:
        self._match_nested(calls, enclosing, rules.wraps_call)
        self._match_same_scope_duplicates(calls)
        if not self._has_several_scopes(calls):
            return
        spans = self._select_candidates(
            calls, "response_id", "call_key", "thread_id", "thread_source", "service", "error"
        )
        identified = spans.filter(pl.col("response_id") != "")
        self._match_peers(identified, ["trace", "response_id"], rules.is_same_related_response)
        # Strongest evidence first. The working set loads the spans that the cross-thread keys match.
        is_named, thread = pl.col("thread_source") != UNNAMED, ["tenant", "thread_id"]
        if self._select_unmatched(identified, ["tenant", "response_id"], same_scope=False).height:
            self._match_peers(identified.filter(is_named), [*thread, "response_id"], rules.is_same_related_response)
            for key in (["tenant", "call_key", "response_id"], ["tenant", "response_id"]):
                self._match_peers(identified, key, rules.is_same_response, rules.MAX_CLOCK_SKEW_NS)
        comparable = spans.filter((pl.col("call_key") != 0) | pl.col("error"))
        if self._select_unmatched(comparable, ["tenant", "call_key"], same_scope=False).height:
            self._match_peers(comparable, ["trace", "call_key"], rules.is_same_call)
            self._match_peers(comparable.filter(is_named), [*thread, "call_key"], rules.is_same_call)
            self._match_peers(comparable, ["tenant", "service", "call_key"], rules.is_same_call)
        self._match_peers(spans, ["trace"], rules.is_same_call)

    def match_tools(self, tools: Array, enclosing: Array) -> None:
        self._match_nested(tools, enclosing, rules.wraps_tool)
        if not self._has_several_scopes(tools):
            return
        spans = self._select_candidates(tools, "thread_id", "tool", "tool_call_id")
        if self._select_unmatched(spans, key := ["tenant", "thread_id", "tool"], same_scope=False).height:
            self._match_peers(
                spans.filter(pl.col("tool_call_id") != ""), [*key, "tool_call_id"], rules.is_same_execution
            )
            self._match_peers(spans, key, rules.is_same_execution)

    def _has_several_scopes(self, mask: Array) -> bool:
        scopes = self._spans["scope"]
        return bool(mask.any() and (scopes != scopes[int(mask.argmax())]).to_numpy()[mask].any())

    def _match_same_scope_duplicates(self, calls: Array) -> None:
        """Merge one instrumentation's spans for one response, as when its handler is registered twice."""
        response_ids = self._spans["response_id"]
        identified = calls & (response_ids != "").to_numpy()
        if (hashes := response_ids.filter(identified).hash()).n_unique() == len(hashes):
            return
        key = ["trace", "scope", "response_id"]
        spans = self._select_candidates(identified, "response_id", "own_input_tokens", "own_output_tokens")
        has_usage = (pl.col("own_input_tokens") > 0) | (pl.col("own_output_tokens") > 0)
        is_constant_id = ~HAS_LONG_ID & (has_usage.sum().over(key) > _MAX_SHORT_ID_SPANS)
        self._match_peers(spans.filter(~is_constant_id), key, rules.is_same_scope_duplicate, same_scope=True)

    def _select_candidates(self, mask: Array, *columns: str) -> pl.DataFrame:
        spans = self._spans["tenant", "scope", *columns].with_row_index("row")
        return spans.with_columns(trace=pl.Series(self._tree.trace)).filter(pl.Series(mask))

    def _match_nested(self, mask: Array, enclosing: Array, wraps: MatchPredicate) -> None:
        """Merge each span with at most one of its direct children. The others are retries or separate calls."""
        inner = np.flatnonzero(mask & (enclosing >= 0) & mask[enclosing])
        if not len(inner):
            return
        observations = {
            observation.row: observation
            for observation in self._build_observations(np.union1d(inner, enclosing[inner]))
        }
        outer_by_inner = dict(zip(inner.tolist(), enclosing[inner].tolist(), strict=True))
        best: dict[int, CallObservation] = {}
        for observation in observations.values():
            outer = observations.get(outer_by_inner.get(observation.row, -1))
            if outer and wraps(outer, observation) and not (outer.id and observation.id and outer.id != observation.id):
                previous_best = best.get(outer.row)
                if not previous_best or _get_nested_rank(outer, observation) < _get_nested_rank(outer, previous_best):
                    best[outer.row] = observation
        for row, observation in best.items():
            self._merge_groups(observations[row], observation)

    def _match_peers(
        self,
        spans: pl.DataFrame,
        key: list[str],
        is_match: MatchPredicate,
        max_skew_ns: int = 0,
        same_scope: bool = False,
    ) -> None:
        """Merge each span with the closest earlier span that has the same `key` and satisfies `is_match`.

        Unless `same_scope` is set, a group has at most one span from each instrumentation.
        """
        if not (spans := self._select_unmatched(spans, key, same_scope)).height:
            return
        key_by_row = dict(spans.iter_rows())
        is_across_threads = "trace" not in key and "thread_id" not in key
        is_by_id = key[-1] in ("response_id", "tool_call_id")
        buckets_by_key: dict[int, dict[Bucket, list[CallObservation]]] = {}
        for observation in self._build_observations(spans["row"].to_numpy()):
            buckets = buckets_by_key.setdefault(key_by_row[observation.row], {})
            group = self._get_group(observation)
            matches: list[tuple[Distance, list[CallObservation], int]] = []
            skips_threads = is_across_threads and observation.thread and not (is_by_id and observation.has_long_id)
            skips_ids = is_across_threads and observation.id and not is_by_id
            for bucket, earlier in islice(reversed(buckets.items()), MAX_COMPARISONS):
                is_skipped = (skips_threads and bucket.has_thread) or (skips_ids and bucket.has_id)
                if not is_skipped and (same_scope or bucket.scopes.isdisjoint(group.scopes)):
                    matches += self._find_matches(observation, earlier, is_match, max_skew_ns, same_scope)
            if matches:
                _, earlier, index = min(matches, key=lambda match: match[0])
                self._merge_groups(earlier.pop(index), observation)
            bucket = Bucket(self._group_by_row[observation.row].scopes, bool(observation.thread), bool(observation.id))
            insort(buckets.setdefault(bucket, []), observation, key=_GET_END)

    def _select_unmatched(self, spans: pl.DataFrame, key: list[str], same_scope: bool) -> pl.DataFrame:
        """Return the rows whose `key` has spans that can still be merged, each with the first row of that key."""
        if len(spans) < 2 or not (same_scope or (spans["scope"] != spans["scope"][0]).any()):
            return spans.clear()
        # Ids are almost always unique, and hashes show that faster than the text.
        if spans[key[-1]].hash().n_unique() == len(spans):
            return spans.clear()
        # Skip keys whose spans are all in one group, or in groups with the same instrumentations.
        rows, kind = spans["row"].to_numpy(), np.zeros(len(self._spans), np.int64)
        kind[rows] = rows if same_scope else spans["scope"].rank("dense").to_numpy()
        numbers: dict[object, int] = {}
        groups = self._group_by_row.values()
        kind[list(self._group_by_row)] = [
            ~numbers.setdefault(group if same_scope else group.scopes, len(numbers)) for group in groups
        ]
        spans = spans.select("row", first=pl.col("row").first().over(key))
        first = spans["first"].to_numpy()
        is_different = kind[rows] != kind[first]
        mixed_keys = first[is_different]
        return spans.filter(pl.Series(np.isin(first, mixed_keys)))

    def _find_matches(
        self,
        observation: CallObservation,
        earlier: list[CallObservation],
        is_match: MatchPredicate,
        max_skew_ns: int,
        same_scope: bool,
    ) -> Iterator[tuple[Distance, list[CallObservation], int]]:
        """Yield the matches in `earlier` (sorted by end) that end nearest to `observation`. Evict expired entries."""
        del earlier[: bisect_left(earlier, observation.start - max_skew_ns, key=_GET_END)]
        group, middle = self._get_group(observation), bisect_left(earlier, observation.end, key=_GET_END)
        for indices in (range(middle, len(earlier)), range(middle - 1, -1, -1)):
            match_count = 0
            for index in indices[:MAX_COMPARISONS]:
                other = earlier[index]
                other_group = self._get_group(other)
                is_mergeable = group is not other_group and (same_scope or group.scopes.isdisjoint(other_group.scopes))
                if is_mergeable and not _has_id_conflict(group, other_group) and is_match(other, observation):
                    yield _get_distance(other, observation), earlier, index
                    if (match_count := match_count + 1) == _MAX_MATCHES:
                        break

    def _get_group(self, observation: CallObservation) -> DuplicateGroup:
        return self._group_by_row.get(observation.row) or self._group_by_row.setdefault(
            observation.row, DuplicateGroup(observation)
        )

    def _merge_groups(self, a: CallObservation, b: CallObservation) -> None:
        small, large = self._get_group(a), self._get_group(b)
        if len(small.rows) > len(large.rows):
            small, large = large, small
        if small is not large and not _has_id_conflict(small, large):
            large.rows += small.rows
            large.scopes |= small.scopes
            large.id = large.id or small.id
            self._group_by_row.update(dict.fromkeys(small.rows, large))

    def _build_observations(self, rows: Array) -> list[CallObservation]:
        """Return the observations of `rows`, outermost first, independent of the frame's row order."""
        spans = self._spans[_OBSERVATION_COLUMNS][rows].with_columns(
            row=pl.Series(rows), trace=pl.Series(self._tree.trace[rows])
        )
        spans = spans.sort("start", "end", "trace_id", "span_id", descending=[False, True, False, False])
        return list(map(CallObservation._make, spans.select(**_OBSERVATION_FIELDS).iter_rows()))


_SPAN_KIND_SERVER = 2
_OBSERVATION_FIELDS = {
    **{name: pl.col(name) for name in ("row", "start", "end", "trace", "scope", "service", "process_key")},
    "thread": pl.when(pl.col("thread_source") == UNNAMED).then(pl.lit("")).otherwise("thread_id"),
    "id": pl.col("response_id") + pl.col("tool_call_id"),
    "has_long_id": HAS_LONG_ID,
    **{name: pl.col(name) for name in ("tool", "request_model", "response_model")},
    "is_embedding": pl.col("own_operation") == EMBED,
    "input_tokens": pl.col("own_input_tokens"),
    "uncached_input_tokens": pl.col("own_input_tokens")
    - pl.col("own_cached_input_tokens")
    - pl.col("own_cache_write_tokens"),
    "output_tokens": pl.col("own_output_tokens"),
    "has_failed": pl.col("error"),
    "is_remote": (pl.col("span_kind") == _SPAN_KIND_SERVER) | pl.col("name").str.contains("tools/call", literal=True),
}
_OBSERVATION_COLUMNS = sorted(
    {"trace_id", "span_id", *(name for field in _OBSERVATION_FIELDS.values() for name in field.meta.root_names())}
    - {"row", "trace"}
)


def _get_nested_rank(outer: CallObservation, inner: CallObservation) -> tuple[object, ...]:
    return (outer.input_tokens, outer.output_tokens) != (inner.input_tokens, inner.output_tokens), *_get_distance(
        outer, inner
    )


def _has_id_conflict(a: DuplicateGroup, b: DuplicateGroup) -> bool:
    """Return whether `a` and `b` have different ids, which always means two calls."""
    return bool(a.id and b.id and a.id != b.id)
