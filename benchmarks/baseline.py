"""The baseline: Rotel writing to ClickHouse's standard OpenTelemetry table.

It has two disadvantages: its ClickHouse is behind a Python HTTP server, and its asynchronous inserts run synchronously.
It has two advantages: it acknowledges from memory, and it computes no threads or costs.
"""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.support.server import ClickHouse, find_free_port, is_listening, wait_until

# The table that the OpenTelemetry ClickHouse exporters write to, with its default indexes.
MAP_TYPE = "Map(LowCardinality(String), String)"
LABEL_TYPE = "LowCardinality(String)"
COLUMN_TYPES = {
    **dict.fromkeys(
        ["TraceId", "SpanId", "ParentSpanId", "TraceState", "ScopeName", "ScopeVersion", "StatusMessage"], "String"
    ),
    **dict.fromkeys(["SpanName", "SpanKind", "ServiceName", "StatusCode"], LABEL_TYPE),
    **dict.fromkeys(["ResourceAttributes", "SpanAttributes"], MAP_TYPE),
    "Duration": "UInt64",
    "Events": f"Nested(Timestamp DateTime64(9), Name {LABEL_TYPE}, Attributes {MAP_TYPE})",
    "Links": f"Nested(TraceId String, SpanId String, TraceState String, Attributes {MAP_TYPE})",
}
SCHEMA_STATEMENTS = [
    "CREATE DATABASE otel",
    "CREATE TABLE otel.otel_traces (Timestamp DateTime64(9) CODEC(Delta, ZSTD(1)), "
    + "".join(f"{name} {column_type} CODEC(ZSTD(1)), " for name, column_type in COLUMN_TYPES.items())
    + "".join(
        f"INDEX {part}{column} map{part}({column}) TYPE bloom_filter(0.01) GRANULARITY 1, "
        for column in ("ResourceAttributes", "SpanAttributes")
        for part in ("Keys", "Values")
    )
    + "INDEX by_trace TraceId TYPE bloom_filter(0.001) GRANULARITY 1,"
    " INDEX by_duration Duration TYPE minmax GRANULARITY 1)"
    " ENGINE MergeTree PARTITION BY toDate(Timestamp) ORDER BY (ServiceName, SpanName, toDateTime(Timestamp))",
    "CREATE MATERIALIZED VIEW otel.trace_times ENGINE MergeTree PARTITION BY toDate(Start) ORDER BY (TraceId, Start)"
    " AS SELECT TraceId, min(Timestamp) AS Start, max(Timestamp) AS End FROM otel.otel_traces GROUP BY TraceId",
]


@dataclass
class Baseline:
    port: int
    pids: list[int]
    clickhouse: ClickHouse

    def execute_sql(self, query: str) -> str:
        return self.clickhouse.execute_sql(query, "default")

    def wait_for_spans(self, span_count: int) -> None:
        wait_until(lambda: int(self.execute_sql("SELECT count() FROM otel.otel_traces")) >= span_count, 900, 0.1)


@contextlib.contextmanager
def start_baseline() -> Iterator[Baseline]:
    program = Path(sys.executable).with_name("rotel-agent")
    assert program.exists(), f"{program} does not exist; `make bench` installs it"
    with tempfile.TemporaryDirectory() as directory, ClickHouse(directory) as clickhouse:
        for statement in SCHEMA_STATEMENTS:
            clickhouse.execute_sql(statement, "default")
        port = find_free_port()
        options = {
            "--exporter": "clickhouse",
            "--clickhouse-exporter-endpoint": clickhouse.url,
            "--clickhouse-exporter-compression": "none",  # uses the least CPU on loopback
            "--otlp-http-endpoint": f"127.0.0.1:{port}",
            "--otlp-grpc-endpoint": f"127.0.0.1:{find_free_port()}",
        }
        command = [program, "start", *(f"{option}={value}" for option, value in options.items())]
        agent = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        try:
            wait_until(lambda: is_listening(port))
            yield Baseline(port, [agent.pid, clickhouse.process.pid], clickhouse)
        finally:
            agent.kill()
            agent.wait()
