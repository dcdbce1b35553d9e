"""Loads the thread or the span that a request names, for the services that read content."""

import time
from collections.abc import Callable
from datetime import datetime

from threadledger.errors import NotFoundError
from threadledger.pipeline.pipeline import Pipeline
from threadledger.processors.content.evaluations import Evaluation, parse_evaluation
from threadledger.processors.content.timeline import Timeline, TimelineSpan
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import evaluations, provenance
from threadledger.storage.queries.provenance import ThreadReader

type ErasureTimeLookup = Callable[[str, str], datetime | None]
"""Takes a tenant and a thread id, and returns when the thread was erased."""

MAX_THREAD_EVALUATIONS = 10_000

_ATTEMPT_DELAYS_SECONDS = (0, 0, 0.1, 0.4)  # the materializer writes its tables one after another


class ThreadNotFoundError(NotFoundError):
    def __init__(self, thread_id: str) -> None:
        super().__init__(f"there is no thread {thread_id!r}")


def open_thread(client: ClickHouseClient, tenant: str, thread_id: str) -> ThreadReader:
    if thread := provenance.find_thread(client, tenant, thread_id):
        return thread
    raise ThreadNotFoundError(thread_id)


def list_thread_evaluations(thread: ThreadReader) -> list[Evaluation]:
    """Return the latest `MAX_THREAD_EVALUATIONS` evaluations of `thread`, oldest first."""
    evaluation_filter = evaluations.EvaluationFilter(tenant=thread.tenant, thread=thread)
    rows = evaluations.list_evaluations(thread.client, evaluation_filter, None, MAX_THREAD_EVALUATIONS)
    return [parse_evaluation(row) for row in reversed(rows)]


class SpanLoader:
    """Locates a span and retries if it moves: a late root span can change its thread between any two queries."""

    def __init__(self, client: ClickHouseClient, pipeline: Pipeline) -> None:
        self._client = client
        self._pipeline = pipeline

    def read_span[Result](
        self,
        tenant: str,
        trace_id: str,
        span_id: str,
        read: Callable[[ThreadReader, Timeline, TimelineSpan], Result | None],
    ) -> Result:
        """Return the result of `read`, which must return None if the span is no longer in the thread."""
        key = trace_id.lower(), span_id.lower()
        for attempt, delay_seconds in enumerate(_ATTEMPT_DELAYS_SECONDS):
            time.sleep(delay_seconds)
            is_idle = not self._pipeline.backlog
            if loaded := provenance.load_span_timeline(self._client, tenant, *key):
                thread, timeline = loaded
                if (span := timeline.find_span(*key)) and (result := read(thread, timeline, span)):
                    return result
            if attempt and is_idle:
                break
        raise NotFoundError(f"there is no span {span_id} in trace {trace_id}")
