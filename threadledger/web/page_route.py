"""The route class of the pages, which converts errors into error pages and sign-in redirects."""

import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from threadledger.api.dependencies import get_components
from threadledger.errors import BadInput, ThreadledgerError, TooLargeError, UnauthenticatedError
from threadledger.governance.auth.identity import Identity
from threadledger.web import urls
from threadledger.web.rendering import build_redirect, render_page
from threadledger.web.sessions import StaleFormError, generate_token, get_sessions

MAX_FORM_BYTES = 4 * 2**20


def format_validation_error(error: ValidationError | RequestValidationError) -> str:
    first_error = error.errors()[0]
    field_names = [part for part in first_error["loc"] if isinstance(part, str)]
    return ": ".join([*field_names[-1:], first_error["msg"].removeprefix("Value error, ")])


def _accepts_html(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")


def _render_error_page(request: Request, status: int, message: str) -> Response:
    caller: Identity | None = getattr(request.state, "identity", None)
    if not caller:
        with contextlib.suppress(ThreadledgerError):
            caller = get_components(request).authenticator.identify(request.headers.get("authorization"))
    return render_page(request, "error", caller, status, status=status, message=message)


async def handle_http_exception(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if not _accepts_html(request) or request.scope["path"].startswith(("/api/", "/v1/")):
        return await http_exception_handler(request, error)
    message = "there is no page at this URL" if error.status_code == 404 else error.detail
    return await run_in_threadpool(_render_error_page, request, error.status_code, message)


def _check_form_size(request: Request) -> None:
    """Reject a large body from its headers, because a form is parsed before its caller is authenticated."""
    if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > MAX_FORM_BYTES:
        raise TooLargeError(f"a form must have a Content-Length of at most {MAX_FORM_BYTES // 2**20} MiB")


async def _save_vote_draft(request: Request, response: Response) -> bool:
    """Save the form of `request` as a draft of the browser that receives `response`. Return False if it is no vote."""
    if request.method != "POST" or "decision" not in (form := await request.form()):
        return False
    sessions = get_sessions(request)
    session_id = sessions.get_session_id(request) or generate_token()
    sessions.drafts.save_form(session_id, request.scope["path"], {name: str(value) for name, value in form.items()})
    sessions.set_cookie(response, session_id)
    return True


async def _build_error_response(request: Request, error: ThreadledgerError) -> Response:
    current_url = urls.build_current_url(request)
    if isinstance(error, UnauthenticatedError):
        response = build_redirect(urls.build_url("/sign-in", next=current_url if current_url != "/" else None))
        await _save_vote_draft(request, response)
        return response
    # A sign-in from another tab replaces the cookie. `RequestGuardMiddleware` has already rejected foreign origins.
    if isinstance(error, StaleFormError) and "origin" in request.headers:
        response = build_redirect(current_url)
        if await _save_vote_draft(request, response):
            return response
    return await run_in_threadpool(_render_error_page, request, error.status, str(error))


class _PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        call_view = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            # A form also submits its empty fields, which mean "no filter".
            pairs = request.scope["query_string"].split(b"&")
            request.scope["query_string"] = b"&".join(pair for pair in pairs if pair.partition(b"=")[2])
            request = Request(request.scope, request.receive)
            try:
                _check_form_size(request)
                return await call_view(request)
            except (RequestValidationError, ValidationError) as validation_error:
                error: ThreadledgerError = BadInput(format_validation_error(validation_error))
            except ThreadledgerError as application_error:
                error = application_error
            if not _accepts_html(request):
                raise error
            return await _build_error_response(request, error)

        return handle_request


def create_page_router() -> APIRouter:
    return APIRouter(route_class=_PageRoute)
