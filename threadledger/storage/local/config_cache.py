"""A cache, in the data directory, of the records that define API keys and redaction.

It allows a start without ClickHouse.
"""

import threading
from collections.abc import Iterable
from pathlib import Path

import orjson

from threadledger.common.atomic_file import write_atomically
from threadledger.records.attested import registry
from threadledger.records.record import Record

CACHE_FILE = "last-known.json"


def read_cached_records(directory: Path) -> list[Record] | None:
    try:
        return [Record(**fields) for fields in orjson.loads((directory / CACHE_FILE).read_bytes())]
    except OSError, ValueError, TypeError:
        return None


class ConfigCache:
    """The file contains all of these records or is absent, because a subset could authenticate a revoked key."""

    def __init__(self, directory: Path) -> None:
        self._path, self._lock = directory / CACHE_FILE, threading.Lock()
        self._records: dict[tuple[str, int], Record] = {}

    def start(self, all_records: Iterable[Record]) -> None:
        """Replace the file of an earlier run by one with `all_records`."""
        self._path.unlink(missing_ok=True)
        self.add_records(all_records)

    def add_records(self, records: Iterable[Record]) -> None:
        new_records = {
            (record.log_id, record.seq): record for record in records if record.name in registry.LOCALLY_CACHED_NAMES
        }
        with self._lock:
            if new_records.keys() <= self._records.keys():
                return
            self._records |= new_records
            try:
                write_atomically(self._path, orjson.dumps(list(self._records.values())))
            except OSError:
                self._path.unlink(missing_ok=True)
