import io
import json
from collections import Counter

import pytest

from tests.support import otlp
from tests.support.application import open_application
from tests.support.server import Server, run_command
from threadledger.receiver import file_reader
from threadledger.receiver.decoder import decode_request
from threadledger.receiver.encoder import encode_requests

RECORDING_NAMES = ("langgraph-double", "strands-native", "case-rewritten-span", "case-json-forms", "case-thread-names")


def count_records(*contents):
    """Count the records in `contents` by their JSON, with sorted attributes."""
    record_counts = Counter()
    for message in (message for data in contents for message in file_reader.read_messages(io.BytesIO(data))):
        for signal in message.detect_signals():
            for record in decode_request(message.body, signal, message.encoding).batch.to_records():
                fields = {name: getattr(record, name) for name in record.__slots__}
                record_counts[json.dumps(fields, sort_keys=True, default=repr)] += 1
    return record_counts


def download_export(server, **params):
    return server.http.get("/api/v1/export", params=params)


@pytest.fixture(scope="module")
def imported_records(server, corpus):
    paths = [path for name in RECORDING_NAMES for path in sorted((corpus / name).glob("[0-9]*"))]
    result = run_command("import", *paths, "--url", server.url, "--json")
    assert result.returncode == 0, result.stderr
    record_counts = count_records(*(path.read_bytes() for path in paths))
    assert json.loads(result.stdout)["spans"] + json.loads(result.stdout)["log_records"] == record_counts.total()
    server.wait_for_backlog()
    return record_counts


@pytest.mark.parametrize("encoding", ["json", "protobuf"])
def test_export_equals_imported_records(server, imported_records, encoding):
    assert count_records(download_export(server, format=encoding).content) == imported_records


def test_export_round_trip_preserves_usage(server, imported_records, tmp_path):
    export_path = tmp_path / "all.pb.zst"
    assert server.run_command("export", export_path).stderr == f"Exported {imported_records.total():,} records.\n"
    assert export_path.stat().st_mode & 0o077 == 0
    assert run_command("import", export_path, export_path, "--data-dir", tmp_path / "copy").returncode == 0
    with Server(tmp_path / "copy") as copy_server:
        assert copy_server.wait_for_backlog().get("usage", group_by="thread_id") == server.get(
            "usage", group_by="thread_id"
        )


def test_export_filters(server, imported_records):
    assert count_records(download_export(server, thread_id="team/eu 42?x#y").content).total() == 2
    traces, logs = (count_records(download_export(server, signal=signal).content) for signal in ("traces", "logs"))
    assert (traces + logs, bool(traces and logs)) == (imported_records, True)
    assert download_export(server, until="2001-01-01").content == b""
    assert download_export(server, thread_id="missing").status_code == 404
    assert download_export(server, thread="misspelt").status_code in (400, 422)


def test_invalid_file_reports_line_number(shared_server, tmp_path):
    def encode_line(thread):
        return next(
            encode_requests(
                decode_request(otlp.encode_traces(otlp.build_chat_span(thread=thread)), "traces").batch.to_records(),
                "json",
            )
        )[1]

    def count_stored_spans():
        return shared_server.wait_for_backlog().get("usage", thread_id=["import-1", "import-2"])["spans"]

    valid_path, invalid_path = tmp_path / "good.json", tmp_path / "bad.jsonl"
    valid_path.write_bytes(encode_line("import-1"))
    line_without_ids = b'{"resourceSpans": [{"scopeSpans": [{"spans": [{"name": "x"}]}]}]}'
    invalid_path.write_bytes(b"\n".join([encode_line("import-2"), b"", line_without_ids, encode_line("import-2")[:-9]]))
    result = shared_server.run_command("import", valid_path, invalid_path)
    assert (result.returncode, count_stored_spans()) == (2, 0)
    assert "bad.jsonl: line 3" in result.stderr

    result = shared_server.run_command("import", "-", invalid_path, "--skip-bad", input=valid_path.read_text())
    assert (result.returncode, count_stored_spans()) == (0, 2)
    assert "line 3" in result.stderr
    assert "line 4" in result.stderr


def test_export_is_audited_with_actor(tmp_path):
    with Server(tmp_path / "data") as server:
        server.send(otlp.encode_traces(otlp.build_chat_span(thread="t")))
        download_export(server, thread_id="t")
        server.http.get("/api/v1/usage?format=csv")
        server.stop()
    with open_application(tmp_path / "data") as app:
        records_entry, usage_entry = (
            record.attributes for record in app.core.audit_log.load_records(["threadledger.export"])
        )
    assert (records_entry["thread_id"], records_entry["records"], usage_entry["of"]) == (["t"], 1, "usage")
    assert records_entry["actor"] == usage_entry["actor"] != ""
