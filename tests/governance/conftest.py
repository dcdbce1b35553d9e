import pytest

from tests.support.gate import start_gate_server
from tests.support.identity import Provider


@pytest.fixture(scope="session")
def deployment(tmp_path_factory):
    with (
        Provider() as provider,
        start_gate_server(tmp_path_factory.mktemp("gate"), *provider.options) as gate_deployment,
    ):
        gate_deployment.provider = provider
        yield gate_deployment
