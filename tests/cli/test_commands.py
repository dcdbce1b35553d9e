import json
import signal
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from rich.cells import cell_len

from tests.support import otlp
from tests.support.finding_scenarios import POLICY, ThreadBuilder, send_records
from tests.support.server import COMMAND, Server, build_environment, run_command
from tests.support.terminal import run_in_terminal

UNSAFE_TEXT = "[red]x[/blue]:bomb:\x1b]0;title\x07\x1b[2J\x9b\r\u202e界/.."
ESCAPED_PREFIX = "[red]x[/blue]:bomb:⟨U+001B⟩"


def encode_messages(role, part):
    return json.dumps([{"role": role, "parts": [part]}])


def build_unsafe_text_thread():
    builder = ThreadBuilder(UNSAFE_TEXT)
    builder.id = UNSAFE_TEXT
    tool_call = {"type": "tool_call", "id": "c1", "name": UNSAFE_TEXT, "arguments": {UNSAFE_TEXT: UNSAFE_TEXT}}
    content = {
        "gen_ai.input.messages": encode_messages("user", {"type": "text", "content": UNSAFE_TEXT * 9}),
        "gen_ai.output.messages": encode_messages("assistant", tool_call),
    }
    builder.add_run(attrs={"user.id": UNSAFE_TEXT}).add_chat(1, attrs=content, model=UNSAFE_TEXT)
    builder.add_review("reject", 3, reviewer=UNSAFE_TEXT, role=UNSAFE_TEXT, tool=UNSAFE_TEXT)
    builder.add_tool_call(UNSAFE_TEXT, 5, "c1", {UNSAFE_TEXT: UNSAFE_TEXT}, {"gen_ai.tool.call.result": UNSAFE_TEXT})
    tasks = json.dumps([{"id": "1", "node": UNSAFE_TEXT}])
    state = {"gen_ai.agent.checkpoint.id": UNSAFE_TEXT, "threadledger.checkpoint.tasks": tasks}
    return builder.add_log("gen_ai.agent.checkpointed", 0, state)


@pytest.fixture(scope="module")
def populated_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("commands")
    (directory / "policy.yaml").write_text(POLICY)
    with Server(directory / "data", "--policy", directory / "policy.yaml") as server:
        builder = ThreadBuilder()
        builder.id = "expensive"
        builder.add_run().add_chat(1).add_chat(3).add_chat(5).add_tool_call(
            "lookup", 7, "c0", {"order": 1}
        ).add_tool_call("shell", 9, "c1", {"run": "ls"})
        send_records(server, builder.items + build_unsafe_text_thread().items)
        proposal = {"tool": "refund", "arguments": {"amount": 600, UNSAFE_TEXT: UNSAFE_TEXT}, "reason": UNSAFE_TEXT}
        server.proposal = server.http.post("/api/v1/proposals", json=proposal | {"thread_id": UNSAFE_TEXT}).json()
        yield server.wait_for_backlog()


def run_json_command(server, *arguments, code=0):
    result = server.run_command(*arguments, "--json")
    assert result.returncode == code, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("columns", "arguments"),
    [
        (160, ["threads"]),
        (80, ["thread", UNSAFE_TEXT]),
        (160, ["thread", UNSAFE_TEXT, "--spans"]),
        (160, ["thread", UNSAFE_TEXT, "--checkpoints"]),
        (80, ["why", UNSAFE_TEXT, "--full"]),
        (160, ["cost", "--by", "model,user"]),
        (80, ["findings"]),
        (160, ["approvals", "history"]),
        (80, ["approvals", "show", "PROPOSAL"]),
        (80, ["doctor"]),
        (400, ["tail", "--no-follow"]),
    ],
)
def test_client_text_escaping_and_width(populated_server, columns, arguments):
    arguments = [populated_server.proposal["id"][-8:] if argument == "PROPOSAL" else argument for argument in arguments]
    code, output = run_in_terminal(columns, *arguments, "--url", populated_server.url)
    assert code == (arguments == ["doctor"])
    assert ESCAPED_PREFIX in output
    assert not set(output) & set("\x1b\x07\x9b\r\u202e")
    assert max(map(cell_len, output.splitlines())) <= columns


def test_uuid_is_not_wrapped(populated_server):
    populated_server.send(
        otlp.encode_traces(otlp.build_chat_span(thread=(thread := str(uuid.uuid4())), model="gpt-4o-mini"))
    )
    assert thread in run_in_terminal(80, "threads", "--url", populated_server.wait_for_backlog().url)[1]


def test_terminal_cost_has_tool_counts_and_no_bom(populated_server):
    assert "Tools" in run_in_terminal(60, "cost", "--by", "tool", "--url", populated_server.url)[1]
    assert run_in_terminal(80, "cost", "--csv", "--url", populated_server.url)[1].startswith("model,")


