"""Predicates that decide whether two spans report the same model call or tool execution."""

from typing import NamedTuple

import polars as pl

MILLISECOND_NS = 10**6
MAX_CLOCK_SKEW_NS = 300_000 * MILLISECOND_NS  # maximum clock skew between two services that report one response
MAX_TOLERANCE_NS = 50 * MILLISECOND_NS
_BASE_GAP_NS = 5 * MILLISECOND_NS
_GAP_PER_USAGE_VALUE_NS = MILLISECOND_NS // 10
_START_GAP_FACTOR = 3  # building a request takes longer than returning its response

MIN_RANDOM_ID_BYTES = 20
HAS_LONG_ID = pl.col("response_id").str.len_bytes() >= MIN_RANDOM_ID_BYTES
"""Providers' random ids have at least 20 characters. Shorter ones, such as `chatcmpl-417`, collide."""


class CallObservation(NamedTuple):
    row: int
    start: int
    end: int
    trace: int
    scope: str
    service: str
    process_key: int  # 0 if the resource identifies no process
    thread: str  # '' if the trace names none
    id: str  # of the response or the tool call
    has_long_id: bool
    tool: str
    request_model: str
    response_model: str
    is_embedding: bool
    input_tokens: int
    uncached_input_tokens: int
    output_tokens: int
    has_failed: bool
    is_remote: bool

    @property
    def has_usage(self) -> bool:
        return bool(self.input_tokens or self.output_tokens)

    @property
    def duration(self) -> int:
        return self.end - self.start


def _is_related(a: CallObservation, b: CallObservation) -> bool:
    return a.trace == b.trace or bool(a.thread and a.thread == b.thread)


