"""Stores the records that a restore must not undo (holds, erasures, expiries, key revocations) outside the database.

The journal is a file in the data directory, and each seal copy gets its entries too. An entry is one line: a record,
encrypted and authenticated under a key derived from the digest key, which every backup contains.
"""

import base64
import binascii
import hashlib
import hmac
import logging
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import orjson
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from pydantic import BaseModel

from threadledger.common.atomic_file import append_durably, write_atomically
from threadledger.common.component import PeriodicComponent
from threadledger.common.state_file import LEDGER_DIRECTORY, StateFile
from threadledger.errors import ConflictError
from threadledger.ledger.seal_replication import SealCopyError, write_safety_entries
from threadledger.pipeline.audit_log import AuditLog
from threadledger.records.attested import registry
from threadledger.records.attested.base import USER_KEY
from threadledger.records.attested.holds import HoldPlaced
from threadledger.records.record import Record

log = logging.getLogger(__name__)

JOURNAL_FILE = f"{LEDGER_DIRECTORY}/safety.journal"
_USER_DIGESTS_KEY = HoldPlaced.get_attributes()["user_digests"].key
_COPY_INTERVAL_SECONDS = 1.0
_ENTRY_PREFIX = "threadledger-safety/1"

type RecordId = tuple[str, int]


@dataclass
class DecodedEntries:
    records: dict[RecordId, Record] = field(default_factory=dict)
    invalid_count: int = 0


class EntryCodec:
    def __init__(self, digest_key: bytes) -> None:
        self._cipher = AESSIV(hmac.digest(digest_key, b"threadledger safety journal", "sha512"))
        self.key_id = hmac.digest(digest_key, b"threadledger safety key id", "sha256")[:8].hex()

    def encode(self, records: Iterable[Record]) -> bytes:
        """Each entry starts with a newline, so that it does not continue a line that a crash truncated."""
        prefix = f"\n{_ENTRY_PREFIX} {self.key_id} ".encode()
        ciphertexts = (self._cipher.encrypt(orjson.dumps(record), None) for record in records)
        return b"".join(prefix + base64.b64encode(ciphertext) + b"\n" for ciphertext in ciphertexts)

    def decode(self, contents: Iterable[bytes]) -> DecodedEntries:
        """Skip other text and the entries of other stores, and count entries that fail authentication."""
        entries, pattern = DecodedEntries(), re.compile(rf"{_ENTRY_PREFIX} {self.key_id} ([A-Za-z0-9+/=]*)".encode())
        for match in (match for content in contents for match in pattern.finditer(content)):
            try:
                record = Record(**orjson.loads(self._cipher.decrypt(base64.b64decode(match[1]), None)))
            except InvalidTag, binascii.Error, ValueError:
                entries.invalid_count += 1
            else:
                entries.records[record.log_id, record.seq] = record
        return entries


class _CopyProgress(BaseModel):
    last_copied: dict[str, RecordId] = {}
    """By the hash of a destination, whose URL may contain a credential."""


class SafetyJournal(PeriodicComponent):
    """Call `add_records` for new audit records, and `refresh` after an erasure, which can remove a hold's user id."""

    def __init__(
        self,
        *,
        audit_log: AuditLog,
        data_directory: Path,
        log_id: str,
        digest_key: bytes,
        destinations: Sequence[str],
        compute_user_digests: Callable[[str, str], list[str]],
    ) -> None:
        """`compute_user_digests(tenant, user)` returns a keyed digest of each stored form of a user id."""
        super().__init__("safetyjournal", _COPY_INTERVAL_SECONDS)
        self._audit_log, self._log_id, self._destinations = audit_log, log_id, destinations
        self._compute_user_digests = compute_user_digests
        self._path, self._codec, self._lock = data_directory / JOURNAL_FILE, EntryCodec(digest_key), threading.Lock()
        self._progress = StateFile(self._path.with_name("safety-copies.json"), _CopyProgress)
        # Read here and not in `start`, because components that start earlier already cause calls of `add_records`.
        self._records = self._codec.decode([self._path.read_bytes()] if self._path.exists() else []).records
        self._needs_rewrite = False

    def start(self) -> None:
        self.refresh()

    def refresh(self) -> None:
        self.add_records(self._audit_log.load_records(registry.SAFETY_JOURNAL_NAMES))

    def run_once(self) -> None:
        errors = self._copy_entries()
        with self._lock:
            self._rewrite_file()
        if errors:
            raise ConflictError(f"holds, erasures and revocations could not be copied to {'; '.join(errors)}")

    def stop(self) -> None:
        for error in self._copy_entries():
            log.warning("holds, erasures and revocations could not be copied to %s", error)

    def add_records(self, records: Iterable[Record]) -> None:
        """Add or update entries. None is dropped: the journal matters most when the database has lost records."""
        journaled = {
            (record.log_id, record.seq): record for record in records if record.name in registry.SAFETY_JOURNAL_NAMES
        }
        if not journaled:
            return
        with self._lock:
            new_records = [record for key, record in journaled.items() if key not in self._records]
            self._needs_rewrite |= any(
                USER_KEY not in record.attributes and USER_KEY in self._records.get(key, record).attributes
                for key, record in journaled.items()
            )
            self._records |= journaled
            try:
                if new_records:
                    append_durably(self._path, self._codec.encode(new_records))
                self._rewrite_file()
            except OSError:  # the records are already in the log; `run_once` retries and reports the error
                self._needs_rewrite = True

    def _rewrite_file(self) -> None:
        if self._needs_rewrite:
            write_atomically(self._path, self._codec.encode(self._records.values()))
            self._needs_rewrite = False

    def _copy_entries(self) -> list[str]:
        """Return an error message for each destination that failed."""
        errors, last_copied = [], self._progress.value.last_copied
        for destination in self._destinations:
            key = hashlib.sha256(f"{self._codec.key_id} {destination}".encode()).hexdigest()
            new_records = []
            with self._lock:
                for record_id, record in reversed(self._records.items()):
                    if record_id == last_copied.get(key):
                        break
                    new_records.append(record)
            if not new_records:
                continue
            try:
                entries = self._codec.encode(map(self._replace_user_id, reversed(new_records)))
                write_safety_entries(destination, self._log_id, entries)
                last_copied[key] = new_records[0].log_id, new_records[0].seq
                self._progress.save()
            except (SealCopyError, OSError) as error:
                errors.append(str(error))
        return errors

    def _replace_user_id(self, record: Record) -> Record:
        """Replace a held user's id by keyed digests, because nothing can be erased from a seal copy."""
        attributes = dict(record.attributes)
        if user := attributes.pop(USER_KEY, None):
            attributes[_USER_DIGESTS_KEY] = self._compute_user_digests(record.tenant, user)
        return replace(record, attributes=attributes)
