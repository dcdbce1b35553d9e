"""Creates the passwords of a Compose stack, in one directory for each service. Existing files are not changed."""

import argparse
import hashlib
import re
import secrets
from pathlib import Path
from string import Template

from threadledger.common.atomic_file import read_or_create, write_atomically

SECRET_PATHS = {
    "Grafana's password for admin": "grafana/admin-password",
    "API key for agents": "threadledger/agents.key",
    "API key for the pages": "threadledger/reader.key",
    "API key for the pages of the tenant demo": "threadledger/demo.key",
}


def create_secrets(directory: Path) -> None:
    def get_secret(path: str) -> str:
        return read_or_create(directory / path, secrets.token_hex)

    get_secret("grafana/admin-password")
    get_secret("grafana/secret-key")
    passwords = {
        "default": get_secret("clickhouse/admin-password"),
        "grafana": get_secret("grafana/clickhouse-password"),
        "threadledger": get_secret("threadledger/clickhouse-password"),
    }
    hashes = {user: hashlib.sha256(password.encode()).hexdigest() for user, password in passwords.items()}
    users, readers = (
        Path(__file__).with_name(name).read_text("utf-8") for name in ("clickhouse-users.xml", "readers.sql")
    )
    grants = re.findall(r"^(GRANT [^;]*) TO threadledger_totals;", readers, re.MULTILINE)
    totals_grants = "".join(f"<query>{grant}</query>" for grant in grants)
    write_atomically(
        directory / "clickhouse/users.xml", Template(users).substitute(hashes, totals=totals_grants).encode()
    )
    url = f"http://threadledger:{passwords['threadledger']}@clickhouse:8123/threadledger"
    write_atomically(directory / "threadledger/clickhouse-url", url.encode())
    # ClickHouse and Grafana run as their own users, and no other service mounts their volumes.
    for path in (*directory.glob("clickhouse/*"), *directory.glob("grafana/*")):
        path.chmod(0o644)


def print_secrets(directory: Path) -> None:
    for label, name in SECRET_PATHS.items():
        path = directory / name
        print(f"{label}: {path.read_text(encoding='utf-8') if path.exists() else '(made by `docker compose up`)'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("action", nargs="?", choices=["make", "show"], default="make")
    options = parser.parse_args()
    (print_secrets if options.action == "show" else create_secrets)(options.directory)
