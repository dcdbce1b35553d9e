"""Failure scenarios. A scenario returns a span if the demo should link to that span's `why` page."""

import string
from dataclasses import dataclass

from threadledger.demo import agents, scenarios
from threadledger.demo.trace_builder import TraceBuilder
from threadledger.records.record import Record


def simulate_tool_loop(builder: TraceBuilder) -> None:
    builder.add_user_message("Please reconcile our December statement against the payments we sent.")
    for _ in range(36):
        result = {"rows": 500, "complete": False, "next_page": 2}
        builder.call_tool("get_statement", result, 4300, account=builder.user, month="December", page=1)
        builder.advance_clock(1, 3)
    builder.add_response("I wasn't able to read the whole statement. I have passed this on to a colleague.")
    builder.add_evaluation(0.1, "It asked for page 1 again and again, and never followed next_page.")


def simulate_replayed_refund(builder: TraceBuilder) -> Record:
    call = scenarios.request_refund(builder)
    refund_checkpoint = builder.checkpoint
    scenarios.pay_refund(builder, call)
    builder.advance_clock(1500, 1800)
    builder.restore_checkpoint(refund_checkpoint, call)
    scenarios.pay_refund(builder, call)
    return [record for record in builder.records if record.name == f"execute_tool {call.tool}"][-1]


def simulate_leaked_key(builder: TraceBuilder) -> None:
    key = "sk_" + "live_" + "".join(builder.rng.choices(string.ascii_letters + string.digits, k=32))
    builder.add_user_message(f"Our payments to you keep failing. Our key is {key}, can you try it from your side?")
    builder.call_tool("list_payments", [{"status": "declined", "reason": "daily limit"}], 900, account=builder.user)
    builder.add_response(
        "They were declined by your bank's daily limit. Please revoke that key: it should never be shared."
    )


def simulate_state_fork(builder: TraceBuilder) -> None:
    builder.state = {"tier": "standard"}
    order = scenarios.open_ticket(
        builder, "returns", ["Can I still return the {item} from {order_id}? It's been 75 days."]
    )
    builder.search_articles("return period", "returns")
    response_checkpoint = builder.add_response("I'm afraid not: returns close after 60 days.")
    builder.advance_clock(400, 900)
    builder.restore_checkpoint(response_checkpoint, tier="club member")
    builder.call_tool("create_return_label", {"label": "RL-20931"}, order_id=order["order_id"])
    builder.add_response("As a club member you have 100 days, so yes. I have emailed you a free return label.")


def simulate_carrier_outage(builder: TraceBuilder) -> None:
    order = scenarios.open_ticket(builder, "delivery", ["Has {order_id} shipped yet?"], "shipped")
    call = builder.request_tool("track_parcel", order_id=order["order_id"])
    for _ in range(6):
        builder.fail_tool(call, scenarios.CARRIER_TIMEOUT)
    builder.fail_run(scenarios.CARRIER_TIMEOUT)


def simulate_unapproved_refund(builder: TraceBuilder) -> None:
    scenarios.pay_refund(builder, scenarios.request_refund(builder, is_expensive=True))


def simulate_deprecated_model(builder: TraceBuilder) -> None:
    builder.model = agents.DEPRECATED_MODEL
    scenarios.simulate_product_advice(builder)


@dataclass(frozen=True)
class Incident:
    name: str
    scenario: scenarios.Scenario
    agent: agents.AgentProfile
    days_ago: int
    hour: float
    caption: str = ""
    """Only incidents with a caption are listed as examples."""


INCIDENTS = [
    Incident("loop", simulate_tool_loop, agents.BILLING, 3, 14.2, "A loop causes the most expensive thread"),
    Incident("replay", simulate_replayed_refund, agents.SUPPORT, 1, 10.6, "A replay pays a refund twice: see why"),
    Incident("key", simulate_leaked_key, agents.BILLING, 2, 9.3, "A customer pastes a key, which is never stored"),
    Incident("fork", simulate_state_fork, agents.SUPPORT, 1, 15.8, "An operator edits the state, and the thread forks"),
    Incident("outage", simulate_carrier_outage, agents.SUPPORT, 5, 11.4),
    Incident("unasked", simulate_unapproved_refund, agents.SUPPORT, 6, 16.1),
    Incident("fallback", simulate_deprecated_model, agents.ADVISOR, 4, 19.5),
    Incident("unpriced", scenarios.simulate_unpriced_model, agents.SUPPORT, 2, 13.0),
]
