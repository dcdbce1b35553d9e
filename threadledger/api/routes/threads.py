"""Threads and their totals."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.concurrency import run_in_threadpool

from threadledger.api.authorization import TotalsReader
from threadledger.api.dependencies import ThreadId, ThreadServiceDep
from threadledger.services.models.pagination import Page
from threadledger.services.threads import Thread, ThreadQuery

router = APIRouter(prefix="/api/v1", tags=["Threads"])


@router.get("/threads")
def list_threads(
    service: ThreadServiceDep, caller: TotalsReader, query: Annotated[ThreadQuery, Query()]
) -> Page[Thread]:
    return service.list_threads(caller, query)


@router.get("/threads/{thread_id}")
async def get_thread(service: ThreadServiceDep, caller: TotalsReader, thread_id: ThreadId) -> Thread:
    # FastAPI dispatches a synchronous handler to the thread pool twice, and under load each dispatch waits for a core.
    return await run_in_threadpool(service.get_thread, caller, thread_id)
