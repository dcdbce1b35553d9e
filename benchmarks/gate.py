"""Write-gate latency, and the ingest overhead of authentication."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from threadledger_sdk.gate import Gate

from benchmarks import race
from benchmarks.harness import BenchmarkContext, ResultRow, get_percentile, measure_latencies
from tests.support.application import start_without_workers
from tests.support.identity import Caller, Provider
from tests.support.server import Server
from tests.support.workload import Workload
from threadledger.common.settings import Settings
from threadledger.governance.auth.api_keys import KeyRequest
from threadledger.governance.auth.identity import LOCAL_OPERATOR, Permission

POLICY_PATH = Path(__file__).with_name("policy-50.yaml")
ACTION = "lookup_order", {"order": "A-17", "note": "The customer says that the parcel arrived broken."}
CLIENT_PERMISSIONS = [Permission.INGEST, Permission.READ_TOTALS]
CHECK_COUNT = 10_000


def _create_api_key(server: Server) -> str:
    return Caller.create(server, *CLIENT_PERMISSIONS).secret


def _measure_gate_latency(context: BenchmarkContext) -> Iterator[ResultRow]:
    with context.start_server("--policy", POLICY_PATH) as server:
        gate = Gate(server.url, _create_api_key(server), thread_id="timed", timeout=0)

        def create_proposal() -> None:
            gate.client.create_proposal(gate.build_request(*ACTION, {})).require_approval()

        def run_action() -> None:
            with gate.action(*ACTION):
                pass

        for label, operation, target in (
            ("Decision on an allowed action, through the SDK, under 50 rules", create_proposal, "median under 15 ms"),
            ("The same, with its claim and its outcome", run_action, ""),
        ):
            latencies_ms = measure_latencies(operation, max(int(1000 * context.scale), 100))
            yield ResultRow(
                label,
                f"median {get_percentile(latencies_ms):.1f} ms, p99 {get_percentile(latencies_ms, 0.99):.1f} ms",
                target,
            )


def _measure_check_us(context: BenchmarkContext, provider: Provider, token: str) -> dict[str, float]:
    """Time the credential check in isolation, because it is far smaller than the variance between rounds."""
    app = start_without_workers(
        Settings(data_dir=context.create_directory(), oidc_issuer=provider.url, oidc_audience="threadledger")
    )
    try:
        authenticator = app.authenticator
        key = authenticator.keys.create_key(LOCAL_OPERATOR, KeyRequest(name="timed", permissions=CLIENT_PERMISSIONS))
        durations_us = {}
        for kind, secret in (("an API key", key.secret), ("an OIDC token", token)):
            started = time.process_time()
            for _ in range(CHECK_COUNT):
                authenticator.can_identify_without_io(header := f"Bearer {secret}")
                authenticator.identify(header).require_permission(Permission.INGEST)
            durations_us[kind] = (time.process_time() - started) / CHECK_COUNT * 1e6
        return durations_us
    finally:
        app.stop()


def _measure_authentication(context: BenchmarkContext) -> Iterator[ResultRow]:
    workload = Workload(context.seed, "lean")
    bodies = list(workload.generate_requests(int(race.SPAN_COUNTS["lean"] * context.scale)))
    with Provider() as provider:
        provider.rotate_key("RS256")
        token = provider.create_token(roles=[f"threadledger:{permission}" for permission in CLIENT_PERMISSIONS])
        rounds = [
            {
                "none": race.measure_threadledger(context, bodies, workload.span_count).cpu_us,
                "an API key": race.measure_threadledger(
                    context, bodies, workload.span_count, get_credential=_create_api_key
                ).cpu_us,
                "an OIDC token": race.measure_threadledger(
                    context, bodies, workload.span_count, *provider.options, get_credential=lambda _: token
                ).cpu_us,
            }
            for _ in range(race.ROUND_COUNT)
        ]
        check_durations_us = _measure_check_us(context, provider, token)
    request_cpu_us = (
        statistics.median(cpu_by_kind["none"] for cpu_by_kind in rounds) * workload.span_count / len(bodies)
    )
    for kind, check_us in check_durations_us.items():
        overheads = sorted(cpu_by_kind[kind] / cpu_by_kind["none"] - 1 for cpu_by_kind in rounds)
        result = f"{statistics.median(overheads):+.1%} (rounds {overheads[0]:+.1%} to {overheads[-1]:+.1%})"
        yield ResultRow(f"CPU that {kind} adds to lean ingest", result, "under 3%")
        yield ResultRow(
            f"Checking {kind}, timed alone", f"{check_us:.1f} µs, {check_us / request_cpu_us:.2%} of a request's CPU"
        )


def run_benchmark(context: BenchmarkContext) -> Iterator[ResultRow]:
    yield from _measure_gate_latency(context)
    yield from _measure_authentication(context)
