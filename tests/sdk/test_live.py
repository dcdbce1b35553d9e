"""End-to-end tests with agent subprocesses and a real server."""

import json
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.support.server import ROOT, Server, build_environment

AGENT_PATH = Path(__file__).with_name("agent.py")


def run_python(*arguments, **env):
    return subprocess.run([sys.executable, *arguments], env=build_environment(**env), capture_output=True, text=True)


@pytest.mark.parametrize(
    ("store", "mode"), [("sqlite", "stock"), ("postgres", "stock"), ("sqlite", "wrapped"), ("postgres", "async")]
)
def test_spans_join_checkpoints_end_to_end(store, mode, shared_server, request, tmp_path):
    source = request.getfixturevalue("postgres") if store == "postgres" else str(tmp_path / "store.sqlite")
    server, prefix, call_log_path = shared_server, uuid.uuid4().hex, tmp_path / "calls.jsonl"

    def deliver_and_get_states():
        """Run threadledger-sync or deliver the killed process's buffer, and return the thread states."""
        if mode == "stock":
            command = [Path(sys.executable).with_name("threadledger-sync"), source, "--url", server.url]
            subprocess.run(command, check=True, env=build_environment())
        else:
            code = "import threadledger_sdk as sdk; sdk.setup(); assert sdk.flush(60)"
            assert run_python("-c", code, THREADLEDGER_URL=server.url).returncode == 0
        server.wait_for_backlog()
        return {name: server.get_thread(f"{prefix}/{name}", "/state") for name in ("nested", "replayed", "killed")}

    command = [sys.executable, AGENT_PATH, source, prefix, mode, server.url, call_log_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=build_environment()) as agent:
        assert int(agent.stdout.readline()) == -signal.SIGKILL
        states = deliver_and_get_states()
        assert [state["state"] for state in states.values()] == ["waiting", "finished", "running"]
        assert [(pause["tool"], pause["open"]) for pause in states["nested"]["waiting_for"]] == [("refund", True)]
        last_step = states["killed"]["checkpoint"]
        assert [(task["node"], task["status"]) for task in last_step["tasks"]] == [("tools", "pending")]
        assert last_step["spent"]["model_calls"] == 1
        agent.communicate(b"continue\n")
    assert agent.returncode == 0
    assert {state["state"] for state in deliver_and_get_states().values()} == {"finished"}

    spans = [
        (f"{prefix}/{name}", span)
        for name in states
        for span in server.get_thread(f"{prefix}/{name}", "/spans")["items"]
    ]
    call_spans = [(thread_id, span) for thread_id, span in spans if span["operation"] in ("chat", "execute_tool")]
    joined_calls = [
        [thread_id, span["operation"], span["checkpoint_ns"] or "", span["checkpoint_id"]]
        for thread_id, span in call_spans
    ]
    assert sorted(joined_calls) == sorted(map(json.loads, call_log_path.read_text().splitlines()))
    assert {span["joined_by"] for _, span in call_spans} == {"task_id" if mode == "stock" else "stamp"}

    assert server.get_thread(f"{prefix}/replayed", "/checkpoints")["forks"] == 1
    (pause,) = (
        pause for item in server.get_thread(f"{prefix}/nested", "/checkpoints")["items"] for pause in item["pauses"]
    )
    (refund,) = (span for thread_id, span in call_spans if thread_id.endswith("nested") and span["tool"] == "refund")
    assert (pause["decision"], pause["reviewer"], pause["role"]) == ("edit", "kim", "finance")
    assert (pause["tool_call_id"], pause["estimated"]) == (refund["tool_call_id"], mode == "stock")
    assert pause["paused_at"] < pause["decided_at"] < refund["start"]


MANUAL_AGENT_SCRIPT = """
import os, signal, sys
from opentelemetry import logs
import threadledger_sdk as sdk

run_index = int(sys.argv[1])
tracer = sdk.setup("other").get_tracer("other")
parent_id = f"c{run_index - 1}" if run_index else None
with sdk.checkpoint("order", f"c{run_index}", parent_id=parent_id, node="work", state={"n": run_index}):
    for _ in range(50):
        tracer.start_span("step").end()
    logs.get_logger("other").emit(body="a log line", attributes={"gen_ai.conversation.id": "order"})
    if run_index == 0:
        sdk.report_pause(tool="refund", tool_call_id="call", arguments={"amount": 40})
        os.kill(os.getpid(), signal.SIGKILL)
    if run_index == 1:
        sdk.report_decision("approve", tool_call_id="call", reviewer="kim")
if run_index == 2:
    print("recorded", flush=True)
    sys.exit(not sdk.flush(90))
"""


def test_no_loss_across_outage_kill_and_restart(tmp_path):
    with Server(tmp_path / "data") as server:
        server.kill()
        env = {"THREADLEDGER_URL": server.url, "OTEL_TRACES_SAMPLER": "always_off"}
        assert [run_python("-c", MANUAL_AGENT_SCRIPT, run_index, **env).returncode for run_index in "01"] == [
            -signal.SIGKILL,
            0,
        ]
        command = [sys.executable, "-c", MANUAL_AGENT_SCRIPT, "2"]
        with subprocess.Popen(command, env=build_environment(**env), stdout=subprocess.PIPE) as agent:
            assert agent.stdout.readline() == b"recorded\n"
            server.start()
        assert agent.returncode == 0
        tree = server.wait_for_backlog().get_thread("order", "/checkpoints")
        assert [(item["checkpoint_id"], item["spent"]["spans"]) for item in tree["items"]] == [
            (f"c{run_index}", 50) for run_index in range(3)
        ]
        assert [(pause["tool"], pause["decision"]) for pause in tree["items"][0]["pauses"]] == [("refund", "approve")]
        diff = server.get_thread("order", "/checkpoints/diff", after="c2")
        assert ([channel["name"] for channel in diff["channels"]], diff["changes"]) == (["n"], None)
    assert not [path for path in (tmp_path / "state").rglob("*") if path.is_file()]


def test_langgraph_refund_example(shared_server):
    result = run_python(ROOT / "examples" / "langgraph_refund.py", THREADLEDGER_URL=shared_server.url)
    for expected in ("finished, 7 checkpoints, 1 fork", "approve by kim", "abandoned", "repeated_side_effect"):
        assert expected in result.stdout, result.stdout + result.stderr
