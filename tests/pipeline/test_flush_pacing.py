"""A flush is deferred only while no client can observe the delay."""

import time
from dataclasses import replace

import httpx
import pytest

from tests.support import otlp
from tests.support.server import Server, wait_until
from threadledger.common.settings import Settings
from threadledger.governance.auth.identity import SERVER_IDENTITY
from threadledger.pipeline import flush_pacing, spool_flusher
from threadledger.processors.policy import DEFAULT_TEXT
from threadledger.runtime import server as serving
from threadledger.runtime.wiring.core import can_defer_flush

INFINITE_SECONDS = 1e9


class DeferringServer:
    """An in-process server that defers small batches indefinitely."""

    def __init__(self, app, http):
        self.app, self.http = app, http

    def send(self, thread, spans=1):
        body = otlp.encode_traces(*(otlp.build_chat_span(thread=thread) for _ in range(spans)))
        self.http.post(
            "/v1/traces", content=body, headers={"Content-Type": "application/x-protobuf"}
        ).raise_for_status()

    def send_deferred(self, thread):
        self.send(thread)
        time.sleep(2 * spool_flusher.FLUSH_INTERVAL_SECONDS)

    def wait_until_materialized(self):
        return wait_until(lambda: not self.app.core.pipeline.backlog)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    settings = Settings(data_dir=tmp_path_factory.mktemp("pace"), http_port=0, grpc_port=0)
    with (
        pytest.MonkeyPatch.context() as patch,
        serving.run_server(settings) as (app, url),
        httpx.Client(base_url=url, timeout=60, trust_env=False) as http,
    ):
        for name, seconds in {
            "READER_IDLE_INTERVAL_SECONDS": INFINITE_SECONDS,
            "READ_WAIT_TIMEOUT_SECONDS": INFINITE_SECONDS,
            "READER_IDLE_TIMEOUT_SECONDS": 0,
        }.items():
            patch.setattr(flush_pacing, name, seconds)
        yield DeferringServer(app, http)


@pytest.fixture
def server(shared_server):
    shared_server.app.core.pipeline.request_flush()
    shared_server.wait_until_materialized()
    return shared_server


@pytest.mark.parametrize(("path", "thread"), [("/api/v1/threads", "for-the-api"), ("/threads", "for-a-page")])
def test_first_read_sees_deferred_records(server, path, thread):
    server.send_deferred(thread)
    assert server.app.core.pipeline.backlog == 1
    assert thread in server.http.get(path).text


def test_probes_and_scrapes_do_not_flush(server):
    server.send_deferred("probed")
    assert [server.http.get(path).status_code for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
    assert 'threadledger_status{field="backlog"} 1.0' in server.http.get("/metrics").text


def test_no_deferral_while_reader_is_active(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(flush_pacing, "READER_IDLE_TIMEOUT_SECONDS", INFINITE_SECONDS)
        server.http.get("/api/v1/usage")
        server.send("expected")
        assert server.wait_until_materialized()
    server.http.get("/api/v1/usage")


def test_slow_materialization_removes_delay(monkeypatch):
    monkeypatch.setattr(flush_pacing, "READER_IDLE_TIMEOUT_SECONDS", INFINITE_SECONDS)
    (pacer := flush_pacing.FlushPacer(lambda: True, lambda: 0)).notify_read()
    assert pacer.compute_delay(time.monotonic(), flush_pacing.TARGET_LATENCY_SECONDS, 0, 1) <= 0


def test_deferral_times_out(server, monkeypatch):
    server.send_deferred("long")
    monkeypatch.setattr(flush_pacing, "READER_IDLE_INTERVAL_SECONDS", 1)
    assert server.wait_until_materialized()


def test_large_batch_is_not_deferred(server):
    with server.app.core.materializer.pause():
        server.send("many", flush_pacing.MIN_BATCH_RECORDS)
        wait_until(lambda: server.app.core.spool.first_seq == server.app.core.spool.next_seq)
        assert server.http.get("/api/v1/threads/many").status_code == 404
    assert server.wait_until_materialized()


@pytest.mark.parametrize("option", ["clickhouse_url", "webhook_url", "forward_url", "seal_copy"])
def test_no_deferral_with_external_consumer(server, option):
    core = server.app.core
    assert can_defer_flush(core.settings, core.materializer)
    assert not can_defer_flush(replace(core.settings, **{option: "set"}), core.materializer)


def test_no_deferral_with_user_budget(server):
    policies = server.app.active_policy
    policies.activate("budgets: [{name: per-user, per: user, tokens: 1000000}]", SERVER_IDENTITY.actor)
    assert server.wait_until_materialized()
    server.send("budgeted")
    assert server.wait_until_materialized()
    policies.activate(DEFAULT_TEXT, SERVER_IDENTITY.actor)


def test_read_does_not_wait_for_failing_flush(server):
    server.send_deferred("failing")
    blocking_directory = server.app.core.settings.data_dir / "spool" / f"{server.app.core.spool.next_seq:020}.spool"
    blocking_directory.mkdir()
    try:
        status = server.http.get("/api/v1/status").json()
    finally:
        blocking_directory.rmdir()
    assert (status["backlog"], list(status["problems"])) == (1, ["shipping"])
    wait_until(lambda: not server.app.core.get_problems() and server.http.get("/api/v1/threads/failing").is_success)


def test_read_wait_times_out(server, monkeypatch):
    monkeypatch.setattr(flush_pacing, "READ_WAIT_TIMEOUT_SECONDS", 0.1)
    server.send_deferred("stuck")
    with server.app.core.materializer.pause():
        assert server.http.get("/api/v1/status").json()["backlog"] == 1


def test_deferred_records_visible_after_crash(disk_path):
    with Server(disk_path / "data") as server:
        server.wait_for_backlog().send(otlp.encode_traces(otlp.build_chat_span(thread="crashed")))
        server.kill()
        assert server.start().get_thread("crashed")["spans"] == 1
