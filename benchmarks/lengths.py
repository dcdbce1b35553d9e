"""Long threads and long traces. Time must grow linearly with the input, and memory must stay constant."""

import itertools
import time
from collections.abc import Iterator

from benchmarks.harness import BenchmarkContext, ResultRow, get_peak_memory_mib, send_traces, wait_until_idle
from benchmarks.race import measure_ingest
from tests.support import otlp

_SPANS_PER_TURN = 10


def _measure_incremental_trace(context: BenchmarkContext) -> Iterator[ResultRow]:
    """Send one trace in requests of 250 spans, at 20 requests per second."""
    for span_count in (int(5_000 * context.scale), int(50_000 * context.scale)):
        root = otlp.build_agent_span(thread="long")
        calls = [otlp.build_chat_span(parent=root, tokens=(1000 + index, 10)) for index in range(span_count)]
        bodies = [
            *(otlp.encode_traces(*calls[offset : offset + 250]) for offset in range(0, span_count, 250)),
            otlp.encode_traces(root),
        ]
        with context.start_server() as server:
            wait_until_idle(server.wait_for_backlog())
            result = measure_ingest(
                [server.process.pid],
                span_count,
                lambda: (send_traces(server.port, bodies, interval_seconds=0.05), server.wait_for_backlog()),
            )
            assert server.get_thread("long")["model_calls"] == span_count
        yield ResultRow(
            f"A {span_count:,}-span trace, at 5,000 spans per second",
            f"{result.cpu_us:.0f} µs per span",
            "the same for both",
        )


def _generate_turn_requests(
    span_count: int, thread_ids: Iterator[str | None], parent: object = None
) -> Iterator[bytes]:
    """Yield requests of 50 turns. A turn is an agent span and its model calls."""
    roots = (
        otlp.build_agent_span(thread=thread_id, parent=parent)
        for thread_id in itertools.islice(thread_ids, span_count // _SPANS_PER_TURN)
    )
    turns = (
        [*(otlp.build_chat_span(parent=root, tokens=(index, 10)) for index in range(1, _SPANS_PER_TURN)), root]
        for root in roots
    )
    return (otlp.encode_traces(*itertools.chain(*batch)) for batch in itertools.batched(turns, 50, strict=False))


def _build_shapes(span_count: int) -> dict[str, Iterator[bytes]]:
    root = otlp.build_agent_span(thread="t0")
    return {
        "one thread": _generate_turn_requests(span_count, itertools.repeat("t0")),
        "400 threads at once": _generate_turn_requests(span_count, (f"t{index % 400}" for index in itertools.count())),
        "one trace of many threads": _generate_turn_requests(
            span_count, (f"t{index // 3}" for index in itertools.count()), otlp.build_span()
        ),
        "one trace whose root comes last": itertools.chain(
            _generate_turn_requests(span_count, itertools.repeat(None), root), [otlp.encode_traces(root)]
        ),
    }


def _measure_unbounded_shapes(context: BenchmarkContext) -> Iterator[ResultRow]:
    for shape, bodies in _build_shapes(context.span_count).items():
        with context.start_server() as server:
            bodies = list(bodies)
            result = measure_ingest(
                [server.process.pid],
                context.span_count,
                lambda: (send_traces(server.port, bodies), server.wait_for_backlog(900)),
            )
            assert server.get("usage")["model_calls"] == context.span_count // _SPANS_PER_TURN * (_SPANS_PER_TURN - 1)
            started = time.perf_counter()
            assert server.run_command("verify").returncode == 0
            summary = f"{result.cpu_us:.0f} µs per span, `verify` {time.perf_counter() - started:.0f} s"
            yield ResultRow(
                f"{context.span_count:,} spans in {shape}",
                f"{summary}, peak {get_peak_memory_mib(server):,.0f} MiB",
                "1,536 MiB",
            )


def run_benchmark(context: BenchmarkContext) -> Iterator[ResultRow]:
    yield from _measure_incremental_trace(context)
    yield from _measure_unbounded_shapes(context)
