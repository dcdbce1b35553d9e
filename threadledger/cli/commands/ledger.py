"""`threadledger ledger` and `rebuild`: the seals and their key, and repair."""

import typer

from threadledger.cli import terminal
from threadledger.cli.api_client import ApiKey, AsJson, DataDir, Url, connect
from threadledger.cli.tables import print_fields, print_table
from threadledger.common import formatting


def register_commands(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Show the seals and their public key, or rotate the key.")
    group.command("status")(show_status)
    group.command("key")(show_key)
    group.command("seals")(show_seals)
    group.command("rotate-key")(rotate_key)
    app.add_typer(group, name="ledger")
    app.command("rebuild")(rebuild_tables)


def _get_ledger_state(url: Url, data_dir: DataDir, api_key: ApiKey) -> terminal.Json:
    with connect(url, data_dir, api_key) as api:
        state: terminal.Json = api.get("ledger")
    return state


def show_status(url: Url = None, data_dir: DataDir = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Show how far each log is sealed, and every key that has signed."""
    state = _get_ledger_state(url, data_dir, api_key)
    if as_json:
        terminal.print_json(state)
        return
    earlier_keys = [("Earlier key", note.splitlines()[1]) for note in reversed(state["handovers"])]
    unsealed = formatting.pluralize(state["unsealed_records"], "record")
    print_fields([("Public key", state["public_key"]), *earlier_keys, ("Not sealed yet", unsealed)])
    terminal.print_line()
    rows = (
        (seal["log_id"], formatting.format_number(seal["size"]), terminal.format_timestamp(seal["sealed"]))
        for seal in state["seals"]
    )
    print_table(("Log", "Records", "Sealed (UTC)"), rows)


def show_key(url: Url = None, data_dir: DataDir = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Print the public key, which checks seals and evidence files."""
    _print_key(_get_ledger_state(url, data_dir, api_key), as_json)


def _print_key(state: terminal.Json, as_json: bool) -> None:
    if as_json:
        terminal.print_json({"public_key": state["public_key"]})
    else:
        typer.echo(terminal.escape_line(state["public_key"]))


def show_seals(url: Url = None, data_dir: DataDir = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Print the latest seal of each log. Keep them, and later give them to `verify --seals`."""
    latest_seals = _get_ledger_state(url, data_dir, api_key)["seals"]
    if as_json:
        terminal.print_json({"items": latest_seals})
    else:
        typer.echo(
            terminal.escape_text("\n".join(seal["note"] for seal in latest_seals)).encode()
        )  # UTF-8 in any locale


def rotate_key(url: Url = None, data_dir: DataDir = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Replace the seal key, and print the new public key. The old one still checks new evidence."""
    with connect(url, data_dir, api_key) as api:
        _print_key(api.post("ledger/key/rotate"), as_json)


def rebuild_tables(url: Url = None, data_dir: DataDir = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Recreate the derived tables from the records. Query results are incomplete until it ends."""
    with terminal.show_spinner("Rebuilding"), connect(url, data_dir, api_key) as api:
        state = api.post("ledger/rebuild")
    if as_json:
        terminal.print_json(state)
    else:
        terminal.print_line("Rebuilt the derived tables from the records. `threadledger verify` checks both.")
