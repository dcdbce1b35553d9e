"""Repeated fault injection, and memory use under overload and malicious requests."""

import gzip
import socket
import threading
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
from tests.support import faults, otlp
from tests.support.workload import Workload

KILLS_PER_STORE = 25


def _measure_overload(context: BenchmarkContext) -> Iterator[ResultRow]:
    workload = Workload(context.seed, "content")
    bodies = list(workload.generate_requests(int(300_000 * context.scale)))
    with context.start_server("--spool-limit-mb", 256) as server:
        server.send(otlp.encode_traces(otlp.build_chat_span(thread="read me")))
        server.wait_for_backlog()
        load_thread = threading.Thread(target=send_traces, args=(server.port, bodies), kwargs={"client_count": 200})
        load_thread.start()
        read_latencies_ms = []
        while load_thread.is_alive():
            read_latencies_ms += measure_latencies(partial(server.get_thread, "read me"), 1)
            time.sleep(0.05)
        assert server.wait_for_backlog(600).get("usage")["spans"] == workload.span_count + 1
        refused_count = server.get_status()["refused_requests_by_status"].get("503", 0)
        p95_ms = get_percentile(sorted(read_latencies_ms), 0.95)
        result = (
            f"{refused_count:,} responses with status 503; peak {get_peak_memory_mib(server):,.0f} MiB; "
            "reads p95 "
            f"{p95_ms:.0f} ms"
        )
        yield ResultRow(
            f"200 senders of 1.5 MB requests, {len(bodies)} in all", f"{result}; all stored once afterwards"
        )


def _measure_malicious_requests(context: BenchmarkContext) -> Iterator[ResultRow]:
    cycle = [
        otlp.build_span(
            trace_id=b"c" * 16, span_id=(index + 1).to_bytes(8), parent_span_id=((index + 1) % 20_000 + 1).to_bytes(8)
        )
        for index in range(20_000)
    ]
    json_headers, gzip_headers = {"Content-Type": "application/json"}, {"Content-Encoding": "gzip"}
    requests = {
        "A gigabyte of zeros, gzipped": (gzip.compress(bytes(2**26)) * 16, gzip_headers),
        "JSON nested a million deep": (b"[" * 10**6, json_headers),
        "60 MiB of empty JSON objects": (
            gzip.compress(b'{"resourceSpans":[' + b"{}," * 20 * 2**20 + b"{}]}"),
            json_headers | gzip_headers,
        ),
        "60 MiB of empty protobuf messages": (gzip.compress(b"\x0a\x00" * 30 * 2**20), gzip_headers),
        "One attribute of 60 MiB": (
            otlp.encode_traces(otlp.build_chat_span({"gen_ai.input.messages": "word " * 12 * 2**20})),
            {},
        ),
        "A cycle of 20,000 parents": (otlp.encode_traces(*cycle), {}),
    }
    with context.start_server() as server:
        stalled_connections = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(200)]
        request_head = b"POST /v1/traces HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        for connection in stalled_connections:
            connection.sendall(request_head + b"Content-Length: 99\r\n\r\n{")
        for label, (body, headers) in requests.items():
            started = time.perf_counter()
            status = server.send(body, headers=headers, expect=None).status_code
            seconds = time.perf_counter() - started
            yield ResultRow(
                label,
                f"{status} in {seconds:.2f} s; peak so far {get_peak_memory_mib(server.wait_for_backlog()):,.0f} MiB",
            )
        statuses = {connection.recv(12).decode()[-3:] for connection in stalled_connections}
        yield ResultRow("200 senders that stall in the body, meanwhile", f"{', '.join(statuses)} after 30 s")


def run_benchmark(context: BenchmarkContext) -> Iterator[ResultRow]:
    store_count = max(int(200 * context.scale) // KILLS_PER_STORE, 1)
    span_count = sum(
        faults.inject_kills(context.create_directory(), context.seed + index, KILLS_PER_STORE)
        for index in range(store_count)
    )
    result_template = "{} runs, {:,} spans: none lost, none counted twice, `verify` passed"
    yield ResultRow(
        "`kill -9` in migration, load, recovery, erasure and rebuild",
        result_template.format(store_count * KILLS_PER_STORE, span_count),
    )
    scenarios = {"ClickHouse down, slow, or failing after it accepted an insert": (faults.inject_clickhouse_faults, 30)}
    if faults.can_mount():
        scenarios |= {"Power loss": (faults.inject_power_losses, 20), "Full disk": (faults.inject_full_disks, 20)}
    for label, (scenario, run_count) in scenarios.items():
        run_count = max(int(run_count * context.scale), 3)
        yield ResultRow(
            label, result_template.format(run_count, scenario(context.create_directory(), context.seed, run_count))
        )
    yield from _measure_overload(context)
    yield from _measure_malicious_requests(context)
