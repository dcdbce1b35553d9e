"""Lowers the CPU priority of the embedded engine's merge threads.

The engine's own setting for this needs CAP_SYS_NICE.
"""

import contextlib
import os
from pathlib import Path

MERGE_NICENESS = 10


def lower_merge_priority() -> None:
    for comm_path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # the thread may have exited
            if comm_path.read_bytes() == b"MergeMutate\n":
                os.setpriority(os.PRIO_PROCESS, int(comm_path.parent.name), os.nice(0) + MERGE_NICENESS)
