"""Ingest and query cost at ten million spans, compared with the baseline."""

import itertools
import threading
from collections.abc import Iterator
from functools import partial

from benchmarks import baseline
from benchmarks.harness import (
    BenchmarkContext,
    ResultRow,
    get_peak_memory_mib,
    get_percentile,
    measure_latencies,
    send_traces,
    wait_until_idle,
)
from benchmarks.race import measure_ingest
from tests.support.workload import Workload

BATCH_COUNT = 10
_TOKENS_SQL = "toUInt64OrZero(SpanAttributes['gen_ai.usage.{}_tokens'])"
_COST_SQL = f"sum({_TOKENS_SQL.format('input')} * 2.5 + {_TOKENS_SQL.format('output')} * 10)"
_FROM_MODEL_CALLS_SQL = "FROM otel.otel_traces WHERE SpanAttributes['gen_ai.operation.name'] = 'chat'"
QUERIES = {
    "The ten most expensive threads": (
        "threads?sort=cost&limit=10",
        f"SELECT SpanAttributes['gen_ai.conversation.id'], {_COST_SQL} {_FROM_MODEL_CALLS_SQL} GROUP BY 1 "
        "ORDER BY 2 DESC LIMIT 10",
    ),
    "Cost by model and day": (
        "usage?group_by=model&group_by=day",
        f"SELECT SpanAttributes['gen_ai.response.model'], toDate(Timestamp), {_COST_SQL} "
        f"{_FROM_MODEL_CALLS_SQL} GROUP BY 1, 2",
    ),
}


def run_benchmark(context: BenchmarkContext) -> Iterator[ResultRow]:
    with context.start_server() as server, baseline.start_baseline() as rotel:
        stored_count, measurements, baseline_measurements, thread_ids = 0, [], [], []
        for batch_index in range(BATCH_COUNT):
            workload = Workload(context.seed + batch_index, "lean")
            bodies = list(workload.generate_requests(context.span_count))
            stored_count += workload.span_count
            thread_ids += itertools.islice(workload.threads, 20)
            measurements.append(
                measure_ingest(
                    [server.process.pid],
                    workload.span_count,
                    lambda: (send_traces(server.port, bodies), server.wait_for_backlog(900)),
                )
            )
            baseline_measurements.append(
                measure_ingest(
                    rotel.pids,
                    workload.span_count,
                    lambda: (send_traces(rotel.port, bodies), rotel.wait_for_spans(stored_count)),
                )
            )
        assert server.get("usage")["spans"] == stored_count
        threadledger_value, baseline_value = (
            sum(measurement.cpu_us for measurement in series) / BATCH_COUNT
            for series in (measurements, baseline_measurements)
        )
        yield ResultRow(
            f"CPU per span over all {stored_count:,} lean spans",
            f"{threadledger_value:.1f} µs against {baseline_value:.1f}: **{threadledger_value / baseline_value:.2f}**",
            "0.5",
        )
        result = (
            f"{measurements[-1].spans_per_second:,.0f} against {measurements[0].spans_per_second:,.0f}: "
            f"{measurements[-1].spans_per_second / measurements[0].spans_per_second:.2f}"
        )
        yield ResultRow("Spans per second in the last tenth, against the first", result, "0.75")

        for label, (path, sql) in QUERIES.items():
            threadledger_value, baseline_value = (
                get_percentile(measure_latencies(partial(server.get, path), 9)),
                get_percentile(measure_latencies(partial(rotel.execute_sql, sql), 3)),
            )
            yield ResultRow(
                label,
                f"{threadledger_value:,.0f} ms against {baseline_value:,.0f}: "
                f"**{baseline_value / threadledger_value:.0f} times**",
                "10 times",
            )

        bodies = list(Workload(context.seed - 1, "lean").generate_requests(context.span_count // 2))
        load_thread = threading.Thread(
            target=send_traces,
            args=(server.port, bodies),
            kwargs={"interval_seconds": 512 / (measurements[-1].spans_per_second / 2)},
        )
        load_thread.start()
        latencies_ms = sorted(
            latency_ms
            for thread_id in thread_ids
            for latency_ms in measure_latencies(partial(server.get_thread, thread_id), 1)
        )
        load_thread.join()
        result = f"median {get_percentile(latencies_ms):.0f} ms, p95 {get_percentile(latencies_ms, 0.95):.0f} ms"
        yield ResultRow("One thread's totals, during ingest at half the top rate", result, "p95 30 ms")
        wait_until_idle(server.wait_for_backlog())
        yield ResultRow("Peak memory", f"{get_peak_memory_mib(server):,.0f} MiB", "1,536")
        server.stop()
        yield ResultRow("Start until ready", f"{measure_latencies(server.start, 1)[0] / 1e3:.2f} s", "2 s")
