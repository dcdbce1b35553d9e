import json
import time

import pytest

from tests.support import finding_scenarios, otlp
from tests.support.finding_scenarios import ThreadBuilder
from tests.support.server import Server, run_command, wait_until
from threadledger.processors.policy import Policy

FIRST_POLICY = "name: first\ntools:\n  refund: {risk: low}\n"
SECOND_POLICY = finding_scenarios.POLICY + "redaction: {email: redact}\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("policies")
    (file := directory / "policy.yaml").write_text(FIRST_POLICY)
    with Server(directory / "data", "--policy", file) as server_process:
        server_process.file = file
        yield server_process


def activate_policy(server, text):
    server.file.write_text(text)
    version = Policy.parse(text).version
    wait_until(lambda: server.get_status()["policy_version"] == version)
    return version


def get_tool_verdict(server, scenario):
    [span] = [span_row for span_row in server.get_thread(scenario.id, "/spans")["items"] if span_row["tool"]]
    return {name: span[name] for name in ("policy_version", "policy_rule", "verdict", "risk", "approval_state")}


def list_finding_kinds(server, scenario):
    return [finding["kind"] for finding in server.get("findings", thread_id=scenario.id)["items"]]


def test_policy_version_is_chosen_by_action_time(server):
    old_scenario, late_scenario = (ThreadBuilder().add_run().add_refund(1) for _ in range(2))
    finding_scenarios.send_records(server, old_scenario.items)
    first_version, second_version = activate_policy(server, FIRST_POLICY), activate_policy(server, SECOND_POLICY)
    new_scenario = ThreadBuilder(start_ns=time.time_ns()).add_run().add_refund(1)
    paused_across_change = ThreadBuilder().add_run().add_review("approve", 86400 + 60, requested_at=1)
    resumed_before_change = ThreadBuilder().add_run().add_review("approve", 60, requested_at=1).add_run(86400 + 60)
    for scenario in (late_scenario, new_scenario, paused_across_change, resumed_before_change):
        finding_scenarios.send_records(server, scenario.items)
    server.wait_for_backlog()
    assert get_tool_verdict(server, old_scenario) == get_tool_verdict(server, late_scenario)
    assert list(get_tool_verdict(server, old_scenario).values()) == [first_version, None, "allow", "low", None]
    assert list(get_tool_verdict(server, new_scenario).values()) == [second_version, "large", "hold", "high", "missing"]
    assert [
        list_finding_kinds(server, scenario)
        for scenario in (old_scenario, new_scenario, paused_across_change, resumed_before_change)
    ] == [
        [],
        ["unapproved_action"],
        ["policy_changed_while_paused"],
        [],
    ]


def test_versions_list_text_and_diff(server):
    activate_policy(server, FIRST_POLICY)
    second_version = activate_policy(server, SECOND_POLICY)
    newest, earlier, *_ = server.get("policies")["items"]
    assert (newest["version"], newest["until"], earlier["until"]) == (second_version, None, newest["effective"])
    assert server.get(f"policies/{earlier['version'][:6]}")["text"] == FIRST_POLICY
    assert "\n-name: first\n" in server.run_command("policy", "show", "--diff").stdout
    assert server.http.get("/api/v1/policies/ffffffff").status_code == 404


def test_invalid_file_keeps_active_policy(server):
    version, versions = activate_policy(server, SECOND_POLICY), server.get("policies")
    server.file.write_text("name: x\nrulez: []\n")
    assert "line 2: rulez: unknown key; did you mean `rules`?" in wait_until(
        lambda: server.get_status()["policy_error"]
    )
    server.kill()
    assert server.start().get_status()["policy_version"] == version
    span = otlp.build_tool_span("lookup", {"note": "kim@example.com"}, thread="after the crash")
    server.send(otlp.encode_traces(span))
    assert "kim@" not in json.dumps(
        server.wait_for_backlog().get(f"traces/{span.trace_id.hex()}/spans/{span.span_id.hex()}")
    )

    server.file.write_bytes(SECOND_POLICY.replace("\n", "\r\n").encode("utf-8-sig"))
    wait_until(lambda: not server.get_status()["policy_error"])
    assert server.get("policies") == versions


def test_dry_run_changes_nothing(server, tmp_path):
    scenario = (
        ThreadBuilder()
        .add_run()
        .add_tool_call("wire", 1, "c1", {"to": "abroad"})
        .add_tool_call("wire", 3, "c2", {"to": "home"})
    )
    finding_scenarios.send_records(server, scenario.items)
    findings_before = server.wait_for_backlog().get("findings")
    rules = "rules:\n- {name: no-wires, when: {to: abroad}, effect: deny}\n- {name: idle, tools: x, effect: deny}"
    (draft := tmp_path / "draft.yaml").write_text(rules)
    process = server.run_command("policy", "test", draft, "--json", "--fail-on-new")
    result = json.loads(process.stdout)
    assert process.returncode == 1
    assert [(finding["kind"], finding["thread_id"]) for finding in result["new"]] == [("forbidden_tool", scenario.id)]
    assert result["unused_rules"] == ["idle"]
    assert server.wait_for_backlog().get("findings") == findings_before


def test_submit_through_api(server):
    error_response = server.http.put("/api/v1/policy", json={"text": "budgets: 3"})
    assert (error_response.status_code, error_response.json()["detail"][:7]) == (400, "line 1:")
    result = server.http.put("/api/v1/policy", json={"text": "name: by hand"}).json()
    assert result["in_force"]
    assert server.get("policies/current")["version"] == result["version"]


def test_check_and_serve_report_invalid_file(tmp_path):
    (file := tmp_path / "policy.yaml").write_text("tools:\n  a: {risk: lwo}\n")
    serve = ("serve", "--data-dir", tmp_path / "data", "--http-port", 0, "--grpc-port", 0, "--policy")
    for command in (("policy", "check"), serve):
        process = run_command(*command, file, timeout=60)
        assert process.returncode == 2
        assert "line 2: tools.a.risk" in process.stderr
        assert "Traceback" not in process.stderr
