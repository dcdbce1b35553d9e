"""`threadledger audit`: who administered, exported or erased what."""

import json
from typing import Annotated, Any

import typer

from threadledger.cli.api_client import ApiKey, AsJson, DataDir, Tenant, Url, connect
from threadledger.cli.tables import print_table

_MAX_DETAILS_LENGTH = 100


def register_commands(app: typer.Typer) -> None:
    app.command("audit")(show_audit_trail)


def _format_details(details: dict[str, Any]) -> str:
    text = " ".join(f"{key}={value}" for key, value in details.items() if value not in ("", [], None))
    return text if len(text) <= _MAX_DETAILS_LENGTH else text[: _MAX_DETAILS_LENGTH - 1] + "…"


def show_audit_trail(
    limit: Annotated[int, typer.Option(min=1, max=1000, help="How many of the latest entries to show.")] = 50,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Show who administered, exported or erased what."""
    with connect(url, data_dir, api_key, tenant) as api:
        trail = api.get("audit", limit=limit)
    if as_json or not trail["items"]:
        typer.echo(json.dumps(trail) if as_json else "The audit trail is empty.")
        return
    rows = (
        (entry["time"][:19], entry["action"], entry["actor"], _format_details(entry["details"]))
        for entry in trail["items"]
    )
    print_table(("Time (UTC)", "Action", "Actor", "Details"), rows)
