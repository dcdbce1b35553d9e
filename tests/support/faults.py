"""Injects faults under load, compares what was acknowledged with what can be queried, and verifies the ledger.

Each scenario takes a directory, a seed and a run count, and raises if an invariant fails. The tests run a few of each;
benchmarks/faults.py runs hundreds.
"""

import contextlib
import http.client
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.support import clickhouse_http, otlp
from tests.support.server import ClickHouse, Server, wait_until
from tests.support.workload import Workload


class Traffic:
    """Senders that retry a request until it is acknowledged and never afterwards, so that any loss is detected."""

    def __init__(self, server, seed, sender_count=3, batch_size=40, pause_seconds=0.02):
        self.server, self.acknowledged_count, self.refusal_count = server, 0, 0
        self._workload = Workload(seed, "lean")
        self._bodies = self._workload.generate_requests(10**12, batch_size)
        self._lock, self._is_stopping, self._pause_seconds = threading.Lock(), False, pause_seconds
        self._senders = [threading.Thread(target=self._send_requests, daemon=True) for _ in range(sender_count)]
        self.unexpected_responses = []
        for sender in self._senders:
            sender.start()

    def _send_requests(self):
        while True:
            with self._lock:
                body = next(self._bodies, None)
            if body is None:
                return
            while not self._post_request(body):
                time.sleep(0.05)
            self.acknowledged_count += 1
            time.sleep(0 if self._is_stopping else self._pause_seconds)

    def _post_request(self, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=60)) as connection:
            try:
                connection.request("POST", "/v1/traces", body, {"Content-Type": "application/x-protobuf"})
                status = connection.getresponse().status
            except OSError, http.client.HTTPException:
                return False
        self.refusal_count += status == 503
        if status not in (200, 503):
            self.unexpected_responses.append(status)
        return status != 503

    def wait_for_acknowledgement(self):
        initial_count = self.acknowledged_count
        wait_until(lambda: self.acknowledged_count > initial_count)

    def stop_and_verify(self):
        """Stop the senders, compare the stored totals with the expected ones, and return the span count."""
        self._is_stopping = True
        self._workload.stop_generating()
        for sender in self._senders:
            sender.join(300)
        assert not self.unexpected_responses
        self.server.wait_for_backlog(300)
        stored, cursor = {}, {}
        while cursor is not None:
            page = self.server.get("threads", limit=1000, service="agent-fleet", **cursor)
            stored |= {thread["thread_id"]: thread for thread in page["items"]}
            cursor = page["next_cursor"] and {"cursor": page["next_cursor"]}
        expected_threads = self._workload.threads
        assert stored.keys() == expected_threads.keys()
        for thread_id, totals in expected_threads.items():
            assert {name: stored[thread_id][name] for name in totals} == totals, thread_id
        assert self.server.get("usage", service="agent-fleet")["spans"] == self._workload.span_count
        assert self.server.get_status()["set_aside_files"] == 0
        result = self.server.run_command("verify")
        assert result.returncode == 0, result.stdout + result.stderr
        return self._workload.span_count


def _post_in_background(traffic, path, body=None):
    """Post from a thread. A kill may interrupt the request, but any response must be a success."""

    def post():
        with contextlib.suppress(httpx.HTTPError):
            response = httpx.post(f"{traffic.server.url}/api/v1/{path}", json=body, timeout=60, trust_env=False)
            if not response.is_success:
                traffic.unexpected_responses.append(response.text)

    threading.Thread(target=post, daemon=True).start()


def inject_kills(directory, seed, run_count):
    """Send SIGKILL during migration, then in turn under load and during recovery, an erasure and a rebuild."""
    rng, server = random.Random(seed), Server(directory / "data", prepared=False)
    server.launch()
    wait_until(lambda: any((server.data_dir / "clickhouse").glob("store/*/*/format_version.txt")), poll_interval=0.002)
    time.sleep(rng.uniform(0, 0.1))
    server.kill()
    with server:
        traffic = Traffic(server, seed)
        for run_index in range(run_count - 1):
            phase = ("load", "recovery", "erasure", "rebuild")[run_index % 4]
            if phase == "recovery":
                (marker_file := server.data_dir / "tmp" / "not opened yet").touch()
                server.launch()
                wait_until(lambda marker_file=marker_file: not marker_file.exists(), poll_interval=0.002)
                time.sleep(rng.uniform(0, 0.8))
            else:
                if server.process.poll() is not None:
                    server.start()
                traffic.wait_for_acknowledgement()
                if phase == "erasure":
                    server.send(
                        otlp.encode_traces(
                            otlp.build_chat_span({"gen_ai.input.messages": "forget me"}, thread=f"erased-{run_index}")
                        )
                    )
                    _post_in_background(traffic, "erasures", {"thread_id": f"erased-{run_index}", "dry_run": False})
                elif phase == "rebuild":
                    _post_in_background(traffic, "ledger/rebuild")
                time.sleep(rng.uniform(0, 1.2))
            server.kill()
        server.start()
        return traffic.stop_and_verify()