def test_piped_output_has_one_line_per_row(populated_server):
    result = populated_server.run_command("threads", "--sort", "cost", "-n", 1)
    _, row = result.stdout.splitlines()
    assert (row.split()[0], row.split()[-1]) == ("expensive", "$0.0105")
    assert "raise --limit" in result.stderr


def test_json_output_equals_api_response(populated_server):
    assert run_json_command(populated_server, "threads", "--since", "2d", "--tool", "shell") == populated_server.get(
        "threads", tool="shell"
    )
    assert run_json_command(populated_server, "cost", "--by", "agent") == populated_server.get(
        "usage", group_by="agent"
    )
    assert run_json_command(populated_server, "thread", UNSAFE_TEXT)["thread"] == populated_server.get_thread(
        UNSAFE_TEXT
    )


def test_why_accepts_tool_short_id_and_url(populated_server):
    span = run_json_command(populated_server, "why", "expensive", "lookup")["span"]
    assert span["tool_call_id"] == "c0"
    assert run_json_command(populated_server, "why", "expensive", span["span_id"][:8])["span"] == span
    assert (
        run_json_command(
            populated_server, "why", f"{populated_server.url}/traces/{span['trace_id']}/spans/{span['span_id']}/why"
        )["span"]
        == span
    )


def test_fail_on_any_exit_code(populated_server):
    page = run_json_command(
        populated_server, "findings", "--thread", "expensive", "--severity", "high", "--fail-on-any", code=1
    )
    assert [finding["kind"] for finding in page["items"]] == ["forbidden_tool"]
    assert not run_json_command(populated_server, "findings", "--kind", "retry_storm", "--fail-on-any")["items"]


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["findings", "--thread", "missing", "--fail-on-any"], 2, "no thread 'missing'"),
        (["findings", "--thread", "", "--fail-on-any"], 2, "'--thread': the value is empty"),
        (["threads", "--agent", ""], 2, "'--agent': the value is empty"),
        (["evidence", ""], 2, "the thread id is empty"),
        (["findings", "--since", "1h", "--until", "2h", "--fail-on-any"], 2, "--since must be earlier"),
        (["cost", "--until", "2h", "--since", "1h"], 2, "--since must be earlier"),
        (["why", "expensive", "refund"], 2, "its tools are lookup, shell"),
        (["cost", "--by", "colour"], 2, "cannot group by 'colour'"),
        (["cost", "--since", "soon"], 2, "not 'soon'"),
        (["thread", "\udcff"], 2, "not valid text"),
        (["threads", "--url", "localhost:4318"], 2, "--url must look like"),
        (["threads", "--url", "URL/elsewhere"], 2, "no route /elsewhere/api/v1/threads"),
        (["threads", "--data-dir", "/dev/null/x"], 2, "contains no threadledger data"),
    ],
)
def test_invalid_input_message_and_exit_code(populated_server, arguments, code, cause):
    result = run_command(
        *(argument.replace("URL", populated_server.url) for argument in arguments),
        env={"THREADLEDGER_URL": populated_server.url},
    )
    assert (result.returncode, result.stdout) == (code, "")
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_unreachable_server_and_loopback_proxy(populated_server):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        closed_address = f"127.0.0.1:{closed_socket.getsockname()[1]}"
        result = run_command("threads", "--url", f"http://me:hunter2@{closed_address}")
        assert result.returncode == 3
        assert "hunter2" not in result.stderr
        proxy_env = {"http_proxy": f"http://{closed_address}", "no_proxy": "", "NO_PROXY": ""}
        assert run_command("threads", "--url", f"{populated_server.url}/v1/traces", env=proxy_env).returncode == 0


def test_help_skips_slow_imports():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True, env=build_environment(), check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & {"polars", "pyarrow", "httpx", "fastapi", "pydantic", "rich", "chdb", "cryptography"}


def test_tail_and_offline_commands_across_restart(populated_server):
    expected = populated_server.get("usage", group_by="model")
    command = [*COMMAND, "tail", "--url", populated_server.url, "-n", "1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=build_environment()) as tail:
        try:
            assert json.loads(tail.stdout.readline())["span_id"]
            populated_server.stop()
            assert (
                populated_server.run_command("tail").returncode == 3
            )  # an offline tail would hold the data directory lock
            with ThreadPoolExecutor() as pool:  # concurrent commands wait for the lock
                assert list(pool.map(lambda _: run_json_command(populated_server, "cost"), range(2))) == [expected] * 2
            populated_server.start().send(
                otlp.encode_traces(late_span := otlp.build_tool_span(thread="late", start=10**18))
            )
            assert json.loads(tail.stdout.readline())["span_id"] == late_span.span_id.hex()
        finally:
            tail.send_signal(signal.SIGINT)
    assert tail.returncode == 130
