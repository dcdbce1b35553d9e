import platform
from types import SimpleNamespace

import psutil
import pytest

from threadledger.runtime import memory_trimmer


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="malloc_trim needs glibc")
def test_trims_only_above_threshold(monkeypatch):
    trimmer = memory_trimmer.MemoryTrimmer(SimpleNamespace(is_embedded=False))
    buffers = [b"x" * 50_000 for _ in range(4_000)]
    buffers = buffers[99::100]  # the remaining buffers keep the heap from shrinking by itself
    initial_rss = psutil.Process().memory_info().rss

    def measure_released_mib(threshold_bytes):
        monkeypatch.setattr(memory_trimmer, "TRIM_THRESHOLD_BYTES", threshold_bytes)
        trimmer.run_once()
        return (initial_rss - psutil.Process().memory_info().rss) / 2**20

    assert measure_released_mib(2 * initial_rss) < 50
    assert measure_released_mib(initial_rss // 2) > 150
