"""The approvals and findings that are derived for an instrumented agent that uses the gate."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.gate import wait_for_pending_proposals
from tests.support.server import build_environment

SCENARIOS = {
    "middleware": ("ada", {}, "committed"),
    "edited": ("ada", {"decision": "edit", "arguments": {"amount": 550}}, "committed"),
    "human": ("ada", {}, "committed"),
    "write": ("ada", {}, "committed"),
    "small-write": ("", {}, "committed"),
    "decorator": ("lead", {}, "committed"),
    "rejected": ("lead", {"decision": "reject"}, "rejected"),
    "denied": ("", {}, "denied"),
    "other-framework": ("ada", {}, "committed"),
}


@pytest.fixture(scope="module")
def completed_run(deployment, tmp_path_factory):
    env = build_environment(THREADLEDGER_URL=deployment.server.url, THREADLEDGER_API_KEY=deployment.agent.secret)
    env["THREADLEDGER_BUFFER_DIR"] = str(tmp_path_factory.mktemp("buffer"))
    with subprocess.Popen([sys.executable, Path(__file__).with_name("traced_agent.py"), "traced"], env=env) as agent:
        try:
            for scenario, (reviewer, decision, _) in SCENARIOS.items():
                if reviewer:
                    getattr(deployment, reviewer).decide(
                        *wait_for_pending_proposals(deployment, f"traced-{scenario}"), **decision
                    )
            assert agent.wait(90) == 0
        finally:
            agent.kill()
    deployment.server.wait_for_backlog()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_call_has_approval_and_no_false_finding(deployment, completed_run, scenario):
    thread_id, (reviewer, _, state) = f"traced-{scenario}", SCENARIOS[scenario]
    findings = [finding["kind"] for finding in deployment.auditor.get("findings", thread_id=thread_id)["items"]]
    assert findings == (["forbidden_tool"] if state == "denied" else [])
    assert deployment.auditor.get(f"threads/{thread_id}/state")["state"] == (
        "finished" if state == "committed" else "failed"
    )
    spans = deployment.auditor.get(f"threads/{thread_id}/spans")["items"]
    call = [span for span in spans if span["operation"] == "execute_tool"][-1]
    [approval] = deployment.auditor.get(f"traces/{call['trace_id']}/spans/{call['span_id']}/why")["approvals"]
    assert (approval["source"], approval["state"]) == ("attested", state)
    assert "".join(approver["name"].partition("@")[0] for approver in approval["approvers"]) == reviewer
    assert len(deployment.auditor.get("approvals", thread_id=thread_id)["items"]) == 1
