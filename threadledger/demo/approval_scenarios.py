"""Scenarios that use the approval gate. They run at the current time, because the server timestamps its records."""

import contextlib
import time
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from threadledger.demo import agents, scenarios, schedule
from threadledger.demo.exporter import DemoClient, send_records
from threadledger.errors import ConflictError, ForbiddenError

_BACKDATE_HOURS = 30 / 3600


class GatedRefund:
    """An agent that proposes a large refund, waits for the decision, and acts on it."""

    def __init__(self, agent: DemoClient, seed: int, number: int) -> None:
        now = datetime.now(UTC)
        hour = now.timestamp() % 86400 / 3600 - _BACKDATE_HOURS
        self._agent = agent
        self._builder = builder = schedule.create_builder(
            seed, now.date(), schedule.FIRST_LIVE_NUMBER + number, agents.SUPPORT, hour
        )
        self._call = call = scenarios.request_refund(builder, is_expensive=True)
        builder.pause_run(call, is_gated=True)
        send_records(agent, [builder])
        write = {
            "target": f"orders/{call.arguments['order_id']}/refunded",
            "before": 0,
            "after": call.arguments["amount"],
            "after_argument": "amount",
        }
        request = {
            "tool": call.tool,
            "arguments": call.arguments,
            "write": write,
            "thread_id": builder.thread_id,
            "call_id": call.id,
            "user": builder.user,
            "agent": builder.agent.name,
            "environment": "production",
            "checkpoint_id": builder.checkpoint.id,
            "reason": "The goods arrived damaged, and the customer's photos show it.",
        }
        self.proposal: dict[str, Any] = agent.post("proposals", request)
        self._path = f"proposals/{self.proposal['id']}"

    def submit_decision(self, reviewer: DemoClient, decision: str, comment: str, **edit: Any) -> None:
        body = {"decision": decision, "digest": self.proposal["digest"], "comment": comment}
        self.proposal = reviewer.post(f"{self._path}/decisions", body | edit)

    def reapprove_after_edit(self, reviewer: DemoClient) -> None:
        """Approve again as `reviewer` after an edit, which invalidates earlier votes.

        Otherwise one user could not reach the quorum.
        """
        if self.proposal["decisions"][-1]["decision"] == "edit":
            with contextlib.suppress(ConflictError, ForbiddenError):
                self.submit_decision(reviewer, "approve", "Fine with the change.")

    def resume_thread(self) -> str | None:
        """Complete the thread and return a description of the outcome, or None if the proposal is pending."""
        builder, self.proposal = self._builder, self._agent.get(self._path)
        if self.proposal["state"] == "pending":
            return None
        action = {name: self.proposal[name] for name in ("tool", "arguments", "write")}
        # an edit can reduce the amount below the policy's limit
        is_permitted = self.proposal["state"] in ("approved", "allowed")
        is_granted = is_permitted and self._agent.post(f"{self._path}/claim", action)["granted"]
        builder.clock_ns = max(builder.clock_ns, time.time_ns())
        builder.resume_run(self._call, is_gated=True)
        call = replace(self._call, arguments=action["arguments"])
        if not is_granted:
            comments = [decision["comment"] for decision in self.proposal["decisions"][-1:]]
            builder.reject_tool(call, " ".join([f"Not carried out: {self.proposal['state']}.", *comments]))
            builder.add_response("I can't refund this order myself. A colleague will write to you today.")
            outcome = "paid nothing"
        elif type(call.arguments.get("amount")) in (int, float):
            scenarios.pay_refund(builder, call)
            self._agent.post(f"{self._path}/outcome", {"outcome": "committed"})
            outcome = f"refunded ${call.arguments['amount']:,.2f}"
        else:
            failure = ("ValueError", "the amount is not a number")
            builder.fail_tool(call, failure)
            builder.fail_run(failure)
            self._agent.post(f"{self._path}/outcome", {"outcome": "failed", "comment": failure[1]})
            outcome = f"failed, because {failure[1]}"
        send_records(self._agent, [builder])
        return outcome


def run_scenarios(agent: DemoClient, support_lead: DemoClient, finance_reviewer: DemoClient, seed: int) -> GatedRefund:
    """Approve, edit and reject one refund each. Return a fourth, which needs one more vote."""
    approved, edited, rejected, pending = (GatedRefund(agent, seed, number) for number in range(4))
    approved.submit_decision(support_lead, "approve", "The photos show the damage.")
    approved.submit_decision(finance_reviewer, "approve", "")
    edited.submit_decision(
        finance_reviewer, "edit", "Less the $60 voucher that was used.", after=edited.proposal["write"]["after"] - 60
    )
    edited.submit_decision(support_lead, "approve", "")
    rejected.submit_decision(finance_reviewer, "reject", "The card issuer has already reversed this payment.")
    pending.submit_decision(support_lead, "approve", "The carrier has confirmed the damage.")
    for refund in (approved, edited, rejected):
        refund.resume_thread()
    return pending
