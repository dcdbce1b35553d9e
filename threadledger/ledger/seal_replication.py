"""Copies seals and safety journal entries to a directory or URL where the store's operator cannot remove them."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from threadledger.common.atomic_file import append_durably
from threadledger.errors import BadInput
from threadledger.ledger.signed_notes import Seal, find_seals

_SEAL_SUFFIX = ".seals"
_SAFETY_SUFFIX = ".safety"
MAX_SUBMITTED_SEALS = 200_000  # per verification request
_TIMEOUT_SECONDS = 5


class SealCopyError(Exception):
    """A destination could not be written or read. The message contains only the host of a URL."""


def _is_url(destination: str) -> bool:
    return destination.lower().startswith(("http://", "https://"))


def validate_destination(destination: str) -> None:
    if "://" in destination and not _is_url(destination):
        raise BadInput(f"--seal-copy takes a directory or an http(s) URL, not {destination.partition('://')[0]}://")


def _build_error(destination: str, error: OSError | httpx.HTTPError | httpx.InvalidURL) -> SealCopyError:
    if isinstance(error, OSError):
        return SealCopyError(f"{destination}: {error.strerror}")
    cause = f"HTTP {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else type(error).__name__
    return SealCopyError(f"{describe_destination(destination)}: {cause}")


def describe_destination(destination: str) -> str:
    """Return a directory as it is, and only the host of a URL, whose other parts may contain a credential."""
    return str(urlsplit(destination).hostname) if _is_url(destination) else destination


def write_seal_copy(destination: str, seal: Seal) -> None:
    _append_content(destination, seal.log_id, _SEAL_SUFFIX, str(seal).encode())


def write_safety_entries(destination: str, log_id: str, entries: bytes) -> None:
    _append_content(destination, log_id, _SAFETY_SUFFIX, entries)


def read_seal_copies(destination: str) -> Iterator[str]:
    for content in _read_contents(destination, _SEAL_SUFFIX):
        yield from find_seals(content)


def read_safety_entries(destination: str) -> Iterator[bytes]:
    return _read_contents(destination, _SAFETY_SUFFIX)


def _append_content(destination: str, log_id: str, suffix: str, content: bytes) -> None:
    """POST `content` to a URL, or append it to the current day's file for `log_id` in a directory."""
    try:
        if _is_url(destination):
            headers = {"Content-Type": "text/plain; charset=utf-8"}
            httpx.post(destination, content=content, headers=headers, timeout=_TIMEOUT_SECONDS).raise_for_status()
            return
        path = Path(destination).expanduser() / log_id / f"{datetime.now(UTC):%Y-%m-%d}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        append_durably(path, b"\n" + content, 0o666)
    except (OSError, httpx.HTTPError, httpx.InvalidURL) as error:
        raise _build_error(destination, error) from error


def _read_contents(destination: str, suffix: str) -> Iterator[bytes]:
    """Yield the body of a GET response, the content of one file, or that of each file with `suffix` in a directory."""
    try:
        if _is_url(destination):
            yield httpx.get(destination, timeout=_TIMEOUT_SECONDS).raise_for_status().content
            return
        root = Path(destination).expanduser()
        for path in sorted(root.rglob(f"*{suffix}")) if root.is_dir() else [root]:
            yield path.read_bytes()
    except (OSError, httpx.HTTPError, httpx.InvalidURL) as error:
        raise _build_error(destination, error) from error
