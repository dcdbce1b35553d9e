"""Tests threadledger-sync against real SQLite and PostgreSQL checkpoint stores."""

import contextlib
import json
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import ormsgpack
import psycopg
import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from pydantic import SecretStr
from threadledger_sdk import sync as sync_module
from threadledger_sdk.connection import Connection
from threadledger_sdk.delivery import DeliveryError
from threadledger_sdk.sync import StoreSynchronizer, open_store

CHECKPOINTED, CHECKPOINT_ID = "gen_ai.agent.checkpointed", "gen_ai.agent.checkpoint.id"
SYNC_COMMAND = [sys.executable, "-m", "threadledger_sdk.sync"]


@pytest.fixture(params=["sqlite", "postgres"])
def source(request, tmp_path):
    return request.getfixturevalue("postgres") if request.param == "postgres" else str(tmp_path / "a store?.sqlite")


@contextlib.contextmanager
def open_saver(source):
    with (PostgresSaver if source.startswith("postgres") else SqliteSaver).from_conn_string(source) as saver:
        saver.setup()
        yield saver


@pytest.fixture
def saver(source):
    with open_saver(source) as saver:
        yield saver


def put_checkpoint(saver, thread_id="t", checkpoint=None, **values):
    versions = dict.fromkeys(values, f"{time.time_ns()}")
    checkpoint = (checkpoint or empty_checkpoint()) | {"channel_values": values, "channel_versions": versions}
    config = {"configurable": {"thread_id": thread_id, "checkpoint_ns": ""}}
    return saver.put(config, checkpoint, {"source": "loop", "step": 0}, versions)


def get_checkpoint_id(config):
    return config["configurable"]["checkpoint_id"]


def run_sync(source, sink, send_values=False, api_key=""):
    """Run a new synchronizer once, as a new process would, and return the events that `sink` received."""
    StoreSynchronizer(open_store(source), Connection(sink.url, api_key), None, send_values).run()
    return sink.pop_events()


def get_checkpoint_ids(events):
    return sorted(event[CHECKPOINT_ID] for event in events if event["name"] == CHECKPOINTED)


def test_resumes_from_bookmark_with_late_rows(source, saver, sink):
    older_checkpoint = empty_checkpoint()
    first_config = put_checkpoint(saver)
    assert get_checkpoint_ids(run_sync(source, sink)) == [get_checkpoint_id(first_config)]
    assert run_sync(source, sink) == []
    put_checkpoint(saver, checkpoint=older_checkpoint)
    assert get_checkpoint_ids(run_sync(source, sink)) == [older_checkpoint["id"]]
    saver.put_writes(first_config, [("answer", 42)], "late-task")
    assert [event.get("threadledger.task.id") for event in run_sync(source, sink)] == [None, "late-task"]


def test_new_server_key_or_send_values_resends(source, saver, sink):
    expected = [get_checkpoint_id(put_checkpoint(saver))]
    run_sync(source, sink)
    sink.log_id = "emptied"
    assert get_checkpoint_ids(run_sync(source, sink)) == expected
    assert get_checkpoint_ids(run_sync(source, sink, api_key="another tenant")) == expected
    assert get_checkpoint_ids(run_sync(source, sink, send_values=True)) == expected


def test_values_require_send_values(source, saver, sink):
    put_checkpoint(saver, note="plain words", items=[{"a": b"\xff"}, {1, 2}], key=SecretStr("hunter2"))
    assert "plain words" not in str(run_sync(source, sink))
    (event,) = run_sync(source, sink, send_values=True)
    values = json.loads(event["threadledger.checkpoint.values"])
    assert values == {"note": "plain words", "items": [{"a": "/w=="}, [1, 2]], "key": "**********"}


def test_interrupted_scan_loses_no_checkpoints(source, saver, sink, monkeypatch):
    for module in ("sqlite", "postgres"):
        monkeypatch.setattr(f"threadledger_sdk.langgraph.{module}._PAGE_ROW_COUNT", 3)
    monkeypatch.setattr(sync_module, "_TARGET_REQUEST_BYTES", 2000)
    expected = [get_checkpoint_id(put_checkpoint(saver, f"t{number:02}")) for number in range(20)]
    sink.get_status = lambda body: 200 if len(sink.events) < 10 else 401
    with pytest.raises(DeliveryError):
        run_sync(source, sink)
    first_run_ids = get_checkpoint_ids(sink.pop_events())
    expected.append(get_checkpoint_id(put_checkpoint(saver, "a thread that sorts first")))
    sink.get_status = lambda body: 200
    second_run_ids = get_checkpoint_ids(run_sync(source, sink))
    assert sorted({*first_run_ids, *second_run_ids}) == sorted(expected)
    assert expected[0] not in second_run_ids


