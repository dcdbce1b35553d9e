"""Validates a backup, and unpacks it into a new data directory and an empty database.

A backup has no spool and no log id, so the restored store starts a new log and cannot fork the original's.
"""

import contextlib
import hashlib
import re
import shutil
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import filelock
import pyarrow as pa
from pydantic import ValidationError

from threadledger.common.atomic_file import write_atomically
from threadledger.common.settings import DIGEST_KEY_FILE, RESTORING_FILE, SET_ASIDE_DIRECTORY, SETTINGS_FILE, Settings
from threadledger.errors import BadInput, ConflictError, UnavailableError
from threadledger.ledger.backup import format
from threadledger.ledger.backup.format import BackupManifest
from threadledger.pipeline.maintenance_lock import PREEMPTED_MESSAGE, ReadPreemptedError
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import backup as backup_queries
from threadledger.storage.queries import seals
from threadledger.storage.schema.derived_tables import invalidate_tables
from threadledger.storage.schema.migrator import apply_migrations, list_applied_migrations

_FILE_PATHS = (*format.COPIED_PATHS, DIGEST_KEY_FILE, format.SEAL_KEY_PATH, format.OTHER_LOGS_PATH)
_MEMBER_PATTERN = re.compile(
    rf"{format.FILES_PREFIX}({'|'.join(map(re.escape, _FILE_PATHS))}|{SET_ASIDE_DIRECTORY}/\d+\.spool)"
    rf"|{format.TABLES_PREFIX}({'|'.join(seals.BASE_TABLES)})/\d+\.arrows"
)
_LOCK_FILE = "lock"
_NON_DATA_FILES = {_LOCK_FILE, RESTORING_FILE, "lost+found"}


def validate_backup(file: Path) -> BackupManifest:
    """Read the entire backup and return its manifest. Raise BadInput if it is corrupt or incomplete."""
    try:
        with zipfile.ZipFile(file) as archive:
            if format.FAILURE_MEMBER in archive.namelist():
                cause = archive.read(format.FAILURE_MEMBER).decode(errors="replace")
                error_type = ReadPreemptedError if cause == PREEMPTED_MESSAGE else UnavailableError
                raise error_type(f"the backup failed: {cause}")
            manifest = BackupManifest.model_validate_json(archive.read(format.MANIFEST_MEMBER))
            if manifest.format != format.FORMAT_VERSION or not all(map(_MEMBER_PATTERN.fullmatch, manifest.members)):
                raise BadInput(f"{file} was written by a newer threadledger; upgrade to restore it")
            missing_members = set(manifest.members) - set(archive.namelist())
            if corrupt_member := archive.testzip() or min(missing_members, default=None):
                raise BadInput(f"{file} is corrupt: {corrupt_member} is missing or fails its checksum")
            return manifest
    except zipfile.BadZipFile, KeyError, ValidationError, EOFError, zlib.error, RuntimeError, UnicodeDecodeError:
        raise BadInput(f"{file} is not a complete backup, as `threadledger backup` writes it") from None


def unpack_backup(
    file: Path, settings: Settings, manifest: BackupManifest | None = None
) -> tuple[BackupManifest, Settings]:
    """Load the backup, and return the settings with which to open it. This can be repeated after an interruption."""
    manifest, directory = manifest or validate_backup(file), settings.data_dir
    settings = replace(settings, thread_attribute=manifest.thread_attribute, user_attribute=manifest.user_attribute)
    if settings.seal_key and not settings.seal_key.is_file():
        raise BadInput(f"--seal-key {settings.seal_key} is not a file")
    client = ClickHouseClient(directory / "clickhouse", settings.clickhouse_url, settings.cluster)
    marker = directory / RESTORING_FILE
    target_digest = hashlib.sha256(f"{settings.clickhouse_url} {manifest.taken}".encode()).hexdigest().encode()
    directory.mkdir(0o700, parents=True, exist_ok=True)
    if not marker.exists() and _list_data_files(directory):
        raise ConflictError(f"{directory} is not empty; restore into a new directory")
    with contextlib.ExitStack() as exit_stack:
        try:
            exit_stack.enter_context(filelock.FileLock(directory / _LOCK_FILE, timeout=0))
        except filelock.Timeout:
            raise ConflictError(f"{directory} is in use by another threadledger") from None
        directory.chmod(0o700)
        interrupted_log_ids = {path.read_text().strip() for path in directory.glob("log.id")}
        for path in _list_data_files(directory):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if client.is_embedded:
            write_atomically(marker, b"")
        exit_stack.callback(client.close)
        _prepare_database(
            client, manifest, interrupted_log_ids, is_retry=marker.exists() and marker.read_bytes() == target_digest
        )
        write_atomically(marker, target_digest)
        with zipfile.ZipFile(file) as archive:
            for name in manifest.members:
                _unpack_member(name, archive.read(name), directory, client)
        write_atomically(directory / SETTINGS_FILE, settings.serialize_persisted_fields())
    return manifest, settings


def _list_data_files(directory: Path) -> list[Path]:
    return [path for path in directory.iterdir() if path.name not in _NON_DATA_FILES]


def _prepare_database(
    client: ClickHouseClient, manifest: BackupManifest, interrupted_log_ids: set[str], is_retry: bool
) -> None:
    client.open()
    apply_migrations(client)
    if unknown_migrations := set(manifest.migrations) - list_applied_migrations(client):
        raise ConflictError(
            f"the backup is from a newer threadledger (migration {min(unknown_migrations)}); upgrade to restore it"
        )
    log_ids = set(seals.list_log_ids(client))
    if log_ids and not (is_retry and log_ids <= manifest.logs.keys() | interrupted_log_ids):
        raise ConflictError(f"the database {client.database} already contains a ledger; restore into a new one")
    if log_ids:
        backup_queries.truncate_base_tables(client)
    invalidate_tables(client)


def _unpack_member(name: str, content: bytes, directory: Path, client: ClickHouseClient) -> None:
    if name.startswith(format.FILES_PREFIX):
        path = directory / name.removeprefix(format.FILES_PREFIX)
        path.parent.mkdir(0o700, exist_ok=True)
        write_atomically(path, content)
        return
    try:
        rows = pa.ipc.open_stream(content).read_all()
    except pa.ArrowException, OSError:
        raise BadInput(f"the backup is corrupt: {name} cannot be read") from None
    backup_queries.insert_backup_rows(client, name.split("/")[1], rows)
