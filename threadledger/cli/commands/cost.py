"""`threadledger cost`: spend by any dimension."""

from decimal import Decimal
from typing import Annotated

import typer

from threadledger.cli import options, terminal
from threadledger.cli.api_client import ApiKey, AsJson, DataDir, Tenant, Url, connect
from threadledger.cli.tables import print_fields, print_table
from threadledger.cli.terminal import Json, build_text, join_fields
from threadledger.common import formatting
from threadledger.errors import BadInput

_PERIOD_LABEL_LENGTHS = {"minute": 16, "hour": 16, "day": 10, "week": 10, "month": 7}
_BAR_WIDTH = 16
_MAX_GROUPS, _DEFAULT_GROUPS = 100_000, 20


def register_commands(app: typer.Typer) -> None:
    app.command("cost")(show_cost)


def show_cost(
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD",
            help="Group by model, agent, tool, user, thread, service, hour, day, week, month, attribute:KEY and more."
            " May be repeated. [default: model]",
        ),
    ] = None,
    since: options.Since = None,
    until: options.Until = None,
    timezone: Annotated[
        str, typer.Option(metavar="ZONE", help="The time zone of day boundaries, such as Europe/Berlin.")
    ] = "UTC",
    agent: options.Agent = None,
    model: options.Model = None,
    tool: options.Tool = None,
    user: options.User = None,
    thread: options.Thread = None,
    service: options.Service = None,
    environment: options.Environment = None,
    attribute: options.Attribute = None,
    limit: Annotated[
        int | None,
        typer.Option(
            "--limit", "-n", min=1, max=_MAX_GROUPS, metavar="N", help="The maximum number of groups. [default: 20]"
        ),
    ] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Print every group as CSV, for spreadsheets.")] = False,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Show what was spent, by model, agent, user, day or anything else."""
    if csv and as_json:
        raise BadInput("give --csv or --json, not both")
    fields = [{"thread": "thread_id"}.get(field, field) for field in options.split_values(by)] or ["model"]
    if len(set(fields)) < len(fields):
        raise BadInput("--by names a field twice")
    if not (limit or csv or as_json or _PERIOD_LABEL_LENGTHS.keys() & set(fields)):
        limit = _DEFAULT_GROUPS
    query = {
        **{"group_by": fields, "since": since, "until": until, "timezone": timezone, "limit": limit},
        **{"agent": agent, "model": model, "tool": tool, "user": user, "thread_id": thread},
        **{"service": service, "environment": environment, "attribute": attribute},
    }
    with terminal.show_spinner("Computing totals"), connect(url, data_dir, api_key, tenant) as api:
        usage = api.request("GET", "usage", raw=csv, params=query | {"format": "csv" if csv else "json"})
    if csv:
        terminal.write_document(usage.decode())
    elif as_json:
        terminal.print_json(usage)
    else:
        _print_usage(usage)


def _print_usage(usage: Json) -> None:
    if not usage["spans"]:
        terminal.print_hint("Nothing matches. `threadledger doctor` reports the received traffic.")
        return
    groups = [
        group for group in usage["groups"] if group["model_calls"] or group["tool_calls"] or group["cost_usd"] != "0"
    ]
    fields = list(usage["groups"][0]["key"])
    total, max_cost = Decimal(usage["cost_usd"]), max((Decimal(group["cost_usd"]) for group in groups), default=0)

    def format_totals(totals: Json) -> list[object]:
        return [
            formatting.format_number(totals["model_calls"]),
            formatting.format_number(sum(totals["tool_calls"].values())),
            formatting.format_compact(totals["input_tokens"]),
            formatting.format_percent(totals["cached_input_tokens"], totals["input_tokens"])
            if totals["input_tokens"]
            else "",
            formatting.format_compact(totals["output_tokens"]),
            "unpriced" if totals["unpriced_calls"] and totals["cost_usd"] == "0" else terminal.format_cost(totals),
            formatting.format_percent(Decimal(totals["cost_usd"]), total),
        ]

    rows = [
        [
            *(
                value[: _PERIOD_LABEL_LENGTHS.get(field)].replace("T", " ", field in _PERIOD_LABEL_LENGTHS)
                or f"(no {field.removeprefix('attribute:').replace('_', ' ')})"
                for field, value in group["key"].items()
            ),
            *format_totals(group),
            build_text(
                (
                    "▇" * round(formatting.compute_percentage(Decimal(group["cost_usd"]), max_cost) * _BAR_WIDTH / 100),
                    "cyan",
                )
            ),
        ]
        for group in groups
    ]
    rows.append([build_text(("Total", "bold")), *[""] * (len(fields) - 1), *format_totals(usage), ""])
    headings = [field if ":" in field else formatting.format_label(field) for field in fields]
    headings += ["Calls", "Tools", "Input", "Cached", "Output", "Cost", "Share", ""]
    optional_columns = ["", "Cached", "Share", "Output", "Input"]
    print_table(headings, rows, optional_columns if "tool" in fields else ["Tools", *optional_columns])
    terminal.print_line()
    components = usage["components"].items()
    print_fields(
        [
            (
                "Of which",
                join_fields(
                    *(
                        f"{name} {terminal.format_amount(component['cost_usd'])}"
                        for name, component in components
                        if component["cost_usd"]
                    )
                ),
            ),
            (
                "Not priced",
                ", ".join(
                    name for name, component in components if not component["cost_usd"] and component["unpriced"]
                ),
            ),
            ("Cache saved", usage["cache_savings_usd"] != "0" and terminal.format_amount(usage["cache_savings_usd"])),
            ("Failures cost", usage["failed_cost_usd"] != "0" and terminal.format_amount(usage["failed_cost_usd"])),
        ]
    )
    if usage["unpriced_calls"]:
        calls = formatting.pluralize(usage["unpriced_calls"], "call")
        terminal.print_hint(f"+ excludes {calls} with no price: see `threadledger prices unpriced`.")
    if usage["truncated"]:
        terminal.print_hint("The total includes more groups: raise --limit.")
