"""The SDK's gate and the runnable examples, against a real server."""

import asyncio
import sqlite3
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal
from typing import TYPE_CHECKING

import pytest
from threadledger_sdk.gate import Gate, Refused

from tests.support.gate import wait_for_pending_proposals
from tests.support.server import ROOT, build_environment, find_free_port

if TYPE_CHECKING:
    import fractions


@pytest.fixture
def thread_id():
    return f"sdk/{uuid.uuid4()}"


@pytest.fixture
def gate(deployment, thread_id):
    return Gate(deployment.server.url, deployment.agent.secret, thread_id=thread_id, timeout=60)


def list_outcomes(deployment, thread_id):
    return [proposal["outcome"] for proposal in reversed(deployment.auditor.list_proposals(thread_id=thread_id))]


@pytest.mark.parametrize(
    ("concurrent_value", "edit", "expected_value", "state"),
    [
        (None, {}, 1_880_000, "committed"),
        (None, {"decision": "edit", "after": 1_500_000}, 1_500_000, "committed"),
        (1_300_000, {}, 1_300_000, "stale"),
    ],
    ids=["approved", "edited", "stale baseline"],
)
def test_guarded_row_example(deployment, tmp_path, concurrent_value, edit, expected_value, state):
    env = build_environment(THREADLEDGER_URL=deployment.server.url, THREADLEDGER_API_KEY=deployment.agent.secret)
    command = [sys.executable, ROOT / "examples/guarded_row.py", tmp_path / "db", "emea", "1880000"]
    with subprocess.Popen(command, env=env) as example, closing(sqlite3.connect(tmp_path / "db")) as db:
        try:
            [proposal] = wait_for_pending_proposals(deployment, "forecast-emea")
            assert proposal["summary"] == "forecast/emea: 1,240,000 → 1,880,000"
            if concurrent_value:
                with db:
                    db.execute("UPDATE forecast SET amount = ?", [concurrent_value])
            deployment.ada.decide(proposal, **edit)
            assert example.wait(60) == (state != "committed")
        finally:
            example.kill()
        assert db.execute("SELECT amount FROM forecast").fetchall() == [(expected_value,)]
    assert deployment.auditor.reload_proposal(proposal)["state"] == state


def test_guard_runs_only_approved_arguments(deployment, gate, thread_id):
    executions = []

    @gate.guard(exclude=["ledger"])
    def refund(ledger, amount, fee=Decimal("0.50")):
        ledger.append((amount, fee))

    refund(executions, 5)
    with pytest.raises(Refused, match="denies"):
        refund(executions, 10**6)
    with ThreadPoolExecutor() as pool:
        edited = pool.submit(refund, executions, 900)
        deployment.ada.decide(
            *wait_for_pending_proposals(deployment, thread_id), "edit", arguments={"amount": 700, "fee": "0.50"}
        )
        edited.result()
        rejected = pool.submit(refund, executions, 901)
        deployment.ada.decide(*wait_for_pending_proposals(deployment, thread_id), "reject", comment="Too much.")
        assert "Too much." in str(rejected.exception())
    assert executions == [(5, Decimal("0.50")), (700, Decimal("0.50"))]
    assert list_outcomes(deployment, thread_id) == ["committed", None, "committed", None]


def test_async_write_claims_with_live_value(deployment, gate, thread_id):
    rows = {"emea": 1_240_000}

    async def read_live_value(region, **_):
        return rows[region]

    @gate.guard(target=lambda region, **_: f"forecast/{region}", live=read_live_value, after="amount")
    async def set_forecast(region, amount):
        rows[region] = amount

    with ThreadPoolExecutor() as pool:
        future = pool.submit(asyncio.run, set_forecast("emea", 1_880_000))
        deployment.ada.decide(*wait_for_pending_proposals(deployment, thread_id), "edit", after=1_700_000)
        future.result()
        assert rows == {"emea": 1_700_000}
        stale_future = pool.submit(asyncio.run, set_forecast("emea", 5))
        [proposal] = wait_for_pending_proposals(deployment, thread_id)
        rows["emea"] = 1
        deployment.ada.decide(proposal)
        assert (stale_future.exception().reason, rows) == ("stale_baseline", {"emea": 1})


def test_guard_allows_unresolvable_annotations(gate):
    class Account:
        @gate.guard()
        def refund(self, amount: fractions.Fraction) -> Account:
            return self

    assert isinstance(Account().refund(5), Account)


def test_exclude_rejects_unknown_argument(deployment, gate, thread_id):
    def log_in(name, pin):
        pass

    with pytest.raises(TypeError, match="no argument 'pni'"):
        gate.guard(exclude=["pni"])(log_in)
    gate.guard(exclude="pin")(log_in)("ada", 1234)
    assert [proposal["arguments"] for proposal in deployment.auditor.list_proposals(thread_id=thread_id)] == [
        {"name": "ada"}
    ]


def test_sync_function_returning_coroutine_fails(deployment, gate, thread_id):
    with pytest.raises(TypeError, match="async def"):
        gate.guard("restart")(lambda: asyncio.sleep(0))()
    assert list_outcomes(deployment, thread_id) == ["failed"]


def test_failure_and_interruption_outcomes(deployment, gate, thread_id):
    for error in (ValueError, KeyboardInterrupt):
        with pytest.raises(error), gate.action("restart", call_id=error.__name__):
            raise error
        with pytest.raises(Refused, match=r"previous attempt|before"), gate.action("restart", call_id=error.__name__):
            pytest.fail("it ran a second time")
    assert list_outcomes(deployment, thread_id) == ["failed", "unknown"]


def test_write_without_claim_raises(gate):
    with pytest.raises(RuntimeError, match="claim"), gate.write("set_forecast", target="row", before=1, after=2):
        pass


def test_gate_fails_closed(deployment):
    gates_by_reason = {
        "unreachable": Gate(f"http://127.0.0.1:{find_free_port()}", deployment.agent.secret),
        "error": Gate(deployment.server.url, deployment.auditor.secret),
        "pending": Gate(deployment.server.url, deployment.agent.secret, timeout=0),
    }
    for reason, gate in gates_by_reason.items():
        with pytest.raises(Refused) as refusal, gate.action("deploy_api"):
            pytest.fail("it ran")
        assert refusal.value.reason == reason
