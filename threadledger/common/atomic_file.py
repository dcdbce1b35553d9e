"""Writes small files so that they survive a power loss."""

import os
from collections.abc import Buffer, Callable, Sequence
from pathlib import Path


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes | Sequence[Buffer]) -> None:
    """Replace `path` with `content` atomically, and sync it. Only its owner can read the file."""
    temp_path = path.with_name(path.name + ".new")
    try:
        with os.fdopen(os.open(temp_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)
    sync_directory(path.parent)


def append_durably(path: Path, content: bytes, mode: int = 0o600) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, mode), "ab") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def read_or_create(path: Path, generate_text: Callable[[], str]) -> str:
    """Return the stripped text of `path`. If the file does not exist, first write the result of `generate_text`."""
    if not path.exists():
        write_atomically(path, generate_text().encode() + b"\n")
    return path.read_text(encoding="utf-8-sig").strip()
