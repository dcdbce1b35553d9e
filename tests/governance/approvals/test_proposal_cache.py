"""An in-process gate, whose results must not depend on what its cache contains."""

import itertools
import random

import pytest

from tests.support.application import open_application
from tests.support.gate import POLICY, build_refund
from tests.support.server import wait_until
from threadledger.errors import ThreadledgerError, UnavailableError
from threadledger.governance.approvals import proposal_cache
from threadledger.governance.approvals.models import Action, DecisionRequest, OutcomeRequest, ProposalRequest, State
from threadledger.governance.auth.identity import LOCAL_OPERATOR, Identity, Permission
from threadledger.processors.derivation.proposal_state import get_effective_state
from threadledger.runtime.wiring.approvals import build_local_gate
from threadledger.storage.schema.state_sql import build_effective_state_sql
from threadledger.storage.schema.views import content, totals

REVIEWERS = [Identity("default", name, frozenset({"finance"}), frozenset({Permission.APPROVE})) for name in "abc"]


@pytest.fixture(scope="module")
def application(tmp_path_factory):
    with open_application(tmp_path_factory.mktemp("proposal_cache")) as app:
        app.active_policy.activate(POLICY, {"actor": "test"})
        yield app


def start_gate(application):
    gate = build_local_gate(application.core, application.active_policy)
    gate.start()
    return gate


def propose_refund(gate, amount, call_id):
    return gate.create_proposal(LOCAL_OPERATOR, ProposalRequest(**build_refund(amount), call_id=call_id))


def test_random_history_reloads_and_grants_once(application):
    gate, rng = start_gate(application), random.Random(7)
    proposal_ids = [propose_refund(gate, rng.choice([5, 600, 9000, 9000]), f"c{index}").id for index in range(12)]
    grants = []
    for _ in range(150):
        proposal = gate.get_proposal(LOCAL_OPERATOR, rng.choice(proposal_ids))
        step = rng.choices(["approve", "edit", "reject", "claim", "report"], [8, 3, 0.3, 4, 1])[0]
        try:
            if step == "claim":
                if gate.claim_proposal(
                    LOCAL_OPERATOR, proposal.id, Action(tool="refund", arguments=proposal.arguments)
                ).granted:
                    grants.append(proposal)
            elif step == "report":
                gate.report_outcome(LOCAL_OPERATOR, proposal.id, OutcomeRequest(outcome="committed"))
            else:
                edit = {"arguments": {"amount": rng.choice([7, 700, 7000, 8000])}} if step == "edit" else {}
                gate.record_decision(
                    rng.choice(REVIEWERS), proposal.id, DecisionRequest(decision=step, digest=proposal.digest, **edit)
                )
        except ThreadledgerError:
            assert gate.get_proposal(LOCAL_OPERATOR, proposal.id) == proposal

    assert len({proposal.id for proposal in grants}) == len(grants) > 3
    for proposal in grants:
        amount, voters = (
            proposal.arguments["amount"],
            {vote.actor for vote in proposal.decisions if vote.digest == proposal.digest},
        )
        assert len(voters) >= (amount > 500) + (amount > 5000)
    cached, reloaded_gate = (
        [gate.get_proposal(LOCAL_OPERATOR, proposal_id) for proposal_id in proposal_ids],
        start_gate(application),
    )
    assert [reloaded_gate.get_proposal(LOCAL_OPERATOR, proposal_id) for proposal_id in proposal_ids] == cached
    assert reloaded_gate.list_pending_proposals() == gate.list_pending_proposals()
    for state in State:
        listed_ids = {proposal.id for proposal in reloaded_gate.list_proposals(LOCAL_OPERATOR, state=state).items}
        assert listed_ids & set(proposal_ids) == {proposal.id for proposal in cached if proposal.state == state}


