"""Shared benchmark code. Each module with `run_benchmark(context)` yields table rows for docs/performance.md."""

import contextlib
import http.client
import itertools
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.server import Server
from tests.support.workload import Workload

CLIENT_COUNT = 4


class ResultRow(NamedTuple):
    label: str
    result: str
    target: str = ""


def measure_latencies(operation: Callable[[], object], repeat_count: int = 20) -> list[float]:
    """Call `operation` `repeat_count` times, and return the sorted latencies in milliseconds."""
    latencies_ms = []
    for _ in range(repeat_count):
        started = time.perf_counter()
        operation()
        latencies_ms.append((time.perf_counter() - started) * 1e3)
    return sorted(latencies_ms)


def get_percentile(sorted_values: list[float], quantile: float = 0.5) -> float:
    return sorted_values[min(int(len(sorted_values) * quantile), len(sorted_values) - 1)]


def get_cpu_seconds(*servers: Server | int) -> float:
    """Return the total CPU time of `servers` (objects or process ids) and their child processes."""
    parents = [psutil.Process(server if isinstance(server, int) else server.process.pid) for server in servers]
    return sum(
        sum(process.cpu_times()[:2]) for parent in parents for process in [parent, *parent.children(recursive=True)]
    )


def get_peak_memory_mib(server: Server) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def wait_until_idle(*servers: Server | int) -> None:
    """Wait until `servers` use almost no CPU, so that measurements include merges and other deferred work."""
    for _ in range(60):
        cpu_before = get_cpu_seconds(*servers)
        time.sleep(1)
        if get_cpu_seconds(*servers) - cpu_before < 0.06:
            return


def send_traces(
    port: int,
    bodies: Iterable[bytes],
    headers: Mapping[str, str] | None = None,
    client_count: int = CLIENT_COUNT,
    interval_seconds: float = 0,
) -> list[float]:
    """Post `bodies` with an exporter's retries, at most one per `interval_seconds`. Return sorted latencies in ms."""
    headers = {"Content-Type": "application/x-protobuf", **(headers or {})}
    indexed_bodies, lock, first_started = enumerate(bodies), threading.Lock(), time.perf_counter()

    def run_client(_: int) -> list[float]:
        connection, latencies_ms = http.client.HTTPConnection("127.0.0.1", port, timeout=120), []
        while True:
            with lock:
                index, body = next(indexed_bodies, (0, None))
            if body is None:
                connection.close()
                return latencies_ms
            if interval_seconds:
                time.sleep(max(first_started + index * interval_seconds - time.perf_counter(), 0))
            started = time.perf_counter()
            for _ in range(2000):
                connection.request("POST", "/v1/traces", body, headers)
                response = connection.getresponse()
                detail = response.read()
                if response.status not in (429, 502, 503, 504):
                    break
                time.sleep(0.1)
            if response.status != 200:
                raise RuntimeError(f"HTTP {response.status} {detail[:200]!r}")
            latencies_ms.append((time.perf_counter() - started) * 1e3)

    with ThreadPoolExecutor(client_count) as pool:
        return sorted(itertools.chain.from_iterable(pool.map(run_client, range(client_count))))


class BenchmarkContext:
    def __init__(self, seed: int, scale: float, exit_stack: contextlib.ExitStack) -> None:
        self.seed, self.scale = seed, scale
        self.span_count = int(1_000_000 * scale)
        self._exit_stack = exit_stack
        self._large_server: Server | None = None

    def create_directory(self) -> Path:
        return Path(self._exit_stack.enter_context(tempfile.TemporaryDirectory()))

    @contextlib.contextmanager
    def start_server(self, *options: object) -> Iterator[Server]:
        with tempfile.TemporaryDirectory() as directory, Server(Path(directory, "data"), *options) as server:
            yield server

    def get_large_server(self) -> Server:
        """Return the shared server that stores `span_count` lean spans. Callers may only add new threads to it."""
        if not self._large_server:
            self._large_server = self._exit_stack.enter_context(self.start_server())
            send_traces(self._large_server.port, Workload(self.seed, "lean").generate_requests(self.span_count))
            wait_until_idle(self._large_server.wait_for_backlog(600))
        return self._large_server
