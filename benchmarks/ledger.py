"""Verification, proofs, evidence export and rebuild, at two store sizes that differ by a factor of ten."""

import itertools
import random
from collections.abc import Iterator

from benchmarks.harness import (
    BenchmarkContext,
    ResultRow,
    get_cpu_seconds,
    get_peak_memory_mib,
    get_percentile,
    measure_latencies,
    send_traces,
    wait_until_idle,
)
from tests.support.server import Server
from tests.support.workload import Workload


def _post_ledger(server: Server, path: str, body: object = None) -> dict:
    return server.http.post(f"/api/v1/ledger/{path}", json=body, timeout=3600).raise_for_status().json()


def _measure_ledger(server: Server, seed: int) -> Iterator[ResultRow]:
    rng, [seal] = random.Random(seed), server.get("ledger")["seals"]
    record_count, log_path = seal["size"], f"ledger/logs/{seal['log_id']}"
    size_label = f"{record_count:,} records"

    def verify_scope(**scope: str) -> None:
        assert _post_ledger(server, "verify", scope)["intact"]

    for label, operation, target in (
        ("Verify everything", verify_scope, "100,000 per second"),
        ("Rebuild the derived tables", lambda: _post_ledger(server, "rebuild"), ""),
    ):
        cpu_before = get_cpu_seconds(server)
        max_rate, median_rate, min_rate = (
            f"{record_count / latency_ms * 1e3:,.0f}" for latency_ms in measure_latencies(operation, 3)
        )
        cpu_us = (get_cpu_seconds(server) - cpu_before) / 3 / record_count * 1e6
        result = f"{median_rate} per second (rounds {min_rate} to {max_rate}), {cpu_us:.1f} µs of CPU each"
        result += f", peak {get_peak_memory_mib(server):,.0f} MiB"
        yield ResultRow(f"{label}, {size_label}", result, target)
        wait_until_idle(server)

    thread_ids = itertools.cycle(
        thread["thread_id"] for thread in server.get("threads", sort="cost", limit=10)["items"]
    )
    lookups = {
        "Inclusion proof": (
            lambda: server.get(f"{log_path}/records/{rng.randrange(record_count)}/proof"),
            100,
            "under 50 ms",
        ),
        "Consistency proof": (
            lambda: server.get(f"{log_path}/consistency", old_size=rng.randint(1, record_count)),
            100,
            "under 50 ms",
        ),
        "Verify one thread": (lambda: verify_scope(thread_id=next(thread_ids)), 10, ""),
        "Evidence file": (
            lambda: server.http.get(f"/api/v1/threads/{next(thread_ids)}/evidence").raise_for_status(),
            10,
            "",
        ),
    }
    for label, (operation, repeat_count, target) in lookups.items():
        latencies_ms = measure_latencies(operation, repeat_count)
        yield ResultRow(
            f"{label}, {size_label}",
            f"{get_percentile(latencies_ms):.0f} ms median, {get_percentile(latencies_ms, 0.95):.0f} ms at p95",
            target,
        )


def run_benchmark(context: BenchmarkContext) -> Iterator[ResultRow]:
    with context.start_server() as server:
        workload = Workload(context.seed, "lean")
        for span_count in (context.span_count // 10, context.span_count):
            send_traces(server.port, workload.generate_requests(span_count))
            wait_until_idle(server.wait_for_backlog(600))
            _post_ledger(server, "verify", {"since": "2200-01-01"})  # seals the ingested records
            server.stop()
            server.start()  # resets the peak memory, which would otherwise be that of ingest
            yield from _measure_ledger(server, context.seed)
