"""Decompression of request bodies, bounded by the request size limit."""

import gzip
import io
import zlib
from compression import zstd

from threadledger.errors import BadInput, UnsupportedFormatError
from threadledger.receiver import limits

_MAX_OUTPUT_BYTES = limits.MAX_REQUEST_BYTES + 1


def _inflate_body(body: bytes) -> bytes:
    has_header = len(body) > 1 and body[0] & 0x0F == 8 and int.from_bytes(body[:2]) % 31 == 0
    # Clients send both zlib-wrapped and raw deflate streams.
    inflater = zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
    decompressed = inflater.decompress(body, _MAX_OUTPUT_BYTES)
    if not inflater.eof and len(decompressed) < _MAX_OUTPUT_BYTES:
        raise EOFError("the stream is truncated")
    return decompressed


def _read_bounded(file: io.BufferedIOBase) -> bytes:
    chunks, size = [], 0
    while size < _MAX_OUTPUT_BYTES and (chunk := file.read(2**20)):
        chunks.append(chunk)
        size += len(chunk)
    return b"".join(chunks)


def decompress(body: bytes, encoding: str) -> bytes:
    try:
        match encoding.strip().lower():
            case "" | "identity" | "none":
                return body
            case "gzip" | "x-gzip":
                decompressed = _read_bounded(gzip.GzipFile(fileobj=io.BytesIO(body)))
            case "zstd":
                decompressed = _read_bounded(zstd.ZstdFile(io.BytesIO(body))) if body else b""
            case "deflate" | "zlib":
                decompressed = _inflate_body(body) if body else b""
            case _:
                raise UnsupportedFormatError(f"Content-Encoding {encoding[:40]!r} is not one of gzip, zstd and deflate")
    except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
        raise BadInput(f"the body is not valid {encoding}: {error}") from None
    limits.check_size(len(decompressed))
    return decompressed
