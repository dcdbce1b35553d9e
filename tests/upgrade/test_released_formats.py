"""This build reads the data of each released format without loss. `freeze.py` writes that data."""

import json
import tarfile
from datetime import UTC, datetime

import pytest
from threadledger_sdk.connection import Connection
from threadledger_sdk.exporter import BufferedExporter
from threadledger_sdk.paths import compute_destination_id

from tests.support.server import ROOT, Server, run_command
from tests.upgrade.snapshot import ACTION, read_snapshot


@pytest.fixture(params=sorted((ROOT / "tests/data").glob("format-*")), ids=lambda path: path.name)
def release(request, tmp_path):
    with tarfile.open(request.param / "release.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def create_server(release, data_directory):
    expected = json.loads((release / "expected.json").read_text())
    server = Server(data_directory, "--policy", release / "policy.yaml", "--prices", release / "prices.yaml")
    server.http.headers["Authorization"] = f"Bearer {expected['keys']['agent']}"
    return server, expected


def approve_and_claim(server, proposal, api_key):
    path, vote = f"/api/v1/proposals/{proposal['id']}", {"decision": "approve", "digest": proposal["digest"]}
    server.http.post(f"{path}/decisions", json=vote, headers={"Authorization": f"Bearer {api_key}"}).raise_for_status()
    return server.http.post(f"{path}/claim", json={"tool": ACTION["tool"], "arguments": ACTION["arguments"]}).json()


def test_store(release):
    server, expected = create_server(release, release / "data")
    with server:
        assert read_snapshot(server.wait_for_backlog(), expected["thread_ids"]) == expected["snapshot"]
        [proposal] = server.get("proposals")["items"]
        if datetime.fromisoformat(proposal["expires"]) > datetime.now(UTC):  # a proposal expires after at most one year
            assert approve_and_claim(server, proposal, expected["keys"]["second"])["granted"]
        else:
            assert proposal["state"] == "expired"
        result = server.run_command("verify", "--key", release / "seal.pub")
        assert result.returncode == 0, result.stdout + result.stderr


def test_backup(release):
    result = run_command("restore", release / "backup.zip", "--data-dir", release / "restored")
    assert result.returncode == 0, result.stdout + result.stderr
    server, expected = create_server(release, release / "restored")
    with server:
        assert read_snapshot(server.wait_for_backlog(), expected["thread_ids"]) == expected["snapshot"]
        result = server.run_command("verify")
        assert result.returncode == 0, result.stdout + result.stderr


def test_restore_without_safety_journal(release):
    original_directory = (release / "data").resolve()
    (original_directory / "ledger/safety.journal").unlink(missing_ok=True)
    restore_arguments = (
        "restore",
        release / "backup.zip",
        "--data-dir",
        release / "restored",
        "--original-dir",
        original_directory,
    )
    result = run_command(*restore_arguments)
    assert (result.returncode, "threadledger verify --data-dir" in " ".join(result.stderr.split())) == (2, True)
    assert run_command("verify", "--data-dir", original_directory).returncode == 0
    result = run_command(*restore_arguments, "--json")
    assert json.loads(result.stdout)["later_records"]["reached"], result.stderr


def test_evidence(release):
    result = run_command("verify", release / "evidence.zip", "--key", release / "seal.pub")
    assert result.returncode == 0, result.stdout + result.stderr


def test_sdk_buffer(release, server):
    connection = Connection(server.url)
    [released_buffer] = (release / "buffer").iterdir()
    released_buffer.rename(release / "buffer" / compute_destination_id(connection))
    span_count = server.wait_for_backlog().get("usage")["spans"]
    assert BufferedExporter(connection, release / "buffer", 2**20).flush(30)
    assert server.wait_for_backlog().get("usage")["spans"] == span_count + 3
