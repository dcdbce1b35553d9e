"""Coordinates deletions with long reads (backup, verification, evidence) so that no read delays a deletion."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from threadledger.errors import UnavailableError

MAX_READ_ATTEMPTS = 5
PREEMPTED_MESSAGE = "an erasure, expiry or rebuild changed the store while it was being read; try again"
_READER_WAIT_TIMEOUT_SECONDS = 600


class ReadPreemptedError(UnavailableError):
    def __init__(self, message: str = PREEMPTED_MESSAGE) -> None:
        super().__init__(message)


class Reader:
    """One read in progress. Its results are valid only if `raise_if_preempted` passes after they were read."""

    def __init__(self) -> None:
        self.is_preempted = False

    def raise_if_preempted(self) -> None:
        if self.is_preempted:
            raise ReadPreemptedError


class MaintenanceLock:
    """A mutex among writers (`with lock:`), with optimistic readers.

    A reader takes the mutex only to register. A writer calls `preempt_readers` before it deletes or rewrites anything,
    and does not wait for them.
    """

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._readers: set[Reader] = set()
        self._readers_changed = threading.Condition()

    def acquire(self, blocking: bool = True) -> bool:
        return self._mutex.acquire(blocking)

    def release(self) -> None:
        self._mutex.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def preempt_readers(self) -> None:
        """Invalidate every read in progress. The caller holds the mutex."""
        with self._readers_changed:
            for reader in self._readers:
                reader.is_preempted = True
            self._readers.clear()
            self._readers_changed.notify_all()

    @contextlib.contextmanager
    def acquire_after_readers(self) -> Iterator[None]:
        """Wait for the reads in progress, then acquire the mutex.

        For periodic writers, which would otherwise starve readers.
        """
        with self._readers_changed:
            active_readers = set(self._readers)
            self._readers_changed.wait_for(lambda: not active_readers & self._readers, _READER_WAIT_TIMEOUT_SECONDS)
        with self:
            yield

    @contextlib.contextmanager
    def register_reader(self, prepare: Callable[[], object]) -> Iterator[Reader]:
        """Call `prepare` under the mutex, to complete pending deletions. The body runs without the mutex."""
        reader = Reader()
        with self:
            prepare()
            with self._readers_changed:
                self._readers.add(reader)
        try:
            yield reader
        finally:
            with self._readers_changed:
                self._readers.discard(reader)
                self._readers_changed.notify_all()

    def run_reader[Result](self, prepare: Callable[[], object], read: Callable[[Reader], Result]) -> Result:
        """Repeat `read` until no writer preempts it. The result or exception of a preempted attempt is discarded."""
        for _ in range(MAX_READ_ATTEMPTS):
            with self.register_reader(prepare) as reader:
                try:
                    result = read(reader)
                except Exception:
                    if not reader.is_preempted:
                        raise
                else:
                    if not reader.is_preempted:
                        return result
        raise ReadPreemptedError
