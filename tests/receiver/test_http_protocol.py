import contextlib
import http.client
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvicorn

from tests.support import otlp
from tests.support.server import wait_until
from threadledger.receiver import limits
from threadledger.receiver.http_protocol import LimitedHttpProtocol

PARTIAL_HEADERS = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"


async def respond_no_content(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


@pytest.fixture
def connection(monkeypatch):
    """A connection to a server with a 0.5 s read timeout."""
    monkeypatch.setattr(limits, "READ_TIMEOUT_SECONDS", 0.5)
    config = uvicorn.Config(
        respond_no_content, http=LimitedHttpProtocol, lifespan="off", log_config=None, timeout_keep_alive=1
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        wait_until(lambda: server.started)
        with socket.create_connection(listener.getsockname(), timeout=10) as client_socket:
            yield client_socket
        server.should_exit = True
        thread.join()


def test_idle_connection_is_closed(connection):
    assert connection.recv(12) == b""


@pytest.mark.parametrize("previous_request_count", [0, 1])
def test_incomplete_headers_get_408(connection, previous_request_count):
    for _ in range(previous_request_count):
        connection.sendall(PARTIAL_HEADERS + b"\r\n")
        assert connection.recv(1000).startswith(b"HTTP/1.1 204")
    connection.sendall(PARTIAL_HEADERS)
    assert connection.recv(12) == b"HTTP/1.1 408"


def test_header_timeout_excludes_body(connection):
    connection.sendall(PARTIAL_HEADERS)
    time.sleep(0.05)
    connection.sendall(b"Content-Length: 1\r\n\r\n")
    time.sleep(0.8)
    connection.sendall(b"x")
    assert connection.recv(12) == b"HTTP/1.1 204"


def test_header_size_limit(server):
    assert server.http.get("/healthz", headers={"Cookie": "a" * 60_000}).status_code == 200
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(PARTIAL_HEADERS + b"Cookie: " + b"a" * limits.MAX_HEADER_BYTES)
        assert connection.recv(12) == b"HTTP/1.1 431"


def test_refused_body_keeps_connection_open(server):
    def send_requests():
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
            for body, content_type in (
                (bytes(8 * 2**20), "text/plain"),
                (otlp.encode_traces(otlp.build_chat_span()), "application/x-protobuf"),
            ):
                connection.request("POST", "/v1/traces", body, {"Content-Type": content_type})
                (response := connection.getresponse()).read()
                yield response.status, response.will_close

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(list, [send_requests() for _ in range(4)])) == [[(415, False), (200, False)]] * 4
