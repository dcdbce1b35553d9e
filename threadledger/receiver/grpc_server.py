"""OTLP over gRPC. Messages are passed as bytes to the columnar decoder."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial

import grpc
from anyio.from_thread import start_blocking_portal

from threadledger.common.settings import Settings
from threadledger.errors import BadInput, ConflictError, ThreadledgerError
from threadledger.receiver import limits, responses
from threadledger.receiver.handler import AnySignal, IngestQueue, handle_export

# gRPC allocates a message before its size is visible, so concurrent reads are limited. A slow read releases its slot
# after the timeout.
MAX_CONCURRENT_READS, READ_SLOT_TIMEOUT_SECONDS = 16, 0.25
SERVICES: dict[str, AnySignal] = {
    "opentelemetry.proto.collector.trace.v1.TraceService": "traces",
    "opentelemetry.proto.collector.logs.v1.LogsService": "logs",
    "opentelemetry.proto.collector.metrics.v1.MetricsService": "metrics",
}
_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}
_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MAX_REQUEST_BYTES),
    ("grpc.so_reuseport", 0),  # otherwise a second server would silently share the port
    ("grpc.server_handshake_timeout_ms", 10_000),
]

TenantResolver = Callable[[str | None], Awaitable[str]]
"""Maps the Authorization header to a tenant, and raises if the credential lacks the ingest permission."""


@contextlib.contextmanager
def run_server(
    settings: Settings, batcher: IngestQueue, resolve_tenant: TenantResolver, drain_seconds: float
) -> Iterator[int]:
    """Run the gRPC server for the duration of the context, and yield its port."""
    with start_blocking_portal(backend_options={"use_uvloop": True}, name="grpc") as portal:
        server, port = portal.call(_start_server, settings, _ExportService(batcher, resolve_tenant))
        try:
            yield port
        finally:
            portal.call(server.stop, drain_seconds)


class _ExportService:
    def __init__(self, batcher: IngestQueue, resolve_tenant: TenantResolver) -> None:
        self._batcher, self._resolve_tenant, self._read_slots = (
            batcher,
            resolve_tenant,
            asyncio.Semaphore(MAX_CONCURRENT_READS),
        )

    async def handle_call(self, signal: AnySignal, _: object, context: grpc.aio.ServicerContext[bytes, bytes]) -> bytes:
        tenant = ""
        try:
            headers = {key: str(value) for key, value in context.invocation_metadata() or ()}
            tenant = await self._resolve_tenant(headers.get("authorization"))
            return (
                await handle_export(self._batcher, self._read_body(context), signal, "protobuf", tenant, "")
            ).SerializeToString()
        except ThreadledgerError as error:
            status = responses.build_error_status(error, tenant)
        details = (("grpc-status-details-bin", status.SerializeToString()),)
        await context.abort(_STATUS_CODES[status.code], status.message, details)

    async def _read_body(self, context: grpc.aio.ServicerContext[bytes, bytes]) -> AsyncIterator[bytes]:
        async with self._read_slots:
            read_task = asyncio.ensure_future(context.read())
            await asyncio.wait([read_task], timeout=READ_SLOT_TIMEOUT_SECONDS)
        if not isinstance(message := await read_task, bytes):
            raise BadInput("the call ended without a request message")
        yield message


async def _start_server(settings: Settings, service: _ExportService) -> tuple[grpc.aio.Server, int]:
    # A unary call is a one-message stream on the wire. A stream handler can authenticate before it reads the message.
    handlers = [
        grpc.method_handlers_generic_handler(
            name, {"Export": grpc.stream_unary_rpc_method_handler(partial(service.handle_call, signal))}
        )
        for name, signal in SERVICES.items()
    ]
    server = grpc.aio.server(handlers=handlers, options=_OPTIONS)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    address = f"{host}:{settings.grpc_port}"
    try:
        if settings.tls_cert and settings.tls_key:
            key_and_certificate = (settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())
            port = server.add_secure_port(address, grpc.ssl_server_credentials([key_and_certificate]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise ConflictError(
            f"cannot listen on {address}; is the port in use? Choose another with --grpc-port"
        ) from None
    await server.start()
    return server, port
