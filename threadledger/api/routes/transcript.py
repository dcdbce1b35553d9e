"""A thread as a conversation, and evaluations."""

from typing import Annotated

from fastapi import APIRouter, Query

from threadledger.api.authorization import ContentReader
from threadledger.api.dependencies import ThreadId, TranscriptServiceDep
from threadledger.processors.content.evaluations import Evaluation
from threadledger.services.models.pagination import Page
from threadledger.services.transcripts import EvaluationQuery, Transcript, TranscriptQuery

router = APIRouter(prefix="/api/v1", tags=["Content"])


@router.get("/threads/{thread_id}/transcript")
def get_transcript(
    service: TranscriptServiceDep,
    caller: ContentReader,
    thread_id: ThreadId,
    query: Annotated[TranscriptQuery, Query()],
) -> Transcript:
    """Return the turns in order, without the history that every model call repeats."""
    return service.get_transcript(caller, thread_id, query)


@router.get("/evaluations")
def list_evaluations(
    service: TranscriptServiceDep, caller: ContentReader, query: Annotated[EvaluationQuery, Query()]
) -> Page[Evaluation]:
    """List the results of `gen_ai.evaluation.result` events, newest first."""
    return service.list_evaluations(caller, query)
