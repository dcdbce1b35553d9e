"""The write-ahead log: acknowledged records that are not yet in ClickHouse.

A segment is a file named by its first sequence number. It starts with the seed of its records' salts, followed by one
checksummed frame for each group commit. The newest segment always exists, so its name preserves the log's length across
restarts.
"""

import contextlib
import itertools
import os
import secrets
import struct
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from threadledger.common.atomic_file import sync_directory, write_atomically
from threadledger.errors import UnavailableError
from threadledger.records.batch import Batch
from threadledger.storage.clickhouse import arrow_ipc

SEED_BYTES = 32
MAGIC = b"\xfftlspool"
FRAME_HEADER = struct.Struct("<8sQQQQQ")  # magic, first_seq, record count, rows size, attributes size, checksum
FRAME_HEADER_BYTES = FRAME_HEADER.size + 8  # including the header's checksum
MAX_SEGMENT_BYTES = 16 * 2**20
MAX_SEGMENT_RECORDS = 36_000
MAX_SEGMENTS_IN_MEMORY = 2


@dataclass
class Segment:
    path: Path
    first_seq: int
    end_seq: int
    size_bytes: int
    seed: bytes
    batches: list[Batch] | None = field(default_factory=list)  # None if they must be read from the file
    may_be_flushed: bool = False


@dataclass(frozen=True)
class SegmentContents:
    batches: list[Batch]
    end_seq: int
    is_corrupt: bool
    unreadable_bytes: int = 0


def _compute_checksum(*buffers: bytes | memoryview) -> int:
    hasher = xxhash.xxh3_64()
    for buffer in buffers:
        hasher.update(buffer)
    return hasher.intdigest()


def _encode_frame(batch: Batch, first_seq: int) -> list[bytes]:
    rows, attrs = arrow_ipc.serialize_to_buffers(batch.rows), arrow_ipc.serialize_to_buffers(batch.attrs)
    header = FRAME_HEADER.pack(
        MAGIC, first_seq, len(batch), sum(map(len, rows)), sum(map(len, attrs)), _compute_checksum(*rows, *attrs)
    )
    return [header + _compute_checksum(header).to_bytes(8), *rows, *attrs]


def read_segment(segment: Segment) -> SegmentContents:
    """Read the batches of `segment`.

    A truncated last frame was never acknowledged; any other unreadable byte is corruption.
    """
    if segment.batches is not None:
        return SegmentContents(segment.batches, segment.end_seq, False)
    data = segment.path.read_bytes()
    view, offset, batches, end_seq, is_corrupt = memoryview(data), SEED_BYTES, [], segment.first_seq, False
    readable_bytes = SEED_BYTES
    while offset + FRAME_HEADER_BYTES <= len(data):
        header = view[offset : offset + FRAME_HEADER.size]
        _, first_seq, record_count, rows_size, attrs_size, checksum = FRAME_HEADER.unpack(header)
        if data[offset + FRAME_HEADER.size : offset + FRAME_HEADER_BYTES] != _compute_checksum(header).to_bytes(8):
            if data.count(0, offset) == len(data) - offset:  # a power failure can leave trailing zeros
                break
            is_corrupt = True
            if (offset := data.find(MAGIC, offset + 1)) < 0:
                break
            continue
        attrs_offset = offset + FRAME_HEADER_BYTES + rows_size
        rows, attrs = (
            view[offset + FRAME_HEADER_BYTES : attrs_offset],
            view[attrs_offset : (offset := attrs_offset + attrs_size)],
        )
        if offset > len(data):
            break
        end_seq = first_seq + record_count
        if _compute_checksum(rows, attrs) == checksum:
            batches.append(Batch(pa.ipc.open_stream(rows).read_all(), pa.ipc.open_stream(attrs).read_all()))
            readable_bytes += FRAME_HEADER_BYTES + rows_size + attrs_size
        else:
            is_corrupt = True
    end_seq = max(end_seq, segment.end_seq)
    is_corrupt = is_corrupt or sum(map(len, batches)) < end_seq - segment.first_seq
    return SegmentContents(batches, end_seq, is_corrupt, max(len(data) - readable_bytes, 0))


def read_segment_file(path: Path) -> SegmentContents:
    """Read a segment that is no longer in the spool."""
    return read_segment(Segment(path, int(path.stem), int(path.stem), 0, b"", None))


def rewrite_segment_file(path: Path, batches: list[Batch]) -> None:
    """Replace the file of a released segment by one that contains only `batches`."""
    frames = (buffer for batch in batches for buffer in _encode_frame(batch, batch.get_column("seq")[0].as_py()))
    write_atomically(path, [secrets.token_bytes(SEED_BYTES), *frames])


