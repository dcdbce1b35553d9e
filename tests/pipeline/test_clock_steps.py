"""A step of the server's clock changes neither the order of records nor the policy that governs them."""

import random
import shutil
import time

import polars as pl
import pytest

from tests.support import otlp
from tests.support.application import ingest, open_application, read_column_by_thread
from threadledger.common.timestamps import DAY_NS, HOUR_NS, MAX_TIMESTAMP_NS
from threadledger.pipeline.materializer.consistency_check import ConsistencyChecker
from threadledger.processors.derivation import events
from threadledger.processors.derivation.derive import EMPTY_FIELDS, SPAN_FIELD_COLUMNS, concat_frames
from threadledger.processors.derivation.record_order import LogOrder, sort_records
from threadledger.processors.derivation.schema import conform_frame
from threadledger.records.attested.approvals import ClaimAttempted, ProposalCreated
from threadledger.records.attested.config import PolicyVersion, PricesVersion
from threadledger.records.attested.log import LogLinked, StoreRestored
from threadledger.records.record import Record
from threadledger.storage.local.webhook_outbox import OutboxMessage, WebhookOutbox
from threadledger.storage.queries import audit_log, derived_rows, proposals

read_real_time_ns = time.time_ns
YEAR_NS = 365 * DAY_NS


@pytest.fixture
def set_clock_offset(monkeypatch):
    return lambda offset_ns: monkeypatch.setattr(time, "time_ns", lambda: read_real_time_ns() + offset_ns)


def activate_policy(app, name):
    app.active_policy.activate(f"name: {name}\n", {"actor": "test"})


def record_prices(app, price):
    text = f"models: [{{model: gpt-4o, input: {price}, output: {price}}}]"
    app.core.audit_log.append(PricesVersion(text=text, version=str(price)))


def append_gate_record(app, record_type, proposal_id):
    record = Record(tenant="default", attributes={"proposal_id": proposal_id, "state": "allowed"})
    app.core.audit_log.append(record_type.from_record(record))


def read_policy_names(app):
    versions = read_column_by_thread(app, "spans", "policy_version")
    return {
        thread: app.core.materializer.config.policies.get_policy(version).document.name
        for thread, version in versions.items()
    }


def send_version(app, span, input_tokens):
    ids = {"trace_id": span.trace_id, "span_id": span.span_id, "start": span.start_time_unix_nano}
    ingest(app, otlp.encode_traces(otlp.build_chat_span(thread="resent", tokens=(input_tokens, 1), **ids)))


@pytest.mark.parametrize("new_log", [False, True], ids=["same_log", "new_log"])
def test_backward_step_keeps_order(tmp_path, set_clock_offset, new_log):
    span = otlp.build_chat_span()
    with open_application(tmp_path) as app:
        activate_policy(app, "old")
        record_prices(app, 1)
        send_version(app, span, 1000)
    if new_log:
        shutil.rmtree(tmp_path / "spool")
    set_clock_offset(-HOUR_NS)
    with open_application(tmp_path) as app:
        activate_policy(app, "new")
        record_prices(app, 100)
        send_version(app, span, 5)
        ingest(
            app,
            otlp.encode_traces(
                otlp.build_chat_span(thread="same_clock"),
                otlp.build_chat_span(thread="true", start=read_real_time_ns()),
            ),
        )
    set_clock_offset(0)
    with open_application(tmp_path) as app:
        assert len(app.core.audit_log.query(LogLinked)) == new_log
        assert app.active_policy.current.document.name == "new"
        assert read_policy_names(app) == {"resent": "old", "same_clock": "new", "true": "new"}
        assert read_column_by_thread(app, "threads", "input_tokens")["resent"] == 1000
        assert float(read_column_by_thread(app, "threads", "cost_usd")["true"]) == 0.11
        assert list(ConsistencyChecker(app.core.materializer).find_differences()) == []

        audit_records, cursor = [], MAX_TIMESTAMP_NS
        while page := audit_log.list_entries(app.core.client, "default", True, cursor, 1):
            [(cursor, record)] = page
            audit_records.append(record)
        assert [record.attributes["version"] for record in audit_records if record.name == PricesVersion.NAME] == [
            "100",
            "1",
        ]


