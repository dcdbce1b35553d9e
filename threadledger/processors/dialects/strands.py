"""Strands Agents, which records tool arguments in a span event."""

from typing import Any

import polars as pl

from threadledger.processors.dialects.base import AGENT, Dialect
from threadledger.processors.dialects.fields import COUNT_FIELDS
from threadledger.processors.dialects.payloads import get_nested

SCOPE = "strands.telemetry.tracer"


def _read_event_arguments(events: Any) -> Any:
    tool_messages = [event["attributes"] for event in events if event["name"] == "gen_ai.tool.message"]
    return get_nested(tool_messages, 0, "content")


# An agent's usage accumulates across turns, so in a turn with no model call it would be counted again.
_is_cumulative_usage = (pl.col("scope") == SCOPE) & (pl.col("operation") == AGENT)


DIALECT = Dialect(
    trigger_keys=[f"scope:{SCOPE}"],
    corrections=[{name: pl.when(_is_cumulative_usage).then(0).otherwise(name) for name in COUNT_FIELDS}],
    envelope_patterns=["gen_ai.tool.status", "gen_ai.event.*_time", "event_loop.*cycle_id"],
    provider_aliases={"strands-agents": ""},
    pause_exceptions=["InterruptException"],
    event_argument_reader=_read_event_arguments,
)
