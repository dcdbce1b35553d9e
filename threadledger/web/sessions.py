"""Browser sessions. A session's credential is validated again on every request, so revoking a key ends it."""

import contextlib
import hmac
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastapi import Depends, Form, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Receive, Scope, Send

from threadledger.errors import ForbiddenError, UnauthenticatedError, UnavailableError
from threadledger.governance.auth.authenticator import Authenticator
from threadledger.governance.auth.identity import Identity
from threadledger.web.drafts import DraftStore

SESSION_TTL_SECONDS = 12 * 3600
MAX_TOKENS_PER_CREDENTIAL = 100

IdentityResolver = Callable[[], Identity]
"""Validates a credential and returns its current identity, or raises `UnauthenticatedError`."""


def generate_token() -> str:
    return secrets.token_urlsafe(32)


@dataclass(frozen=True)
class _TokenEntry:
    resolve_identity: IdentityResolver
    credential: str
    expires_at: float


class TokenStore:
    """Maps random tokens to credentials, in memory. A credential with too many tokens loses its oldest ones."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[str, _TokenEntry] = {}

    def issue_token(self, resolve_identity: IdentityResolver, ttl_seconds: float) -> str:
        new_token, now = generate_token(), time.time()
        new_entry = _TokenEntry(resolve_identity, resolve_identity().credential, now + ttl_seconds)
        with self._lock:
            entries = {token: entry for token, entry in self._entries.items() if entry.expires_at > now}
            entries[new_token] = new_entry
            credential_tokens = [token for token, entry in entries.items() if entry.credential == new_entry.credential]
            for token in credential_tokens[:-MAX_TOKENS_PER_CREDENTIAL]:
                del entries[token]
            self._entries = entries
        return new_token

    def find_resolver(self, token: str) -> IdentityResolver | None:
        entry = self._entries.get(token)
        return entry.resolve_identity if entry and entry.expires_at > time.time() else None

    def pop_resolver(self, token: str) -> IdentityResolver | None:
        with self._lock:
            resolve_identity = self.find_resolver(token)
            self._entries.pop(token, None)
        return resolve_identity


class Sessions:
    """A browser gets a session id before sign-in, to which CSRF tokens are bound, and a new one at sign-in."""

    def __init__(self, authenticator: Authenticator, log_id: str, *, is_https: bool) -> None:
        self._authenticator, self._is_https = authenticator, is_https
        self._secret = secrets.token_bytes(32)
        # Cookies are not isolated by port, so the name includes `log_id`.
        self._cookie_name = f"{'__Host-' if is_https else ''}threadledger-{log_id}"
        self.session_tokens, self.link_tokens = TokenStore(), TokenStore()
        self.drafts = DraftStore()

    def build_resolver(self, authorization: str) -> IdentityResolver:
        return partial(self._authenticator.identify, authorization)

    def get_session_id(self, request: Request) -> str:
        return request.cookies.get(self._cookie_name, "")

    def derive_secret(self, session_id: str, purpose: str) -> str:
        """Return an HMAC of `purpose` and `session_id` that only this server can compute."""
        return hmac.new(self._secret, f"{purpose}\n{session_id}".encode(errors="replace"), "sha256").hexdigest()

    def derive_csrf_token(self, session_id: str) -> str:
        return self.derive_secret(session_id, "form")

    def set_cookie(self, response: Response, session_id: str) -> Response:
        response.set_cookie(self._cookie_name, session_id, httponly=True, samesite="lax", secure=self._is_https)
        return response

    def start_session(self, request: Request, response: Response, resolve_identity: IdentityResolver) -> Response:
        old_session_id = self.get_session_id(request)
        self.session_tokens.pop_resolver(old_session_id)
        session_id = self.session_tokens.issue_token(resolve_identity, SESSION_TTL_SECONDS)
        self.drafts.transfer_forms(old_session_id, session_id)
        return self.set_cookie(response, session_id)

    def end_session(self, request: Request, response: Response) -> Response:
        self.session_tokens.pop_resolver(self.get_session_id(request))
        return self.set_cookie(response, generate_token())


def get_sessions(request: Request) -> Sessions:
    sessions: Sessions = request.app.state.sessions
    return sessions


SessionsDep = Annotated[Sessions, Depends(get_sessions)]


class StaleFormError(ForbiddenError):
    """The CSRF token of a form does not match the browser's current cookie."""


def _check_csrf_token(request: Request, sessions: SessionsDep, csrf: Annotated[str, Form()] = "") -> None:
    session_id = sessions.get_session_id(request)
    expected = sessions.derive_csrf_token(session_id).encode()
    if not session_id or not hmac.compare_digest(csrf.encode(errors="replace"), expected):
        raise StaleFormError("the form's CSRF token is outdated or invalid; reload the page with cookies enabled")


CSRF_CHECK = Depends(_check_csrf_token)


class SessionMiddleware:
    """Sets `request.state.identity` from the cookie. The API accepts it only for GET, so no write can be forged."""

    def __init__(self, app: ASGIApp, sessions: Sessions) -> None:
        self._app, self._sessions = app, sessions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and _accepts_cookie(scope["method"], scope["path"]):
            request = Request(scope)
            if resolve_identity := self._sessions.session_tokens.find_resolver(self._sessions.get_session_id(request)):
                with contextlib.suppress(UnauthenticatedError, UnavailableError):
                    request.state.identity = await run_in_threadpool(resolve_identity)
        await self._app(scope, receive, send)


def _accepts_cookie(method: str, path: str) -> bool:
    return not path.startswith(("/v1/", "/static/")) and (method == "GET" or not path.startswith("/api/"))
