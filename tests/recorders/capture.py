"""Run one scenario against the mock and the sink; write the bodies and expected.json.

usage: capture.py NAME SEED ENVS_DIR OUT_DIR   (inside a loopback-only network namespace)
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from decimal import Decimal
from pathlib import Path

from genai_prices import Usage, calc_price
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from plan import make_plan
from scripted_model import SCENARIO_TOOLS, MockModelServer
from sink import RecordingSink

RECORDERS_DIRECTORY = Path(__file__).resolve().parent
TOKEN_KEYS = ["input_tokens", "cached_input_tokens", "cache_write_tokens", "output_tokens"]
BASE_ENVIRONMENT = {
    "OPENAI_API_KEY": "unused",
    "OPENAI_BASE_URL": "http://127.0.0.1:8080/v1",
    "ANTHROPIC_API_KEY": "unused",
    "ANTHROPIC_BASE_URL": "http://127.0.0.1:8080",
    "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318",
    "OTEL_SERVICE_NAME": "support-desk",
    "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "3",
    "OTEL_BLRP_MAX_EXPORT_BATCH_SIZE": "4",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "ANONYMIZED_TELEMETRY": "False",
    "TRACELOOP_TELEMETRY": "false",
    "TRACELOOP_METRICS_ENABLED": "false",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "LANG": "C.UTF-8",
}


def transform_protobuf_strings(message, transform):
    """Apply `transform` in place to every string of the protobuf `message`."""
    for field, value in message.ListFields():
        if isinstance(value, str):
            setattr(message, field.name, transform(value))
        elif field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                transform_protobuf_strings(child, transform)


def transform_json_strings(value, transform):
    if isinstance(value, dict):
        return {key: transform_json_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list):
        return [transform_json_strings(item, transform) for item in value]
    return transform(value) if isinstance(value, str) else value


def write_bodies(bodies, output_directory, path_replacements):
    """Write `bodies` with local paths and the host name replaced. Return the span count."""

    def anonymize(text):
        for old, new in path_replacements:
            text = text.replace(str(old), new)
        return "app-host" if text == socket.gethostname() else text

    span_count = 0
    for index, (signal, encoding, body) in enumerate(bodies, 1):
        if encoding == "json":
            request = transform_json_strings(json.loads(body), anonymize)
            span_count += sum(
                len(scope["spans"]) for resource in request.get("resourceSpans", []) for scope in resource["scopeSpans"]
            )
            body = json.dumps(request, separators=(",", ":"), ensure_ascii=False).encode()
        else:
            request = (ExportTraceServiceRequest if signal == "traces" else ExportLogsServiceRequest).FromString(body)
            transform_protobuf_strings(request, anonymize)
            span_count += sum(
                len(scope.spans)
                for resource in getattr(request, "resource_spans", [])
                for scope in resource.scope_spans
            )
            body = request.SerializeToString()
        (output_directory / f"{index:03}.{signal}.{encoding}").write_bytes(body)
    return span_count


def calculate_cost(call):
    usage = Usage(
        input_tokens=call["input_tokens"],
        cache_read_tokens=call["cached_input_tokens"],
        cache_write_tokens=call["cache_write_tokens"],
        output_tokens=call["output_tokens"],
    )
    return calc_price(usage, call["model"]).total_price


def compute_expected_totals(calls, executions, spec):
    """Compute per-thread totals from the mock's `calls` and the tool `executions`, without reading any span."""
    threads = {}
    for call in calls:
        thread = threads.setdefault(
            call["thread"],
            {"model_calls": 0, **dict.fromkeys(TOKEN_KEYS, 0), "reasoning_tokens": 0, "tool_calls": {}, "by_model": {}},
        )
        model = thread["by_model"].setdefault(call["model"], dict.fromkeys(TOKEN_KEYS, 0))
        thread["model_calls"] += 1
        thread["cost_usd"] = str(Decimal(thread.get("cost_usd", 0)) + calculate_cost(call))
        thread["reasoning_tokens"] += call["reasoning_tokens"]
        for key in TOKEN_KEYS:
            thread[key] += call[key]
            model[key] += call[key]
    # A delegation tool belongs to the framework, so the mock's log counts it. A handoff runs no tool.
    delegations = [
        {"thread": call["thread"], "tool": spec.get("tool_names", {}).get(name, name)}
        for call in calls
        for _, name, _ in call["tools"]
        if name not in SCENARIO_TOOLS and not spec.get("handoff")
    ]
    for execution in executions + delegations:
        counts = threads[execution["thread"]]["tool_calls"]
        counts[execution["tool"]] = counts.get(execution["tool"], 0) + 1
    return threads


def require_loopback_only():
    if [interface for _, interface in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this inside a loopback-only network namespace")


def main(name, seed, environments_directory, output_directory):
    require_loopback_only()
    spec = json.loads((RECORDERS_DIRECTORY / "scenarios.json").read_text())[name]
    environment_directory, (script, *args) = Path(environments_directory).resolve() / spec["env"], spec["run"]
    plan = make_plan(name, int(seed))
    mock, sink = MockModelServer(8080, plan, f"usage/{name}/{seed}"), RecordingSink(4318)
    for server in (mock, sink):
        threading.Thread(target=server.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as temp_directory:
        work_directory = Path(temp_directory)
        (work_directory / "plan.json").write_text(json.dumps(plan))
        if script.endswith(".mjs"):
            shutil.copy(RECORDERS_DIRECTORY / "scenarios" / script, work_directory)
            (work_directory / "node_modules").symlink_to(environment_directory / "node_modules")
            command = ["node", script]
            producer = {
                package: json.loads((environment_directory / "node_modules" / package / "package.json").read_text())[
                    "version"
                ]
                for package in spec["packages"]
            }
        else:
            command = [environment_directory / "bin/python", RECORDERS_DIRECTORY / "scenarios" / script]
            code = (
                "import sys, json, importlib.metadata as m; print(json.dumps({p: m.version(p) for p in sys.argv[1:]}))"
            )
            producer = json.loads(
                subprocess.check_output([command[0], "-c", code, *spec["packages"], "opentelemetry-sdk"])
            )
        env = {
            **BASE_ENVIRONMENT,
            **spec.get("vars", {}),
            "HOME": temp_directory,
            "PATH": f"{environment_directory}/bin:{os.environ['PATH']}",
        }
        subprocess.run(command + args, cwd=work_directory, env=env, check=True, timeout=150, stdin=subprocess.DEVNULL)
        executions = [json.loads(line) for line in (work_directory / "tools.jsonl").read_text().splitlines()]
    assert not any(turn["steps"] for turn in mock.turns), "the scenario did not execute all planned steps"
    assert len(executions) == sum(len(step) for turn in plan["turns"] for step in turn["steps"])
    assert sum(execution["failed"] for execution in executions) == 1
    output_directory = Path(output_directory) / name
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir(parents=True)
    path_replacements = [
        (environment_directory / "node_modules", "/app/node_modules"),
        (environment_directory, "/app/.venv"),
        (RECORDERS_DIRECTORY / "scenarios", "/app"),
        (work_directory, "/app"),
        (sys.base_prefix, "/usr/local"),
    ]
    expected = {
        "producer": producer,
        "spans": write_bodies(sink.bodies, output_directory, path_replacements),
        "threads": compute_expected_totals(mock.calls, executions, spec),
        "not_on_the_wire": spec.get("not_on_the_wire", []),
        "unchecked": spec.get("unchecked", []),
    }
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    print(name, seed, len(sink.bodies), "requests,", expected["spans"], "spans,", len(mock.calls), "model calls")


if __name__ == "__main__":
    main(*sys.argv[1:])
