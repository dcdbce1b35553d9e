"""Every reader attributes each decision, comment and edit to the person who made it."""

import io
import json
import re
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from urllib.parse import quote

from opentelemetry.proto.trace.v1.trace_pb2 import Span
from threadledger_sdk.gate import Gate

from tests.support import otlp
from tests.support.finding_scenarios import ThreadBuilder
from tests.support.gate import build_forecast, build_refund, wait_for_pending_proposals
from tests.support.identity import create_operator
from tests.support.server import wait_until


def get_approval(deployment, thread_id):
    deployment.server.wait_for_backlog()
    [approval] = deployment.auditor.get("approvals", thread_id=thread_id)["items"]
    return approval


def send_scenario(deployment, scenario):
    spans = [item for item in scenario.items if isinstance(item, Span)]
    deployment.server.send(otlp.encode_traces(*spans), headers=deployment.agent.headers)
    deployment.server.send(
        otlp.encode_logs(*(item for item in scenario.items if item not in spans)),
        "logs",
        headers=deployment.agent.headers,
    )


def list_votes(approval):
    return [(vote["name"], vote["decision"], vote["comment"]) for vote in approval["decisions"]]


def read_evidence(deployment, thread_id):
    """Return the summary and the text of the report."""
    response = deployment.server.http.get(f"/api/v1/threads/{thread_id}/evidence", headers=deployment.auditor.headers)
    with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
        report = re.sub(r"<[^>]*>", " ", archive.read("report.html").decode())
        return json.loads(archive.read("summary.json")), " ".join(report.split())


def test_votes_are_kept_until_erasure(deployment):
    thread_id = uuid.uuid4().hex
    proposal = deployment.agent.propose(build_refund(9000), thread_id=thread_id)
    deployment.ada.decide(proposal, comment="fine to pay")
    deployment.bo.decide(proposal, "reject")
    approval = get_approval(deployment, thread_id)
    assert list_votes(approval) == [("ada@example.com", "approve", "fine to pay"), ("bo@example.com", "reject", "")]
    assert (approval["decision"], approval["comment"], approval["decided_by"]) == ("reject", "", "user")
    assert approval["approvers"] == [{"name": "bo@example.com", "role": "finance"}]
    assert deployment.auditor.get("approvals", thread_id=thread_id, approver="ada@example.com")["items"] == [approval]
    _, report = read_evidence(deployment, thread_id)
    assert re.search(
        r"Approved by ada@example.com \(finance\): fine to pay .* UTC Rejected by bo@\S+ \(finance\) \d", report
    )

    erasure = {"thread_id": thread_id, "reason": "test", "dry_run": False}
    assert deployment.server.http.post(
        "/api/v1/erasures", json=erasure, headers=create_operator(deployment.server).headers
    ).is_success
    erased = get_approval(deployment, thread_id)
    assert list_votes(erased) == [("ada@example.com", "approve", ""), ("bo@example.com", "reject", "")]
    assert erased["arguments"] is None


def test_all_reported_votes_are_kept(deployment):
    scenario = ThreadBuilder().add_run().add_refund(5)
    for time, reviewer, decision in (2, "ada", "approve"), (3, "bo", "reject"):
        action = {"threadledger.pause.id": "c1", "gen_ai.tool.call.id": "c1", "gen_ai.tool.name": "refund"}
        vote = {"reviewer": reviewer, "decision": decision, "comment": f"from {reviewer}"}
        scenario.add_log(
            "gen_ai.agent.resumed", time, action | {f"threadledger.review.{key}": vote[key] for key in vote}
        )
    send_scenario(deployment, scenario)
    approval = get_approval(deployment, scenario.id)
    assert list_votes(approval) == [("ada", "approve", "from ada"), ("bo", "reject", "from bo")]
    assert (approval["state"], [person["name"] for person in approval["approvers"]]) == ("rejected", ["bo"])
    assert "rejected_action_ran" in {
        row["kind"] for row in deployment.auditor.get("findings", thread_id=scenario.id)["items"]
    }


