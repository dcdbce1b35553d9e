"""Errors that make the materializer retry with less input, and the test for errors that the input did not cause."""

from threadledger.errors import UnavailableError


class WorkingSetTooLargeError(Exception):
    """The threads that new records affect have more records than `max_record_count`."""


class TooManyVolumesError(Exception):
    """A batch would reopen more than `MAX_REOPENED_VOLUMES` closed volumes."""


class BatchReadError(Exception):
    """Reading or extracting the fields of a record below `end_offsets` failed."""

    def __init__(self, end_offsets: dict[str, int]) -> None:
        super().__init__(f"cannot read the records below end_offsets={end_offsets}")
        self.end_offsets = end_offsets


def is_transient(error: BaseException) -> bool:
    """Return whether `error` is caused by the machine or by ClickHouse's availability, and not by the data."""
    return isinstance(error, UnavailableError | OSError | MemoryError) and not getattr(error, "is_permanent", False)
