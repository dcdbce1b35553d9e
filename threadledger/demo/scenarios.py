"""Scenarios of normal traffic."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from threadledger.demo import agents
from threadledger.demo.trace_builder import SimulatedToolCall, TraceBuilder

CARRIER_TIMEOUT = ("TimeoutError", "the carrier's tracking service did not answer in time")


def open_ticket(
    builder: TraceBuilder,
    queue: str,
    message_templates: list[str],
    status: str = "delivered",
    is_expensive: bool = False,
) -> dict[str, Any]:
    """Add a customer message about an order, and the agent's lookup of it. Return the order."""
    item, total = builder.rng.choice(agents.EXPENSIVE_PRODUCTS if is_expensive else agents.PRODUCTS)
    order = {"order_id": f"A-{builder.rng.randint(10000, 99999)}", "item": item, "total": total, "status": status}
    builder.add_user_message(builder.rng.choice(message_templates).format(**order))
    builder.invoke_triage_agent(queue, "high" if is_expensive else "normal")
    builder.call_tool("lookup_order", order, 400, order_id=order["order_id"])
    return order


def request_refund(builder: TraceBuilder, is_expensive: bool = False) -> SimulatedToolCall:
    message_templates = [
        "The {item} from order {order_id} arrived damaged. I'd like my money back.",
        "Order {order_id}: the box was crushed and the {item} is unusable. Photos attached. Can you refund it?",
        "Hello, my {item} ({order_id}) was broken when I unpacked it. What now?",
    ]
    order = open_ticket(builder, "refunds", message_templates, is_expensive=is_expensive)
    builder.search_articles("refund for goods damaged in transit", "damaged-goods", "returns")
    return builder.request_tool(
        "issue_refund", order_id=order["order_id"], amount=order["total"], reason="damaged in transit"
    )


def pay_refund(builder: TraceBuilder, call: SimulatedToolCall) -> None:
    builder.execute_tool(call, {"refund_id": f"R-{builder.rng.randint(100000, 999999)}", "status": "paid"})
    amount = call.arguments["amount"]
    builder.add_response(
        f"I'm sorry about that. I have refunded ${amount:,.2f}; it will reach you in 3 to 5 working days."
    )


def _add_optional_closing_turn(builder: TraceBuilder) -> None:
    if builder.rng.random() < 0.35:
        builder.add_user_message(
            builder.rng.choice(["Thanks!", "Great, that's all.", "Perfect, thank you.", "OK, I'll wait."])
        )
        builder.add_response(builder.rng.choice(["You're welcome. Enjoy the trip!", "Glad to help.", "Any time."]))


def simulate_order_tracking(builder: TraceBuilder) -> None:
    message_templates = [
        "Where is my order {order_id}? It was due on Tuesday.",
        "I leave on Friday and the {item} still isn't here. The order is {order_id}.",
        "Any news on {order_id}?",
        "The tracking link for my {item} hasn't changed in three days ({order_id}).",
    ]
    order = open_ticket(builder, "delivery", message_templates, "shipped")
    call = builder.request_tool("track_parcel", order_id=order["order_id"])
    if builder.rng.random() < 0.15:
        builder.fail_tool(call, CARRIER_TIMEOUT)
    location, days = (
        builder.rng.choice(["the regional depot", "the sorting centre", "customs"]),
        builder.rng.randint(2, 4),
    )
    builder.execute_tool(call, {"last_scan": location, "days_left": days})
    builder.add_response(f"Your {order['item']} was last scanned at {location}, and should be with you in {days} days.")
    if builder.rng.random() < 0.3:
        builder.add_user_message("Could you send me the tracking link by email?")
        builder.call_tool("send_email", {"queued": True}, to=f"{builder.user}@example.com", template="tracking-link")
        builder.add_response("Done. The link is on its way to the address on your account.")
    _add_optional_closing_turn(builder)


