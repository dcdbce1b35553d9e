"""One wrong wall clock never brings an expiry forward."""

import time

import pytest

from tests.support import otlp
from tests.support.application import ingest
from tests.support.erasure_store import build_chat
from threadledger.common.settings import Settings
from threadledger.common.timestamps import ns_to_datetime
from threadledger.errors import BadInput, ConflictError
from threadledger.governance.erasure.retention_clock import DAY_NS, RetentionClock
from threadledger.runtime.application import Application
from threadledger.runtime.wiring.erasure import build_retention
from threadledger.storage.queries import deletions as deletion_queries


class RetainingStore:
    def __init__(self, data_directory):
        self.data_directory, self.wall_days, self.monotonic_days, self.app = data_directory, 0, 0, None

    def restart(self, confirm_date=None):
        if self.app:
            self.app.stop()
        self.app = Application(Settings(data_dir=self.data_directory), is_serving=False)
        self.app.start()
        self.core, self.sealer = self.app.core, self.app.sealing.sealer
        self.clock = RetentionClock(self.data_directory, confirm_date)
        self.retention = build_retention(self.core, self.sealer, self.app.erasure, self.clock, {"content": 30})

    def send_call(self):
        ingest(self.app, otlp.encode_traces(build_chat("text")))

    def run_retention(self, elapsed_days=0):
        """Return the number of records that still have content."""
        self.wall_days += elapsed_days
        self.monotonic_days += elapsed_days
        self.core.pipeline.drain()
        self.sealer.seal()
        self.retention.run_once()
        return self.core.client.query_frame(
            "SELECT count() FROM records WHERE name LIKE 'chat%' AND content_salt != ''"
        ).item()


@pytest.fixture
def store(tmp_path, monkeypatch):
    store, time_ns, monotonic_ns = RetainingStore(tmp_path / "data"), time.time_ns, time.monotonic_ns
    monkeypatch.setattr(time, "time_ns", lambda: time_ns() + int(store.wall_days * DAY_NS))
    monkeypatch.setattr(time, "monotonic_ns", lambda: monotonic_ns() + int(store.monotonic_days * DAY_NS))
    monkeypatch.setattr(deletion_queries, "wait_for_part_cleanup", lambda *_: None)
    store.restart()
    store.send_call()
    assert store.run_retention() == 1
    yield store
    store.app.stop()


def test_forward_step(store):
    store.wall_days += 365
    assert store.run_retention(1) == 1
    with pytest.raises(ConflictError, match=r"364\.9 days ahead"):
        store.clock.run_once()
    store.restart()
    assert store.run_retention() == 1
    store.wall_days -= 365
    store.clock.run_once()
    assert [store.run_retention(28), store.run_retention(2)] == [1, 0]


def test_long_gap_needs_confirmation(store):
    stale_date = str(ns_to_datetime(time.time_ns()).date())
    store.wall_days += 40
    store.restart(confirm_date=stale_date)
    assert store.run_retention() == 1
    with pytest.raises(ConflictError, match="--confirm-date"):
        store.clock.run_once()
    store.restart(confirm_date=str(ns_to_datetime(time.time_ns()).date()))
    assert store.run_retention() == 0
    store.clock.run_once()
    with pytest.raises(BadInput, match="YYYY-MM-DD"):
        store.restart(confirm_date="today")


def test_short_gap_counts_as_downtime(store):
    assert store.run_retention(29.5) == 1
    store.wall_days += 0.9
    store.restart()
    assert store.run_retention() == 0


def test_backdated_record_keeps_its_period(store):
    assert store.run_retention(10) == 1
    store.wall_days -= 365
    store.send_call()
    store.wall_days += 365
    assert [store.run_retention(days) for days in (0, 21, 10)] == [2, 1, 0]
