"""Which records an erasure selects and a hold covers."""

import json
import os
import time

import pytest

from tests.support import otlp
from tests.support.erasure_store import ACTOR, SECOND_NS, build_chat, open_erasure_store
from threadledger.processors.derivation import volumes
from threadledger.records.attested.erasure import Erasure, UserErasure
from threadledger.records.record import Kind
from threadledger.storage.queries import derived_rows, export


@pytest.fixture(scope="module")
def shared_store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, open_erasure_store(tmp_path_factory.mktemp("data"), patch) as store:
        yield store


@pytest.fixture
def store(shared_store):
    shared_store.tenant = os.urandom(4).hex()
    return shared_store


def test_shared_thread_loses_turns_and_quotations(store):
    secret, system = 'I live at "Rue Zoë"\nin Lyon', [("system", "You are the helpful assistant of a shop.")]
    history = [*system, ("user", secret), ("assistant", "Noted."), ("user", "yes"), ("assistant", "Done.")]
    store.send(build_chat(secret, "alice", system, thread="t"), build_chat("yes", "alice", history[:3], thread="t"))
    quoting_span = build_chat("bob-quotes", "bob", history, thread="t")
    checkpoint = otlp.build_log(
        "state", {"gen_ai.conversation.id": "t", "values": json.dumps([json.dumps(secret), "log-quotes"])}
    )
    store.send(
        quoting_span,
        build_chat(f"System: be kind\nUser: {secret}\nAssistant: Noted.\nUser: flat-quotes", "bob", thread="t"),
        build_chat("carol-own", "carol", [*system, *history[3:]], thread="t"),
        build_chat("anonymous-own", None, system, thread="t"),
    )
    store.send_logs(checkpoint)
    receipt = store.erase(user="alice")
    assert (receipt.records_by_reason, receipt.shared_threads) == ({"own_turn": 2, "quotation": 3}, ["t"])
    assert store.erasure.index.load_removals(store.tenant)[-1].records == receipt.records == 5
    store.send(quoting_span)
    store.send_logs(checkpoint)
    expected = {"carol-own", "anonymous-own", "bob"}
    assert store.find_texts("Lyon", "alice", "bob-quotes", "flat-quotes", "log-quotes", *expected) == expected


def test_hold_follows_rethreaded_records(store):
    root = otlp.build_span("POST", {"session.id": "web"})
    call = build_chat("named", "u", thread="conv", parent=root)
    store.send(call, build_chat("child", parent=call), build_chat("sibling", parent=root))
    hold = store.place_hold(thread_id="conv")
    assert hold.records == 3
    store.send(root)
    store.send(build_chat("never-held", parent=root))
    assert store.erase(user="u").held_threads == {"web": hold.id}
    assert store.find_texts("named", "child", "sibling", "never-held") == {"named", "child", "sibling"}
    store.release_hold(hold.id)
    assert store.find_texts("named", "child", "sibling") == set()


def test_reused_response_id_selects_no_later_log(store):
    response = {"gen_ai.response.id": "chatcmpl-7"}
    store.send(build_chat("old", attributes=response, thread="old"))
    store.erase(thread_id="old")
    store.send_logs(
        otlp.build_log("details", response | {"text": "with-span"}, span=otlp.build_span()),
        otlp.build_log("details", response | {"text": "without-span"}),
        otlp.build_log("gen_ai.evaluation.result", response | {"gen_ai.evaluation.explanation": "evaluation-text"}),
    )
    assert store.find_texts("with-span", "without-span", "evaluation-text") == {"with-span", "without-span"}


@pytest.mark.parametrize("skew_seconds", [-120, 120])
def test_cutoff_with_skewed_sender_clock(store, skew_seconds):
    def build_turn(text):
        return build_chat(text, "u", thread="t", start=time.time_ns() + skew_seconds * SECOND_NS)

    store.send(build_turn("old-turn"))
    in_flight = build_turn("in-flight")
    store.step_clock(20)
    store.erase(user="u")
    store.step_clock(20)
    store.send(in_flight, build_turn("new-turn"))
    assert store.find_texts("old-turn", "in-flight", "new-turn") == {"new-turn"}


def test_future_dated_record_does_not_widen_erasure(store):
    future_log = otlp.build_log(
        "app", {"gen_ai.conversation.id": "t"}, body="future", time_unix_nano=time.time_ns() + 10**16
    )
    store.send(build_chat("old-turn", thread="t"))
    store.send_logs(future_log)
    store.erase(thread_id="t")
    store.step_clock(600)
    store.send(build_chat("new-turn", thread="t"))
    store.send_logs(future_log)
    assert store.find_texts("future", "new-turn") == {"new-turn"}


def test_expired_naming_record_still_links_user(store):
    root = otlp.build_span()
    store.send(otlp.build_span("auth", {"user.id": "alice"}, parent=root), build_chat("first", "bob", thread="b"))
    store.step_clock(7200)
    store.send(build_chat("in-trace", thread="job", parent=root), build_chat("in-thread", thread="b"))
    store.expire("records", 3600)
    assert store.find_texts("alice", "bob", "in-trace", "in-thread") == {"in-trace", "in-thread"}
    assert store.place_hold(user="bob").records == 1
    assert store.erase(user="alice").threads == ["job"]
    store.expire("content", 0)
    assert store.find_texts("in-trace", "in-thread") == {"in-thread"}


