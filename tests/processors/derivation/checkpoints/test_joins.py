"""Checkpoint joins and trees, on histories that the recordings do not contain."""

import json
import random

import polars as pl
import pytest

from threadledger.processors.derivation import checkpoints

SECOND = 10**9


def build_event(name, time, **data):
    keys = {
        "id": "gen_ai.agent.checkpoint.id",
        "task": "threadledger.task.id",
        "status": "threadledger.task.status",
        "responses": "threadledger.task.response_ids",
        "pause": "threadledger.pause.id",
        "decision": "threadledger.review.decision",
    }
    data = {keys.get(key, f"threadledger.checkpoint.{key}"): value for key, value in data.items()}
    return {"name": name, "time": time * SECOND, "data": json.dumps(data)}


def build_checkpoint(checkpoint_id, time, parent="", calls=None, **overrides):
    tasks = [] if calls is None else [{"id": f"task-{checkpoint_id}", "node": "tools", "tool_call_ids": calls}]
    return build_event(
        "gen_ai.agent.checkpointed", time, **{"id": checkpoint_id, "parent_id": parent, "tasks": tasks} | overrides
    )


def build_task_end(checkpoint_id, response, **overrides):
    task = f"task-{checkpoint_id}"
    return build_event("threadledger.task.ended", 0, id=checkpoint_id, task=task, responses=[response], **overrides)


def build_span(span_id, start, end=None, **overrides):
    texts = ("name", "operation", "tool_call_id", "response_id", *checkpoints.FIELD_COLUMNS)
    times = {"start": int(start * SECOND), "end": int((end or start + 0.1) * SECOND)}
    row = {"trace_id": b"t" * 16, "span_id": span_id, "parent_span_id": 999, "error": False, "paused": False}
    return dict.fromkeys(texts, "") | {"tenant": "", "thread_id": "t"} | row | times | overrides


def build_tool_span(span_id, start, call, **overrides):
    return build_span(span_id, start, operation="execute_tool", tool_call_id=call, **overrides)


def build_event_frame(events):
    constant = {"tenant": "", "thread_id": "t", "log_id": "log", "position": 0, "kind": 2, "repeat": False}
    rows = [
        constant | {"seq": seq, "received": seq} | row for seq, row in enumerate([build_event("other", 0), *events])
    ]
    return pl.DataFrame(rows)


def derive_checkpoints(spans, events):
    frame = build_event_frame(events)
    joined, table = checkpoints.join_checkpoints(pl.DataFrame([build_span(0, 0), *spans])[1:], frame)
    states = checkpoints.derive_thread_states(joined, table, frame)
    return joined.sort("span_id"), table.sort("time", "checkpoint_id"), states["state"].to_list()


def get_joins(spans, events):
    return derive_checkpoints(spans, events)[0].select("checkpoint_id", "joined_by").rows()


def test_reused_call_id_joins_open_step():
    events = [
        build_checkpoint("a", 1, calls=["call_0"]),
        build_checkpoint("b", 2, "a", calls=["call_0"]),
        build_checkpoint("c", 3, "b"),
    ]
    spans = [build_tool_span(1, 1.5, "call_0"), build_tool_span(2, 2.5, "call_0"), build_tool_span(3, 3.5, "call_0")]
    assert get_joins(spans, events) == [("a", "tool_call_id"), ("b", "tool_call_id"), ("", "unresolved")]


def test_ambiguous_call_id_is_unresolved():
    events = [
        build_checkpoint("root", 0),
        *(build_checkpoint(ns, 1, calls=["call_0"], ns=ns, caller_id="root") for ns in "xy"),
    ]
    spans = [build_span(9, 0.5, 3, own_checkpoint_id="root"), build_tool_span(1, 1.5, "call_0", parent_span_id=9)]
    assert get_joins(spans, events)[0] == ("", "unresolved")


def test_time_join_needs_unique_step():
    events = [
        build_checkpoint("root", 0),
        build_checkpoint("x", 1, ns="x", caller_id="root"),
        build_task_end("x", "r1", ns="x"),
    ]
    streamed = [build_span(1, 1.5, operation="chat")]
    assert get_joins(streamed, events) == [("x", "time")]
    parallel_step = [build_checkpoint("y", 1, ns="y", caller_id="root"), build_task_end("y", "r2", ns="y")]
    assert get_joins(streamed, events + parallel_step) == [("", "unresolved")]


def test_shared_response_joins_subgraph():
    events = [
        build_checkpoint("root", 0),
        build_task_end("root", "r"),
        build_checkpoint("x", 1, ns="x", caller_id="root"),
        build_task_end("x", "r", ns="x"),
    ]
    assert get_joins([build_span(1, 1.5, operation="chat", response_id="r")], events) == [("x", "response_id")]


def test_unstored_step_is_unresolved():
    events = [build_checkpoint("a", 1, step=1, tool_call_ids=["call"]), build_checkpoint("z", 5, "a", step=6)]
    assert get_joins([build_tool_span(1, 2, "call")], events) == [("", "unresolved")]


def test_unstored_subgraph_joins_caller():
    subgraph_span = build_span(1, 1.5, own_checkpoint_ns="tools:task-a", own_checkpoint_id="never stored")
    assert (
        get_joins([subgraph_span, build_span(2, 1.6, parent_span_id=1)], [build_checkpoint("a", 1, calls=[])])
        == [("a", "parent")] * 2
    )


