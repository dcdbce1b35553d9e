"""Appends records to the disk buffer and delivers them from a background thread.

Among processes that share a buffer, the one with the delivery lock delivers the sealed segments of all of them.
"""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from opentelemetry.context import _SUPPRESS_INSTRUMENTATION_KEY, attach, set_value
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from threadledger_sdk import buffer
from threadledger_sdk.connection import Connection
from threadledger_sdk.delivery import DeliveryError, RequestRejectedError, log, post_otlp, send_with_bisection
from threadledger_sdk.paths import compute_destination_id, get_state_directory

_SIGNAL_SCHEMAS: dict[str, tuple[Any, str, str]] = {
    "traces": (ExportTraceServiceRequest, "resource_spans", "scope_spans"),
    "logs": (ExportLogsServiceRequest, "resource_logs", "scope_logs"),
}
_TARGET_REQUEST_BYTES = 4 << 20
_DELIVERY_INTERVAL_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 5.0

type _Record = tuple[Path, bytes]  # segment and body


class BufferedExporter:
    def __init__(self, connection: Connection, directory: Path | None, limit_bytes: int) -> None:
        self.connection = connection
        destination_id = compute_destination_id(connection)
        self.directory = directory / destination_id if directory else get_state_directory("buffer", destination_id)
        self._buffer = buffer.Buffer(self.directory, limit_bytes)
        self._last_warning_times: dict[str, float] = {}
        self._delivered_counts = Counter[Path]()  # delivered record count of each partly delivered segment
        self._start_worker()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._buffer.reset_after_fork)
            os.register_at_fork(after_in_child=self._start_worker)

    def _start_worker(self) -> None:
        self._wake_event = threading.Event()
        self._failed_at = 0.0
        threading.Thread(target=self._run_delivery_loop, name="threadledger-exporter", daemon=True).start()

    def add_record(self, signal: str, body: bytes) -> None:
        try:
            self._buffer.append_record(signal, body)
        except buffer.BufferFullError:
            self._log_throttled_warning("full", f"the buffer {self.directory} is full; new records are dropped")
        except OSError as error:
            self._log_throttled_warning("write", f"a record was dropped, because the buffer cannot be written: {error}")

    def flush(self, timeout: float, *, wait_for_all: bool = True) -> bool:
        """Wait up to `timeout` seconds for the currently buffered records. Return True if they were delivered.

        If `wait_for_all` is False, return after the first failed attempt, and ignore the open segments of other live
        processes.
        """
        started_at, cutoff_ns = time.monotonic(), time.time_ns()
        self._buffer.seal_segments()
        self._buffer.seal_abandoned_segments()
        while self._buffer.has_segments(before_ns=cutoff_ns, include_open=wait_for_all):
            if time.monotonic() - started_at >= timeout or (not wait_for_all and self._failed_at > started_at):
                return False
            self._wake_event.set()
            time.sleep(0.1 if self._failed_at > started_at else 0.01)
        return True

    def _log_throttled_warning(self, topic: str, message: str) -> None:
        if time.monotonic() - self._last_warning_times.get(topic, -60) >= 60:
            self._last_warning_times[topic] = time.monotonic()
            log.warning("%s", message)

    def _run_delivery_loop(self) -> None:
        attach(set_value(_SUPPRESS_INSTRUMENTATION_KEY, True))  # otherwise each delivery would create a span
        delay_seconds = 0.0
        while True:
            self._wake_event.wait(delay_seconds)
            self._wake_event.clear()
            try:
                self._buffer.refresh_capacity()
                if delay_seconds > _DELIVERY_INTERVAL_SECONDS:
                    # Probe first, to avoid reading a batch while the server is unavailable.
                    post_otlp(self.connection, "logs", b"")
                self._deliver_segments()
                delay_seconds = _DELIVERY_INTERVAL_SECONDS
            except Exception as error:
                cause = error if isinstance(error, DeliveryError | OSError) else repr(error)
                self._log_throttled_warning(
                    "delivery", f"delivery failed; records remain in {self.directory} and will be retried: {cause}"
                )
                self._failed_at = time.monotonic()
                delay_seconds = min(2 * delay_seconds + _DELIVERY_INTERVAL_SECONDS, _MAX_BACKOFF_SECONDS)

    def _deliver_segments(self) -> None:
        self._buffer.seal_segments()
        self._buffer.seal_abandoned_segments()
        with self._buffer.try_lock_delivery() as has_lock:
            for signal in _SIGNAL_SCHEMAS if has_lock else ():
                for segments, records in self._read_batches(signal):
                    if records:
                        self._send_records(signal, records)
                    for segment in segments:
                        segment.unlink(missing_ok=True)
                        del self._delivered_counts[segment]
                    self._buffer.refresh_capacity()

    def _read_batches(self, signal: str) -> Iterator[tuple[list[Path], list[_Record]]]:
        segments: list[Path] = []
        records: list[_Record] = []
        size_bytes = 0
        for segment in self._buffer.list_sealed_segments(signal):
            with contextlib.suppress(FileNotFoundError):
                bodies, is_corrupt = buffer.read_segment(segment)
                if is_corrupt:
                    self._log_throttled_warning("corrupt", f"skipped a truncated or corrupt record in {self.directory}")
                segments.append(segment)
                records += [(segment, body) for body in bodies[self._delivered_counts[segment] :]]
                size_bytes += sum(map(len, bodies))
            if size_bytes >= _TARGET_REQUEST_BYTES:
                yield segments, records
                segments, records, size_bytes = [], [], 0
        if segments:
            yield segments, records

    def _send_records(self, signal: str, records: list[_Record]) -> None:
        def send_batch(batch: list[_Record]) -> None:
            post_otlp(self.connection, signal, _merge_requests(signal, [body for _, body in batch]))
            self._delivered_counts.update(segment for segment, _ in batch)

        def drop_record(record: _Record, error: Exception) -> None:
            segment, body = record
            if isinstance(error, DecodeError) or self._is_record_invalid(signal, body):
                self._log_throttled_warning("rejected", f"dropped a permanently rejected record: {error}")
            self._delivered_counts[segment] += 1

        send_with_bisection(records, send_batch, drop_record)

    def _is_record_invalid(self, signal: str, body: bytes) -> bool:
        """Return True if the server rejects `body` but accepts an empty request.

        Raise `DeliveryError` if it rejects both, as it does for a wrong Host header: the record may be valid.
        """
        try:
            post_otlp(self.connection, signal, b"")
        except RequestRejectedError as error:
            raise DeliveryError(str(error)) from error
        try:
            post_otlp(self.connection, signal, body)  # the server may have recovered since the rejection
        except RequestRejectedError:
            return True
        return False


def _merge_requests(signal: str, bodies: list[bytes]) -> bytes:
    """Merge `bodies` into one request in which adjacent records share their resource and scope."""
    request_class, resource_field, scope_field = _SIGNAL_SCHEMAS[signal]
    request = request_class()
    groups = getattr(request, resource_field)
    for body in bodies:
        for group in getattr(request_class.FromString(body), resource_field):
            if not groups or groups[-1].resource != group.resource:
                groups.append(group)
                continue
            merged_scopes = getattr(groups[-1], scope_field)
            for scope in getattr(group, scope_field):
                if merged_scopes and merged_scopes[-1].scope == scope.scope:
                    scope.ClearField("scope")
                    merged_scopes[-1].MergeFrom(scope)
                else:
                    merged_scopes.append(scope)
    return bytes(request.SerializeToString())
