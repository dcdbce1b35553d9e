"""Normal operation causes no violation, and external seal copies detect a rewrite by the operator."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import chdb
import httpx
import pytest

from tests.support import check_corpus, finding_scenarios, otlp
from tests.support.server import Server, wait_until
from threadledger.ledger.seal_replication import read_seal_copies
from threadledger.ledger.signed_notes import PublicKey, Seal


class SealCopyHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.stored_content += self.rfile.read(int(self.headers["Content-Length"]))
        self.send_body(b"")

    def do_GET(self):
        self.send_body(self.server.stored_content)

    def send_body(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sealing")
    (directory / "policy.yaml").write_text(finding_scenarios.POLICY)
    (directory / "prices.yaml").write_text("models: [{model: gpt-4o, input: 2, output: 8}]")
    with HTTPServer(("127.0.0.1", 0), SealCopyHandler) as copy_server:
        copy_server.stored_content = b""
        threading.Thread(target=copy_server.serve_forever, daemon=True).start()
        destinations = [str(directory / "copies"), f"http://127.0.0.1:{copy_server.server_port}/seals"]
        options = ["--policy", directory / "policy.yaml", "--prices", directory / "prices.yaml"]
        options += [argument for destination in destinations for argument in ("--seal-copy", destination)]
        with Server(directory / "data", *options, env={"NO_PROXY": "127.0.0.1"}) as running_server:
            running_server.directory, running_server.copy_server = directory, copy_server
            yield running_server
        copy_server.shutdown()


def run_verification(server, **request):
    return server.http.post("/api/v1/ledger/verify", json=request).raise_for_status().json()


def get_violation_kinds(server):
    return set(run_verification(server)["problem_counts"])


def get_sealed_size(server):
    return server.get("ledger")["seals"][0]["size"]


def test_records_are_sealed_and_copied_periodically(server):
    server.send(otlp.encode_traces(*(otlp.build_chat_span(thread="first") for _ in range(300))))
    wait_until(lambda: get_sealed_size(server) > 300 and not server.get_status()["unsealed_records"])
    note = server.get("ledger")["seals"][0]["note"]
    assert Seal.parse(note).note.is_signed_by([PublicKey.parse(server.get("ledger")["public_key"])])
    wait_until(
        lambda: (
            note.encode() in server.copy_server.stored_content
            and note in read_seal_copies(str(server.directory / "copies"))
        )
    )
    assert (server.data_dir / "ledger" / "seal-key.pem").stat().st_mode & 0o077 == 0
    assert run_verification(server)["seal_copies"] >= 2


def test_config_changes_and_crash_stay_intact(server):
    def send_until_killed():
        with pytest.raises(httpx.TransportError):
            while True:
                time.sleep(0.1)
                root = otlp.build_agent_span(thread="first")
                server.send(otlp.encode_traces(*(otlp.build_chat_span(parent=root) for _ in range(5))))
                server.send(otlp.encode_traces(root))

    def get_versions():
        return {server.get_status()[name] for name in ("prices_version", "policy_version")}

    initial_versions = get_versions()
    with ThreadPoolExecutor() as pool:
        ingest_future = pool.submit(send_until_killed)
        try:
            (server.directory / "prices.yaml").write_text("models: [{model: gpt-4o, input: 3, output: 9}]")
            (server.directory / "policy.yaml").write_text(finding_scenarios.POLICY.replace("above: 500}", "above: 5}"))
            assert run_verification(server)["problems"] == []
            wait_until(lambda: not get_versions() & initial_versions)
            for scope in ({}, {"thread_id": "first"}):
                assert run_verification(server, **scope)["problems"] == []
        finally:
            server.kill()
        ingest_future.result()
    result = server.run_command("verify")
    assert (result.returncode, result.stdout.split()[0]) == (0, "Intact."), result.stdout + result.stderr


def test_new_thread_attribute_assigns_log_records(tmp_path):
    with Server(tmp_path / "data") as server:
        server.send(otlp.encode_traces(otlp.build_chat_span(thread="T-1")))
        server.send(otlp.encode_logs(otlp.build_log("note", {"app.ticket": "T-1", "user.id": "ann"})), "logs")
        server.wait_for_backlog().stop()
        server.options += ["--thread-attribute", "app.ticket"]
        assert run_verification(server.start().wait_for_backlog())["problems"] == []
        assert run_verification(server, thread_id="T-1")["records"] == 2


def test_only_seal_copies_detect_rewrite(server):
    """The data directory, including the key, is rolled back, and new records reuse the lost sequence numbers."""
    snapshot = shutil.copytree(server.data_dir, server.directory / "earlier", symlinks=True)
    server.start().send(otlp.encode_traces(otlp.build_chat_span(thread="rolled-back")))
    key = server.get("ledger")["public_key"]
    assert server.stop() == 0
    shutil.rmtree(server.data_dir)
    snapshot.rename(server.data_dir)

    server.options = server.options[:4]
    server.start().send(otlp.encode_traces(otlp.build_chat_span(thread="replacement")))
    assert get_violation_kinds(server) == set()
    result = server.run_command(
        "verify", "--seals", server.directory / "copies", "--key", key, "--thread", "replacement"
    )
    assert result.returncode == 1, result.stderr
    assert "it was rewritten or rolled back" in result.stdout
    assert "the server cannot prove that it extends your seal" in result.stdout
    assert "not sealed with that key" not in result.stdout


def test_corpus_verifies(server, corpus):
    for directory in corpus.iterdir():
        check_corpus.replay_recording(server.url, directory)
    finding_scenarios.send_records(
        server, [item for scenario, _ in finding_scenarios.build_cases().values() for item in scenario.items]
    )
    report = run_verification(server)
    assert (report["problems"], report["warnings"], report["unsealed_records"]) == ([], [], 0)
    assert report["records"] == get_sealed_size(server)
    assert run_verification(server, since="2000-01-01")["problems"] == []
    for thread in server.get("threads", sort="cost", limit=200)["items"][::20]:
        assert run_verification(server, thread_id=thread["thread_id"])["problems"] == [], thread["thread_id"]


def test_closed_log_reports_edits_and_inserts(server):
    server.send(otlp.encode_traces(otlp.build_chat_span(thread="last")))
    old_log_id = server.wait_for_backlog().get_status()["log_id"]
    server.kill()
    shutil.rmtree(server.data_dir / "spool")
    engine = chdb.connect(str(server.data_dir / "clickhouse"))
    engine.query("ALTER TABLE threadledger.records UPDATE envelope = '' WHERE seq = 0 SETTINGS mutations_sync = 2")
    engine.query(
        f"INSERT INTO threadledger.records SELECT * REPLACE ({10**15} AS seq) FROM threadledger.records LIMIT 1"
    )
    engine.close()
    result = server.run_command("verify")
    assert result.returncode == 1, result.stderr
    assert f"log {old_log_id}: record 0 was changed" in result.stdout
    assert f"log {old_log_id}: rows were added past its last record" in result.stdout
    assert "Not sealed yet: 0 records" in result.stdout
