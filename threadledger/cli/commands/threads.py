"""`threadledger threads`: find threads."""

from typing import Annotated, Literal

import typer

from threadledger.cli import options, terminal
from threadledger.cli.api_client import ApiKey, AsJson, DataDir, Tenant, Url, connect
from threadledger.cli.tables import print_table
from threadledger.cli.terminal import Json
from threadledger.common import formatting

_HEADINGS = ("Thread", "Last active", "State", "Agents", "User", "Calls", "Tokens", "Errors", "Findings", "Cost")


def register_commands(app: typer.Typer) -> None:
    app.command("threads")(list_threads)


def list_threads(
    text: Annotated[
        str | None, typer.Argument(metavar="[TEXT]", help="Text to find in messages, arguments and results.")
    ] = None,
    sort: Annotated[
        Literal["recent", "cost", "tokens", "spans", "errors", "duration"], typer.Option(help="Highest first.")
    ] = "recent",
    limit: options.Limit = 20,
    since: options.Since = None,
    until: options.Until = None,
    agent: options.Agent = None,
    model: options.Model = None,
    tool: options.Tool = None,
    user: options.User = None,
    service: options.Service = None,
    environment: options.Environment = None,
    attribute: options.Attribute = None,
    state: Annotated[
        Literal["running", "waiting", "failed", "finished"] | None, typer.Option(help="Only in this state.")
    ] = None,
    errors: Annotated[bool, typer.Option("--errors", help="Only those in which a span failed.")] = False,
    findings: Annotated[bool, typer.Option("--findings", help="Only those with findings.")] = False,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """List, search and rank threads."""
    filters = {
        **{"q": text, "since": since, "until": until, "agent": agent, "model": model, "tool": tool, "user": user},
        **{"service": service, "environment": environment, "attribute": attribute, "state": state},
        **{"error": errors or None, "finding": findings or None},
    }
    with terminal.show_spinner("Looking for threads"), connect(url, data_dir, api_key, tenant) as api:
        page = api.get_items("threads", limit, sort=sort, **filters)
    if as_json:
        terminal.print_json(page)
    elif page["items"]:
        optional_columns = [
            name for name in ("User", "Tokens", "Errors", "Calls", "Agents", "State") if name.lower() != sort
        ]
        sort_columns = {"spans": ["Spans"], "duration": ["Duration"]}.get(sort, [])
        print_table(
            [*_HEADINGS, *sort_columns], (_build_row(thread, sort) for thread in page["items"]), optional_columns
        )
        if any(thread["unpriced_calls"] for thread in page["items"]):
            terminal.print_hint("+ excludes calls with no price: see `threadledger prices unpriced`.")
        if page["next_cursor"]:
            terminal.print_hint("There are more: raise --limit.")
    elif any(filters.values()):
        terminal.print_hint("No thread matches.")
    else:
        terminal.print_hint("There are no threads yet. `threadledger doctor` reports the received traffic.")


def _build_row(thread: Json, sort: str) -> list[object]:
    duration = terminal.parse_timestamp(thread["ended"]) - terminal.parse_timestamp(thread["started"])
    return [
        thread["thread_id"],
        terminal.format_recent_time(thread["ended"]),
        terminal.render_status(thread["state"]),
        formatting.format_one_line(", ".join(thread["agents"]), 24),
        formatting.format_one_line(", ".join(thread["users"]), 24),
        formatting.format_number(thread["model_calls"]),
        formatting.format_compact(thread["input_tokens"] + thread["output_tokens"]),
        thread["errors"] or "",
        terminal.build_text((thread["findings"] or "", "red")),
        terminal.format_cost(thread),
        *{"spans": [formatting.format_number(thread["spans"])], "duration": [formatting.format_duration(duration)]}.get(
            sort, []
        ),
    ]