def test_allowed_edit_keeps_author_and_original(deployment):
    thread_id = uuid.uuid4().hex
    edited = deployment.ada.decide(
        deployment.agent.propose(build_forecast(), thread_id=thread_id), "edit", after=1_250_000
    )
    assert (edited["state"], edited["decided_by"]) == ("allowed", "user")
    assert edited["original"]["write"]["after"] == 1_880_000
    approval = get_approval(deployment, thread_id)
    assert (approval["decided_by"], approval["original_write"]) == ("user", "forecast/emea: 1,240,000 → 1,880,000")
    assert re.search("→ 1,880,000 Write changed to .* → 1,250,000", read_evidence(deployment, thread_id)[1])
    allowed = deployment.agent.propose(build_refund(5))
    assert (allowed["decided_by"], get_approval(deployment, allowed["thread_id"])["decided_by"]) == ("rule", "rule")


def test_expiry_ends_waiting_state(deployment):
    expiring, pending = (uuid.uuid4().hex for _ in range(2))
    proposal = deployment.agent.propose({"tool": "flash_sale"}, thread_id=expiring)
    deployment.agent.propose(build_refund(600), thread_id=pending)
    wait_until(lambda: deployment.agent.reload_proposal(proposal)["state"] == "expired")
    assert get_approval(deployment, expiring)["state"] == "expired"
    for suffix in "", "/state":
        states = [deployment.auditor.get(f"threads/{thread_id}{suffix}")["state"] for thread_id in (expiring, pending)]
        assert states == ["finished", "waiting"]
    waiting = {row["thread_id"] for row in deployment.auditor.get("threads", state="waiting", limit=1000)["items"]}
    assert waiting & {expiring, pending} == {pending}
    summary, _ = read_evidence(deployment, expiring)
    assert (summary["totals"]["state"], summary["approvals"][0]["state"]) == ("finished", "expired")


def test_edit_that_cannot_run_is_refused(deployment):
    proposal = deployment.agent.propose(build_forecast("1240000.00", "1880000.00") | {"arguments": {"region": "emea"}})
    assert "region selects" in deployment.ada.decide(proposal, "edit", 400, arguments={"region": "apac"})["detail"]
    assert "separators" in deployment.ada.decide(proposal, "edit", 400, after="1,500,000.00")["detail"]
    assert deployment.agent.reload_proposal(proposal)["decisions"] == []


def test_guard_restores_decimals(deployment):
    thread_id, written_values = uuid.uuid4().hex, []
    gate = Gate(deployment.server.url, deployment.agent.secret, thread_id=thread_id)

    @gate.guard(target=lambda region, **_: f"row/{len(region)}", live=lambda **_: Decimal("1.00"), after="amount")
    def set_forecast(region, amount):
        written_values.append(amount)

    with ThreadPoolExecutor() as pool:
        call = pool.submit(set_forecast, "emea", Decimal("1880000.00"))
        deployment.ada.decide(*wait_for_pending_proposals(deployment, thread_id), "edit", after="1500000.00")
        call.result()
    assert written_values == [Decimal("1500000.00")]


def test_reused_call_id_is_matched_by_its_arguments(deployment):
    scenario = (
        ThreadBuilder()
        .add_run()
        .add_review("approve", 2, 600)
        .add_refund(3, 600)
        .add_refund(6, 20)
        .add_review("approve", 8, 700)
        .add_refund(9, 700)
    )
    send_scenario(deployment, scenario)
    deployment.server.wait_for_backlog()
    spans = [
        row for row in deployment.auditor.get(f"threads/{quote(scenario.id, safe='')}/spans")["items"] if row["tool"]
    ]
    assert [row["approval_state"] for row in spans] == ["approved", None, "approved"]
    approvals = deployment.auditor.get("approvals", thread_id=scenario.id)["items"]
    assert [row["span_id"] for row in approvals] == [spans[2]["span_id"], spans[0]["span_id"]]
    explanations = [deployment.auditor.get(f"traces/{row['trace_id']}/spans/{row['span_id']}/why") for row in spans]
    assert [explanation["approvals"] for explanation in explanations] == [approvals[1:], [], approvals[:1]]
