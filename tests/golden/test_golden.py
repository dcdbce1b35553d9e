"""Output that a refactoring must not change. After an intended change, run these tests with UPDATE_GOLDEN=1."""

import importlib
import json
import os
import pkgutil
import re
from pathlib import Path

import pytest
import typer

from tests.support import check_corpus
from tests.support.server import ClickHouse, Server
from threadledger.cli import commands
from threadledger.processors.derivation.config import DERIVATION_VERSION

GOLDEN_DIRECTORY = Path(__file__).parent
DERIVED_TABLES = ("spans", "events", "checkpoints", "approvals", "findings", "threads", "traces", "usage_hours")
ARRIVAL_COLUMNS = {"log_id", "seq", "received", "opened", "version", "rules"}
SYNC_TIME_COLUMNS = {"checkpoints.pauses", "events.time", "threads.updated"}  # include the time of the sync run
WORDING_KEYS = {"description", "summary", "title", "operationId"}


def compare_with_golden(name, actual):
    path = GOLDEN_DIRECTORY / f"{name}.json"
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(format_golden(actual))
    assert format_golden(actual).splitlines() == path.read_text().splitlines()


def format_golden(entries):
    """Return JSON with one entry on each line, so that a diff names what changed."""
    lines = (f"{json.dumps(key)}: {json.dumps(entries[key], sort_keys=True, default=str)}" for key in sorted(entries))
    return "{\n" + ",\n".join(lines) + "\n}\n"


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    with ClickHouse(tmp_path_factory.mktemp("golden") / "engine") as clickhouse:
        yield clickhouse


@pytest.fixture(scope="module")
def corpus_server(database, corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("golden")
    (directory / "digest.key").write_text("0" * 64)
    options = ("--policy", GOLDEN_DIRECTORY / "policy.yaml", "--prices", GOLDEN_DIRECTORY / "prices.yaml")
    storage = ("--clickhouse-url", database.url, "--digest-key-file", directory / "digest.key")
    with Server(directory / "data", *options, *storage) as server:
        for recording in sorted(corpus.iterdir()):
            check_corpus.replay_recording(server.url, recording)
        [checkpoint_database] = (corpus / "langgraph-official").glob("*.sqlite")
        check_corpus.sync_checkpoints(server.url, checkpoint_database, "threadledger-sync")
        yield server.wait_for_backlog()


def query_rows(database, sql):
    return json.loads(database.execute_sql(f"{sql} FORMAT JSONCompact"))["data"]


def inline_schemas(value, schemas, is_properties=False, ancestors=()):
    """Return an OpenAPI fragment without wording, and with each `$ref` replaced by its schema."""
    if isinstance(value, list):
        return [inline_schemas(item, schemas, False, ancestors) for item in value]
    if not isinstance(value, dict):
        return value
    if name := value.get("$ref", "").rpartition("/")[2]:
        return "recursive" if name in ancestors else inline_schemas(schemas[name], schemas, False, (*ancestors, name))
    return {
        key: inline_schemas(item, schemas, key == "properties" and not is_properties, ancestors)
        for key, item in value.items()
        if is_properties or key not in WORDING_KEYS
    }


def test_openapi(corpus_server):
    document = corpus_server.http.get("/openapi.json").json()
    for methods in document["paths"].values():
        for operation in methods.values():
            operation["responses"].pop("422", None)
    operations = {
        f"{method.upper()} {path}": inline_schemas(operation, document["components"]["schemas"])
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }
    compare_with_golden("openapi", operations)


def test_table_definitions(corpus_server, database):
    rows = query_rows(database, "SELECT name, create_table_query FROM system.tables WHERE database = 'threadledger'")
    compare_with_golden("tables", {name: re.sub(r" COMMENT '(\\.|[^'])*'", "", sql) for name, sql in rows})


def list_parameters(command, path):
    for index, parameter in enumerate(command.params):
        name = "/".join(parameter.opts + parameter.secondary_opts) if parameter.opts[0].startswith("-") else index
        fields = ("required", "multiple", "nargs", "default", "envvar")
        yield f"{path} {name}", {field: getattr(parameter, field) for field in fields}
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_parameters(subcommand, f"{path} {name}")


def test_command_line():
    app = typer.Typer(add_completion=False)
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register_commands(app)
    compare_with_golden("commands", dict(list_parameters(typer.main.get_command(app), "threadledger")))


def test_derived_rows(corpus_server, database):
    """Stored rows are derived again only when `DERIVATION_VERSION` changes, so any change to them must raise it."""
    checksums = {"DERIVATION_VERSION": DERIVATION_VERSION}
    for table in DERIVED_TABLES:
        columns = [row[0] for row in query_rows(database, f"DESCRIBE {table}") if row[0] not in ARRIVAL_COLUMNS]
        identity = "thread_id" if "thread_id" in columns else "''"
        sums = ", ".join(f"toString(sum(cityHash64({identity}, toString(`{column}`))))" for column in columns)
        [values] = query_rows(database, f"SELECT {sums} FROM {table} FINAL")
        checksums |= {f"{table}.{column}": value for column, value in zip(columns, values, strict=True)}
    checksums = {key: value for key, value in checksums.items() if key not in SYNC_TIME_COLUMNS}
    golden = json.loads((GOLDEN_DIRECTORY / "derived_rows.json").read_text())
    changed_columns = sorted(key for key in checksums | golden if checksums.get(key) != golden.get(key))
    assert "DERIVATION_VERSION" in changed_columns or not changed_columns, (
        f"raise DERIVATION_VERSION: {changed_columns}"
    )
    compare_with_golden("derived_rows", checksums)
