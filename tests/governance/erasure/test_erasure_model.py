"""Random interleavings of ingest, holds, erasures, retention, clock steps and restarts, compared with a model.

Set ERASURE_MODEL_SEEDS to run more seeds.
"""

import os
import random
import time
from dataclasses import dataclass, field

import pytest

from tests.support import otlp
from tests.support.erasure_store import ACTOR, SECOND_NS, build_chat, open_erasure_store
from threadledger.errors import ConflictError, NotFoundError
from threadledger.ledger.verification.report import VerificationScope
from threadledger.storage.queries import derived_rows

SEED_COUNT = int(os.environ.get("ERASURE_MODEL_SEEDS", "2"))
STEP_COUNT = 24
THREADS, USERS = ["t1", "t2", "t3"], ["ann", "ben", "cem"]
POLICY = "name: p\nrules:\n  - {name: refunds, tools: refund, effect: hold}\n"
OPERATION_WEIGHTS = {
    **{
        "send_turn": 6,
        "send_root": 2,
        "resend_turn": 2,
        "place_hold": 2,
        "release_hold": 2,
        "erase_subject": 4,
        "run_retention": 2,
    },
    **{"step_clock_back": 1, "restart_store": 0.5},
}


@dataclass
class Delivery:
    """One delivery of a turn's spans."""

    received: int
    has_content: bool = True
    has_user: bool = True


@dataclass
class Turn:
    text: str
    thread: str
    user: str
    root: object
    spans: list
    deliveries: list = field(default_factory=list)
    erased_by: set = field(default_factory=set)


class StateMachine:
    """Applies each operation to the store and to the model."""

    def __init__(self, store, seed):
        self.store, self.random = store, random.Random(seed)
        self.turns, self.holds, self.links, self.findings = [], {}, set(), set()

    def list_held_threads(self):
        user_threads = {
            (turn.user, turn.thread) for turn in self.turns if any(delivery.has_user for delivery in turn.deliveries)
        }
        subjects = set(self.holds.values())
        return subjects | {thread for user, thread in user_threads | self.links if user in subjects}

    def list_unheld_turns(self):
        held_threads = self.list_held_threads()
        return [turn for turn in self.turns if turn.thread not in held_threads]

    def choose_subject(self):
        subject = self.random.choice(THREADS + USERS)
        return subject, {"user" if subject in USERS else "thread_id": subject}

    def send_turn(self):
        text, thread, user = f"message {os.urandom(8).hex()}", self.random.choice(THREADS), self.random.choice(USERS)
        timing = {"start": time.time_ns() - 10**6, "seconds": 0.001}
        root = otlp.build_span("POST", {"session.id": f"web-{len(self.turns)}"}, **timing)
        call = build_chat(text, user, thread=thread, parent=root)
        tool = otlp.build_tool_span(
            "refund", {"gen_ai.tool.call.arguments": f'{{"note": "{text}"}}'}, parent=call, **timing
        )
        self.turns.append(Turn(text, thread, user, root, [call, tool], [Delivery(time.time_ns())]))
        self.store.send(call, tool)

    def send_root(self):
        if self.turns:
            self.store.send(self.random.choice(self.turns).root)

    def resend_turn(self):
        # Under a hold, a resend would name again a user whom the erasure of a thread has unlinked from it.
        if turns := [
            turn for turn in self.turns if turn.deliveries and not (self.holds and "thread_id" in turn.erased_by)
        ]:
            turn = self.random.choice(turns)
            turn.deliveries.append(Delivery(time.time_ns()))
            self.store.send(*turn.spans)

    def place_hold(self):
        subject, request = self.choose_subject()
        self.holds[self.store.place_hold(**request).id] = subject

    def release_hold(self):
        if self.holds:
            hold_id = self.random.choice(list(self.holds))
            del self.holds[hold_id]
            self.store.release_hold(hold_id)

    def erase_subject(self):
        subject, request = self.choose_subject()
        turns = [turn for turn in self.turns if turn.deliveries and subject in (turn.thread, turn.user)]
        if subject in self.list_held_threads():
            with pytest.raises(ConflictError):
                self.store.erase(**request)
            return
        try:
            self.store.erase(**request)
        except NotFoundError:
            assert not turns
        for turn in turns:
            turn.erased_by.update(request)
            if subject in USERS and any(delivery.has_user for delivery in turn.deliveries):
                self.links.add((turn.user, turn.thread))

    def run_retention(self):
        target, age_seconds = self.random.choice(["content", "records"]), self.random.randrange(1, 8) * 3600 + 1800
        cutoff = time.time_ns() - age_seconds * SECOND_NS
        self.store.expire(target, age_seconds)
        for turn in self.list_unheld_turns():
            for delivery in [delivery for delivery in turn.deliveries if delivery.received < cutoff]:
                delivery.has_content = False
                if target == "records":
                    turn.deliveries.remove(delivery)
                    self.links |= {(turn.user, turn.thread)} if delivery.has_user else set()

    def step_clock_back(self):
        self.store.step_clock(-3600 * self.random.randrange(2, 6))

    def restart_store(self):
        self.store.restart()

    def check_invariants(self, history):
        for turn in self.list_unheld_turns():
            for delivery in turn.deliveries if turn.erased_by else ():
                delivery.has_content = delivery.has_user = False
        expected = {turn.text for turn in self.turns if any(delivery.has_content for delivery in turn.deliveries)}
        assert self.store.find_texts(*(turn.text for turn in self.turns)) == expected, history
        findings = set(derived_rows.read_rows(self.store.core.client, "findings")["kind", "span_id"].iter_rows())
        assert self.findings <= findings, history
        self.findings = {finding for finding in findings if finding[0] != "incomplete_trace"}


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_store_matches_model(tmp_path, monkeypatch, seed):
    with open_erasure_store(tmp_path / "data", monkeypatch) as store:
        store.app.active_policy.activate(POLICY, ACTOR)
        machine = StateMachine(store, seed)
        operations = ["send_turn"] * 3 + machine.random.choices(
            list(OPERATION_WEIGHTS), list(OPERATION_WEIGHTS.values()), k=STEP_COUNT
        )
        for index, operation in enumerate(operations):
            store.step_clock(3600)
            getattr(machine, operation)()
            machine.check_invariants(operations[: index + 1])
        assert machine.findings
        report = store.app.ledger.verifier.verify(VerificationScope(store.tenant, includes_all_tenants=True))
        assert report.intact, report.problems
