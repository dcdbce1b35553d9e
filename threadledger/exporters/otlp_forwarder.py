"""Forwards the stored records over OTLP/HTTP, at least once and in log order."""

import gzip
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import httpx
import orjson
import pyarrow as pa
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from threadledger.common.atomic_file import write_atomically
from threadledger.common.bisection import bisect_on_failure
from threadledger.common.component import PeriodicComponent
from threadledger.common.retry import Backoff
from threadledger.errors import BadInput, UnavailableError
from threadledger.pipeline.pipeline import Pipeline
from threadledger.receiver.decode_result import Signal
from threadledger.receiver.encoder import SIGNALS, encode_request
from threadledger.records import packing
from threadledger.records.record import Kind, Record
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import records as record_queries
from threadledger.storage.queries import span_attributes
from threadledger.storage.schema.base_tables import BLOCK_SIZE

log = logging.getLogger(__name__)

CURSOR_FILE = "forwarded.json"
TIMEOUT_SECONDS = 10
MAX_REQUEST_RECORDS, MAX_REQUEST_BYTES = 512, 3 * 2**20
_IDLE_INTERVAL_SECONDS = 0.5
_MAX_RETRY_AFTER_SECONDS = 300
_RETRY_BACKOFF = Backoff(initial_seconds=0.2, max_seconds=5)
_HEADER_PATTERN = re.compile(r"\s*([\w!#$%&'*+.^`|~-]+)\s*=\s*([ -~]*?)\s*", re.ASCII)


class ForwardingTarget:
    """An OTLP/HTTP endpoint. Its URL and headers may contain secrets, so no message includes them."""

    def __init__(self, url: str, headers: Sequence[str]) -> None:
        try:
            self._url = httpx.URL(url)
        except httpx.InvalidURL:
            self._url = httpx.URL()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise BadInput("--forward-url must look like http://host:4318")
        pairs = [(match[1], match[2]) for header in headers if (match := _HEADER_PATTERN.fullmatch(unquote(header)))]
        if len(pairs) < len(headers):
            raise BadInput("--forward-header must look like name=value, in printable ASCII")
        self._base_path, is_traces_endpoint = re.subn(r"/v1/traces$", "", self._url.path.rstrip("/"))
        self.kinds = [Kind.SPAN] if is_traces_endpoint else list(SIGNALS)
        self.refused_count = 0
        self.retry_after_seconds = 0
        self._http = httpx.Client(timeout=TIMEOUT_SECONDS, headers=pairs)
        self._http.headers.update({"content-type": "application/x-protobuf", "content-encoding": "gzip"})

    def close(self) -> None:
        self._http.close()

    def send_records(self, records: Sequence[Record], signal: Signal) -> Iterator[Record]:
        """Yield each record once the target has accepted it, or has refused it while accepting other requests."""
        for batch, is_accepted in bisect_on_failure(records, partial(self._try_send, signal=signal)):
            if not is_accepted:
                self.probe(signal)
                self.refused_count += 1
                log.warning("the forwarding target refuses record %d of log %s", batch[0].seq, batch[0].log_id)
            yield from batch

    def probe(self, signal: Signal) -> None:
        """Raise `UnavailableError` unless the target accepts an empty request."""
        if not self._post_request(b"", signal):
            raise UnavailableError("the forwarding target refuses even an empty request")

    def _try_send(self, records: Sequence[Record], signal: Signal) -> bool:
        body = encode_request(records, signal)
        return (len(body) <= MAX_REQUEST_BYTES or len(records) == 1) and self._post_request(body, signal)

    def _post_request(self, body: bytes, signal: Signal) -> bool:
        """Return False if the target refuses `body` as invalid or too large. Other failures raise."""
        url = self._url.copy_with(path=f"{self._base_path}/v1/{signal}")
        try:
            response = self._http.post(url, content=gzip.compress(body, 1))
        except httpx.HTTPError as error:
            raise UnavailableError(f"the forwarding target cannot be reached ({type(error).__name__})") from None
        if response.status_code in (400, 413):
            return False
        if not response.is_success:  # includes statuses that OTLP defines as final: a wrong key must lose no record
            retry_after = response.headers.get("retry-after", "")
            is_numeric = re.fullmatch("[0-9]{1,9}", retry_after)
            self.retry_after_seconds = min(int(retry_after), _MAX_RETRY_AFTER_SECONDS) if is_numeric else 0
            raise UnavailableError(f"the forwarding target responded with {response.status_code} at /v1/{signal}")
        try:  # the response for logs has the same field numbers
            self.refused_count += ExportTraceServiceResponse.FromString(response.content).partial_success.rejected_spans
        except DecodeError:
            if "html" in response.headers.get("content-type", ""):
                raise UnavailableError("the forwarding target responded with a web page, not OTLP") from None
        return True


