import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.gate import DEPLOY, build_forecast, build_refund
from tests.support.identity import Caller
from tests.support.server import wait_until

SECRET = "sk-proj-" + "Zx8Qw3Er5Ty7Ui9Op1As2Df4Gh6Jk0LmNb" * 2


def test_policy_allows_denies_or_holds(deployment):
    states = [deployment.agent.propose(build_refund(amount))["state"] for amount in (500, 501, 100_001)]
    assert states == ["allowed", "pending", "denied"]
    assert deployment.agent.propose(build_refund(5), review=True)["state"] == "pending"
    assert deployment.agent.propose(build_refund(100_001), review=True)["state"] == "denied"


def test_approval_requires_rule_role(deployment):
    proposal = deployment.agent.propose(DEPLOY)
    for decision in ("approve", "reject"):
        assert "security-lead" in deployment.ada.decide(proposal, decision, 403)["detail"]
    assert "security-lead" in deployment.ada.reload_proposal(proposal)["cannot_approve"]
    assert deployment.agent.claim(proposal, DEPLOY)["reason"] == "pending"

    token = deployment.provider.create_token("u-17", roles=["threadledger:approve", "security-lead"])
    [vote] = Caller(deployment.server, token).decide(proposal)["decisions"]
    assert (vote["actor"], vote["role"], vote["credential"]) == ("u-17", "security-lead", "oidc:u-17")
    assert deployment.agent.claim(proposal, DEPLOY)["granted"]


def test_no_second_vote_with_another_credential(deployment):
    proposal = deployment.agent.propose(build_refund(9000))
    assert deployment.ada.decide(proposal)["missing"] == 1
    token = deployment.provider.create_token("u-1", email="ada@example.com", roles=["threadledger:approve", "finance"])
    for same_person in (
        deployment.ada,
        Caller.create_person(deployment.server, "ADA@example.com", "finance"),
        Caller(deployment.server, token),
    ):
        assert "already" in same_person.decide(proposal, expect=409)["detail"]
    assert deployment.bo.decide(proposal)["state"] == "approved"


def test_concurrent_votes_count_once(deployment):
    proposal = deployment.agent.propose(build_refund(9000))
    path, body = f"/api/v1/proposals/{proposal['id']}/decisions", {"decision": "approve", "digest": proposal["digest"]}
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(
            lambda _: deployment.server.http.post(path, json=body, headers=deployment.ada.headers), range(8)
        )
    assert sorted(response.status_code for response in responses) == [200] + [409] * 7
    assert deployment.agent.reload_proposal(proposal)["state"] == "pending"


def test_proposer_and_user_cannot_approve(deployment):
    proposer = Caller.create(deployment.server, "ingest", person="ada@example.com")
    proposal = proposer.propose(build_refund(600), user=" Bo@Example.com")
    assert "proposer" in deployment.ada.decide(proposal, expect=403)["detail"]
    assert "user" in deployment.bo.decide(proposal, expect=403)["detail"]
    deployment.bo.decide(proposal, "edit", 403, arguments={"amount": 1})
    assert deployment.bo.decide(proposal, "reject")["state"] == "rejected"


def test_edit_invalidates_earlier_votes(deployment):
    proposal = deployment.agent.propose(build_refund(9000))
    deployment.ada.decide(proposal)
    edited = deployment.bo.decide(proposal, "edit", arguments=build_refund(8000)["arguments"])
    assert edited["digest"] != proposal["digest"]
    assert (edited["state"], [vote["counts"] for vote in edited["decisions"]]) == ("pending", [False, True])
    assert "edited" in deployment.ada.decide(proposal, expect=409)["detail"]
    assert deployment.ada.decide(edited)["state"] == "approved"
    deployment.server.wait_for_backlog()
    for decision, is_expected in {"edit": True, "approve": True, "reject": False}.items():
        approvals = deployment.auditor.get(f"approvals?decision={decision}")["items"]
        assert (proposal["id"] in [approval["id"] for approval in approvals]) == is_expected, decision
    assert deployment.agent.claim(proposal, build_refund(9000))["reason"] == "other_values"
    assert deployment.agent.claim(proposal, build_refund(8000))["granted"]


@pytest.mark.parametrize(
    ("amount", "state", "rule"), [(20, "allowed", ""), (700, "approved", "large"), (9000, "pending", "huge")]
)
def test_edit_is_reevaluated(deployment, amount, state, rule):
    edited = deployment.ada.decide(
        deployment.agent.propose(build_refund(600)), "edit", arguments=build_refund(amount)["arguments"]
    )
    assert (edited["state"], edited["rule"]) == (state, rule)