def simulate_small_refund(builder: TraceBuilder) -> None:
    pay_refund(builder, request_refund(builder))
    _add_optional_closing_turn(builder)


def simulate_reviewed_refund(builder: TraceBuilder) -> None:
    """Request the review through a framework interrupt, so that the approval is reported by the client."""
    call = request_refund(builder, is_expensive=True)
    builder.pause_run(call)
    builder.advance_clock(120, 2700)
    reviewer = {"reviewer": f"finance-{builder.rng.randint(1, 3)}", "role": "finance"}
    match builder.rng.choices(["approve", "edit", "reject"], [6, 2, 2])[0]:
        case "approve":
            builder.resume_run(call, reviewer | {"decision": "approve", "comment": "The photos show the damage."})
        case "edit":
            call = replace(call, arguments=call.arguments | {"amount": call.arguments["amount"] - 60})
            edit = {"edited_tool": call.tool, "edited_arguments": json.dumps(call.arguments)}
            builder.resume_run(
                call, reviewer | {"decision": "edit", "comment": "Less the $60 voucher that was used."} | edit
            )
        case _:
            builder.resume_run(
                call, reviewer | {"decision": "reject", "comment": "A replacement has already been sent."}
            )
            builder.reject_tool(call, "Rejected: a replacement has already been sent.")
            builder.add_response("A replacement is already on its way to you, so I can't refund this order as well.")
            return
    pay_refund(builder, call)


def simulate_address_change(builder: TraceBuilder) -> None:
    message_templates = [
        "Can {order_id} go to a pickup point instead?",
        "I won't be home for the {item} ({order_id}). Options?",
    ]
    order = open_ticket(builder, "delivery", message_templates, "packing")
    builder.add_response("It hasn't left the warehouse yet, so I can redirect it. Which pickup point suits you?")
    pickup_point = f"PP-{builder.rng.randint(100, 999)}"
    builder.add_user_message(f"{pickup_point}, the one by the station.")
    builder.call_tool("update_address", {"updated": True}, order_id=order["order_id"], pickup_point=pickup_point)
    builder.add_response(f"Your {order['item']} will go to {pickup_point}. They keep parcels for seven days.")
    _add_optional_closing_turn(builder)


def simulate_help_questions(builder: TraceBuilder) -> None:
    questions = [
        ("How long do I have to send something back?", "return period", "returns", "damaged-goods"),
        ("A tent pole snapped after two seasons. Is that covered?", "tent pole warranty", "warranty", "returns"),
        ("Can I put a down bag in the washing machine?", "washing down", "care-down", "warranty"),
        ("I've just seen my stove $15 cheaper elsewhere.", "price match", "price-match", "returns"),
        ("If I order now, will it ship today?", "dispatch cut-off", "shipping", "returns"),
    ]
    for turn, (text, query, *articles) in enumerate(builder.rng.sample(questions, builder.rng.randint(1, 3))):
        builder.add_user_message(text)
        if not turn:
            builder.invoke_triage_agent("questions", "low")
        builder.search_articles(query, *articles)
        builder.add_response(agents.ARTICLES[articles[0]])
    builder.add_evaluation(
        round(builder.rng.uniform(0.55, 1), 2), "Correct, though it repeats the article word for word."
    )


def simulate_invoice_dispute(builder: TraceBuilder) -> None:
    invoice_number, total = f"INV-{builder.rng.randint(2000, 9999)}", builder.rng.randint(8, 90) * 50
    builder.add_user_message(
        f"Invoice {invoice_number} is higher than our purchase order. Can you explain the difference?"
    )
    freight = builder.rng.choice([45, 80, 120])
    builder.call_tool(
        "get_invoice", {"goods": total, "freight": freight, "due_in_days": 21}, 2600, invoice=invoice_number
    )
    builder.add_response(f"The goods come to ${total:,}, as ordered. The other ${freight} is freight.")
    if builder.rng.random() < 0.5:
        builder.add_user_message("Our contract says that freight is included.")
        builder.call_tool("get_contract", {"freight": "included above $300"}, 7000, account=builder.user)
        builder.call_tool("apply_credit", {"credited": freight}, invoice=invoice_number, amount=freight)
        builder.add_response(f"You're right. I have credited ${freight}, so ${total:,} remains due.")
    else:
        builder.add_user_message("Understood. Is there a discount if we pay this week?")
        builder.search_articles("early payment discount", "payment-terms")
        builder.add_response(f"Yes: 2% if you pay within 10 days, which saves ${total * 0.02:,.2f}.")


