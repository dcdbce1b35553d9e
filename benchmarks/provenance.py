"""Latency of /why, transcripts, search and the reverse query, on a large store."""

import itertools
import json
import random
import time
from collections.abc import Callable, Iterator

from benchmarks.harness import (
    BenchmarkContext,
    ResultRow,
    get_percentile,
    measure_latencies,
    send_traces,
    wait_until_idle,
)
from tests.support import otlp
from tests.support.server import Server
from tests.support.workload import Workload

TURN_COUNT = 500


def generate_long_thread(thread_id: str) -> Iterator[bytes]:
    """Yield one request per turn, with two model calls and a tool call. Every model call repeats the full history."""
    clock, history = itertools.count(time.time_ns() - 3600 * 10**9, 10**9), []

    def append_message(role: str, **part: object) -> str:
        history.append({"role": role, "parts": [part]})
        return json.dumps(history[-1:])

    for turn in range(TURN_COUNT):
        root = otlp.build_agent_span(thread=thread_id, start=next(clock), seconds=4)
        arguments, call_id = {"order_id": f"ORD-{turn}"}, f"call_{turn}"
        append_message("user", type="text", content=f"Where is order {turn}? It should have reached Zürich by now.")
        first_call_attributes = {"gen_ai.input.messages": json.dumps(history)}
        first_call_attributes["gen_ai.output.messages"] = append_message(
            "assistant", type="tool_call", id=call_id, name="lookup_order", arguments=arguments
        )
        append_message("tool", type="tool_call_response", id=call_id, response="shipped")
        second_call_attributes = {"gen_ai.input.messages": json.dumps(history)}
        second_call_attributes["gen_ai.output.messages"] = append_message(
            "assistant", type="text", content=f"Order {turn} arrives tomorrow."
        )
        tool_attributes = {"gen_ai.tool.call.id": call_id, "gen_ai.tool.call.arguments": json.dumps(arguments)}
        yield otlp.encode_traces(
            otlp.build_chat_span(first_call_attributes, parent=root, start=next(clock)),
            otlp.build_tool_span(attrs=tool_attributes, parent=root, start=next(clock)),
            otlp.build_chat_span(second_call_attributes, parent=root, start=next(clock)),
            root,
        )


def _measure_operation(label: str, operation: Callable[[], object], repeat_count: int, target: str = "") -> ResultRow:
    latencies_ms = measure_latencies(operation, repeat_count)
    return ResultRow(
        label,
        f"{get_percentile(latencies_ms):.0f} ms median, {get_percentile(latencies_ms, 0.95):.0f} ms at p95",
        target,
    )


def _create_why_query(server: Server, thread_ids: list[str]) -> Callable[[], object]:
    tool_spans = [
        span
        for thread_id in thread_ids
        for span in server.get_thread(thread_id, "/spans", operation="execute_tool", limit=TURN_COUNT)["items"][-1:]
    ]
    paths = itertools.cycle(f"traces/{span['trace_id']}/spans/{span['span_id']}/why" for span in tool_spans)

    def query_why() -> None:
        assert server.get(next(paths))["model_call"]

    return query_why


def run_benchmark(context: BenchmarkContext) -> Iterator[ResultRow]:
    server, size_label = context.get_large_server(), f"{context.span_count:,} spans stored"
    lean_thread_ids = [
        thread["thread_id"] for thread in server.get("threads", tool="issue_refund", sort="cost", limit=1000)["items"]
    ]
    yield _measure_operation(
        f"/why for a tool with no content, {size_label}",
        _create_why_query(server, random.Random(context.seed).sample(lean_thread_ids, 30)),
        100,
        "under 50 ms",
    )

    workload = Workload(context.seed + 1000, "content")
    send_traces(server.port, workload.generate_requests(3000))
    send_traces(server.port, generate_long_thread("long"))
    wait_until_idle(server.wait_for_backlog(600))
    yield _measure_operation(
        f"/why for a tool with content, {size_label}",
        _create_why_query(server, list(workload.threads)[:40]),
        100,
        "under 50 ms",
    )
    yield _measure_operation(
        f"/why for the last tool of a {TURN_COUNT}-turn thread", _create_why_query(server, ["long"]), 10
    )
    for page, offset in ("first", 0), ("last", -100):
        label = f"Transcript of a {TURN_COUNT}-turn thread, {page} 100 steps"
        yield _measure_operation(
            label, lambda offset=offset: server.get_thread("long", "/transcript", offset=offset), 5
        )
    yield _measure_operation(
        f"Transcript of a {TURN_COUNT}-turn thread, all steps",
        lambda: server.get_thread("long", "/transcript", limit=5000),
        2,
    )
    yield _measure_operation(f"Search threads by text, {size_label}", lambda: server.get("threads", q="zürich"), 5)
    yield _measure_operation(
        f"Search threads by attribute, {size_label}", lambda: server.get("threads", attribute="user.id=user-7"), 5
    )
    params = {"tool": "lookup_order", "argument": "order_id=ORD-77"}
    yield _measure_operation(
        f"Actions by tool and argument, {size_label}", lambda: server.get("provenance", **params), 3
    )
