"""Input frames for the pricing step, as the materializer builds them."""

from datetime import datetime

import polars as pl

from threadledger.processors.derivation import cost, schema
from threadledger.processors.derivation.schema import COUNT, FLAG, ID, LABEL, MONEY, TIME, TRACE_ID
from threadledger.processors.pricing import Prices
from threadledger.services.models.totals import Totals

SECOND_NS = 10**9
TOKEN_COLUMNS = (
    "input_tokens cached_input_tokens cache_write_tokens cache_write_1h_tokens input_audio_tokens "
    "output_tokens reasoning_tokens output_audio_tokens"
)
SPAN_COLUMNS = {
    **dict.fromkeys(["tenant", "thread_id", "name", "service", "operation", "tool"], LABEL),
    **dict.fromkeys(["provider", "model", "request_model", "service_tier"], LABEL),
    **dict.fromkeys(["start", "end", "received"], TIME),
    **dict.fromkeys(["span_id", "parent_span_id", "counted_in"], ID),
    **dict.fromkeys(["model_calls", "tool_calls", *TOKEN_COLUMNS.split()], COUNT),
    **dict.fromkeys(["error", "has_reported_cost"], FLAG),
    "trace_id": TRACE_ID,
    "reported_cost": MONEY,
}
CHECKPOINT_COLUMNS = {"tenant": LABEL, "thread_id": LABEL, "time": TIME}


def parse_time_ns(text):
    return (
        int(datetime.fromisoformat(f"{text}+00:00" if "T" in text else f"{text}T00:00+00:00").timestamp()) * SECOND_NS
    )


NOW_NS = parse_time_ns("2026-06-01")


def build_span(start=NOW_NS, seconds=1, **fields):
    return {"thread_id": "t", "start": start, "end": start + int(seconds * SECOND_NS), "received": NOW_NS} | fields


def build_model_call(model="gpt-4o", provider="openai", **fields):
    usage = {"model_calls": 1, "input_tokens": 1000, "output_tokens": 100}
    return build_span(**{"operation": "chat", "model": model, "provider": provider, **usage, **fields})


def build_tool_call(name, **fields):
    return build_span(operation="execute_tool", tool=name, tool_calls=1, **fields)


def build_frame(rows, column_types):
    complete_rows = [{name: row.get(name, column.default) for name, column in column_types.items()} for row in rows]
    return pl.DataFrame(complete_rows, schema=schema.build_empty_frame(column_types).schema)


def price_spans(spans, prices_yaml="", checkpoints=()):
    rows = [{"span_id": 1000 + index} | row for index, row in enumerate(spans)]
    return cost.add_costs(
        build_frame(rows, SPAN_COLUMNS),
        build_frame(checkpoints, CHECKPOINT_COLUMNS),
        Prices.parse_and_validate(prices_yaml),
    )


def price_span(row, prices_yaml=""):
    return price_spans([row], prices_yaml)[0].row(0, named=True)


def compute_totals(spans, prices_yaml="", checkpoints=()):
    rows = price_spans(spans, prices_yaml, checkpoints)[0]
    tools = dict(rows.filter(pl.col("tool_calls") > 0)["tool"].value_counts().iter_rows())
    return Totals.from_sums(rows.select("model_calls", *cost.SUMS).sum().row(0, named=True), tools)
