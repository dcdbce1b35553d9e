import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.support import otlp
from tests.support.server import Server, run_command, wait_until
from threadledger.common.settings import Settings
from threadledger.errors import ConflictError
from threadledger.ledger.backup import restore
from threadledger.ledger.backup.safety_journal import EntryCodec
from threadledger.records.attested.log import StoreRestored, TablesRebuilt
from threadledger.records.record import Record
from threadledger.runtime import server as serving

POLICY = "name: test\nrules:\n  - {name: payments, tools: pay, approval: {expires: 1h}}\n"
ACTION = {"tool": "pay", "arguments": {"amount": 7}}
EXPECTED_APPLIED_COUNTS = {"holds": 3, "hold_releases": 1, "erasures": 2, "expiries": 0, "key_revocations": 1}


def post_json(server, path, token=None, expected_status=(200, 201), **body):
    response = server.http.post(
        f"/api/v1/{path}", json=body, headers={"Authorization": f"Bearer {token or server.token}"}
    )
    assert response.status_code in expected_status, response.text
    return response.json()


def get_items(server, path):
    return server.get(path, {"Authorization": f"Bearer {server.token}"})["items"]


def approve_proposal(server, proposal, token):
    path = f"proposals/{proposal['id']}/decisions"
    assert post_json(server, path, token, decision="approve", digest=proposal["digest"])["state"] == "approved"


