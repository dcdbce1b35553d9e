"""Runs an ASGI application on a socket."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from threadledger.errors import BadInput, ConflictError
from threadledger.receiver.http_protocol import LimitedHttpProtocol

SHUTDOWN_TIMEOUT_SECONDS = 10


def bind_socket(host: str, port: int) -> socket.socket:
    """Reserve the port without listening, so that connections are refused until requests can be handled."""
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        server_socket = socket.socket(family, socket_type, protocol)
        server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server_socket.bind(address)
    except OSError as error:
        raise ConflictError(
            f"cannot listen on {host}:{port}: {error.strerror}. Choose another --http-port or --host"
        ) from None
    return server_socket


@contextlib.contextmanager
def run_http_server(
    app: ASGIApp, server_socket: socket.socket, tls_cert: Path | None = None, tls_key: Path | None = None
) -> Iterator[str]:
    """Serve `app` on a new thread, and yield its URL."""
    config = uvicorn.Config(
        app,
        http=LimitedHttpProtocol,
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        ssl_certfile=tls_cert,
        ssl_keyfile=tls_key,
    )
    try:
        config.load()
    except OSError as error:
        raise BadInput(f"--tls-cert and --tls-key are not a certificate and its key: {error}") from None
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([server_socket],), name="http", daemon=True)
    thread.start()
    while not server.started:
        thread.join(0.005)
        if not thread.is_alive():
            raise ConflictError("the HTTP server did not start")
    host, port = server_socket.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    try:
        yield f"{'https' if tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    finally:
        server.should_exit = True
        thread.join()
