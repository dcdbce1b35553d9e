"""An in-process store with a controllable clock, for tests of erasure, holds and retention."""

import contextlib
import json
import time
from unittest import mock

from tests.support import otlp
from tests.support.application import ingest
from threadledger.common.settings import Settings
from threadledger.governance.erasure.legal_holds import HoldRequest
from threadledger.governance.erasure.retention import parse_periods
from threadledger.governance.erasure.retention_clock import RetentionClock, RetentionCutoff
from threadledger.governance.erasure.service import ErasureRequest
from threadledger.runtime.application import Application
from threadledger.runtime.wiring.erasure import build_retention
from threadledger.storage.queries import deletions as deletion_queries

SECOND_NS = 10**9
ACTOR = {"actor": "admin", "credential": "test"}


def build_chat(text, user=None, history=(), attributes=None, **options):
    """Return a model call that has just ended. `history` has (role, text) pairs."""
    messages = [
        {"role": role, "parts": [{"type": "text", "content": part}]} for role, part in (*history, ("user", text))
    ]
    attributes = {
        "gen_ai.input.messages": json.dumps(messages),
        **({"user.id": user} if user else {}),
        **(attributes or {}),
    }
    return otlp.build_chat_span(attributes, **{"start": time.time_ns() - 10**6, "seconds": 0.001} | options)


class ErasureStore:
    def __init__(self, data_directory):
        self.data_directory, self.tenant, self.clock_offset_ns = data_directory, "default", 0

    def start(self):
        self.app = Application(Settings(data_dir=self.data_directory), is_serving=False)
        self.app.start()
        self.core, self.erasure = self.app.core, self.app.erasure
        self.service = self.erasure.deletion.service

    def restart(self):
        self.app.stop()
        self.start()

    def step_clock(self, seconds):
        self.clock_offset_ns += seconds * SECOND_NS

    def send(self, *spans, **options):
        ingest(self.app, otlp.encode_traces(*spans, **options), tenant=self.tenant)

    def send_logs(self, *logs):
        ingest(self.app, otlp.encode_logs(*logs), "logs", self.tenant)

    def sweep(self):
        with self.core.maintenance_lock:
            self.core.pipeline.drain()
            self.erasure.sweep_records()

    def erase(self, **subject):
        return self.service.erase_subject(self.tenant, ErasureRequest(dry_run=False, **subject), ACTOR)

    def place_hold(self, **subject):
        return self.service.place_hold(self.tenant, HoldRequest(reason="case", **subject), ACTOR)

    def release_hold(self, hold_id):
        self.service.release_hold(self.tenant, hold_id, ACTOR)

    def expire(self, target, age_seconds):
        """Run retention once. `target` is "content" or "records". The stepped clock is assumed to be correct."""
        self.sweep()
        days, sealer = age_seconds / 86_400, self.app.sealing.sealer
        days_by_target = parse_periods(days, None) if target == "content" else parse_periods(None, days)
        sealer.seal()
        cutoff = RetentionCutoff(time.time_ns() - int(age_seconds * SECOND_NS), dict(self.core.pipeline.end_offsets))
        clock = mock.create_autospec(RetentionClock, instance=True, **{"compute_cutoff.return_value": cutoff})
        build_retention(self.core, sealer, self.erasure, clock, days_by_target).run_once()

    def find_texts(self, *texts):
        """Sweep, and return those of `texts` that a stored record contains."""
        self.sweep()
        sql = f"SELECT hex(concat(envelope, content, personal)) FROM records WHERE tenant = '{self.tenant}'"
        stored = bytes.fromhex("".join(self.core.client.query_frame(sql).to_series()))
        return {text for text in texts if text.encode() in stored}


@contextlib.contextmanager
def open_erasure_store(data_directory, monkeypatch):
    store, real_time_ns = ErasureStore(data_directory), time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real_time_ns() + store.clock_offset_ns)
    # These tests read tables, not files.
    monkeypatch.setattr(deletion_queries, "wait_for_part_cleanup", lambda *_: None)
    store.start()
    try:
        yield store
    finally:
        store.app.stop()
