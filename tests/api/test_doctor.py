"""Each case is the traffic of one tenant, and is valid except for one property."""

import json
import time

import pytest

from tests.support import otlp

HOUR_NS = 3600 * 10**9
MESSAGES_JSON = json.dumps([{"role": "user", "parts": [{"type": "text", "content": "a private word"}]}])
GRAPH_ATTRIBUTES = {
    "metadata": json.dumps({"langgraph_node": "tools", "langgraph_checkpoint_ns": "tools:1", "langgraph_step": 1})
}
GRAPH_ATTRIBUTES |= {"openinference.span.kind": "CHAIN"}


def build_traffic(
    thread="t",
    user="u",
    messages=MESSAGES_JSON,
    arguments='{"a": 1}',
    age_ns=HOUR_NS,
    has_root=True,
    service="shop",
    **options,
):
    start = time.time_ns() - age_ns
    user_attributes = {"user.id": user} if user else {}
    root = otlp.build_agent_span(attrs=user_attributes, thread=thread, start=start, seconds=9)
    attributes = ({} if has_root else {"gen_ai.conversation.id": thread} | user_attributes) | options.pop(
        "extra_attributes", {}
    )
    node_spans = (
        [otlp.build_span("tools", GRAPH_ATTRIBUTES, parent=root, start=start)] if options.pop("graph", False) else []
    )
    logs = [
        otlp.build_log("gen_ai.agent.checkpointed", checkpoint, time_unix_nano=start)
        for checkpoint in options.pop("checkpoints", ())
    ]
    chat = otlp.build_chat_span(
        attributes | ({"gen_ai.input.messages": messages} if messages else {}), parent=root, start=start + 1, **options
    )
    tool_attributes = {"gen_ai.tool.call.arguments": arguments} if arguments else {}
    tool = otlp.build_tool_span(attrs=attributes | tool_attributes, parent=root, start=start + 2 * 10**9)
    return [chat, tool, *node_spans, *[root] * has_root], logs, service


def build_checkpoint(thread="t"):
    return {"gen_ai.conversation.id": thread, "gen_ai.agent.checkpoint.id": "c1"}


def build_traffic_with_message_log():
    spans, _, service = build_traffic(messages=None)
    details = otlp.build_log(
        "gen_ai.client.inference.operation.details", {"gen_ai.input.messages": MESSAGES_JSON}, span=spans[0]
    )
    return spans, [details], service


