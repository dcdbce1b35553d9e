"""Builds the URLs of pages. Every component that comes from telemetry or from a user is percent-encoded here."""

from collections.abc import Mapping
from typing import Any, Protocol
from urllib.parse import quote, urlencode

from fastapi import Request

from threadledger.common.settings import Settings

_PAGINATION_PARAMETERS = ("cursor", "offset", "at")


class _SpanReference(Protocol):
    trace_id: str
    span_id: str


def build_url(path: str, query: Mapping[str, Any] | None = None, /, **overrides: Any) -> str:
    parameters = {name: value for name, value in {**(query or {}), **overrides}.items() if value not in (None, "", [])}
    return f"{path}?{urlencode(parameters, doseq=True, safe=':', errors='replace')}" if parameters else path


def encode_segment(segment: str) -> str:
    return quote(segment, safe="", errors="replace")


def build_thread_url(thread_id: str, suffix: str = "", **query: Any) -> str:
    return build_url(f"/threads/{encode_segment(thread_id)}{suffix}", query)


def build_span_url(span: _SpanReference, suffix: str = "") -> str:
    return f"/traces/{encode_segment(span.trace_id)}/spans/{encode_segment(span.span_id)}{suffix}"


def build_turn_url(thread_id: str, span_id: str) -> str:
    return f"{build_thread_url(thread_id, at=span_id)}#s-{encode_segment(span_id)}"


def build_current_url(request: Request, /, **overrides: Any) -> str:
    """Return the URL of `request` with `overrides` applied. Any override resets the pagination."""
    query = request.query_params
    parameters = {name: query.getlist(name) for name in query if not (overrides and name in _PAGINATION_PARAMETERS)}
    return build_url(request.scope["path"], parameters | overrides)


def get_public_url(request: Request, settings: Settings) -> str:
    return (settings.public_url or str(request.base_url)).rstrip("/")


def sanitize_redirect_path(url: str) -> str:
    """Return `url` if it is a path on this server, and "/" otherwise, to prevent an open redirect."""
    has_safe_characters = url.isascii() and url.isprintable() and "\\" not in url
    return url if has_safe_characters and url.startswith("/") and not url.startswith("//") else "/"
