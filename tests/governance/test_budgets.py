import time

import pytest

from tests.support import finding_scenarios, otlp
from tests.support.finding_scenarios import SECOND_NS, ThreadBuilder
from tests.support.server import Server, wait_until
from threadledger.governance.budget_monitor import compute_period
from threadledger.processors.policy import Budget

POLICY = """
budgets:
  - {name: conversation, cost_usd: 0.01, tool_calls: 1}
  - {name: research, agents: research, tokens: 1100}
  - {name: monthly, per: user, period: month, model_calls: 2}
redaction: {email: mask}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("budgets")
    (directory / "policy.yaml").write_text(POLICY)
    with Server(directory / "data", "--policy", directory / "policy.yaml") as server_process:
        yield server_process


def send_model_calls(server, user, call_count, days_ago=0):
    scenario = ThreadBuilder(start_ns=time.time_ns() - days_ago * 86400 * SECOND_NS).add_run(attrs={"user.id": user})
    finding_scenarios.send_records(
        server, scenario.repeat_step(call_count, lambda thread, index: thread.add_chat(index / 1000)).items
    )
    return scenario


def get_remaining(server, **params):
    response = server.wait_for_backlog().get("budget", **params)
    return response["exhausted"], {(item["budget"], item["measure"]): item["remaining"] for item in response["items"]}


def test_remaining_budget_by_thread_and_user(server):
    send_model_calls(server, "ada", 2, days_ago=70)
    scenario = send_model_calls(server, "ada", 1)
    assert get_remaining(server, thread_id=scenario.id) == (
        False,
        {
            ("conversation", "cost_usd"): "0.0065",
            ("conversation", "tool_calls"): 1,
            ("research", "tokens"): 1100,
            ("monthly", "model_calls"): 1,
        },
    )
    send_model_calls(server, "ada", 1)
    assert get_remaining(server, user="ada") == (True, {("monthly", "model_calls"): 0})
    assert get_remaining(server, thread_id="new", agent="support")[1] == {
        ("conversation", "cost_usd"): "0.01",
        ("conversation", "tool_calls"): 1,
    }
    assert server.http.get("/api/v1/budget").status_code == 400


def test_lookup_by_raw_id_with_pseudonyms(server):
    server.send(otlp.encode_traces(otlp.build_chat_span({"user.id": "ann@example.org"}, thread="ann@example.org/1")))
    assert get_remaining(server, user="ann@example.org")[1] == {("monthly", "model_calls"): 1}
    thread_remaining = get_remaining(server, thread_id="ann@example.org/1")[1]
    assert (thread_remaining["conversation", "cost_usd"], thread_remaining["monthly", "model_calls"]) == ("0.0065", 1)


def test_user_overrun_is_reported_in_latest_thread(server):
    send_model_calls(server, "within", 2), send_model_calls(server, "over", 2)
    latest_scenario = send_model_calls(server, "over", 1)
    [finding] = wait_until(lambda: server.get("findings", kind="budget_exceeded")["items"])
    assert (finding["thread_id"], finding["span_id"]) == (latest_scenario.id, latest_scenario.items[-1].span_id.hex())
    assert finding["summary"] == "The user went over budget monthly, which allows 2 model calls a month."


def test_week_starts_on_monday_utc():
    day_ns = 86400 * SECOND_NS  # day 4 of the epoch was a Monday
    assert compute_period(Budget(name="b", period="week", tokens=1), 11 * day_ns - 1) == (4 * day_ns, 11 * day_ns)
