"""OTLP forwarding of stored records."""

import gzip
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import otlp
from tests.support.server import Server, wait_until
from threadledger.errors import BadInput
from threadledger.exporters.otlp_forwarder import ForwardingTarget

SECRET = "sk-proj-" + "Ab3dEf6hIj9kLm2n" * 3


def wait_until_forwarded(server):
    wait_until(lambda: not server.wait_for_backlog().get_status()["unforwarded_records"])


def test_forwarding_survives_outage_and_crash(tmp_path):
    with Server(tmp_path / "target") as target, Server(tmp_path / "source", "--forward-url", target.url) as source:
        root = otlp.build_agent_span(thread="relayed")
        call = otlp.build_chat_span({"gen_ai.input.messages": f"my key is {SECRET}"}, parent=root)
        source.send(otlp.encode_traces(root, call))
        source.send(otlp.encode_traces(call))
        wait_until_forwarded(source)

        target.kill()
        for _ in range(3):
            source.send(otlp.encode_traces(*(otlp.build_chat_span(parent=root) for _ in range(400))))
        source.send(otlp.encode_logs(otlp.build_log("note", {"text": "kept"}, span=call)), "logs")
        assert source.wait_for_backlog().get_thread("relayed")["spans"] == 1202
        assert "cannot be reached" in wait_until(lambda: source.get_status()["forward_error"])
        assert source.get_status()["unforwarded_records"] >= 1201
        source.kill()
        target.start()
        wait_until_forwarded(source.start())

        assert target.wait_for_backlog().get_status()["accepted_records"] == 1201
        target_thread, source_thread = target.get_thread("relayed"), source.get_thread("relayed")
        assert (
            (target_thread["spans"], target_thread["cost_usd"])
            == (source_thread["spans"], source_thread["cost_usd"])
            == (1202, "4.2035")
        )
        attributes = target.get(f"traces/{call.trace_id.hex()}/spans/{call.span_id.hex()}")["attributes"]
        assert (attributes["threadledger.thread_id"], attributes["threadledger.cost_usd"]) == ("relayed", 0.0035)
        assert attributes["threadledger.agent"] == "support"


class MockTargetHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response(
            self.get_response_status(gzip.decompress(self.rfile.read(int(self.headers["Content-Length"]))))
        )
        self.end_headers()

    def log_message(self, *_):
        pass


class RejectingHandler(MockTargetHandler):
    """Blocks until `unblocked` is set, then responds with `status`, or with 400 if a span is named `rejected`."""

    def get_response_status(self, body):
        self.server.requests.append((self.headers["X-Team"], body))
        self.server.unblocked.wait(30)
        sources = ExportTraceServiceRequest.FromString(body).resource_spans
        names = [span.name for source in sources for scope in source.scope_spans for span in scope.spans]
        status = 400 if "rejected" in names else self.server.status
        self.server.accepted_names += names if status == 200 else []
        return status


def test_failing_target_does_not_block_ingest(tmp_path):
    target = ThreadingHTTPServer(("127.0.0.1", 0), RejectingHandler)
    target.requests, target.accepted_names, target.unblocked, target.status = [], [], threading.Event(), 401
    threading.Thread(target=target.serve_forever, daemon=True).start()
    options = ["--forward-url", f"http://127.0.0.1:{target.server_port}/v1/traces", "--forward-header", "X-Team=a%20=b"]
    with target, Server(tmp_path / "source", *options) as source:
        source.send(otlp.encode_traces(otlp.build_span("first", {"note": SECRET})))
        wait_until(lambda: target.requests)
        source.send(otlp.encode_traces(otlp.build_span("rejected"), otlp.build_span("second", thread="meanwhile")))
        source.send(otlp.encode_logs(otlp.build_log("note")), "logs")
        assert source.wait_for_backlog().get_thread("meanwhile")["spans"] == 1
        assert target.accepted_names == []

        target.unblocked.set()
        assert "401" in wait_until(lambda: source.get_status()["forward_error"])
        target.status = 200
        wait_until_forwarded(source)
        target.shutdown()
        assert target.accepted_names == ["first", "second"]
        assert source.get_status()["forward_refused_records"] == 1
    assert {header for header, _ in target.requests} == {"a =b"}
    assert b"[REDACTED:credential]" in target.requests[0][1]
    assert not any(SECRET.encode() in body for _, body in target.requests)


class RateLimitedHandler(MockTargetHandler):
    """Accepts at most two records per request, and responds to the next request with 429. Without `accepts_logs`, logs
    get 404.
    """

    def get_response_status(self, body):
        server = self.server
        names = [name.decode() for name in re.findall(rb"record-\d", body)]
        if self.path == "/v1/logs" and not server.accepts_logs:
            status, server.not_found_count = 404, server.not_found_count + 1
        else:
            status = 413 if len(names) > 2 else 429 if server.is_rate_limited else 200
        server.is_rate_limited = status == 200
        server.accepted_names += names if status == 200 else []
        return status


def test_accepted_records_are_not_resent(tmp_path):
    target = ThreadingHTTPServer(("127.0.0.1", 0), RateLimitedHandler)
    target.accepted_names, target.is_rate_limited, target.accepts_logs, target.not_found_count = [], False, False, 0
    threading.Thread(target=target.serve_forever, daemon=True).start()
    with target, Server(tmp_path / "source") as source:
        source.send(otlp.encode_traces(*(otlp.build_span(f"record-{number}") for number in range(6))))
        source.send(otlp.encode_logs(otlp.build_log("record-6")), "logs")
        assert source.wait_for_backlog().stop() == 0
        source.options += ["--forward-url", f"http://127.0.0.1:{target.server_port}"]
        source.start()
        wait_until(lambda: target.not_found_count > 2 or len(target.accepted_names) > 6)
        assert target.accepted_names == [f"record-{number}" for number in range(6)]

        target.accepts_logs = True
        wait_until_forwarded(source)
        target.shutdown()
    assert target.accepted_names == [f"record-{number}" for number in range(7)]


@pytest.mark.parametrize(
    ("url", "header"), [("collector:4318", "a=b"), ("http://", "a=b"), ("http://127.0.0.1:1", "Bearer hush")]
)
def test_invalid_target_error_omits_secret(url, header):
    with pytest.raises(BadInput, match="--forward-") as error:
        ForwardingTarget(url, [header])
    assert "hush" not in str(error.value)
