"""`threadledger tail`: spans as they arrive."""

import time
from typing import Annotated

import typer

from threadledger.cli import options, renderers, terminal
from threadledger.cli.api_client import ApiKey, AsJson, DataDir, Tenant, Url, connect
from threadledger.cli.terminal import Json, build_text, escape_line, join_fields
from threadledger.common import formatting
from threadledger.errors import UnavailableError

_POLL_INTERVAL_SECONDS = 0.5


def register_commands(app: typer.Typer) -> None:
    app.command("tail")(tail_spans)


def tail_spans(
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=0, max=1000, metavar="N", help="How many earlier spans to begin with.")
    ] = 10,
    follow: Annotated[bool, typer.Option(help="Follow new spans until Ctrl-C.")] = True,
    thread: options.Thread = None,
    agent: options.Agent = None,
    model: options.Model = None,
    tool: options.Tool = None,
    user: options.User = None,
    service: options.Service = None,
    errors: Annotated[bool, typer.Option("--errors", help="Only spans that failed.")] = False,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Follow spans as they arrive."""
    query = {"thread_id": thread, "agent": agent, "model": model, "tool": tool, "user": user, "service": service}
    filters = query | {"error": errors or None}
    cursor, is_disconnected = None, False
    while True:
        try:  # reconnect, because a data directory's address and token change with a restart
            with connect(url, data_dir, api_key, tenant, may_open=not follow) as api:
                while True:
                    page, is_disconnected = api.get("tail", limit=limit, cursor=cursor, **filters), False
                    for span in page["items"]:
                        terminal.print_json(span) if as_json else _print_span(span)
                    if not (cursor or page["items"]):
                        terminal.print_hint("Waiting for spans. Ctrl-C stops." if follow else "No span matches.")
                    if not follow:
                        return
                    cursor = page["cursor"]
                    time.sleep(0 if page["behind"] else _POLL_INTERVAL_SECONDS)
        except UnavailableError:
            if not cursor:
                raise
            if not is_disconnected:
                terminal.print_hint(
                    "The server is unavailable. Spans that arrive meanwhile are shown after reconnecting."
                )
            is_disconnected = True
            time.sleep(_POLL_INTERVAL_SECONDS)


def _print_span(span: Json) -> None:
    tokens = renderers.format_tokens(span)
    details = join_fields(
        formatting.format_duration(span["duration_ms"]), tokens and f"{tokens} tok", renderers.format_span_cost(span)
    )
    start_time = formatting.format_time(terminal.parse_timestamp(span["start"]))
    line = build_text(
        (start_time, "dim"),
        " ",
        escape_line(span["thread_id"]),
        " ",
        renderers.render_span(span),
        " ",
        (details, "dim"),
    )
    terminal.get_console().print(line, soft_wrap=True)
