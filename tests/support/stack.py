"""The Compose stack without its containers: the same secrets, ClickHouse users, entry point and demo command."""

import contextlib
import subprocess
import sys
from xml.etree import ElementTree

import yaml

from tests.support.grafana import Reader
from tests.support.server import ROOT, ClickHouse, Server, build_environment, wait_until

COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())

_CONFIG = """<clickhouse>
    <users_config>{directory}/users.xml</users_config>
    <access_control_path>{directory}/access</access_control_path>
    <access_control_improvements><allow_impersonate_user>1</allow_impersonate_user></access_control_improvements>
</clickhouse>"""


class Stack:
    """`python` and `scripts` replace those of the image. A `backup` is restored before the first start."""

    def __init__(self, directory, *options, python=sys.executable, scripts=ROOT / "deploy", env=None, backup=None):
        self.directory, self.options, self.python, self.scripts, self.env = (
            directory,
            options,
            python,
            scripts,
            env or {},
        )
        self.secrets, self.backup = directory / "secrets", backup

    def __enter__(self):
        with contextlib.ExitStack() as exits:
            for name in ("clickhouse", "grafana", "threadledger"):
                (self.secrets / name).mkdir(parents=True)
            self.create_secrets()
            self.clickhouse = exits.enter_context(
                ClickHouse(self.directory / "engine", options=["--config", self._write_config()])
            )
            url = self.secrets / "threadledger/clickhouse-url"
            env = {
                "THREADLEDGER_SECRETS": str(url.parent),
                "THREADLEDGER_DATA_DIR": str(self.directory / "data"),
                "THREADLEDGER_PUBLIC_URL": "http://localhost:14318/",
                "THREADLEDGER_CLICKHOUSE_URL": url.read_text().replace(
                    "clickhouse:8123", f"127.0.0.1:{self.clickhouse.port}"
                ),
            }
            self.server = Server(self.directory / "data", *self.options, env=env | self.env)
            self.server.program = [self.python, self.scripts / "start.py"]
            if self.backup:
                self._run_program([*self.server.program, "restore", self.backup], **env)
            exits.enter_context(self.server)
            wait_until(lambda: self.server.get_status()["views_published"])
            self.grafana, self.admin = Reader(self.clickhouse), Reader(self.clickhouse, "default")
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_):
        self._exits.close()

    def _run_program(self, command, **variables):
        env = build_environment(**variables | self.env)
        result = subprocess.run(command, env=env, capture_output=True, text=True, cwd=self.directory)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def create_secrets(self, *arguments):
        return self._run_program([self.python, self.scripts / "make_secrets.py", self.secrets, *arguments])

    def _write_config(self):
        """Add the defaults of the image's users.xml. The embedded engine signs in as `default`, with no password."""
        users = ElementTree.parse(self.secrets / "clickhouse/users.xml")
        ElementTree.SubElement(users.find("profiles"), "default")
        reader = users.find("profiles/reader")
        reader.remove(reader.find("constraints"))  # only a real server supports changeable_in_readonly
        password = users.find("users/default/password_sha256_hex")
        password.tag, password.text = "password", ""
        users.write(self.directory / "users.xml")
        (self.directory / "config.xml").write_text(_CONFIG.format(directory=self.directory))
        return self.directory / "config.xml"

    def get_auth_headers(self, name):
        return {"Authorization": f"Bearer {(self.secrets / f'threadledger/{name}.key').read_text()}"}

    def send_demo(self, *arguments):
        command = [
            word.replace("/secrets", str(self.secrets)).replace("http://threadledger:4318", self.server.url)
            for word in COMPOSE["services"]["demo"]["entrypoint"]
        ]
        self._run_program([*(word.replace("$$", "$") for word in command), *arguments])
        self.server.wait_for_backlog()