class Spool:
    def __init__(self, directory: Path, log_id: str, limit_bytes: int) -> None:
        directory.mkdir(exist_ok=True)
        self.log_id, self.limit_bytes = log_id, limit_bytes
        self._segments_lock = threading.Lock()
        self._directory = directory
        self._write_lock = threading.Lock()
        self._closed_segments = self._recover_segments()
        self._file_descriptor = -1
        self._open_segment = self._create_segment(self._closed_segments[-1].end_seq if self._closed_segments else 0)
        self._closed_segments = [
            segment
            for segment in self._closed_segments
            if segment.path.exists() and segment.path != self._open_segment.path
        ]

    def _recover_segments(self) -> list[Segment]:
        for temp_path in self._directory.glob("*.new"):
            temp_path.unlink()
        segments = []
        for path in sorted(self._directory.glob("*.spool")):
            with path.open("rb") as file:
                seed = file.read(SEED_BYTES)
            segments.append(Segment(path, int(path.stem), int(path.stem), path.stat().st_size, seed, None, True))
        for segment, next_segment in itertools.pairwise(segments):
            segment.end_seq = next_segment.first_seq
        if segments:
            contents = read_segment(last_segment := segments[-1])
            # Corruption may hide the record count. It then takes one sequence number, so that the loss is reported.
            last_segment.end_seq = max(contents.end_seq, last_segment.first_seq + contents.is_corrupt)
        return segments

    def _create_segment(self, first_seq: int) -> Segment:
        path, seed = self._directory / f"{first_seq:020}.spool", secrets.token_bytes(SEED_BYTES)
        write_atomically(path, seed)
        file_descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        self.close()
        self._file_descriptor = file_descriptor
        return Segment(path, first_seq, first_seq, SEED_BYTES, seed)

    def close(self) -> None:
        if self._file_descriptor >= 0:
            os.close(self._file_descriptor)
            self._file_descriptor = -1

    @property
    def next_seq(self) -> int:
        return self._open_segment.end_seq

    @property
    def first_seq(self) -> int:
        """The first sequence number that has not been released."""
        with self._segments_lock:
            return (self._closed_segments[0] if self._closed_segments else self._open_segment).first_seq

    @property
    def size_bytes(self) -> int:
        with self._segments_lock:
            return sum(segment.size_bytes for segment in (*self._closed_segments, self._open_segment))

    @property
    def has_closed_segment(self) -> bool:
        return bool(self._closed_segments)

    def append(self, batch: Batch) -> Batch:
        """Assign `log_id`, `seq` and `received` to the records of `batch`, and return them once they are synced."""
        with self._write_lock:
            try:
                return self._append_frame(batch)
            except OSError as error:
                raise UnavailableError(f"the spool cannot be written: {error.strerror}") from error

    def _append_frame(self, batch: Batch) -> Batch:
        if (
            self._open_segment.size_bytes >= MAX_SEGMENT_BYTES
            or self._open_segment.end_seq - self._open_segment.first_seq >= MAX_SEGMENT_RECORDS
        ):
            self._rotate_segment()
        segment = self._open_segment
        seqs = np.arange(segment.end_seq, segment.end_seq + len(batch), dtype=np.uint64)
        batch = batch.with_columns(log_id=self.log_id, seq=seqs, received=time.time_ns())
        frame = _encode_frame(batch, segment.end_seq)
        try:
            with open(self._file_descriptor, "ab", 2**16, closefd=False) as file:
                file.writelines(frame)
            os.fsync(self._file_descriptor)
        except OSError:
            os.ftruncate(self._file_descriptor, segment.size_bytes)
            raise
        with self._segments_lock:
            segment.size_bytes += sum(map(len, frame))
            segment.end_seq += len(batch)
            if segment.batches is not None:
                segment.batches.append(batch)
        return batch

    def _rotate_segment(self) -> None:
        next_segment = self._create_segment(self._open_segment.end_seq)
        with self._segments_lock:
            if len(self._closed_segments) >= MAX_SEGMENTS_IN_MEMORY:
                self._open_segment.batches = None
            self._closed_segments.append(self._open_segment)
            self._open_segment = next_segment

    def get_oldest_segment(self) -> Segment | None:
        """Return the next segment to flush, closing the open one if necessary, or None if the spool is empty."""
        if not self._closed_segments:
            with self._write_lock:
                if not self._closed_segments and self._open_segment.end_seq > self._open_segment.first_seq:
                    self._rotate_segment()
        return self._closed_segments[0] if self._closed_segments else None

    def release(self, segment: Segment, destination: Path | None = None) -> None:
        """Delete the file of a flushed segment, or move it to `destination`."""
        if destination:
            destination.parent.mkdir(exist_ok=True)
            while destination.exists():  # an earlier log had a segment with the same first sequence number
                destination = destination.with_name(f"0{destination.name}")
            segment.path.replace(destination)
            sync_directory(destination.parent)
        else:
            segment.path.unlink(missing_ok=True)
        sync_directory(self._directory)
        with self._segments_lock:
            self._closed_segments.remove(segment)

    def iter_unreleased_batches(self) -> Iterator[Batch]:
        with self._segments_lock:
            segments = [*self._closed_segments, self._open_segment]
        for segment in segments:
            with contextlib.suppress(FileNotFoundError):
                yield from list(read_segment(segment).batches)
