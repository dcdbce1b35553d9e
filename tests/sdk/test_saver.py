"""Tests `record` with real checkpointers and graphs, and compares its events with those of threadledger-sync."""

import json
import operator
import time
from typing import TYPE_CHECKING, Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Interrupt, Send, interrupt
from opentelemetry.sdk.trace import TracerProvider
from threadledger_sdk import telemetry
from threadledger_sdk.connection import Connection
from threadledger_sdk.exporter import BufferedExporter
from threadledger_sdk.langgraph import record, reviews
from threadledger_sdk.sync import StoreSynchronizer, open_store

if TYPE_CHECKING:
    from langchain_core.runnables import RunnableConfig

CONFIG = {"configurable": {"thread_id": "t"}}


class State(TypedDict):
    items: Annotated[list, operator.add]
    count: int


@pytest.fixture
def flush_events(sink, tmp_path, monkeypatch):
    exporter = BufferedExporter(Connection(sink.url), tmp_path, 2**30)
    monkeypatch.setattr(telemetry, "_connection", exporter.connection)
    monkeypatch.setattr(telemetry, "_exporter", exporter)
    return lambda name=None: exporter.flush(60) and sink.pop_events(name)


def build_single_node_graph(node, saver):
    return StateGraph(State).add_node("node", node).add_edge(START, "node").compile(saver)


def build_graph_with_all_edge_types(saver):
    builder = StateGraph(State)
    for name in ("left", "right", "further", "joined", "sent"):
        builder.add_node(name, lambda state, name=name: {"items": [name], "count": 1} if name == "left" else {})
    builder.add_node("deferred", lambda state: {}, defer=True)
    builder.add_node("sub", build_single_node_graph(lambda state: {"items": [{"deep": (1, 2)}]}, None))
    for start, end in [(START, "left"), (START, "right"), ("right", "further"), (["left", "further"], "joined")]:
        builder.add_edge(start, end)
    builder.add_conditional_edges("joined", lambda state: [Send("sent", state), Send("sent", state), "sub"])
    return builder.add_edge("left", "deferred").compile(saver)


def test_planned_tasks_match_executed_tasks(flush_events):
    build_graph_with_all_edge_types(record(InMemorySaver())).invoke({"items": []}, CONFIG, durability="sync")
    events = flush_events()
    planned_tasks = [task for event in events for task in json.loads(event.get("threadledger.checkpoint.tasks", "[]"))]
    ended_events = [event for event in events if event["name"] == "threadledger.task.ended"]
    assert len(ended_events) == 11
    assert sorted((task["id"], task["node"]) for task in planned_tasks) == sorted(
        (event["threadledger.task.id"], event["threadledger.task.node"]) for event in ended_events
    )


@pytest.mark.parametrize("saver_class", [SqliteSaver, PostgresSaver])
def test_wrapper_and_sync_events_match(saver_class, flush_events, sink, tmp_path, request):
    source = request.getfixturevalue("postgres") if saver_class is PostgresSaver else str(tmp_path / "store")
    with saver_class.from_conn_string(source) as saver:
        saver.setup()
        build_graph_with_all_edge_types(record(saver, send_values=True)).invoke({"items": []}, CONFIG)
    wrapper_events = flush_events("gen_ai.agent.checkpointed")
    StoreSynchronizer(open_store(source), Connection(sink.url), None, True).run()

    def normalize_events(events):
        tasks_key, values_key = "threadledger.checkpoint.tasks", "threadledger.checkpoint.values"
        normalized = [
            event
            | {tasks_key: sorted(map(str, json.loads(event[tasks_key]))), values_key: json.loads(event[values_key])}
            for event in events
        ]
        return sorted(normalized, key=lambda event: event["time"])

    assert normalize_events(flush_events("gen_ai.agent.checkpointed")) == normalize_events(wrapper_events)


def test_late_saved_join_is_planned_once(flush_events):
    class SlowSaver(InMemorySaver):
        def put(self, *arguments):
            time.sleep(0.05)
            return super().put(*arguments)

    graph = build_graph_with_all_edge_types(record(SlowSaver()))
    graph.invoke({"items": []}, CONFIG)
    task_lists = [
        json.loads(event["threadledger.checkpoint.tasks"]) for event in flush_events("gen_ai.agent.checkpointed")
    ]
    assert [task["node"] for tasks in task_lists for task in tasks].count("joined") == 1


def test_two_interrupts_pair_with_resume_values(flush_events, sink, tmp_path):
    def pair_decisions(events):
        interrupt_values = {
            event["threadledger.pause.id"]: event["threadledger.interrupt.value"]
            for event in events
            if "paused" in event["name"]
        }
        resume_events = [event for event in events if "resumed" in event["name"]]
        return {
            (interrupt_values.get(event["threadledger.pause.id"]), event["threadledger.review.decision"])
            for event in resume_events
        }

    with SqliteSaver.from_conn_string(source := str(tmp_path / "store")) as saver:
        graph = build_single_node_graph(lambda state: {"items": [interrupt(1), interrupt(2)]}, record(saver))
        for graph_input in ({"items": []}, Command(resume="yes"), Command(resume="no")):
            graph.invoke(graph_input, CONFIG)
    assert pair_decisions(flush_events()) == {("1", "approve"), ("2", "reject")}
    StoreSynchronizer(open_store(source), Connection(sink.url), None, False).run()
    assert pair_decisions(flush_events()) == {(None, "approve"), ("2", "reject")}


