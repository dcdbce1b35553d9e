"""Ingest CPU per byte of each recording, replicated with new ids, compared with the native workload."""

import json
import random
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.harness import BenchmarkContext, ResultRow, get_cpu_seconds, send_traces, wait_until_idle
from tests.support.workload import Workload

CORPUS_DIRECTORY = Path(__file__).parents[1] / "tests" / "data" / "corpus"
BYTES_PER_RECORDING = 100_000_000
SPANS_PER_REQUEST = 512
COPY_INTERVAL_NS = 50_000_000
PROVIDER_ID_PATTERN = re.compile(rb"(?:chatcmpl-|msg_|resp_|call_|toolu_)(\w{24})")
UUID_PATTERN = re.compile(rb"-([0-9a-f]{12})\b")


class Recording:
    """A recording in its original encoding. `create_copy` preserves all lengths, and thus the protobuf framing."""

    def __init__(self, archive: Path) -> None:
        with tarfile.open(archive) as tar:
            files = sorted((member.name, tar.extractfile(member).read()) for member in tar if member.isfile())
        self.expected = next(json.loads(body) for name, body in files if name.endswith("expected.json"))
        self.is_json = any(name.endswith("traces.json") for name, _ in files)
        self.traces, self.logs = ([body for name, body in files if signal in name] for signal in (".traces.", ".logs."))
        all_bytes = b"".join(self.traces + self.logs)
        self._text_ids = {*PROVIDER_ID_PATTERN.findall(all_bytes), *UUID_PATTERN.findall(all_bytes)}
        self._text_ids |= {thread_id[-12:].encode() for thread_id in self.expected["threads"]}
        if self.is_json:
            self._text_ids |= set(re.findall(rb'"(?:traceId|spanId)":"(\w+)"', all_bytes))
            self._binary_ids, timestamps = set(), map(int, re.findall(rb'imeUnixNano":"(\d+)"', all_bytes))
            self._timestamps = {str(time_ns).encode(): time_ns for time_ns in timestamps}
            self.traces = [
                json.dumps(json.loads(body)["resourceSpans"], separators=",:")[1:-1].encode() for body in self.traces
            ]
        else:
            request = ExportTraceServiceRequest.FromString(b"".join(self.traces))
            spans = [span for group in request.resource_spans for scope in group.scope_spans for span in scope.spans]
            self._binary_ids = {binary_id for span in spans for binary_id in (span.trace_id, span.span_id)}
            timestamps = (time_ns for span in spans for time_ns in (span.start_time_unix_nano, span.end_time_unix_nano))
            self._timestamps = {time_ns.to_bytes(8, "little"): time_ns for time_ns in timestamps}
        pattern = re.compile(
            b"(%b)" % b"|".join(map(re.escape, [*self._text_ids, *self._binary_ids, *self._timestamps]))
        )
        self._fragments = [pattern.split(self.join_bodies(bodies)) for bodies in (self.traces, self.logs)]
        self.size_bytes = len(all_bytes)

    def join_bodies(self, bodies: list[bytes]) -> bytes:
        return (b"," if self.is_json else b"").join(bodies)

    def create_copy(self, copy_index: int, rng: random.Random) -> list[bytes]:
        """Return the traces body and the logs body, with new ids and shifted timestamps."""
        replacements = {old: rng.randbytes(len(old)) for old in self._binary_ids}
        replacements |= {old: rng.randbytes(len(old) // 2).hex().encode() for old in self._text_ids}
        for old, time_ns in self._timestamps.items():
            shifted_ns = time_ns + copy_index * COPY_INTERVAL_NS
            replacements[old] = str(shifted_ns).encode() if self.is_json else shifted_ns.to_bytes(8, "little")
        return [
            b"".join(replacements[fragment] if index % 2 else fragment for index, fragment in enumerate(fragments))
            for fragments in self._fragments
        ]

    def build_requests(self, copy_count: int, rng: random.Random) -> tuple[list[bytes], list[bytes]]:
        copies_per_request = max(SPANS_PER_REQUEST // self.expected["spans"], 1)
        traces, logs = [], []
        for start in range(0, copy_count, copies_per_request):
            copies_by_signal = zip(
                *(self.create_copy(index, rng) for index in range(start, min(start + copies_per_request, copy_count))),
                strict=True,
            )
            traces_body, logs_body = (self.join_bodies(list(bodies)) for bodies in copies_by_signal)
            traces.append(
                b'{"resourceSpans":[%b]}' % traces_body if self.is_json else regroup_request(traces_body, "spans")
            )
            logs += [regroup_request(logs_body, "logs")] if self.logs else []
        return traces, logs


def regroup_request(body: bytes, signal: str) -> bytes:
    """Merge the groups of `body` that have the same resource and scope, as an exporter does for a full batch."""
    request_class, records_field = (
        (ExportTraceServiceRequest, "spans") if signal == "spans" else (ExportLogsServiceRequest, "log_records")
    )
    request, resources, scopes = request_class(), {}, {}
    for resource_group in getattr(request_class.FromString(body), f"resource_{signal}"):
        if (resource := resource_group.resource.SerializeToString()) not in resources:
            resources[resource] = getattr(request, f"resource_{signal}").add(resource=resource_group.resource)
        for scope_group in getattr(resource_group, f"scope_{signal}"):
            if (key := (resource, scope_group.scope.SerializeToString())) not in scopes:
                scopes[key] = getattr(resources[resource], f"scope_{signal}").add(scope=scope_group.scope)
            getattr(scopes[key], records_field).extend(getattr(scope_group, records_field))
    return request.SerializeToString()


def measure_ingest(
    context: BenchmarkContext, traces: list[bytes], logs: list[bytes], is_json: bool = False
) -> tuple[float, int]:
    """Return the server's CPU nanoseconds per byte and its model call count. The first request is a warm-up."""
    headers = {"Content-Type": "application/json"} if is_json else {}
    with context.start_server() as server:
        send_traces(server.port, traces[:1], headers)
        wait_until_idle(server.wait_for_backlog())
        cpu_before = get_cpu_seconds(server)
        send_traces(server.port, traces[1:], headers)
        for body in logs:
            server.send(body, "logs")
        wait_until_idle(server.wait_for_backlog(600))
        ns_per_byte = (get_cpu_seconds(server) - cpu_before) * 1e9 / sum(map(len, traces[1:] + logs))
        return ns_per_byte, server.get("usage")["model_calls"]


def run_benchmark(context: BenchmarkContext, pattern: str = "*") -> Iterator[ResultRow]:
    target_bytes, rng, native_ns_per_byte = BYTES_PER_RECORDING * context.scale, random.Random(context.seed), {}
    for shape, span_bytes in (("lean", 400), ("content", 3000)):
        span_count = max(int(target_bytes / span_bytes), 3 * SPANS_PER_REQUEST)
        native_ns_per_byte[shape], _ = measure_ingest(
            context, list(Workload(context.seed, shape).generate_requests(span_count)), []
        )
        yield ResultRow(f"Native workload, {shape}", f"{native_ns_per_byte[shape]:.1f} ns per byte")
    for archive in sorted(set(CORPUS_DIRECTORY.glob(f"{pattern}.tar.xz")) - set(CORPUS_DIRECTORY.glob("case-*"))):
        recording = Recording(archive)
        copy_count = max(int(target_bytes / recording.size_bytes), 3 * SPANS_PER_REQUEST // recording.expected["spans"])
        ns_per_byte, actual_calls = measure_ingest(
            context, *recording.build_requests(copy_count, rng), recording.is_json
        )
        expected_calls = copy_count * sum(thread["model_calls"] for thread in recording.expected["threads"].values())
        if actual_calls != expected_calls:
            raise AssertionError(f"{archive.name}: {actual_calls} model calls were counted, not {expected_calls}")
        ratios = ", ".join(
            f"{ns_per_byte / native_cost:.2f} × {shape}" for shape, native_cost in native_ns_per_byte.items()
        )
        yield ResultRow(
            archive.name.removesuffix(".tar.xz"), f"{ns_per_byte:.1f} ns per byte: {ratios}", "at most 2 × native"
        )