def test_corrected_forward_step_is_harmless(tmp_path, set_clock_offset):
    with open_application(tmp_path) as app:
        activate_policy(app, "first")
        ingest(app, otlp.encode_traces(otlp.build_chat_span(thread="before")))
        set_clock_offset(YEAR_NS)
        activate_policy(app, "second")
        ingest(app, otlp.encode_traces(otlp.build_chat_span(thread="during")))
        app.core.pipeline.drain()
        set_clock_offset(0)
        ingest(app, otlp.encode_traces(otlp.build_chat_span(thread="corrected")))
        late_span = otlp.build_chat_span(thread="late")
        activate_policy(app, "third")
        ingest(app, otlp.encode_traces(otlp.build_chat_span(thread="after"), late_span))
        assert read_policy_names(app) == {
            "before": "first",
            "during": "second",
            "corrected": "second",
            "late": "second",
            "after": "third",
        }
        assert app.core.audit_log.query(PolicyVersion)[-1].stored.received <= read_real_time_ns()
        assert list(ConsistencyChecker(app.core.materializer).find_differences()) == []


def test_row_versions_increase_across_restart(tmp_path, set_clock_offset):
    with open_application(tmp_path) as app:
        ingest(app, otlp.encode_traces(otlp.build_chat_span(thread="thread")))
        app.core.pipeline.drain()
        set_clock_offset(YEAR_NS)
        app.core.materializer.rederive_threads([("default", "thread")])
        last_version = app.core.materializer.writer.version
    set_clock_offset(0)
    with open_application(tmp_path) as app:
        ingest(app, otlp.encode_traces(otlp.build_chat_span(thread="thread")))
        assert read_column_by_thread(app, "threads", "spans") == {"thread": 2}
        assert derived_rows.get_max_version(app.core.client) > last_version

        proposal_id = f"{time.time_ns() // 10**6:012x}" + "0" * 20
        append_gate_record(app, ProposalCreated, proposal_id)
        set_clock_offset(-YEAR_NS)
        append_gate_record(app, ClaimAttempted, proposal_id)
        app.core.pipeline.flush()
        names = [record.name for record in proposals.load_proposal_records(app.core.client, [proposal_id])]
        assert names == [ProposalCreated.NAME, ClaimAttempted.NAME]


@pytest.mark.parametrize("seed", range(10))
def test_first_version_is_independent_of_batching(seed):
    rng = random.Random(seed)
    versions = {log_id: [(log_id, seq, rng.randrange(1000)) for seq in range(3)] for log_id in "abc"}
    expected = min((log_versions[0] for log_versions in versions.values()), key=lambda row: (row[2], row[0]))
    spans, resends = EMPTY_FIELDS.spans, EMPTY_FIELDS.events
    for log_id in rng.sample("aaabbbccc", 9):
        row = pl.DataFrame([versions[log_id].pop(0)], ["log_id", "seq", "received"], orient="row")
        spans, resends, _ = events.collapse_resends(
            concat_frames([spans, conform_frame(row, SPAN_FIELD_COLUMNS)]), resends
        )
    assert spans.select("log_id", "seq", "received").rows() == [expected]
    assert resends.height == 8


@pytest.mark.parametrize("seed", range(10))
def test_linked_logs_sort_in_causal_order(seed):
    rng, records = random.Random(seed), []
    for log_id in rng.choices("abc", k=6):
        seq = sum(record.log_id == log_id for record in records)
        times = LogOrder.from_records(records).compute_logical_times(
            [(record.log_id, record.seq, record.received) for record in records]
        )
        link = {"min_time_ns": max(times, default=0) + 1, "end_seqs": {}}
        records.append(Record(name=LogLinked.NAME, log_id=log_id, seq=seq, attributes=link))
        records += [Record(log_id=log_id, seq=seq + step, received=rng.randrange(1000)) for step in (1, 2, 3)]
    assert sort_records(rng.sample(records, len(records))) == records


def test_restore_record_orders_logs():
    origin = {"taken": "1970-01-01T00:00:10+00:00", "logs": {"old": 1}}
    records = [
        Record(name=PolicyVersion.NAME, log_id="old", seq=0, received=9 * 10**9),
        Record(name=StoreRestored.NAME, log_id="new", seq=0, received=1, attributes=origin),
        Record(name=PolicyVersion.NAME, log_id="new", seq=1, received=2),
    ]
    assert sort_records(reversed(records)) == records


def test_webhook_is_due_after_backward_step(tmp_path):
    outbox = WebhookOutbox(tmp_path / "outbox.sqlite")
    outbox.enqueue([OutboxMessage("before_step", "proposal", "default", "thread")], due_time=5000)
    outbox.enqueue([OutboxMessage("in_grace_period", "finding", "default", "thread")], due_time=1010)
    outbox.limit_due_times(1000, grace_seconds=10, max_backoff_seconds=300)
    assert [message.id for message in outbox.list_due_messages(1000, 10)] == ["before_step"]
    outbox.close()
