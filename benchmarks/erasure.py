"""Erasure, backup and restore at two store sizes, and the ingest overhead after an erasure."""

import time
from collections.abc import Iterator

from benchmarks.harness import (
    BenchmarkContext,
    ResultRow,
    get_peak_memory_mib,
    measure_latencies,
    send_traces,
    wait_until_idle,
)
from benchmarks.race import measure_ingest
from tests.support import otlp
from tests.support.server import Server, run_command
from tests.support.workload import Workload


def _measure_erasure(server: Server, **body: object) -> float:
    return (
        measure_latencies(lambda: server.http.post("/api/v1/erasures", json=body, timeout=900).raise_for_status(), 1)[0]
        / 1e3
    )


def _measure_ingest_cpu(server: Server, seed: int, span_count: int) -> float:
    workload = Workload(seed, "lean")
    bodies = list(workload.generate_requests(span_count))
    return measure_ingest(
        [server.process.pid],
        workload.span_count,
        lambda: (send_traces(server.port, bodies), server.wait_for_backlog(900)),
    ).cpu_us


def _measure_store(context: BenchmarkContext, span_count: int) -> Iterator[ResultRow]:
    directory, size_label = context.create_directory(), f"{span_count:,} lean spans"
    with context.start_server() as server:
        for name in ("ada", "bob"):
            attributes = {"user.id": name, "gen_ai.input.messages": "forget me", "gen_ai.response.id": name}
            server.send(otlp.encode_traces(otlp.build_chat_span(attributes, thread=name, start=1)))
        cpu_before = _measure_ingest_cpu(server, context.seed, span_count)

        started = time.perf_counter()
        server.run_command("backup", directory / "copy.zip", check=True)
        duration, size_mib = time.perf_counter() - started, (directory / "copy.zip").stat().st_size / 2**20
        yield ResultRow(f"Backup of {size_label}", f"{duration:.1f} s, {size_mib:,.0f} MiB")
        duration = measure_latencies(
            lambda: run_command("restore", directory / "copy.zip", "--data-dir", directory / "data", check=True), 1
        )[0]
        yield ResultRow(f"Restore of {size_label}, with deriving and verifying", f"{duration / 1e3:.1f} s")

        wait_until_idle(server)
        yield ResultRow(f"Dry run for a user among {size_label}", f"{_measure_erasure(server, user='ada'):.2f} s")
        yield ResultRow(
            f"Erasing a thread among {size_label}", f"{_measure_erasure(server, thread_id='bob', dry_run=False):.1f} s"
        )
        yield ResultRow(
            f"Erasing a user among {size_label}", f"{_measure_erasure(server, user='ada', dry_run=False):.1f} s"
        )
        cpu_after = _measure_ingest_cpu(server, context.seed + 1, span_count)
        yield ResultRow(
            f"CPU per span for {size_label} more, after those erasures",
            f"{cpu_after:.1f} µs against {cpu_before:.1f} before",
        )
        yield ResultRow(
            f"Peak memory during these operations, with {size_label}",
            f"{get_peak_memory_mib(server):,.0f} MiB",
            "1,536",
        )


def run_benchmark(context: BenchmarkContext) -> Iterator[ResultRow]:
    for span_count in (context.span_count // 10, context.span_count):
        yield from _measure_store(context, span_count)
