import pkgutil
import re
from functools import partial
from importlib import import_module
from unittest.mock import Mock
from urllib.parse import unquote

import pytest
import typer

from tests.support.server import ROOT
from threadledger.api.app import create_app
from threadledger.cli import commands
from threadledger.common.settings import Settings
from threadledger.web.router import install_pages

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def read_prose(page):
    """Return the text of `page` without fenced code blocks."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def read_anchors(page):
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(page, link):
    path, _, anchor = unquote(link).partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or target.suffix != ".md" or anchor in read_anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`\n]*`", "", read_prose(page)))
    assert [link for link in links if not is_valid_link(page, link)] == []


def test_documented_routes_match_openapi():
    def strip_parameter_names(route):
        return re.sub(r"\{\w+\}", "{}", route)

    paths = create_app(Settings(), Mock(), partial(install_pages, sessions=Mock())).openapi()["paths"]
    served_routes = {
        strip_parameter_names(f"{method.upper()} {path}") for path, methods in paths.items() for method in methods
    }
    documented_routes = re.findall(r"`((?:GET|POST|PUT|PATCH|DELETE) /[^`]*)`", read_prose(ROOT / "docs" / "api.md"))
    assert set(map(strip_parameter_names, documented_routes)) == served_routes


def test_all_commands_are_documented():
    app = typer.Typer()
    for module in pkgutil.iter_modules(commands.__path__):
        import_module(f"{commands.__name__}.{module.name}").register_commands(app)
    documented_commands = re.findall(r"`([a-z-]+)`", read_prose(ROOT / "docs" / "commands.md").partition("\n## ")[0])
    assert set(typer.main.get_command(app).commands) - set(documented_commands) == set()