def test_evicted_proposal_is_claimed_once(application, monkeypatch):
    monkeypatch.setattr(proposal_cache, "MAX_RECENT_BYTES", 0)
    monkeypatch.setattr(proposal_cache, "MAX_CACHED_CALLS", 2)
    gate = start_gate(application)
    first = propose_refund(gate, 600, "old")
    gate.record_decision(REVIEWERS[0], first.id, DecisionRequest(decision="approve", digest=first.digest))
    assert [gate.claim_proposal(LOCAL_OPERATOR, first.id, Action(**build_refund(600))).granted for _ in range(2)] == [
        True,
        False,
    ]
    for index in range(3):
        propose_refund(gate, 5, f"new{index}")
    duplicate = propose_refund(gate, 600, "old")
    assert (duplicate.id, duplicate.state) == (first.id, State.CLAIMED)


def test_pending_limit_excludes_allowed_actions(application, monkeypatch):
    gate = start_gate(application)
    propose_refund(gate, 600, "fills")
    monkeypatch.setattr(proposal_cache, "MAX_PENDING_BYTES_PER_TENANT", 1)
    with pytest.raises(UnavailableError, match="pending"):
        propose_refund(gate, 600, "one more")
    assert propose_refund(gate, 5, "allowed").state == State.ALLOWED


def test_void_approvals_requires_new_votes(application):
    gate = start_gate(application)
    approved, allowed, claimed = (propose_refund(gate, amount, f"restored{amount}") for amount in (600, 5, 6))
    vote = DecisionRequest(decision="approve", digest=approved.digest)
    gate.record_decision(REVIEWERS[0], approved.id, vote)
    gate.claim_proposal(LOCAL_OPERATOR, claimed.id, Action(**build_refund(6)))
    assert gate.void_approvals(LOCAL_OPERATOR) >= 2

    gate = start_gate(application)
    states = [gate.get_proposal(LOCAL_OPERATOR, proposal.id).state for proposal in (approved, allowed, claimed)]
    assert states == [State.PENDING, State.PENDING, State.CLAIMED]
    assert {approved.id, allowed.id} <= {proposal.id for proposal in gate.list_pending_proposals()}
    assert not gate.claim_proposal(LOCAL_OPERATOR, approved.id, Action(**build_refund(600))).granted
    assert [decision.counts for decision in gate.record_decision(REVIEWERS[0], approved.id, vote).decisions] == [
        False,
        True,
    ]
    assert gate.claim_proposal(LOCAL_OPERATOR, approved.id, Action(**build_refund(600))).granted


def test_sql_views_agree_with_the_state_function(application):
    for state, expires_ns in itertools.product(State, (0, 4, 5, 6)):
        sql = build_effective_state_sql(f"'{state}'", str(expires_ns), "5")
        assert application.core.client.query_frame(f"SELECT {sql}").item() == get_effective_state(state, expires_ns, 5)
    gate = start_gate(application)
    rejected = propose_refund(gate, 9000, "view")
    expired = gate.create_proposal(LOCAL_OPERATOR, ProposalRequest(tool="flash_sale"))
    for reviewer, decision in zip(REVIEWERS, ("approve", "reject"), strict=False):
        gate.record_decision(
            reviewer, rejected.id, DecisionRequest(decision=decision, digest=rejected.digest, comment=decision)
        )
    wait_until(lambda: gate.get_proposal(LOCAL_OPERATOR, expired.id).state == State.EXPIRED)
    application.core.pipeline.drain()

    def query_view(view, column, proposal):
        source = view.replace("{database}.", "")
        return application.core.client.query_rows(
            f"SELECT {column} AS value FROM ({source}) WHERE thread_id = '{proposal.id}'"
        )[0]["value"]

    assert query_view(totals.VIEWS["threads"], "state", expired) == "finished"
    assert query_view(totals.VIEWS["approvals"], "state", expired) == "expired"
    votes = "arrayMap(vote -> concat(vote.name, ' ', vote.comment), decisions)"
    assert query_view(content.VIEWS["approvals"], votes, rejected) == ["a approve", "b reject"]
