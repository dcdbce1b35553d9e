import io
import json
import zipfile
from urllib.parse import quote

import pytest

from tests.support import otlp
from tests.support.gate import DEPLOY, POLICY, build_refund, start_gate_server
from tests.support.identity import Caller, create_operator
from tests.support.server import wait_until
from threadledger.ledger.evidence.format import RECORDS, REPORT


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with start_gate_server(tmp_path_factory.mktemp("changes")) as gate_deployment:
        yield gate_deployment


def get_policy_version(deployment):
    return deployment.server.get_status()["policy_version"]


def submit_policy(deployment, text):
    return create_operator(deployment.server).call_api("PUT", "policy", {"text": text})


def activate_policy(deployment, text):
    submitted = submit_policy(deployment, text)
    deployment.bo.decide(deployment.ada.decide(submitted["proposal"]))
    return submitted["version"]


def test_policy_change_requires_quorum(deployment, tmp_path):
    old_version = get_policy_version(deployment)
    submitter = Caller.create(deployment.server, "operate", "approve", person="cy@example.com", roles=["maintainer"])
    (draft := tmp_path / "draft.yaml").write_text(POLICY + "description: new")
    submitted = json.loads(
        deployment.server.run_command("policy", "submit", draft, "--api-key", submitter.secret, "--json").stdout
    )
    competing_change = submit_policy(deployment, POLICY + "description: rival")
    proposal = submitted["proposal"]
    assert (proposal["write"]["before"].strip(), proposal["quorum"]) == (POLICY.strip(), 2)

    other_tenant_voter = Caller.create_person(deployment.server, "dee@example.com", "maintainer", tenant="acme")
    for voter, expected_status in ((submitter, 403), (deployment.lead, 403), (other_tenant_voter, 404)):
        voter.decide(proposal, expect=expected_status)
    deployment.ada.decide(proposal, "edit", 400, after="name: anything goes")
    deployment.ada.decide(proposal)
    deployment.ada.decide(proposal, expect=409)
    assert get_policy_version(deployment) == old_version
    assert deployment.bo.decide(proposal)["state"] == "committed"
    assert get_policy_version(deployment) == submitted["version"]
    assert deployment.auditor.get("policies/current")["proposal_id"] == proposal["id"]
    entry = create_operator(deployment.server).get("audit")["items"][0]
    assert (entry["action"], entry["actor"], entry["credential"]) == ("policy", "cy@example.com", f"key:{submitter.id}")

    assert deployment.bo.decide(deployment.ada.decide(competing_change["proposal"]))["state"] == "stale"
    assert get_policy_version(deployment) == submitted["version"]


def test_decision_records_policy_version(deployment):
    old_version = get_policy_version(deployment)
    unaffected, invalidated = (
        deployment.lead.decide(deployment.agent.propose(DEPLOY)),
        deployment.ada.decide(deployment.agent.propose(build_refund(600))),
    )
    new_version = activate_policy(deployment, POLICY.replace("above: 5000", "above: 550"))
    later = deployment.lead.decide(deployment.agent.propose(DEPLOY))
    assert [
        deployment.auditor.reload_proposal(proposal)["decisions"][0]["policy_version"]
        for proposal in (unaffected, later)
    ] == [
        old_version,
        new_version,
    ]
    assert "above: 5000" in deployment.auditor.get(f"policies/{old_version}")["text"]
    assert deployment.agent.claim(unaffected, DEPLOY)["granted"]
    assert deployment.agent.claim(invalidated, build_refund(600))["reason"] == "policy_changed"


def test_file_edit_needs_approval_and_is_auditable(deployment):
    def list_pending_edits():
        return [
            pending
            for pending in deployment.ada.list_proposals(state="pending")
            if pending["proposer"] == "policy file"
        ]

    old_version = get_policy_version(deployment)
    labels = {"workflow_version": "v7", "checkpoint_id": "cp-3", "user": "kim"}
    lead = Caller.create_person(deployment.server, "former@example.com", "security-lead")
    proposal = lead.decide(deployment.agent.propose(DEPLOY, **labels), comment="Window agreed.")
    deployment.agent.claim(proposal, DEPLOY)
    call = {"gen_ai.tool.call.id": "call_1", "gen_ai.tool.call.arguments": json.dumps(DEPLOY["arguments"])}
    span = otlp.build_tool_span("deploy_api", call, thread=proposal["thread_id"], seconds=0)
    deployment.server.send(otlp.encode_traces(span), headers=deployment.agent.headers)
    deployment.agent.report_outcome(proposal)

    # The approver's key is revoked, every rule is removed from the file, and the server crashes.
    create_operator(deployment.server).call_api("DELETE", f"keys/{lead.id}")
    deployment.policy.write_text("name: no rules\n")
    [edit] = wait_until(list_pending_edits)
    deployment.ada.decide(edit)
    deployment.server.kill()
    deployment.server.start()
    assert get_policy_version(deployment) == old_version
    assert [pending["id"] for pending in list_pending_edits()] == [edit["id"]]
    deployment.bo.decide(edit)
    assert deployment.agent.propose(DEPLOY)["state"] == "allowed"

    [final_proposal] = deployment.auditor.list_proposals(thread_id=proposal["thread_id"])
    assert (final_proposal["label"], final_proposal["outcome"], final_proposal["arguments"]) == (
        "attested",
        "committed",
        DEPLOY["arguments"],
    )
    expected = {"actor": "former@example.com", "role": "security-lead", "comment": "Window agreed."}
    expected |= {
        "policy_version": old_version,
        "workflow_version": "v7",
        "checkpoint_id": "cp-3",
        "digest": final_proposal["digest"],
    }
    assert expected.items() <= final_proposal["decisions"][0].items()
    deployment.server.wait_for_backlog()
    explanation = json.dumps(deployment.auditor.get(f"traces/{span.trace_id.hex()}/spans/{span.span_id.hex()}/why"))
    assert all(text in explanation for text in ("attested", "former@example.com", old_version))
    assert deployment.auditor.get("findings", thread_id=proposal["thread_id"])["items"] == []

    path = f"/api/v1/threads/{quote(proposal['thread_id'], safe='')}/evidence"
    with zipfile.ZipFile(
        io.BytesIO(deployment.server.http.get(path, headers=deployment.auditor.headers).content)
    ) as evidence:
        report, records = (evidence.read(name).decode() for name in (REPORT, RECORDS))
    expected_texts = ("checked the credential", "former@example.com", "security-lead", "Window agreed.", old_version)
    assert [text for text in expected_texts if text not in report] == []
    assert all(f"threadledger.{name}" in records for name in ("proposal", "decision", "claim", "outcome"))
    entry = create_operator(deployment.server).get("audit")["items"][0]
    assert (entry["actor"], entry["credential"]) == ("auditor", f"key:{deployment.auditor.id}")
    assert deployment.auditor.call_api("POST", "ledger/verify")["intact"]
