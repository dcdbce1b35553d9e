"""A snapshot of the API values that an upgrade must not change."""

from decimal import Decimal

from tests.support.check_corpus import TOTALS

ACTION = {"tool": "set_forecast", "arguments": {"amount": 7}, "thread_id": "gated", "call_id": "local:1"}
UNREACHABLE_URL = "http://127.0.0.1:1"


def read_snapshot(server, thread_ids):
    snapshot = {}
    for thread_id in thread_ids:
        totals = server.get_thread(thread_id)
        cost = str(Decimal(totals["cost_usd"]).normalize())
        snapshot[thread_id] = {key: totals[key] for key in TOTALS} | {"cost_usd": cost}
        for span in server.get_thread(thread_id, "/spans", limit=1000)["items"][:6]:
            stored_span = server.get(f"traces/{span['trace_id']}/spans/{span['span_id']}")
            snapshot[span["span_id"]] = {key: stored_span[key] for key in ("attributes", "resource", "events", "links")}
    snapshot["proposals"] = [
        [proposal["id"], proposal["digest"], len(proposal["decisions"])]
        for proposal in server.get("proposals")["items"]
    ]
    return snapshot | {name: [item["id"] for item in server.get(name)["items"]] for name in ("holds", "erasures")}
