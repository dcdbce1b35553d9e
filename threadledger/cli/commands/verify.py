"""`threadledger verify`: checks a store, or an evidence file."""

import os
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from threadledger.cli import options, terminal
from threadledger.cli.api_client import ApiClient, ApiKey, AsJson, DataDir, Tenant, Url, connect
from threadledger.cli.terminal import Json, escape_line, print_line
from threadledger.common import formatting
from threadledger.common.formatting import pluralize
from threadledger.errors import BadInput, UnavailableError

if TYPE_CHECKING:
    from threadledger.cli.trust_file import TrustFile
    from threadledger.ledger.signed_notes import PublicKey, Seal
    from threadledger.ledger.verification.trust import TrustedState

_MAX_LISTED_ITEMS = 30
_TRUST_MESSAGES = {
    "first_use": "First use: no earlier key or seal of this store is known here, so its current ones are trusted.",
    "consistent": "The key and the logs are consistent with the last verification from this account.",
    "accepted": "The store's current key and seals are trusted from now on.",
    "inconsistent": "This store contradicts the key or seals of the last verification from this account. If you"
    " replaced it or restored an earlier backup, run this command again with --trust-current.",
}


def register_commands(app: typer.Typer) -> None:
    app.command("verify")(verify_ledger)


def verify_ledger(
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="An evidence file, to check offline.")] = None,
    key: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="The public key that must have sealed it, or its file."),
    ] = None,
    thread: options.Thread = None,
    since: options.Since = None,
    until: options.Until = None,
    seals: Annotated[
        list[str] | None, typer.Option(metavar="LOCATION", help="A file, directory or URL of saved seals.")
    ] = None,
    earlier_key: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Also trust logs that a lost data directory sealed with this."),
    ] = None,
    trust_current: Annotated[
        bool,
        typer.Option("--trust-current", help="Accept a new or restored store: replace the remembered key and seals."),
    ] = False,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Check that nothing was changed, in a store or an evidence file. Exits with 1 if something was.

    It remembers each store's key and latest seals in your state directory, and checks the store against them.
    """
    keys = _read_keys(key)
    with terminal.show_spinner("Verifying"):
        if file is None:
            saved_seals = _read_seals(seals or [])
            request = {"thread_id": thread, "since": since, "until": until, "seals": list(map(str, saved_seals))}
            request["earlier_keys"] = list(map(str, _read_keys(earlier_key)))
            try:
                with connect(url, data_dir, api_key, tenant) as api:
                    report = _verify_store(api, request, keys, saved_seals, trust_current)
            except UnavailableError as error:
                if not getattr(error, "is_corruption", False):
                    raise
                _add_problem(report := {}, "damaged", f"the store is too corrupt to open: {error}")
        elif thread or since or until or seals or earlier_key or tenant or trust_current:
            raise BadInput("an evidence file is always verified entirely, and accepts only --key")
        elif not keys:
            raise BadInput("give the ledger's public key with --key, as `threadledger ledger key` prints it")
        else:
            from threadledger.ledger.evidence.verifier import verify_evidence_file

            report = verify_evidence_file(file, keys).model_dump(mode="json")
    if as_json:
        terminal.print_json(report)
    else:
        _print_report(report)
    raise typer.Exit(0 if report["intact"] else 1)


def _read_keys(values: list[str] | None) -> list[PublicKey]:
    from threadledger.ledger.signed_notes import find_keys

    try:
        # Path.is_file raises for a name that is too long.
        texts = (Path(value).read_bytes() if os.path.isfile(value) else value.encode() for value in values or ())  # noqa: PTH113
        return [key for text in texts for key in find_keys(text)]
    except ValueError as error:
        raise BadInput(str(error)) from None


def _read_seals(locations: list[str]) -> list[Seal]:
    from threadledger.ledger.seal_replication import MAX_SUBMITTED_SEALS, SealCopyError, read_seal_copies
    from threadledger.ledger.signed_notes import Seal

    saved_seals: list[Seal] = []
    for location in locations:
        try:
            seals = list(map(Seal.parse, islice(read_seal_copies(location), MAX_SUBMITTED_SEALS + 1)))
        except SealCopyError as error:
            raise BadInput(f"cannot read the seals at {error}") from None
        if not seals:
            raise BadInput(f"there are no seals in {location}; `threadledger ledger seals` prints them")
        if len(saved_seals := saved_seals + seals) > MAX_SUBMITTED_SEALS:
            raise BadInput(f"--seals takes at most {MAX_SUBMITTED_SEALS:,} seals at once; name the files of fewer days")
    return saved_seals


def _verify_store(
    api: ApiClient, request: Json, keys: list[PublicKey], saved_seals: list[Seal], trust_current: bool
) -> Json:
    """Add the client's own checks to the server's report. The trust file advances only if all of them pass."""
    from threadledger.cli.trust_file import TrustFile
    from threadledger.ledger.verification.trust import TrustedState, check_trusted_state, select_latest_seals

    trust_file = TrustFile(api.location)
    if trust_current:
        request = request | {"trust_current": True}
    elif remembered := trust_file.read():
        request = request | {"trusted_state": remembered.model_dump()}
    report: Json = api.post("ledger/verify", request)

    def check_state(state: TrustedState) -> TrustedState | None:
        problems, next_state = check_trusted_state(
            state,
            lambda log_id, old_size: api.get(f"ledger/logs/{log_id}/consistency", old_size=old_size),
            lambda: api.get("ledger"),
        )
        for problem in problems:
            if problem.message not in {reported["message"] for reported in report["problems"]}:
                _add_problem(report, problem.kind, problem.message)
        return None if problems else next_state

    if keys and not _is_sealed_with(api, keys):
        _add_problem(
            report, "seal", "this server's log is not sealed with that key, nor with one that it handed over to"
        )
    if saved_seals:
        check_state(TrustedState(seals=select_latest_seals(seal for seal in saved_seals if seal.size)))
    report["trust"] = _advance_trust_file(trust_file, check_state, report["intact"], trust_current)
    return report


def _is_sealed_with(api: ApiClient, keys: list[PublicKey]) -> bool:
    from threadledger.ledger.signed_notes import Seal, resolve_successors

    ledger = api.get("ledger")
    trusted_keys = resolve_successors(keys, ledger["handovers"])
    return any(Seal.parse(seal["note"]).note.is_signed_by(trusted_keys) for seal in ledger["seals"][:1])


def _advance_trust_file(
    trust_file: TrustFile,
    check_state: Callable[[TrustedState], TrustedState | None],
    is_intact: bool,
    trust_current: bool,
) -> Json:
    from threadledger.ledger.verification.trust import TrustedState

    with trust_file.lock():
        remembered = None if trust_current else trust_file.read()  # a concurrent run may have advanced it
        next_state = check_state(remembered or TrustedState())
        status = "accepted" if trust_current else "consistent" if remembered else "first_use"
        result: Json = {"status": status if next_state else "inconsistent", "file": str(trust_file.path)}
        if not (next_state and is_intact):
            return result | {"saved": False, "error": None}
        try:
            trust_file.write(next_state)
        except OSError as error:
            return result | {"saved": False, "error": error.strerror}
    return result | {"saved": True, "error": None}


def _add_problem(report: Json, kind: str, message: str) -> None:
    report["intact"] = False
    report.setdefault("problems", []).append({"kind": kind, "message": message})
    counts = report.setdefault("problem_counts", {})
    counts[kind] = counts.get(kind, 0) + 1


def _print_report(report: Json) -> None:
    count = sum(report["problem_counts"].values())
    print_line(("Intact.", "green") if report["intact"] else (f"NOT INTACT: {pluralize(count, 'problem')}.", "red"))
    for problem in (listed_problems := report["problems"][:_MAX_LISTED_ITEMS]):
        location = [
            f"{name} {problem[f'{name}_id']}" for name in ("thread", "trace", "span") if problem.get(f"{name}_id")
        ]
        print_line(
            "  ", escape_line(problem["message"]), (f" ({terminal.join_fields(*location)})" if location else "", "dim")
        )
    if count > len(listed_problems):
        print_line(f"  and {count - len(listed_problems):,} more; --json lists more of them")
    if "logs" in report:
        _print_store(report)
    elif report["intact"]:
        print_line(f"Thread {escape_line(report['thread_id'])} of tenant {escape_line(report['tenant'])}.")
        print_line(f"Exported at {terminal.format_timestamp(report['made'])} UTC by {escape_line(report['made_by'])}.")
        erased = f" Sealed erasures emptied {report['erased_records']:,} of them." if report["erased_records"] else ""
        print_line(f"Proved {pluralize(report['records'], 'record')}, the summary and the report.{erased}")
    if unchecked_items := report.get("not_checked"):
        print_line("Only `threadledger verify` on the whole store checks:")
        for item in unchecked_items:
            print_line(f"  - {escape_line(item)}")


def _print_store(report: Json) -> None:
    copies = pluralize(report["seal_copies"], "seal copy", "seal copies")
    print_line(f"Checked {pluralize(report['records'], 'record')}, {pluralize(report['seals'], 'seal')} and {copies}.")
    print_line(f"Not sealed yet: {pluralize(report['unsealed_records'], 'record')}.")
    for removal in report["removals"][-_MAX_LISTED_ITEMS:]:
        threads = pluralize(len(removal["threads"]), "thread") if removal["threads"] else ""
        records = removal["records"] and pluralize(removal["records"], "record")
        actor = removal["actor"] and f"by {removal['actor']}"
        details = (terminal.format_timestamp(removal["time"]), actor, threads, records, removal["reason"])
        print_line(
            f"{formatting.format_label(escape_line(removal['kind']))} {terminal.join_fields(removal['id'], *details)}"
        )
    if (omitted_count := len(report["removals"]) - _MAX_LISTED_ITEMS) > 0:
        print_line(f"--json also lists {pluralize(omitted_count, 'earlier removal')}.")
    trust = report["trust"]
    if report["intact"] or trust["status"] == "inconsistent":
        print_line(_TRUST_MESSAGES[trust["status"]])
    if trust["error"]:
        terminal.print_hint(
            f"Cannot write {trust['file']}: {trust['error']}. The next run cannot check against this run's key and"
            " seals. Set XDG_STATE_HOME to a writable directory outside the data directory."
        )
    elif trust["saved"] and trust["status"] != "consistent":
        print_line(f"Saved them in {trust['file']}.")
    if report.get("earlier_failure"):
        terminal.print_hint(f"An earlier failure is still recorded: {escape_line(report['earlier_failure'])}.")
    for warning in report["warnings"]:
        terminal.print_hint(warning)
    if set(report["problem_counts"]) == {"derived"}:
        terminal.print_hint(
            "The records that were checked are intact. `threadledger rebuild` repairs the derived tables."
        )
