"""Three servers on one ClickHouse. The tests share them, and one test replaces the coordinator."""

import contextlib
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import otlp
from tests.support.server import ClickHouse, Server, run_command, wait_until
from tests.support.workload import Workload

POLICY = """
redaction:
  patterns:
    - {name: %s, pattern: '%s-[0-9]{6}', action: redact}
"""


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fleet")
    (directory / "digest.key").write_text("a secret that all three receivers share\r\n")
    (directory / "policy.yaml").write_text(POLICY % ("badge", "BADGE"))
    with contextlib.ExitStack() as exit_stack:
        engine = exit_stack.enter_context(ClickHouse(directory / "engine"))
        shared_options = ["--clickhouse-url", engine.url, "--digest-key-file", directory / "digest.key"]
        coordinator_options = ["--policy", directory / "policy.yaml", "--user-attribute", "shop.customer"]
        coordinator = exit_stack.enter_context(Server(directory / "coordinator", *shared_options, *coordinator_options))
        receivers = [
            Server(directory / name, *shared_options, "--coordinator-url", coordinator.url)
            for name in ("second", "third")
        ]
        with ThreadPoolExecutor() as pool:
            list(pool.map(exit_stack.enter_context, receivers))
        yield SimpleNamespace(
            directory=directory, engine=engine, shared_options=shared_options, servers=[coordinator, *receivers]
        )


def post_as_operator(server, path, body=None):
    return server.http.post(f"/api/v1/{path}", json=body, headers={"Authorization": f"Bearer {server.token}"})


def assert_ledger_is_valid(coordinator, logs):
    def verify_when_sealed():
        report = post_as_operator(coordinator, "ledger/verify").json()
        assert report["intact"], report
        return not report["unsealed_records"] and report

    assert wait_until(verify_when_sealed, poll_interval=0.5)["logs"] == logs


def ingest_and_read_note(server, text):
    span = otlp.build_span(attrs={"note": text})
    server.send(otlp.encode_traces(span))
    return str(server.wait_for_backlog().get(f"traces/{span.trace_id.hex()}/spans/{span.span_id.hex()}"))


def test_split_traces_count_once_despite_kill(deployment):
    rng, workload = random.Random(9), Workload(9, "lean")
    spans = [
        span
        for body in workload.generate_requests(3000)
        for span in ExportTraceServiceRequest.FromString(body).resource_spans[0].scope_spans[0].spans
    ]
    rng.shuffle(spans)
    bodies = [
        otlp.encode_traces(*spans[start : start + 50], resource={"service.name": "split"})
        for start in range(0, len(spans), 50)
    ]
    killed_server = deployment.servers[2]

    def send_until_accepted(body):
        while True:
            with contextlib.suppress(httpx.TransportError):
                return rng.choice(deployment.servers).send(body)

    with ThreadPoolExecutor(3) as pool:
        send_results = pool.map(send_until_accepted, bodies[:40])
        wait_until(lambda: killed_server.get_status()["accepted_records"] >= 200, poll_interval=0.001)
        killed_server.kill()
        list(send_results)
        killed_server.start()
        list(pool.map(send_until_accepted, bodies[40:] + rng.sample(bodies[:40], 3)))

    for server in deployment.servers:
        server.wait_for_backlog()
    for server in deployment.servers:
        assert server.get("usage", service="split")["spans"] == workload.span_count
        threads_by_id = {
            thread["thread_id"]: thread for thread in server.get("threads", limit=1000, service="split")["items"]
        }
        assert threads_by_id.keys() == workload.threads.keys()
        for thread_id, expected in workload.threads.items():
            assert {name: threads_by_id[thread_id][name] for name in expected} == expected
    assert (
        deployment.engine.execute_sql("SELECT max(n) FROM (SELECT uniq(log_id) AS n FROM spans GROUP BY trace_id)")
        == "3\n"
    )
    assert deployment.engine.execute_sql("SELECT count() - uniqExact(log_id, seq) FROM records") == "0\n"
    assert_ledger_is_valid(deployment.servers[0], logs=3)


def test_policy_and_mapping_reach_receivers(deployment):
    coordinator, *receivers = deployment.servers
    assert "[REDACTED:badge]" in ingest_and_read_note(receivers[0], "BADGE-123456")
    receivers[1].send(otlp.encode_traces(otlp.build_chat_span({"shop.customer": "c-77"}, thread="mapped")))
    receivers[1].wait_for_backlog()
    assert deployment.engine.execute_sql("SELECT count() FROM records WHERE position(personal, 'c-77')") == "1\n"

    previous_version = coordinator.get_status()["policy_version"]
    (deployment.directory / "policy.yaml").write_text(POLICY % ("locker", "LOCKER"))
    for server in receivers:
        wait_until(lambda server=server: server.get_status()["policy_version"] != previous_version)
    assert "[REDACTED:locker]" in ingest_and_read_note(receivers[1], "LOCKER-654321")


