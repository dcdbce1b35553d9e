"""Acknowledged records survive shutdowns, outages and rejected inserts."""

import os

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from tests.support import otlp
from tests.support.server import Server, run_command, wait_until


def test_directory_lock_and_drain_on_sigterm(disk_path):
    with Server(disk_path / "data", prepared=False) as server:
        second_server = run_command("serve", "--data-dir", server.data_dir, "--http-port", 0, "--grpc-port", 0)
        assert (second_server.returncode, "in use by another threadledger" in second_server.stderr) == (2, True)
        server.send(otlp.encode_traces(otlp.build_chat_span(thread="first")))
        server.send(otlp.encode_traces(otlp.build_chat_span(thread="last")))
        assert server.stop() == 0
        assert [path.stat().st_size < 100 for path in (server.data_dir / "spool").iterdir()] == [True]
        assert server.start().get_thread("last")["spans"] == 1


def test_spool_limit_during_clickhouse_outage(disk_path, clickhouse):
    with Server(disk_path / "data", "--clickhouse-url", clickhouse.url, "--spool-limit-mb", 1) as server:
        server.wait_for_backlog()
        clickhouse.kill()
        responses = []
        while not responses or responses[-1].status_code == 200:
            body = otlp.encode_traces(
                otlp.build_chat_span({"gen_ai.input.messages": os.urandom(50_000).hex()}, thread="outage")
            )
            responses.append(server.send(body, expect=None))
        assert (responses[-1].status_code, responses[-1].headers["Retry-After"]) == (503, "1")
        assert len(responses) > 10
        with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel, pytest.raises(grpc.RpcError) as error:
            channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")(body)
        assert error.value.code() == grpc.StatusCode.UNAVAILABLE
        assert (
            Status.FromString(dict(error.value.trailing_metadata())["grpc-status-details-bin"])
            .details[0]
            .Is(RetryInfo.DESCRIPTOR)
        )
        assert [server.http.get(path).status_code for path in ("/healthz", "/readyz", "/api/v1/threads")] == [
            200,
            503,
            503,
        ]
        assert wait_until(lambda: server.get_status()["problems"].get("shipping")) == "ClickHouse cannot be reached"
        assert server.get_status()["backlog"] >= len(responses) - 1

        clickhouse.start()
        assert server.wait_for_backlog().get_thread("outage")["spans"] == len(responses) - 1
        server.send(body)


def test_unstorable_records_are_set_aside(disk_path, clickhouse):
    with Server(disk_path / "data", "--clickhouse-url", clickhouse.url) as server:
        server.wait_for_backlog()
        clickhouse.execute_sql("ALTER TABLE records ADD CONSTRAINT reject_by_name CHECK name != 'rejected'")
        server.send(
            otlp.encode_traces(otlp.build_span(thread="same-batch"), otlp.build_span("rejected", thread="refused"))
        )
        wait_until(lambda: server.get_status()["set_aside_files"] == 1)
        server.send(otlp.encode_traces(otlp.build_chat_span(thread="after")))
        assert server.wait_for_backlog().get_thread("after")["spans"] == 1
        assert "VIOLATED_CONSTRAINT" in server.log.read_text()

        clickhouse.kill()
        for name in ("before-damage", "damaged", "after-damage"):
            server.send(otlp.encode_traces(otlp.build_chat_span(thread=name)))
        server.kill()
        for path in (server.data_dir / "spool").iterdir():
            path.write_bytes(path.read_bytes().replace(b"damaged", b"DAMAGED"))
        clickhouse.start()
        threads = {thread["thread_id"] for thread in server.start().wait_for_backlog().get("threads")["items"]}
        assert threads == {"same-batch", "after", "before-damage", "after-damage"}
        assert server.get_status()["set_aside_files"] == 2
        assert "the spool file is damaged" in server.log.read_text()
        assert clickhouse.execute_sql("SELECT count() FROM records WHERE name = 'threadledger.set_aside'") == "2\n"
