import json
import signal
import subprocess
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from tests.support.server import COMMAND, build_environment, run_command, wait_until
from tests.support.terminal import run_in_terminal
from threadledger.demo import schedule


class Demo:
    def __init__(self, directory):
        self.directory, command = directory, [*COMMAND, "demo", "--days", "2", "--json"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, env=build_environment(TMPDIR=str(directory)))
        self.info = json.loads(self.process.stdout.readline())
        self.thread_ids = {example["name"]: example["thread_id"] for example in self.info["tour"]}
        self.env = {"THREADLEDGER_URL": self.info["url"], "THREADLEDGER_API_KEY": self.info["api_key"]}
        headers = {"Authorization": f"Bearer {self.info['api_key']}"}
        self.http = httpx.Client(base_url=f"{self.info['url']}/api/v1/", headers=headers, trust_env=False, timeout=60)

    def get(self, path, **params):
        return self.http.get(path, params=params).raise_for_status().json()

    def get_finding_kinds(self, name):
        return {finding["kind"] for finding in self.get("findings", thread_id=self.thread_ids[name])["items"]}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    demo = Demo(tmp_path_factory.mktemp("demo"))
    with demo.process:
        yield demo
        demo.process.kill()


def test_five_incidents_are_present(demo):
    assert demo.get("threads", sort="cost")["items"][0]["thread_id"] == demo.thread_ids["loop"]
    assert demo.get_finding_kinds("loop") == {"stalled_loop", "budget_exceeded"}
    assert demo.get_finding_kinds("replay") == {"repeated_side_effect"}
    assert demo.get_finding_kinds("key") == {"secret_exposed"}
    transcript = json.dumps(demo.get(f"threads/{demo.thread_ids['key']}/transcript"))
    assert "[REDACTED:" in transcript
    assert "sk_live_" not in transcript
    assert demo.get(f"threads/{demo.thread_ids['fork']}/checkpoints")["forks"] == 1
    [proposal] = demo.get("proposals", state="pending")["items"]
    assert (proposal["thread_id"], proposal["missing"]) == (demo.thread_ids["approval"], 1)


def test_doctor_reports_only_unpriced_model(demo):
    assert [check["name"] for check in demo.get("doctor")["checks"] if check["status"] != "ok"] == ["prices"]


def test_sign_in_link_and_example_pages(demo):
    with httpx.Client(trust_env=False, follow_redirects=True, timeout=60) as browser:
        browser.get(demo.info["sign_in"], headers={"Sec-Fetch-Site": "none"}).raise_for_status()
        for example in demo.info["tour"]:
            assert example["thread_id"] in browser.get(example["url"]).raise_for_status().text


@pytest.mark.parametrize("command", ["threads", "demo"])
def test_unknown_key_exit_code(demo, command):
    result = run_command(command, "--url", demo.info["url"], "--api-key", "tlk_wrong")
    assert (result.returncode, result.stderr) == (4, "threadledger: unknown API key\n")


def test_approval_needs_confirmation(demo):
    [proposal] = demo.get("proposals", state="pending")["items"]
    short_id, path = proposal["id"][-8:], f"proposals/{proposal['id']}"
    assert run_command("approvals", "approve", short_id, env=demo.env, stdin=subprocess.DEVNULL).returncode == 2
    assert run_command("approvals", "approve", short_id, "--digest", "0" * 64, env=demo.env).returncode == 2
    assert run_in_terminal(80, "approvals", "approve", short_id, input_text="n\n", env=demo.env)[0] == 1
    assert demo.get(path)["decisions"] == proposal["decisions"]

    assert (
        run_in_terminal(80, "approvals", "edit", short_id, "--set", "amount=555.5", input_text="y\n", env=demo.env)[0]
        == 0
    )
    wait_until(lambda: demo.get(path)["state"] == "committed")
    wait_until(lambda: "refunded $555.50" in json.dumps(demo.get(f"threads/{proposal['thread_id']}/transcript")))
    assert demo.get_finding_kinds("approval") == set()
    assert run_command("approvals", "show", short_id, env=demo.env).stdout.count("no longer counts") == 1


def test_sighup_removes_temporary_files(demo):
    assert any(demo.directory.iterdir())
    demo.process.send_signal(signal.SIGHUP)
    assert demo.process.wait(60) == 0
    assert not any(demo.directory.iterdir())


@pytest.mark.parametrize("seed", range(3))
def test_schedule_is_deterministic_and_ends_by_now(seed):
    now = datetime(2030, 3, 1, 12, tzinfo=UTC) + timedelta(days=seed)
    first_run, second_run = (
        [thread.records for thread in schedule.generate_daily_threads(seed, now.date(), now)] for _ in range(2)
    )
    assert first_run == second_run
    assert max(record.end for records in first_run for record in records) <= now.timestamp() * 10**9