CHECKPOINT_ATTRIBUTES = {"gen_ai.agent.checkpoint.id": "c1"}
CASES = {
    # name: the traffic, the check, and its status
    "nothing": (([], [], "shop"), "traffic", "problem"),
    "no_agent": (([otlp.build_span("GET /")], [], "shop"), "traffic", "problem"),
    "old_spans_that_just_arrived": (build_traffic(age_ns=1000 * HOUR_NS), "traffic", "ok"),
    "no_thread": (build_traffic(thread=None), "thread_ids", "problem"),
    "thread_only_on_the_root": (build_traffic(), "thread_ids", "ok"),
    "no_user": (build_traffic(user=None), "users", "note"),
    "user_only_on_the_root": (build_traffic(), "users", "ok"),
    "default_service_name": (build_traffic(service="unknown_service:python"), "service_names", "note"),
    "similar_service_name": (build_traffic(service="known_service"), "service_names", None),
    "no_messages": (build_traffic(messages=None), "content", "problem"),
    "no_arguments": (build_traffic(arguments=None), "content", "problem"),
    "messages_in_a_log": (build_traffic_with_message_log(), "content", "ok"),
    "empty_arguments": (build_traffic(arguments="{}"), "content", "ok"),
    "dropped_attributes": (build_traffic(dropped_attributes_count=3), "limits", "problem"),
    "nothing_dropped": (build_traffic(dropped_attributes_count=0), "limits", None),
    "sampler": (build_traffic(trace_state="ot=th:c"), "sampling", "problem"),
    "always_on_sampler": (build_traffic(trace_state="ot=th:0,vendor=th:c"), "sampling", "ok"),
    "lost_root": (build_traffic(has_root=False), "sampling", "problem"),
    "root_still_running": (build_traffic(has_root=False, age_ns=10**10), "sampling", "ok"),
    "checkpoints_without_spans": (build_traffic(checkpoints=[build_checkpoint("other")]), "sampling", "problem"),
    "unknown_model": (build_traffic(model="home-made"), "prices", "problem"),
    "dated_model": (build_traffic(model="gpt-4o-mini-2024-07-18"), "prices", "ok"),
    "no_usage": (build_traffic(tokens=(None, None)), "usage", "problem"),
    "failed_call_without_usage": (build_traffic(tokens=(None, None), error="429"), "usage", None),
    "graph_without_checkpoints": (build_traffic(graph=True), "checkpoints", "problem"),
    "checkpoint_ids_without_checkpoints": (
        build_traffic(graph=True, extra_attributes=CHECKPOINT_ATTRIBUTES),
        "checkpoints",
        "problem",
    ),
    "graph_with_checkpoints": (
        build_traffic(graph=True, extra_attributes=CHECKPOINT_ATTRIBUTES, checkpoints=[build_checkpoint()]),
        "checkpoints",
        "ok",
    ),
    "no_graph": (build_traffic(), "checkpoints", "note"),
    "unjoined": (build_traffic(checkpoints=[build_checkpoint()]), "joins", "note"),
    "joined": (build_traffic(extra_attributes=CHECKPOINT_ATTRIBUTES, checkpoints=[build_checkpoint()]), "joins", None),
    "clock_ahead": (build_traffic(age_ns=-HOUR_NS), "clocks", "problem"),
    "clock_in_milliseconds": (build_traffic(age_ns=time.time_ns() - time.time_ns() // 10**6), "clocks", "problem"),
    "clock_skew_within_tolerance": (build_traffic(age_ns=-HOUR_NS // 60), "clocks", None),
}


def build_tenant_headers(server, name):
    return {"Authorization": f"Bearer {server.token}/{name}"}


def get_checks(server, tenant, **params):
    return {
        check["name"]: check for check in server.get("doctor", build_tenant_headers(server, tenant), **params)["checks"]
    }


@pytest.fixture(scope="module")
def populated_server(server):
    for name, ((spans, logs, service), *_) in CASES.items():
        resource = {"service.name": service}
        server.send(otlp.encode_traces(*spans, resource=resource), headers=build_tenant_headers(server, name))
        server.send(otlp.encode_logs(*logs, resource=resource), "logs", headers=build_tenant_headers(server, name))
    return server.wait_for_backlog()


@pytest.mark.parametrize("name", CASES)
def test_check_status_for_case(populated_server, name):
    _, check, status = CASES[name]
    checks = get_checks(populated_server, name)
    assert checks.get(check, {}).get("status") == status, checks
    assert {check_name for check_name in checks if checks[check_name]["status"] == "problem"} <= {check}, checks
    assert all(result["fix"] for result in checks.values() if result["status"] == "problem")
    assert "private word" not in json.dumps(checks)


def test_summary_names_empty_period_or_service(populated_server):
    assert "in this period" in get_checks(populated_server, "joined", since="9999-01-01")["traffic"]["summary"]
    assert "'other'" in get_checks(populated_server, "joined", service="other")["traffic"]["summary"]
    assert get_checks(populated_server, "joined", service="shop", since="0001-01-01")["traffic"]["status"] == "ok"


def test_refused_requests_reported(populated_server):
    assert get_checks(populated_server, "joined")["refusals"]["status"] == "ok"
    populated_server.send(b"\xff not OTLP", expect=400)
    assert get_checks(populated_server, "joined")["refusals"]["details"] == ["1 request: 400, the body was not OTLP"]


def test_tail_returns_each_tenant_span_once(populated_server):
    headers = build_tenant_headers(populated_server, "tail")
    cursor = populated_server.get("tail", headers)["cursor"]
    spans = [otlp.build_chat_span(thread=f"t{index % 7}", start=(index + 1) * HOUR_NS) for index in range(2500)]
    for body in otlp.encode_traces(*spans), otlp.encode_traces(*spans[:5]):
        populated_server.send(body, headers=headers)
    populated_server.send(
        otlp.encode_traces(otlp.build_chat_span(thread="t1")), headers=build_tenant_headers(populated_server, "another")
    )
    populated_server.wait_for_backlog()
    span_ids, page = [], {"behind": True, "cursor": cursor}
    while page["behind"]:
        page = populated_server.get("tail", headers, cursor=page["cursor"])
        span_ids += [span["span_id"] for span in page["items"]]
    assert sorted(span_ids) == sorted(span.span_id.hex() for span in spans)
    assert populated_server.get("tail", headers, cursor=page["cursor"])["items"] == []
