"""`threadledger backup` and `restore`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from threadledger.cli import files, terminal
from threadledger.cli.api_client import ApiClient, ApiKey, AsJson, DataDir, Url, connect
from threadledger.common import formatting
from threadledger.common.settings import Settings
from threadledger.errors import BadInput, UnavailableError
from threadledger.pipeline.maintenance_lock import MAX_READ_ATTEMPTS, ReadPreemptedError

if TYPE_CHECKING:
    from threadledger.ledger.backup.format import BackupManifest


def register_commands(app: typer.Typer) -> None:
    app.command("backup")(create_backup)
    app.command("restore")(restore_backup)


def create_backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The ZIP file to write.")],
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Write a consistent copy of a store, also while it runs. It contains secrets and every tenant's content."""
    if str(file) == "-" or (file.exists() and not file.is_file()):
        raise BadInput(f"{file} must name a file, because the backup is read back for validation")
    files.validate_output_path(file, force)
    with (
        terminal.show_spinner("Copying"),
        files.open_output(file) as output_file,
        connect(url, data_dir, api_key) as api,
    ):
        manifest = _download_backup(api, output_file)
    if as_json:
        terminal.print_json({"file": str(file), **manifest.model_dump(mode="json", exclude={"members", "seal_copies"})})
        return
    terminal.print_line(f"Wrote {formatting.pluralize(manifest.records, 'record')} to {terminal.escape_line(file)}.")
    if not manifest.has_seal_key:
        terminal.print_hint(
            "The seal key is not in it. Keep a copy for `restore --seal-key`, or a restore makes a new one."
        )


def _download_backup(api: ApiClient, output_file: IO[bytes]) -> BackupManifest:
    """Download and validate a backup. Start again if a deletion preempts it."""
    from threadledger.ledger.backup.restore import validate_backup

    for _ in range(MAX_READ_ATTEMPTS):
        output_file.seek(0)
        output_file.truncate()
        with api.stream("POST", "backup") as response:
            output_file.writelines(response.iter_bytes())
        output_file.flush()
        os.fsync(output_file.fileno())
        try:
            return validate_backup(Path(output_file.name))
        except ReadPreemptedError:
            continue
        except BadInput:
            raise UnavailableError("the downloaded backup is incomplete; see the server's log") from None
    raise ReadPreemptedError


def restore_backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", exists=True, dir_okay=False, help="From `backup`.")],
    data_dir: Annotated[Path, typer.Option(envvar="THREADLEDGER_DATA_DIR", help="A new or empty directory.")],
    clickhouse_url: Annotated[
        str | None, typer.Option(envvar="THREADLEDGER_CLICKHOUSE_URL", help="A ClickHouse server's empty database.")
    ] = None,
    cluster: Annotated[str | None, typer.Option(envvar="THREADLEDGER_CLUSTER", help="As for `serve`.")] = None,
    seal_key: Annotated[Path | None, typer.Option(envvar="THREADLEDGER_SEAL_KEY", help="As for `serve`.")] = None,
    original_dir: Annotated[
        Path | None, typer.Option(help="The original data directory, if it is not where the backup recorded it.")
    ] = None,
    seal_copy: Annotated[
        list[str] | None, typer.Option(help="A directory or URL with seal copies, besides those the backup recorded.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Restore a backup as a new store, apply later holds, erasures and revocations, and verify it.

    Exits with 1 if it is not intact.
    """
    from threadledger.runtime.restore import restore_store

    settings = Settings(data_dir=data_dir, clickhouse_url=clickhouse_url, cluster=cluster, seal_key=seal_key)
    with terminal.show_spinner("Restoring"):
        result = restore_store(file, settings, original_dir, seal_copy or [])
    manifest, summary, key = result.manifest, result.summary, result.public_key
    report = result.report.model_dump(mode="json")
    if as_json:
        origin = {"records": manifest.records, "taken": manifest.taken.isoformat(), "public_key": key}
        terminal.print_json(origin | summary | {"verify": report})
    else:
        verdict = "It verifies." if report["intact"] else "It does NOT verify; `threadledger verify` reports the cause."
        count = formatting.pluralize(manifest.records, "record")
        terminal.print_line(f"Restored {count}, as of {manifest.taken:%Y-%m-%d %H:%M} UTC. {verdict}")
        if key != manifest.public_key:
            terminal.print_line(f"New records are sealed with another key: {key}")
        for line in _describe_summary(summary):
            terminal.print_line(terminal.escape_line(line))
    raise typer.Exit(0 if report["intact"] else 1)


def _describe_summary(summary: dict[str, Any]) -> Iterator[str]:
    later = summary["later_records"]
    if later["reached"]:
        locations = ", ".join(source["location"] for source in later["sources"] if source["reached"])
        counts = ", ".join(f"{name.replace('_', ' ')}: {count}" for name, count in later["applied"].items())
        yield f"Applied what came after the backup, from {locations} ({counts})."
    else:
        yield (
            "Later erasures, holds and key revocations were NOT applied: neither the original store nor a seal copy"
            " could be reached. Restore again with --original-dir or --seal-copy, or repeat them before serving."
        )
    for source in later["sources"]:
        if source["error"]:
            yield f"Not reached: {source['location']} ({source['error']})."
        if count := source["invalid_entries"]:
            yield f"Entries in {source['location']} that failed authentication and were NOT applied: {count}."
    for hold_id in later["unapplied_holds"]:
        yield f"The hold {hold_id} was NOT applied: no restored record names its user. Place it again."
    if count := summary["voided_approvals"]:
        yield f"Proposals that were claimable and now need new votes: {count}."
