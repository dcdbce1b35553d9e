"""Returns freed memory to the operating system when the resident size is high.

Below the threshold the allocators keep freed pages for reuse, because faulting in new pages is expensive.
"""

import contextlib
import ctypes
import mmap
import platform
from pathlib import Path

from threadledger.common.component import PeriodicComponent
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.errors import ClickHouseError

TRIM_THRESHOLD_BYTES = 1300 * 2**20


class MemoryTrimmer(PeriodicComponent):
    def __init__(self, client: ClickHouseClient) -> None:
        super().__init__("trimmer", interval_seconds=0.25)
        self._client = client
        self._glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

    @property
    def needs_worker(self) -> bool:
        return self._glibc is not None

    def run_once(self) -> None:
        if self._glibc and _read_resident_bytes() > TRIM_THRESHOLD_BYTES:
            self._glibc.malloc_trim(0)
            if self._client.is_embedded:
                with contextlib.suppress(ClickHouseError):
                    self._client.purge_allocator_cache()


def _read_resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
