"""Derived rows depend on the set of records, and not on how they were batched, ordered or retried."""

import dataclasses
import itertools
import random
from decimal import Decimal

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import otlp
from tests.support.application import start_without_workers
from tests.support.table_rows import ARRIVAL_COLUMNS
from threadledger.common.settings import Settings
from threadledger.pipeline.materializer.consistency_check import ConsistencyChecker
from threadledger.processors.derivation.deduplication import MAX_COMPARISONS
from threadledger.processors.derivation.derive import TABLES
from threadledger.processors.pricing import Prices
from threadledger.receiver.handler import IngestRequest
from threadledger.storage.queries import derived_rows, threads


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    app = start_without_workers(Settings(data_dir=tmp_path_factory.mktemp("data")))
    yield app
    app.stop()


def generate_random_traces(rng):
    """Return requests with late roots, nested and shared threads, duplicate usage, and calls duplicated in a second
    trace.
    """
    bodies, start_ns = [], 1_790_000_000 * 10**9
    for _ in range(8):
        trace_id, spans = rng.randbytes(16), []
        for _ in range(rng.randint(1, 7)):
            start_ns += 10**9
            thread = rng.choice([None, None, None, "a", "b", "c", trace_id.hex()])
            options = {"parent": rng.choice([*spans, None]), "thread": thread, "start": start_ns, "trace_id": trace_id}
            tokens = rng.randint(1, 10**6), rng.randint(1, 999)
            usage = {"gen_ai.usage.input_tokens": tokens[0]}
            span_type_index = rng.randrange(4)
            span_factories = [
                lambda: otlp.build_chat_span(tokens=tokens, **options),  # noqa: B023
                lambda: otlp.build_tool_span(error=rng.choice([None, "failed"]), **options),  # noqa: B023
                lambda: otlp.build_agent_span(attrs=usage, **options),  # noqa: B023
                lambda: otlp.build_span(**options),  # noqa: B023
            ]
            spans.append(span_factories[span_type_index]())
            if span_type_index == 0 and rng.random() < 0.5:
                duplicate = otlp.build_chat_span(
                    tokens=tokens, start=start_ns + 1000, seconds=0.5, thread=rng.choice([None, None, "d"])
                )
                bodies.append(otlp.encode_traces(duplicate, scope="second"))
        bodies += [otlp.encode_traces(span) for span in spans if rng.random() > 0.1]
    return bodies


def split_recording(directory):
    """Return the recording in `directory` as requests with one span each."""
    bodies = []
    for path in sorted(directory.glob("*.traces.pb")):
        for resource in ExportTraceServiceRequest.FromString(path.read_bytes()).resource_spans:
            for scope in resource.scope_spans:
                for span in scope.spans:
                    resource_spans = {
                        "resource": resource.resource,
                        "scope_spans": [{"scope": scope.scope, "spans": [span]}],
                    }
                    bodies.append(ExportTraceServiceRequest(resource_spans=[resource_spans]).SerializeToString())
    return bodies


def read_snapshot(app, tenant):
    tables = [name for name in (*TABLES, "usage_hours") if name != "events"]
    frames = {name: derived_rows.read_rows(app.core.client, name, f"tenant = '{tenant}'") for name in tables}
    return {name: sorted(map(repr, frame.drop(ARRIVAL_COLUMNS, strict=False).rows())) for name, frame in frames.items()}


