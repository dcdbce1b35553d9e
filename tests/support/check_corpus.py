"""Replay corpus directories into a running threadledger and compare its totals with the expected ones.

    python check_corpus.py http://127.0.0.1:4318 ../corpus/* [--checkpoints first|last]

Start from an empty store. `--checkpoints` also runs `threadledger-sync` on each directory's checkpoint database, before
or after its spans, and checks the join. Prints each difference and exits 1 if there is any. Standard library only.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

CONTENT_TYPES = {"pb": "application/x-protobuf", "json": "application/json"}
TOTALS = [
    "spans",
    "model_calls",
    "input_tokens",
    "cached_input_tokens",
    "cache_write_tokens",
    "output_tokens",
    "reasoning_tokens",
    "tool_calls",
    "errors",
    "unpriced_calls",
    "cost_usd",
]
JOIN_KEY = ("tool_call_id", "checkpoint_ns", "checkpoint_id")


def get_json(url: str, path: str) -> Any:
    with urllib.request.urlopen(f"{url}/api/v1/{path}", timeout=30) as response:
        return json.load(response)


def replay_recording(url: str, directory: Path) -> None:
    for path in sorted(directory.glob("[0-9]*")):
        _, signal, encoding = path.name.split(".")
        request = urllib.request.Request(
            f"{url}/v1/{signal}", path.read_bytes(), {"Content-Type": CONTENT_TYPES[encoding]}
        )
        urllib.request.urlopen(request, timeout=30).close()


def sync_checkpoints(url: str, database: Path, program: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([program, shutil.copyfile(database, Path(scratch, database.name)), "--url", url], check=True)


def wait_for_backlog(url: str, timeout: float = 30) -> None:
    deadline = time.monotonic() + timeout
    while get_json(url, "status")["backlog"]:
        if time.monotonic() > deadline:
            raise TimeoutError("the backlog did not drain")
        time.sleep(0.05)


def find_thread_differences(url: str, directory: Path, checkpoints: bool = False) -> Iterator[str]:
    expected = json.loads((directory / "expected.json").read_text())
    for thread_id, expected_thread in expected["threads"].items():
        path = f"threads/{quote(thread_id, safe='')}"
        actual = get_json(url, path)
        actual["cost_usd"] = Decimal(actual["cost_usd"])
        expected_values = {
            key: expected_thread[key]
            for key in TOTALS
            if key in expected_thread and key not in expected.get("unchecked", [])
        }
        if "cost_usd" in expected_values:
            expected_values["cost_usd"] = Decimal(expected_values["cost_usd"])
        if checkpoints and "tool_checkpoints" in expected_thread:
            tree, spans = get_json(url, f"{path}/checkpoints?limit=1000"), get_json(url, f"{path}/spans?limit=1000")
            tools = [span for span in spans["items"] if span["operation"] == "execute_tool"]
            actual |= {"checkpoints": len(tree["items"]), "forks": tree["forks"], "joins": _count_joins(tools)}
            expected_values |= {
                "checkpoints": expected_thread["checkpoints"],
                "forks": expected_thread["forks"],
                "joins": _count_joins(expected_thread["tool_checkpoints"]),
            }
        yield from (
            f"{thread_id}: {key} is {actual.get(key)}, not {value}"
            for key, value in expected_values.items()
            if actual.get(key) != value
        )


def find_usage_differences(directory: Path, before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    """Detect usage that is counted outside the expected threads."""
    expected = json.loads((directory / "expected.json").read_text())
    threads = expected["threads"].values()
    expected_values = {
        key: sum(thread[key] for thread in threads)
        for key in ("model_calls", "input_tokens")
        if all(key in thread for thread in threads)
    }
    if "spans" in expected:
        expected_values["spans"] = expected["spans"]
    yield from (
        f"overall {key} grew by {after[key] - before[key]}, not {count}"
        for key, count in expected_values.items()
        if after[key] - before[key] != count
    )


def _count_joins(tools: list[dict[str, Any]]) -> Counter[tuple[Any, ...]]:
    return Counter(tuple(tool.get(key) for key in JOIN_KEY) for tool in tools)


def check_recordings(
    url: str, directories: list[Path], sync_program: str | None = None, sync_first: bool = False
) -> int:
    """Return the number of directories with a difference."""
    failure_count = 0
    for directory in directories:
        try:
            before, steps = get_json(url, "usage"), [partial(replay_recording, url, directory)]
            if sync_program and (database := directory / "checkpoints.sqlite").exists():
                steps.insert(0 if sync_first else 1, partial(sync_checkpoints, url, database, sync_program))
            for step in steps:
                step()
                wait_for_backlog(url)
            differences = [
                *find_thread_differences(url, directory, bool(sync_program)),
                *find_usage_differences(directory, before, get_json(url, "usage")),
            ]
        except (urllib.error.URLError, subprocess.CalledProcessError, TimeoutError) as error:
            differences = [str(error)]
        failure_count += bool(differences)
        for difference in differences:
            print(f"{directory.name}: {difference}")
    print(f"{len(directories) - failure_count} of {len(directories)} directories match")
    return failure_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--checkpoints", choices=["first", "last"])
    args = parser.parse_args()
    directories = [directory for directory in args.directories if directory.is_dir()]
    sys.exit(
        bool(
            check_recordings(
                args.url, directories, "threadledger-sync" if args.checkpoints else None, args.checkpoints == "first"
            )
        )
    )


if __name__ == "__main__":
    main()
