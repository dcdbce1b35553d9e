"""Renders the evidence as one printable HTML page, without scripts or external resources."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache
from typing import Any

import jinja2

from threadledger.common import formatting, money
from threadledger.ledger.evidence.summary import Row
from threadledger.processors.content.timeline import Timeline
from threadledger.processors.content.transcript import Turn, build_turns
from threadledger.processors.dialects.tool_arguments import parse_arguments

CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MAX_ROWS = 2000
_MAX_TEXT_LENGTH = 4000
_STEP_BATCH_SIZE = 100


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: formatting.escape_invisible(value) if type(value) is str else value,
    )
    filters = (
        formatting.format_money,
        formatting.format_number,
        formatting.pluralize,
        formatting.format_datetime,
        formatting.format_label,
        formatting.format_sentence,
        formatting.format_date,
        formatting.format_time,
        formatting.shorten_id,
        money.format_decimal,
        parse_arguments,
        format_passage,
    )
    environment.filters.update({function.__name__.removeprefix("format_"): function for function in filters})
    return environment.get_template("report.html")


def format_passage(value: Any) -> str:
    """Format `value` as text, truncated to _MAX_TEXT_LENGTH characters."""
    if isinstance(value, dict):
        value = "\n".join(f"{name}: {formatting.format_text(item, None)}" for name, item in value.items())
    text = formatting.format_text(value, None)
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    return f"{text[:_MAX_TEXT_LENGTH]}… [{len(text) - _MAX_TEXT_LENGTH:,} more characters are in records.jsonl]"


def render_report(summary: Row, timeline: Timeline, **metadata: Any) -> str:
    steps = timeline.list_steps()

    def iterate_turns() -> Iterator[Turn]:
        for offset in range(0, min(len(steps), _MAX_ROWS), _STEP_BATCH_SIZE):
            timeline.clear_cache()
            yield from build_turns(timeline, steps[offset : offset + _STEP_BATCH_SIZE])

    spans = {(span["trace_id"], span["span_id"]): span for span in summary["spans"]}
    variables = {"turns": iterate_turns(), "step_count": len(steps), "spans_by_id": spans, "now": datetime.now(UTC)}
    return _load_template().render(
        **summary, **metadata, **variables, max_rows=_MAX_ROWS, content_security_policy=CONTENT_SECURITY_POLICY
    )
