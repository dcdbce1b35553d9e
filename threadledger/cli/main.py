"""The `threadledger` command."""

import importlib
import io
import logging
import os
import pkgutil
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from threadledger.cli import commands
from threadledger.cli.terminal import escape_text
from threadledger.errors import ForbiddenError, ThreadledgerError, UnauthenticatedError, UnavailableError
from threadledger.runtime import tuning

EXIT_INVALID_INPUT, EXIT_UNAVAILABLE, EXIT_REFUSED, EXIT_CLOSED_PIPE = 2, 3, 4, 141

_SECTIONS = {
    "Start": ("demo", "serve", "doctor"),
    "Read": ("threads", "thread", "why", "cost", "findings", "tail"),
    "Govern": ("approvals", "policy", "prices", "keys", "audit"),
}
_OTHER_SECTION = "Keep the ledger"


class _CommandGroup(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        listed_names = {name for names in _SECTIONS.values() for name in names}
        width = max(map(len, self.commands))
        for title, names in (_SECTIONS | {_OTHER_SECTION: tuple(sorted(self.commands.keys() - listed_names))}).items():
            with formatter.section(title):
                command_names = (name for name in names if name in self.commands)
                formatter.write_dl(
                    [(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in command_names]
                )

    def invoke(self, ctx: Any) -> Any:
        """Exit with `EXIT_CLOSED_PIPE` on a broken pipe. Typer would use 1, which here means a negative result."""
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(EXIT_CLOSED_PIPE) from None


app = typer.Typer(
    name="threadledger",
    cls=_CommandGroup,
    help="The transaction log for AI agents. To try it, run `threadledger demo`.",
    epilog="Exit codes: 0 success, 1 negative result, 2 invalid input, 3 unavailable, 4 not allowed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"threadledger {version('threadledger')}")
        raise typer.Exit


@app.callback()
def _initialize_process(
    _: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    tuning.tune_process()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    tuning.block_unused_imports()
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [name for name in sys.argv[1:2] if name in names] or names:  # most commands have their module's name
        importlib.import_module(f"{commands.__name__}.{name}").register_commands(app)
    try:
        app(prog_name="threadledger")
    except UnicodeEncodeError as error:
        print(f"threadledger: {error.object[:200]!a} is not valid text", file=sys.stderr)
        sys.exit(EXIT_INVALID_INPUT)
    except (ThreadledgerError, OSError) as error:
        print(f"threadledger: {escape_text(error)}", file=sys.stderr)
        if isinstance(error, UnauthenticatedError | ForbiddenError):
            sys.exit(EXIT_REFUSED)
        sys.exit(EXIT_UNAVAILABLE if isinstance(error, UnavailableError) else EXIT_INVALID_INPUT)
