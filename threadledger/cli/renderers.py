"""Formats spans, messages, findings and approvals for the terminal."""

from typing import TYPE_CHECKING, Any

from threadledger.cli import terminal
from threadledger.cli.terminal import Json, build_text, escape_line
from threadledger.common import formatting

if TYPE_CHECKING:
    from rich.text import Text

SHORT_ID_LENGTH = 8
_PAST_TENSE = {"approve": "approved", "edit": "edited", "reject": "rejected", "respond": "answered"}
_MAX_VALUE_LENGTH, _MAX_TEXT_LENGTH = 160, 600


def format_value(value: Any, full: bool) -> str:
    return formatting.format_text(value, None) if full else formatting.format_one_line(value, _MAX_VALUE_LENGTH)


def truncate_text(text: str, full: bool) -> str:
    return text if full or len(text) <= _MAX_TEXT_LENGTH else text[: _MAX_TEXT_LENGTH - 1] + "…"


def render_tool_call(tool: str, arguments: Any, full: bool) -> Text:
    return build_text(
        (escape_line(tool), "cyan"), "(", "" if arguments in (None, {}) else format_value(arguments, full), ")"
    )


def render_span(row: Json) -> Text:
    """Return the span's name with its error, pause, verdict and approval state."""
    text = build_text(
        (escape_line(formatting.format_one_line(row["name"] or "(no name)")), "cyan" if row["tool"] else None)
    )
    if row["error"]:
        text += build_text(" ", (escape_line(row["error_type"] or "failed"), "red"))
    if row["paused"]:
        text += build_text(" ", ("paused", "yellow"))
    if row["verdict"] == "deny":
        text += build_text(" ", ("forbidden", "red"))
    if state := row["approval_state"]:
        text += build_text(" ", (f"approval: {state}", "green" if state in ("approved", "allowed") else "yellow"))
    return text


def format_tokens(row: Json) -> str:
    return formatting.format_compact(count) if (count := row["input_tokens"] + row["output_tokens"]) else ""


def format_span_cost(row: Json) -> str:
    return "" if row["cost_usd"] == "0" else terminal.format_amount(row["cost_usd"])


def render_finding(row: Json) -> Text:
    return build_text(terminal.render_status(row["severity"]), f" {row['kind']}: ", escape_line(row["summary"]))


def render_approval(row: Json) -> Text:
    tool = f"{escape_line(row['tool'])} ".lstrip()
    return build_text(
        tool, terminal.render_status(row["state"]), " · ", terminal.join_fields(format_decisions(row), row["source"])
    )


def format_decisions(row: Json) -> str:
    """Return who decided what on the approval `row`, in order, without the comments."""
    return "decided by the policy" if row["decided_by"] == "rule" else ", ".join(map(format_vote, row["decisions"]))


def format_vote(vote: Json) -> str:
    role = f" ({vote['role']})" if vote["role"] else ""
    return escape_line(f"{_PAST_TENSE[vote['decision']]} by {vote['name'] or 'somebody'}{role}")


def format_approval_details(row: Json, full: bool) -> list[Text]:
    """Return a line for each comment in `row`, for its write, and for its values before and after edits."""
    lines = [
        build_text(f"{format_vote(vote)}: “{truncate_text(vote['comment'], full)}”")
        for vote in row["decisions"]
        if vote["comment"]
    ]
    if row["original_write"]:
        lines.append(build_text("proposed ", truncate_text(row["original_write"], full)))
    if row["write"]:
        lines.append(build_text("edited to " if row["original_write"] else "", truncate_text(row["write"], full)))
    if row["edited_arguments"] is not None and (row["edited_tool"] or row["edited_arguments"] != row["arguments"]):
        lines.append(build_text("proposed ", render_tool_call(row["tool"], row["arguments"], full)))
        lines.append(
            build_text("edited to ", render_tool_call(row["edited_tool"] or row["tool"], row["edited_arguments"], full))
        )
    return lines