def test_second_coordinator_and_wrong_key_fail(deployment):
    def run_serve(name, *options):
        ports = ["--http-port", 0, "--grpc-port", 0]
        return run_command("serve", "--data-dir", deployment.directory / name, *ports, *options, timeout=60)

    with ThreadPoolExecutor() as pool:
        second_coordinator = pool.submit(run_serve, "rival", *deployment.shared_options)
        keyless_receiver = pool.submit(
            run_serve, "keyless", *deployment.shared_options[:2], "--coordinator-url", deployment.servers[0].url
        )
    assert (second_coordinator.result().returncode, "--coordinator-url" in second_coordinator.result().stderr) == (
        2,
        True,
    )
    assert (keyless_receiver.result().returncode, "--digest-key-file" in keyless_receiver.result().stderr) == (2, True)
    assert deployment.servers[0].get_status()["coordinator"]


def test_coordinator_failover(deployment):
    old_coordinator, receiver, _ = deployment.servers
    request = {"tool": "lookup_order", "arguments": {"id": 1}, "thread_id": "gated", "call_id": "call-1"}
    claim = f"proposals/{receiver.http.post('/api/v1/proposals', json=request).json()['id']}/claim"
    action = {"tool": "lookup_order", "arguments": {"id": 1}}
    assert receiver.http.post(f"/api/v1/{claim}", json=action).json()["granted"]
    old_coordinator.send(otlp.encode_traces(otlp.build_chat_span(thread="handover")))
    wait_until(lambda: not old_coordinator.wait_for_backlog().get_status()["unsealed_records"])
    policy = old_coordinator.get_status()["policy_version"]

    old_coordinator.process.send_signal(signal.SIGSTOP)
    deployment.engine.execute_sql("TRUNCATE TABLE usage_hours")  # simulates a crash between the inserts into two tables
    receiver.send(otlp.encode_traces(otlp.build_chat_span(thread="handover")))
    assert receiver.get_status()["backlog"] > 0
    with Server(
        deployment.directory / "successor", *deployment.shared_options, "--user-attribute", "shop.customer"
    ) as successor:
        receiver.wait_for_backlog()
        assert successor.wait_for_backlog().get_thread("handover")["cost_usd"] == "0.007"
        assert successor.get("usage")["spans"] == int(deployment.engine.execute_sql("SELECT count() FROM spans FINAL"))
        assert successor.get_status()["policy_version"] == policy
        assert successor.http.post(f"/api/v1/{claim}", json=action).json()["reason"] == "claimed"

        max_row_version = deployment.engine.execute_sql("SELECT max(version) FROM spans")
        old_coordinator.process.send_signal(signal.SIGCONT)
        wait_until(lambda: not old_coordinator.get_status()["coordinator"])
        assert deployment.engine.execute_sql("SELECT max(version) FROM spans") == max_row_version
        assert old_coordinator.http.post("/api/v1/proposals", json=request | {"call_id": "call-2"}).status_code == 503
        assert_ledger_is_valid(successor, logs=4)

        # This comes last, because a server that has had a key always requires credentials.
        key = post_as_operator(successor, "keys", {"name": "agent", "permissions": ["ingest"]}).json()
        body, bearer = otlp.encode_traces(otlp.build_span()), {"Authorization": f"Bearer {key['secret']}"}
        for server in deployment.servers[1:]:
            wait_until(lambda server=server: server.send(body, expect=None).status_code == 401)
            server.send(body, headers=bearer)
        successor.http.delete(f"/api/v1/keys/{key['id']}", headers={"Authorization": f"Bearer {successor.token}"})
        for server in deployment.servers[1:]:
            wait_until(lambda server=server: server.send(body, headers=bearer, expect=None).status_code == 401)


def test_empty_digest_key_is_rejected(tmp_path):
    (key_path := tmp_path / "empty.key").touch()
    ports = ("--http-port", 0, "--grpc-port", 0)
    result = run_command("serve", "--data-dir", tmp_path / "data", *ports, "--digest-key-file", key_path)
    assert (result.returncode, "the minimum is 32" in " ".join(result.stderr.split())) == (2, True)
