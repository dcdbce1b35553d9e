"""Ingest throughput by transport and request size, acknowledgement latency, and idle CPU use."""

import gzip
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks import baseline
from benchmarks.harness import (
    CLIENT_COUNT,
    BenchmarkContext,
    ResultRow,
    get_cpu_seconds,
    get_percentile,
    measure_latencies,
    send_traces,
    wait_until_idle,
)
from benchmarks.race import measure_ingest
from tests.support import otlp
from tests.support.server import Server, run_command, wait_until
from tests.support.workload import Workload

_BASELINE_TOTALS_QUERY = (
    "SELECT count(), sum(toUInt64OrZero(SpanAttributes['gen_ai.usage.input_tokens'])) FROM otel.otel_traces"
)


def _send_over_grpc(server: Server, bodies: list[bytes]) -> None:
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel, ThreadPoolExecutor(CLIENT_COUNT) as pool:
        list(pool.map(channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export"), bodies))


def _convert_to_json(body: bytes) -> bytes:
    return json_format.MessageToJson(ExportTraceServiceRequest.FromString(body), indent=None).encode()


def _measure_transports(context: BenchmarkContext) -> Iterator[ResultRow]:
    def create_http_sender(**options: object) -> object:
        return lambda server, bodies: send_traces(server.port, bodies, **options)

    cases = [
        ("protobuf over HTTP, 512 spans per request", 300_000, 512, bytes, create_http_sender()),
        ("gRPC", 300_000, 512, bytes, _send_over_grpc),
        (
            "gzip",
            300_000,
            512,
            partial(gzip.compress, compresslevel=1),
            create_http_sender(headers={"Content-Encoding": "gzip"}),
        ),
        ("JSON", 100_000, 512, _convert_to_json, create_http_sender(headers={"Content-Type": "application/json"})),
        ("1 span per request", 5_000, 1, bytes, create_http_sender()),
        ("32 spans per request", 100_000, 32, bytes, create_http_sender()),
        ("8,192 spans per request", 300_000, 8192, bytes, create_http_sender()),
        ("200 senders of 32 spans", 300_000, 32, bytes, create_http_sender(client_count=200)),
    ]
    rates = []
    with context.start_server() as server:
        send_traces(server.port, Workload(context.seed, "lean").generate_requests(int(200_000 * context.scale)))
        for index, (label, span_count, batch_size, encode, send_bodies) in enumerate(cases, start=1):
            workload = Workload(context.seed + index, "lean")
            bodies = [encode(body) for body in workload.generate_requests(int(span_count * context.scale), batch_size)]
            wait_until_idle(server.wait_for_backlog())
            result = measure_ingest(
                [server.process.pid],
                workload.span_count,
                lambda: (send_bodies(server, bodies), server.wait_for_backlog()),
            )
            yield ResultRow(
                f"Warm server, lean, {label}",
                f"{result.cpu_us:,.1f} µs per span, {result.spans_per_second:,.0f} spans per second",
            )
            rates.append(result.spans_per_second)

        bodies = list(Workload(context.seed - 1, "lean").generate_requests(int(500_000 * context.scale)))
        latencies_ms = send_traces(server.port, bodies, interval_seconds=512 / (rates[0] / 2))
        result = f"median {get_percentile(latencies_ms):.1f} ms, p99 {get_percentile(latencies_ms, 0.99):.1f} ms"
        yield ResultRow(
            f"Acknowledgement at half the top rate ({rates[0] / 2:,.0f} spans per second)", result, "p99 50 ms"
        )


def _measure_single_span(server: Server) -> Iterator[ResultRow]:
    ack_latencies_ms, query_latencies_ms = [], []
    for index in range(100):
        body, started = otlp.encode_traces(otlp.build_chat_span(thread=f"one-{index}")), time.perf_counter()
        ack_latencies_ms += measure_latencies(partial(server.send, body), 1)
        wait_until(
            lambda path=f"/api/v1/threads/one-{index}": server.http.get(path).status_code == 200, poll_interval=0.01
        )
        query_latencies_ms.append((time.perf_counter() - started) * 1e3)
    yield ResultRow("One span acknowledged", f"median {get_percentile(sorted(ack_latencies_ms)):.1f} ms", "15 ms")
    result = f"median {get_percentile(sorted(query_latencies_ms)):.0f} ms, worst {max(query_latencies_ms):.0f} ms"
    yield ResultRow("One span queryable, each sent as soon as the last one is", result, "1 s")


def _measure_low_rate_cpu(
    context: BenchmarkContext, port: int, pids: list[int], query_span_count: Callable[[], int]
) -> list[float]:
    """Return the CPU utilization without and with a reader. `query_span_count` must aggregate all spans."""
    workload, utilizations = Workload(context.seed, "lean"), []
    bodies = list(workload.generate_requests(3 * 1_200, 10))
    send_traces(port, bodies[:-240])
    wait_until_idle(*pids)
    for phase_bodies, read_count in ((bodies[-240:-120], 0), (bodies[-120:], 30)):
        cpu_before, started = get_cpu_seconds(*pids), time.perf_counter()
        with ThreadPoolExecutor(1) as pool:
            send_future = pool.submit(send_traces, port, phase_bodies, interval_seconds=0.25)
            for second in range(read_count):
                time.sleep(max(started + second - time.perf_counter(), 0))
                query_span_count()
            send_future.result()
        utilizations.append((get_cpu_seconds(*pids) - cpu_before) / (time.perf_counter() - started))
    wait_until(lambda: query_span_count() == workload.span_count)
    return utilizations


def _compare_low_rate_cpu(context: BenchmarkContext) -> Iterator[ResultRow]:
    with context.start_server() as server:
        threadledger_utilizations = _measure_low_rate_cpu(
            context, server.port, [server.process.pid], lambda: server.get("usage")["spans"]
        )
    with baseline.start_baseline() as rotel:
        baseline_utilizations = _measure_low_rate_cpu(
            context, rotel.port, rotel.pids, lambda: int(rotel.execute_sql(_BASELINE_TOTALS_QUERY).split()[0])
        )
    for reader_label, target, utilization, baseline_utilization in zip(
        ("unread", "totals read each second"),
        ("10%", ""),
        threadledger_utilizations,
        baseline_utilizations,
        strict=True,
    ):
        yield ResultRow(
            f"A steady rate of 40 spans per second, {reader_label}",
            f"{utilization:.1%} of a core against {baseline_utilization:.1%}",
            target,
        )


def _measure_idle_and_startup(server: Server) -> Iterator[ResultRow]:
    wait_until_idle(server)
    cpu_before = get_cpu_seconds(server)
    time.sleep(20)
    yield ResultRow("Idle", f"{(get_cpu_seconds(server) - cpu_before) / 20:.1%} of a core", "2%")
    startup_latencies_ms = [
        latency_ms for _ in range(5) if server.stop() == 0 for latency_ms in measure_latencies(server.start, 1)
    ]
    yield ResultRow("Start until ready", f"median {get_percentile(sorted(startup_latencies_ms)) / 1e3:.2f} s", "2 s")
    yield ResultRow(
        "`--help`",
        f"median {get_percentile(measure_latencies(partial(run_command, '--help'), 7)) / 1e3:.2f} s",
        "0.3 s",
    )


def run_benchmark(context: BenchmarkContext) -> Iterator[ResultRow]:
    yield from _measure_transports(context)
    with context.start_server() as server:
        yield from _measure_single_span(server)
        yield from _measure_idle_and_startup(server)
    yield from _compare_low_rate_cpu(context)
