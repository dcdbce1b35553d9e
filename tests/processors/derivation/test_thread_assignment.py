from dataclasses import replace

import pytest

from tests.support.derived_spans import build_agent_span, build_chat_span, build_span, build_tool_span, derive_spans


def get_thread_assignments(*spans):
    return derive_spans(spans)["thread_id", "thread_source"].rows()


def test_outermost_thread_id_has_precedence():
    root = build_agent_span("outer")
    inner = build_agent_span("made-up", parent=root)
    assert get_thread_assignments(root, inner, build_chat_span(parent=inner)) == [
        ("outer", "span"),
        ("outer", "ancestor"),
        ("outer", "ancestor"),
    ]


def test_thread_falls_back_to_trace():
    root = build_span()
    assert get_thread_assignments(root, build_agent_span("t", parent=root), build_tool_span(parent=build_span())) == [
        ("t", "trace"),
        ("t", "span"),
        ("t", "trace"),
    ]


def test_ambiguous_trace_assigns_no_thread():
    root = build_span(trace=5)
    assert get_thread_assignments(root, build_agent_span("a", parent=root), build_agent_span("b", parent=root))[0] == (
        root.trace_id,
        "unnamed",
    )


def test_empty_conversation_id_is_ignored():
    assert get_thread_assignments(build_span({"gen_ai.conversation.id": "", "session.id": "s"})) == [("s", "span")]


def test_tenants_are_isolated():
    root = build_agent_span("t", tenant="a")
    assert get_thread_assignments(root, build_chat_span(parent=root, tenant="b"))[1] == (root.trace_id, "unnamed")


@pytest.mark.parametrize("length", [1, 2, 3, 4, 7])
def test_parent_cycle_keeps_all_spans(length):
    cycle = [build_agent_span("t"), *(build_span() for _ in range(length - 1))]
    cycle = [replace(member, parent_span_id=cycle[index - 1].span_id) for index, member in enumerate(cycle)]
    rows = derive_spans([*cycle, build_chat_span(parent=cycle[-1])])
    assert set(rows["thread_id"]) == {"t"}
    assert rows["input_tokens"].sum() == 100


def test_deep_trace_counts_once():
    spans = [build_agent_span("t", (100, 10), name="top")]
    for depth in range(10_000):
        spans.append(build_agent_span(f"inner-{depth}", (100, 10), parent=spans[-1]))
    rows = derive_spans([*spans, build_chat_span(parent=spans[-1])])
    assert set(rows["thread_id", "agent"].rows()) == {("t", "top")}
    assert rows["input_tokens"].sum() == 100
    assert set(rows["counted_in"]) == {0, rows["span_id"][-1]}


def test_agent_and_version_inheritance():
    root = build_agent_span("t", name="support", extra_attributes={"gen_ai.agent.version": "3"})
    inner = build_agent_span(name="billing", parent=root)
    rows = derive_spans(
        [root, inner, build_chat_span(parent=root), build_chat_span(parent=inner, extra_attributes={"user.id": "kim"})]
    )
    assert rows["agent", "agent_version"].rows()[2:] == [("support", "3"), ("billing", "")]
    assert set(rows["user"]) == {"kim"}
