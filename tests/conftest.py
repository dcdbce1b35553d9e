import os
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.support.server import ClickHouse, Server, build_environment
from threadledger.runtime import tuning

tuning.tune_process()
_environment = build_environment(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false", DO_NOT_TRACK="1")
os.environ.clear()
os.environ.update(_environment)
_state_directory = tempfile.TemporaryDirectory()
os.environ["XDG_STATE_HOME"] = _state_directory.name
Server.program = None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with tuning.freeze_allocations():
        return (yield)


def pytest_collection_modifyitems(items):
    """Sort slow modules first and fast modules last, to balance the load across workers."""
    slow_prefixes = tuple(
        f"tests/{path}/" for path in ("ledger", "governance/erasure", "pipeline", "runtime", "deploy")
    )
    fast_prefixes = ("tests/processors/", "tests/common/", "tests/records/")
    items.sort(key=lambda item: item.nodeid.startswith(fast_prefixes) - item.nodeid.startswith(slow_prefixes))


@pytest.fixture(autouse=True)
def state_directory(monkeypatch):
    """A per-test state directory, because `verify` keys its trusted state by URL and tests reuse ports."""
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setenv("XDG_STATE_HOME", directory)
        yield Path(directory)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A directory with one subdirectory for each recording."""
    directory = tmp_path_factory.mktemp("corpus")
    for archive in (Path(__file__).parent / "data" / "corpus").glob("*.tar.xz"):
        with tarfile.open(archive) as tar:
            tar.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """One server with default settings, for tests that use unique thread ids."""
    with Server(tmp_path_factory.mktemp("shared") / "data") as process:
        yield process


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server with default settings, empty when the module starts."""
    with Server(tmp_path_factory.mktemp("server") / "data") as process:
        yield process


@pytest.fixture
def disk_path():
    """A temporary directory for durability tests, because `tmp_path` may be in memory."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        yield Path(directory)


@pytest.fixture
def clickhouse(tmp_path):
    with ClickHouse(tmp_path / "engine") as process:
        yield process
