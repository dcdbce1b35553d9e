"""ClickHouse error codes, and the exception that the client raises in place of the driver's."""

import contextlib
import errno
from collections.abc import Iterator
from enum import IntEnum

from clickhouse_connect.driver.exceptions import ClickHouseError as DriverError
from urllib3.exceptions import HTTPError

from threadledger.errors import UnavailableError


class ErrorCode(IntEnum):
    """The codes that threadledger distinguishes, named as in ClickHouse's `ErrorCodes.cpp`."""

    CANNOT_PARSE_TEXT = 6
    THERE_IS_NO_COLUMN = 8
    NOT_FOUND_COLUMN_IN_BLOCK = 10
    NO_SUCH_COLUMN_IN_TABLE = 16
    CANNOT_PARSE_QUOTED_STRING = 26
    CANNOT_PARSE_INPUT_ASSERTION_FAILED = 27
    CANNOT_READ_ALL_DATA = 33
    BAD_ARGUMENTS = 36
    CANNOT_PARSE_DATE = 38
    CHECKSUM_DOESNT_MATCH = 40
    CANNOT_PARSE_DATETIME = 41
    ILLEGAL_TYPE_OF_ARGUMENT = 43
    UNKNOWN_IDENTIFIER = 47
    TYPE_MISMATCH = 53
    UNKNOWN_TABLE = 60
    ARGUMENT_OUT_OF_BOUND = 69
    CANNOT_CONVERT_TYPE = 70
    CANNOT_PARSE_NUMBER = 72
    UNKNOWN_DATABASE = 81
    INCORRECT_DATA = 117
    TOO_LARGE_ARRAY_SIZE = 128
    TOO_LARGE_STRING_SIZE = 131
    TIMEOUT_EXCEEDED = 159
    ILLEGAL_FINAL = 181
    NETWORK_ERROR = 210
    NO_FILE_IN_DATA_PART = 226
    MEMORY_LIMIT_EXCEEDED = 241
    TABLE_IS_READ_ONLY = 242
    CORRUPTED_DATA = 246
    CANNOT_DECOMPRESS = 271
    ALL_CONNECTION_TRIES_FAILED = 279
    TOO_FEW_LIVE_REPLICAS = 285
    UNSATISFIED_QUORUM_FOR_PREVIOUS_WRITE = 286
    REPLICA_IS_NOT_IN_QUORUM = 289
    UNKNOWN_STATUS_OF_INSERT = 319
    VALUE_IS_OUT_OF_RANGE_OF_DATA_TYPE = 321
    CANNOT_INSERT_NULL_IN_ORDINARY_COLUMN = 349
    NO_COMMON_TYPE = 386
    FUNCTION_THROW_IF_VALUE_IS_NON_ZERO = 395
    DECIMAL_OVERFLOW = 407
    VIOLATED_CONSTRAINT = 469
    ACCESS_DENIED = 497
    KEEPER_EXCEPTION = 999


QUORUM_PENDING_CODES = {ErrorCode.UNSATISFIED_QUORUM_FOR_PREVIOUS_WRITE, ErrorCode.REPLICA_IS_NOT_IN_QUORUM}
"""Another insert is still being replicated."""

_NOT_READY_CODES = {
    ErrorCode.TIMEOUT_EXCEEDED,
    ErrorCode.NETWORK_ERROR,
    ErrorCode.TABLE_IS_READ_ONLY,
    ErrorCode.ALL_CONNECTION_TRIES_FAILED,
    ErrorCode.TOO_FEW_LIVE_REPLICAS,
    ErrorCode.UNKNOWN_STATUS_OF_INSERT,
    ErrorCode.KEEPER_EXCEPTION,
    *QUORUM_PENDING_CODES,
}
"""Returned by a cluster while its hosts start."""

_INVALID_ROW_CODES = {
    ErrorCode.CANNOT_PARSE_TEXT,
    ErrorCode.CANNOT_PARSE_QUOTED_STRING,
    ErrorCode.CANNOT_PARSE_INPUT_ASSERTION_FAILED,
    ErrorCode.CANNOT_PARSE_DATE,
    ErrorCode.CANNOT_PARSE_DATETIME,
    ErrorCode.TYPE_MISMATCH,
    ErrorCode.ARGUMENT_OUT_OF_BOUND,
    ErrorCode.CANNOT_CONVERT_TYPE,
    ErrorCode.CANNOT_PARSE_NUMBER,
    ErrorCode.INCORRECT_DATA,
    ErrorCode.TOO_LARGE_ARRAY_SIZE,
    ErrorCode.TOO_LARGE_STRING_SIZE,
    ErrorCode.VALUE_IS_OUT_OF_RANGE_OF_DATA_TYPE,
    ErrorCode.CANNOT_INSERT_NULL_IN_ORDINARY_COLUMN,
    ErrorCode.FUNCTION_THROW_IF_VALUE_IS_NON_ZERO,
    ErrorCode.DECIMAL_OVERFLOW,
    ErrorCode.VIOLATED_CONSTRAINT,
}

_ALTERED_TABLE_CODES = {
    ErrorCode.THERE_IS_NO_COLUMN,
    ErrorCode.NOT_FOUND_COLUMN_IN_BLOCK,
    ErrorCode.NO_SUCH_COLUMN_IN_TABLE,
    ErrorCode.CANNOT_READ_ALL_DATA,
    ErrorCode.CHECKSUM_DOESNT_MATCH,
    ErrorCode.ILLEGAL_TYPE_OF_ARGUMENT,
    ErrorCode.UNKNOWN_IDENTIFIER,
    ErrorCode.UNKNOWN_TABLE,
    ErrorCode.UNKNOWN_DATABASE,
    ErrorCode.ILLEGAL_FINAL,
    ErrorCode.NO_FILE_IN_DATA_PART,
    ErrorCode.CORRUPTED_DATA,
    ErrorCode.CANNOT_DECOMPRESS,
    ErrorCode.NO_COMMON_TYPE,
}
"""A table or column is missing or has another type, or a file fails its checksum."""


class ClickHouseError(UnavailableError):
    """A failed query. It has ClickHouse's error code but not its message, which can quote the query's values."""

    def __init__(self, cause: Exception) -> None:
        self.code: int | None = getattr(cause, "code", None)
        code_name = getattr(cause, "name", None) or "error"
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            super().__init__(f"ClickHouse cannot write to its disk: {cause.strerror}")
        elif self.code:
            super().__init__(f"ClickHouse returned {code_name} (code {self.code})")
        else:
            super().__init__("ClickHouse cannot be reached")

    @property
    def is_permanent(self) -> bool:
        """Whether the rows themselves are invalid, so that no retry can succeed."""
        return self.code in _INVALID_ROW_CODES

    @property
    def is_transient(self) -> bool:
        """Whether the server is unreachable, or its cluster is not ready yet."""
        return not self.code or self.code in _NOT_READY_CODES

    @property
    def is_corruption(self) -> bool:
        """Whether tables or rows differ from what threadledger wrote, as opposed to ClickHouse being unavailable."""
        return self.code in _INVALID_ROW_CODES | _ALTERED_TABLE_CODES


@contextlib.contextmanager
def translate_errors() -> Iterator[None]:
    """Re-raise errors of the driver, its HTTP library and the operating system as `ClickHouseError`."""
    try:
        yield
    except (DriverError, HTTPError, OSError) as error:
        raise ClickHouseError(error) from error
