"""The permissions that routes require, and the middleware that rejects cross-site and oversized requests."""

from contextlib import suppress
from ipaddress import ip_address
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from threadledger.api.dependencies import get_components
from threadledger.common.settings import Settings
from threadledger.governance.auth.authenticator import Authenticator, is_loopback
from threadledger.governance.auth.identity import Identity, Permission

MAX_BODY_BYTES = 8 << 20

_DOCUMENTED_BEARER = Depends(HTTPBearer(auto_error=False, description="An API key or an OIDC token"))


async def authenticate_caller(authenticator: Authenticator, authorization: str | None) -> Identity:
    if authenticator.can_identify_without_io(authorization):
        return authenticator.identify(authorization)
    return await run_in_threadpool(authenticator.identify, authorization)


class RequirePermission:
    """A dependency that returns the caller, who must have at least one of `permissions`."""

    def __init__(self, *permissions: Permission, reads_telemetry: bool = True) -> None:
        """If `reads_telemetry` is False, the route neither requests a flush of deferred records nor waits for it."""
        self.permissions, self._reads_telemetry = permissions, reads_telemetry

    async def __call__(self, request: Request, _: Annotated[object, _DOCUMENTED_BEARER] = None) -> Identity:
        components = get_components(request)
        header = request.headers.get("authorization")
        session_identity: Identity | None = getattr(request.state, "identity", None)
        caller = (
            session_identity
            if session_identity and not header
            else await authenticate_caller(components.authenticator, header)
        )
        caller.require_permission(*self.permissions)
        if self._reads_telemetry:
            await components.pipeline.wait_for_deferred_records()
        return caller


IngestCaller = Annotated[Identity, Depends(RequirePermission(Permission.INGEST, reads_telemetry=False))]
TotalsReader = Annotated[Identity, Depends(RequirePermission(Permission.READ_TOTALS))]
ContentReader = Annotated[Identity, Depends(RequirePermission(Permission.READ_CONTENT))]
ApproverCaller = Annotated[Identity, Depends(RequirePermission(Permission.APPROVE))]
ReviewerCaller = Annotated[Identity, Depends(RequirePermission(Permission.APPROVE, Permission.READ_CONTENT))]
TenantAdmin = Annotated[Identity, Depends(RequirePermission(Permission.ADMINISTER))]
"""For operations on the caller's tenant."""
ServerOperator = Annotated[Identity, Depends(RequirePermission(Permission.OPERATE))]
"""For operations that affect every tenant: policy, prices, rebuild, backup and the seal key."""
_AUDIT_PERMISSIONS = (Permission.READ_TOTALS, Permission.READ_CONTENT, Permission.ADMINISTER, Permission.OPERATE)
LedgerAuditor = Annotated[Identity, Depends(RequirePermission(*_AUDIT_PERMISSIONS))]
AnyCaller = Annotated[Identity, Depends(RequirePermission(*Permission))]


class RequestGuardMiddleware:
    """Rejects cross-site browser requests, and bodies larger than `MAX_BODY_BYTES`."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._public_url = urlsplit((settings.public_url or "").lower())
        self._allowed_hosts = {_parse_hostname(host) for host in settings.allowed_host} | {
            "localhost",
            self._public_url.hostname,
        }
        # On other interfaces every caller needs a credential, which a DNS rebinding attack does not have.
        self._allows_any_host = not is_loopback(settings.host) and not settings.allowed_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection_reason = scope["type"] == "http" and self._get_rejection_reason(scope["method"], Headers(scope=scope))
        app = JSONResponse({"detail": rejection_reason}, 403) if rejection_reason else self._app
        # OTLP has separate limits. On other routes FastAPI reads the entire body before authentication.
        await app(scope, receive if scope.get("path", "").startswith("/v1/") else _limit_body_size(receive), send)

    def _get_rejection_reason(self, method: str, headers: Headers) -> str | None:
        host = headers.get("host", "").lower()
        if not self._allows_any_host and not self._is_allowed_host(_parse_hostname(host)):
            return f"the host {host!r} is not allowed; add it with --allowed-host"
        origin = headers.get("origin", "").lower()
        if origin and origin not in (
            f"http://{host}",
            f"https://{host}",
            f"{self._public_url.scheme}://{self._public_url.netloc}",
        ):
            return f"requests from pages at {origin!r} are refused"
        # Images, scripts and frames send no Origin. Top-level navigation from another site is allowed.
        is_navigation = method == "GET" and headers.get("sec-fetch-dest") == "document"
        if headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_navigation:
            return "requests from other sites' pages are refused"
        return None

    def _is_allowed_host(self, hostname: str) -> bool:
        if hostname in self._allowed_hosts:
            return True
        with suppress(ValueError):
            return bool(ip_address(hostname))  # an IP address is not subject to DNS rebinding
        return False


def _limit_body_size(receive: Receive) -> Receive:
    size_bytes = 0

    async def receive_with_limit() -> Message:
        nonlocal size_bytes
        message = await receive()
        if (size_bytes := size_bytes + len(message.get("body", b""))) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the request is larger than {MAX_BODY_BYTES >> 20} MiB")
        return message

    return receive_with_limit


def _parse_hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
