"""Runs the setup snippets against the scripted model and a real server. See README.md.

usage: try_snippets.py install|run ENVS_DIR [NAME...]
       try_snippets.py document
"""

import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx
from capture import BASE_ENVIRONMENT, require_loopback_only
from scripted_model import MockModelServer

from threadledger import snippets

API_URL = "http://127.0.0.1:4318/api/v1"
DOCS_PATH = Path(__file__).parents[2] / "docs" / "frameworks.md"
HEADING = "## Set-up\n"


def install_packages(snippet, environment_directory):
    """Run the install command of `snippet` in a new environment at `environment_directory`."""
    packages = shlex.split(snippet.install)[2:]
    if snippet.language == "javascript":
        environment_directory.mkdir(parents=True)
        subprocess.run(["npm", "install", "--silent", "--prefix", environment_directory, *packages], check=True)
    else:
        subprocess.run(["uv", "venv", "-q", environment_directory], check=True)
        subprocess.run(["uv", "pip", "install", "-q", "-p", environment_directory, *packages], check=True)


def wait_for_threads():
    for _ in range(600):
        try:
            if not httpx.get(f"{API_URL}/status").json()["backlog"]:
                return httpx.get(f"{API_URL}/threads").json()["items"]
        except httpx.ConnectError:
            pass
        time.sleep(0.1)
    raise TimeoutError("the server's backlog was not empty after 60 s")


def check_snippet(snippet, environment_directory, mock):
    """Run `snippet`, and return an error message for its thread, or an empty string if the totals match."""
    mock.calls.clear()
    script = environment_directory / ("agent.mjs" if snippet.language == "javascript" else "my_agent.py")
    script.write_text(snippet.code)
    program = "node" if snippet.language == "javascript" else environment_directory / "bin/python"
    with tempfile.TemporaryDirectory() as temp_directory:
        command = [sys.executable, "-m", "threadledger", "serve", "--data-dir", f"{temp_directory}/data"]
        server = subprocess.Popen(command)
        try:
            wait_for_threads()
            env = {**BASE_ENVIRONMENT, "HOME": temp_directory, "PATH": os.environ["PATH"]}
            result = subprocess.run(
                [program, script],
                cwd=temp_directory,
                env=env,
                capture_output=True,
                text=True,
                timeout=150,
                stdin=subprocess.DEVNULL,
            )
            threads = wait_for_threads()
        finally:
            server.terminate()
            server.wait()
    if result.returncode:
        return result.stderr[-1500:]
    if (thread_ids := [thread["thread_id"] for thread in threads]) != [snippets.THREAD_ID]:
        return f"the threads are {thread_ids}"
    expected = {key: sum(call[key] for call in mock.calls) for key in ("input_tokens", "output_tokens")}
    expected |= {
        "model_calls": len(mock.calls),
        "unpriced_calls": 0,
        "tool_calls": {} if mock.calls else {"lookup_order": 1},
    }
    return "; ".join(
        f"{key} is {threads[0][key]}, not {value}" for key, value in expected.items() if threads[0][key] != value
    )


def update_docs():
    sections = [
        f"\n### {snippet.title}\n\n{snippet.note}\n\n```sh\n{snippet.install}\n```\n\n"
        f"```{snippet.language}\n{snippet.code}```\n"
        for snippet in snippets.load_snippets()
    ]
    DOCS_PATH.write_text(DOCS_PATH.read_text().partition(HEADING)[0] + HEADING + "".join(sections))


def main(action, environments_directory="", *names):
    selected = [
        (snippet, Path(environments_directory).resolve() / snippet.name)
        for snippet in snippets.load_snippets()
        if snippet.name in names or not names
    ]
    if action == "document":
        update_docs()
    elif action == "install":
        for snippet, environment_directory in selected:
            install_packages(snippet, environment_directory)
    else:
        require_loopback_only()
        turn = {"thread": snippets.THREAD_ID, "ticket": "order", "steps": [], "delegate": False}
        mock = MockModelServer(8080, {"turns": [turn]}, "snippets")
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        errors = []
        for snippet, environment_directory in selected:
            errors.append(check_snippet(snippet, environment_directory, mock))
            print(f"{snippet.name}: {errors[-1] or 'ok'}", flush=True)
        sys.exit(any(errors))


if __name__ == "__main__":
    main(*sys.argv[1:])
