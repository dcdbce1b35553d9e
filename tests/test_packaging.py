"""Each wheel contains every file of its source package."""

import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.support.server import ROOT


@pytest.mark.parametrize(
    "package", [ROOT / "threadledger", ROOT / "sdk" / "threadledger_sdk"], ids=lambda path: path.name
)
def test_wheel_contains_package_files(package, tmp_path):
    [wheel] = WheelBuilder(str(package.parent)).build(directory=str(tmp_path), versions=["standard"])
    expected_files = {
        path.relative_to(package.parent).as_posix()
        for path in package.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected_files
