"""A server whose policy requires approvals, with API clients for the approvers."""

import contextlib
from types import SimpleNamespace

from tests.support.identity import Caller
from tests.support.server import Server, wait_until

POLICY = """
name: gate
tools:
  "deploy_*": {data_class: production}
rules:
  - {name: production, data_class: production, approval: {roles: security-lead}}
  - {name: absurd, tools: refund, when: {amount: {above: 100000}}, effect: deny}
  - {name: huge, tools: refund, when: {amount: {above: 5000}}, approval: {roles: finance, quorum: 2}}
  - {name: large, tools: refund, when: {amount: {above: 500}}, approval: {roles: finance}}
  - {name: forecasts, tools: set_forecast, when: {write.change: {above: 100000}}, approval: {roles: finance}}
  - {name: hasty, tools: flash_sale, approval: {roles: finance, expires: 1s}}
  - {name: no-shell, tools: shell, effect: deny}
changes: {roles: maintainer, quorum: 2}
"""
DEPLOY = {"tool": "deploy_api", "arguments": {"version": "2.4"}}


def build_refund(amount, **arguments):
    return {"tool": "refund", "arguments": {"order": "A-1", "amount": amount, **arguments}}


def build_forecast(before=1_240_000, after=1_880_000, target="forecast/emea"):
    return {"tool": "set_forecast", "write": {"target": target, "before": before, "after": after}}


@contextlib.contextmanager
def start_gate_server(directory, *options):
    (policy := directory / "policy.yaml").write_text(POLICY)
    with Server(directory / "data", "--policy", policy, *options) as server:
        yield SimpleNamespace(
            server=server,
            policy=policy,
            agent=Caller.create(server, "ingest"),
            lead=Caller.create_person(server, "lead@example.com", "security-lead"),
            ada=Caller.create_person(server, "ada@example.com", "finance", "maintainer"),
            bo=Caller.create_person(server, "bo@example.com", "finance", "maintainer"),
            auditor=Caller.create(server, "read_totals", "read_content", name="auditor"),
        )


def wait_for_pending_proposals(gate, thread_id):
    """Wait until the thread has pending proposals, and return them."""
    return wait_until(lambda: gate.auditor.list_proposals(state="pending", thread_id=thread_id))
