"""Limits that uvicorn lacks: header size, header timeout, and the read rate of refused bodies."""

import asyncio
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from threadledger.receiver import limits

MAX_DISCARD_BYTES_PER_SECOND = 100 * 2**20  # over all connections


class LimitedHttpProtocol(HttpToolsProtocol):
    _next_discard_time = 0.0  # shared by all connections
    _header_bytes: int | None = None  # bytes received while the headers are incomplete
    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def connection_lost(self, exc: Exception | None) -> None:
        self._reset_header_state()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._reset_header_state()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        """Throttle the body of a refused request.

        Clients read the response only after they have sent the body, and reading it at full speed would starve other
        connections.
        """
        if self.cycle.response_complete:
            resume_time = max(LimitedHttpProtocol._next_discard_time, self.loop.time())
            LimitedHttpProtocol._next_discard_time = resume_time + len(body) / MAX_DISCARD_BYTES_PER_SECOND
            if not self.flow.read_paused:
                self.flow.pause_reading()
                self.loop.call_at(resume_time, self._resume_reading)
        super().on_body(body)

    def _resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self._header_bytes is None:
            return
        self._header_bytes += len(data)
        if self._header_bytes > limits.MAX_HEADER_BYTES:
            self._refuse_request(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
        elif not self._header_timer:
            self._header_timer = self.loop.call_later(
                limits.READ_TIMEOUT_SECONDS, self._refuse_request, HTTPStatus.REQUEST_TIMEOUT
            )

    def _reset_header_state(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
        self._header_bytes = self._header_timer = None

    def _refuse_request(self, status: HTTPStatus) -> None:
        if not self.transport.is_closing():
            response = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
            self.transport.write(response.encode())
            self.transport.close()
