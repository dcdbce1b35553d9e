import gzip
import io
import json

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from threadledger.errors import BadInput
from threadledger.receiver import file_reader
from threadledger.receiver.decoder import decode_request
from threadledger.receiver.encoder import encode_requests
from threadledger.records.record import Kind, Record

SOURCE = {"resource": {"service.name": "shop"}, "scope": {"name": "s", "version": "", "attributes": {}}}
RECORDS = [
    Record(kind, "ab" * 16, f"{number:016x}", name='é } "resourceLogs": [', start=number, source=SOURCE)
    for number, kind in enumerate([Kind.SPAN, Kind.SPAN, Kind.LOG], 1)
]
LINES, MESSAGES = (
    [body for record in RECORDS for _, body in encode_requests([record], encoding)] for encoding in ("json", "protobuf")
)
JSONL = b"\n".join(LINES) + b"\n"
PRETTY = "\n".join(json.dumps(json.loads(line), indent=2) for line in LINES).encode()
METRICS = ExportMetricsServiceRequest(resource_metrics=[{"scope_metrics": [{"metrics": [{"name": "m", "sum": {}}]}]}])


def frame_bodies(bodies, compress=bytes):
    return b"".join(file_reader.frame_request(compress(body), "protobuf") for body in bodies)


def read_records(data):
    messages = list(file_reader.read_messages(io.BytesIO(data)))
    assert not any(message.validate()[1] for message in messages)
    combined_requests = file_reader.combine_messages(messages)
    return [
        record
        for signal, encoding, body in combined_requests
        for record in decode_request(body, signal, encoding).batch.to_records()
    ]


FILES_BY_FORMAT = {
    "json lines": JSONL,
    "no last newline": JSONL.strip(),
    "saved on Windows": b"\xef\xbb\xbf\r\n" + JSONL.replace(b"\n", b"\r\n\r\n"),
    "redirected by PowerShell": JSONL.decode().encode("utf-16"),
    "blank first line": b"\n" + PRETTY,
    "snake case": JSONL.replace(b'"resourceSpans"', b'"resource_spans"'),
    "gzip": gzip.compress(JSONL),
    "zstd": file_reader.zstd.compress(JSONL[:50]) + file_reader.zstd.compress(JSONL[50:]),
    "with metrics": JSONL + b'{"resourceMetrics": []}\n{}\n',
    "collector proto": frame_bodies([*MESSAGES, METRICS.SerializeToString(), b""]),
    "collector proto zstd": frame_bodies(MESSAGES, file_reader.zstd.compress),
    "collector json zstd": frame_bodies(LINES, file_reader.zstd.compress),
    "collector native zstd": file_reader.zstd.compress(frame_bodies(MESSAGES)),
}


@pytest.mark.parametrize("file_format", FILES_BY_FORMAT)
def test_file_formats(file_format):
    assert read_records(FILES_BY_FORMAT[file_format]) == RECORDS


def test_bare_protobuf_signal_is_detected():
    assert [read_records(body) for body in MESSAGES] == [[record] for record in RECORDS]


def test_small_requests_are_combined():
    assert len(list(file_reader.combine_messages(file_reader.read_messages(io.BytesIO(JSONL * 100))))) == 2


INVALID_FILES_BY_ERROR = {
    "line 2: not OTLP JSON": b"\n".join([LINES[0], LINES[1][:-20], LINES[2]]),
    "line 5: not OTLP JSON: .* at column": PRETTY.replace(b'"attributes":', b'"attributes"', 1),
    "line 5: not an OTLP request": JSONL + b'\n{"spans": []}',
    "line 1: not OTLP JSON: .*must be a list": b'{"resourceSpans": 5}',
    "line 1: a JSON array": b"[" + LINES[0] + b"]",
    "line 1: .*top level": b'{"data": ' + LINES[0] + b"}",
    "message 3: the file is truncated": frame_bodies(MESSAGES)[:-3],
    "message 1: not OTLP protobuf": MESSAGES[0][:-3],
    "message 2: its length": frame_bodies(MESSAGES[:1]) + b"\xff" * 8,
    "message 1: the request is larger": frame_bodies([bytes(65 * 2**20)], file_reader.zstd.compress),
    "corrupt or truncated": gzip.compress(JSONL)[:-12],
}


@pytest.mark.parametrize("error_pattern", INVALID_FILES_BY_ERROR)
def test_invalid_file_error_names_location(error_pattern):
    with pytest.raises(BadInput, match=error_pattern):
        read_records(INVALID_FILES_BY_ERROR[error_pattern])
