"""`threadledger serve`."""

import contextlib
import dataclasses
import inspect
import logging
import signal
import sys
import threading
from typing import Annotated, Any

import typer

from threadledger.common.settings import Settings
from threadledger.runtime import tuning


def run_server(**options: Any) -> None:
    """Receive OTLP, and serve the API and the pages."""
    logging.getLogger("threadledger").setLevel(logging.INFO)
    settings = Settings(**{name: value for name, value in options.items() if value is not None})
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # the start may be waiting for ClickHouse
    with contextlib.ExitStack() as exit_stack:
        with tuning.freeze_allocations():
            from threadledger.runtime import warmup

            warmup.start_pattern_compilation()
            from threadledger.runtime import server

            exit_stack.enter_context(server.run_server(settings))
        wait_for_signal()


def wait_for_signal() -> None:
    """Wait for SIGTERM or Ctrl-C. A second signal ends the process at once, which loses no acknowledged record."""
    stop = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop.set())
    stop.wait()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_DFL)


def _build_parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    option = typer.Option(envvar=f"THREADLEDGER_{field.name.upper()}", **field.metadata)
    default = None if field.default is dataclasses.MISSING else field.default
    annotation = Annotated[field.type, option]  # type: ignore[name-defined]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def register_commands(app: typer.Typer) -> None:
    parameters = [_build_parameter(field) for field in dataclasses.fields(Settings)]
    run_server.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_server.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command("serve")(run_server)
