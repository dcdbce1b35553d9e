"""The seeded conversation plan that the mock model and the scenarios share."""

import random


def make_plan(name, seed):
    """Build two interleaved conversations of two turns each. Exactly one tool call fails."""
    rng = random.Random(f"{name}/{seed}")
    unique_numbers = iter(rng.sample(range(10000, 99999), 16))
    first_thread, second_thread = (f"conv_{rng.getrandbits(64):016x}" for _ in range(2))
    orders = {
        first_thread: [f"ORD-{next(unique_numbers)}" for _ in range(1 if seed % 2 else 3)],
        second_thread: [f"ORD-{next(unique_numbers)}" for _ in range(2)],
    }

    def build_turn(thread, text, steps, delegate=False):
        ticket = f"TKT-{next(unique_numbers)}"
        return {
            "thread": thread,
            "ticket": ticket,
            "text": f"{text} (ticket {ticket})",
            "steps": steps,
            "delegate": delegate,
        }

    def build_lookup_turn(thread):  # multiple orders produce parallel tool calls
        calls = [["lookup_order", {"order_id": order_id}] for order_id in orders[thread]]
        return build_turn(thread, "Where is " + " and ".join(orders[thread]) + "?", [calls])

    def build_refund_turn(thread, delegate, attempt_count=1):
        order = orders[thread][0]
        call = ["issue_refund", {"order_id": order, "amount": rng.randrange(500, 9000) / 100}]
        return build_turn(thread, f"Please refund {order}.", [[call]] * attempt_count, delegate)

    if seed % 2:  # a lookup fails
        turns = [
            build_lookup_turn(first_thread),
            build_lookup_turn(second_thread),
            build_refund_turn(first_thread, False),
            build_refund_turn(second_thread, True),
        ]
        failing_call = ["lookup_order", orders[second_thread][1]]
    else:  # the delegated refund fails once and the model retries it
        turns = [
            build_lookup_turn(first_thread),
            build_lookup_turn(second_thread),
            build_refund_turn(second_thread, False),
            build_refund_turn(first_thread, True, attempt_count=2),
        ]
        failing_call = ["issue_refund", orders[first_thread][0]]
    return {
        "turns": turns,
        "fail": failing_call,
        "orders": {order_id: thread for thread, order_ids in orders.items() for order_id in order_ids},
    }
