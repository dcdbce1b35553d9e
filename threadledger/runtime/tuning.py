"""Process-wide settings. They must be applied before the libraries that read them are imported."""

import contextlib
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator

_JEMALLOC_OPTIONS = "narenas:1,muzzy_decay_ms:0,oversize_threshold:0"
_ENVIRONMENT_DEFAULTS = {
    # Ingest, flushing and materialization already run concurrently; thread pools would only add contention.
    "POLARS_MAX_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # A page fault costs about as much as processing a span, so each allocator keeps one arena and reuses it.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "NUMPY_MADVISE_HUGEPAGE": "0",
    "_RJEM_MALLOC_CONF": f"{_JEMALLOC_OPTIONS},dirty_decay_ms:5000",  # polars, which `MemoryTrimmer` cannot purge
    "JE_MALLOC_CONF": f"{_JEMALLOC_OPTIONS},dirty_decay_ms:30000,percpu_arena:disabled",  # ClickHouse
    "PYDANTIC_DISABLE_PLUGINS": "__all__",  # discovery reads the metadata of every installed package
    "GRPC_VERBOSITY": "NONE",
    "GRPC_ENABLE_FORK_SUPPORT": "0",
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MALLOPT_VALUES = {_M_TRIM_THRESHOLD: 256 * 2**20, _M_MMAP_THRESHOLD: 32 * 2**20, _M_ARENA_MAX: 1}


def tune_process() -> None:
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    if platform.libc_ver()[0] == "glibc":
        for parameter, option_value in _MALLOPT_VALUES.items():
            ctypes.CDLL(None).mallopt(parameter, option_value)


@contextlib.contextmanager
def freeze_allocations() -> Iterator[None]:
    """Disable garbage collection in the block, and exclude the objects that it allocates from later collections."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


class _UnusedImportBlocker:
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name in ("pandas", "httpx._main"):
            raise ModuleNotFoundError(f"threadledger's commands run without {name}", name=name)


def block_unused_imports() -> None:
    """Keep pyarrow from importing pandas, and httpx its CLI. Together they take a quarter of the startup time."""
    sys.meta_path.insert(0, _UnusedImportBlocker())
