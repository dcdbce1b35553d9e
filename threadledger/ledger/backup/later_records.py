"""Reads the safety records that are newer than a backup, from the original data directory and from seal copies."""

import shlex
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from threadledger.common.settings import DIGEST_KEY_FILE
from threadledger.common.timestamps import ns_to_datetime
from threadledger.errors import BadInput
from threadledger.ledger import seal_replication
from threadledger.ledger.backup.format import FILES_PREFIX, BackupManifest
from threadledger.ledger.backup.safety_journal import JOURNAL_FILE, EntryCodec, RecordId
from threadledger.records.attested.exports import BackupTaken
from threadledger.records.record import Record

type SourceKind = Literal["data_directory", "seal_copy"]


class Source(BaseModel):
    kind: SourceKind
    location: str
    reached: bool = False
    error: str | None = None
    invalid_entries: int = 0


class ReplayResult(BaseModel):
    reached: bool
    """Whether any source had the original's records up to the backup or later."""
    sources: list[Source]
    applied: dict[str, int]
    unapplied_holds: list[str]
    """Ids of active holds on a user whom the seal copies identify by digest, and whom no restored record names."""


@dataclass
class LaterRecords:
    """The authenticated safety records of all sources, and the outcome of reading each source."""

    manifest: BackupManifest
    codec: EntryCodec
    sources: list[Source] = field(default_factory=list)
    records: dict[RecordId, Record] = field(default_factory=dict)

    def read_data_directory(self, directory: Path) -> Source:
        journal = directory / JOURNAL_FILE
        source = self._read_source("data_directory", str(directory), lambda: [journal.read_bytes()])
        if (directory / "log.id").exists() and not journal.exists():
            source.error = (
                f"it has no {JOURNAL_FILE}, which earlier versions did not write. To create it, stop any server on that"
                f" directory and run `threadledger verify --data-dir {shlex.quote(str(directory))}`; then restore again"
            )
        return source

    def read_seal_copy(self, destination: str) -> Source:
        read_contents = partial(seal_replication.read_safety_entries, destination)
        return self._read_source("seal_copy", seal_replication.describe_destination(destination), read_contents)

    def _read_source(self, kind: SourceKind, location: str, read_contents: Callable[[], Iterable[bytes]]) -> Source:
        self.sources.append(source := Source(kind=kind, location=location))
        try:
            entries = self.codec.decode(read_contents())
        except OSError as error:
            source.error = f"{error.filename}: {error.strerror}"
        except seal_replication.SealCopyError as error:
            source.error = str(error)
        else:
            source.invalid_entries = entries.invalid_count
            source.reached = any(map(self._is_backup_or_later, entries.records.values()))
            source.error = None if source.reached else "it has no record of this store from the backup on"
            # The first source wins: a data directory has a held user's id, and a seal copy only its digests.
            self.records = entries.records | self.records
        return source

    def _is_backup_or_later(self, record: Record) -> bool:
        # A format 1 manifest rounds the time to the nearest microsecond, and `ns_to_datetime` rounds it down.
        has_backup_time = abs(ns_to_datetime(record.received) - self.manifest.taken) <= timedelta(microseconds=1)
        is_backup = record.name == BackupTaken.NAME and has_backup_time
        return is_backup or record.seq >= self.manifest.logs.get(record.log_id, 0)


def read_later_records(
    file: Path,
    manifest: BackupManifest,
    target_directory: Path,
    original_directory: Path | None,
    seal_copies: Sequence[str],
) -> LaterRecords:
    """Read the sources that `manifest` lists. `original_directory` and `seal_copies` must be readable too."""
    with zipfile.ZipFile(file) as archive:
        later_records = LaterRecords(manifest, EntryCodec(archive.read(FILES_PREFIX + DIGEST_KEY_FILE).strip()))
    required_sources = []
    if original_directory:
        required_sources.append(later_records.read_data_directory(original_directory.resolve()))
    elif manifest.data_directory and Path(manifest.data_directory) != target_directory.resolve():
        later_records.read_data_directory(Path(manifest.data_directory))
    required_sources += map(later_records.read_seal_copy, seal_copies)
    for destination in manifest.seal_copies:
        if destination not in seal_copies:
            later_records.read_seal_copy(destination)
    for source in required_sources:
        if not source.reached:
            raise BadInput(
                f"later holds, erasures and revocations cannot be read from {source.location}: {source.error}"
            )
    return later_records
