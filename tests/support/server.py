"""Real processes for tests and benchmarks: threadledger, and ClickHouse behind its HTTP interface."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from urllib.parse import quote

import httpx

from tests.support.forked import ForkedProcess

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "threadledger"]


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(predicate, timeout=60, poll_interval=0.05):
    """Call `predicate` every `poll_interval` seconds and return its first truthy result.

    Fail after `timeout` seconds.
    """
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, (
            f"{getattr(predicate, '__name__', predicate)} was false after timeout={timeout} s"
        )
        time.sleep(poll_interval)
    return result


def build_environment(**overrides):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("THREADLEDGER_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # otherwise every start compiles all modules again
    return (
        inherited
        | {"PYTHONPATH": str(ROOT), "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        | overrides
    )


def run_command(*arguments, env=None, timeout=None, **options):
    """Run the `threadledger` command. In tests it is forked, unless `options` for `subprocess` are given."""
    arguments, env = [*map(str, arguments)], build_environment(**env or {})
    if Server.program or options:
        command = [*COMMAND, *arguments]
        return subprocess.run(command, capture_output=True, text=True, env=env, timeout=timeout, **options)
    return _run_forked("threadledger", arguments, env, timeout)


def _run_forked(module, arguments, env, timeout=None):
    with tempfile.TemporaryDirectory() as directory:
        outputs = Path(directory, "stdout"), Path(directory, "stderr")
        process = ForkedProcess(module, arguments, env, outputs)
        try:
            exit_code = process.wait(timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, exit_code, *(path.read_text() for path in outputs))


@cache
def _create_empty_store():
    directory = tempfile.TemporaryDirectory()
    result = _run_forked("tests.support.empty_store", [directory.name], build_environment())
    assert result.returncode == 0, result.stderr
    return directory


class Server:
    """`threadledger serve` on a data directory. It keeps its ports across restarts."""

    program = COMMAND
    """The command line. With None the server is forked, which saves a second; tests do that, benchmarks do not."""

    def __init__(self, data_dir, *options, env=None, prepared=True):
        """If `prepared`, a forked server starts on a copy of an empty store, which skips creating the tables."""
        self.data_dir, self.options, self.env = Path(data_dir), [*map(str, options)], env or {}
        self._prepared = prepared
        self.log = self.data_dir.with_name(self.data_dir.name + ".log")
        self.port = self.grpc_port = 0
        self.process = None
        self.http = httpx.Client(timeout=60, trust_env=False, verify=False)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def launch(self):
        """Start the process without waiting until it is ready."""
        if self._prepared and not (self.program or self.data_dir.exists() or "--clickhouse-url" in self.options):
            self.data_dir.mkdir(0o700, parents=True)
            shutil.copytree(_create_empty_store().name, self.data_dir / "clickhouse", symlinks=True)
        (self.data_dir / "server.json").unlink(missing_ok=True)
        ports = ["--http-port", str(self.port), "--grpc-port", str(self.grpc_port)]
        arguments = ["serve", "--data-dir", str(self.data_dir), *ports, *self.options]
        with self.log.open("ab") as log:
            if self.program:
                command = [*self.program, *arguments]
                self.process = subprocess.Popen(command, stdout=log, stderr=log, env=build_environment(**self.env))
            else:
                self.process = ForkedProcess(
                    "threadledger", arguments, build_environment(**self.env), (self.log, self.log)
                )

    def start(self):
        self.launch()
        address_file = self.data_dir / "server.json"
        wait_until(lambda: address_file.exists() or self.process.poll() is not None, poll_interval=0.01)
        assert self.process.poll() is None, self.log.read_text()
        address = json.loads(address_file.read_text())
        self.url, self.grpc_port, self.token = address["url"], address["grpc_port"], address["token"]
        self.port = int(self.url.rpartition(":")[2])
        self.http.base_url = self.url
        return self

    def stop(self):
        """Send SIGTERM and return the exit code."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(90)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def send(self, body, signal="traces", headers=None, expect=200):
        """Post an OTLP request. `body` is protobuf bytes, or a dict to send as JSON."""
        content_type = "application/x-protobuf" if isinstance(body, bytes) else "application/json"
        content = body if isinstance(body, bytes) else json.dumps(body)
        response = self.http.post(
            f"/v1/{signal}", content=content, headers={"Content-Type": content_type} | (headers or {})
        )
        assert expect is None or response.status_code == expect, response.content
        return response

    def get(self, path, headers=None, **params):
        response = self.http.get(f"/api/v1/{path}", params=params or None, headers=headers)
        assert response.status_code == 200, (
            f"{path}: {response.status_code} {response.text}\n{self.log.read_text()[-3000:]}"
        )
        return response.json()

    def get_thread(self, thread_id, subpath="", **params):
        return self.get(f"threads/{quote(thread_id, safe='')}{subpath}", **params)

    def get_status(self):
        return self.get("status", {"Authorization": f"Bearer {self.token}"})

    def wait_for_backlog(self, timeout=60):
        """Wait until queries reflect every acknowledged record."""
        try:
            wait_until(lambda: self.get_status()["backlog"] == 0, timeout)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.get_status()}\n{self.log.read_text()[-3000:]}") from None
        assert not self.get_status()["unsettled_records"], self.log.read_text()[-3000:]
        return self

    def run_command(self, *arguments, **options):
        return run_command(*arguments, "--data-dir", self.data_dir, **options)


class ClickHouse:
    """The real engine as a server. `url` is for --clickhouse-url."""

    def __init__(self, data_dir, module="clickhouse_http", options=()):
        self.data_dir, self.port, self._options = data_dir, find_free_port(), options
        self.url, self._module = f"http://127.0.0.1:{self.port}", f"tests.support.{module}"

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        arguments = [*map(str, (self.data_dir, "--port", self.port, *self._options))]
        if Server.program:
            self.process = subprocess.Popen([sys.executable, "-m", self._module, *arguments], env=build_environment())
        else:
            self.process = ForkedProcess(self._module, arguments, build_environment())
        wait_until(lambda: is_listening(self.port))
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def execute_sql(self, sql, database="threadledger"):
        response = httpx.post(self.url, content=sql, params={"database": database}, timeout=60, trust_env=False)
        assert response.status_code == 200, response.text
        return response.text
