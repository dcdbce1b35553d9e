"""Duplicate calls that arrive in separate batches, and ids that a provider reuses."""

import json
import random

import pytest

from tests.support import otlp
from tests.support.application import start_without_workers
from threadledger.common.settings import Settings
from threadledger.pipeline.materializer.consistency_check import ConsistencyChecker
from threadledger.receiver.handler import IngestRequest
from threadledger.storage.queries import derived_rows

START_NS, MILLISECOND_NS = 1_790_000_000 * 10**9, 10**6


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    app = start_without_workers(Settings(data_dir=tmp_path_factory.mktemp("data")))
    yield app
    app.stop()


def send_batches(app, tenant, *bodies):
    for body in bodies:
        app.core.batcher.submit(IngestRequest(body, "traces", "protobuf", tenant)).result()
        app.core.pipeline.drain()


def read_rows(app, tenant, table):
    return derived_rows.read_rows(app.core.client, table, f"tenant = '{tenant}'")


def build_pairs(rng):
    """Yield two requests that report the same call, for each way of matching duplicates."""
    long_id, short_id = {"gen_ai.response.id": "chatcmpl-" + "a1" * 12}, {"gen_ai.response.id": "chatcmpl-7"}
    no_id, cached = {"gen_ai.response.id": ""}, {"gen_ai.usage.cache_read.input_tokens": 600}
    failure = {"attrs": no_id, "tokens": (0, 0), "error": "timeout"}
    cases = [
        ({"attrs": no_id}, {"attrs": no_id}, "shop", 0),
        (failure, failure, "shop", 0),
        ({"attrs": short_id}, {"attrs": short_id}, "gateway", 30),
        ({"attrs": short_id, "tokens": (400, 90)}, {"attrs": short_id | cached, "tokens": (1000, 90)}, "gateway", 30),
        ({"attrs": long_id}, {"attrs": long_id, "tokens": (900, 100)}, "gateway", 0),
        ({"attrs": long_id, "tokens": (0, 0)}, {"attrs": long_id, "thread": "gateway"}, "gateway", 0),
    ]
    for index, (outer, inner, service, skew_seconds) in enumerate(cases):
        start = START_NS + index * 1000 * 10**9 + rng.randrange(10**9)
        second = otlp.build_chat_span(start=start + skew_seconds * 10**9 + MILLISECOND_NS, seconds=0.998, **inner)
        yield (
            otlp.encode_traces(otlp.build_chat_span(start=start, thread=f"t{index}", **outer)),
            otlp.encode_traces(second, scope="second", resource={"service.name": service}),
        )
    total = {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}
    yield (
        otlp.encode_traces(otlp.build_agent_span(attrs=total, thread="total", start=START_NS - 10**12, seconds=10)),
        otlp.encode_traces(otlp.build_chat_span(thread="total", start=START_NS - 10**12 + 10**9)),
    )


@pytest.mark.parametrize("step", [1, -1])
def test_reports_in_separate_batches(app, step):
    batches = [b"".join(bodies) for bodies in zip(*build_pairs(random.Random(1)), strict=True)]
    send_batches(app, f"order{step}", *batches[::step])
    assert read_rows(app, f"order{step}", "threads")["model_calls", "input_tokens"].sum().row(0) == (7, 6000)
    assert list(ConsistencyChecker(app.core.materializer).find_differences()) == []


@pytest.mark.parametrize("response_id", ["chatcmpl-mock", "chatcmpl-" + "a1" * 12])
def test_constant_response_id_links_no_threads(app, response_id):
    calls = [
        otlp.build_chat_span(
            {"gen_ai.response.id": response_id},
            tokens=(500 + index, 50 + index),
            start=START_NS + index,
            thread=f"t{index}",
        )
        for index in range(8)
    ]
    send_batches(app, response_id, otlp.encode_traces(*calls[::2]), otlp.encode_traces(*calls[1::2], scope="second"))
    assert read_rows(app, response_id, "threads")["model_calls"].to_list() == [1] * 8
    assert app.core.materializer.preview_threads([(response_id, "t3")], app.core.materializer.config)["threads"][
        "thread_id"
    ].to_list() == ["t3"]


@pytest.mark.parametrize(
    ("commands", "expected_occurrences"),
    [("abc", []), ("aba", [2]), ("abbacb", [2, 3]), ([None, None], [2]), (["a", None], [2])],
)
def test_reused_tool_call_id(app, commands, expected_occurrences):
    spans = []
    for index, command in enumerate(commands):
        arguments = {"gen_ai.tool.call.arguments": json.dumps({"command": command}) if command else ""}
        attributes = {"gen_ai.tool.call.id": "call_0"} | arguments
        spans.append(otlp.build_tool_span("bash", attributes, thread="t", start=START_NS + index * 2 * 10**9))
    tenant = "-".join(map(str, commands))
    send_batches(app, tenant, otlp.encode_traces(*spans))
    findings = read_rows(app, tenant, "findings").filter(kind="repeated_side_effect")
    assert sorted(findings["occurrences"]) == expected_occurrences
