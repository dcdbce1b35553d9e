"""Presents a thread as a conversation, and lists evaluations."""

from datetime import datetime
from operator import itemgetter

from pydantic import BaseModel, Field

from threadledger.governance.auth.identity import Identity
from threadledger.processors.content.evaluations import Evaluation, parse_evaluation
from threadledger.processors.content.timeline import TimelineSpan
from threadledger.processors.content.transcript import Turn, build_turns
from threadledger.services.models.pagination import Page, UInt63, decode_cursor, encode_cursor, paginate_rows
from threadledger.services.thread_access import ErasureTimeLookup, list_thread_evaluations, open_thread
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import evaluations
from threadledger.storage.queries.provenance import ThreadReader

_STEP_BATCH_SIZE = 100


class TranscriptQuery(BaseModel):
    limit: int = Field(default=100, ge=1, le=5000, description="Model calls and tool executions per page")
    cursor: str | None = None
    offset: int = Field(default=0, description="Without a cursor: the index of the first step; negative from the end")


class Transcript(Page[Turn]):
    thread_id: str
    steps: int = Field(description="Model calls and tool executions in the entire thread")
    first_step: int = Field(description="How many steps precede this page")
    erased: datetime | None = Field(default=None, description="When the thread's content and identifiers were erased")


class EvaluationQuery(BaseModel):
    thread_id: str | None = None
    name: str | None = None
    label: str | None = None
    limit: int = Field(default=100, ge=1, le=1000)
    cursor: str | None = None


class TranscriptReader:
    """The steps of one thread in reading order. Their content is loaded one page at a time."""

    def __init__(self, thread: ThreadReader, erasure_time: datetime | None) -> None:
        self._thread = thread
        self._erasure_time = erasure_time
        self._timeline = thread.load_timeline()
        self._steps = self._timeline.list_steps()

    @property
    def step_spans(self) -> list[TimelineSpan]:
        return [span for span, _ in self._steps]

    def get_abandoned_checkpoint_ids(self) -> set[str]:
        return {row["checkpoint_id"] for row in self._thread.list_checkpoints() if row["abandoned"]}

    def read_page(self, query: TranscriptQuery) -> Transcript:
        start = self._find_start_index(query)
        page_steps = self._steps[start : start + query.limit]
        page_turns: list[Turn] = []
        for index in range(0, len(page_steps), _STEP_BATCH_SIZE):
            self._timeline.clear_cache()
            page_turns += build_turns(self._timeline, page_steps[index : index + _STEP_BATCH_SIZE])
        self._attach_evaluations(page_turns)
        end = start + len(page_steps)
        return Transcript(
            thread_id=self._thread.thread_id,
            items=page_turns,
            steps=len(self._steps),
            first_step=start,
            next_cursor=encode_cursor(*page_steps[-1][0].key, end) if end < len(self._steps) else None,
            erased=self._erasure_time,
        )

    def _find_start_index(self, query: TranscriptQuery) -> int:
        if not (after := decode_cursor(query.cursor, tuple[str, str, UInt63])):
            return slice(query.offset, None).indices(len(self._steps))[0]
        # Locate the cursor by its span, so that a late span earlier in the thread does not cause a duplicate turn.
        last_span, fallback_index = self._timeline.find_span(*after[:2]), min(after[2], len(self._steps))
        return next((index + 1 for index, span in enumerate(self.step_spans) if span is last_span), fallback_index)

    def _attach_evaluations(self, page_turns: list[Turn]) -> None:
        last_turn_by_span = {(turn.trace_id, turn.span_id): turn for turn in page_turns}
        for result in list_thread_evaluations(self._thread):
            span = self._timeline.find_span(result.trace_id, result.span_id)
            if span and (turn := last_turn_by_span.get(self._timeline.find_transcript_span(span).key)):
                turn.evaluations.append(result)


class TranscriptService:
    def __init__(self, client: ClickHouseClient, get_erasure_time: ErasureTimeLookup) -> None:
        self._client = client
        self._get_erasure_time = get_erasure_time

    def open_transcript(self, caller: Identity, thread_id: str) -> TranscriptReader:
        thread = open_thread(self._client, caller.tenant, thread_id)
        return TranscriptReader(thread, self._get_erasure_time(caller.tenant, thread_id))

    def get_transcript(self, caller: Identity, thread_id: str, query: TranscriptQuery) -> Transcript:
        return self.open_transcript(caller, thread_id).read_page(query)

    def list_evaluations(self, caller: Identity, query: EvaluationQuery) -> Page[Evaluation]:
        """Return one page of evaluations, newest first."""
        thread = None if query.thread_id is None else open_thread(self._client, caller.tenant, query.thread_id)
        evaluation_filter = evaluations.EvaluationFilter(
            tenant=caller.tenant, thread=thread, name=query.name, label=query.label
        )
        after = decode_cursor(query.cursor, tuple[UInt63, str, UInt63, UInt63])
        rows = evaluations.list_evaluations(self._client, evaluation_filter, after, query.limit + 1)
        rows, cursor = paginate_rows(rows, query.limit, itemgetter(*evaluations.SORT_COLUMNS))
        return Page[Evaluation](items=list(map(parse_evaluation, rows)), next_cursor=cursor)
