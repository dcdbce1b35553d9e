import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub

from tests.support import otlp
from tests.support.identity import Caller, create_certificate, create_operator
from tests.support.server import Server, build_environment, run_command, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A TLS server whose first key is created before its first start."""
    directory = tmp_path_factory.mktemp("keys")
    process = run_command("keys", "create", "first", "--allow", "ingest,read-totals", "--data-dir", directory / "data")
    assert process.returncode == 0, process.stderr
    cert, key = create_certificate(directory)
    with Server(directory / "data", "--tls-cert", cert, "--tls-key", key) as server_process:
        server_process.first_caller, server_process.cert = Caller(server_process, process.stdout.strip()), cert
        yield server_process


def test_open_server_cannot_approve(shared_server):
    assert shared_server.get("whoami", {"Authorization": "Bearer meant-for-another"})["subject"] == "anonymous"
    response = shared_server.http.post("/api/v1/proposals/0/decisions", json={"decision": "approve", "digest": ""})
    assert (response.status_code, "keys create" in response.text) == (403, True)


def test_open_server_requires_loopback(tmp_path):
    ports = ["--http-port", 0, "--grpc-port", 0]
    process = run_command("serve", "--data-dir", tmp_path, "--host", "0.0.0.0", *ports, timeout=60)
    assert process.returncode == 2
    assert "threadledger keys create" in process.stderr


def test_both_ports_use_tls(server):
    request = ExportTraceServiceRequest.FromString(otlp.encode_traces(otlp.build_chat_span(thread="tls")))
    address, metadata = f"127.0.0.1:{server.grpc_port}", [("authorization", f"Bearer {server.first_caller.secret}")]
    with grpc.secure_channel(address, grpc.ssl_channel_credentials(server.cert.read_bytes())) as channel:
        TraceServiceStub(channel).Export(request, metadata=metadata, timeout=30)
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError):
        TraceServiceStub(channel).Export(request, metadata=metadata, timeout=30)
    server.wait_for_backlog()
    assert server.url.startswith("https://")
    assert server.first_caller.get("threads/tls")["model_calls"] == 1

    agent_command = [sys.executable, "-c", "from threadledger_sdk.gate import Gate; Gate().action('t').__enter__()"]
    env = build_environment(THREADLEDGER_URL=server.url, THREADLEDGER_API_KEY=server.first_caller.secret)
    assert subprocess.run(agent_command, env=env | {"SSL_CERT_FILE": str(server.cert)}).returncode == 0
    assert "CERTIFICATE_VERIFY_FAILED" in subprocess.run(agent_command, env=env, capture_output=True, text=True).stderr


def test_cli_list_and_revoke_are_audited(server):
    admin, revoked_caller = (
        Caller.create(server, "administer", person="root@example.com"),
        Caller.create(server, "ingest"),
    )
    run_options = {"env": {"THREADLEDGER_API_KEY": admin.secret, "SSL_CERT_FILE": str(server.cert)}}
    assert run_command("keys", "revoke", revoked_caller.id, "--url", server.url, **run_options).returncode == 0
    assert "revoked" in revoked_caller.get("whoami", 401)["detail"]
    [line] = [line for line in server.run_command("keys", "list").stdout.splitlines() if revoked_caller.id in line]
    assert line.split()[-1] == "revoked"
    latest = json.loads(server.run_command("audit", "--json").stdout)["items"][0]
    assert (latest["action"], latest["actor"]) == ("key.revoked", "root@example.com")
    assert (latest["credential"], latest["details"]["key_id"]) == (f"key:{admin.id}", revoked_caller.id)


def test_secret_is_returned_only_once(server):
    key = Caller.create(server, "ingest")
    responses = json.dumps([create_operator(server).get("keys"), create_operator(server).get("audit")])
    assert key.id in responses
    assert key.secret not in responses


def test_key_expires(server):
    expiry = (datetime.now(UTC) + timedelta(seconds=0.7)).isoformat()
    key = Caller.create(server, "ingest", expires=expiry)
    wait_until(lambda: "expired" in server.http.get("/api/v1/whoami", headers=key.headers).text, poll_interval=0.1)


def test_administrator_is_limited_to_tenant(server):
    admin = Caller.create(server, "administer", tenant="acme")
    request = {"name": "new", "permissions": ["ingest"]}
    tenant_key = admin.call_api("POST", "keys", request, 201)
    admin.call_api("POST", "keys", request | {"tenant": "default"}, 403)
    admin.call_api("POST", "keys", request | {"permissions": ["approve"]}, 422)
    for permission in ("operate", "monitor"):
        admin.call_api("POST", "keys", request | {"permissions": [permission]}, 403)
        create_operator(server).call_api("POST", "keys", request | {"permissions": [permission], "tenant": "acme"}, 400)
    assert [key["id"] for key in admin.get("keys")["items"]] == [admin.id, tenant_key["id"]]
    assert [entry["details"]["key_id"] for entry in admin.get("audit")["items"]] == [tenant_key["id"], admin.id]

    operator_key = Caller.create(server, "operate")
    admin.call_api("DELETE", f"keys/{operator_key.id}", expect=404)
    Caller.create(server, "administer").call_api("DELETE", f"keys/{operator_key.id}", expect=403)
