"""`threadledger evidence`: one thread as a file that an auditor can check offline."""

import shlex
import zipfile
from pathlib import Path
from typing import Annotated

import typer

from threadledger.cli import files, terminal
from threadledger.cli.api_client import ApiKey, AsJson, DataDir, Tenant, Url, build_thread_path, connect
from threadledger.common import formatting
from threadledger.errors import BadInput


def register_commands(app: typer.Typer) -> None:
    app.command("evidence")(export_evidence)


def export_evidence(
    thread: Annotated[str, typer.Argument(metavar="THREAD", help="The thread's id.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="[default: THREAD.evidence.zip]")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also extract the HTML report to this path.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Write a thread's records, proofs and a printable report into one file."""
    output = output or Path(formatting.build_evidence_filename(thread))
    is_stdout = str(output) == "-"
    if is_stdout and (report or as_json):
        raise BadInput("--report and --json need a file for --output")
    if report and report.resolve() == output.resolve():
        raise BadInput("--report and --output must be two files")
    for path in filter(None, [output, report]):
        files.validate_output_path(path, force)
    with terminal.show_spinner("Proving the records"), connect(url, data_dir, api_key, tenant) as api:
        key = api.get("ledger")["public_key"]
        with api.stream("GET", f"{build_thread_path(thread)}/evidence") as response, files.open_output(output) as file:
            file.writelines(response.iter_bytes())
    if report:
        with zipfile.ZipFile(output) as archive, files.open_output(report) as file:
            file.write(archive.read("report.html"))
    if as_json:
        terminal.print_json({"file": str(output), "report": report and str(report), "public_key": key})
    elif not is_stdout:
        terminal.print_line(
            f"Wrote {output}. " + (f"The report is {report}." if report else "Open report.html inside it.")
        )
        command = shlex.join(["threadledger", "verify", str(output), "--key", key])
        typer.echo(f"Anyone can check it with: {terminal.escape_line(command)}")
