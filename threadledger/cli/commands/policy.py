"""`threadledger policy`: validates a file, tests it on history, submits it, and shows stored versions."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from threadledger.cli import options, terminal
from threadledger.cli.api_client import ApiKey, AsJson, DataDir, Tenant, Url, connect
from threadledger.cli.tables import print_table
from threadledger.errors import BadInput

if TYPE_CHECKING:
    from threadledger.processors.policy import Policy

File = Annotated[Path, typer.Argument(help="The policy (YAML).")]

_MAX_EXAMPLES = 10


def register_commands(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Validate, test and submit a policy, or show stored versions.")
    group.command("check")(check_policy)
    group.command("test")(run_dry_run)
    group.command("submit")(submit_policy)
    group.command("show")(show_policy)
    app.add_typer(group, name="policy")


def _read_policy(file: Path) -> Policy:
    from threadledger.common import yaml_loader
    from threadledger.processors.policy import Policy

    try:
        return Policy.parse(yaml_loader.read_text(file))
    except BadInput as error:
        raise BadInput(f"{file} is not a usable policy:\n{error}") from None


def check_policy(file: File, as_json: AsJson = False) -> None:
    """Validate a policy and report errors by line. Needs no server."""
    from threadledger.processors.policy import lint

    policy = _read_policy(file)
    document, warnings = policy.document, lint.find_warnings(policy)
    counts = {"tools": len(document.tools), "rules": len(document.rules), "budgets": len(document.budgets)}
    if as_json:
        typer.echo(json.dumps({"version": policy.version, "digest": policy.digest, **counts, "warnings": warnings}))
        return
    for warning in warnings:
        terminal.print_hint(f"warning: {warning}")
    typer.echo(f"Valid: version {policy.version} ({', '.join(f'{name}: {count}' for name, count in counts.items())})")


def run_dry_run(
    file: File,
    threads: Annotated[int, typer.Option(min=1, help="How many of the latest threads to evaluate.")] = 1000,
    since: options.Since = None,
    fail_on_new: Annotated[bool, typer.Option("--fail-on-new", help="Exit with 1 if it finds anything new.")] = False,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Show what a draft would have found in stored history. Changes nothing."""
    body = {"text": _read_policy(file).text, "threads": threads, "since": since}
    with terminal.show_spinner("Testing the draft"), connect(url, data_dir, api_key, tenant) as api:
        result = api.post("policy/test", body)
    if as_json:
        typer.echo(json.dumps(result))
    else:
        _print_dry_run(result)
    if fail_on_new and result["new"]:
        raise typer.Exit(1)


def _print_dry_run(result: dict[str, Any]) -> None:
    for warning in result["warnings"]:
        terminal.print_hint(f"warning: {warning}")
    new_count, removed_count = (sum(kind[column] for kind in result["kinds"]) for column in ("new", "gone"))
    typer.echo(f"Draft {result['version']} on {result['threads']:,} threads and {result['spans']:,} spans.")
    typer.echo(f"Findings: {new_count:,} new, {removed_count:,} removed.")
    if result["more_threads"]:
        typer.echo("Older threads were omitted; raise --threads to include them.")
    typer.echo()
    print_table(("Finding", "Now", "Draft", "New", "Gone"), (kind.values() for kind in result["kinds"]))
    rule_rows = [(usage["rule"] or "(default)", usage["verdict"], usage["calls"]) for usage in result["rules"]]
    typer.echo()
    print_table(
        ("Rule", "Verdict", "Calls"), [*rule_rows, *((rule, "never matched", 0) for rule in result["unused_rules"])]
    )
    typer.echo()
    print_table(
        ("Thread", "Newly found"),
        ((finding["thread_id"], finding["summary"]) for finding in result["new"][:_MAX_EXAMPLES]),
    )


def submit_policy(
    file: File, url: Url = None, data_dir: DataDir = None, api_key: ApiKey = None, as_json: AsJson = False
) -> None:
    """Activate a policy, or propose it where changes need approval."""
    text = _read_policy(file).text
    with connect(url, data_dir, api_key) as api:
        result = api.request("PUT", "policy", json={"text": text})
    if as_json:
        typer.echo(json.dumps(result))
        return
    for warning in result["warnings"]:
        terminal.print_hint(f"warning: {warning}")
    if result["in_force"]:
        typer.echo(f"Version {result['version']} is active.")
        return
    proposal = result["proposal"]
    typer.echo(
        f"Version {result['version']} is pending as proposal {proposal['id']}; approvals missing: "
        f"{proposal['missing']}."
    )


def show_policy(
    version: Annotated[str, typer.Argument(help="A version, or its first digits.")] = "current",
    list_: Annotated[bool, typer.Option("--list", help="List the versions.")] = False,
    diff: Annotated[bool, typer.Option("--diff", help="Show what changed from the version before.")] = False,
    against: Annotated[str | None, typer.Option(help="Show what changed from this version.")] = None,
    default: Annotated[bool, typer.Option("--default", help="Print the built-in policy. Needs no server.")] = False,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Print the active policy, or a stored version."""
    from urllib.parse import quote

    if default:
        from threadledger.processors.policy import DEFAULT_TEXT

        terminal.print_json({"text": DEFAULT_TEXT}) if as_json else terminal.write_document(DEFAULT_TEXT)
        return
    with connect(url, data_dir, api_key) as api:
        response = api.get("policies") if list_ else api.get(f"policies/{quote(version, safe='')}", against=against)
    if as_json:
        typer.echo(json.dumps(response))
    elif list_:
        rows = (
            (entry["version"], entry["effective"][:19], entry["actor"], entry["name"]) for entry in response["items"]
        )
        print_table(("Version", "Effective (UTC)", "By", "Name"), rows)
    else:
        terminal.print_hint(f"Version {response['version']}, effective {response['effective']}, by {response['actor']}")
        terminal.write_document(response["diff"] if diff or against else response["text"])
