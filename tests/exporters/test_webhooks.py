import base64
import hmac
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support import finding_scenarios
from tests.support.finding_scenarios import ThreadBuilder
from tests.support.server import Server, wait_until

KEY = b"a secret for the tests"


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["content-length"])), self.server.status
        self.server.requests.append((status, self.headers, body))
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def receiver():
    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as http:
        http.requests, http.status = [], 204
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield http
        http.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, receiver):
    directory = tmp_path_factory.mktemp("webhooks")
    (directory / "policy.yaml").write_text(finding_scenarios.POLICY)
    options = ["--policy", directory / "policy.yaml", "--webhook-grace", 0]
    options += ["--webhook-url", f"http://127.0.0.1:{receiver.server_port}/hook"]
    options += ["--webhook-secret", f"whsec_{base64.b64encode(KEY).decode()}"]
    with Server(directory / "data", *options) as server_process:
        yield server_process


def list_deliveries(receiver, thread_id, status=204):
    return [
        (headers, body)
        for response_status, headers, body in receiver.requests
        if response_status == status and json.loads(body)["data"]["thread_id"] == thread_id
    ]


def test_findings_and_proposals_are_signed(server, receiver):
    scenario = ThreadBuilder().add_run().add_refund(1)
    finding_scenarios.send_records(server, scenario.items)
    proposal = {"tool": "refund", "arguments": {"amount": 777}, "thread_id": scenario.id}
    assert server.http.post("/api/v1/proposals", json=proposal).json()["state"] == "pending"
    wait_until(lambda: len(list_deliveries(receiver, scenario.id)) == 2)
    for headers, body in list_deliveries(receiver, scenario.id):
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        assert headers["webhook-signature"] == "v1," + base64.b64encode(hmac.digest(KEY, signed, "sha256")).decode()
        assert server.http.get(json.loads(body)["url"]).json()["thread_id"] == scenario.id
        assert b"amount" not in body
    assert {json.loads(body)["type"] for _, body in list_deliveries(receiver, scenario.id)} == {"finding", "proposal"}


def test_delivery_is_retried_unless_cleared(server, receiver):
    delivered, refused, cleared = (ThreadBuilder().add_run().add_refund(1) for _ in range(3))
    finding_scenarios.send_records(server, delivered.items)
    wait_until(lambda: list_deliveries(receiver, delivered.id))
    receiver.status = 500
    finding_scenarios.send_records(server, refused.items)
    wait_until(lambda: list_deliveries(receiver, refused.id, 500) and server.get_status()["webhook"]["error"])
    server.kill()

    receiver.status = 204
    server.options += ["--webhook-grace", "4"]
    finding_scenarios.send_records(server.start(), cleared.items)
    assert server.wait_for_backlog().get("findings", thread_id=cleared.id)["items"]
    finding_scenarios.send_records(server, cleared.add_review("approve", 0.5).items)
    marker = ThreadBuilder().add_run().add_tool_call("shell", 1)
    finding_scenarios.send_records(server.wait_for_backlog(), marker.items)
    wait_until(lambda: list_deliveries(receiver, marker.id) and list_deliveries(receiver, refused.id))
    assert (
        list_deliveries(receiver, refused.id)[0][0]["webhook-id"]
        == list_deliveries(receiver, refused.id, 500)[0][0]["webhook-id"]
    )
    assert (len(list_deliveries(receiver, delivered.id)), len(list_deliveries(receiver, cleared.id))) == (1, 0)
    wait_until(lambda: server.get_status()["webhook"] == {"waiting": 0, "error": None})
