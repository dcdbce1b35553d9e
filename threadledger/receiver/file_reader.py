"""OTLP files: one request, JSON lines, or the length-prefixed messages of the Collector's file exporter."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from compression import zstd
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import orjson
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from threadledger.errors import BadInput, TooLargeError
from threadledger.receiver import limits
from threadledger.receiver.decode_result import DecodeResult, Encoding, Signal
from threadledger.receiver.decoder import decode_request

_GZIP_MAGIC, _ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_PREFIX_BYTES = 4
_MAX_COMBINED_BYTES = 2**20
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_JSON_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
_JSON_SIGNAL = re.compile(rb'"resource(?:_|(?=[A-Z]))([sS]pans|[lL]ogs|[mM]etrics|[pP]rofiles)"\s*:')
_JSON_START = re.compile(r'\s*\{\s*"resource_?(?:spans|logs|metrics)"', re.IGNORECASE)
_JSON_POSITION = re.compile(r": line (\d+) column (\d+) \(char \d+\)")
_FIXED64, _LENGTH_DELIMITED = 1, 2


@dataclass(frozen=True)
class FileMessage:
    """One request in a file. `number` is its first line in a text file, or its 1-based index in a binary file."""

    body: bytes
    encoding: Encoding
    unit: str
    number: int

    def detect_signals(self) -> list[Signal]:
        """Return the signals in the body. Metrics are not stored, so they are omitted."""
        if self.encoding == "protobuf":
            return _detect_protobuf_signals(self.body)
        if re.match(rb"\s*\[", self.body):
            raise BadInput("a JSON array is not an OTLP request; write one request per line, as `jq -c '.[]'` does")
        signal_keys = {name.lower() for name in _JSON_SIGNAL.findall(self.body)}
        if not signal_keys and not re.fullmatch(rb"\s*\{\s*\}\s*", self.body):
            raise BadInput("not an OTLP request: it has neither `resourceSpans` nor `resourceLogs`")
        signals_by_key: dict[bytes, Signal] = {b"spans": "traces", b"logs": "logs"}
        return [signal for name, signal in signals_by_key.items() if name in signal_keys]

    def validate(self) -> tuple[dict[Signal, int], list[str]]:
        """Return the number of valid records of each signal, and the reasons for refusing the others."""
        results, refusals = self.decode_records()
        return {signal: len(result.batch) for signal, result in results.items()}, refusals

    def decode_records(self) -> tuple[dict[Signal, DecodeResult], list[str]]:
        """Return the valid records of each signal, and the reasons for refusing the others.

        Raise an error that names the line or message number if a server would refuse the entire request.
        """
        try:
            limits.check_size(len(self.body))
            results = {signal: decode_request(self.body, signal, self.encoding) for signal in self.detect_signals()}
            if self.encoding == "json" and results and not any(len(result.batch) for result in results.values()):
                self._check_not_wrapped()
        except DecodeError:
            raise BadInput(f"{self.unit} {self.number}: not OTLP protobuf, or truncated") from None
        except (BadInput, TooLargeError) as error:
            number, cause = self.number, str(error).removeprefix("the body is ")
            if self.unit == "line" and (position := _JSON_POSITION.search(cause)):
                number += int(position[1]) - 1
                cause = f"{cause[: position.start()].removesuffix(' at')} at column {position[2]}"
            raise BadInput(f"{self.unit} {number}: {cause}") from None
        refusals = [
            f"{self.unit} {self.number}: {count:,} of its records cannot be stored: {reason}"
            for result in results.values()
            for reason, count in result.refusals[0].items()
        ]
        return results, refusals

    def _check_not_wrapped(self) -> None:
        """Refuse a request nested in another object. OTLP ignores unknown fields, so it would decode as empty."""
        if not any(key.startswith("resource") for key in json.loads(self.body.decode("utf-8-sig", "replace"))):
            raise BadInput("not an OTLP request: `resourceSpans` or `resourceLogs` must be at the top level")


def read_messages(file: IO[bytes]) -> Iterator[FileMessage]:
    """Yield the requests in the seekable `file` one at a time. The format is detected from the first bytes."""
    message = None
    try:
        for message in _parse_messages(_open_decompressed(file)):
            yield message
    except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
        location = f"after {message.unit} {message.number}" if message else "at the start"
        raise BadInput(f"{location}: the compressed data is corrupt or truncated ({error})") from None


def combine_messages(messages: Iterable[FileMessage]) -> Iterator[tuple[Signal, Encoding, bytes]]:
    """Yield validated `messages` as requests, merging small ones so that they share an fsync.

    Order is preserved within each signal.
    """
    pending_bodies: dict[tuple[Signal, Encoding], list[bytes]] = {}
    size = 0
    for message in messages:
        if (size := size + len(message.body)) > _MAX_COMBINED_BYTES:
            yield from _merge_bodies(pending_bodies)
            pending_bodies, size = {}, len(message.body)
        for signal in message.detect_signals():
            pending_bodies.setdefault((signal, message.encoding), []).append(message.body)
    yield from _merge_bodies(pending_bodies)


def _merge_bodies(
    pending_bodies: dict[tuple[Signal, Encoding], list[bytes]],
) -> Iterator[tuple[Signal, Encoding, bytes]]:
    for (signal, encoding), bodies in pending_bodies.items():
        key = "resourceSpans" if signal == "traces" else "resourceLogs"
        if encoding == "protobuf":
            bodies = [b"".join(bodies)]
        elif len(bodies) > 1:
            # Bodies with snake_case keys, or that only the server's lenient parser accepts, are not merged.
            with suppress(ValueError, KeyError, TypeError):
                bodies = [orjson.dumps({key: [resource for body in bodies for resource in orjson.loads(body)[key]]})]
        yield from ((signal, encoding, body) for body in bodies)


def frame_request(body: bytes, encoding: Encoding) -> bytes:
    """Frame `body` as the Collector's file exporter does."""
    return body + b"\n" if encoding == "json" else len(body).to_bytes(_PREFIX_BYTES) + body


