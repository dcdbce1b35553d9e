"""`threadledger findings`: policy violations and anomalies."""

from typing import Annotated, Literal, get_args

import typer

from threadledger.cli import options, renderers, terminal
from threadledger.cli.api_client import ApiKey, AsJson, DataDir, Tenant, Url, build_thread_path, connect
from threadledger.cli.tables import print_fields, print_table
from threadledger.cli.terminal import build_text, escape_line, join_fields, render_status
from threadledger.common import formatting

Severity = Literal["low", "medium", "high", "critical"]


def register_commands(app: typer.Typer) -> None:
    app.command("findings")(list_findings)


def list_findings(
    severity: Annotated[Severity, typer.Option(help="At least this severe.")] = "low",
    kind: Annotated[
        list[str] | None, typer.Option(metavar="KIND", help="Such as stalled_loop. May be repeated.")
    ] = None,
    thread: options.Thread = None,
    agent: options.Agent = None,
    tool: options.Tool = None,
    since: options.Since = None,
    until: options.Until = None,
    limit: options.Limit = 20,
    summary: Annotated[bool, typer.Option("--summary", help="Count them by kind.")] = False,
    fail_on_any: Annotated[bool, typer.Option("--fail-on-any", help="Exit with 1 if there are any.")] = False,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """List policy violations and anomalies, newest first."""
    levels = get_args(Severity)
    filters = {"thread_id": thread, "agent": agent, "tool": tool, "since": since, "until": until}
    query = filters | {"severity": levels[levels.index(severity) :], "kind": options.split_values(kind)}
    with terminal.show_spinner("Looking for findings"), connect(url, data_dir, api_key, tenant) as api:
        if thread:
            # raises 404, so that a mistyped id does not look like a thread without findings
            api.get(build_thread_path(thread))
        response = api.get("findings/summary", **query) if summary else api.get_items("findings", limit, **query)
    if as_json:
        terminal.print_json(response)
    elif not response["items"]:
        terminal.print_hint("No findings.")
    elif summary:
        rows = (
            (
                count["kind"],
                render_status(count["severity"]),
                formatting.format_number(count["findings"]),
                formatting.format_number(count["threads"]),
            )
            for count in response["items"]
        )
        print_table(("Kind", "Severity", "Findings", "Threads"), rows)
    else:
        print_fields((render_status(finding["severity"]), _render_finding(finding)) for finding in response["items"])
        if response["next_cursor"]:
            terminal.print_hint("There are more: raise --limit, or count them with --summary.")
    if fail_on_any and response["items"]:
        raise typer.Exit(1)


def _render_finding(finding: terminal.Json) -> object:
    location = join_fields(
        finding["thread_id"],
        finding["span_id"][: renderers.SHORT_ID_LENGTH],
        terminal.format_timestamp(finding["time"]),
    )
    separator = "\n" if terminal.get_console().is_terminal else "  "
    return build_text((finding["kind"], "bold"), "  ", (location, "dim"), separator, escape_line(finding["summary"]))
