"""A small, complete program for each framework that sends one thread to threadledger."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

THREAD_ID = "order-42"


@dataclass(frozen=True)
class Snippet:
    """A setup example. Its `code` reads the server address from OTEL_EXPORTER_OTLP_ENDPOINT."""

    name: str
    title: str
    language: str
    install: str
    code: str
    note: str


@cache
def load_snippets() -> list[Snippet]:
    document = tomllib.loads(files(__name__).joinpath("snippets.toml").read_text(encoding="utf-8"))
    snippets = []
    for name, entry in document["snippets"].items():
        language = entry.get("language", "python")
        language_defaults = document[language]
        code = (
            entry["code"]
            .replace("<imports>", language_defaults["imports"])
            .replace("<exporter>", language_defaults["exporter"])
        )
        install = f"{language_defaults['install']} {entry['packages']} {language_defaults['packages']}"
        snippets.append(Snippet(name, entry["title"], language, install, code, entry["note"]))
    return snippets
