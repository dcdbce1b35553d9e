"""Findings and verdicts outlive the content and the records that they were derived from."""

import io
import json
import time
import zipfile
from urllib.parse import quote

import pytest

from tests.support import finding_scenarios, otlp
from tests.support.application import start_without_workers
from tests.support.disk_search import find_files_containing
from tests.support.finding_scenarios import ThreadBuilder
from tests.support.server import Server, wait_until
from threadledger.common.settings import Settings
from threadledger.ledger import deletion_records
from threadledger.ledger.evidence import verifier
from threadledger.ledger.signed_notes import PublicKey
from threadledger.pipeline.materializer.consistency_check import ConsistencyChecker
from threadledger.processors.derivation.findings.finding import Finding
from threadledger.processors.policy import compute_action_digest
from threadledger.records.attested.erasure import Expiry, VerdictsRetained
from threadledger.runtime.application import Application
from threadledger.storage.clickhouse.escaping import format_timestamp
from threadledger.storage.queries import history

SPAN_FIELDS = ("verdict", "policy_rule", "approval_state", "approval_id")
OPERATIONAL_KINDS = ("incomplete_trace", "retry_storm", "stalled_loop")
REFUND_DIGEST = compute_action_digest("refund", {"amount": 600})


@pytest.fixture
def policy_path(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text(finding_scenarios.POLICY + "redaction: {payment_card: classify}\n")
    return path


def post_json(server, path, **body):
    response = server.http.post(f"/api/v1/{path}", json=body)
    assert response.is_success, response.text + server.log.read_text()[-3000:]
    return response.json()


def assert_intact(server, **scope):
    report = post_json(server, "ledger/verify", **scope)
    assert report["intact"], report["problems"]


def list_findings(server, **filters):
    return {finding["id"]: finding for finding in server.get("findings", limit=1000, **filters)["items"]}


def list_kinds(server, scenario):
    return sorted(finding["kind"] for finding in list_findings(server, thread_id=scenario.id).values())


def read_verdicts(server, scenarios):
    spans = {
        span["span_id"]: [span[field] for field in SPAN_FIELDS]
        for scenario in scenarios
        for span in server.get_thread(scenario.id, "/spans")["items"]
    }
    approvals = {
        approval["id"]: [approval[field] for field in ("state", "tool", "span_id", "matched_by", "policy_rule")]
        for approval in server.get("approvals", limit=1000)["items"]
    }
    return {"findings": list_findings(server), "spans": spans, "approvals": approvals}


def read_evidence_summary(server, scenario, path):
    response = server.http.get(f"/api/v1/threads/{quote(scenario.id, safe='')}/evidence")
    assert response.is_success, response.text
    path.write_bytes(response.content)
    return json.loads(zipfile.ZipFile(io.BytesIO(response.content)).read("summary.json"))


def create_span_event_scenario():
    """The review is reported in span events, which are content."""
    scenario = ThreadBuilder().add_run().add_review("approve", 3).add_refund(5)
    for record in scenario.items[1:3]:
        scenario.items.remove(record)
        scenario.root.events.add(
            name=record.event_name, time_unix_nano=record.time_unix_nano, attributes=record.attributes
        )
    return scenario


def send_all_cases(server):
    """Return the scenarios, whose threads all belong to the user `u-1`."""
    changed = ThreadBuilder().add_run().add_tool_call("lookup", 1, "c1", {"id": 1}).resend()
    changed.items[-1].attributes.extend(otlp.build_attributes({"gen_ai.tool.call.result": "changed"}))
    quorum = (
        ThreadBuilder()
        .add_run()
        .add_review("approve", 2, 9000)
        .add_review("approve", 4, 9000, reviewer="bo")
        .add_refund(5, 9000)
    )
    cases = [
        *finding_scenarios.build_cases().values(),
        (changed, ["conflicting_resend"]),
        (quorum, []),
        (create_span_event_scenario(), []),
        (ThreadBuilder().add_run().add_chat(1, attrs={"note": "card 4111 1111 1111 1111"}), ["secret_exposed"]),
    ]
    scenarios = [scenario for scenario, _ in cases]
    for scenario in scenarios:
        scenario.add_log("note", 1, {"user.id": "u-1"})
    finding_scenarios.send_records(server, [item for scenario in scenarios for item in scenario.items])
    server.wait_for_backlog()
    assert [list_kinds(server, scenario) for scenario in scenarios] == [kinds for _, kinds in cases]
    return scenarios


def test_erasure_keeps_every_verdict(tmp_path, policy_path):
    with Server(tmp_path / "data", "--policy", policy_path) as server:
        scenarios = send_all_cases(server)
        expected, evidence_path = read_verdicts(server, scenarios), tmp_path / "evidence.zip"
        expected_findings = read_evidence_summary(server, scenarios[0], evidence_path)["findings"]
        assert find_files_containing(server.data_dir, REFUND_DIGEST)

        post_json(server, "erasures", thread_id=scenarios[0].id, dry_run=False)
        post_json(server, "erasures", user="u-1", dry_run=False)
        assert read_verdicts(server.wait_for_backlog(), scenarios) == expected
        assert not find_files_containing(server.data_dir, REFUND_DIGEST)
        assert_intact(server)
        assert_intact(server, thread_id=scenarios[0].id)
        assert read_evidence_summary(server, scenarios[0], evidence_path)["findings"] == expected_findings
        assert verifier.verify_evidence_file(
            evidence_path, [PublicKey.parse(server.run_command("ledger", "key").stdout.strip())]
        ).intact
        server.stop()

    (tmp_path / "prices.yaml").write_text("tools:\n  - {tool: unused, per_call: 0.001}\n")
    with Server(tmp_path / "data", "--policy", policy_path, "--prices", tmp_path / "prices.yaml") as server:
        assert read_verdicts(server.wait_for_backlog(), scenarios) == expected
        post_json(server, "ledger/rebuild")
        assert read_verdicts(server.wait_for_backlog(), scenarios) == expected
        assert_intact(server)


def test_retention_keeps_verdicts_then_violations(tmp_path, policy_path):
    with Server(tmp_path / "data", "--policy", policy_path) as server:
        scenarios = send_all_cases(server)
        expected = read_verdicts(server, scenarios)
        server.stop()

    with Server(tmp_path / "data", "--policy", policy_path, "--retain-content-days", 0) as server:
        wait_until(lambda: server.get("erasures")["items"])
        post_json(server.wait_for_backlog(), "ledger/rebuild")
        assert read_verdicts(server.wait_for_backlog(), scenarios) == expected
        assert not find_files_containing(server.data_dir, REFUND_DIGEST)
        assert_intact(server)
        server.stop()

    violations = {
        key: finding for key, finding in expected["findings"].items() if finding["kind"] not in OPERATIONAL_KINDS
    }
    with Server(tmp_path / "data", "--policy", policy_path, "--retain-records-days", 0) as server:
        wait_until(lambda: any("record" in removal["removes"] for removal in server.get("erasures")["items"]))
        assert list_findings(server.wait_for_backlog()) == violations
        assert not server.get_thread(scenarios[0].id)["spans"]
        post_json(server, "ledger/rebuild")
        assert list_findings(server.wait_for_backlog()) == violations
        assert_intact(server)
        summary = read_evidence_summary(server, scenarios[0], tmp_path / "evidence.zip")
        assert [finding["kind"] for finding in summary["findings"]] == ["unapproved_action"]
        assert server.http.get(f"/threads/{quote(scenarios[0].id, safe='')}").is_success


def test_late_records_of_erased_thread_get_verdicts(tmp_path, policy_path):
    with Server(tmp_path / "data", "--policy", policy_path) as server:
        late_call, late_approval = ThreadBuilder().add_run().add_chat(1), ThreadBuilder().add_run().add_refund(5)
        for scenario in (late_call, late_approval):
            finding_scenarios.send_records(server, scenario.items)
            scenario.items.clear()
            post_json(server.wait_for_backlog(), "erasures", thread_id=scenario.id, dry_run=False)
        assert list_kinds(server, late_approval) == ["unapproved_action"]

        finding_scenarios.send_records(
            server, late_call.add_refund(5, thread=late_call.id).items + late_approval.add_review("approve", 3).items
        )
        server.wait_for_backlog()
        assert (list_kinds(server, late_call), list_kinds(server, late_approval)) == (["unapproved_action"], [])
        assert not find_files_containing(server.data_dir, REFUND_DIGEST)
        assert_intact(server)


@pytest.mark.parametrize("target", ["content", "record"])
def test_partial_thread_expiry_keeps_findings(tmp_path, policy_path, target):
    approved, differing = (
        ThreadBuilder().add_run().add_review("approve", 3),
        ThreadBuilder().add_run().add_review("approve", 3),
    )
    repeated = ThreadBuilder().add_run().add_refund(1, 20)
    scenarios = [approved, differing, repeated]
    with Server(tmp_path / "data", "--policy", policy_path) as server:
        finding_scenarios.send_records(server, [item for scenario in scenarios for item in scenario.items[1:]])
        cutoff_ns = time.time_ns()
        newer_items = [approved.add_refund(5), differing.add_refund(5, 900), repeated.add_refund(3, 20, "c2")]
        finding_scenarios.send_records(
            server, [item for scenario in newer_items for item in (scenario.root, scenario.items[-1])]
        )
        expected = list_findings(server.wait_for_backlog())
        kinds = sorted(finding["kind"] for finding in expected.values())
        assert kinds == ["action_differs_from_approved", "repeated_side_effect"]
        server.stop()

    app = Application(Settings(data_dir=tmp_path / "data"), is_serving=False)
    app.start()
    try:
        executor = app.erasure.deletion.executor
        seqs = app.core.client.query_frame(
            f"SELECT seq FROM records WHERE kind != 3 AND received < {format_timestamp(cutoff_ns)}"
        )
        ranges = {app.core.log_id: deletion_records.to_ranges(seqs["seq"].to_numpy())}
        with app.core.maintenance_lock:
            executor.append_record(Expiry(reason="", cutoff_ns=0, removes=[target], records=ranges))
            executor.apply_deletions()
        app.core.materializer.rebuild()
        rows = history.list_history_rows(app.core.client, "findings", history.HistoryFilter("default"), None, 10)
        assert {row["finding_id"]: Finding.from_row(row).model_dump(mode="json") for row in rows} == expected
        assert not list(ConsistencyChecker(app.core.materializer).find_differences())
    finally:
        app.stop()


def test_retained_gate_mismatch_is_tamper_evident(tmp_path, policy_path):
    scenario = ThreadBuilder(start_ns=time.time_ns()).add_run().add_refund(5, 30)
    with Server(tmp_path / "data", "--policy", policy_path) as server:
        post_json(server, "proposals", tool="refund", arguments={"amount": 20}, thread_id=scenario.id, call_id="c1")
        finding_scenarios.send_records(server, scenario.items)
        post_json(server.wait_for_backlog(), "erasures", thread_id=scenario.id, dry_run=False)
        assert list_kinds(server, scenario) == ["action_differs_from_approved"]
        server.stop()

    app = start_without_workers(Settings(data_dir=tmp_path / "data"))
    app.core.client.execute(
        f"ALTER TABLE records DELETE WHERE name = '{VerdictsRetained.NAME}'", settings={"mutations_sync": 2}
    )
    app.stop()
    with Server(tmp_path / "data", "--policy", policy_path) as server:
        post_json(server, "ledger/rebuild")
        for scope in ({}, {"thread_id": scenario.id}):
            assert "removed" in post_json(server, "ledger/verify", **scope)["problem_counts"]


def test_policy_change_during_pause_survives_erasure(tmp_path, policy_path):
    with Server(tmp_path / "data", "--policy", policy_path) as server:
        old_version = server.get_status()["policy_version"]
        policy_path.write_text(finding_scenarios.POLICY)
        wait_until(lambda: server.get_status()["policy_version"] != old_version)
        scenario = ThreadBuilder().add_run().add_review("approve", 86400 + 60, requested_at=1)
        finding_scenarios.send_records(server, scenario.items)
        expected = list_findings(server.wait_for_backlog())
        assert list_kinds(server, scenario) == ["policy_changed_while_paused"]
        post_json(server, "erasures", thread_id=scenario.id, dry_run=False)
        assert list_findings(server.wait_for_backlog()) == expected
        post_json(server, "ledger/rebuild")
        assert list_findings(server.wait_for_backlog()) == expected