def test_reused_rowids(source, saver, sink):
    put_checkpoint(saver, "retained")
    put_checkpoint(saver, "deleted")
    run_sync(source, sink)
    saver.delete_thread("deleted")
    assert get_checkpoint_id(put_checkpoint(saver, "new")) in get_checkpoint_ids(run_sync(source, sink))


def test_rowids_reused_during_scan(tmp_path, monkeypatch):
    monkeypatch.setattr("threadledger_sdk.langgraph.sqlite._PAGE_ROW_COUNT", 2)
    with open_saver(path := str(tmp_path / "store")) as saver:
        for _ in range(2):
            put_checkpoint(saver, "deleted")
        changes = open_store(path).read_changes({})
        next(item for item in changes if isinstance(item, dict))
        saver.delete_thread("deleted")
        expected = [get_checkpoint_id(put_checkpoint(saver, "new")) for _ in range(3)]
        assert [item.checkpoint.id for item in changes if not isinstance(item, dict)] == expected


def test_large_rows_batched_without_lock(tmp_path):
    with open_saver(path := str(tmp_path / "store")) as saver:
        saver.conn.execute("PRAGMA journal_mode = DELETE")
        configs = [put_checkpoint(saver, text="x" * 600_000) for _ in range(3)]
        changes = (item for item in open_store(path).read_changes({}) if not isinstance(item, dict))
        first = next(changes)
        saver.put_writes(configs[2], [("answer", 42)], "task")
        write_counts = [(item.checkpoint.id, len(item.writes)) for item in (first, *changes)]
    assert write_counts == list(zip(map(get_checkpoint_id, configs), (0, 0, 1), strict=True))


