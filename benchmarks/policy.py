"""CPU cost of governance: each step in isolation, and the server with and without a 50-rule policy."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import BenchmarkContext, ResultRow, get_cpu_seconds, send_traces, wait_until_idle
from tests.support.workload import Workload
from threadledger.processors.derivation import approvals, attribute_parts, findings, policy_columns
from threadledger.processors.derivation.config import DerivationConfig
from threadledger.processors.derivation.derive import ExtractedFields, derive_tables
from threadledger.processors.policy import PolicyTimeline
from threadledger.receiver.decoder import decode_request
from threadledger.records.batch import Batch

POLICY_PATH = Path(__file__).with_name("policy-50.yaml")


def _measure_median_cpu_seconds(operation: Callable[[], object]) -> float:
    durations = []
    for _ in range(5):
        started = time.process_time()
        operation()
        durations.append(time.process_time() - started)
    return sorted(durations)[2]


def _measure_steps_us(bodies: list[bytes]) -> tuple[float, float, float]:
    """Return the microseconds per span of enrichment, approvals and findings."""
    batch = attribute_parts.add_lifted_attributes(
        Batch.concat([decode_request(body, "traces", "protobuf").batch for body in bodies])
    )
    policies = PolicyTimeline().with_version(POLICY_PATH.read_text(encoding="utf-8"), 0)
    fields = ExtractedFields.from_batch(batch, rules := DerivationConfig(policies=policies))
    frames = derive_tables(fields, rules)
    spans, events, checkpoints = frames["spans"], frames["events"], frames["checkpoints"]
    scale = 1e6 / len(batch)
    return (
        scale * _measure_median_cpu_seconds(lambda: policy_columns.add_policy_fields(fields.spans, batch, policies)),
        scale * _measure_median_cpu_seconds(lambda: approvals.derive_approvals(spans, events, checkpoints, policies)),
        scale
        * _measure_median_cpu_seconds(
            lambda: findings.detect_findings(
                findings.DetectorInput(spans, events, frames["approvals"], spans.clear(), policies)
            )
        ),
    )


def _measure_server_cpu(context: BenchmarkContext, bodies: list[bytes], *options: object) -> float:
    with context.start_server(*options) as server:
        cpu_before = get_cpu_seconds(server)
        send_traces(server.port, bodies)
        wait_until_idle(server.wait_for_backlog(600))
        return get_cpu_seconds(server) - cpu_before


def run_benchmark(context: BenchmarkContext) -> Iterator[ResultRow]:
    for shape, span_count in (("lean", 400_000), ("content", 100_000)):
        bodies = list(Workload(context.seed, shape).generate_requests(int(span_count * context.scale)))
        step_durations_us = _measure_steps_us(bodies[: 100 if shape == "lean" else 40])
        breakdown = "enrichment {:.2f}, approvals {:.2f}, findings {:.2f}".format(*step_durations_us)
        yield ResultRow(
            f"Governance steps under 50 rules, {shape} spans", f"{sum(step_durations_us):.2f} µs per span ({breakdown})"
        )
        default_cpu, policy_cpu = (
            _measure_server_cpu(context, bodies),
            _measure_server_cpu(context, bodies, "--policy", POLICY_PATH),
        )
        overhead = sum(step_durations_us) / (
            policy_cpu * 1e6 / int(span_count * context.scale) - sum(step_durations_us)
        )
        yield ResultRow(
            f"Those steps against the rest of the server's CPU, {shape} spans", f"{overhead:+.1%}", "under 15%"
        )
        yield ResultRow(
            f"Server CPU under 50 rules against the default policy, {shape} spans",
            f"{policy_cpu / default_cpu - 1:+.1%}",
            "under 15%",
        )