def test_user_erasure_covers_split_trace(store, monkeypatch):
    monkeypatch.setattr(volumes, "MAX_THREAD_RECORDS", 40)
    monkeypatch.setattr(volumes, "VOLUME_RECORDS", 10)
    root = otlp.build_span()
    store.send(otlp.build_span("auth", {"user.id": "u"}, parent=root))
    store.send(*(build_chat("private-text", thread=f"job-{index}", parent=root) for index in range(60)))
    store.sweep()
    assert derived_rows.count_rows(store.core.client, "spans", f"tenant = '{store.tenant}' AND volume > 0")
    assert store.erase(user="u").records == 61
    assert store.find_texts("private-text") == set()


def test_format_1_user_erasure_covers_late_records(store):
    late_spans = [build_chat("names-user", "u", thread="other"), build_chat("names-thread", thread="t")]
    fields = {"tenant": store.tenant, **ACTOR, "erasure_id": "e1", "reason": "", "before_ns": time.time_ns()}
    digests = store.erasure.selector.compute_user_digests(store.tenant, "u")
    executor = store.erasure.deletion.executor
    with store.core.maintenance_lock:
        executor.append_record(UserErasure(**fields, user_digests=digests))
        executor.append_record(
            Erasure(**fields, thread_id="t", removes=["content", "personal"], records={}, spans={}, response_ids=[])
        )
    store.step_clock(5)
    store.send(*late_spans, build_chat("new-turn", "u", thread="t"))
    assert store.find_texts("names-user", "names-thread", "new-turn") == {"new-turn"}


def test_export_keeps_usage_of_erased_content(store):
    usage = {"langfuse.observation.type": "generation", "langfuse.observation.usage_details": '{"input": 7}'}
    store.send(otlp.build_span("call", usage, thread="t"))
    store.erase(thread_id="t")
    [[record]] = export.ExportReader(store.core.client, store.tenant, [Kind.SPAN]).iterate_batches()
    assert record.attributes["gen_ai.usage.input_tokens"] == 7


@pytest.mark.parametrize(("clock", "expected"), [("slow", {"new-turn"}), ("backlog", set())])
def test_peer_records_confirm_only_stable_offset(store, clock, expected):
    def send_turn(text, user):
        start = (time.time_ns() if clock == "slow" else frozen_ns) - 3605 * SECOND_NS
        store.send(build_chat(text, user, thread=user, start=start), resource={"service.name": "second-host"})

    frozen_ns = time.time_ns()
    store.send(build_chat("old-turn", "u", thread="u"))
    for _ in range(2):
        send_turn("bystander", "other")
        store.step_clock(40)
    store.erase(user="u")
    store.step_clock(20)
    send_turn("new-turn", "u")
    assert store.find_texts("old-turn", "new-turn") == expected


def test_unset_sender_clock_keeps_new_turn(store):
    store.send(build_chat("old-turn", "u", thread="t"))
    store.erase(user="u")
    store.send(build_chat("in-flight", "u", thread="t", start=900 * SECOND_NS))
    store.step_clock(120)
    store.send(build_chat("new-turn", "u", thread="t", start=1020 * SECOND_NS))
    assert store.find_texts("old-turn", "in-flight", "new-turn") == {"new-turn"}


PRIVATE_TEXT = "my diagnosis is chronic zorbitis and I take forty milligrams every single day"
TEMPLATE = "You help colleagues plan their week.\n{}\nAnswer the last speaker briefly and in their own language."


@pytest.mark.parametrize(
    ("template", "subject_text", "quoting_text"),
    [
        (TEMPLATE, f"Carol: carol-first\nAlice: {PRIVATE_TEXT}", f"Alice: {PRIVATE_TEXT}\nBob: what about lunch"),
        ("{}", f"{PRIVATE_TEXT}. Also book room five for Monday.", f"> {PRIVATE_TEXT}\nsorry to hear"),
    ],
    ids=["speaker-labels", "block-quote"],
)
def test_quotation_in_another_users_message(store, template, subject_text, quoting_text):
    turns = [("Carol: carol-first", "carol"), (subject_text, "alice"), (quoting_text, "bob"), ("carol-last", "carol")]
    for text, user in turns:
        store.send(build_chat(template.format(text), user, thread="t"))
    store.erase(user="alice")
    assert store.find_texts("zorbitis", "carol-first", "carol-last") == {"carol-first", "carol-last"}


def test_template_text_is_not_quotation(store):
    for text, user in [(PRIVATE_TEXT, "alice"), ("bob-own lunch today", "bob")]:
        store.send(build_chat(TEMPLATE.format(text), user, thread="t"))
    store.erase(user="alice")
    assert store.find_texts("zorbitis", "bob-own") == {"bob-own"}