def test_denied_or_secret_edit_changes_nothing(deployment):
    proposal = deployment.agent.propose(build_refund(600))
    assert "absurd" in deployment.ada.decide(proposal, "edit", 409, arguments={"amount": 10**6})["detail"]
    assert (
        "redaction" in deployment.ada.decide(proposal, "edit", 400, arguments={"amount": 600, "note": SECRET})["detail"]
    )
    deployment.ada.decide(proposal, "edit", 400, after=5)
    deployment.ada.decide(proposal, "edit", 422)
    assert deployment.agent.reload_proposal(proposal)["decisions"] == []

    redacted = deployment.agent.propose(build_refund(600, note=SECRET))
    assert not redacted["editable"]
    deployment.ada.decide(redacted, "edit", 400, arguments=redacted["arguments"] | {"amount": 550})


def test_reject_and_respond_are_terminal(deployment):
    responded, approved = deployment.agent.propose(build_refund(600)), deployment.agent.propose(build_refund(600))
    deployment.ada.decide(responded, "respond", 422)
    deployment.ada.decide(responded, "respond", comment="Offer a voucher.")
    deployment.bo.decide(responded, expect=409)
    assert deployment.agent.reload_proposal(responded)["decisions"][0]["comment"] == "Offer a voucher."
    deployment.ada.decide(approved)
    deployment.bo.decide(approved, "reject")
    assert [deployment.agent.claim(proposal, build_refund(600))["reason"] for proposal in (responded, approved)] == [
        "responded",
        "rejected",
    ]


def test_proposal_is_idempotent_by_call_id(deployment):
    first = deployment.agent.propose(build_refund(600))
    same_thread = {"thread_id": first["thread_id"]}
    with ThreadPoolExecutor(4) as pool:
        ids = set(pool.map(lambda _: deployment.agent.propose(build_refund(600.0), **same_thread)["id"], range(4)))
    assert ids == {first["id"]}
    variants = [
        (build_refund(601), same_thread),
        (build_refund(600), same_thread | {"call_id": "call_2"}),
        (build_refund(600), {}),
    ]
    assert first["id"] not in {deployment.agent.propose(action, **labels)["id"] for action, labels in variants}


def test_other_agent_cannot_access_proposal(deployment):
    proposal, other_agent = (
        deployment.agent.propose(build_refund(5)),
        Caller.create(deployment.server, "ingest", name="another agent"),
    )
    other_agent.get(f"proposals/{proposal['id']}", 403)
    other_agent.claim(proposal, build_refund(5), 403)
    other_agent.propose(build_refund(5), 403, thread_id=proposal["thread_id"])
    deployment.agent.propose({"tool": "threadledger.policy"}, 400)


def test_proposal_shows_before_and_after(deployment):
    proposal = deployment.agent.propose(build_forecast())
    assert proposal["summary"] == "forecast/emea: 1,240,000 → 1,880,000"
    assert proposal["id"] in [pending["id"] for pending in deployment.ada.list_proposals(state="pending", limit=1000)]
    row_proposal = deployment.agent.propose(
        build_forecast({"amount": "1240000.50", "zip": "10115"}, {"amount": "9.00", "zip": "10115"})
    )
    assert row_proposal["changes"] == [{"field": "amount", "before": "1,240,000.50", "after": "9.00"}]


def test_approval_shows_edited_values(deployment):
    thread_id = deployment.ada.decide(
        deployment.agent.propose(build_forecast(), thread_id="audited"), "edit", after=1_500_000
    )["thread_id"]
    deployment.server.wait_for_backlog()
    [approval] = deployment.auditor.get("approvals", thread_id=thread_id)["items"]
    assert approval["write"] == "forecast/emea: 1,240,000 → 1,500,000"
    for path in (f"/api/v1/threads/{thread_id}/evidence/report", f"/threads/{thread_id}/approvals"):
        assert approval["write"] in deployment.server.http.get(path, headers=deployment.auditor.headers).text


@pytest.mark.parametrize(
    ("before", "after", "state"),
    [(1, 100_001, "allowed"), (200_000, 0, "pending"), (1, "1,880,000", "pending"), (1, None, "pending")],
)
def test_non_numeric_change_requires_approval(deployment, before, after, state):
    assert deployment.agent.propose(build_forecast(before, after))["state"] == state


def test_claim_checks_values_and_baseline(deployment):
    proposal = deployment.ada.decide(deployment.agent.propose(build_forecast()))
    for other_action in (
        build_forecast(after=1_880_001),
        build_forecast(after="1880000"),
        build_forecast(target="forecast/apac"),
        build_refund(1),
    ):
        assert deployment.agent.claim(proposal, other_action)["reason"] == "other_values"
    assert deployment.agent.claim(proposal, build_forecast(before=1_300_000))["reason"] == "stale_baseline"
    assert deployment.agent.claim(proposal, build_forecast())["reason"] == "stale"


