"""Latency of `--help`, of the demo, and of each command on a large store."""

import subprocess
import time
from collections.abc import Iterator

import httpx

from benchmarks.harness import BenchmarkContext, ResultRow, get_percentile, measure_latencies
from tests.support.server import COMMAND, build_environment, run_command


def _measure_command(label: str, arguments: list[object], repeat_count: int = 5, target: str = "") -> ResultRow:
    def run_once() -> None:
        result = run_command(*arguments)
        assert result.returncode in (0, 1), result.stderr
        assert "Traceback" not in result.stderr, result.stderr

    run_once()
    return ResultRow(label, f"{get_percentile(measure_latencies(run_once, repeat_count)) / 1000:.2f} s", target)


def _measure_demo() -> Iterator[ResultRow]:
    started, variables = time.perf_counter(), {}
    popen_options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*COMMAND, "demo"], env=build_environment(), **popen_options) as demo:
        try:
            for line in demo.stdout:
                name, _, value = line.strip().removeprefix("export ").partition("=")
                variables[name] = value
                if name == "THREADLEDGER_API_KEY":
                    headers = {"Authorization": f"Bearer {value}"}
                    page = httpx.get(f"{variables['THREADLEDGER_URL']}/threads", headers=headers, trust_env=False)
                    assert "ticket-" in page.text
                    yield ResultRow(
                        "`demo`, until a page shows data", f"{time.perf_counter() - started:.1f} s", "under 10 s"
                    )
                if line.startswith("Ready"):
                    yield ResultRow(
                        "`demo`, until all three weeks are ingested", f"{time.perf_counter() - started:.1f} s"
                    )
                    return
            raise RuntimeError(f"the demo stopped after {list(variables)}")
        finally:
            demo.terminate()


def run_benchmark(context: BenchmarkContext) -> Iterator[ResultRow]:
    yield _measure_command("`threadledger --help`", ["--help"], 15, "under 0.3 s")
    yield from _measure_demo()

    server, size_label = context.get_large_server(), f"{context.span_count:,} spans stored"
    thread_id = server.get("threads", sort="cost", limit=1)["items"][0]["thread_id"]
    for command_line in (
        "threads --sort cost",
        "thread ID",
        "why ID",
        "cost --by day",
        "findings",
        "tail --no-follow",
        "doctor",
    ):
        arguments = [thread_id if word == "ID" else word for word in command_line.split()]
        yield _measure_command(f"`{command_line}`, {size_label}", [*arguments, "--url", server.url])
    server.stop()
    try:
        yield _measure_command(f"`cost` with no server, {size_label}", ["cost", "--data-dir", server.data_dir], 3)
    finally:
        server.start()
