"""Static checks of the dashboard and Compose files."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from dashboards.files import generate_files
from tests.support.grafana import ALERTS, DASHBOARDS
from tests.support.server import ROOT

DASHBOARDS_DIRECTORY = ROOT / "dashboards"


def test_committed_json_matches_generator():
    committed = {
        str(path.relative_to(DASHBOARDS_DIRECTORY)): path.read_text() for path in DASHBOARDS_DIRECTORY.rglob("*.json")
    }
    assert committed == generate_files(), "run python -m dashboards"


@pytest.mark.parametrize("name", DASHBOARDS)
def test_panel_descriptions_and_layout(name):
    panels = DASHBOARDS[name]["panels"]
    assert all(panel["description"] for panel in panels)
    assert all(panel["fieldConfig"]["defaults"]["unit"] for panel in panels if panel["type"] in ("stat", "timeseries"))
    assert len({panel["id"] for panel in panels}) == len({panel["title"] for panel in panels}) == len(panels)
    cells = [
        (x, y)
        for position in (panel["gridPos"] for panel in panels)
        for x in range(position["x"], position["x"] + position["w"])
        for y in range(position["y"], position["y"] + position["h"])
    ]
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]


def test_no_link_is_hidden_in_the_controls_menu():
    assert "inControlsMenu" not in json.dumps(DASHBOARDS)


def test_data_source_is_provisioned():
    [source] = yaml.safe_load((DASHBOARDS_DIRECTORY / "provisioning/datasources/threadledger.yaml").read_text())[
        "datasources"
    ]
    references = re.findall(r'"datasource": \{"type": "([^"]*)", "uid": "([^"]*)"', json.dumps([DASHBOARDS, ALERTS]))
    assert set(references) == {(source["type"], source["uid"])}
    assert {rule["data"][0]["datasourceUid"] for rule in ALERTS.values()} == {source["uid"]}


@pytest.fixture(scope="module")
def services():
    if not (program := shutil.which("docker-compose")):
        pytest.skip("docker-compose is not installed")
    command = [program, "--profile", "*", "config", "--format", "json"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env={"PATH": ""})
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def test_compose_uses_loopback_and_pinned_images(services):
    ports = {(port["host_ip"], port["published"]) for service in services.values() for port in service.get("ports", ())}
    assert ports == {("127.0.0.1", port) for port in ("3000", "4317", "4318")}
    images = [service["image"] for service in services.values() if "image" in service]
    images += re.findall(r"^FROM (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert all(re.search(r":\d+\.\d+\.\d+", image) for image in images), images
    assert [name for name, service in services.items() if "profiles" in service] == ["demo", "verify"]


def test_compose_mounts_and_secret_isolation(services):
    for name, service in services.items():
        for volume in service["volumes"]:
            if volume["type"] == "bind":
                assert (ROOT / volume["source"]).exists() and volume["read_only"]
            elif name != "secrets":
                is_client_key = name in ("demo", "verify") and volume["source"] == "threadledger-secrets"
                assert is_client_key or volume["source"].startswith(f"{name}-")
        secret_keys = [key for key in service.get("environment", {}) if re.search("PASSWORD|SECRET_KEY", key)]
        assert all(key.endswith("__FILE") for key in secret_keys)