def can_mount():
    return os.geteuid() == 0 and shutil.which("mkfs.ext4") and os.access("/dev/loop-control", os.W_OK)


def _run_program(*command):
    subprocess.run([*map(str, command)], check=True, capture_output=True)


@contextlib.contextmanager
def _mount_disk(disk, *source):
    disk.mkdir(exist_ok=True)
    _run_program("mount", *source, disk)
    try:
        yield
    finally:
        _run_program("umount", "--lazy", disk)


def inject_power_losses(directory, seed, run_count):
    """Simulate power loss by copying a mounted disk image, which contains only what was synced."""
    rng, disk, image = random.Random(seed), directory / "disk", directory / "0.img"
    _run_program("truncate", "--size", "2G", image)
    _run_program("mkfs.ext4", "-q", image)
    server, traffic = Server(disk / "data", prepared=False), None
    server.log = directory / "server.log"
    for run_index in range(run_count + 1):
        with _mount_disk(disk, "-o", "loop,commit=600", image), server:
            traffic = traffic or Traffic(server, seed)
            if run_index == run_count:
                return traffic.stop_and_verify()
            traffic.wait_for_acknowledgement()
            time.sleep(rng.uniform(0.2, 2.5))
            server.process.send_signal(signal.SIGSTOP)
            time.sleep(0.2)  # lets a running fsync finish, so that the copy does not capture half of it
            _run_program("cp", "--sparse=always", image, image_copy := directory / f"{run_index + 1}.img")
        image.unlink()
        image = image_copy


def inject_full_disks(directory, seed, run_count):
    rng, disk = random.Random(seed), directory / "disk"
    with _mount_disk(disk, "-t", "tmpfs", "-o", "size=400m", "tmpfs"):
        server = Server(disk / "data")
        server.log = directory / "server.log"
        with server:
            traffic = Traffic(server, seed)
            for _ in range(run_count):
                traffic.wait_for_acknowledgement()
                time.sleep(rng.uniform(0, 1))
                initial_refusal_count = traffic.refusal_count
                with (disk / "filler").open("wb", buffering=0) as filler_file:
                    while traffic.refusal_count < initial_refusal_count + 10:
                        with contextlib.suppress(OSError):
                            while True:
                                filler_file.write(bytes(2**20))
                        time.sleep(0.02)
                    assert server.http.get("/healthz").status_code == 200
                (disk / "filler").unlink()
            return traffic.stop_and_verify()


class FaultInjectingProxy(ThreadingHTTPServer):
    """A proxy for ClickHouse. `mode` is "healthy", "down", "slow", or "drop_response", which fails after an insert."""

    daemon_threads = True

    def __init__(self, clickhouse):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.mode, self.port, self.url = "healthy", clickhouse.port, f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, mode = clickhouse_http.Handler._read_body(self), self.server.mode
            if mode == "down":
                return
            time.sleep(0.7 if mode == "slow" else 0)
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.port)) as upstream:
                upstream.request("POST", self.path, body, {"Content-Type": self.headers.get("Content-Type", "")})
                response = upstream.getresponse()
                response_body = response.read()
            if (
                mode == "drop_response"
                and ("INSERT" in self.path or body.startswith(b"INSERT"))
                and random.random() < 0.5
            ):
                return
            self.send_response(response.status)
            for name, value in response.getheaders():
                self.send_header(name, value)
            with contextlib.suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(response_body)

        do_GET = do_POST

        def log_message(self, *_):
            pass


def inject_clickhouse_faults(directory, seed, run_count):
    rng = random.Random(seed)
    with (
        ClickHouse(directory / "engine") as clickhouse,
        FaultInjectingProxy(clickhouse) as proxy,
        Server(directory / "data", "--clickhouse-url", proxy.url) as server,
    ):
        traffic = Traffic(server, seed)
        for run_index in range(run_count):
            proxy.mode = ("drop_response", "down", "slow")[run_index % 3]
            traffic.wait_for_acknowledgement()
            time.sleep(rng.uniform(1, 3))
            proxy.mode = "healthy"
            time.sleep(rng.uniform(0, 1))
        span_count = traffic.stop_and_verify()
        assert clickhouse.execute_sql("SELECT count() - uniqExact(log_id, seq) FROM records") == "0\n"
        proxy.shutdown()
        return span_count