def test_interrupt_before_checkpoint_has_call_id(flush_events):
    saver, checkpoint = record(InMemorySaver()), empty_checkpoint()
    message = AIMessage("", tool_calls=[{"name": "pay", "args": {}, "id": "call"}])
    checkpoint["channel_values"] = {"messages": [message], "branch:to:review": None}
    configurable = {"thread_id": "t", "checkpoint_ns": ""}
    writes = [("__interrupt__", [Interrupt({"action_requests": [{"name": "pay", "args": {}}]})])]
    saver.put_writes({"configurable": configurable | {"checkpoint_id": checkpoint["id"]}}, writes, "task")
    saver.put({"configurable": configurable}, checkpoint, {"step": 1}, {})
    assert [event["gen_ai.tool.call.id"] for event in flush_events("gen_ai.agent.paused")] == ["call"]


def test_span_attributes_match_execution_info(flush_events):
    provider, observations = TracerProvider(), []

    def run_node(state, runtime):
        observations.append((dict(provider.get_tracer("test").start_span("work").attributes), runtime.execution_info))

    build_single_node_graph(
        build_single_node_graph(run_node, None), record(InMemorySaver(), tracer_provider=provider)
    ).invoke({"items": []}, CONFIG)
    ((attributes, execution_info),) = observations
    assert attributes == {
        "gen_ai.conversation.id": "t",
        "gen_ai.agent.checkpoint.id": execution_info.checkpoint_id,
        "threadledger.checkpoint.ns": execution_info.checkpoint_ns.rpartition("|")[0],
        "threadledger.task.id": execution_info.task_id,
        "threadledger.task.node": "node",
    }


def test_unwritable_buffer_does_not_fail_agent(flush_events, caplog):
    directory = telemetry._exporter.directory
    directory.rmdir()
    directory.touch()
    assert (
        build_single_node_graph(lambda state: {"count": 7}, record(InMemorySaver())).invoke({"items": []}, CONFIG)[
            "count"
        ]
        == 7
    )
    assert "cannot be written" in caplog.text


def test_methods_and_errors_are_delegated(flush_events):
    saver = record(inner := InMemorySaver())
    graph = build_single_node_graph(lambda state: 1 / 0, saver)
    with pytest.raises(ZeroDivisionError):
        graph.invoke({"items": []}, CONFIG)
    assert "ZeroDivisionError" in "".join(
        task.get("threadledger.task.error", "") for task in flush_events("threadledger.task.ended")
    )
    assert (len(list(saver.list(CONFIG))), saver.storage) == (2, inner.storage)
    saver.delete_thread("t")
    assert not inner.storage


def test_unresolvable_checkpointer_annotations(flush_events):
    class CustomSaver(InMemorySaver):
        def put_writes(self, config: RunnableConfig, writes, task_id):
            super().put_writes(config, writes, task_id)

    assert (
        build_single_node_graph(lambda state: {"count": 7}, record(CustomSaver())).invoke({"items": []}, CONFIG)[
            "count"
        ]
        == 7
    )


@pytest.mark.parametrize(
    ("resume_value", "expected"),
    [
        (True, ["approve"]),
        (" No ", ["reject"]),
        ("account 7", ["respond"]),
        ({"approved": False}, ["reject"]),
        ({"type": "edit", "edited_action": {"name": "refund", "args": {}}}, ["edit"]),
        ({"decisions": [{"type": "approve"}, {"type": "respond", "message": "later"}]}, ["approve", "respond"]),
        ([{"type": "accept", "args": None}], ["approve"]),
        ([{"row": 1}, {"row": 2}], ["respond"]),
    ],
)
def test_parse_decisions(resume_value, expected):
    assert [entry["threadledger.review.decision"] for entry in reviews.parse_decisions(resume_value)] == expected


def test_reviewer_excluded_from_resume_value():
    (decision,) = reviews.parse_decisions({"approved": True, "reviewer": "kim"})
    assert [key for key, value in decision.items() if "kim" in str(value)] == ["threadledger.review.reviewer"]


def test_identical_actions_get_distinct_call_ids():
    calls = [
        {"name": name, "args": {"n": 1}, "id": f"call{index}"} for index, name in enumerate(["lookup", "pay", "pay"])
    ]
    value = {"action_requests": [{"name": "pay", "args": {"n": 1}}] * 2}
    assert [entry["gen_ai.tool.call.id"] for entry in reviews.parse_actions(value, calls)] == ["call1", "call2"]
