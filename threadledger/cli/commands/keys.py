"""`threadledger keys`: create, list and revoke API keys."""

import json
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import quote

import typer

from threadledger.cli.api_client import ApiKey, AsJson, DataDir, Url, connect
from threadledger.cli.options import split_values
from threadledger.cli.tables import print_table
from threadledger.common.settings import DEFAULT_DATA_DIR
from threadledger.errors import BadInput
from threadledger.governance.auth.identity import Permission


def register_commands(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Create, list and revoke API keys.")
    group.command("create")(create_key)
    group.command("list")(list_keys)
    group.command("revoke")(revoke_key)
    app.add_typer(group, name="keys")


def _parse_expiry(text: str) -> str:
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        raise BadInput(f"--expires must look like 2030-01-31 or 2030-01-31T12:00+01:00, not {text!r}") from None
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).isoformat()


def create_key(
    name: Annotated[str, typer.Argument(help="The key's purpose.")],
    allow: Annotated[list[str], typer.Option(help=f"One or more of {', '.join(Permission)}.")],
    person: Annotated[str | None, typer.Option(help="The owner's name at your identity provider.")] = None,
    role: Annotated[list[str] | None, typer.Option(help="A role that policies can require.")] = None,
    expires: Annotated[str | None, typer.Option(help="The expiry time, such as 2030-01-31 (UTC).")] = None,
    tenant: Annotated[str | None, typer.Option(help="The tenant that it belongs to. [default: yours]")] = None,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Create a key and print it once. From the first key on, every request needs a credential."""
    permissions = [permission.lower().replace("-", "_") for permission in split_values(allow)]
    if unknown_permissions := set(permissions) - set(Permission):
        raise BadInput(f"--allow takes {', '.join(Permission)}; not {min(unknown_permissions)!r}")
    if Permission.APPROVE in permissions and not person:
        raise BadInput("a key that approves needs --person, so that nobody votes twice")
    body = {"name": name, "permissions": permissions, "roles": split_values(role), "person": person, "tenant": tenant}
    body["expires"] = expires and _parse_expiry(expires)
    with connect(url, data_dir or (None if url or api_key else DEFAULT_DATA_DIR), api_key, create=True) as api:
        key = api.post("keys", body)
    typer.echo(json.dumps(key) if as_json else key["secret"])
    typer.echo(f"Created key {key['id']} in the tenant {key['tenant']}. It cannot be shown again.", err=True)


def _format_status(key: dict[str, Any]) -> str:
    if key["revoked"] or not key["expires"]:
        return "revoked" if key["revoked"] else "active"
    expires = datetime.fromisoformat(key["expires"])
    return "expired" if expires <= datetime.now(UTC) else f"until {expires:%Y-%m-%d}"


def list_keys(url: Url = None, data_dir: DataDir = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """List the keys. Their secrets are not stored."""
    with connect(url, data_dir, api_key) as api:
        keys = api.get("keys")
    if as_json or not keys["items"]:
        typer.echo(json.dumps(keys) if as_json else "There are no keys.")
        return
    rows = [
        [key["id"], key["name"], key["tenant"], key["person"] or ""]
        + [" ".join(key[name]) for name in ("permissions", "roles")]
        + [_format_status(key)]
        for key in keys["items"]
    ]
    print_table(("Id", "Name", "Tenant", "Person", "Permissions", "Roles", "Status"), rows)


def revoke_key(
    key_id: Annotated[str, typer.Argument(metavar="ID", help="As `keys list` shows it.")],
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Revoke a key permanently."""
    if key_id.startswith("tlk_"):
        raise BadInput("give the key's id, which `threadledger keys list` shows, and not the key")
    with connect(url, data_dir, api_key) as api:
        key = api.request("DELETE", f"keys/{quote(key_id, safe='')}")
    typer.echo(json.dumps(key) if as_json else f"Revoked key {key['id']}.")
