"""C2SP signed notes with Ed25519, and the two kinds that the log uses: seals and key handovers."""

import contextlib
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

KEY_NAME = "threadledger"
ORIGIN_PREFIX = "threadledger/"
HANDOVER_TITLE = "threadledger key handover"

_ED25519 = b"\x01"
_HASH_PATTERN = r"[A-Za-z0-9+/]{43}="
_SIGNATURES_PATTERN = r"(?:— [^\s+]+ [A-Za-z0-9+/]+=*\n)+"
_NOTE = re.compile(rf"(?s)(.*\n)\n({_SIGNATURES_PATTERN})")
_SEAL_TEXT = re.compile(rf"{ORIGIN_PREFIX}(\S+)\n(0|[1-9][0-9]{{0,18}})\n({_HASH_PATTERN})\n")
_SEAL = re.compile(rf"{_SEAL_TEXT.pattern}\n{_SIGNATURES_PATTERN}")
_PUBLIC_KEY = re.compile(r"([^\s+]+)\+([0-9a-fA-F]{8})\+(A[A-Za-z0-9+/]{43})")


def to_base64(data: bytes) -> str:
    return b64encode(data).decode()


@dataclass(frozen=True)
class PublicKey:
    """A verifier key, written `name+id+key` as the signed-note specification defines."""

    raw: bytes
    name: str = KEY_NAME

    @classmethod
    def from_private_key(cls, private_key: Ed25519PrivateKey) -> PublicKey:
        return cls(private_key.public_key().public_bytes_raw())

    @classmethod
    def parse(cls, text: str) -> PublicKey:
        if match := _PUBLIC_KEY.fullmatch(text.strip()):
            data = b64decode(match[3])
            key = cls(data[1:], match[1])
            if data[:1] == _ED25519 and key.id.hex() == match[2].lower():
                return key
        raise ValueError(
            f"this is not a public key, or it was copied incorrectly: expected {KEY_NAME}+<8 hex digits>+<44 "
            "characters>, "
            "as `threadledger ledger key` prints it"
        )

    @cached_property
    def id(self) -> bytes:
        return sha256(self.name.encode() + b"\n" + _ED25519 + self.raw).digest()[:4]

    def __str__(self) -> str:
        return f"{self.name}+{self.id.hex()}+{to_base64(_ED25519 + self.raw)}"


@dataclass(frozen=True)
class SignedNote:
    """Lines of text, an empty line, and one line for each signature."""

    text: str
    signatures: tuple[tuple[str, bytes], ...] = ()

    @classmethod
    def parse(cls, note: str) -> SignedNote:
        if not (match := _NOTE.fullmatch(note)):
            raise ValueError("this is not a signed note")
        lines = (line.split(" ") for line in match[2].splitlines())
        parsed = cls(match[1], tuple((name, b64decode(signature)) for _, name, signature in lines))
        if str(parsed) != note:
            raise ValueError("a signature is not in canonical base64")
        return parsed

    def add_signature(self, private_key: Ed25519PrivateKey) -> SignedNote:
        signature = (KEY_NAME, PublicKey.from_private_key(private_key).id + private_key.sign(self.text.encode()))
        return self if signature in self.signatures else SignedNote(self.text, (*self.signatures, signature))

    def is_signed_by(self, keys: Iterable[PublicKey]) -> bool:
        """Return whether one of `keys` signed the text. Signatures by other keys are ignored."""
        for key in keys:
            for name, signature in self.signatures:
                if name == key.name and signature[:4] == key.id:
                    try:
                        Ed25519PublicKey.from_public_bytes(key.raw).verify(signature[4:], self.text.encode())
                    except InvalidSignature:
                        return False
                    return True
        return False

    def __str__(self) -> str:
        return self.text + "\n" + "".join(f"— {name} {to_base64(signature)}\n" for name, signature in self.signatures)


@dataclass(frozen=True)
class Seal:
    """A C2SP checkpoint: the signed size and root of one log."""

    log_id: str
    size: int
    root: bytes
    note: SignedNote

    @classmethod
    def sign(cls, log_id: str, size: int, root: bytes, private_key: Ed25519PrivateKey) -> Seal:
        return cls(
            log_id,
            size,
            root,
            SignedNote(f"{ORIGIN_PREFIX}{log_id}\n{size}\n{to_base64(root)}\n").add_signature(private_key),
        )

    @classmethod
    def parse(cls, text: str) -> Seal:
        note = SignedNote.parse(text)
        if not (match := _SEAL_TEXT.fullmatch(note.text)):
            raise ValueError("this note is not a seal")
        return cls(match[1], int(match[2]), b64decode(match[3]), note)

    def __str__(self) -> str:
        return str(self.note)


def find_seals(data: bytes) -> Iterator[str]:
    """Yield the seals in `data`, ignoring other text, and whatever its Unicode encoding and line endings."""
    for match in _SEAL.finditer("".join(f"{line.strip()}\n" for line in _decode_text(data).splitlines())):
        with contextlib.suppress(ValueError):  # a crash can truncate a copy
            yield str(Seal.parse(match[0]))


def find_keys(data: bytes) -> list[PublicKey]:
    """Return the public keys in `data`. Raise ValueError if there is none, or if one is malformed."""
    return [PublicKey.parse(word) for word in [word for word in _decode_text(data).split() if "+" in word] or [""]]


def _decode_text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), errors="replace")


def sign_handover(old_key: Ed25519PrivateKey, new_key: PublicKey) -> SignedNote:
    """Return the note in which `old_key` names `new_key` as its successor."""
    return SignedNote(f"{HANDOVER_TITLE}\n{PublicKey.from_private_key(old_key)}\n{new_key}\n").add_signature(old_key)


def resolve_successors(keys: Iterable[PublicKey], handovers: Iterable[str]) -> set[PublicKey]:
    """Return `keys` and their direct and indirect successors. `handovers` must be ordered oldest first."""
    trusted_keys = set(keys)
    for text in handovers:
        note = SignedNote.parse(text)
        title, old_key, new_key = note.text.splitlines()
        if title == HANDOVER_TITLE and note.is_signed_by(trusted_keys & {PublicKey.parse(old_key)}):
            trusted_keys.add(PublicKey.parse(new_key))
    return trusted_keys
