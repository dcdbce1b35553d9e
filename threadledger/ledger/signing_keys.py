"""The seal key and the voucher secrets. They are stored in files, so database access does not reveal them."""

import hmac
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import BaseModel

from threadledger.common.atomic_file import write_atomically
from threadledger.common.state_file import StateFile
from threadledger.errors import BadInput, ConflictError
from threadledger.ledger.signed_notes import PublicKey, resolve_successors, sign_handover

KEY_FILE = "seal-key.pem"
HISTORY_FILE = "keys.json"


class _KeyHistory(BaseModel):
    handovers: list[str] = []
    voucher_secrets: list[str] = []


def derive_voucher_secret(digest_key: bytes) -> bytes:
    return hmac.digest(digest_key, b"threadledger seal voucher", "sha256")


def compute_voucher(secret: bytes, message: bytes) -> str:
    return hmac.digest(secret, message, "sha256").hex()


def read_voucher_secrets(directory: Path) -> list[str]:
    """Return, in hex, one secret for each digest key with which this data directory has been opened."""
    return StateFile(directory / HISTORY_FILE, _KeyHistory).value.voucher_secrets


def is_signer_or_successor(directory: Path, key_file: Path, signer_keys: set[str]) -> bool:
    """Return whether `key_file` contains one of `signer_keys`, or a successor of one."""
    handovers = StateFile(directory / HISTORY_FILE, _KeyHistory).value.handovers
    trusted_keys = resolve_successors(map(PublicKey.parse, signer_keys), handovers)
    return PublicKey.from_private_key(_read_key(key_file)) in trusted_keys


class SealKeyring:
    """This receiver's signing key, its handover history, and the secret that all receivers share.

    A voucher is an HMAC of a seal row under the shared secret. It distinguishes another receiver's seal from one signed
    with an arbitrary key, and authenticates the columns outside the note. Earlier secrets remain valid.
    """

    def __init__(self, directory: Path, key_file: Path | None, digest_key: bytes) -> None:
        self.key_file = key_file or directory / KEY_FILE
        self._history = StateFile(directory / HISTORY_FILE, _KeyHistory)
        self._secret = derive_voucher_secret(digest_key)

    def load(self) -> None:
        """Read the key, or generate it if the file is missing. Call this after the startup checks, and before use."""
        if not self.key_file.exists():
            self._write_key(Ed25519PrivateKey.generate())
        self.private_key = _read_key(self.key_file)
        if self._secret.hex() not in self._history.value.voucher_secrets:
            self._history.value.voucher_secrets.append(self._secret.hex())
            self._history.save()

    @property
    def public_key(self) -> PublicKey:
        return PublicKey.from_private_key(self.private_key)

    @property
    def handovers(self) -> list[str]:
        return list(self._history.value.handovers)

    def rotate_key(self) -> str:
        """Replace the key, and return the handover note that the old key signed."""
        new_key = Ed25519PrivateKey.generate()
        note = str(sign_handover(self.private_key, PublicKey.from_private_key(new_key)))
        # Save the handover first: after a crash, an unused handover is harmless, but a missing one breaks the chain.
        self._history.value.handovers.append(note)
        self._history.save()
        try:
            self._write_key(new_key)
        except ConflictError:
            self._history.value.handovers.pop()
            self._history.save()
            raise
        self.private_key = new_key
        return note

    def create_voucher(self, message: bytes) -> str:
        return compute_voucher(self._secret, message)

    def verify_voucher(self, message: bytes, voucher: str) -> bool:
        return any(
            hmac.compare_digest(compute_voucher(bytes.fromhex(secret), message).encode(), voucher.encode())
            for secret in self._history.value.voucher_secrets
        )

    def _write_key(self, key: Ed25519PrivateKey) -> None:
        pem = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        try:
            write_atomically(self.key_file, pem)
        except OSError as error:
            raise ConflictError(f"cannot write the seal key to {self.key_file}: {error.strerror}") from error


def _read_key(path: Path) -> Ed25519PrivateKey:
    remedy = "Generate one with `openssl genpkey -algorithm ed25519`, or name a file that does not exist yet."
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
    except OSError as error:
        raise BadInput(f"cannot read the seal key {path}: {error.strerror}") from error
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise BadInput(f"the seal key {path} is not an unencrypted private key in PEM. {remedy}") from error
    if not isinstance(key, Ed25519PrivateKey):
        raise BadInput(f"the seal key {path} is not an Ed25519 key. {remedy}")
    return key
