import json
import threading
import zipfile
from types import SimpleNamespace

import pytest

from tests.support import otlp
from tests.support.server import Server, run_command
from threadledger.common.settings import Settings
from threadledger.errors import BadInput, ConflictError
from threadledger.ledger.backup import restore
from threadledger.storage.queries import backup


def build_chat_span(thread_id):
    messages = [{"role": "user", "parts": [{"type": "text", "content": f"text of {thread_id}"}]}]
    return otlp.build_chat_span({"gen_ai.input.messages": json.dumps(messages)}, thread=thread_id)


def verify_intact(server, **request):
    report = server.http.post("/api/v1/ledger/verify", json=request).raise_for_status().json()
    assert report["intact"], report["problems"]
    return report


@pytest.fixture(scope="module")
def source(server, tmp_path_factory):
    """A backup that was taken under load, after the erasure of one of two threads."""
    erased_span = build_chat_span("erased")
    server.send(otlp.encode_traces(build_chat_span("retained"), erased_span))
    server.http.post("/api/v1/erasures", json={"thread_id": "erased", "dry_run": False}).raise_for_status()
    responses, stop_event, file = [], threading.Event(), tmp_path_factory.mktemp("backup") / "copy.zip"

    def send_batch():
        responses.append(server.send(otlp.encode_traces(*(otlp.build_chat_span(thread="load") for _ in range(100)))))

    def send_until_stopped():
        while not stop_event.wait(0.1):
            send_batch()

    for _ in range(3):
        send_batch()
    (sender := threading.Thread(target=send_until_stopped)).start()
    result = server.run_command("backup", file)
    stop_event.set()
    sender.join()
    assert result.returncode == 0, result.stderr
    return SimpleNamespace(file=file, erased_span=erased_span, sent_call_count=len(responses) * 100)


def test_restore_between_embedded_and_server(server, source, clickhouse, tmp_path):
    file = source.file
    result = run_command(
        "restore", file, "--data-dir", tmp_path / "moved", "--clickhouse-url", clickhouse.url, "--json"
    )
    assert result.returncode == 0, result.stdout + result.stderr
    original = server.get("ledger")
    assert json.loads(result.stdout)["public_key"] == original["public_key"]

    with Server(tmp_path / "moved", "--clickhouse-url", clickhouse.url) as restored:
        call_count = restored.wait_for_backlog().get_thread("load")["model_calls"]
        assert 300 <= call_count <= source.sent_call_count and call_count % 100 == 0
        assert restored.get_thread("retained") == server.get_thread("retained")
        assert "text of retained" in json.dumps(restored.get_thread("retained", "/transcript"))

        log_id = server.get_status()["log_id"]
        size = restore.validate_backup(file).logs[log_id]
        restored.send(otlp.encode_traces(source.erased_span, otlp.build_chat_span(thread="only in the copy")))
        restored.wait_for_backlog()
        assert "text of erased" not in clickhouse.execute_sql("SELECT content FROM records")
        assert int(clickhouse.execute_sql(f"SELECT max(seq) + 1 FROM records WHERE log_id = '{log_id}'")) == size
        [seal] = [entry["note"] for entry in restored.get("ledger")["seals"] if entry["log_id"] == log_id]
        verify_intact(server, seals=[seal])
        assert verify_intact(restored)["removals"] == verify_intact(server)["removals"] != []

        with pytest.raises(ConflictError, match="already contains a ledger"):
            restore.unpack_backup(file, Settings(data_dir=tmp_path / "again", clickhouse_url=clickhouse.url))

        # Restore to the embedded engine again, from two logs, with a backup that lacks the seal key.
        (second_backup := tmp_path / "back.zip").write_bytes(restored.http.post("/api/v1/backup").content)
        assert "files/ledger/seal-key.pem" not in zipfile.ZipFile(second_backup).namelist()
    result = run_command("restore", second_backup, "--data-dir", tmp_path / "back")
    assert "It verifies." in result.stdout and "another key" in result.stdout, result.stdout + result.stderr


def test_interrupted_restore_can_be_repeated(source, clickhouse, tmp_path, monkeypatch):
    settings, load = Settings(data_dir=tmp_path / "data", clickhouse_url=clickhouse.url), backup.insert_backup_rows

    def load_then_interrupt(store, table, rows):
        load(store, table, rows)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backup, "insert_backup_rows", load_then_interrupt)
        restore.unpack_backup(source.file, settings)
    assert "did not finish" in run_command("serve", "--data-dir", settings.data_dir, timeout=60).stderr
    manifest, _ = restore.unpack_backup(source.file, settings)
    assert int(clickhouse.execute_sql("SELECT count() FROM records")) == manifest.records


def test_corrupt_backup_or_used_directory_is_rejected(source, server, tmp_path):
    archive = source.file.read_bytes()
    middle = len(archive) // 2
    for content in (b"", archive[:-30], archive[:middle] + bytes([archive[middle] ^ 1]) + archive[middle + 1 :]):
        (file := tmp_path / "corrupt.zip").write_bytes(content)
        with pytest.raises(BadInput, match=r"corrupt\.zip is"):
            restore.unpack_backup(file, Settings(data_dir=tmp_path / "new"))
    assert not (tmp_path / "new").exists()
    with pytest.raises(ConflictError, match="not empty"):
        restore.unpack_backup(source.file, Settings(data_dir=server.data_dir))
