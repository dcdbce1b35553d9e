"""Narrow verification and evidence detect records that were hidden from their thread."""

import contextlib
import io
import time
import zipfile
from urllib.parse import quote

import httpx
import pytest

from tests.support import otlp
from threadledger.common.settings import Settings
from threadledger.governance.config.mapping import record_mapping
from threadledger.records.attested.erasure import FindingsRetained
from threadledger.runtime import server

THREAD_TABLES = ("spans", "events", "threads", "traces", "checkpoints", "approvals", "findings", "usage_hours")


class LedgerFixture:
    def __init__(self, app, url):
        self.app, self.http = app, httpx.Client(base_url=url, timeout=60, trust_env=False)

    def send(self, body, signal="traces"):
        headers = {"Content-Type": "application/x-protobuf"}
        self.http.post(f"/v1/{signal}", content=body, headers=headers).raise_for_status()
        self.seal()

    def seal(self):
        self.app.core.pipeline.drain()
        self.app.sealing.sealer.seal()

    def verify(self, **request):
        return self.http.post("/api/v1/ledger/verify", json=request).raise_for_status().json()

    def export_evidence(self, thread_id):
        return self.http.get(f"/api/v1/threads/{quote(thread_id, safe='')}/evidence")

    def execute(self, sql):
        self.app.core.client.execute(sql, settings={"mutations_sync": 2})

    @contextlib.contextmanager
    def roll_back(self, *tables):
        """On exit, `tables` have the rows that they had on entry."""
        for table in tables:
            self.execute(f"CREATE TABLE {table}_snapshot AS {table}")
            self.execute(f"INSERT INTO {table}_snapshot SELECT * FROM {table}")
        yield
        for table in tables:
            self.execute(f"EXCHANGE TABLES {table}_snapshot AND {table}")
            self.execute(f"DROP TABLE {table}_snapshot SYNC")

    def rebuild(self):
        self.http.post("/api/v1/ledger/rebuild").raise_for_status()

    def assert_detected(self, thread_id, kind):
        assert kind in self.verify(thread_id=thread_id)["problem_counts"]
        response = self.export_evidence(thread_id)
        assert (response.status_code, "does not verify" in response.text) == (409, True)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    settings = Settings(data_dir=tmp_path_factory.mktemp("completeness"), thread_attribute=["ticket"])
    with server.open_data_directory(settings) as (app, url):
        record_mapping(app.core.audit_log, app.core.ingest_config.mapping)
        opened_store = LedgerFixture(app, url)
        opened_store.send(otlp.encode_traces(otlp.build_chat_span(thread="control", tokens=(7, 7))))
        yield opened_store


def append_attested_record(store, root, thread_id):
    store.app.core.audit_log.append(FindingsRetained(tenant="default", thread_id=thread_id, findings=[]))
    store.seal()


SENDERS = {
    "span": lambda store, root, thread_id: store.send(otlp.encode_traces(otlp.build_tool_span(thread=thread_id))),
    "child": lambda store, root, thread_id: store.send(otlp.encode_traces(otlp.build_tool_span(parent=root))),
    "session_id": lambda store, root, thread_id: store.send(
        otlp.encode_traces(otlp.build_tool_span(attrs={"session.id": thread_id}))
    ),
    "resource": lambda store, root, thread_id: store.send(
        otlp.encode_traces(otlp.build_tool_span(), resource={"ticket": thread_id})
    ),
    "4711": lambda store, root, thread_id: store.send(otlp.encode_traces(otlp.build_tool_span(attrs={"ticket": 4711}))),
    "log": lambda store, root, thread_id: store.send(otlp.encode_logs(otlp.build_log("note", span=root)), "logs"),
    "attested": append_attested_record,
    "duplicate_report": lambda store, root, thread_id: store.send(
        otlp.encode_traces(
            otlp.build_chat_span({"gen_ai.response.id": thread_id}, start=root.start_time_unix_nano), scope="proxy"
        )
    ),
}


