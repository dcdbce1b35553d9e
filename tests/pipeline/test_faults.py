"""A short, seeded run of each fault scenario. `python -m benchmarks faults` runs more iterations."""

import pytest

from tests.support import faults

needs_root = pytest.mark.skipif(not faults.can_mount(), reason="needs root, mkfs.ext4 and loop devices")


@pytest.mark.parametrize(
    ("scenario", "run_count"),
    [
        (faults.inject_kills, 5),
        (faults.inject_clickhouse_faults, 3),
        pytest.param(faults.inject_power_losses, 1, marks=needs_root),
        pytest.param(faults.inject_full_disks, 2, marks=needs_root),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_acknowledged_spans_survive_fault(disk_path, scenario, run_count):
    assert scenario(disk_path, 1, run_count) > 0
