"""Components that the settings and the policy do not need have no thread."""

import threading

from threadledger.common.settings import Settings
from threadledger.runtime.server import run_server

DEFAULT_THREADS = {
    "http",
    "grpc",
    "intake",
    "shipping",
    "settling",
    "write-monitor",
    "sealer",
    "eraser",
    "safetyjournal",
    "coordinator",
    "trimmer",
}
LIBRARY_AND_POOL_PREFIXES = ("Thread-", "AnyIO", "asyncio", "preparing", "query")


def test_threads_start_only_when_needed(tmp_path):
    existing_threads = set(threading.enumerate())

    def get_thread_names():
        names = {thread.name for thread in set(threading.enumerate()) - existing_threads}
        return {name for name in names if not name.startswith(LIBRARY_AND_POOL_PREFIXES)}

    with run_server(Settings(data_dir=tmp_path / "data", http_port=0, grpc_port=0)) as (application, _):
        assert get_thread_names() == DEFAULT_THREADS
        application.active_policy.activate("budgets: [{name: per-user, per: user, tokens: 1}]", {"actor": "test"})
        assert get_thread_names() == DEFAULT_THREADS | {"budgetwatch"}
    assert get_thread_names() == set()
