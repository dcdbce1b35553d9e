"""An owner-only directory that stores each record from its creation until the server acknowledges it.

The thread that creates a record appends it to a segment, so a killed process loses no span that had ended. A segment is
a file named `<created_ns>-<marker>.<signal>`. While its single writer can append to it, it is locked and its name ends
in `.open`.
"""

import contextlib
import io
import os
import re
import struct
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from threadledger_sdk.paths import create_private_directory

if sys.platform != "win32":
    import fcntl

_SEGMENT_NAME_PATTERN = re.compile(r"\d{20}-[0-9a-f]{24}\.(traces|logs)(\.open)?")
_OPEN_SUFFIX = ".open"
_MARKER_BYTES = 12
_RECORD_HEADER = struct.Struct("<II")  # a record's length and CRC-32, which follow the marker
_BLOCK_BYTES = 4096
_MAX_SEGMENT_BYTES = 1 << 20
_MAX_SEGMENT_AGE_NS = 60 * 10**9
_SEAL_LOCK_TIMEOUT_SECONDS = 0.1


class BufferFullError(Exception):
    """The record would exceed the buffer's size limit."""


@dataclass(slots=True)
class _Segment:
    path: Path
    file: io.FileIO
    marker: bytes  # prefixes each record; random, so that record content cannot imitate a record boundary
    created_ns: int
    size_bytes: int = 0

    def should_rotate(self) -> bool:
        """Return True if the segment has reached its size or age limit, or its file was deleted."""
        is_expired = time.time_ns() - self.created_ns >= _MAX_SEGMENT_AGE_NS
        return is_expired or self.size_bytes >= _MAX_SEGMENT_BYTES or not os.fstat(self.file.fileno()).st_nlink