def claim_proposal(server, proposal):
    return post_json(server, f"proposals/{proposal['id']}/claim", expected_status=(200, 409), **ACTION)["granted"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A running store with a claim, holds, a release, erasures and a revocation that came after its backup."""
    root = tmp_path_factory.mktemp("original")
    (root / "policy.yaml").write_text(POLICY)
    with Server(root / "data", "--policy", root / "policy.yaml", "--seal-copy", root / "copies") as server:
        names = ("ann", "bob", "cyd", "dee", "eve")
        attributes = ({"user.id": f"{name}@example.com", "gen_ai.input.messages": f"text of {name}"} for name in names)
        server.send(
            otlp.encode_traces(
                *(
                    otlp.build_chat_span(span_attributes, thread=name)
                    for span_attributes, name in zip(attributes, names, strict=True)
                )
            )
        )
        reviewer = post_json(server, "keys", name="reviewer", permissions=["approve"], person="reviewer")["secret"]
        revoked_key = post_json(server, "keys", name="leaked", permissions=["administer"])
        released_hold = post_json(server, "holds", thread_id="bob", reason="closed case")
        approved, pending = (
            post_json(server, "proposals", **ACTION, call_id=call_id) for call_id in ("first", "second")
        )
        approve_proposal(server, approved, reviewer)
        result = server.wait_for_backlog().run_command("backup", root / "backup.zip")
        assert result.returncode == 0, result.stderr

        assert claim_proposal(server, approved)
        headers = {"Authorization": f"Bearer {server.token}"}
        server.send(
            otlp.encode_traces(otlp.build_chat_span({"user.id": "ann@example.com"}, thread="ann")), headers=headers
        )
        server.http.delete(f"/api/v1/holds/{released_hold['id']}", headers=headers).raise_for_status()
        server.http.delete(f"/api/v1/keys/{revoked_key['id']}", headers=headers).raise_for_status()
        post_json(server, "erasures", user="ann@example.com", reason="request", dry_run=False)
        post_json(server, "erasures", thread_id="bob", reason="request", dry_run=False)
        post_json(server, "holds", thread_id="cyd", reason="open case")
        post_json(server, "holds", user="dee@example.com", reason="open case")
        new_user_hold = post_json(server, "holds", user="new@example.com", reason="open case")
        yield SimpleNamespace(
            root=root,
            server=server,
            reviewer=reviewer,
            revoked_key=revoked_key,
            approved=approved,
            pending=pending,
            new_user_hold=new_user_hold,
        )


def restore_backup(file, directory, *options):
    result = run_command("restore", file, "--data-dir", directory, "--json", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def assert_safety_applied(server, original):
    exported = server.wait_for_backlog().run_command("export", "-").stdout
    assert [name for name in ("ann", "bob", "cyd", "dee", "eve") if f"text of {name}" in exported] == [
        "cyd",
        "dee",
        "eve",
    ]
    for thread_id in ("cyd", "dee"):
        post_json(server, "erasures", expected_status=[409], thread_id=thread_id, reason="request", dry_run=False)
    post_json(server, "holds", original.revoked_key["secret"], [401], thread_id="eve", reason="case")
    assert post_json(server, "ledger/verify")["problems"] == []


def test_later_records_from_running_original(original, tmp_path):
    summary = restore_backup(original.root / "backup.zip", tmp_path / "data")
    assert (summary["later_records"]["applied"], summary["voided_approvals"]) == (EXPECTED_APPLIED_COUNTS, 1)
    with Server(tmp_path / "data") as restored:
        assert_safety_applied(restored, original)
        expected_holds = [(hold["id"], hold["user"]) for hold in get_items(original.server, "holds")]
        assert [(hold["id"], hold["user"]) for hold in get_items(restored, "holds")] == expected_holds
        assert not claim_proposal(restored, original.approved)
        for proposal in (original.approved, original.pending):
            approve_proposal(restored, proposal, original.reviewer)
            assert claim_proposal(restored, proposal)
        assert restored.run_command("backup", tmp_path / "second.zip").returncode == 0

    second_summary = restore_backup(
        tmp_path / "second.zip", tmp_path / "second", "--seal-copy", original.root / "copies"
    )
    assert set(second_summary["later_records"]["applied"].values()) == {0}


def test_later_records_from_seal_copy(original, tmp_path):
    root = original.root
    assert original.server.stop() == 0
    moved_directory = (root / "data").rename(root / "moved")
    codec = EntryCodec((moved_directory / "digest.key").read_bytes().strip())
    [file, *_] = files = sorted((root / "copies").rglob("*.safety"))
    records = codec.decode(path.read_bytes() for path in files).records
    assert len(records) > 7 and "@example.com" not in repr(records) and "text of" not in repr(records)

    forging_codec = EntryCodec(b"another key")
    forging_codec.key_id = codec.key_id
    forged = Record(name="threadledger.hold.released", attributes={"hold": original.new_user_hold["id"]}, log_id="x")
    file.write_bytes(file.read_bytes() + forging_codec.encode([forged]))
    later_records = restore_backup(root / "backup.zip", tmp_path / "data")["later_records"]
    assert [(source["reached"], source["invalid_entries"]) for source in later_records["sources"]] == [
        (False, 0),
        (True, 1),
    ]
    assert (later_records["applied"], later_records["unapplied_holds"]) == (
        EXPECTED_APPLIED_COUNTS | {"holds": 2},
        [original.new_user_hold["id"]],
    )
    with Server(tmp_path / "data") as restored:
        assert_safety_applied(restored, original)

    shutil.rmtree(root / "copies")
    result = run_command(
        "restore", root / "backup.zip", "--data-dir", tmp_path / "other", "--original-dir", root / "typo"
    )
    assert (result.returncode, (tmp_path / "other").exists()) == (2, False)
    result = run_command("restore", root / "backup.zip", "--data-dir", tmp_path / "other")
    assert "were NOT applied" in result.stdout and "It verifies." in result.stdout


@pytest.fixture
def seal_copy_url():
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()

        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"".join(bodies))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.serve_forever).start()
        yield f"http://127.0.0.1:{receiver.server_port}/secret-path"
        receiver.shutdown()


def test_interrupted_restore_applies_expiry_from_url(seal_copy_url, clickhouse, tmp_path):
    file = tmp_path / "backup.zip"
    with Server(tmp_path / "original", "--seal-copy", seal_copy_url) as server:
        server.send(
            otlp.encode_traces(otlp.build_chat_span({"gen_ai.input.messages": "expiring text"}, thread="first"))
        )
        assert server.wait_for_backlog().run_command("backup", file).returncode == 0
        assert server.stop() == 0
        server.options += ["--retain-content-days", "0"]
        server.start()
        wait_until(lambda: get_items(server, "erasures"))
        assert server.stop() == 0
    shutil.rmtree(server.data_dir)

    _, settings = restore.unpack_backup(file, Settings(data_dir=tmp_path / "data", clickhouse_url=clickhouse.url))
    with serving.open_data_directory(settings, is_restoring=True) as (app, _):
        app.core.audit_log.append(TablesRebuilt(actor="test"))
    with pytest.raises(ConflictError, match="did not finish"), serving.open_data_directory(settings):
        pass
    assert "expiring text" in clickhouse.execute_sql("SELECT content FROM records")

    summary = restore_backup(file, settings.data_dir, "--clickhouse-url", clickhouse.url)
    assert summary["later_records"]["applied"]["expiries"] == 1
    assert "expiring text" not in clickhouse.execute_sql("SELECT content FROM records")
    envelope = clickhouse.execute_sql(
        f"SELECT envelope FROM records WHERE name = '{StoreRestored.NAME}' FORMAT RawBLOB"
    )
    assert '"expiries":1' in envelope and "secret-path" not in envelope
