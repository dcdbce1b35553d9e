"""The HTTP application: OTLP, the API and the pages."""

import importlib
import json
import pkgutil
from collections.abc import Callable
from importlib.metadata import version
from types import ModuleType

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from threadledger.api import routes
from threadledger.api.authorization import RequestGuardMiddleware
from threadledger.api.dependencies import AppComponents
from threadledger.api.query_parameters import validate_query_parameters
from threadledger.common.settings import Settings
from threadledger.errors import ThreadledgerError
from threadledger.receiver.responses import build_error_headers

_HIGH_TRAFFIC_MODULES = ("otlp", "status", "threads", "usage")


class RawPathMiddleware:
    """Routes on the undecoded path, so that an encoded slash stays inside its thread id."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if raw_path := scope.get("raw_path"):
            scope["path"] = raw_path.decode(errors="replace")
        await self._app(scope, receive, send)


async def _handle_application_error(_: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, ThreadledgerError)
    return JSONResponse({"detail": str(error)}, error.status, build_error_headers(error))


async def _handle_validation_error(_: Request, error: Exception) -> Response:
    """Omit the input, which FastAPI's default response echoes: it may be secret, or not representable in JSON."""
    assert isinstance(error, RequestValidationError)
    details = [{key: detail[key] for key in ("loc", "msg", "type")} for detail in error.errors()[:20]]
    return Response(json.dumps({"detail": details}), 422, media_type="application/json")


def load_route_modules() -> list[ModuleType]:
    """Import the route modules. Those with the most traffic come first, so their routes are matched first."""
    names = dict.fromkeys([*_HIGH_TRAFFIC_MODULES, *(module.name for module in pkgutil.iter_modules(routes.__path__))])
    return [importlib.import_module(f"{routes.__name__}.{name}") for name in names]


def create_app(settings: Settings, components: AppComponents, install_pages: Callable[[FastAPI], None]) -> FastAPI:
    app = FastAPI(
        title="threadledger",
        version=version("threadledger"),
        docs_url=None,  # FastAPI's documentation pages load their scripts from a CDN
        redoc_url=None,
        dependencies=[Depends(validate_query_parameters)],
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.components = components
    for module in load_route_modules():
        app.include_router(module.router)
    install_pages(app)
    app.add_exception_handler(ThreadledgerError, _handle_application_error)
    app.add_exception_handler(RequestValidationError, _handle_validation_error)
    app.add_middleware(RawPathMiddleware)
    app.add_middleware(RequestGuardMiddleware, settings=settings)
    return app