def test_order_batching_and_resends_give_same_rows(app, corpus):
    rng = random.Random(7)
    inputs = [*(generate_random_traces(rng) for _ in range(12)), split_recording(corpus / "langgraph-double-detached")]
    batches = [[] for _ in range(7)]
    for index, bodies in enumerate(inputs):
        batches[0].append((f"single{index}", b"".join(bodies)))
        for variant in range(3):
            for body in [*bodies, *rng.choices(bodies, k=len(bodies) // 3)]:
                rng.choice(batches).append((f"mixed{index}-{variant}", body))
    for index, requests in enumerate(batches):
        rng.shuffle(requests)
        for future in [
            app.core.batcher.submit(IngestRequest(body, "traces", "protobuf", tenant)) for tenant, body in requests
        ]:
            future.result()
        app.core.pipeline.drain()
        if index % 2:
            with app.core.materializer.writer.acquire() as cache:
                cache.evict_rows()  # so that the next batch reads rows from ClickHouse

    for index in range(len(inputs)):
        expected = read_snapshot(app, f"single{index}")
        assert expected["spans"]
        for variant in range(3):
            assert read_snapshot(app, f"mixed{index}-{variant}") == expected
    assert app.core.materializer.skipped_record_count == 0
    assert list(ConsistencyChecker(app.core.materializer).find_differences()) == []
    app.core.materializer.rebuild()
    assert read_snapshot(app, "mixed0-0") == read_snapshot(app, "single0")


def test_logs_fill_in_usage_and_user(app):
    def build_details_request(span, input_tokens, user):
        attributes = {"gen_ai.usage.input_tokens": input_tokens, "gen_ai.usage.output_tokens": 100, "user.id": user}
        return "logs", otlp.encode_logs(
            otlp.build_log("gen_ai.client.inference.operation.details", attributes, span=span)
        )

    root = otlp.build_agent_span(thread="t")
    call_without_usage = otlp.build_chat_span(parent=root, tokens=(0, 0))
    call_with_usage = otlp.build_chat_span({"user.id": "own"}, parent=root, tokens=(2000, 100))
    score = otlp.build_log("gen_ai.evaluation.result", {"user.id": "evaluator"}, span=call_without_usage)
    requests = [
        ("traces", otlp.encode_traces(root, call_without_usage, call_with_usage)),
        build_details_request(call_without_usage, 400, "logged"),
    ]
    requests += [
        build_details_request(call_without_usage, 1000, "logged"),
        build_details_request(call_with_usage, 9000, "other"),
        ("logs", otlp.encode_logs(score)),
    ]
    for pair in zip(requests, reversed(requests), strict=True):
        for tenant, (signal, body) in zip(("spans first", "logs first"), pair, strict=True):
            app.core.batcher.submit(IngestRequest(body, signal, "protobuf", tenant)).result()
        app.core.pipeline.drain()
    thread_rows = derived_rows.read_rows(app.core.client, "threads", "tenant = 'logs first'")
    totals = thread_rows["model_calls", "input_tokens", "unpriced_calls", "cost_usd", "users"].rows()
    assert totals == [(2, 3000, 0, Decimal("0.0095"), ["logged", "own"])]
    assert read_snapshot(app, "spans first") == read_snapshot(app, "logs first")


def build_duplicated_call(index, thread):
    """Return two reports of a call that overlaps the next one, and has the same usage as all others."""
    options = {"tokens": (500, 50), "start": 1_790_000_000 * 10**9 + index * 10**9, "seconds": 2, "thread": thread}
    outer = otlp.build_chat_span({"gen_ai.response.id": ""}, **options)
    return otlp.encode_traces(outer) + otlp.encode_traces(otlp.build_chat_span(parent=outer, **options), scope="second")


def test_similar_calls_do_not_link_threads(app):
    body = b"".join(build_duplicated_call(index, f"t{index}") for index in range(8))
    app.core.batcher.submit(IngestRequest(body, "traces", "protobuf", "similar")).result()
    app.core.pipeline.drain()
    assert app.core.materializer.preview_threads([("similar", "t3")], app.core.materializer.config)["threads"][
        "thread_id"
    ].to_list() == ["t3"]


def test_many_similar_calls_survive_rederivation(app):
    def build_calls(scope, delay_ns, seconds, attrs):
        start, options = 1_790_000_000 * 10**9 + delay_ns, {"tokens": (500, 50), "seconds": seconds}
        calls = (
            otlp.build_chat_span(attrs, start=start + index, thread=f"t{index}", **options)
            for index in range(MAX_COMPARISONS + 6)
        )
        return otlp.encode_traces(*calls, scope=scope)

    similar_calls = build_calls("first", 1, 5, {"gen_ai.response.id": ""}) + build_calls("second", 10**7, 4, {})
    call_counts = []
    for body in (similar_calls, otlp.encode_traces(otlp.build_span(thread="t0"))):
        app.core.batcher.submit(IngestRequest(body, "traces", "protobuf", "concurrent")).result()
        app.core.pipeline.drain()
        call_counts.append(
            derived_rows.read_rows(app.core.client, "threads", "tenant = 'concurrent'")["model_calls"].sum()
        )
    assert call_counts[0] == call_counts[1]


def test_call_that_loses_its_thread_is_deduplicated(app):
    options = {"tokens": (500, 50), "start": 1_790_000_000 * 10**9, "seconds": 2}
    call = otlp.build_chat_span({"gen_ai.response.id": ""}, **options)
    bodies = [
        otlp.encode_traces(call, otlp.build_span(trace_id=call.trace_id, thread="a")),
        otlp.encode_traces(otlp.build_chat_span(thread="other", **options), scope="second"),
        otlp.encode_traces(otlp.build_span(trace_id=call.trace_id, thread="b")),  # the trace no longer has one thread
    ]
    call_counts = []
    for body in bodies:
        app.core.batcher.submit(IngestRequest(body, "traces", "protobuf", "losing")).result()
        app.core.pipeline.drain()
        call_counts.append(derived_rows.read_rows(app.core.client, "threads", "tenant = 'losing'")["model_calls"].sum())
    assert call_counts == [1, 2, 1]


def test_row_with_seq_zero_is_replaced_and_merged(app):
    """Its `seq` is the default value, so its part may lack that sort key column."""
    client = app.core.client
    client.execute("CREATE TABLE spans_copy AS spans")
    for row in ("0, 1, 0, 'old'", "0, 2, 0, 'new'", "1, 3, 0, 'deleted'", "1, 4, 1, ''", "2, 5, 0, 'other'"):
        client.execute(f"INSERT INTO spans_copy (seq, version, deleted, name) VALUES ({row})")
    for _ in range(2):
        assert client.query_frame("SELECT seq, name FROM spans_copy FINAL ORDER BY seq").rows() == [
            (0, "new"),
            (2, "other"),
        ]
        client.execute("OPTIMIZE TABLE spans_copy FINAL")
    assert client.query_frame("SELECT count() FROM spans_copy").item() == 3


def test_small_batches_use_thread_cache(app, monkeypatch):
    bodies = generate_random_traces(rng := random.Random(11))
    rng.shuffle(bodies)
    queries = []
    monkeypatch.setattr(derived_rows, "read_open_volumes", lambda *arguments, **_: queries.append(arguments))
    for tenant, groups in (("one batch", [bodies]), ("small batches", itertools.batched(bodies, 2, strict=False))):
        for group in groups:
            app.core.batcher.submit(IngestRequest(b"".join(group), "traces", "protobuf", tenant)).result()
            app.core.pipeline.drain()
    assert (queries, read_snapshot(app, "small batches")) == ([], read_snapshot(app, "one batch"))


def test_prices_reverted_during_backfill(app):
    app.core.batcher.submit(
        IngestRequest(otlp.encode_traces(otlp.build_chat_span(thread="t")), "traces", "protobuf", "reverted")
    ).result()
    app.core.pipeline.drain()
    expected, materializer = read_snapshot(app, "reverted"), app.core.materializer
    with materializer.pause():
        original_config = materializer.config
        materializer.log_consumer.config = dataclasses.replace(
            original_config, prices=Prices.parse("models: [{model: '*', input: 99, output: 99}]")
        )
        materializer.rederive_threads([("reverted", "t")])
        assert read_snapshot(app, "reverted") != expected
        materializer.log_consumer.config = dataclasses.replace(original_config)
    app.core.pipeline.drain()
    assert read_snapshot(app, "reverted") == expected


def test_get_thread_agrees_with_final(app):
    app.core.batcher.submit(
        IngestRequest(otlp.encode_traces(otlp.build_chat_span(thread="t")), "traces", "protobuf", "versions")
    ).result()
    app.core.pipeline.drain()
    predicate, client = "tenant = 'versions'", app.core.client
    client.execute("SYSTEM STOP MERGES threads")
    for change, expected_span_count in (
        ("version - 1 AS version, 7 AS spans", 1),
        ("8 AS spans", 8),
        ("version + 1 AS version, 1 AS spans", 1),
        ("version + 1 AS version, 1 AS deleted", None),
    ):
        client.execute(
            f"INSERT INTO threads SELECT * REPLACE ({change}) FROM (SELECT * FROM threads FINAL WHERE {predicate})"
        )
        row = threads.get_thread(client, "versions", "t")
        assert (
            [row and row["spans"]]
            == (derived_rows.read_rows(client, "threads", predicate)["spans"].to_list() or [None])
            == [expected_span_count]
        )
    app.core.materializer.rebuild()


def test_rebuild_derives_unassigned_event_once(app, monkeypatch):
    app.core.batcher.submit(
        IngestRequest(otlp.encode_logs(otlp.build_log()), "logs", "protobuf", "unassigned")
    ).result()
    app.core.pipeline.drain()
    rederivations = []
    monkeypatch.setattr(
        app.core.materializer.writer, "rederive_unassigned_events", lambda *arguments: rederivations.append(arguments)
    )
    app.core.materializer.rebuild()
    assert (
        rederivations,
        app.core.pipeline.backlog,
        derived_rows.count_rows(app.core.client, "events", "tenant = 'unassigned'"),
    ) == (
        [],
        0,
        1,
    )


def test_failing_record_does_not_block_others(app, monkeypatch):
    from threadledger.processors.derivation import call_counting

    def count_or_raise(spans, count=call_counting.count_calls):
        if (spans["name"] == "poison").any():
            raise ZeroDivisionError
        return count(spans)

    monkeypatch.setattr(call_counting, "count_calls", count_or_raise)
    spans = [otlp.build_span("poison" if index == 4 else "work", thread="t") for index in range(9)]
    app.core.batcher.submit(IngestRequest(otlp.encode_traces(*spans), "traces", "protobuf", "poisoned")).result()
    app.core.pipeline.drain()
    assert derived_rows.read_rows(app.core.client, "threads", "tenant = 'poisoned'")["spans"].to_list() == [8]
    assert app.core.materializer.skipped_record_count == 1
    assert [
        "too few rows" in difference.detail
        for difference in ConsistencyChecker(app.core.materializer).find_differences()
    ] == [True]
    monkeypatch.undo()
    app.core.materializer.rebuild()
    assert derived_rows.read_rows(app.core.client, "threads", "tenant = 'poisoned'")["spans"].to_list() == [9]
