"""Runs the benchmarks and prints their table: python -m benchmarks [NAME ...] [--scale 0.1]"""

import argparse
import contextlib
import importlib
import secrets
from pathlib import Path

from benchmarks.harness import BenchmarkContext
from threadledger.runtime import tuning

tuning.tune_process()
benchmark_names = [
    path.stem for path in sorted(Path(__file__).parent.glob("[a-z]*.py")) if "\ndef run_benchmark(" in path.read_text()
]
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"one or more of: {', '.join(benchmark_names)}")
parser.add_argument("--scale", type=float, default=1.0, help="multiplies the size of every input")
parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
options = parser.parse_args()

print(f"Seed {options.seed}, scale {options.scale:g}")
with contextlib.ExitStack() as exit_stack:
    context = BenchmarkContext(options.seed, options.scale, exit_stack)
    for name in options.names or benchmark_names:
        print(f"\n### {name.capitalize()}\n\n| Measurement | Result | Target |\n|---|---|---|", flush=True)
        for row in importlib.import_module(f"benchmarks.{name}").run_benchmark(context):
            print("| " + " | ".join(map(str, row)) + " |", flush=True)
