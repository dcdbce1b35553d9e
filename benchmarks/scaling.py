"""CPU per span of each component in a deployment with several receivers, and the overhead of forwarding."""

import time
from collections.abc import Iterator

from benchmarks.harness import BenchmarkContext, ResultRow, get_cpu_seconds, send_traces, wait_until_idle
from tests.support.server import ClickHouse, wait_until
from tests.support.workload import Workload


def _measure_receivers(context: BenchmarkContext, shape: str, span_count: int) -> Iterator[ResultRow]:
    workload = Workload(context.seed, shape)
    bodies = list(workload.generate_requests(span_count))
    with (
        ClickHouse(context.create_directory() / "engine") as clickhouse,
        context.start_server("--clickhouse-url", clickhouse.url) as coordinator,
    ):
        receiver_options = [
            "--coordinator-url",
            coordinator.url,
            "--digest-key-file",
            coordinator.data_dir / "digest.key",
        ]
        with context.start_server("--clickhouse-url", clickhouse.url, *receiver_options) as receiver:
            components = {
                "a receiver": receiver.wait_for_backlog(),
                "the coordinator": coordinator,
                "ClickHouse": clickhouse.process.pid,
            }
            wait_until_idle(coordinator, receiver)
            cpu_before = {name: get_cpu_seconds(component) for name, component in components.items()}
            send_traces(receiver.port, bodies)
            assert receiver.wait_for_backlog(600).get("usage")["spans"] == workload.span_count
            for name, component in components.items():
                cpu_us = (get_cpu_seconds(component) - cpu_before[name]) / workload.span_count * 1e6
                yield ResultRow(f"CPU of {name}, {shape} spans", f"{cpu_us:.1f} µs per span", "")


def _measure_forwarding(context: BenchmarkContext, shape: str, span_count: int) -> ResultRow:
    workload = Workload(context.seed, shape)
    with context.start_server() as target, context.start_server() as source:
        send_traces(source.port, workload.generate_requests(span_count))
        source.wait_for_backlog(600).stop()
        source.options += ["--forward-url", target.url]
        cpu_before, started = get_cpu_seconds(source.start()), time.perf_counter()
        wait_until(lambda: not source.get_status()["unforwarded_records"], 1800, poll_interval=0.25)
        rate = workload.span_count / (time.perf_counter() - started)
        cpu_us = (get_cpu_seconds(source) - cpu_before) / workload.span_count * 1e6
        assert target.wait_for_backlog(600).get("usage")["spans"] == workload.span_count
    return ResultRow(f"Forwarding {shape} spans", f"{cpu_us:.0f} µs per span, {rate:,.0f} per second", "")


def run_benchmark(context: BenchmarkContext) -> Iterator[ResultRow]:
    for shape, span_count in (("lean", context.span_count // 2), ("content", context.span_count // 10)):
        yield from _measure_receivers(context, shape, span_count)
        yield _measure_forwarding(context, shape, span_count // 5)
