"""Lets a coordinator accept records, with its cached keys and policy, while ClickHouse is unavailable at startup."""

from collections.abc import Callable

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from threadledger.common import yaml_loader
from threadledger.common.settings import Settings
from threadledger.errors import BadInput, UnavailableError
from threadledger.pipeline.audit_log import CLICKHOUSE_UNAVAILABLE
from threadledger.processors.derivation.record_order import sort_records
from threadledger.processors.policy import Policy
from threadledger.receiver.responses import build_error_headers
from threadledger.records.attested.config import PolicyVersion
from threadledger.records.record import Record
from threadledger.storage.local.config_cache import read_cached_records

_OTLP_PATH_PREFIX = "/v1/"
_READABLE_PATH_PREFIXES = (
    "/healthz",
    "/readyz",
    "/metrics",
    "/api/v1/status",
    "/api/v1/whoami",
    "/api/v1/keys",
    "/api/v1/policies",
)


def load_usable_cache(settings: Settings) -> list[Record] | None:
    """Return the cached keys and policy versions, or None if they may not be the ones that apply to `settings`.

    Only the coordinator knows the current policy, and only for the database that it last had open.
    """
    if not settings.clickhouse_url or settings.coordinator_url:
        return None
    records = sort_records(read_cached_records(settings.data_dir) or [])
    versions = [PolicyVersion.from_record(record) for record in records if record.name == PolicyVersion.NAME]
    if not versions or Settings.from_data_directory(settings.data_dir).clickhouse_url != settings.clickhouse_url:
        return None
    cached_policy = Policy.parse(versions[-1].text)
    try:
        configured_policy = Policy.parse(yaml_loader.read_text(settings.policy)) if settings.policy else cached_policy
    except BadInput:
        configured_policy = cached_policy  # as in a running server, an invalid file changes nothing
    return records if configured_policy.redaction == cached_policy.redaction else None


class DegradedModeMiddleware:
    """Until `is_started` returns True, responds with 503 to requests that need ClickHouse or a component's state."""

    def __init__(self, app: ASGIApp, is_started: Callable[[], bool]) -> None:
        self._app, self._is_started = app, is_started

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if not (self._is_started() or _is_available_without_database(scope)):
            error = UnavailableError(CLICKHOUSE_UNAVAILABLE)
            app = JSONResponse({"detail": str(error)}, error.status, build_error_headers(error))
        await app(scope, receive, send)


def _is_available_without_database(scope: Scope) -> bool:
    path: str = scope["path"]
    return path.startswith(_OTLP_PATH_PREFIX) or (scope["method"] == "GET" and path.startswith(_READABLE_PATH_PREFIXES))
