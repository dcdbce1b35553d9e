"""Latency of every page, on a small and a large store."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import (
    BenchmarkContext,
    ResultRow,
    get_percentile,
    measure_latencies,
    send_traces,
    wait_until_idle,
)
from benchmarks.provenance import TURN_COUNT, generate_long_thread
from tests.support.server import Server
from tests.support.workload import Workload
from threadledger.cli.api_client import connect
from threadledger.demo import exporter
from threadledger.web import urls

_PROPOSAL = {"tool": "issue_refund", "arguments": {"amount": 690}, "review": True}
_LATENCY_TARGET = "under 300 ms"


def _create_page_fixtures(server: Server, seed: int) -> dict[str, str]:
    """Ingest the demo data and a long thread. Return each page's path by label."""
    with connect(server.url) as api:
        examples = {example.name: example for example in exporter.send_incidents(api, seed)}
        for days_ago in range(21):
            exporter.send_day(api, seed, days_ago)
        proposal = api.post("proposals", _PROPOSAL)
    send_traces(server.port, generate_long_thread("pages"))
    wait_until_idle(server.wait_for_backlog(600))
    fork_url, long_thread_url = (
        partial(urls.build_thread_url, examples["fork"].thread_id),
        partial(urls.build_thread_url, "pages"),
    )
    action = next(example.span for example in examples.values() if example.span)
    last_tool_span = server.get_thread("pages", "/spans", operation="execute_tool", limit=TURN_COUNT)["items"][-1]
    checkpoint = server.get_thread(examples["fork"].thread_id, "/checkpoints")["items"][-1]
    return {
        "overview": "/",
        "overview of all time": "/?period=all",
        "threads": "/threads",
        "threads by cost": "/threads?sort=cost",
        "threads of one model, with errors": "/threads?model=gpt-4o-2024-08-06&error=true",
        "threads by text search": "/threads?q=crushed",
        "transcript": fork_url(),
        "waterfall": fork_url("/spans"),
        "checkpoint tree": fork_url("/checkpoints"),
        "one checkpoint": fork_url("/checkpoint", id=checkpoint["checkpoint_id"]),
        "a thread's approvals": fork_url("/approvals"),
        "a thread's findings": fork_url("/findings"),
        "one span": urls.build_span_url(action),
        "why": urls.build_span_url(action, "/why"),
        f"start of a {TURN_COUNT}-turn transcript": long_thread_url(),
        f"end of a {TURN_COUNT}-turn transcript": long_thread_url(live=1),
        f"waterfall of {TURN_COUNT} turns": long_thread_url("/spans"),
        f"why, after {TURN_COUNT} turns": f"/traces/{last_tool_span['trace_id']}/spans/{last_tool_span['span_id']}/why",
        "costs by model": "/costs",
        "costs by user": "/costs?by=user",
        "inbox": "/approvals",
        "one proposal": f"/approvals/{proposal['id']}",
        "history of approvals": "/approvals/history",
        **{name: f"/{name}" for name in ("findings", "policies", "ledger", "ledger/audit", "connect", "sign-in")},
    }


def _measure_pages(server: Server, seed: int) -> Iterator[tuple[str, float, int]]:
    for name, path in _create_page_fixtures(server, seed).items():

        def load_page() -> bytes:
            return server.http.get(path, headers={"Accept": "text/html"}).raise_for_status().content

        size_bytes = len(load_page())
        yield name, get_percentile(measure_latencies(load_page, 7)), size_bytes


def run_benchmark(context: BenchmarkContext) -> Iterator[ResultRow]:
    with context.start_server() as server:
        send_traces(server.port, Workload(context.seed, "lean").generate_requests(context.span_count // 100))
        small_results = list(_measure_pages(server, context.seed))
        small_span_count = server.get("usage")["spans"]
    for (name, small_latency_ms, _), (_, latency_ms, size_bytes) in zip(
        small_results, _measure_pages(context.get_large_server(), context.seed), strict=True
    ):
        result = (
            f"{latency_ms:.0f} ms and {size_bytes / 1000:.0f} kB; {small_latency_ms:.0f} ms with "
            f"{small_span_count:,} spans"
        )
        yield ResultRow(f"Page: {name}, {context.span_count:,} spans stored", result, _LATENCY_TARGET)
