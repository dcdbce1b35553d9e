"""Throughput and memory of threadledger-sync, and the per-step overhead of the checkpointer wrapper."""

import contextlib
import os
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import threadledger_sdk
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from threadledger_sdk.langgraph import record

from benchmarks.harness import BenchmarkContext, ResultRow, get_percentile, measure_latencies

MESSAGES_PER_THREAD = 20  # about 200 characters each
MESSAGE_TEXT = "The order left the warehouse on Monday and was signed for on Wednesday. " * 3


def _call_model(state: MessagesState) -> dict[str, Any]:
    message_count = len(state["messages"])
    calls = (
        [{"name": "lookup", "args": {"order": message_count}, "id": f"call_{message_count}"}]
        if message_count < MESSAGES_PER_THREAD - 1
        else []
    )
    return {
        "messages": [AIMessage(MESSAGE_TEXT, tool_calls=calls, response_metadata={"id": f"response_{message_count}"})]
    }


def _call_tools(state: MessagesState) -> dict[str, Any]:
    return {"messages": [ToolMessage(MESSAGE_TEXT, tool_call_id=f"call_{len(state['messages']) - 1}")]}


def _run_conversations(saver: Any, thread_indexes: range) -> int:
    """Run one conversation per element of `thread_indexes`, and return the total step count."""
    builder = StateGraph(MessagesState).add_node("model", _call_model).add_node("tools", _call_tools)
    builder.add_edge(START, "model").add_edge("tools", "model")
    builder.add_conditional_edges("model", lambda state: "tools" if state["messages"][-1].tool_calls else END)
    graph = builder.compile(saver)
    for index in thread_indexes:
        graph.invoke({"messages": [("user", MESSAGE_TEXT)]}, {"configurable": {"thread_id": f"graph-{index}"}})
    return len(thread_indexes) * MESSAGES_PER_THREAD


def _create_store(path: Path, checkpoint_count: int) -> int:
    """Create a store from copies of one real thread, and return its checkpoint count."""
    with SqliteSaver.from_conn_string(str(path)) as saver:
        _run_conversations(saver, range(1))
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        for table in ("checkpoints", "writes"):
            rows = db.execute(f"SELECT * FROM {table}").fetchall()
            copies = (
                (f"copy-{index}", *row[1:])
                for index in range(checkpoint_count // (MESSAGES_PER_THREAD + 1))
                for row in rows
            )
            db.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", copies)
        return int(db.execute("SELECT count(*) FROM checkpoints").fetchone()[0])


def _measure_wrapper_overhead_ms(thread_count: int) -> float:
    """Return the wrapper's CPU time per step, including its delivery thread.

    Each side is the minimum of five rounds.
    """

    def measure_step_ms(saver: Any, round_index: int) -> float:
        started = time.process_time()
        step_count = _run_conversations(saver, range(round_index * thread_count, (round_index + 1) * thread_count))
        threadledger_sdk.flush(60)
        return (time.process_time() - started) / step_count * 1000

    rounds = [
        (measure_step_ms(InMemorySaver(), index), measure_step_ms(record(InMemorySaver()), index)) for index in range(5)
    ]
    return min(wrapped for _, wrapped in rounds) - min(unwrapped for unwrapped, _ in rounds)


def _measure_sync(context: BenchmarkContext, store: Path) -> tuple[float, float, float]:
    """Return the seconds until exit (including startup), the seconds until queryable, and the peak memory in MiB."""
    code = "from threadledger_sdk.sync import main; main(); print(open('/proc/self/status').read())"
    with context.start_server() as server:
        command = [
            sys.executable,
            "-c",
            code,
            str(store),
            "--url",
            server.url,
            "--state-dir",
            str(context.create_directory()),
        ]
        started = time.perf_counter()
        status = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        seconds = time.perf_counter() - started
        server.wait_for_backlog(600)
        return seconds, time.perf_counter() - started, int(status.split("VmHWM:")[1].split()[0]) / 1024


def run_benchmark(context: BenchmarkContext) -> Iterator[ResultRow]:
    for target_count in (20_000, 100_000):
        store = context.create_directory() / "checkpoints.sqlite"
        checkpoint_count = _create_store(store, int(target_count * context.scale))
        (min_seconds, *_), (seconds, queryable_seconds, peak_mib), (max_seconds, *_) = sorted(
            _measure_sync(context, store) for _ in range(3)
        )
        result = (
            f"{checkpoint_count / seconds:,.0f} per second (rounds {checkpoint_count / max_seconds:,.0f} to "
            f"{checkpoint_count / min_seconds:,.0f})"
        )
        result += f" in {peak_mib:.0f} MiB; {checkpoint_count / queryable_seconds:,.0f} per second until queryable"
        yield ResultRow(
            f"`threadledger-sync` of {checkpoint_count:,} checkpoints from SQLite",
            result,
            "5,000 per second, bounded memory",
        )
        store.unlink()
    with context.start_server() as server:
        # Without setup(), whose global providers would stay for the benchmarks that follow.
        with mock.patch.dict(
            os.environ, THREADLEDGER_URL=server.url, THREADLEDGER_BUFFER_DIR=str(context.create_directory())
        ):
            overhead_ms = _measure_wrapper_overhead_ms(max(int(20 * context.scale), 1))
        yield ResultRow(
            f"CPU that the checkpointer wrapper adds to a step, up to {MESSAGES_PER_THREAD} messages",
            f"{overhead_ms:.2f} ms",
            "under 1 ms",
        )
        server.wait_for_backlog()
        latencies_ms = measure_latencies(lambda: server.get_thread("graph-0", "/checkpoints"))
        yield ResultRow(
            f"The tree of a thread with {MESSAGES_PER_THREAD + 1} checkpoints", f"{get_percentile(latencies_ms):.0f} ms"
        )
