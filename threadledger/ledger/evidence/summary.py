"""Builds summary.json from a thread's derived rows: totals, spans, checkpoints, approvals, findings and prices."""

import time
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from importlib.metadata import version
from typing import Any

import orjson
import polars as pl

from threadledger.common import money
from threadledger.common.timestamps import ns_to_datetime
from threadledger.processors.derivation import aggregates, cost
from threadledger.processors.derivation.derive import COLUMNS, Frames
from threadledger.processors.derivation.proposal_state import THREAD_DEADLINES, get_effective_state, get_thread_state
from threadledger.processors.derivation.schema import TIME
from threadledger.processors.pricing import Prices, catalog
from threadledger.records.attested.config import PolicyVersion
from threadledger.records.batch import format_span_id, format_trace_id
from threadledger.records.record import Record

Row = dict[str, Any]

_SPAN_COLUMNS = (
    *("log_id", "seq", "trace_id", "span_id", "parent_span_id", "name", "start", "end", "error", "operation"),
    *("agent", "provider", "model", "tool", "tool_call_id", "model_calls", "tool_calls", *aggregates.TOKEN_COLUMNS),
    *("cost_usd", "unpriced_calls", "price_source", "checkpoint_ns", "checkpoint_id"),
    *("policy_version", "policy_rule", "verdict", "approval_state", "approval_id"),
)
_INTERNAL_COLUMNS = (
    "tenant",
    "thread_id",
    "opened",
    "volume",
    "volumes",
    "rules",
    "listed",
    "latest",
    *THREAD_DEADLINES,
)
_ID_FORMATTERS = {
    "trace_id": format_trace_id,
    "span_id": format_span_id,
    "parent_span_id": format_span_id,
    "evidence_spans": lambda ids: list(map(format_span_id, ids)),
    "seq": str,
}


def select_applied_policies(frames: Frames, attested_records: Sequence[Record]) -> list[Record]:
    """Return the records of the policy versions that any of the thread's rows references."""
    versions = {
        version_id
        for table in ("spans", "approvals", "findings")
        for version_id in frames[table]["policy_version"].unique()
    }
    return [
        record
        for record in attested_records
        if record.name == PolicyVersion.NAME and _serialize_policy(record)["version"] in versions
    ]


def build_summary(frames: Frames, prices: Prices, policies: Sequence[Record]) -> Row:
    [thread], now_ns = _serialize_rows(frames["threads"], "threads"), time.time_ns()
    thread["state"] = get_thread_state(frames["threads"].row(0, named=True), now_ns)
    return {
        "made_with": f"threadledger {version('threadledger')}",
        "tenant": frames["threads"]["tenant"][0],
        "thread_id": frames["threads"]["thread_id"][0],
        "totals": thread,
        "spans": _serialize_rows(frames["spans"].sort("start", "seq")[list(_SPAN_COLUMNS)], "spans"),
        "checkpoints": _serialize_rows(frames["checkpoints"].sort("time", "step"), "checkpoints"),
        "approvals": _build_approval_rows(frames["approvals"].sort("requested"), now_ns),
        "findings": _serialize_rows(frames["findings"].sort("time"), "findings"),
        "policies": [_serialize_policy(record) for record in policies],
        "prices": {
            "list": catalog.get_version(),
            "file": prices.version,
            "rates": _list_rates(frames["spans"], prices),
        },
    }


def to_json(summary: Row) -> bytes:
    return orjson.dumps(summary, default=money.format_decimal, option=orjson.OPT_UTC_Z)


def _serialize_rows(frame: pl.DataFrame, table: str) -> list[Row]:
    frame = frame.drop(_INTERNAL_COLUMNS, strict=False)
    formatters: dict[str, Any] = {name: _ID_FORMATTERS[name] for name in frame.columns if name in _ID_FORMATTERS}
    formatters |= {name: _to_datetime for name in frame.columns if COLUMNS[table][name] is TIME}
    return [
        row | {name: format_value(row[name]) for name, format_value in formatters.items()}
        for row in frame.iter_rows(named=True)
    ]


def _build_approval_rows(approvals: pl.DataFrame, now_ns: int) -> list[Row]:
    rows = _serialize_rows(approvals, "approvals")
    for row, expires_ns in zip(rows, approvals["expires"], strict=True):
        row["state"] = get_effective_state(row["state"], expires_ns, now_ns)
        row["decisions"] = [vote | {"time": _to_datetime(vote["time"])} for vote in orjson.loads(row["decisions"])]
    return rows


def _to_datetime(timestamp_ns: int) -> datetime | None:
    return ns_to_datetime(timestamp_ns) if timestamp_ns else None


def _serialize_policy(record: Record) -> Row:
    policy = PolicyVersion.from_record(record)
    return {
        "version": policy.digest[:16],
        "recorded": ns_to_datetime(record.received),
        "actor": policy.actor,
        "log_id": record.log_id,
        "seq": str(record.seq),
        "text": policy.text,
    }


def _list_rates(spans: pl.DataFrame, prices: Prices) -> list[Row]:
    """Return one row for each distinct price at which a model call was charged."""
    calls = spans.filter(cost.IS_BILLABLE).with_columns(time=cost.PRICING_TIME)
    rows_by_price: dict[str, Row] = {}
    for call in calls["provider", "model", "request_model", "service_tier", "time", "input_tokens", "cost_usd"].rows():
        *names, time_ns, input_tokens, cost_usd = call
        quote = prices.get_schedule(*names).compute_quote(time_ns, input_tokens)
        rates = {kind: rate.scaleb(6) for kind, rate in quote.rates.items()} if quote else {}
        source = quote.source if quote else cost.REPORTED_PRICE_SOURCE if cost_usd else "unpriced"
        price = {"provider": names[0], "model": names[1], "source": source, "usd_per_million_tokens": rates}
        price["usd_per_call"] = rates.pop("per_call", Decimal(0)).scaleb(-6)
        row = rows_by_price.setdefault(repr(price), price | {"calls": 0, "cost_usd": Decimal(0)})
        row["calls"], row["cost_usd"] = row["calls"] + 1, money.EXACT_CONTEXT.add(row["cost_usd"], cost_usd)
    return list(rows_by_price.values())
