"""`threadledger demo`."""

import contextlib
import signal
import time
from typing import TYPE_CHECKING, Annotated

import typer

from threadledger.cli import terminal
from threadledger.cli.api_client import ApiClient, ApiKey, AsJson, build_thread_path, connect
from threadledger.cli.terminal import Json
from threadledger.runtime import tuning

if TYPE_CHECKING:
    from threadledger.demo.exporter import ExampleLink

_LINK_LIFETIME_SECONDS = 86_400


def register_commands(app: typer.Typer) -> None:
    app.command("demo")(run_demo)


def run_demo(
    # Not read from THREADLEDGER_URL: simulated records must reach a real server only on explicit request.
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Only send the traffic, to this server. It stays there.")
    ] = None,
    api_key: ApiKey = None,
    http_port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="0 selects a free port.")] = 0,
    days: Annotated[int, typer.Option(min=1, max=365, metavar="N", help="Days of simulated history.")] = 21,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="The random seed of the simulated conversations.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Explore a simulated support fleet on a temporary server."""
    if url:
        _send_to_server(url, api_key, days, seed, as_json)
        return
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, _handle_stop_signal)
    with contextlib.suppress(KeyboardInterrupt):
        _serve_demo(http_port, days, seed, as_json)


def _handle_stop_signal(*_: object) -> None:
    """Raise `KeyboardInterrupt` once and ignore later signals, so that cleanup deletes the store."""
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _send_to_server(url: str, api_key: str | None, days: int, seed: int, as_json: bool) -> None:
    from threadledger.demo import exporter

    with connect(url, api_key=api_key) as api:
        example_links = exporter.send_incidents(api, seed)
        _send_days(api, seed, range(days))
        url = str(api.http.base_url.copy_with(userinfo=b"")).rstrip("/")
    tour = [_build_tour_entry(url, example_link) for example_link in example_links if example_link.caption]
    terminal.print_json({"url": url, "tour": tour}) if as_json else _print_tour(tour)


def _serve_demo(port: int, days: int, seed: int, as_json: bool) -> None:
    with contextlib.ExitStack() as exit_stack:
        with terminal.show_spinner("Starting a server"):
            with tuning.freeze_allocations():
                from threadledger.cli.trust_file import TrustFile
                from threadledger.demo import approval_scenarios, exporter, server

            application, url = exit_stack.enter_context(server.run_temporary_server(port))
            operator = exit_stack.enter_context(connect(url, api_key=application.core.local_token))
            exit_stack.enter_context(TrustFile(operator.location).discard_if_created())
            keys = server.create_api_keys(operator)
            agent, lead, finance, visitor = (exit_stack.enter_context(connect(url, api_key=key)) for key in keys)
            example_links = exporter.send_incidents(agent, seed)
            exporter.send_day(agent, seed, 0)
            server.tighten_policy(operator)
            pending_scenario = approval_scenarios.run_scenarios(agent, lead, finance, seed)
            application.core.pipeline.drain()
        link, proposal = (
            visitor.post("sign-in-links", {"seconds": _LINK_LIFETIME_SECONDS})["url"],
            pending_scenario.proposal,
        )
        approval_example = {
            "name": "approval",
            "caption": "A refund waits for your approval",
            "thread_id": proposal["thread_id"],
        }
        tour = [_build_tour_entry(url, example_link) for example_link in example_links if example_link.caption]
        tour.append(approval_example | {"url": f"{url}/approvals/{proposal['id']}"})
        if not as_json:  # print now, so that the user can start while older days are sent
            _print_section("Start here. This link signs you in, once", link)
            _print_tour(tour)
            exports = f"export THREADLEDGER_URL={url}", f"export THREADLEDGER_API_KEY={keys[-1]}"
            _print_section(
                "Or in another terminal (the key also signs in to the pages)", *exports, "threadledger threads"
            )
        _send_days(agent, seed, range(1, days))
        application.core.pipeline.drain()
        if as_json:
            terminal.print_json({"url": url, "api_key": keys[-1], "sign_in": link, "tour": tour})
        terminal.print_hint("Ready. Ctrl-C stops the demo and deletes its data.")
        while not (outcome := pending_scenario.resume_thread()):
            pending_scenario.reapprove_after_edit(lead)
            time.sleep(1)
        terminal.print_hint(f"The agent resumed, and {outcome}: {url}/{build_thread_path(proposal['thread_id'])}")
        while True:
            time.sleep(3600)


def _send_days(api: ApiClient, seed: int, days: range) -> None:
    from threadledger.demo import exporter

    for days_ago in terminal.track_progress(days, "Sending the history"):
        exporter.send_day(api, seed, days_ago)


def _build_tour_entry(url: str, example_link: ExampleLink) -> Json:
    path = build_thread_path(example_link.thread_id) + ("/checkpoints" if example_link.name == "fork" else "")
    if example_link.span:
        path = f"traces/{example_link.span.trace_id}/spans/{example_link.span.span_id}/why"
    return {
        "name": example_link.name,
        "caption": example_link.caption,
        "thread_id": example_link.thread_id,
        "url": f"{url}/{path}",
    }


def _print_tour(tour: list[Json]) -> None:
    for entry in tour:
        _print_section(entry["caption"], entry["url"])


def _print_section(caption: str, *lines: str) -> None:
    """Print `lines` unwrapped under `caption`, so that links stay clickable."""
    typer.secho(caption, bold=True)
    typer.echo("".join(f"  {line}\n" for line in lines))
