import shutil

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.support import otlp
from tests.support.server import Server, run_command


@pytest.fixture(scope="module")
def stopped_directory(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("startup") / "data") as server:
        server.send(otlp.encode_traces(otlp.build_chat_span(thread="first")))
        assert server.wait_for_backlog().stop() == 0
    return server.data_dir


def replace_seal_key(path):
    path.write_bytes(Ed25519PrivateKey.generate().private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))


def get_error_message(*arguments):
    result = run_command(*arguments, timeout=60)
    assert result.returncode == 2, result.stderr
    return " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("name", "loss", "break_path", "expected"),
    [
        ("digest.key", "digest-key", lambda path: path.unlink(), "is missing"),
        ("digest.key", "digest-key", lambda path: path.write_text("f" * 64), "is not the key of this store"),
        ("ledger/seal-key.pem", "seal-key", lambda path: path.unlink(), "is missing"),
        ("ledger/seal-key.pem", "seal-key", replace_seal_key, "is not the key of this store"),
        ("clickhouse", "database", shutil.rmtree, "is missing"),
    ],
    ids=["digest key", "replaced digest key", "seal key", "replaced seal key", "database"],
)
def test_loss_is_refused_until_accepted(stopped_directory, tmp_path, name, loss, break_path, expected):
    directory = shutil.copytree(stopped_directory, tmp_path / "data", symlinks=True)
    break_path(directory / name)
    for command in (("serve", "--http-port", 0, "--grpc-port", 0), ("threads",)):
        message = get_error_message(*command, "--data-dir", directory)
        assert f"{name} {expected}" in message and f"--accept-lost {loss}" in message
    with Server(directory, "--accept-lost", loss) as server:
        assert server.stop() == 0
    assert "loss.accepted" in run_command("audit", "--json", "--data-dir", directory).stdout


def test_missing_ledger_directory_is_refused(stopped_directory, tmp_path):
    directory = shutil.copytree(stopped_directory, tmp_path / "data", symlinks=True)
    shutil.rmtree(directory / "ledger")
    assert "seal-key.pem is missing" in get_error_message("threads", "--data-dir", directory)


def test_server_database_must_match_directory(clickhouse, tmp_path):
    with Server(tmp_path / "data", "--clickhouse-url", clickhouse.url) as server:
        server.send(otlp.encode_traces(otlp.build_chat_span(thread="first")))
        assert server.wait_for_backlog().stop() == 0
    serve = ("serve", "--http-port", 0, "--grpc-port", 0, "--data-dir")
    assert "digest.key is missing" in get_error_message(*serve, tmp_path / "new", "--clickhouse-url", clickhouse.url)
    assert not (tmp_path / "new" / "digest.key").exists()
    other_database = f"{clickhouse.url}/other"
    assert "database other is empty" in get_error_message(*serve, server.data_dir, "--clickhouse-url", other_database)
    assert "clickhouse is missing" in get_error_message(*serve, server.data_dir)
