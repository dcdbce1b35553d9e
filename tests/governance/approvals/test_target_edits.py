"""An edit that could select another target is refused before it is recorded."""

import functools
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadledger_sdk.gate import Gate
from threadledger_sdk.gate.parameters import find_used_parameters

from tests.support.gate import build_forecast, wait_for_pending_proposals

ROW_IDS = {"emea": 17, "apac": 18}
ARGUMENTS = {"region": "emea", "memo": "draft", "amount": 1_880_000}


def run_guard(gate, target=lambda region, **_: f"row/{ROW_IDS[region]}", live=lambda **_: 1):
    @gate.guard(target=target, live=live, after="amount")
    def set_forecast(region, memo, amount):
        return {"region": region, "memo": memo, "amount": amount}

    return set_forecast(**ARGUMENTS)


def run_block(gate, **options):
    values = {"target": "row/17", "before": 1, "after": ARGUMENTS["amount"], "after_argument": "amount"}
    with gate.write("set_forecast", ARGUMENTS, **values, **options) as write:
        write.claim(1)
        return write.arguments


@pytest.mark.parametrize(
    ("run_write", "options", "fixed_names"),
    [
        (run_guard, {}, ["region"]),
        (run_guard, {"target": "row/17", "live": lambda region, memo, amount: ROW_IDS[region]}, ["region"]),
        (run_guard, {"target": lambda **arguments: f"row/{ROW_IDS[arguments['region']]}"}, ["region", "memo"]),
        (run_guard, {"target": lambda region, amount, **_: f"{region}/{amount % 7}"}, ["region", "amount"]),
        (run_block, {}, ["region", "memo"]),
        (run_block, {"target_arguments": ["region"]}, ["region"]),
    ],
)
def test_sdk_write_runs_every_accepted_edit(deployment, run_write, options, fixed_names):
    thread_id, edits = uuid.uuid4().hex, {"region": "apac", "memo": "final", "amount": 1_500_000}
    gate = Gate(deployment.server.url, deployment.agent.secret, thread_id=thread_id, timeout=60)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(run_write, gate, **options)
        [proposal] = wait_for_pending_proposals(deployment, thread_id)
        for name in fixed_names:
            refusal = deployment.ada.decide(proposal, "edit", 400, arguments=ARGUMENTS | {name: edits[name]})
            assert f"{name} selects the target" in refusal["detail"]
        assert (
            "add or remove" in deployment.ada.decide(proposal, "edit", 400, arguments=ARGUMENTS | {"row": 18})["detail"]
        )
        expected = edits | {name: ARGUMENTS[name] for name in fixed_names}
        deployment.ada.decide(proposal, "edit", arguments=expected)
        assert result.result() == expected
    assert deployment.agent.reload_proposal(proposal)["state"] == "committed"


@pytest.mark.parametrize("key", [{"ids": [1, 2]}, {"ids": []}, {"ids": [True]}, {"ids": [1], "shard": None}])
def test_nested_target_argument_cannot_change(deployment, key):
    write = build_forecast()["write"] | {"target_arguments": ["key"]}
    proposal = deployment.agent.propose(build_forecast() | {"write": write, "arguments": {"key": {"ids": [1]}}})
    assert "selects the target" in deployment.ada.decide(proposal, "edit", 400, arguments={"key": key})["detail"]


def test_unknown_target_argument_is_refused(deployment):
    write = build_forecast()["write"] | {"target_arguments": ["regoin"]}
    assert "regoin" in deployment.agent.propose(build_forecast() | {"write": write}, 400)["detail"]


def test_claim_for_another_target_closes_an_edited_proposal(deployment):
    proposal = deployment.agent.propose(build_forecast(target="row/17") | {"arguments": {"region": "emea"}})
    deployment.ada.decide(proposal, "edit", arguments={"region": "apac"})
    claim = deployment.agent.claim(proposal, build_forecast(target="row/18") | {"arguments": {"region": "apac"}})
    assert (claim["granted"], claim["reason"], claim["proposal"]["state"]) == (False, "target_changed", "stale")


class Table:
    def get_key(self, region, *, year, memo, **_):
        return (region, year)


@pytest.mark.parametrize(
    ("callback", "expected"),
    [
        (Table().get_key, {"region", "year"}),
        (lambda region, memo: lambda: region, {"region"}),
        (lambda region, **_: _["year"], None),
        (lambda region, **_: "{region}".format(**locals()), None),
        (functools.partial(Table().get_key, year=1), None),
        ("{region}".format, None),
    ],
)
def test_used_parameters(callback, expected):
    assert find_used_parameters(callback) == expected
