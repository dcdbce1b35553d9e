"""Approvals from real LangGraph recordings and from the gate, against the tool calls that they cover."""

import shutil
import time

import pytest
from threadledger_sdk.connection import Connection
from threadledger_sdk.sync import StoreSynchronizer, open_store

from tests.support import check_corpus, finding_scenarios
from tests.support.finding_scenarios import ThreadBuilder
from tests.support.server import Server

POLICY = """
rules:
  - {name: recorded, tools: issue_refund, effect: hold}
  - {name: large, tools: refund, when: {amount: {above: 500}}, approval: {roles: finance}}
"""
INSTRUMENTATIONS = ["double", "double-detached", "langsmith", "official", "openinference", "openllmetry"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("history")
    (directory / "policy.yaml").write_text(POLICY)
    with Server(directory / "data", "--policy", directory / "policy.yaml") as running_server:
        yield running_server


def test_recorded_reviews_cover_refunds(server, corpus, tmp_path):
    for instrumentation in INSTRUMENTATIONS:
        check_corpus.replay_recording(server.url, corpus / f"langgraph-{instrumentation}")
    assert server.wait_for_backlog().get("findings/summary", kind="unapproved_action")["findings"] == 3 * len(
        INSTRUMENTATIONS
    )

    for instrumentation in INSTRUMENTATIONS:
        database = shutil.copy(
            corpus / f"langgraph-{instrumentation}" / "checkpoints.sqlite", tmp_path / instrumentation
        )
        StoreSynchronizer(open_store(str(database)), Connection(server.url), tmp_path, False).run()
    assert [item["kind"] for item in server.wait_for_backlog().get("findings")["items"]] == [
        "repeated_side_effect"
    ] * len(INSTRUMENTATIONS)
    approvals = server.get("approvals", source="reported")["items"]
    assert sorted((item["decision"], item["matched_by"]) for item in approvals) == sorted(
        [("approve", "call_id"), ("approve", "call_id"), ("edit", "call_id"), ("reject", "")] * len(INSTRUMENTATIONS)
    )
    assert {item["comment"] for item in approvals if item["decision"] == "reject"} == {"Outside the return window."}


def test_gate_decisions_drive_findings(server):
    def post_json(path, body, key=server.token):
        response = server.http.post(f"/api/v1/{path}", json=body, headers={"Authorization": f"Bearer {key}"})
        assert response.is_success, response.text
        return response.json()

    approver_key = post_json(
        "keys", {"name": "ada", "person": "ada", "permissions": ["approve"], "roles": ["finance"]}
    )["secret"]
    server.http.headers["Authorization"] = f"Bearer {server.token}"

    def run_gated_refund(decision, amount=600, error=None, **vote_fields):
        scenario = ThreadBuilder()
        action = {"tool": "refund", "arguments": {"amount": 600}, "thread_id": scenario.id, "call_id": "c1"}
        proposal = post_json("proposals", action)
        if decision:
            post_json(
                f"proposals/{proposal['id']}/decisions",
                {"decision": decision, "digest": proposal["digest"], **vote_fields},
                approver_key,
            )
        scenario.start_ns = time.time_ns()
        finding_scenarios.send_records(server, scenario.add_run().add_refund(1, amount, error=error).items)
        return scenario.id

    expected = {
        (edited := run_gated_refund("edit", 550, arguments={"amount": 550})): [],
        run_gated_refund("edit", arguments={"amount": 550}): ["action_differs_from_approved"],
        run_gated_refund("approve"): [],
        run_gated_refund("approve", 900): ["action_differs_from_approved"],
        run_gated_refund("reject"): ["rejected_action_ran"],
        run_gated_refund("reject", error="refused by the gate"): [],
        run_gated_refund(None): ["unapproved_action"],
    }
    server.wait_for_backlog()
    actual = {
        thread: [item["kind"] for item in server.get("findings", thread_id=thread)["items"]] for thread in expected
    }
    assert actual == expected
    [approval] = server.get("approvals", thread_id=edited)["items"]
    assert (approval["source"], approval["state"], approval["policy_rule"]) == ("attested", "approved", "large")
    assert (approval["approvers"], approval["edited_arguments"]) == (
        [{"name": "ada", "role": "finance"}],
        {"amount": 550},
    )
