import json

import grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.processors.redaction.secret_fixtures import SECRETS, generate_random_text
from tests.support import otlp
from tests.support.server import ClickHouse, Server

# Sent with each secret. Finding it proves that the search would have found an unredacted secret.
CANARY = generate_random_text(24)
EXPORT_METHOD = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"


def send_secrets_in_all_fields(server):
    for index, (secret_text, _) in enumerate(SECRETS.values()):
        text = f"{CANARY} {secret_text}"
        attributes = {
            "gen_ai.input.messages": json.dumps([{"role": "user", "parts": [{"type": "text", "content": text}]}]),
            "nested": {"list": [text, text.encode()]},
            "raw": text.encode(),
            text: 1,
        }
        event = Span.Event(name=text, attributes=otlp.build_attributes({"exception.message": text}))
        span = otlp.build_span(text, attributes, thread="planted", error=text, events=[event], trace_state=text)
        body = otlp.encode_traces(
            span,
            otlp.build_chat_span(parent=span, tokens=(index, 1)),
            resource={"process.command_line": text},
            scope=text,
        )
        server.send(body)
        server.send(otlp.encode_logs(otlp.build_log(text, {"note": text}, span=span, body={"message": text})), "logs")
        with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel:
            channel.unary_unary(EXPORT_METHOD)(body, timeout=30)

        # Requests that are refused, in whole or in part, must not be quoted in the log.
        server.send(body[:-3], expect=400)
        server.send({"resourceSpans": text}, expect=400)
        server.send({"resourceSpans": [{"scopeSpans": [{"spans": [{"traceId": text, "name": text}]}]}]}, expect=None)


def find_leaked_secrets(data):
    assert CANARY.encode() in data
    return [name for name, (_, secret) in SECRETS.items() if secret.encode() in data]


def read_all_files(directory):
    return b"\0".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_secrets_never_reach_disk(tmp_path):
    """The data directory, the temporary directory and the log are all under `tmp_path`."""
    (tmp_path / "temporary").mkdir()
    with Server(tmp_path / "data", env={"TMPDIR": str(tmp_path / "temporary")}) as server:
        send_secrets_in_all_fields(server)
        server.kill()
        assert find_leaked_secrets(read_all_files(tmp_path)) == []

        thread = server.start().wait_for_backlog().get_thread("planted")
        assert (thread["spans"], thread["model_calls"]) == (2 * len(SECRETS), len(SECRETS))

    # The engine compresses its files, so its tables are also read back in full.
    with ClickHouse(server.data_dir / "clickhouse") as engine:
        tables = engine.execute_sql(
            "SELECT name FROM system.tables WHERE database = 'threadledger' AND engine LIKE '%MergeTree'"
        )
        rows = "".join(engine.execute_sql(f"SELECT * FROM {table}") for table in tables.split())
        assert "secret_exposed" in rows and "conflicting_resend" not in rows
    assert find_leaked_secrets(rows.encode() + read_all_files(tmp_path)) == []


def test_resend_conflicts_only_if_secret_differs(tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text("redaction:\n  email: classify\n")
    resent_span = otlp.build_chat_span({"note": "ann@example.com"}, thread="retried")
    original_span = otlp.build_chat_span({"password": "one1"}, thread="changed")
    conflicting_span = Span()
    conflicting_span.CopyFrom(original_span)
    next(
        attribute for attribute in conflicting_span.attributes if attribute.key == "password"
    ).value.string_value = "two2"
    new_span = otlp.build_chat_span({"note": "bob@example.com"}, thread="later")

    with Server(tmp_path / "data", "--policy", policy) as server:
        server.send(otlp.encode_traces(resent_span, original_span))
        server.kill()
        policy.write_text("redaction:\n  email: mask\n")
        server.start().send(otlp.encode_traces(resent_span, conflicting_span, new_span))
        findings = server.wait_for_backlog().get("findings", kind="conflicting_resend")["items"]
        assert [finding["thread_id"] for finding in findings] == ["changed"]
        stored = server.get(f"traces/{new_span.trace_id.hex()}/spans/{new_span.span_id.hex()}")
        assert "b***@example.com" in json.dumps(stored)
