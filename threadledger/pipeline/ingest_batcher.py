"""Group commit: the next group of requests accumulates while the current one is decoded, redacted and synced."""

import contextlib
import logging
import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from threadledger.common import metrics
from threadledger.common.bisection import bisect_on_failure
from threadledger.errors import ThreadledgerError, UnavailableError
from threadledger.pipeline.ingest_config import IngestConfig
from threadledger.receiver.compression import decompress
from threadledger.receiver.decode_result import Encoding, Signal
from threadledger.receiver.decoder import decode_requests
from threadledger.receiver.handler import IngestRequest
from threadledger.records import arrays
from threadledger.records.batch import Batch

log = logging.getLogger(__name__)

MAX_GROUP_BYTES = 4 * 2**20
# A group has a fixed cost, so a small one lingers for the clients of the previous group to send again. While storage
# lags, groups of any size linger, because a faster response would not store anything sooner.
MIN_GROUP_BYTES = 128 * 2**10
BATCH_LINGER_SECONDS = 0.004
MAX_PENDING_BYTES = 160 * 2**20


class _PreparedBatch(NamedTuple):
    requests: Sequence[IngestRequest]
    batch: Batch
    refusal_counts: list[Counter[str]]
    """For each request, the number of refused records by reason."""


class IngestBatcher:
    def __init__(
        self, append_batch: Callable[[Batch], object], is_lagging: Callable[[], bool], config: IngestConfig
    ) -> None:
        self._config = config
        self._append_batch, self._is_lagging = append_batch, is_lagging
        self._queue: queue.SimpleQueue[IngestRequest | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._reserved_bytes = 0
        self._is_open = True
        self._thread = threading.Thread(target=self._run_loop, name="intake", daemon=True)

    def start(self) -> None:
        """Start the thread, unless it is running."""
        if not self._thread.is_alive():
            self._thread.start()

    @contextlib.contextmanager
    def reserve_memory(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that reserves memory for the bytes of one request. The reservation is released on exit."""
        request_bytes = 0

        def reserve_bytes(size: int) -> None:
            nonlocal request_bytes
            with self._lock:
                if self._reserved_bytes + size > MAX_PENDING_BYTES:
                    raise UnavailableError("the server is overloaded")
                self._reserved_bytes, request_bytes = self._reserved_bytes + size, request_bytes + size

        try:
            yield reserve_bytes
        finally:
            with self._lock:
                self._reserved_bytes -= request_bytes

    def submit(self, request: IngestRequest) -> Future[Counter[str]]:
        request.future.set_running_or_notify_cancel()  # a client disconnect must not cancel the request
        with self._lock:
            if not self._is_open:
                raise UnavailableError("the server is shutting down")
            self._queue.put(request)
        return request.future

    def stop(self) -> None:
        with self._lock:
            self._is_open = False
            self._queue.put(None)
        if self._thread.is_alive():
            self._thread.join()

    def _run_loop(self) -> None:
        client_count, deadline = 0, 0.0
        while first_request := self._queue.get():
            target_bytes = MIN_GROUP_BYTES
            if self._is_lagging():
                target_bytes, deadline = MAX_GROUP_BYTES, time.monotonic() + BATCH_LINGER_SECONDS
            groups: defaultdict[tuple[Signal, Encoding], list[IngestRequest]] = defaultdict(list)
            for request in self._collect_requests(first_request, client_count, target_bytes, deadline):
                groups[request.signal, request.encoding].append(request)
            with metrics.COMMIT_SECONDS.time():
                self._commit_batches([batch for group in groups.values() for batch in self._prepare_batches(group)])
            client_count = sum(map(len, groups.values())) + self._queue.qsize()
            deadline = time.monotonic() + BATCH_LINGER_SECONDS

    def _collect_requests(
        self, request: IngestRequest | None, expected_count: int, target_bytes: int, deadline: float
    ) -> Iterator[IngestRequest]:
        """Yield the queued requests. Below `target_bytes`, wait until `deadline` for `expected_count` requests."""
        size = 0
        while request:
            try:
                request.body = decompress(request.body, request.compression)
                size, expected_count = size + len(request.body), expected_count - 1
                yield request
            except Exception as error:
                _fail_requests([request], error)
            if size >= MAX_GROUP_BYTES:
                return
            try:
                request = self._queue.get(
                    expected_count > 0 and size < target_bytes, max(deadline - time.monotonic(), 0)
                )
            except queue.Empty:
                return
        self._queue.put(None)

    def _prepare_batches(self, requests: Sequence[IngestRequest]) -> list[_PreparedBatch]:
        """Decode and redact `requests` together. An invalid request fails without affecting the others."""
        prepared: list[_PreparedBatch] = []

        def try_prepare(subset: Sequence[IngestRequest]) -> bool:
            try:
                prepared.append(self._decode_and_redact(subset))
            except Exception as error:
                if len(subset) == 1:
                    _fail_requests(subset, error)
                return False
            return True

        list(bisect_on_failure(requests, try_prepare))
        return prepared

    def _decode_and_redact(self, requests: Sequence[IngestRequest]) -> _PreparedBatch:
        decoded = decode_requests([request.body for request in requests], requests[0].signal, requests[0].encoding)
        tenants = list({request.tenant for request in requests})
        codes = np.array([tenants.index(request.tenant) for request in requests], np.int32)[decoded.request_indices]
        batch = decoded.batch.with_columns(tenant=arrays.build_labels(codes, tenants))
        return _PreparedBatch(requests, self._config.redactor.redact(batch) if len(batch) else batch, decoded.refusals)

    def _commit_batches(self, prepared: list[_PreparedBatch]) -> None:
        try:
            if batches := [batch for _, batch, _ in prepared if len(batch)]:
                self._append_batch(Batch.concat(batches))
        except Exception as error:
            _fail_requests([request for requests, _, _ in prepared for request in requests], error)
            return
        for requests, batch, refusals in prepared:
            metrics.ACCEPTED.labels(requests[0].signal).inc(len(batch))
            for request, refusal_counts in zip(requests, refusals, strict=True):
                for reason, count in refusal_counts.items():
                    metrics.REFUSED.labels(reason, request.tenant).inc(count)
                request.body = b""
                request.future.set_result(refusal_counts)


def _fail_requests(requests: Sequence[IngestRequest], error: Exception) -> None:
    if not isinstance(error, ThreadledgerError):
        # Log only the location: the error message could contain an unredacted secret.
        traceback = error.__traceback__
        while traceback and traceback.tb_next:
            traceback = traceback.tb_next
        log.error(
            "a request failed with %s in %s", type(error).__name__, traceback and traceback.tb_frame.f_code.co_qualname
        )
        error = UnavailableError(f"the server failed on this request ({type(error).__name__})")
    for request in requests:
        request.body = b""
        request.future.set_exception(type(error)(str(error)))