def simulate_product_advice(builder: TraceBuilder) -> None:
    item, price = builder.rng.choice(agents.PRODUCTS)
    trip = builder.rng.choice(["a week in the Alps", "a wet coastal walk", "a first overnight hike", "winter camping"])
    builder.add_user_message(f"Which {item} would you take for {trip}?")
    products = [
        {"sku": f"SKU-{builder.rng.randint(1000, 9999)}", "price": round(price * multiplier)} for multiplier in (1, 1.4)
    ]
    builder.call_tool("search_catalog", products, 3200, query=f"{item} for {trip}")
    builder.add_response(
        f"The standard {item} at ${products[0]['price']} is enough. The ${products[1]['price']} one is a third lighter."
    )
    if builder.rng.random() < 0.6:
        builder.add_user_message("Is the lighter one in stock?")
        stock_count = builder.rng.randint(2, 30)
        builder.call_tool("check_stock", {"in_stock": stock_count}, sku=products[1]["sku"])
        builder.add_response(f"Yes, {stock_count} are left. Order by 14:00 and it ships today.")


def simulate_nightly_review(builder: TraceBuilder) -> None:
    builder.add_user_message("Review yesterday's tickets.")
    for queue in ("delivery", "refunds", "questions"):
        ticket_count = builder.rng.randint(4, 14)
        builder.call_tool("list_tickets", {"tickets": ticket_count}, ticket_count * 1400, queue=queue)
    builder.add_response(
        f"{builder.rng.randint(88, 99)}% of the answers follow the handbook. Most misses omit the delivery date."
    )


def simulate_translation(builder: TraceBuilder) -> None:
    language, text = builder.rng.choice(
        [
            ("German", "Bestellungen bis 14:00 Uhr gehen am selben Tag raus. Die Lieferung dauert 2 bis 4 Werktage."),
            ("French", "Toute commande passée avant 14 h part le jour même. La livraison prend 2 à 4 jours ouvrés."),
            ("Japanese", "14時までのご注文は当日発送します。通常配送は2〜4営業日です。"),
        ]
    )
    builder.add_user_message(f"Translate the shipping article into {language}.")
    builder.call_tool("get_article", agents.ARTICLES["shipping"], 1800, article="help/shipping")
    builder.add_response(text)


def simulate_unpriced_model(builder: TraceBuilder) -> None:
    """Run the help scenario with a fine-tuned model that has no price."""
    builder.model = agents.FINE_TUNED_MODEL
    simulate_help_questions(builder)


Scenario = Callable[[TraceBuilder], object]

DAYTIME_SCENARIOS: list[tuple[Scenario, agents.AgentProfile, int]] = [
    (simulate_order_tracking, agents.SUPPORT, 22),
    (simulate_help_questions, agents.SUPPORT, 13),
    (simulate_small_refund, agents.SUPPORT, 10),
    (simulate_reviewed_refund, agents.SUPPORT, 6),
    (simulate_address_change, agents.SUPPORT, 7),
    (simulate_unpriced_model, agents.SUPPORT, 2),
    (simulate_invoice_dispute, agents.BILLING, 14),
    (simulate_product_advice, agents.ADVISOR, 22),
    (simulate_translation, agents.TRANSLATOR, 4),
]
"""Each scenario with its agent and its sampling weight."""
