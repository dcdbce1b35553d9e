"""`threadledger import` and `export`: OTLP files in and out."""

import io
import itertools
import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from threadledger.cli import options
from threadledger.cli.api_client import ApiKey, AsJson, DataDir, Tenant, Url, connect
from threadledger.cli.files import open_output, validate_output_path
from threadledger.cli.terminal import escape_text, track_progress
from threadledger.errors import BadInput

if TYPE_CHECKING:
    from threadledger.receiver.file_reader import FileMessage

_MEDIA_TYPES = {"json": "application/json", "protobuf": "application/x-protobuf"}


def register_commands(app: typer.Typer) -> None:
    app.command("import")(import_files)
    app.command("export")(export_records)


@dataclass
class _InputFile:
    """A file that is read twice: to validate all of it, then to send the validated messages."""

    path: Path
    buffered_bytes: bytes | None = None  # A pipe can be read only once, and a copy on disk would contain its secrets.
    usable_flags: list[bool] = field(default_factory=list)

    def read_messages(self) -> Iterator[FileMessage]:
        from threadledger.receiver import file_reader

        if self.buffered_bytes is None and (str(self.path) == "-" or self.path.is_fifo()):
            self.buffered_bytes = sys.stdin.buffer.read() if str(self.path) == "-" else self.path.read_bytes()
        with self.path.open("rb") if self.buffered_bytes is None else io.BytesIO(self.buffered_bytes) as file:
            yield from file_reader.read_messages(file)

    def validate_messages(self, skip_bad: bool) -> Counter[str]:
        counts: Counter[str] = Counter()

        def report_error(error: object) -> None:
            if not skip_bad:
                raise BadInput(str(error))
            counts["skipped"] += 1
            typer.echo(escape_text(f"skipped: {self.path}: {error}"), err=True)

        try:
            for message in self.read_messages():
                try:
                    records, refusals = message.validate()
                except BadInput as error:
                    records, refusals = {}, [str(error)]
                for refusal in refusals:
                    report_error(refusal)
                counts.update(records)
                counts["other_requests"] += not (records or refusals)
                self.usable_flags.append(any(records.values()))
        except BadInput as error:
            report_error(error)
        return counts

    def read_valid_messages(self) -> Iterator[FileMessage]:
        """Return the validated messages. Any that a Collector appended since are left for the next import."""
        return itertools.compress(itertools.islice(self.read_messages(), len(self.usable_flags)), self.usable_flags)


def import_files(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE...", help="OTLP files, or - for standard input.")],
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Report what cannot be read; import the rest.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Only check the files. Needs no server.")] = False,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Store the spans and log records in OTLP files. If any file is bad, nothing is stored."""
    from threadledger.receiver import file_reader

    sources, counts = [_InputFile(path) for path in paths], Counter[str]()
    for source in track_progress(sources, "Checking"):
        try:
            counts += source.validate_messages(skip_bad)
        except BadInput as error:
            raise BadInput(f"{source.path}: {error}\nNothing was imported. --skip-bad imports the rest.") from None
    if not check:
        messages = itertools.chain.from_iterable(source.read_valid_messages() for source in sources)
        total = sum(sum(source.usable_flags) for source in sources)
        with connect(url, data_dir, api_key, tenant, create=True) as api:
            for signal, encoding, body in file_reader.combine_messages(track_progress(messages, "Importing", total)):
                api.send_otlp(signal, body, _MEDIA_TYPES[encoding])
    spans, logs, ignored_count = counts["traces"], counts["logs"], counts["other_requests"]
    if as_json:
        typer.echo(
            json.dumps({"spans": spans, "log_records": logs, "ignored": ignored_count, "skipped": counts["skipped"]})
        )
        return
    typer.echo(f"{'Found' if check else 'Imported'} {spans:,} spans and {logs:,} log records.")
    if ignored_count:
        typer.echo(f"Ignored {ignored_count:,} requests that contain neither, such as metrics.")


def export_records(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="A new file, or - for standard output.")],
    thread: Annotated[list[str] | None, typer.Option(help="Only this thread. May be repeated.")] = None,
    since: options.Since = None,
    until: options.Until = None,
    signal: Annotated[Literal["traces", "logs", "both"], typer.Option(help="Which records.")] = "both",
    format_: Annotated[
        Literal["json", "protobuf"] | None, typer.Option("--format", help="[default: protobuf for .pb, else json]")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Write stored spans and log records as OTLP. A name that ends in .gz or .zst compresses them."""
    if as_json and str(path) == "-":
        raise BadInput("--json prints a summary, so it needs a FILE for the records")
    validate_output_path(path, force)
    format_ = format_ or ("protobuf" if {".pb", ".binpb", ".proto"} & set(path.suffixes) else "json")
    params = {"format": format_, "signal": signal, "thread_id": thread, "since": since, "until": until}
    with (
        connect(url, data_dir, api_key, tenant) as api,
        api.stream("GET", "export", params=params) as response,
        open_output(path, compress=True) as file,
    ):
        for chunk in track_progress(response.iter_bytes(), "Exporting"):
            file.write(chunk)
    count = int(response.headers["x-records"])
    typer.echo(json.dumps({"records": count}) if as_json else f"Exported {count:,} records.", err=not as_json)