class Buffer:
    def __init__(self, directory: Path, limit_bytes: int) -> None:
        self.directory = create_private_directory(directory)
        self._limit_bytes = limit_bytes
        self._mutex = threading.RLock()  # reentrant: a finalizer or signal handler may end a span during an append
        self._open_segments: dict[str, _Segment] = {}
        self._delivery_lock_fd: int | None = None
        self._appended_bytes = self._max_appended_bytes = 0  # cumulative, for this process only
        self.refresh_capacity()

    def reset_after_fork(self) -> None:
        """Close inherited file descriptors, which would otherwise keep their locks after the parent exits."""
        self._mutex = threading.RLock()
        while self._open_segments:
            self._open_segments.popitem()[1].file.close()
        if self._delivery_lock_fd is not None:
            os.close(self._delivery_lock_fd)
            self._delivery_lock_fd = None

    def append_record(self, signal: str, body: bytes) -> None:
        """Append `body` to the open segment of `signal`. Raise `BufferFullError` or `OSError` on failure.

        `read_segment` skips the partial record that a failed write leaves.
        """
        header = _RECORD_HEADER.pack(len(body), zlib.crc32(body))
        if sys.is_finalizing():  # other threads have been terminated, possibly while holding the mutex
            self._mutex = threading.RLock()
        with self._mutex:
            try:
                self._write_record(signal, header + body)
            except ValueError:  # a signal handler flushed during the write and closed the file
                self._write_record(signal, header + body)

    def _write_record(self, signal: str, record: bytes) -> None:
        segment = self._open_segments.get(signal)
        if segment and segment.should_rotate():
            self.seal_segments()
            segment = None
        required_bytes = _MARKER_BYTES + len(record)
        if not segment:
            required_bytes = max(required_bytes, _BLOCK_BYTES)
        if self._appended_bytes + required_bytes > self._max_appended_bytes:
            raise BufferFullError
        segment = segment or self._open_segments.setdefault(signal, self._create_segment(signal))
        self._appended_bytes += required_bytes
        remaining = segment.marker + record
        segment.size_bytes += len(remaining)
        while remaining:
            remaining = remaining[segment.file.write(remaining) :]

    def _create_segment(self, signal: str) -> _Segment:
        if not self.directory.exists():
            create_private_directory(self.directory)
        while True:
            created_ns, marker = time.time_ns(), os.urandom(_MARKER_BYTES)
            path = self.directory / f"{created_ns:020d}-{marker.hex()}.{signal}{_OPEN_SUFFIX}"
            file = io.FileIO(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600))
            if _try_lock(file.fileno()) is not False and path.exists():
                return _Segment(path, file, marker, created_ns)
            file.close()  # another process sealed it as abandoned before it was locked

    def seal_segments(self) -> None:
        """Close this process's open segments, which makes them available for delivery."""
        # A signal handler that interrupted an append may be waiting for the calling thread.
        if not self._mutex.acquire(timeout=_SEAL_LOCK_TIMEOUT_SECONDS):
            return
        try:
            while self._open_segments:
                _, segment = self._open_segments.popitem()
                with contextlib.suppress(OSError):  # `seal_abandoned_segments` seals it later
                    segment.file.close()
                    segment.path.rename(segment.path.with_suffix(""))
        finally:
            self._mutex.release()

    def seal_abandoned_segments(self) -> None:
        """Seal the segments of writers that have exited. Without file locks, detect them by segment age."""
        for name in self._list_segment_names():
            if name.endswith(_OPEN_SUFFIX):
                with contextlib.suppress(OSError), io.FileIO(path := self.directory / name, "r+") as file:
                    if (is_abandoned := _try_lock(file.fileno())) is None:
                        file.close()  # Windows cannot rename an open file
                        is_abandoned = time.time_ns() - _parse_created_ns(name) > 2 * _MAX_SEGMENT_AGE_NS
                    if is_abandoned:
                        path.rename(path.with_suffix(""))

    def list_sealed_segments(self, signal: str) -> list[Path]:
        return [self.directory / name for name in sorted(self._list_segment_names()) if name.endswith(signal)]

    def has_segments(self, *, before_ns: int, include_open: bool) -> bool:
        return any(
            _parse_created_ns(name) <= before_ns and (include_open or not name.endswith(_OPEN_SUFFIX))
            for name in self._list_segment_names()
        )

    def refresh_capacity(self) -> None:
        """Recompute the free capacity from the directory, which other processes and deliveries also change."""
        max_appended_bytes = self._appended_bytes + self._limit_bytes
        for name in self._list_segment_names():
            with contextlib.suppress(OSError):
                max_appended_bytes -= max((self.directory / name).stat().st_size, _BLOCK_BYTES)
        self._max_appended_bytes = max_appended_bytes

    @contextlib.contextmanager
    def try_lock_delivery(self) -> Iterator[bool]:
        """Yield True if this process may deliver, without blocking.

        Without file locks, two processes may send the same record. The server deduplicates it.
        """
        with contextlib.suppress(OSError):
            self._delivery_lock_fd = os.open(self.directory, os.O_RDONLY)
        try:
            yield self._delivery_lock_fd is None or _try_lock(self._delivery_lock_fd) is not False
        finally:
            descriptor, self._delivery_lock_fd = self._delivery_lock_fd, None
            if descriptor is not None:
                _try_lock(descriptor, release=True)  # closing would not release a lock that a fork has inherited
                os.close(descriptor)

    def _list_segment_names(self) -> list[str]:
        try:
            return list(filter(_SEGMENT_NAME_PATTERN.fullmatch, os.listdir(self.directory)))  # noqa: PTH208 - Path is slower
        except OSError:
            return []


def read_segment(segment: Path) -> tuple[list[bytes], bool]:
    """Return the valid records in `segment`, and whether it also contains truncated or corrupt data."""
    data, marker = segment.read_bytes(), bytes.fromhex(segment.stem.partition("-")[2])
    records = []
    for chunk in data.split(marker):
        if len(chunk) >= _RECORD_HEADER.size:
            length, checksum = _RECORD_HEADER.unpack_from(chunk)
            body = chunk[_RECORD_HEADER.size : _RECORD_HEADER.size + length]
            if len(body) == length and zlib.crc32(body) == checksum:
                records.append(body)
    return records, sum(_MARKER_BYTES + _RECORD_HEADER.size + len(body) for body in records) != len(data)


def _parse_created_ns(name: str) -> int:
    return int(name.partition("-")[0])


def _try_lock(descriptor: int, *, release: bool = False) -> bool | None:
    """Lock or unlock `descriptor` without blocking. Return None if the OS or file system does not support locks."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_UN if release else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True
