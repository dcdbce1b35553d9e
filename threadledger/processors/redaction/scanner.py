"""Scan many values for all triggers in one pass, so that Python code examines only the candidates."""

import threading
from array import array
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import hyperscan

_compilation_lock = threading.Lock()  # one compilation at a time, so that start-up keeps a core


def _compile_database(triggers: Sequence[str], ids: Sequence[int]) -> hyperscan.Database:
    database = hyperscan.Database()
    with _compilation_lock:
        database.compile(expressions=[trigger.encode() for trigger in triggers], ids=ids)
    return database


class Scanner:
    """Runs groups of triggers with Hyperscan, in linear time. Thread-safe."""

    def __init__(self, groups: Sequence[Sequence[str]]) -> None:
        # A trigger that several groups share is compiled once.
        groups_by_trigger: defaultdict[str, list[int]] = defaultdict(list)
        for group_index, triggers in enumerate(groups):
            for trigger in triggers:
                groups_by_trigger[trigger].append(group_index)
        self._groups_by_id = sorted({tuple(group_indices) for group_indices in groups_by_trigger.values()})
        ids = [self._groups_by_id.index(tuple(group_indices)) for group_indices in groups_by_trigger.values()]
        # Hyperscan releases the GIL while it compiles, so start-up continues until the first scan.
        executor = ThreadPoolExecutor(1, "compile-triggers")
        self._compilation = executor.submit(_compile_database, list(groups_by_trigger), ids)
        executor.shutdown(wait=False)
        self._local = threading.local()

    def wait_until_compiled(self) -> hyperscan.Database:
        """Return the database. Raise `hyperscan.error` if a trigger is invalid or too large."""
        return self._compilation.result()

    def scan(self, data: Any) -> tuple[Sequence[int], Sequence[int]]:
        """Return the group and the offset of the last byte of each match in the buffer `data`."""
        groups, offsets = array("B"), array("q")

        def record_match(match_id: int, _start: int, end: int, _flags: int, _context: object) -> None:
            for group in self._groups_by_id[match_id]:
                groups.append(group)
                offsets.append(end - 1)

        if not hasattr(self._local, "scratch"):
            self._local.database = self.wait_until_compiled()
            self._local.scratch = hyperscan.Scratch(self._local.database)
        self._local.database.scan(data, match_event_handler=record_match, scratch=self._local.scratch)
        return groups, offsets


@lru_cache(maxsize=16)
def get_scanner(groups: tuple[tuple[str, ...], ...]) -> Scanner:
    """Return a cached scanner. Compilation is slow, and most policy changes do not change the triggers."""
    return Scanner(groups)
