"""Installs the pages, their session middleware and their error handler."""

from fastapi import APIRouter, FastAPI
from starlette.exceptions import HTTPException

from threadledger.web import assets
from threadledger.web.page_route import handle_http_exception
from threadledger.web.sessions import SessionMiddleware, Sessions
from threadledger.web.views import (
    approvals,
    costs,
    findings,
    ledger,
    overview,
    policies,
    sign_in,
    spans,
    thread,
    threads,
)

router = APIRouter()
router.include_router(sign_in.api_router)
for _view in (overview, threads, thread, spans, approvals, costs, findings, policies, ledger, sign_in, assets):
    router.include_router(_view.router, include_in_schema=False)


def install_pages(app: FastAPI, sessions: Sessions) -> None:
    app.state.sessions = sessions
    app.include_router(router)
    app.add_middleware(SessionMiddleware, sessions=sessions)
    app.add_exception_handler(HTTPException, handle_http_exception)
