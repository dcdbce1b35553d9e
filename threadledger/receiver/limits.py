"""Limits on one request. docs/ingest.md states the same values."""

from threadledger.errors import TooLargeError

MAX_REQUEST_BYTES = 64 * 2**20  # both before and after decompression
MAX_RECORDS = 200_000
MAX_VALUES = 2_000_000  # attributes, events, links, and the members of arrays and maps
MAX_NESTING_DEPTH = 64
MAX_NESTED_BYTES = 2**30  # protobuf is read a level at a time, so a byte counts once for each level above it
MAX_HEADER_BYTES = 2**20
READ_TIMEOUT_SECONDS = 30  # for the headers, and again for the body
# Two bytes on the wire can expand to a hundred in Arrow, so the values of a larger body are counted before decoding.
PRECOUNT_THRESHOLD_BYTES = 4 * 2**20

TOO_DEEP = f"a value is nested more than {MAX_NESTING_DEPTH} levels deep"


def check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise TooLargeError(f"the request is larger than {MAX_REQUEST_BYTES // 2**20} MiB; send smaller batches")


def check_nested_size(size: int) -> None:
    if size > MAX_NESTED_BYTES:
        raise TooLargeError("the request contains large values that are nested too deeply; send them flat, or as text")


def check_counts(record_count: int = 0, value_count: int = 0) -> None:
    if record_count > MAX_RECORDS:
        raise TooLargeError(f"the request contains more than {MAX_RECORDS:,} records; send smaller batches")
    if value_count > MAX_VALUES:
        raise TooLargeError(f"the request contains more than {MAX_VALUES:,} attribute values; send smaller batches")
