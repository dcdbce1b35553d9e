"""The state of a thread that has proposals and no spans."""

from datetime import datetime, timedelta
from urllib.parse import quote

import pytest

from tests.support.gate import build_refund


@pytest.mark.parametrize(
    ("steps", "expected", "expected_after_expiry"),
    [
        ([], "waiting", "finished"),
        (["reject"], "finished", "finished"),
        (["approve"], "running", "finished"),
        (["approve", "claim"], "running", "running"),
        (["approve", "claim", "committed"], "finished", "finished"),
        (["approve", "claim", "failed"], "failed", "failed"),
    ],
)
def test_state_follows_the_proposal(deployment, steps, expected, expected_after_expiry):
    proposal = deployment.agent.propose(build_refund(600))
    for step in steps:
        if step == "claim":
            deployment.agent.claim(proposal, build_refund(600))
        elif step in ("approve", "reject"):
            deployment.ada.decide(proposal, step)
        else:
            deployment.agent.report_outcome(proposal, step)
    deployment.server.wait_for_backlog()
    path = f"threads/{quote(proposal['thread_id'], safe='')}"
    assert [deployment.auditor.get(path + suffix)["state"] for suffix in ("", "/state")] == [expected, expected]
    threads = deployment.auditor.get("threads", state=expected, limit=1000)["items"]
    assert proposal["thread_id"] in [row["thread_id"] for row in threads]
    after_expiry = datetime.fromisoformat(proposal["expires"]) + timedelta(seconds=1)
    assert deployment.auditor.get(f"{path}/at", time=after_expiry.isoformat())["state"] == expected_after_expiry