@pytest.mark.parametrize("thread_id", SENDERS)
def test_rolled_back_rows_are_detected(store, thread_id):
    root = otlp.build_chat_span({"gen_ai.response.id": thread_id}, thread=thread_id)
    store.send(otlp.encode_traces(root))
    since = time.time()
    with store.roll_back(*THREAD_TABLES):
        SENDERS[thread_id](store, root, thread_id)
        report = store.verify(thread_id=thread_id)
        assert (report["intact"], report["records"]) == (True, 2)
    try:
        store.assert_detected(thread_id, "derived")
        assert "derived" in store.verify(since=since)["problem_counts"]
        assert store.verify(thread_id="control")["intact"]
    finally:
        store.rebuild()


def test_thread_without_rows_is_a_violation(store):
    with store.roll_back(*THREAD_TABLES):
        store.send(otlp.encode_traces(otlp.build_tool_span(thread="hidden")))
    store.assert_detected("hidden", "derived")
    store.rebuild()
    assert store.http.post("/api/v1/ledger/verify", json={"thread_id": "unknown"}).status_code == 404
    assert store.export_evidence("unknown").status_code == 404


@pytest.mark.parametrize("target", ["control", "nonexistent"])
def test_row_moved_to_another_thread_is_detected(store, target):
    thread_id = f"moved-to-{target}"
    store.send(otlp.encode_traces(root := otlp.build_agent_span(thread=thread_id)))
    since = time.time()
    with store.roll_back(*THREAD_TABLES):
        store.send(otlp.encode_traces(otlp.build_tool_span("moved", parent=root)))
        opened = "(SELECT opened FROM threads FINAL WHERE thread_id = 'control') AS opened"
        row = (
            f"SELECT * REPLACE ('{target}' AS thread_id, {opened}) FROM (SELECT * FROM spans FINAL WHERE tool = 'moved'"
        )
        store.execute(f"INSERT INTO spans_snapshot {row} AND thread_id = '{thread_id}')")
    store.assert_detected(thread_id, "derived")
    assert "derived" in store.verify(since=since)["problem_counts"]
    store.rebuild()


def test_shared_trace_and_event_without_thread_are_intact(store):
    since, root = time.time(), otlp.build_span()
    inner = otlp.build_tool_span(parent=(left := otlp.build_agent_span(parent=root, thread="left")), thread="inner")
    store.send(otlp.encode_traces(root, left, inner, otlp.build_agent_span(parent=root, thread="right")))
    store.send(otlp.encode_logs(otlp.build_log("in no thread")), "logs")
    for scope in ({"thread_id": "left"}, {"thread_id": "right"}, {"thread_id": root.trace_id.hex()}, {"since": since}):
        assert store.verify(**scope)["problems"] == []
    with zipfile.ZipFile(io.BytesIO(store.export_evidence("right").content)) as archive:
        assert inner.span_id.hex().encode() not in archive.read("records.jsonl")


@pytest.mark.parametrize(
    ("kind", "mutation"),
    [("removed", "DELETE"), ("changed", "UPDATE envelope = replace(envelope, 'victim', 'another')")],
)
def test_record_tampered_before_rebuild_is_detected(store, kind, mutation):
    thread_id = f"victim-{kind}"
    store.send(otlp.encode_traces(*(otlp.build_tool_span(name, thread=thread_id) for name in ("first", kind, "last"))))
    where = f"name = 'execute_tool {kind}'"
    store.execute(f"CREATE TABLE original_{kind} ENGINE = Memory AS SELECT * FROM records WHERE {where}")
    store.execute(f"ALTER TABLE records {mutation} WHERE {where}")
    try:
        store.rebuild()
        store.assert_detected(thread_id, kind)
    finally:
        store.execute(f"ALTER TABLE records DELETE WHERE {where}")
        store.execute(f"INSERT INTO records SELECT * FROM original_{kind}")
        store.rebuild()
    assert store.verify()["problems"] == []
