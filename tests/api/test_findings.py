import random

import pytest

from tests.support import finding_scenarios
from tests.support.finding_scenarios import ThreadBuilder
from tests.support.server import Server
from threadledger.processors.derivation.findings import FINDING_RULES

ORDERING_COUNT = 4


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("findings")
    (directory / "policy.yaml").write_text(finding_scenarios.POLICY)
    with Server(directory / "data", "--policy", directory / "policy.yaml") as running_server:
        yield running_server


def fetch_all_items(server, path, **params):
    items, cursor = [], ""
    while cursor is not None:
        page = server.get(path, cursor=cursor, **params)
        items, cursor = items + page["items"], page["next_cursor"]
    return items


@pytest.fixture(scope="module")
def sent_cases(server):
    """Every case in order, reversed and shuffled, sent in several materialization batches."""
    copies, batches = [finding_scenarios.build_cases() for _ in range(ORDERING_COUNT)], [[] for _ in range(4)]
    for ordering_index, cases in enumerate(copies):
        for name, (scenario, _) in cases.items():
            items = scenario.items[:: -1 if ordering_index else 1]
            if ordering_index > 1:
                random.Random(f"{ordering_index}{name}").shuffle(items)
            for index, item in enumerate(items):
                batches[index * len(batches) // len(items)].append(item)
    for items in batches:
        finding_scenarios.send_records(server, items)
        server.wait_for_backlog()
    return copies, fetch_all_items(server, "findings", limit=1000)


@pytest.mark.parametrize("name", finding_scenarios.build_cases())
def test_case_findings_in_any_order(sent_cases, name):
    copies, findings = sent_cases
    for scenario, kinds in (cases[name] for cases in copies):
        assert [finding["kind"] for finding in findings if finding["thread_id"] == scenario.id] == kinds


def test_cases_cover_all_finding_kinds():
    covered = {kind for _, kinds in finding_scenarios.build_cases().values() for kind in kinds}
    assert covered == {rule.kind for rule in FINDING_RULES} - {"policy_changed_while_paused"}


def test_finding_links_evidence_without_content(server, sent_cases):
    scenario, _ = sent_cases[0][0]["the same refund under two call ids"]
    [finding] = server.get("findings", thread_id=scenario.id)["items"]
    assert server.get(f"findings/{finding['id']}") == finding
    assert (finding["severity"], finding["tool"], finding["occurrences"]) == ("high", "refund", 2)
    assert [link["span_id"] for link in finding["evidence"]] == [span.span_id.hex() for span in scenario.items[1:]]
    assert server.http.get(finding["evidence"][0]["url"]).status_code == 200
    assert not [
        item for item in sent_cases[1] if any(word in item["summary"] for word in ("amount", "checked", "sk-proj"))
    ]


def test_pagination_and_filters(server, sent_cases):
    all_findings = fetch_all_items(server, "findings", limit=1000)
    assert fetch_all_items(server, "findings", limit=17) == all_findings
    assert [item["time"][:19] for item in all_findings] == sorted(
        (item["time"][:19] for item in all_findings), reverse=True
    )
    severe = [item for item in all_findings if item["severity"] in ("high", "critical") and item["tool"] == "refund"]
    assert fetch_all_items(server, "findings", severity=["high", "critical"], tool="refund") == severe
    assert server.get("findings/summary", severity=["high", "critical"], tool="refund")["findings"] == len(severe)
    assert (
        server.get("findings", until="2001-01-01")["items"] == server.get("findings", tool="' OR 1 --{}")["items"] == []
    )


@pytest.mark.parametrize("query", ["kind=typo", "cursor=nonsense", "limit=0", "since=soon"])
def test_invalid_filter_rejected(server, query):
    assert server.http.get(f"/api/v1/findings?{query}").status_code in (400, 422)


def test_late_records_clear_or_extend_findings(server):
    scenario = ThreadBuilder().add_run().add_refund(5).add_tool_call("shell", 7, "c2")
    finding_scenarios.send_records(server, scenario.items)
    before = {
        item["kind"]: item["id"] for item in server.wait_for_backlog().get("findings", thread_id=scenario.id)["items"]
    }
    finding_scenarios.send_records(server, scenario.add_review("approve", 3).add_tool_call("shell", 1, "c3").items)
    [after] = server.wait_for_backlog().get("findings", thread_id=scenario.id)["items"]
    assert (after["id"], after["occurrences"]) == (before["forbidden_tool"], 2)
    assert server.http.get(f"/api/v1/findings/{before['unapproved_action']}").status_code == 404


def test_reported_edit_links_to_tool_call(server, sent_cases):
    scenario, _ = sent_cases[0][0]["an edit followed"]
    [approval] = server.get("approvals", thread_id=scenario.id)["items"]
    expected = {
        "source": "reported",
        "state": "approved",
        "decision": "edit",
        "approvers": [{"name": "ada", "role": "finance"}],
        "comment": "checked",
        "arguments": {"amount": 600},
        "edited_arguments": {"amount": 550},
        "policy_rule": "large",
        "span_id": scenario.items[-1].span_id.hex(),
        "matched_by": "call_id",
    }
    assert {key: approval[key] for key in expected} == expected
    assert {item["decided"] for item in fetch_all_items(server, "approvals", state="pending")} == {None}
    assert len(fetch_all_items(server, "approvals", approver="bo", limit=3)) == ORDERING_COUNT


def test_client_cannot_forge_attested_approval(server):
    claim = {"proposal_id": "p", "tool": "refund", "call_id": "c1", "state": "approved"}
    scenario = ThreadBuilder().add_run().add_log("threadledger.proposal", 1, claim).add_refund(5)
    finding_scenarios.send_records(server, scenario.items)
    assert [item["kind"] for item in server.wait_for_backlog().get("findings", thread_id=scenario.id)["items"]] == [
        "unapproved_action"
    ]
    assert server.get("approvals", thread_id=scenario.id)["items"] == []
