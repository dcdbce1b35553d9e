"""Write the test data of a released format: a store, a backup, an evidence file and an SDK buffer.

    python -m tests.upgrade.freeze RELEASED_VENV/bin tests/data/format-N

RELEASED_VENV has the released commit and its SDK installed. The keys in the output are test-only.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.check_corpus import CONTENT_TYPES
from tests.support.server import ROOT, Server, wait_until
from tests.upgrade.snapshot import ACTION, UNREACHABLE_URL, read_snapshot

RECORDINGS = ("langgraph-openinference", "openai-sdk-otel-v2-logs", "case-resent", "pydantic-ai-openai")
POLICY = "rules:\n  - {name: finance, tools: set_forecast, approval: {roles: finance, quorum: 2, expires: 365d}}\n"
PRICES = "tools:\n  - {tool: '*', per_call: 0.001}\n"
BUFFERING_AGENT = f"""
import threadledger_sdk
provider = threadledger_sdk.setup("agent", url={UNREACHABLE_URL!r}, buffer_dir="buffer")
for index in range(3):
    provider.get_tracer("agent").start_span("step", attributes={{"gen_ai.conversation.id": "buffered"}}).end()
"""


def run_released_program(program, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run([program, *arguments], env=environment, check=True, capture_output=True, text=True).stdout


def send_recordings(server):
    """Send `RECORDINGS` and return their thread ids."""
    thread_ids = []
    for name in RECORDINGS:
        with tarfile.open(ROOT / "tests/data/corpus" / f"{name}.tar.xz") as archive:
            archive.extractall("corpus", filter="data")
        for path in sorted(Path("corpus", name).glob("[0-9]*")):
            _, signal, encoding = path.name.split(".")
            server.send(path.read_bytes(), signal, {"Content-Type": CONTENT_TYPES[encoding]})
        thread_ids += json.loads(Path("corpus", name, "expected.json").read_text())["threads"]
    return thread_ids


def write_release_data(bin_directory, output_directory):
    program, data_dir_options = bin_directory / "threadledger", ("--data-dir", "data")
    Path("policy.yaml").write_text(POLICY)
    Path("prices.yaml").write_text(PRICES)
    permissions = ("--allow", "ingest,read_totals,read_content,administer,operate")
    keys = {"agent": run_released_program(program, "keys", "create", "agent", *permissions, *data_dir_options).strip()}
    for name in ("first", "second"):
        options = ("--allow", "approve", "--person", name, "--role", "finance")
        keys[name] = run_released_program(program, "keys", "create", name, *options, *data_dir_options).strip()

    Server.program = ["env", "-u", "PYTHONPATH", str(program)]
    with Server("data", "--policy", "policy.yaml", "--prices", "prices.yaml") as server:
        server.http.headers["Authorization"] = f"Bearer {keys['agent']}"
        thread_ids = send_recordings(server)
        proposal = server.http.post("/api/v1/proposals", json=ACTION).raise_for_status().json()
        server.http.post(
            f"/api/v1/proposals/{proposal['id']}/decisions",
            json={"decision": "approve", "digest": proposal["digest"], "comment": "fine to set"},
            headers={"Authorization": f"Bearer {keys['first']}"},
        ).raise_for_status()
        server.wait_for_backlog()
        server.http.post("/api/v1/holds", json={"thread_id": thread_ids[0], "reason": "case"}).raise_for_status()
        erasure = {"thread_id": thread_ids[-1], "reason": "request", "dry_run": False}
        server.http.post("/api/v1/erasures", json=erasure).raise_for_status()
        server.wait_for_backlog()
        wait_until(lambda: server.get("ledger")["unsealed_records"] == 0)
        expected = {"keys": keys, "thread_ids": thread_ids, "snapshot": read_snapshot(server, thread_ids)}
        Path("expected.json").write_text(json.dumps(expected))
        Path("seal.pub").write_text(run_released_program(program, "ledger", "key", *data_dir_options))
        run_released_program(program, "evidence", thread_ids[0], "--output", "evidence.zip", *data_dir_options)
        run_released_program(program, "backup", "backup.zip", *data_dir_options)
        server.stop()
    run_released_program(bin_directory / "python", "-c", BUFFERING_AGENT)

    output_directory.mkdir(parents=True, exist_ok=True)
    with tarfile.open(output_directory / "release.tar.xz", "w:xz") as archive:
        names = "data buffer backup.zip evidence.zip seal.pub expected.json policy.yaml prices.yaml"
        for name in names.split():
            archive.add(name)


if __name__ == "__main__":
    directories = [Path(argument).absolute() for argument in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        write_release_data(*directories)
