"""The image's entry point: runs `threadledger` with its arguments.

Under Compose, THREADLEDGER_SECRETS names a directory with the ClickHouse URL. The initial API keys are written there
too, because a server with no key listens only on loopback.
"""

import os
import sys
from pathlib import Path

from threadledger.cli.api_client import connect
from threadledger.common.atomic_file import write_atomically
from threadledger.errors import ThreadledgerError
from threadledger.runtime import tuning

READ_PERMISSIONS = ["read_totals", "read_content"]
INITIAL_KEYS: dict[str, dict[str, object]] = {
    "agents": {"permissions": ["ingest"]},
    "reader": {"permissions": READ_PERMISSIONS},
    "demo": {"permissions": ["ingest", *READ_PERMISSIONS], "tenant": "demo"},
}


def create_initial_keys(directory: Path) -> None:
    """Create each key whose file does not exist, so that a revoked key is not created again."""
    if missing_names := [name for name in INITIAL_KEYS if not (directory / f"{name}.key").exists()]:
        tuning.tune_process()
        with connect(data_dir=Path(os.environ["THREADLEDGER_DATA_DIR"]), create=True) as api:
            for name in missing_names:
                write_atomically(
                    directory / f"{name}.key", api.post("keys", {"name": name, **INITIAL_KEYS[name]})["secret"].encode()
                )


def main() -> None:
    if secrets_path := os.environ.get("THREADLEDGER_SECRETS"):
        directory = Path(secrets_path)
        os.environ.setdefault("THREADLEDGER_CLICKHOUSE_URL", (directory / "clickhouse-url").read_text(encoding="utf-8"))
        if sys.argv[1:2] == ["serve"]:
            create_initial_keys(directory)
    os.execv(sys.executable, [sys.executable, "-m", "threadledger", *sys.argv[1:]])


if __name__ == "__main__":
    try:
        main()
    except (ThreadledgerError, OSError) as error:
        sys.exit(f"error: {error}")
