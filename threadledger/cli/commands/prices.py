"""`threadledger prices`: check a file, look a price up, and list the models that have none."""

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from threadledger.cli import options
from threadledger.cli.api_client import ApiKey, AsJson, DataDir, Tenant, Url, connect
from threadledger.cli.tables import print_table
from threadledger.errors import BadInput, NotFoundError

if TYPE_CHECKING:
    from threadledger.processors.pricing import Prices


def register_commands(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Check a prices file, look a price up, list unpriced models.")
    group.command("check")(check_prices)
    group.command("quote")(show_quote)
    group.command("unpriced")(list_unpriced)
    app.add_typer(group, name="prices")


def _read_prices(file: Path | None) -> Prices:
    from threadledger.common import yaml_loader
    from threadledger.processors.pricing import Prices

    try:
        return Prices.parse_and_validate(yaml_loader.read_text(file) if file else "")
    except BadInput as error:
        raise BadInput(f"{file} is not a usable prices file:\n{error}") from None


def check_prices(
    file: Annotated[Path, typer.Argument(help="The prices file (YAML).")], as_json: AsJson = False
) -> None:
    """Validate a prices file and report errors by line. Needs no server."""
    from threadledger.processors.pricing.model_resolver import suggest_provider

    prices = _read_prices(file)
    for provider in sorted({entry.provider for entry in prices.file.models}):
        if suggestion := suggest_provider(provider):
            typer.echo(
                f"Warning: provider {provider!r} matches only spans with that exact provider. Did you mean "
                f"{suggestion!r}?",
                err=True,
            )
    counts = {section: len(entries) for section, entries in prices.file}
    if as_json:
        typer.echo(json.dumps({"version": prices.version, **counts}))
    else:
        typer.echo(
            f"Valid: version {prices.version} ({', '.join(f'{name}: {count}' for name, count in counts.items())})"
        )


def show_quote(
    model: Annotated[str, typer.Argument(help="The model, as spans name it.")],
    provider: Annotated[str, typer.Option(help="The provider, as spans name it.")] = "",
    service_tier: Annotated[str, typer.Option(help="Such as batch, flex or priority.")] = "",
    at: Annotated[str | None, typer.Option(help="The call's date or time. [default: now]")] = None,
    input_tokens: Annotated[int, typer.Option(min=0, help="The prompt's size, for context tiers.")] = 0,
    prices: Annotated[Path | None, typer.Option(envvar="THREADLEDGER_PRICES", help="A prices file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the rates that a call would get, and their source. Needs no server."""
    from threadledger.common.money import format_decimal
    from threadledger.processors.pricing.schema import parse_timestamp_ns

    try:
        timestamp_ns = parse_timestamp_ns(at) if at else time.time_ns()
    except ValueError as error:
        raise BadInput(f"--at {error}") from None
    quote = (
        _read_prices(prices).get_schedule(provider, model, "", service_tier).compute_quote(timestamp_ns, input_tokens)
    )
    if quote is None:
        raise NotFoundError(f"{model} is unpriced; name its --provider, or add it to a prices file")
    rates = {kind: format_decimal(rate if kind == "per_call" else rate * 10**6) for kind, rate in quote.rates.items()}
    if quote.is_input_only:
        rates = {kind: rate for kind, rate in rates.items() if kind not in ("output", "reasoning", "output_audio")}
    if as_json:
        typer.echo(json.dumps({"source": quote.source, "rates": rates}))
        return
    typer.echo(f"Source: {quote.source}")
    print_table(("Kind", "Dollars (for a million tokens, or one call)"), rates.items())


def list_unpriced(
    since: options.Since = None,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="How many models to list.")] = 100,
    url: Url = None,
    data_dir: DataDir = None,
    api_key: ApiKey = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """List the models that have no price, those with the most tokens first."""
    with connect(url, data_dir, api_key, tenant) as api:
        response = api.get("prices/unpriced", since=since, limit=limit)
    if as_json:
        typer.echo(json.dumps(response))
    elif not response["items"]:
        typer.echo("No model call is unpriced.")
    else:
        counts = ("calls", "input_tokens", "output_tokens", "calls_without_usage")
        rows = (
            (model["provider"], model["model"], *(f"{model[name]:,}" for name in counts), model["last_seen"][:10])
            for model in response["items"]
        )
        print_table(("Provider", "Model", "Calls", "Input", "Output", "Without usage", "Last seen"), rows)