def test_tenants_are_isolated():
    assert get_joins([build_tool_span(1, 1.5, "call", tenant="other")], [build_checkpoint("a", 1, calls=["call"])]) == [
        ("", "")
    ]


def test_subgraph_inherits_abandoned():
    events = [
        build_checkpoint("a", 1),
        build_checkpoint("inner", 2, ns="sub:1", caller_id="a"),
        build_checkpoint("b", 3, "a", source="loop"),
        build_checkpoint("edit", 4, "a", source="update"),
    ]
    table = derive_checkpoints([], events)[1]
    assert table.select("branch", "abandoned").rows() == [("a", False), ("b", True), ("b", True), ("edit", False)]


def test_cycles_and_malformed_events():
    events = [
        build_checkpoint("a", 1, "b", step="many", tasks="{", changed=7),
        build_checkpoint("b", 2, "a", tasks=[1, {"id": None, "tool_call_ids": 3}], size=1e300),
        build_checkpoint("", 3),
        build_checkpoint("c", 4, "c", calls=["call"], caller_id="c"),
    ]
    spans = [build_span(1, 1, parent_span_id=2), build_span(2, 1, parent_span_id=1), build_tool_span(3, 4.5, "call")]
    assert get_joins(spans, events) == [("", ""), ("", ""), ("c", "tool_call_id")]


@pytest.mark.parametrize("seed", range(8))
def test_order_and_duplicate_independence(seed):
    rng = random.Random(seed)
    events, spans = [], []
    for number in range(25):
        parent = f"c{rng.randrange(max(number - 3, 0), number)}" if number else ""
        events += [
            build_checkpoint(f"c{number}", number + 1, parent, calls=[f"call{number % 4}"]),
            build_task_end(f"c{number}", "r"),
        ]
        spans += [build_tool_span(number + 1, number + 1.5, f"call{number % 4}")]
    joined, table, states = derive_checkpoints(spans, events)
    shuffled = derive_checkpoints(rng.sample(spans, len(spans)), rng.sample(events * 2, 2 * len(events)))
    assert (joined.rows(), table.drop("seq").rows(), states) == (
        shuffled[0].rows(),
        shuffled[1].drop("seq").rows(),
        shuffled[2],
    )
    assert joined["checkpoint_id"].to_list() == [f"c{number}" for number in range(25)]


def test_estimated_resume_time_per_task():
    stored = {"gen_ai.agent.checkpoint.id": "a", "threadledger.time.estimated": True}
    events = [build_checkpoint("a", 1), build_checkpoint("b", 8, "a")]
    for task in "xy":
        data = json.dumps(stored | {"threadledger.task.id": task, "threadledger.pause.id": task})
        events += [{"name": f"gen_ai.agent.{name}", "time": SECOND, "data": data} for name in ("paused", "resumed")]
    runs = [(0.5, "x"), (0.5, "y"), (4, "x"), (4, "y"), (7, "y")]
    spans = [
        build_span(n, start, start + 2, trace_id=b"%16d" % start, own_task_id=task)
        for n, (start, task) in enumerate(runs)
    ]
    reviews = checkpoints.build_review_rows(pl.DataFrame(spans), build_event_frame(events))
    assert reviews.select("task_id", "decided_at").rows() == [("x", 4 * SECOND), ("y", 7 * SECOND)]


ROOT = {"parent_span_id": 0}
PAUSE = build_event("gen_ai.agent.paused", 2, pause="p")


@pytest.mark.parametrize(
    ("spans", "events", "state"),
    [
        ([build_span(1, 1)], [], "running"),
        ([build_span(1, 1, 3, **ROOT), build_span(2, 2, error=True)], [], "finished"),
        ([build_span(1, 1, 3, error=True, **ROOT)], [], "failed"),
        ([build_span(1, 1, error=True, **ROOT), build_span(2, 5, trace_id=b"u" * 16, **ROOT)], [], "finished"),
        ([build_span(1, 1, 3, operation="invoke_agent"), build_span(2, 2)], [], "finished"),
        ([build_span(1, 2, 3, operation="invoke_agent"), build_span(2, 1)], [], "running"),
        ([build_span(1, 1, 3, **ROOT), build_span(2, 2, name="ask", paused=True)], [], "waiting"),
        (
            [build_span(1, 1, 4, **ROOT), build_span(2, 2, name="ask", paused=True), build_span(3, 3, name="ask")],
            [],
            "finished",
        ),
        ([build_span(1, 1, 3, **ROOT)], [PAUSE], "waiting"),
        ([build_span(1, 1, 3, **ROOT)], [PAUSE, build_event("gen_ai.agent.resumed", 2, pause="p")], "finished"),
        ([], [build_checkpoint("a", 1, calls=[])], "running"),
        ([], [build_checkpoint("a", 1)], "finished"),
        ([], [build_checkpoint("a", 1, calls=[]), build_task_end("a", "r", status="failed")], "failed"),
        ([build_span(1, 0.5, 2, **ROOT)], [build_checkpoint("a", 1, calls=[])], "waiting"),
        ([build_span(1, 0.5, 2, **ROOT), build_span(2, 1.5)], [build_checkpoint("a", 1, calls=[])], "finished"),
        ([build_span(1, 5)], [build_checkpoint("a", 1)], "running"),
    ],
)
def test_thread_state(spans, events, state):
    assert derive_checkpoints(spans, events)[2] == [state]
