"""`threadledger doctor`: diagnoses the received traffic."""

import typer

from threadledger.cli import options, terminal
from threadledger.cli.api_client import ApiKey, AsJson, DataDir, Tenant, Url, connect
from threadledger.cli.tables import print_fields
from threadledger.cli.terminal import Json, build_text, escape_line
from threadledger.common import formatting


def register_commands(app: typer.Typer) -> None:
    app.command("doctor")(run_diagnostics)


def run_diagnostics(
    since: options.Since = None,
    service: options.Service = None,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Check the received traffic and report what to fix.

    It checks the 24 hours up to the latest span, or from --since. Exits with 1 if there is a problem.
    """
    with terminal.show_spinner("Checking the traffic"), connect(url, data_dir, api_key, tenant) as api:
        report = api.get("doctor", since=since, service=service)
    if as_json:
        terminal.print_json(report)
    else:
        print_fields((terminal.render_status(check["status"]), _render_check(check)) for check in report["checks"])
        terminal.print_line()
        terminal.print_line(
            f"{formatting.pluralize(report['problems'], 'problem')} to fix."
            if report["problems"]
            else "Nothing to fix."
        )
    if report["problems"]:
        raise typer.Exit(1)


def _render_check(check: Json) -> object:
    details = (f"\n- {escape_line(detail)}" for detail in check["details"])
    return build_text(escape_line(check["summary"]), *details, (check["fix"] and f"\n{check['fix']}", "cyan"))
