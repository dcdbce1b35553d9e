"""Runs the Dockerfile's instructions without Docker. It downloads every dependency, so it requires `IMAGE_PYTHON`."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.grafana import Dashboard
from tests.support.server import ROOT
from tests.support.stack import Stack

PYTHON = os.environ.get("IMAGE_PYTHON")


@pytest.mark.skipif(not PYTHON, reason="set IMAGE_PYTHON to a Python of the Dockerfile's version")
@pytest.mark.timeout(900)
def test_image_installs_and_passes_health_check(tmp_path):
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    text = re.sub(r"(?<=[ \"=])/(src|opt)\b", rf"{tmp_path}/\1", text)
    lines = [line.split(" ", 1) for line in text.splitlines() if line[:1].isupper()]
    for instruction, arguments in lines:
        if instruction == "COPY" and not arguments.startswith("--from"):
            *sources, target = shlex.split(arguments)
            Path(target).mkdir(parents=True, exist_ok=True)
            for source in (ROOT / name for name in sources):
                shutil.copytree(source, target, dirs_exist_ok=True) if source.is_dir() else shutil.copy(source, target)
        elif instruction == "RUN" and "useradd" not in arguments:
            subprocess.run(arguments.replace("python -m", f"{PYTHON} -m", 1), shell=True, check=True, cwd=tmp_path)
    shutil.rmtree(tmp_path / "src")

    install_directory, instructions = tmp_path / "opt/threadledger", dict(lines)
    assert json.loads(instructions["ENTRYPOINT"]) == ["python", str(install_directory / "deploy/start.py")]
    python = install_directory / "bin/python"
    env = {
        "PYTHONPATH": "",
        "PYTHONSAFEPATH": "1",
        "PATH": f"{install_directory}/bin:/usr/bin:/bin",
        "HOME": "/nonexistent",
    }
    with Stack(tmp_path, python=python, scripts=install_directory / "deploy", env=env) as stack:
        _, *health_check_arguments = json.loads(
            instructions["HEALTHCHECK"].partition("CMD")[2].replace("4318", str(stack.server.port))
        )
        assert subprocess.run([python, *health_check_arguments]).returncode == 0
        stack.send_demo("--days", "1")
        assert Dashboard(stack.grafana, "cost").query_number("Cost") > 0
        assert stack.server.http.get("/", headers=stack.get_auth_headers("demo")).status_code == 200
        assert stack.server.stop() == 0
        assert subprocess.run([python, *health_check_arguments], capture_output=True).returncode == 1
