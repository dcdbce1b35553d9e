"""Usage queries, repricing, export and import."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import (
    BenchmarkContext,
    ResultRow,
    get_peak_memory_mib,
    get_percentile,
    measure_latencies,
    send_traces,
)
from tests.support.server import wait_until
from tests.support.workload import Workload

USAGE_QUERIES = {
    "totals": ({}, 20),
    "cost by day and model": ({"group_by": "day,model"}, 20),
    "cost by user": ({"group_by": "user", "limit": 100}, 5),
    "latency percentiles by model": ({"group_by": "model", "latency": True}, 5),
    "cost by an inherited attribute": ({"group_by": "attribute:user.id", "limit": 100}, 3),
}


def run_benchmark(context: BenchmarkContext) -> Iterator[ResultRow]:
    server = context.get_large_server()
    for label, (params, repeat_count) in USAGE_QUERIES.items():
        latencies_ms = measure_latencies(partial(server.get, "usage", **params), repeat_count)
        yield ResultRow(f"Usage at {context.span_count:,} spans: {label}", f"{get_percentile(latencies_ms):,.0f} ms")
    yield from _measure_repricing_and_export(context)


def _measure_repricing_and_export(context: BenchmarkContext) -> Iterator[ResultRow]:
    directory = context.create_directory()
    prices_path, export_path = directory / "prices.yaml", directory / "export.pb"
    prices_path.touch()
    with context.start_server("--prices", prices_path) as server:
        send_traces(server.port, Workload(context.seed, "lean").generate_requests(context.span_count // 5))
        initial_usage = server.wait_for_backlog(600).get("usage")
        span_count, version = initial_usage["spans"], server.get_status()["prices_version"]

        prices_path.write_text("models: [{model: '*', discount: 10%}]")
        wait_until(lambda: server.get_status()["prices_version"] != version)
        started = time.perf_counter()
        server.wait_for_backlog(600)
        yield ResultRow(f"Repricing {span_count:,} spans", _format_rate(span_count, started))
        assert server.get("usage")["priced_by"]["prices_file"] == initial_usage["model_calls"]

        started, initial_peak_mib = time.perf_counter(), get_peak_memory_mib(server)
        server.run_command("export", export_path, check=True)
        growth = f"the server's peak memory grew by {get_peak_memory_mib(server) - initial_peak_mib:,.0f} MiB"
        yield ResultRow(f"Export of {span_count:,} spans as protobuf", f"{_format_rate(span_count, started)}; {growth}")
    with context.start_server() as server:
        started = time.perf_counter()
        server.run_command("import", export_path, check=True)
        assert server.wait_for_backlog(600).get("usage")["spans"] == span_count
        yield ResultRow("Import of that file, until queryable", _format_rate(span_count, started))


def _format_rate(span_count: int, started: float) -> str:
    return f"{span_count / (time.perf_counter() - started):,.0f} spans/s"
