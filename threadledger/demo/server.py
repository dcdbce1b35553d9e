"""A server with a temporary data directory and the demo's policy, prices and API keys."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from threadledger.common.settings import Settings
from threadledger.demo.exporter import DemoClient
from threadledger.runtime import server
from threadledger.runtime.application import Application

POLICY_PATH, PRICES_PATH = (Path(__file__).with_name(name) for name in ("policy.yaml", "prices.yaml"))

_API_KEYS: dict[str, dict[str, object]] = {
    "support-desk": {"permissions": ["ingest"]},
    "support-lead-1": {"permissions": ["approve"], "person": "support-lead-1", "roles": ["support-lead"]},
    "finance-1": {"permissions": ["approve"], "person": "finance-1", "roles": ["finance"]},
    "visitor": {
        "permissions": ["ingest", "read_totals", "read_content", "approve", "administer", "operate"],
        "person": "visitor",
        "roles": ["finance"],
    },
}


@contextlib.contextmanager
def run_temporary_server(port: int) -> Iterator[tuple[Application, str]]:
    """Run a server for the duration of the context, and yield it with its URL."""
    with tempfile.TemporaryDirectory(prefix="threadledger-demo-") as data_directory:
        settings = Settings(
            data_dir=Path(data_directory), http_port=port, grpc_port=0, policy=POLICY_PATH, prices=PRICES_PATH
        )
        with server.run_server(settings) as running:
            yield running


def create_api_keys(operator: DemoClient) -> list[str]:
    """Create keys for the agents, a support lead, a finance reviewer and the visitor.

    Return the secrets in that order.
    """
    return [operator.post("keys", {"name": name} | key)["secret"] for name, key in _API_KEYS.items()]


def tighten_policy(operator: DemoClient) -> None:
    """Activate the second policy version, in which a large refund needs two approvals."""
    text = POLICY_PATH.read_text(encoding="utf-8").replace("[finance]", "[finance, support-lead]")
    operator.request("PUT", "policy", json={"text": text.replace("quorum: 1", "quorum: 2")})
