import gzip
import json
import socket
import threading
import zlib
from compression import zstd
from pathlib import Path

import grpc
import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.grpc.log_exporter import OTLPLogExporter as GrpcLogs
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcSpans
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter as HttpLogs
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpSpans
from opentelemetry.logs import LogRecord
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tests.support import otlp
from threadledger.receiver.limits import MAX_REQUEST_BYTES

EXAMPLES = Path(__file__).parents[3] / "shared" / "public" / "otlp"


def send_grpc_request(server, body, service="trace.v1.TraceService", **options):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel:
        return channel.unary_unary(f"/opentelemetry.proto.collector.{service}/Export")(body, timeout=60, **options)


@pytest.mark.parametrize("transport", ["http", "http-gzip", "http-deflate", "grpc", "grpc-gzip"])
def test_exporter_spans_produce_thread_cost(server, transport, monkeypatch):
    protocol, _, compression = transport.partition("-")
    monkeypatch.setenv(
        "OTEL_EXPORTER_OTLP_ENDPOINT", server.url if protocol == "http" else f"http://127.0.0.1:{server.grpc_port}"
    )
    if protocol == "http":
        exporters = [
            exporter_class(compression=Compression(compression or "none")) for exporter_class in (HttpSpans, HttpLogs)
        ]
    else:
        exporters = [
            exporter_class(compression=grpc.Compression.Gzip if compression else None)
            for exporter_class in (GrpcSpans, GrpcLogs)
        ]
    tracer_provider, logger_provider = TracerProvider(), LoggerProvider()
    tracer_provider.add_span_processor(BatchSpanProcessor(exporters[0]))
    logger_provider.add_log_record_processor(BatchLogRecordProcessor(exporters[1]))
    usage = {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}
    call = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o-2024-08-06", **usage}
    tracer = tracer_provider.get_tracer("test")
    with (
        tracer.start_as_current_span("agent", attributes={"gen_ai.conversation.id": transport, **usage}),
        tracer.start_as_current_span("GET /orders"),
        tracer.start_as_current_span("chat", attributes=call) as chat,
    ):
        logger_provider.get_logger("test").emit(LogRecord(body="thinking aloud"))
    tracer_provider.shutdown()
    logger_provider.shutdown()

    thread = server.wait_for_backlog().get_thread(transport)
    assert (thread["spans"], thread["model_calls"], thread["cost_usd"]) == (3, 1, "0.0035")
    context = chat.get_span_context()
    assert "thinking aloud" in json.dumps(server.get(f"traces/{context.trace_id:032x}/spans/{context.span_id:016x}"))


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", lambda body: gzip.compress(body[:9]) + gzip.compress(body[9:])),
        ("zstd", zstd.compress),
        ("deflate", zlib.compress),
        ("DEFLATE", lambda body: zlib.compress(body, wbits=-15)),
    ],
)
def test_decompression_and_size_limit(server, encoding, compress):
    headers = {"Content-Encoding": encoding}
    server.send(compress(otlp.encode_traces(otlp.build_chat_span(thread=encoding))), headers=headers)
    server.send(compress(bytes(MAX_REQUEST_BYTES + 1)), headers=headers, expect=413)
    server.send(compress(otlp.encode_traces(otlp.build_chat_span(thread=encoding)))[:-9], headers=headers, expect=400)
    assert server.wait_for_backlog().get_thread(encoding)["spans"] == 1


def test_invalid_id_gives_partial_success(server):
    initial_refused_count = server.get_status()["refused_records"]
    body = otlp.encode_traces(
        otlp.build_chat_span(thread="kept"), otlp.build_chat_span(span_id=b""), otlp.build_chat_span(trace_id=bytes(16))
    )
    for response in (server.send(body).content, send_grpc_request(server, body)):
        partial = ExportTraceServiceResponse.FromString(response).partial_success
        assert partial.rejected_spans == 2
        assert "span id" in partial.error_message and "trace id" in partial.error_message
    response = server.send({"resourceSpans": [{"scopeSpans": [{"spans": [{"traceId": "nonsense"}]}]}]})
    assert response.json()["partialSuccess"]["rejectedSpans"] == "1"
    assert server.wait_for_backlog().get_thread("kept")["spans"] == 1
    assert server.get_status()["refused_records"] == initial_refused_count + 5
    assert "threadledger_refused_records_total" in server.http.get("/metrics").text


