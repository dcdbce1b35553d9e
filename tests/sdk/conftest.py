import os
import shutil
import subprocess
import tempfile
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psycopg
import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


@pytest.fixture(scope="session")
def postgres_socket():
    """Start PostgreSQL on a Unix socket only, and yield the socket's directory."""
    bin_directory = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    if bin_directory is None:
        pytest.skip("PostgreSQL is not installed: apt-get install postgresql")
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as socket_directory:
        if user:
            shutil.chown(socket_directory, user)

        def run_program(program, *arguments):
            command = [bin_directory / program, "-D", f"{socket_directory}/data", *arguments]
            subprocess.run(command, user=user, cwd=socket_directory, check=True, stdout=subprocess.DEVNULL)

        run_program("initdb", "--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C")
        run_program("pg_ctl", "-l", f"{socket_directory}/log", "-o", f"-k {socket_directory} -h '' -F", "start")
        yield socket_directory
        run_program("pg_ctl", "-m", "immediate", "stop")


@pytest.fixture
def postgres(postgres_socket):
    """The URL of an empty database."""
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(host=postgres_socket, user="postgres", autocommit=True) as db:
        db.execute(f"CREATE DATABASE {name}")
    return f"postgresql://postgres@/{name}?host={postgres_socket}"


class OtlpSink(ThreadingHTTPServer):
    """A mock OTLP server that stores the log events it receives. `get_status(body)` returns the HTTP status."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.log_id = "first"
        self.get_status = lambda body: 200
        self.events = []

    def pop_events(self, name=None):
        events, self.events = self.events, []
        return [event for event in events if name in (None, event["name"])]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (status := self.server.get_status(body)) == 200 and self.path == "/v1/logs":
            for group in ExportLogsServiceRequest.FromString(body).resource_logs:
                for record in (record for scope in group.scope_logs for record in scope.log_records):
                    values = {
                        attribute.key: getattr(attribute.value, attribute.value.WhichOneof("value"))
                        for attribute in record.attributes
                    }
                    self.server.events.append({"name": record.event_name, "time": record.time_unix_nano} | values)
        self.send_response(status)
        self.send_header("Threadledger-Log", self.server.log_id)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def sink():
    with OtlpSink() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
