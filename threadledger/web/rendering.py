"""Renders templates, with the context that every page shares, into responses."""

import contextlib
import inspect
from functools import partial
from typing import Any

import jinja2
from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from threadledger.api.dependencies import get_components
from threadledger.common import formatting
from threadledger.common.money import format_decimal
from threadledger.errors import ThreadledgerError
from threadledger.governance.approvals.interface import ApprovalGate
from threadledger.governance.approvals.models import State
from threadledger.governance.auth.identity import Identity, Permission
from threadledger.web import assets, urls
from threadledger.web.sessions import generate_token, get_sessions

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; font-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}
MAX_PENDING_COUNT = 100

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    # Escape invisible characters in all output. A value that a form must submit unchanged bypasses this with `|e`.
    finalize=lambda value: formatting.escape_invisible(value) if type(value) is str else value,
)
_TEMPLATES.filters.update(
    {name.removeprefix("format_"): function for name, function in inspect.getmembers(formatting, inspect.isfunction)},
    exact=lambda amount: f"${format_decimal(amount)}",
)
_TEMPLATES.globals.update(get_asset_url=assets.get_asset_url, urls=urls)


def render_page(
    request: Request, template: str, caller: Identity | None, /, status_code: int = 200, **context: Any
) -> Response:
    components, sessions = get_components(request), get_sessions(request)
    session_id = sessions.get_session_id(request) or generate_token()
    shared_context = {
        "identity": caller,  # Jinja reserves the name `caller`
        "can": _get_capabilities(caller),
        "is_signed_in": hasattr(request.state, "identity"),
        "csrf_token": sessions.derive_csrf_token(session_id),
        "query": request.query_params,
        "build_current_url": partial(urls.build_current_url, request),
        "pending_count": _count_pending_proposals(components.gate, caller) if caller else 0,
        "max_pending_count": MAX_PENDING_COUNT,
        "verification_failure": components.ledger.describe_failure() if caller else None,
    }
    html = _TEMPLATES.get_template(f"{template}.html").render(shared_context | context)
    response = HTMLResponse(html.encode(errors="replace"), status_code, SECURITY_HEADERS)
    return response if sessions.get_session_id(request) else sessions.set_cookie(response, session_id)


def build_redirect(url: str) -> Response:
    return RedirectResponse(url, 303, SECURITY_HEADERS)


def _get_capabilities(caller: Identity | None) -> dict[str, bool]:
    """Return the flags that select which links a page shows. Each view checks permissions itself."""
    permissions = caller.permissions if caller else frozenset()
    can_read_content = Permission.READ_CONTENT in permissions
    return {
        "read_totals": Permission.READ_TOTALS in permissions,
        "read_content": can_read_content,
        "administer": Permission.ADMINISTER in permissions,
        "review": can_read_content or Permission.APPROVE in permissions,
    }


def _count_pending_proposals(gate: ApprovalGate, caller: Identity) -> int:
    with contextlib.suppress(ThreadledgerError):
        return len(gate.list_proposals(caller, state=State.PENDING, limit=MAX_PENDING_COUNT).items)
    return 0
