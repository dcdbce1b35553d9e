"""`threadledger erase` and `hold`."""

from typing import Annotated
from urllib.parse import quote

import typer

from threadledger.cli import terminal
from threadledger.cli.api_client import ApiKey, AsJson, DataDir, Tenant, Url, connect
from threadledger.cli.tables import print_table
from threadledger.common import formatting
from threadledger.errors import BadInput

Thread = Annotated[str | None, typer.Option("--thread", metavar="ID", help="This thread.")]
User = Annotated[str | None, typer.Option("--user", metavar="ID", help="This user's threads and turns.")]
Reason = Annotated[str, typer.Option(help="Stored permanently, so do not describe the person.")]

_MAX_LISTED_THREADS = 20
_REASONS = {
    "thread": "in a thread that is erased entirely",
    "own_turn": "of the user in a shared thread",
    "quotation": "of others that repeat the user's words (content only)",
    "related": "elsewhere that name the user or an erased response",
    "review": "with the user as reviewer (identifiers only)",
}


def register_commands(app: typer.Typer) -> None:
    app.command("erase")(erase_subject)
    group = typer.Typer(no_args_is_help=True, help="Place, list and release legal holds.")
    group.command("place")(place_hold)
    group.command("list")(list_holds)
    group.command("release")(release_hold)
    app.add_typer(group, name="hold")


def erase_subject(
    thread: Thread = None,
    user: User = None,
    reason: Reason = "",
    yes: Annotated[
        bool, typer.Option("--yes/--dry-run", help="Erase permanently, or only report what would be erased.")
    ] = False,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Erase a thread's or a user's content and identifiers. Without --yes it is a dry run."""
    if bool(thread) == bool(user):
        raise BadInput("give either --thread or --user")
    body = {"thread_id": thread or None, "user": user or None, "reason": reason, "dry_run": not yes}
    with (
        terminal.show_spinner("Erasing" if yes else "Selecting records"),
        connect(url, data_dir, api_key, tenant) as api,
    ):
        receipt = api.post("erasures", body)
    if as_json:
        terminal.print_json(receipt)
    else:
        _print_receipt(receipt)


def _print_receipt(receipt: terminal.Json) -> None:
    threads = receipt["threads"]
    amount = f"{formatting.pluralize(receipt['records'], 'record')} ({formatting.pluralize(receipt['bytes'], 'byte')})"
    action = "Would erase" if receipt["dry_run"] else f"Erasure {receipt['id']} removed"
    terminal.print_line(
        f"{action} the content and identifiers of {amount}, in {formatting.pluralize(len(threads), 'thread')}."
    )
    overflow_lines = (
        [f"and {formatting.format_number(len(threads) - _MAX_LISTED_THREADS)} more"]
        if threads[_MAX_LISTED_THREADS:]
        else []
    )
    shared = set(receipt["shared_threads"])
    reasons = receipt["records_by_reason"].items()
    for heading, lines in (
        ("Records", [f"{formatting.format_number(count)} {_REASONS[reason]}" for reason, count in reasons]),
        (
            "Threads",
            [
                *(f"{name} (shared)" if name in shared else name for name in threads[:_MAX_LISTED_THREADS]),
                *overflow_lines,
            ],
        ),
        (
            "Kept until their hold is released",
            [f"{name} (hold {hold})" for name, hold in receipt["held_threads"].items()],
        ),
        ("Stays in this store", receipt["remains"]),
        ("Out of reach", receipt["out_of_reach"]),
    ):
        if lines:
            terminal.print_line()
            terminal.print_line((heading, "bold"))
        for line in lines:
            terminal.print_line("  ", terminal.escape_line(line))
    if receipt["dry_run"]:
        terminal.print_hint("This was a dry run. Add --yes to erase permanently.")


def place_hold(
    reason: Reason,
    thread: Thread = None,
    user: User = None,
    everything: Annotated[bool, typer.Option("--everything", help="All of the tenant.")] = False,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Protect a thread, a user or the whole tenant from erasure and retention."""
    if [bool(thread), bool(user), everything].count(True) != 1:
        raise BadInput("give one of --thread, --user and --everything")
    body = {"thread_id": thread or None, "user": user or None, "everything": everything, "reason": reason}
    with connect(url, data_dir, api_key, tenant) as api:
        _print_hold("Placed", api.post("holds", body), as_json)


def list_holds(
    url: Url = None, data_dir: DataDir = None, api_key: ApiKey = None, tenant: Tenant = None, as_json: AsJson = False
) -> None:
    """List the active holds."""
    with connect(url, data_dir, api_key, tenant) as api:
        holds = api.get("holds")
    if as_json:
        terminal.print_json(holds)
    elif not holds["items"]:
        terminal.print_line("There are no holds.")
    else:
        rows = [
            (
                hold["id"],
                _format_subject(hold),
                terminal.format_timestamp(hold["placed"]),
                hold["actor"],
                hold["reason"],
            )
            for hold in holds["items"]
        ]
        print_table(("Id", "On", "Placed (UTC)", "By", "Reason"), rows)


def release_hold(
    hold_id: Annotated[str, typer.Argument(metavar="ID", help="As `hold list` shows it.")],
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Release a hold. Deferred erasures and retention then apply to its records."""
    with connect(url, data_dir, api_key, tenant) as api:
        _print_hold("Released", api.request("DELETE", f"holds/{quote(hold_id, safe='')}"), as_json)


def _format_subject(hold: terminal.Json) -> str:
    if hold["everything"]:
        return "everything"
    return f"thread {hold['thread_id']}" if hold["thread_id"] else f"user {hold['user']}"


def _print_hold(action: str, hold: terminal.Json, as_json: bool) -> None:
    if as_json:
        terminal.print_json(hold)
    else:
        terminal.print_line(f"{action} hold {hold['id']} on {terminal.escape_line(_format_subject(hold))}.")
        if action == "Placed":
            terminal.print_line(
                f"It covers {formatting.pluralize(hold['records'], 'record')} now, and any that arrive later."
            )