def _is_nested(a: CallObservation, b: CallObservation) -> bool:
    """Return whether the longer of `a` and `b` contains the other.

    Two callback handlers start and end their spans sequentially, so related spans have a tolerance of up to
    `MAX_TOLERANCE_NS`. Other spans have only 1 ms, the precision of a JavaScript start time.
    """
    if a.duration < b.duration:
        a, b = b, a
    tolerance_ns = 0 if a.start % MILLISECOND_NS and b.start % MILLISECOND_NS else MILLISECOND_NS
    if _is_related(a, b) or (a.id and a.id == b.id):
        tolerance_ns = min(MAX_TOLERANCE_NS, b.duration // 10) + MILLISECOND_NS
    return a.start - tolerance_ns <= b.start <= a.end and a.start <= b.end <= a.end + tolerance_ns


def _is_within_gap(a: CallObservation, b: CallObservation, extra_gap_ns: int) -> bool:
    max_gap = _BASE_GAP_NS + extra_gap_ns
    return abs(a.end - b.end) <= max_gap and abs(a.start - b.start) <= _START_GAP_FACTOR * max_gap


def _has_similar_times(a: CallObservation, b: CallObservation) -> bool:
    return _is_within_gap(a, b, max(a.duration, b.duration) // 10)


def _has_compatible_usage(a: CallObservation, b: CallObservation) -> bool:
    """Return whether one count is equal or usage is missing. Clients differ on including cache and reasoning."""
    return (
        not (a.has_usage and b.has_usage)
        or 0 < a.input_tokens == b.input_tokens
        or 0 < a.output_tokens == b.output_tokens
    )


def _has_equal_usage(a: CallObservation, b: CallObservation) -> bool:
    """Return whether both token counts are equal, with or without cached tokens."""
    return (
        a.has_usage
        and a.output_tokens == b.output_tokens
        and (a.input_tokens in (b.input_tokens, b.uncached_input_tokens) or b.input_tokens == a.uncached_input_tokens)
    )


def _has_compatible_model(a: CallObservation, b: CallObservation) -> bool:
    """Return whether the models match, ignoring a gateway's prefix and a snapshot's date suffix."""
    left, right = (
        [model.rpartition("/")[2] for model in (observation.request_model, observation.response_model) if model]
        for observation in (a, b)
    )
    return not (left and right) or any(
        left_name == right_name or left_name.startswith(f"{right_name}-2") or right_name.startswith(f"{left_name}-2")
        for left_name in left
        for right_name in right
    )


def _has_compatible_thread(a: CallObservation, b: CallObservation) -> bool:
    return a.thread == b.thread or not (a.thread and b.thread)


def _has_compatible_process(a: CallObservation, b: CallObservation) -> bool:
    return a.service == b.service and (a.process_key == b.process_key or not (a.process_key and b.process_key))


def wraps_call(outer: CallObservation, inner: CallObservation) -> bool:
    if outer.id and outer.id == inner.id:
        return True
    if outer.is_embedding != inner.is_embedding or (inner.has_failed and not outer.has_failed and not inner.has_usage):
        return False
    return _has_compatible_usage(outer, inner)


def wraps_tool(outer: CallObservation, inner: CallObservation) -> bool:
    """Return whether `outer` and `inner` are one tool execution.

    A client may prefix the tool name with its server's name. Within one instrumentation, nesting is recursion.
    """
    is_independent = outer.scope != inner.scope or inner.is_remote or bool(outer.id and outer.id == inner.id)
    return is_independent and (outer.tool == inner.tool or (inner.is_remote and outer.tool.endswith(inner.tool)))


def is_same_scope_duplicate(a: CallObservation, b: CallObservation) -> bool:
    """Compare spans with the same response id, trace and scope. Parallel calls with a constant id must not match."""
    if not (_is_nested(a, b) and _has_compatible_thread(a, b)):
        return False
    if not (a.has_usage and b.has_usage):
        return True
    has_conflict = any(
        left_count and right_count and left_count != right_count
        for left_count, right_count in ((a.input_tokens, b.input_tokens), (a.output_tokens, b.output_tokens))
    )
    return not has_conflict and _has_similar_times(a, b)


def is_same_related_response(a: CallObservation, b: CallObservation) -> bool:
    """Compare spans with the same response id and trace or thread. Servers reuse ids, so the id is insufficient."""
    return _is_nested(a, b) and (_has_compatible_usage(a, b) or (a.has_long_id and _has_similar_times(a, b)))


def is_same_response(a: CallObservation, b: CallObservation) -> bool:
    """Compare spans with the same response id, from any services. A gateway may rename the model and the thread."""
    if a.is_embedding != b.is_embedding or not (a.has_long_id or _has_compatible_thread(a, b)):
        return False
    is_nested, lacks_usage = _is_nested(a, b), not (a.has_usage and b.has_usage)
    if _has_equal_usage(a, b):
        return is_nested or (_is_skewed(a, b) and (a.has_long_id or _has_compatible_model(a, b)))
    if lacks_usage and a.has_long_id and is_nested:
        return True
    if not (_has_compatible_model(a, b) and _has_compatible_thread(a, b) and _has_compatible_usage(a, b)):
        return False
    if is_nested:
        return (lacks_usage or a.has_long_id) and _has_similar_times(a, b)
    return lacks_usage and a.has_long_id and _is_skewed(a, b)


def _is_skewed(a: CallObservation, b: CallObservation) -> bool:
    """Return whether clock skew between two services explains the timestamps. Skew does not change a duration."""
    is_one_service = a.service == b.service and a.service != "" and not a.service.startswith("unknown_service")
    max_difference = 2 * MAX_TOLERANCE_NS + max(a.duration, b.duration) // 4
    return (
        not is_one_service
        and abs(a.start - b.start) <= MAX_CLOCK_SKEW_NS
        and abs(a.duration - b.duration) <= max_difference
    )


def is_same_call(a: CallObservation, b: CallObservation) -> bool:
    """Compare spans with no common response id.

    Without a common trace or thread they must come from one process. The smaller the counts, the more often they are
    equal by chance, so the permitted gap between the spans' times is proportional to their product.
    """
    if a.is_embedding != b.is_embedding or a.has_failed != b.has_failed or not _is_nested(a, b):
        return False
    lacks_usage = not (a.has_usage and b.has_usage)
    if not ((lacks_usage or _has_equal_usage(a, b)) and _has_compatible_thread(a, b) and _has_compatible_model(a, b)):
        return False
    if _is_related(a, b):
        return True
    if not _has_compatible_process(a, b):
        return False
    if lacks_usage:
        return _has_similar_times(a, b)
    return _is_within_gap(a, b, _GAP_PER_USAGE_VALUE_NS * max(a.input_tokens, 1) * max(a.output_tokens, 1))


def is_same_execution(a: CallObservation, b: CallObservation) -> bool:
    return _is_nested(a, b) and (a.trace == b.trace or bool(a.id and b.id))
