"""The members of a backup archive, and its manifest."""

from datetime import datetime

from pydantic import BaseModel

from threadledger.common.state_file import LEDGER_DIRECTORY
from threadledger.ledger.sealer import OTHER_LOGS_FILE
from threadledger.ledger.signing_keys import HISTORY_FILE, KEY_FILE

FORMAT_VERSION = 1
MANIFEST_MEMBER = "manifest.json"
FAILURE_MEMBER = "failure.txt"
"""Replaces the manifest if the backup failed after the response had started."""
TABLES_PREFIX = "tables/"
FILES_PREFIX = "files/"
"""The members under this prefix have paths relative to the data directory, as the following constants do."""

SEAL_KEY_PATH = f"{LEDGER_DIRECTORY}/{KEY_FILE}"
OTHER_LOGS_PATH = f"{LEDGER_DIRECTORY}/{OTHER_LOGS_FILE}"
COPIED_PATHS = (f"{LEDGER_DIRECTORY}/{HISTORY_FILE}", "webhook.secret", "forwarded.json")
"""Files that are copied unchanged, if they exist."""


class BackupManifest(BaseModel):
    format: int
    taken: datetime
    records: int
    logs: dict[str, int]
    public_key: str
    has_seal_key: bool
    migrations: list[str]
    thread_attribute: list[str]
    user_attribute: list[str]
    members: list[str]
    data_directory: str | None = None
    seal_copies: list[str] = []
    """A restore searches these and `data_directory` for safety records that are newer than the backup."""
