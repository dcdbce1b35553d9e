"""The entry points: run a server, or open a data directory for one command."""

import gc
import json
import logging
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial

from starlette.types import ASGIApp

from threadledger.common.atomic_file import write_atomically
from threadledger.common.settings import ADDRESS_FILE, SETTINGS_FILE, Settings
from threadledger.errors import BadInput
from threadledger.processors.pricing import model_resolver
from threadledger.receiver import grpc_server
from threadledger.runtime.application import Application
from threadledger.runtime.degraded_mode import DegradedModeMiddleware, load_usable_cache
from threadledger.runtime.http_server import SHUTDOWN_TIMEOUT_SECONDS, bind_socket, run_http_server
from threadledger.runtime.merge_priority import lower_merge_priority

log = logging.getLogger(__name__)


@contextmanager
def run_server(settings: Settings) -> Iterator[tuple[Application, str]]:
    """Yield the started application and its URL. Leaving the block drains and stops it."""
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise BadInput("--tls-cert and --tls-key must be set together")
    with ExitStack() as exit_stack:
        # Opening ClickHouse releases the GIL, so the API and the pages are imported and built meanwhile.
        executor = exit_stack.enter_context(ThreadPoolExecutor(1, "preparing"))
        application = Application(settings, is_serving=True)
        exit_stack.callback(application.stop)
        http_app = executor.submit(_build_http_app, application)
        executor.submit(model_resolver.load_providers)  # only the materializer needs them
        executor.shutdown(wait=False)
        server_socket = exit_stack.enter_context(bind_socket(settings.host, settings.http_port))

        @cache
        def open_ports() -> str:
            app: ASGIApp = http_app.result()
            if not application.is_started:
                app = DegradedModeMiddleware(app, lambda: application.is_started)
            return exit_stack.enter_context(_listen(application, app, server_socket))

        def enter_degraded_mode() -> None:
            gc.enable()  # `tuning.freeze_allocations` disables it for a short startup
            if cached_records := load_usable_cache(settings):
                log.warning("accepting records with the cached keys and policy until ClickHouse is available")
                application.start_ingest(cached_records)
                open_ports()

        application.start(on_database_unavailable=enter_degraded_mode)
        write_atomically(settings.data_dir / SETTINGS_FILE, settings.serialize_persisted_fields())
        lower_merge_priority()
        yield application, open_ports()


@contextmanager
def open_data_directory(settings: Settings, is_restoring: bool = False) -> Iterator[tuple[Application, str]]:
    """Yield the application for a data directory that no server holds, and the URL of its API on a loopback port."""
    with ExitStack() as exit_stack:
        application = Application(settings, is_serving=False, is_restoring=is_restoring)
        exit_stack.callback(application.stop)
        application.start()
        application.core.pipeline.drain()
        application.erasure.drain_and_sweep()
        exit_stack.callback(application.erasure.drain_and_sweep)
        server_socket = exit_stack.enter_context(bind_socket("127.0.0.1", 0))
        yield application, exit_stack.enter_context(run_http_server(_build_http_app(application), server_socket))


def _build_http_app(application: Application) -> ASGIApp:
    from threadledger.runtime.wiring.api import build_http_app  # a slow import, which `run_server` runs in a thread

    return build_http_app(application)


@contextmanager
def _listen(application: Application, http_app: ASGIApp, server_socket: socket.socket) -> Iterator[str]:
    """Open both ports, publish their addresses in the data directory, and yield the HTTP URL."""
    from threadledger.api.routes.otlp import authorize_ingest

    core, settings = application.core, application.core.settings
    authorize = partial(authorize_ingest, application.authenticator)
    with (
        grpc_server.run_server(settings, core.batcher, authorize, SHUTDOWN_TIMEOUT_SECONDS) as grpc_port,
        run_http_server(http_app, server_socket, settings.tls_cert, settings.tls_key) as url,
    ):
        address = {"url": url, "grpc_port": grpc_port, "token": core.local_token}
        try:
            write_atomically(settings.data_dir / ADDRESS_FILE, json.dumps(address).encode())
            log.info("ready: pages, API and OTLP/HTTP at %s, OTLP/gRPC on port %d", url, grpc_port)
            yield url
        finally:
            (settings.data_dir / ADDRESS_FILE).unlink(missing_ok=True)
