import os
import sys
from pathlib import Path

import pytest

from tests.support.server import Server, run_command, wait_until
from threadledger.runtime.merge_priority import MERGE_NICENESS


@pytest.mark.skipif(sys.platform != "linux", reason="per-thread niceness needs Linux")
def test_merge_threads_have_lower_priority(tmp_path):
    with Server(tmp_path / "data", prepared=False) as server:

        def get_niceness_values(name):
            tasks = Path(f"/proc/{server.process.pid}/task").iterdir()
            matching_tasks = (task for task in tasks if (task / "comm").read_text().strip() == name)
            return {os.getpriority(os.PRIO_PROCESS, int(task.name)) for task in matching_tasks}

        [default_niceness] = get_niceness_values("http")
        assert wait_until(
            lambda: get_niceness_values("MergeMutate") == {min(default_niceness + MERGE_NICENESS, 19)}, 10
        )
        assert get_niceness_values("intake") == {default_niceness}


@pytest.mark.parametrize(("file", "reason"), [("clickhouse", "File exists"), ("clickhouse/metadata/a.sql", "a.sql")])
def test_engine_failure_is_reported(tmp_path, file, reason):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("damaged(")
    result = run_command("serve", "--data-dir", tmp_path, "--http-port", 0, "--grpc-port", 0, timeout=60)
    assert (result.returncode > 0, reason in result.stderr, "Traceback" in result.stderr) == (True, True, False)