def test_expired_proposal_refuses_vote_and_claim(deployment):
    action = {"tool": "flash_sale"}
    proposal = deployment.agent.propose(action)
    wait_until(lambda: deployment.agent.reload_proposal(proposal)["state"] == "expired", poll_interval=0.1)
    deployment.ada.decide(proposal, expect=409)
    assert deployment.agent.claim(proposal, action)["reason"] == "expired"
    assert [
        len(deployment.ada.list_proposals(state=state, thread_id=proposal["thread_id"]))
        for state in ("pending", "expired")
    ] == [0, 1]


def test_claim_without_outcome_is_unknown(deployment):
    proposal = deployment.ada.decide(deployment.agent.propose(build_forecast()))
    deployment.agent.report_outcome(proposal, expect=409)
    assert [deployment.agent.claim(proposal, build_forecast())["granted"] for _ in range(2)] == [True, False]
    [claimed] = deployment.auditor.list_proposals(state="claimed", thread_id=proposal["thread_id"])
    assert claimed["outcome"] == "unknown"
    administrator = Caller.create(deployment.server, "administer", name="admin")
    assert (
        administrator.report_outcome(proposal, "failed")["outcome"]
        == deployment.agent.report_outcome(proposal, "failed")["outcome"]
    )
    deployment.agent.report_outcome(proposal, "committed", 409)


def test_pagination_returns_each_proposal_once(deployment):
    ids = [deployment.agent.propose(build_refund(600 + index), thread_id="gate/paged")["id"] for index in range(5)]
    for state in ({}, {"state": "pending"}):
        listed_ids, cursor = [], {}
        while cursor is not None:
            page = deployment.auditor.get("proposals", thread_id="gate/paged", limit=2, **state, **cursor)
            listed_ids += [proposal["id"] for proposal in page["items"]]
            cursor = page["next_cursor"] and {"cursor": page["next_cursor"]}
        assert listed_ids == sorted(ids, reverse=True)


def test_gate_stores_no_secret(deployment):
    password = "correct-horse-battery-9"
    write = {"target": "users/7/password", "before": f"old-{password}", "after": password}
    action = {"tool": "deploy_config", "arguments": {"key": SECRET, "db": {"password": password}}, "write": write}
    proposal = deployment.agent.propose(action, reason=f"rotate {SECRET}", agent=SECRET, user=SECRET, call_id=SECRET)
    deployment.lead.decide(proposal, comment=f"saw {SECRET}")
    redacted_action = {name: proposal[name] for name in action}
    assert deployment.agent.claim(proposal, redacted_action)["reason"] == "other_values"
    assert deployment.agent.claim(proposal, action)["granted"]

    # The spool is not compressed, and the API reads the stored records back.
    files = [path for path in deployment.server.data_dir.glob("spool/*") if path.is_file()]
    spooled = b"".join(read_file_or_empty(path) for path in (*files, deployment.server.log))
    stored = json.dumps(deployment.auditor.list_proposals(thread_id=proposal["thread_id"])).encode()
    for secret in (SECRET, password, deployment.agent.secret):
        assert secret.lower().encode() not in (spooled + stored).lower()


def read_file_or_empty(path):
    try:
        return path.read_bytes()
    except FileNotFoundError:  # the segment was flushed and deleted
        return b""


@pytest.mark.parametrize(
    "body",
    [
        '{"tool": "t", "arguments": {"a": NaN}}',
        '{"tool": "t", "arguments": {"a": "\\ud800"}}',
        '{"tool": "t", "reason": "\\ud800"}',
        '{"tool": NaN}',
        '{"tool": "t", "arguments": {"a": ' + "[" * 100 + "]" * 100 + "}}",
        '{"tool": "t", "arguments": {"a": ' + "[" * 5000 + "]" * 5000 + "}}",
        '{"tool": "t", "arguments": {"a": "' + "x" * 300_000 + '"}}',
        '{"tool": "t", "write": {"target": "t", "after": 1}}',
        '{"tool": "t", "write": {"target": "t", "before": 0, "after": 1, "after_argument": "amount"}}',
        '{"tool": "t", "tenant": "other"}',
    ],
    ids=lambda body: body[:50],
)
def test_invalid_proposal_is_rejected(deployment, body):
    headers = deployment.agent.headers | {"Content-Type": "application/json"}
    response = deployment.server.http.post("/api/v1/proposals", content=body, headers=headers)
    assert response.status_code in (400, 413, 422)
    assert response.json()["detail"]