class PickleCanary:
    """Creates the file `path` if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_never_unpickles(source, saver, sink, tmp_path):
    saver.serde = JsonPlusSerializer(pickle_fallback=True)
    config = put_checkpoint(saver, trap=PickleCanary(tmp_path / "unpickled"))
    saver.put_writes(
        config,
        [("trap", PickleCanary(tmp_path / "unpickled")), ("__resume__", PickleCanary(tmp_path / "unpickled"))],
        "task",
    )
    checkpoint, task, _ = run_sync(source, sink, send_values=True)
    assert not (tmp_path / "unpickled").exists()
    assert (checkpoint["threadledger.checkpoint.unreadable"], task["threadledger.task.id"]) == ("pickle", "task")
    assert abs(checkpoint["time"] - time.time_ns()) < 3600 * 10**9


def test_out_of_order_commit(postgres, sink):
    with open_saver(postgres) as saver, psycopg.connect(postgres) as open_transaction:
        open_transaction.execute("SELECT pg_current_xact_id()")
        late_config = put_checkpoint(PostgresSaver(open_transaction))
        early_config = put_checkpoint(saver)
        assert get_checkpoint_ids(run_sync(postgres, sink)) == [get_checkpoint_id(early_config)]
        open_transaction.commit()
        assert get_checkpoint_id(late_config) in get_checkpoint_ids(run_sync(postgres, sink))


def test_select_only_postgres_role(postgres, sink):
    with open_saver(postgres) as saver, psycopg.connect(postgres, autocommit=True) as db:
        expected = [get_checkpoint_id(put_checkpoint(saver, items=[1]))]
        db.execute("CREATE ROLE reader LOGIN; GRANT SELECT ON ALL TABLES IN SCHEMA public TO reader")
    assert get_checkpoint_ids(run_sync(postgres.replace("postgres@", "reader@"), sink)) == expected


def test_copied_or_replaced_file_is_reread(tmp_path, sink):
    paths = [str(tmp_path / name) for name in ("one", "two", "copy")]
    expected_ids = []
    for path in paths[:2]:
        with open_saver(path) as saver:
            expected_ids.append([get_checkpoint_id(put_checkpoint(saver))])
    original_bytes = Path(paths[0]).read_bytes()
    assert get_checkpoint_ids(run_sync(paths[0], sink)) == expected_ids[0]
    assert Path(paths[0]).read_bytes() == original_bytes
    assert get_checkpoint_ids(run_sync(shutil.copyfile(paths[0], paths[2]), sink)) == expected_ids[0]
    assert get_checkpoint_ids(run_sync(shutil.copyfile(paths[1], paths[0]), sink)) == expected_ids[1]


def test_corrupt_row_is_isolated(tmp_path, sink):
    with open_saver(path := str(tmp_path / "store")) as saver:
        expected = sorted(get_checkpoint_id(put_checkpoint(saver, thread_id)) for thread_id in ("corrupt", "valid"))
        with saver.conn:
            saver.conn.execute("UPDATE checkpoints SET checkpoint = x'c1', metadata = '{' WHERE thread_id = 'corrupt'")
    assert get_checkpoint_ids(run_sync(path, sink)) == expected


class SubstitutingSerializer(JsonPlusSerializer):
    """Replaces the string "placeholder" with the MessagePack bytes `packed`, to imitate another serializer."""

    def __init__(self, packed):
        super().__init__()
        self.packed = packed

    def dumps_typed(self, value):
        type_name, data = super().dumps_typed(value)
        return type_name, data.replace(ormsgpack.packb("placeholder"), self.packed)


EDGE_CASE_VALUES = {
    "timestamp": b"\xd6\xff\x00\x00\x00\x01",
    "bad timestamp": b"\xd4\xff\x00",
    "lowest extension": b"\xd4\x80\x00",
    "deep": b"\x91" * 300 + b"\x01",
    "map": ormsgpack.packb({"a": [1]}),
    "float": ormsgpack.packb(1.5),
    "huge": ormsgpack.packb(2**64 - 1),
}


def test_edge_case_values_lose_no_events(source, saver, sink):
    messages = [
        {"content": "", "type": "ai", "id": "placeholder", "tool_calls": "placeholder"},
        {"content": "", "tool_call_id": "placeholder"},
    ]
    writes = [
        ("messages", messages),
        ("x", "placeholder"),
        ("__interrupt__", [{"id": "placeholder"}]),
        ("__resume__", ["placeholder"]),
    ]
    for thread_id, packed in EDGE_CASE_VALUES.items():
        saver.serde = SubstitutingSerializer(packed)
        config = put_checkpoint(
            saver, thread_id, messages=messages, **{"branch:to:node": None, "join:a+b:c": ["placeholder"]}
        )
        saver.put_writes(config, writes, "task")
    events = run_sync(source, sink, send_values=True)
    event_names = (CHECKPOINTED, "threadledger.task.ended", "gen_ai.agent.paused", "gen_ai.agent.resumed")
    assert {(event["gen_ai.conversation.id"], event["name"]) for event in events} == {
        (thread_id, event_name) for thread_id in EDGE_CASE_VALUES for event_name in event_names
    }


def test_timestamp_extension_in_values_and_digest(source, saver, sink):
    for packed in (EDGE_CASE_VALUES["timestamp"], b"\xd6\xff\x00\x00\x00\x02", b"\xd6\xfe\x00\x00\x00\x02"):
        saver.serde = SubstitutingSerializer(packed)
        put_checkpoint(saver, order={"number": 17, "placed": "placeholder"})
    events = run_sync(source, sink, send_values=True)
    assert [json.loads(event["threadledger.checkpoint.values"]) for event in events] == [
        {"order": {"number": 17, "placed": "<MessagePack extension>"}}
    ] * 3
    assert len({event["threadledger.checkpoint.digest"] for event in events}) == 3


def test_metadata_with_invalid_types(source, saver, sink):
    config = {"configurable": {"thread_id": "t", "checkpoint_ns": "inner"}}
    expected_ids = [
        get_checkpoint_id(
            saver.put(config, empty_checkpoint(), dict.fromkeys(("step", "source", "parents"), invalid_value), {})
        )
        for invalid_value in (1.5, 2**63, ["a"], {"a": {}})
    ]
    assert get_checkpoint_ids(run_sync(source, sink)) == sorted(expected_ids)


def test_follow_survives_outage(source, saver, sink):
    def wait_for_checkpoint(config):
        deadline = time.monotonic() + 60
        while get_checkpoint_id(config) not in get_checkpoint_ids(sink.events) and time.monotonic() < deadline:
            time.sleep(0.02)
        return get_checkpoint_ids(sink.pop_events()) == [get_checkpoint_id(config)]

    command = [*SYNC_COMMAND, source, "--url", sink.url, "--follow", "--interval", "0.05"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert wait_for_checkpoint(put_checkpoint(saver))
            sink.get_status = lambda body: 200 if body else 503
            assert "retrying" in process.stderr.readline()
            outage_config = put_checkpoint(saver)
            sink.get_status = lambda body: 200
            assert wait_for_checkpoint(outage_config)
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing", "is not a file"), ("text", "not a database"), ("other", "no such table: writes")],
)
def test_invalid_source_error_message(tmp_path, sink, name, message):
    (tmp_path / "text").write_text("not SQLite at all " * 20)
    with contextlib.closing(sqlite3.connect(tmp_path / "other")) as db:
        db.execute("CREATE TABLE orders (id)")
    result = subprocess.run([*SYNC_COMMAND, tmp_path / name, "--url", sink.url], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
    assert not (tmp_path / "missing").exists()
