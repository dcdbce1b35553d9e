"""A provider that gives every tool call the id `call_0`."""

import json
from urllib.parse import quote

import pytest

from tests.support import otlp
from tests.support.finding_scenarios import ThreadBuilder
from tests.support.gate import build_refund
from tests.support.identity import create_operator


def send_spans(deployment, scenario):
    deployment.server.send(otlp.encode_traces(*scenario.items), headers=deployment.agent.headers)
    deployment.server.wait_for_backlog()


def list_finding_kinds(deployment, scenario):
    return [finding["kind"] for finding in deployment.auditor.get("findings", thread_id=scenario.id)["items"]]


@pytest.mark.parametrize(
    ("recipients", "has_model_calls", "expected"),
    [
        (["a", "b", "c"], False, []),
        (["a", "b", "c"], True, []),
        ([None, None, None], True, []),
        ([None, "b", "c"], True, []),
        ([None, None], False, ["repeated_side_effect"]),
        (["a", "b", "a"], True, ["repeated_side_effect"]),
        ([None, "b", "b"], True, ["repeated_side_effect"]),
    ],
)
def test_findings_before_and_after_erasure(deployment, recipients, has_model_calls, expected):
    scenario = ThreadBuilder().add_run()
    for index, recipient in enumerate(recipients):
        if has_model_calls:
            scenario.add_chat(4 * index)
        scenario.add_tool_call("notify", 4 * index + 2, "call_0", recipient and {"to": recipient})
    send_spans(deployment, scenario)
    assert list_finding_kinds(deployment, scenario) == expected
    erasure = {"thread_id": scenario.id, "reason": "test", "dry_run": False}
    assert deployment.server.http.post(
        "/api/v1/erasures", json=erasure, headers=create_operator(deployment.server).headers
    ).is_success
    deployment.server.wait_for_backlog()
    assert list_finding_kinds(deployment, scenario) == expected


def test_replay_after_final_reply_is_duplicate(deployment):
    scenario = (
        ThreadBuilder()
        .add_run(0, 9)
        .add_chat(0)
        .add_tool_call("notify", 2, "call_0")
        .add_chat(4)
        .add_run(100)
        .add_tool_call("notify", 101, "call_0")
    )
    send_spans(deployment, scenario)
    assert list_finding_kinds(deployment, scenario) == ["repeated_side_effect"]


def test_explanation_lists_only_the_votes_on_its_own_call(deployment):
    scenario, reviewers = ThreadBuilder().add_run(), {600: deployment.ada, 700: deployment.bo}
    for amount, reviewer in reviewers.items():
        proposal = deployment.agent.propose(build_refund(amount), thread_id=scenario.id, call_id="call_0")
        reviewer.decide(proposal, comment=f"pay {amount}")
        deployment.agent.claim(proposal, build_refund(amount))
        attributes = {
            "gen_ai.tool.call.id": "call_0",
            "gen_ai.tool.call.arguments": json.dumps(build_refund(amount)["arguments"]),
        }
        scenario.add(otlp.build_tool_span("refund", attributes, parent=scenario.root, seconds=0.001))
    send_spans(deployment, scenario)
    for amount, span in zip(reviewers, scenario.items[1:], strict=True):
        explanation = deployment.auditor.get(f"traces/{span.trace_id.hex()}/spans/{span.span_id.hex()}/why")
        assert [approval["comment"] for approval in explanation["approvals"]] == [f"pay {amount}"]


def test_transcript_pairs_each_result_with_its_call(deployment):
    scenario, history = (
        ThreadBuilder().add_run(),
        [{"role": "user", "parts": [{"type": "text", "content": "Check both."}]}],
    )
    for index, tool in enumerate(["lookup_order", "lookup_stock", None]):
        request = {"type": "tool_call", "id": "call_0", "name": tool, "arguments": {"id": index}}
        reply = {"role": "assistant", "parts": [request if tool else {"type": "text", "content": "Done."}]}
        messages = {"gen_ai.input.messages": json.dumps(history), "gen_ai.output.messages": json.dumps([reply])}
        scenario.add_chat(4 * index, attrs=messages)
        if tool:
            scenario.add_tool_call(tool, 4 * index + 2, "call_0")
            result = {"type": "tool_call_response", "id": "call_0", "response": f"result {index}"}
            history += [reply, {"role": "tool", "parts": [result]}]
    send_spans(deployment, scenario)
    turns = deployment.auditor.get(f"threads/{quote(scenario.id, safe='')}/transcript")["items"]
    assert [turn["role"] for turn in turns] == ["user", "assistant", "tool", "assistant", "tool", "assistant"]
    results = [(part["name"], part["response"]) for turn in turns if turn["role"] == "tool" for part in turn["parts"]]
    assert results == [("lookup_order", "result 0"), ("lookup_stock", "result 1")]
