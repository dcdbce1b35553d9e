"""An erasure rewrites the files in `set-aside/`."""

import time

import pytest

from tests.support import otlp
from tests.support.disk_search import find_files_containing
from tests.support.erasure_store import ACTOR, SECOND_NS, build_chat, open_erasure_store
from threadledger.governance.erasure.set_aside_replay import ReplayRequest
from threadledger.records import packing
from threadledger.records.record import Kind
from threadledger.storage.local import spool
from threadledger.storage.queries import records


def write_set_aside_file(store, directory):
    """Write the spans and log records of `store` to a spool file in `directory`."""
    store.sweep()
    batch = packing.unpack_batch(
        records.select_packed(store.core.client, f"kind != {Kind.ATTESTED}", packing.PACKED_SCHEMA.names)
    )
    directory.mkdir(parents=True, exist_ok=True)
    spool.rewrite_segment_file(directory / "1.spool", [batch])


def test_erasure_keeps_held_and_unrelated_records(tmp_path, monkeypatch):
    with open_erasure_store(tmp_path, monkeypatch) as store:
        store.place_hold(thread_id="held")
        store.send(
            build_chat("alice-text", "alice", thread="t"),
            build_chat("fast-clock-text", "alice", thread="t", start=time.time_ns() + 3600 * SECOND_NS),
            build_chat("held-text", "alice", thread="held"),
            build_chat("bob-text", "bob", thread="b"),
        )
        directory = tmp_path / "set-aside"
        write_set_aside_file(store, directory)
        store.erase(user="alice")
        texts = ("alice-text", "fast-clock-text", "held-text", "bob-text")
        assert {text for text, _ in find_files_containing(directory, *texts)} == {"held-text", "bob-text"}


@pytest.mark.parametrize(
    ("subject", "expected"),
    [
        ({"user": "alice"}, {"bob-turn", "bob-tool", "bob-log", "carol-tool"}),
        ({"thread_id": "t"}, {"carol-tool"}),
    ],
    ids=["user", "thread"],
)
def test_erasure_keeps_other_subjects_in_shared_trace(tmp_path, monkeypatch, subject, expected):
    secret, root = "my diagnosis is chronic zorbitis", otlp.build_span()
    alice, bob = (build_chat(f"{user}-turn", user, thread="t", parent=root) for user in ("alice", "bob"))
    carol = build_chat("stored", "carol", thread="other", parent=root)
    unstored_spans = [
        bob,
        build_chat(secret, parent=alice),
        build_chat("bob-quote", "bob", [("user", secret), ("assistant", "Noted.")], thread="t", parent=root),
        otlp.build_span(attrs={"note": "alias-tool", "enduser.id": "alice-42"}, parent=alice),
        otlp.build_span(attrs={"note": "bob-tool"}, parent=bob),
        otlp.build_span(attrs={"note": "carol-tool"}, parent=carol),
    ]
    directory = tmp_path / "data" / "set-aside"
    with open_erasure_store(tmp_path / "source", monkeypatch) as source:
        source.send(*unstored_spans)
        source.send_logs(
            otlp.build_log("note", span=alice, body="alice-log"), otlp.build_log("note", span=bob, body="bob-log")
        )
        write_set_aside_file(source, directory)
    with open_erasure_store(tmp_path / "data", monkeypatch) as store:
        store.send(root, alice, carol)
        store.erase(**subject)
        texts = ("zorbitis", "bob-quote", "alias-tool", "alice-log", "bob-turn", "bob-tool", "bob-log", "carol-tool")
        assert {text for text, _ in find_files_containing(directory, *texts)} == expected
        store.erasure.set_aside.replay_files(ReplayRequest(), ACTOR)
        assert store.find_texts(*texts) == expected


def test_erasure_scrubs_records_without_messages(tmp_path, monkeypatch):
    with open_erasure_store(tmp_path, monkeypatch) as store:
        store.send(*(otlp.build_span(attrs={"user.id": user, "note": f"{user}-note"}) for user in ("alice", "bob")))
        directory = tmp_path / "set-aside"
        write_set_aside_file(store, directory)
        store.erase(user="alice")
        assert {text for text, _ in find_files_containing(directory, "alice-note", "bob-note")} == {"bob-note"}