def open_output_file(path: Path) -> Any:
    """Open `path` for writing, with the compression that its suffix indicates."""
    if path.suffix == ".gz":
        return gzip.open(path, "wb", 6)
    return zstd.open(path, "wb") if path.suffix in (".zst", ".zstd") else path.open("wb")


def _peek_bytes(file: IO[bytes], size: int) -> bytes:
    head = file.read(size)
    file.seek(0)
    return head


def _open_decompressed(file: IO[bytes]) -> Any:
    head = _peek_bytes(file, len(_ZSTD_MAGIC))
    return gzip.open(file) if head.startswith(_GZIP_MAGIC) else zstd.open(file) if head == _ZSTD_MAGIC else file


def _parse_messages(file: IO[bytes]) -> Iterator[FileMessage]:
    head = _peek_bytes(file, 4096)
    if head and head[0] <= limits.MAX_REQUEST_BYTES >> 24:
        return _read_framed_messages(file)
    if _is_protobuf(head):
        return iter([FileMessage(file.read(limits.MAX_REQUEST_BYTES + 1), "protobuf", "message", 1)])
    return _read_json_documents(io.TextIOWrapper(file, json.detect_encoding(head), "replace"))


def _is_protobuf(head: bytes) -> bool:
    """Detect a bare protobuf request: its first tag is a newline byte, and unlike text it contains control bytes."""
    return head.startswith(b"\n") and bool(_CONTROL_BYTE.search(head, 0, 4096))


def _read_framed_messages(file: IO[bytes]) -> Iterator[FileMessage]:
    number = 0
    while prefix := file.read(_PREFIX_BYTES):
        number, size = number + 1, int.from_bytes(prefix)
        if size > limits.MAX_REQUEST_BYTES:
            raise BadInput(f"message {number}: its length prefix of {size:,} bytes exceeds the request size limit")
        if len(body := file.read(size)) < size or len(prefix) < _PREFIX_BYTES:
            raise BadInput(f"message {number}: the file is truncated inside this message")
        body = _open_decompressed(io.BytesIO(body)).read(limits.MAX_REQUEST_BYTES + 1)
        yield FileMessage(body, "json" if body.startswith(b"{") else "protobuf", "message", number)


def _read_json_documents(text: IO[str]) -> Iterator[FileMessage]:
    """Yield each JSON document. It ends where its braces balance or, if truncated, where the next one starts."""
    lines: list[str] = []
    number = first_line_number = depth = size = 0
    while line := text.readline(limits.MAX_REQUEST_BYTES + 1):
        number += 1
        if lines and (depth <= 0 or _JSON_START.match(line)):
            yield FileMessage("".join(lines).rstrip().encode(), "json", "line", first_line_number)
            lines = []
        if not lines:
            # Joining files with `cat` leaves byte-order marks in the middle.
            line, first_line_number, depth, size = line.removeprefix("\ufeff"), number, 0, 0
            if not line.strip():
                continue
        lines.append(line)
        if (size := size + len(line)) > limits.MAX_REQUEST_BYTES:
            raise BadInput(f"line {first_line_number}: the request is larger than {limits.MAX_REQUEST_BYTES >> 20} MiB")
        structure = _JSON_STRING.sub("", line)
        depth += structure.count("{") + structure.count("[") - structure.count("}") - structure.count("]")
    if lines:
        yield FileMessage("".join(lines).rstrip().encode(), "json", "line", first_line_number)


def _parse_fields(data: bytes) -> Any:
    return UnknownFieldSet(Empty.FromString(data))


def _iter_field_payloads(data: bytes, field_number: int) -> Iterator[bytes]:
    return (
        field.data
        for field in _parse_fields(data)
        if (field.field_number, field.wire_type) == (field_number, _LENGTH_DELIMITED)
    )


def _detect_protobuf_signals(body: bytes) -> list[Signal]:
    """Detect the signal from the first record's wire types, because all signals have the same outer structure."""
    records = (
        record
        for resource in _iter_field_payloads(body, 1)
        for scope in _iter_field_payloads(resource, 2)
        for record in _iter_field_payloads(scope, 2)
    )
    if (record := next(records, None)) is None:
        return []
    wire_types = {field.field_number: field.wire_type for field in _parse_fields(record)}
    if _FIXED64 in (wire_types.get(7), wire_types.get(8)):
        return ["traces"]
    if _LENGTH_DELIMITED not in (wire_types.get(1), wire_types.get(2)):
        return ["logs"]
    return [] if re.fullmatch(rb"[A-Za-z][ -~]*", next(_iter_field_payloads(record, 1), b"")) else ["traces"]
