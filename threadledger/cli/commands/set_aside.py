"""`threadledger set-aside`: lists and replays the spool files whose records could not be stored."""

from typing import Annotated

import typer

from threadledger.cli import terminal
from threadledger.cli.api_client import ApiKey, AsJson, DataDir, Url, connect
from threadledger.cli.tables import print_table
from threadledger.common.formatting import format_number, pluralize

_COLUMNS = {
    "Readable": "readable_records",
    "Replayable": "replayable_records",
    "Unreadable": "unreadable_records",
    "Unreadable bytes": "unreadable_bytes",
}


def register_commands(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="List or replay the records that could not be stored.")
    group.command("list")(list_files)
    group.command("replay")(replay_files)
    app.add_typer(group, name="set-aside")


def list_files(url: Url = None, data_dir: DataDir = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """List the files in set-aside/, and how many records of each can be replayed."""
    with connect(url, data_dir, api_key) as api:
        response = api.get("set-aside")
    _print_files(response, as_json)


def replay_files(
    files: Annotated[list[str] | None, typer.Argument(help="File names from `list`. By default all files.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Report what would be replayed.")] = False,
    discard_unreadable: Annotated[
        bool, typer.Option("--discard-unreadable", help="Also delete the files that have unreadable bytes.")
    ] = False,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Store each readable record that is missing, once. Exits with 1 if a record is refused or a file is kept."""
    request = {"files": files or [], "dry_run": dry_run, "discard_unreadable": discard_unreadable}
    with terminal.show_spinner("Replaying"), connect(url, data_dir, api_key) as api:
        response = api.post("set-aside/replay", request)
    _print_files(response, as_json)
    if response["items"] and not as_json:
        _print_outcome(response["items"], dry_run)
    if not dry_run and any(report["refused_records"] or not report["deleted"] for report in response["items"]):
        raise typer.Exit(1)


def _print_files(response: terminal.Json, as_json: bool) -> None:
    if as_json:
        terminal.print_json(response)
    elif reports := response["items"]:
        rows = ((report["name"], *(format_number(report[field]) for field in _COLUMNS.values())) for report in reports)
        print_table(("File", *_COLUMNS), rows)
    else:
        terminal.print_line("No files are set aside.")


def _print_outcome(reports: list[terminal.Json], dry_run: bool) -> None:
    def format_total(field: str) -> str:
        return pluralize(sum(report[field] for report in reports), "record")

    if dry_run:
        terminal.print_line(f"Would replay {format_total('replayable_records')}.")
        return
    terminal.print_line(f"Replayed {format_total('replayed_records')}.")
    if any(report["refused_records"] for report in reports):
        terminal.print_line(
            f"ClickHouse refused {format_total('refused_records')} again. The server's log has the error code."
        )
    if kept_count := sum(not report["deleted"] for report in reports):
        terminal.print_line(
            f"Kept {pluralize(kept_count, 'file')} with unreadable bytes. --discard-unreadable deletes them."
        )
