"""Directories in which the SDK stores its state."""

import hashlib
import os
import sys
from pathlib import Path

from threadledger_sdk.connection import Connection


def get_state_directory(*parts: str) -> Path:
    """Return a path under the user's state directory, which, unlike the temporary directory, survives a reboot."""
    base = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return base.joinpath("threadledger", *parts)


def create_private_directory(directory: Path) -> Path:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if sys.platform != "win32" and directory.stat().st_uid != os.geteuid():
        raise PermissionError(f"{directory} is owned by another user")
    directory.chmod(0o700)
    return directory


def compute_destination_id(connection: Connection) -> str:
    """Hash the URL and API key. The key selects the tenant, so it is part of the destination."""
    return hashlib.sha256(f"{connection.url} {connection.api_key}".encode()).hexdigest()[:16]
