"""Refuses to open a store that has lost its digest key, its seal key or its database, unless the loss is accepted."""

import secrets
from pathlib import Path

from threadledger.common.atomic_file import read_or_create
from threadledger.common.settings import DIGEST_KEY_FILE, Settings
from threadledger.common.state_file import LEDGER_DIRECTORY
from threadledger.errors import BadInput
from threadledger.ledger import signing_keys
from threadledger.ledger.sealer import read_saved_seals
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import seals

_MIN_DIGEST_KEY_LENGTH = 32
_SAMPLED_SEAL_COUNT = 16
_RECOVERY_STEPS = {
    "digest-key": "Restore the original (a backup has it as files/digest.key), or name a copy with --digest-key-file",
    "seal-key": "Restore the original, or name it with --seal-key",
    "database": "Check --clickhouse-url, restore the database, or run `threadledger restore` into a new directory",
}
_CONSEQUENCES = {
    "digest-key": "holds and erasures by user then miss the pseudonyms stored so far, and open proposals are void",
    "seal-key": "a new key then signs, and auditors need both public keys",
    "database": "`verify` then reports the lost records",
}


class StartupChecks:
    def __init__(self, settings: Settings) -> None:
        if unknown_names := set(settings.accept_lost) - _RECOVERY_STEPS.keys():
            raise BadInput(f"--accept-lost takes one of {', '.join(_RECOVERY_STEPS)}, not {min(unknown_names)!r}")
        self._settings, self._ledger_directory = settings, settings.data_dir / LEDGER_DIRECTORY
        self._key_file = settings.digest_key_file or settings.data_dir / DIGEST_KEY_FILE
        self._is_key_new = not self._key_file.exists()
        self._voucher_secrets = signing_keys.read_voucher_secrets(self._ledger_directory)
        self._local_seals, self._other_seals = read_saved_seals(self._ledger_directory)
        self.accepted_losses: set[str] = set()

    def check_data_directory(self) -> bytes:
        """Return the digest key, which is generated if the store is new. Call this before the database is opened."""
        settings = self._settings
        if self._is_key_new and self._voucher_secrets:
            self._report_wrong_digest_key()
        if signer_keys := {row.public_key for row in self._local_seals}:
            self._check_seal_key(signer_keys)
        if not settings.clickhouse_url and not (settings.data_dir / "clickhouse").exists():
            self._report_missing_database(f"{settings.data_dir / 'clickhouse'} is missing")
        digest_key = _read_digest_key(self._key_file)
        if self._voucher_secrets and signing_keys.derive_voucher_secret(digest_key).hex() not in self._voucher_secrets:
            self._report_wrong_digest_key()
        return digest_key

    def check_database(self, client: ClickHouseClient, digest_key: bytes) -> None:
        log_id_file = self._settings.data_dir / "log.id"
        if not self._local_seals and (rows := seals.list_latest_seals(client, log_id_file.read_text().strip(), 1)):
            self._check_seal_key({rows[0].public_key})  # the saved seals were lost too
        if not seals.has_rows(client):
            location = self._settings.data_dir / "clickhouse" if client.is_embedded else client.database
            self._report_missing_database(f"the database {location} is empty")
        elif not self._voucher_secrets and not self._settings.coordinator_url:
            # A new data directory knows no key, so the vouchers of the stored seals identify the store's key.
            secret = signing_keys.derive_voucher_secret(digest_key)
            rows = seals.list_recent_seals(client, _SAMPLED_SEAL_COUNT)
            if rows and not any(signing_keys.compute_voucher(secret, row.hmac_message) == row.voucher for row in rows):
                if self._is_key_new and "digest-key" not in self._settings.accept_lost:
                    self._key_file.unlink()
                self._report_wrong_digest_key()

    def _check_seal_key(self, signer_keys: set[str]) -> None:
        key_file = self._settings.seal_key or self._ledger_directory / signing_keys.KEY_FILE
        if not key_file.exists():
            self._report_loss("seal-key", f"the seal key {key_file} is missing, but this store has signed seals")
        elif not signing_keys.is_signer_or_successor(self._ledger_directory, key_file, signer_keys):
            self._report_loss("seal-key", f"the seal key {key_file} is not the key of this store")

    def _report_wrong_digest_key(self) -> None:
        state = "is missing, but this store has records" if self._is_key_new else "is not the key of this store"
        self._report_loss("digest-key", f"the digest key {self._key_file} {state}")

    def _report_missing_database(self, description: str) -> None:
        if record_count := sum(row.size for row in (*self._local_seals, *self._other_seals)):
            self._report_loss("database", f"{description}, but this store has sealed {record_count} records")

    def _report_loss(self, name: str, description: str) -> None:
        if name not in self._settings.accept_lost:
            raise BadInput(
                f"{description}. {_RECOVERY_STEPS[name]}. If it is permanently lost, run `threadledger serve` once with"
                f" `--accept-lost {name}`: {_CONSEQUENCES[name]}"
            )
        self.accepted_losses.add(name)


def _read_digest_key(path: Path) -> bytes:
    try:
        digest_key = read_or_create(path, secrets.token_hex).encode()
    except UnicodeDecodeError:
        raise BadInput(f"the digest key in {path} is not text. {_RECOVERY_STEPS['digest-key']}") from None
    if len(digest_key) < _MIN_DIGEST_KEY_LENGTH:
        raise BadInput(
            f"the digest key in {path} has {len(digest_key)} characters; the minimum is {_MIN_DIGEST_KEY_LENGTH}."
            f" {_RECOVERY_STEPS['digest-key']}, or delete the file"
        )
    return digest_key
