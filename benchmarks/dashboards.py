"""Latency of every dashboard and alert query, as Compose's read-only user, over a period that covers all spans."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial

from benchmarks.harness import (
    BenchmarkContext,
    ResultRow,
    get_percentile,
    measure_latencies,
    send_traces,
    wait_until_idle,
)
from tests.support.grafana import ALERTS, DASHBOARDS, Dashboard, build_alert_sql
from tests.support.stack import Stack
from tests.support.workload import Workload


def run_benchmark(context: BenchmarkContext) -> Iterator[ResultRow]:
    with Stack(context.create_directory()) as stack:
        reader, processes = stack.grafana, (stack.server, stack.clickhouse.process.pid)
        send_traces(
            stack.server.port,
            Workload(context.seed, "lean").generate_requests(context.span_count),
            stack.get_auth_headers("agents"),
        )
        stack.server.wait_for_backlog(900)
        wait_until_idle(*processes)
        first_start, last_start = (
            datetime.fromtimestamp(reader.query_value(f"SELECT toUnixTimestamp({aggregate}(start)) FROM spans"), UTC)
            for aggregate in ("min", "max")
        )
        now = max(last_start, datetime.now(UTC)) + timedelta(seconds=1)
        queries = {name: Dashboard(reader, name, first_start - timedelta(days=1), now).queries for name in DASHBOARDS}
        queries["alerts"] = {name: build_alert_sql(name, last_start + timedelta(seconds=1)) for name in ALERTS}
        for name, queries_by_title in queries.items():
            latencies_ms = {
                title: get_percentile(measure_latencies(partial(reader.execute_query, sql), 5))
                for title, sql in queries_by_title.items()
            }
            slowest = max(latencies_ms, key=latencies_ms.__getitem__)
            yield ResultRow(
                f"Grafana at {context.span_count:,} spans, {name}: the slowest of {len(latencies_ms)} queries",
                f"{latencies_ms[slowest]:,.0f} ms ({slowest}); all {sum(latencies_ms.values()):,.0f} ms",
                "300 ms each",
            )