class OtlpForwarder(PeriodicComponent):
    """Runs on the coordinator, and forwards every log up to its materialized offset."""

    def __init__(
        self, target: ForwardingTarget, client: ClickHouseClient, pipeline: Pipeline, state_directory: Path
    ) -> None:
        super().__init__("forwarder", _IDLE_INTERVAL_SECONDS)
        self._target, self._client, self._pipeline = target, client, pipeline
        self._cursor_path = state_directory / CURSOR_FILE
        self._cursor: dict[str, int] = {}
        self._sent_seqs = defaultdict[str, set[int]](set)
        """By log id, the records beyond the cursor that were sent: one batch may need several requests."""
        self._current_scan: Iterator[None] | None = None
        self._error: str | None = None
        self._failure_count = 0

    def start(self) -> None:
        path = self._cursor_path
        text = path.read_text("utf-8-sig", "replace") if path.exists() else "{}"
        try:
            self._cursor = TypeAdapter(dict[str, NonNegativeInt]).validate_json(text)
        except ValidationError:
            raise BadInput(f"{path} must map log ids to numbers; delete it to forward everything again") from None

    def run_once(self) -> None:
        """Send at most one batch, which bounds the time that a shutdown waits."""
        self.interval_seconds = _IDLE_INTERVAL_SECONDS
        if not self._pipeline.is_coordinator:
            return
        try:
            self._current_scan = self._current_scan or self._forward_logs()
            next(self._current_scan)
            self.interval_seconds = 0
        except StopIteration:
            self._current_scan = None
        except UnavailableError as error:
            self._schedule_retry(str(error))
            return
        self._error, self._failure_count = None, 0

    def stop(self) -> None:
        self._target.close()

    def get_status(self) -> dict[str, Any]:
        end_offsets = {**self._pipeline.end_offsets, self._pipeline.log_id: self._pipeline.next_seq}
        lags = (max(end_seq - self._cursor.get(log_id, 0), 0) for log_id, end_seq in end_offsets.items())
        return {
            "unforwarded_records": sum(lags),
            "forward_refused_records": self._target.refused_count,
            "forward_error": self._error,
        }

    def _schedule_retry(self, message: str) -> None:
        if message != self._error:
            log.warning("%s; forwarding will be retried", message)
        self._current_scan = None  # the retry reads the records again, so that it sends nothing erased meanwhile
        self._error, self._failure_count = message, self._failure_count + 1
        backoff_seconds = _RETRY_BACKOFF.get_delay_seconds(self._failure_count)
        self.interval_seconds = max(backoff_seconds, self._target.retry_after_seconds)
        self._target.retry_after_seconds = 0

    def _forward_logs(self) -> Iterator[None]:
        """Forward at most one block of each log, and yield after each batch."""
        for log_id in self._pipeline.end_offsets:
            start_seq = self._cursor.get(log_id, 0)
            block_end_seq = (start_seq // BLOCK_SIZE + 1) * BLOCK_SIZE
            end_seq = min(self._pipeline.get_materialized_offset(log_id), block_end_seq)
            if start_seq >= end_seq:
                continue
            for packed in record_queries.iter_packed_range(self._client, log_id, start_seq, end_seq):
                for records in self._enrich_records(packed, log_id, end_seq):
                    self._send_batch(records, self._sent_seqs[log_id])
                    self._advance_cursor(log_id, records[-1].seq + 1)
                    yield
            self._advance_cursor(log_id, end_seq)

    def _send_batch(self, records: Sequence[Record], sent_seqs: set[int]) -> None:
        for kind in self._target.kinds:
            unsent_records = [record for record in records if record.kind == kind and record.seq not in sent_seqs]
            for record in self._target.send_records(unsent_records, SIGNALS[kind]):
                sent_seqs.add(record.seq)

    def _enrich_records(self, packed: pa.Table, log_id: str, end_seq: int) -> Iterator[list[Record]]:
        """Yield batches of the records in `packed`, with their derived attributes added."""
        attributes_by_seq = span_attributes.load_derived_attributes(self._client, packed)
        if self._pipeline.get_materialized_offset(log_id) < end_seq:
            raise UnavailableError("the derived tables are being rebuilt")
        for start in range(0, packed.num_rows, MAX_REQUEST_RECORDS):
            records = []
            for record in packing.unpack_batch(packed.slice(start, MAX_REQUEST_RECORDS)).to_records():
                if (derived_attributes := attributes_by_seq.get(record.seq, {})) is None:
                    continue
                attributes = {
                    key: value for key, value in record.attributes.items() if key not in span_attributes.ATTRIBUTE_KEYS
                }
                record.attributes = attributes | derived_attributes | {span_attributes.TENANT_KEY: record.tenant}
                records.append(record)
            if records:
                yield records

    def _advance_cursor(self, log_id: str, next_seq: int) -> None:
        if self._cursor.get(log_id) != next_seq:
            cursor = self._cursor | {log_id: next_seq}
            write_atomically(self._cursor_path, orjson.dumps(cursor))
            self._cursor = cursor
            self._sent_seqs[log_id] = {seq for seq in self._sent_seqs[log_id] if seq >= next_seq}
