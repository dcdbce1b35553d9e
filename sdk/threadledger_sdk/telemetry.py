"""OpenTelemetry setup. Code that runs on the agent's threads must not raise or block on the network."""

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from opentelemetry import logs, trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.logs import LoggerProvider, ReadableLogRecord
from opentelemetry.sdk.logs.export import LogRecordExporter, LogRecordExportResult, SimpleLogRecordProcessor
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from threadledger_sdk import context, events
from threadledger_sdk.connection import Connection
from threadledger_sdk.delivery import log
from threadledger_sdk.exporter import BufferedExporter

_EXIT_FLUSH_TIMEOUT_SECONDS = 2.0

_lock = threading.RLock()
_exporter: BufferedExporter | None = None
_connection: Connection | None = None
_annotating_providers: weakref.WeakSet[TracerProvider] = weakref.WeakSet()
_exporting_providers: weakref.WeakSet[TracerProvider | LoggerProvider] = weakref.WeakSet()
_failed_operations: set[str] = set()


@contextlib.contextmanager
def suppress_errors(operation: str) -> Iterator[None]:
    """Suppress exceptions so that the agent continues. Log only the first failure of each `operation`."""
    try:
        yield
    except Exception:
        if operation not in _failed_operations:
            _failed_operations.add(operation)
            log.warning("threadledger failed while %s; the agent is not affected", operation, exc_info=True)


def setup(
    service_name: str | None = None,
    *,
    url: str | None = None,
    api_key: str | None = None,
    buffer_dir: str | os.PathLike[str] | None = None,
    buffer_limit_mb: int = 1024,
) -> TracerProvider:
    """Send every span and log record to threadledger, unsampled, through a disk buffer.

    Call this once, before any instrumentation. It reuses existing global providers and creates missing ones.
    """
    with _lock:
        _create_exporter(Connection.from_environment(url, api_key), buffer_dir, buffer_limit_mb)
        resource = Resource.create({"service.name": service_name} if service_name else {})
        tracer_provider, logger_provider = trace.get_tracer_provider(), logs.get_logger_provider()
        if not isinstance(tracer_provider, TracerProvider):
            # The default limit of 128 attributes would truncate flattened conversations.
            unlimited = SpanLimits.UNSET
            limits = SpanLimits(max_attributes=unlimited, max_span_attributes=unlimited, max_events=unlimited)
            trace.set_tracer_provider(tracer_provider := TracerProvider(ALWAYS_ON, resource, span_limits=limits))
        elif (
            tracer_provider.sampler.get_description().partition("{root:")[2][:8] != "AlwaysOn"
            and tracer_provider.sampler != ALWAYS_ON
        ):
            log.warning("sampling is disabled, except for tracers created before threadledger_sdk.setup()")
        tracer_provider.sampler = ALWAYS_ON
        if not isinstance(logger_provider, LoggerProvider):
            logs.set_logger_provider(logger_provider := LoggerProvider(resource))
        install_context_processor(tracer_provider)
        if tracer_provider not in _exporting_providers:
            tracer_provider.add_span_processor(_BufferingSpanProcessor())
        if logger_provider not in _exporting_providers:
            logger_provider.add_log_record_processor(SimpleLogRecordProcessor(_BufferingLogExporter()))
        _exporting_providers.update((tracer_provider, logger_provider))
        return tracer_provider


def flush(timeout: float = 10) -> bool:
    """Wait up to `timeout` seconds for delivery of all buffered records. Return False if any remain."""
    return _exporter is None or _exporter.flush(timeout)


def get_connection() -> Connection:
    return _connection or Connection.from_environment()


def emit_events(batch: Iterable[events.Event]) -> None:
    if batch := list(batch):
        _buffer_record("logs", events.encode_events(batch))


def install_context_processor(provider: object = None) -> None:
    """Add the execution context to new spans of `provider`, which defaults to the global tracer provider."""
    provider = provider or trace.get_tracer_provider()
    if isinstance(provider, TracerProvider) and provider not in _annotating_providers:
        with _lock:
            if provider not in _annotating_providers:
                _annotating_providers.add(provider)
                provider.add_span_processor(_ContextSpanProcessor())


def _create_exporter(
    connection: Connection, directory: str | os.PathLike[str] | None = None, limit_mb: int = 1024
) -> None:
    global _exporter, _connection
    _connection, _exporter = connection, None
    directory = directory or os.environ.get("THREADLEDGER_BUFFER_DIR")
    try:
        _exporter = BufferedExporter(connection, Path(directory) if directory else None, limit_mb << 20)
    except (OSError, RuntimeError) as error:
        log.error("nothing will be sent: the buffer cannot be created (%s). Set THREADLEDGER_BUFFER_DIR", error)
    else:
        atexit.register(_exporter.flush, _EXIT_FLUSH_TIMEOUT_SECONDS, wait_for_all=False)


def _buffer_record(signal: str, body: bytes) -> None:
    if _connection is None or _exporter is None:
        with _lock:
            if _connection is None:
                _create_exporter(Connection.from_environment())
    if _exporter:
        _exporter.add_record(signal, body)


class _ContextSpanProcessor(SpanProcessor):
    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        with suppress_errors("adding context to a span"):
            if execution := context.get_current_context():
                existing = span.attributes or {}
                span.set_attributes(
                    {key: value for key, value in execution.to_attributes().items() if value and key not in existing}
                )


class _BufferingSpanProcessor(SpanProcessor):
    def on_end(self, span: ReadableSpan) -> None:
        with suppress_errors("buffering a span"):
            _buffer_record("traces", encode_spans([span]).SerializeToString())

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return _exporter is None or _exporter.flush(timeout_millis / 1000, wait_for_all=False)


class _BufferingLogExporter(LogRecordExporter):
    def export(self, batch: Sequence[ReadableLogRecord]) -> LogRecordExportResult:
        with suppress_errors("buffering a log record"):
            _buffer_record("logs", encode_logs(batch).SerializeToString())
        return LogRecordExportResult.SUCCESS

    def force_flush(self, timeout_millis: float = 30_000, **_: object) -> bool:
        return True

    def shutdown(self, timeout_millis: float = 30_000, **_: object) -> None:
        pass