def test_extreme_timestamps_are_accepted(server):
    time_ranges = [(0, 0), (2**64 - 1, 2**64 - 1), (2**62, 5), (1_700_000_000, 1_700_000_001)]
    server.send(
        otlp.encode_traces(
            *(
                otlp.build_chat_span(thread="clocks", start_time_unix_nano=start_ns, end_time_unix_nano=end_ns)
                for start_ns, end_ns in time_ranges
            )
        )
    )
    assert (
        server.wait_for_backlog().get_thread("clocks")["model_calls"]
        == len(server.get_thread("clocks", "/spans")["items"])
        == 4
    )


def test_empty_response_matches_content_type(server):
    for body, content_type, content in ((b"", "application/x-protobuf", b""), ({}, "application/json", b"{}")):
        for signal in ("traces", "logs"):
            response = server.send(body, signal)
            assert (response.headers["content-type"], response.content) == (content_type, content)


def test_undecodable_body_error_status(server):
    assert "not OTLP protobuf" in Status.FromString(server.send(b"\xff\xff", expect=400).content).message
    assert (
        "not OTLP JSON" in server.send(b"{", headers={"Content-Type": "application/json"}, expect=400).json()["message"]
    )
    server.send(b"x", headers={"Content-Type": "text/plain"}, expect=415)
    server.send(b"x", headers={"Content-Encoding": "br"}, expect=415)
    with pytest.raises(grpc.RpcError) as refusal:
        send_grpc_request(server, b"\xff\xff")
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_request_size_limit(server):
    send_grpc_request(
        server, otlp.encode_traces(otlp.build_chat_span({"gen_ai.input.messages": "A" * 6_000_000}, thread="image"))
    )
    assert server.wait_for_backlog().get_thread("image")["spans"] == 1
    with pytest.raises(grpc.RpcError) as refusal:
        send_grpc_request(server, bytes(MAX_REQUEST_BYTES + 1), compression=grpc.Compression.Gzip)
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        headers = "POST /v1/traces HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/x-protobuf\r\n"
        connection.sendall(f"{headers}Content-Length: {MAX_REQUEST_BYTES + 1}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_chunked_body_is_accepted(server):
    body = otlp.encode_traces(otlp.build_chat_span(thread="chunked"))
    server.http.post(
        "/v1/traces", content=iter([body[:20], body[20:]]), headers={"Content-Type": "application/x-protobuf"}
    )
    assert server.wait_for_backlog().get_thread("chunked")["spans"] == 1


def test_metrics_are_reported_as_rejected(server):
    request = ExportMetricsServiceRequest()
    request.resource_metrics.add().scope_metrics.add().metrics.add(sum={"data_points": [{"as_int": 1}, {"as_int": 2}]})
    body = request.SerializeToString()
    for response in (
        server.send(body, "metrics").content,
        send_grpc_request(server, body, "metrics.v1.MetricsService"),
    ):
        partial = ExportMetricsServiceResponse.FromString(response).partial_success
        assert (partial.rejected_data_points, "not stored" in partial.error_message) == (2, True)


@pytest.mark.skipif(not EXAMPLES.exists(), reason="the public OTLP examples are not beside the checkout")
def test_specification_examples_are_accepted(server):
    for name, signal in {"trace": "traces", "logs": "logs", "events": "logs", "metrics": "metrics"}.items():
        response = server.send(json.loads((EXAMPLES / f"{name}.json").read_text()), signal).json()
        assert ("partialSuccess" in response) == (signal == "metrics")
    assert (
        server.wait_for_backlog().get("traces/5B8EFFF798038103D269B633813FC60C/spans/EEE19B7EC3C1B174")["span_id"]
        == "eee19b7ec3c1b174"
    )


def test_stalled_grpc_calls_do_not_block_others(server):
    released = threading.Event()

    def block_until_released():
        released.wait()
        yield from ()

    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel:
        export = channel.stream_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        stalled = [export.future(block_until_released()) for _ in range(40)]
        try:
            send_grpc_request(server, otlp.encode_traces(otlp.build_chat_span(thread="past the stalled")))
            assert not any(call.done() for call in stalled)
        finally:
            released.set()
        assert {call.code() for call in stalled} == {grpc.StatusCode.INVALID_ARGUMENT}
    assert server.wait_for_backlog().get_thread("past the stalled")["model_calls"] == 1
