"""Splitting a thread into volumes does not change its derived rows. These tests lower the size limits."""

import contextlib
import itertools
import json
import random
from types import SimpleNamespace

import httpx
import pytest

from tests.ledger.sql_edits import build_changed_value
from tests.support import gate, otlp
from tests.support.identity import Caller
from tests.support.table_rows import ARRIVAL_COLUMNS
from threadledger.common.settings import Settings
from threadledger.errors import UnavailableError
from threadledger.pipeline.materializer import deriver, volume_index
from threadledger.pipeline.materializer.consistency_check import ConsistencyChecker
from threadledger.processors.derivation import volumes
from threadledger.receiver.handler import IngestRequest
from threadledger.records.attested.config import PricesVersion
from threadledger.runtime import server
from threadledger.storage.queries import consistency, derived_rows
from threadledger.storage.queries import deletions as deletion_queries
from threadledger.storage.schema.derived_tables import SORT_KEYS, TABLE_COLUMNS

MAX_RECORDS, VOLUME_SIZE = 50, 14
START_NS = 1_790_000_000 * 10**9


@pytest.fixture(scope="module")
def opened_directory(tmp_path_factory):
    settings = Settings(data_dir=tmp_path_factory.mktemp("volumes"))
    with server.open_data_directory(settings) as (app, url), pytest.MonkeyPatch.context() as patch:
        patch.setattr(volumes, "MAX_THREAD_RECORDS", MAX_RECORDS)
        patch.setattr(volumes, "VOLUME_RECORDS", VOLUME_SIZE)
        patch.setattr(deletion_queries, "wait_for_part_cleanup", lambda *_: None)  # no test here inspects the files
        yield app, url
        assert app.core.materializer.skipped_record_count == 0


@pytest.fixture(scope="module")
def app(opened_directory):
    return opened_directory[0]


@pytest.fixture(scope="module")
def http(opened_directory):
    app, url = opened_directory
    headers = {"Authorization": f"Bearer {app.core.local_token}"}
    with httpx.Client(base_url=url, timeout=60, trust_env=False, headers=headers) as client:
        yield client


@pytest.fixture
def derivation_sizes(monkeypatch):
    """The record count of each derivation."""
    record_counts, derive_tables = [], deriver.derive_tables
    monkeypatch.setattr(
        deriver,
        "derive_tables",
        lambda fields, *arguments: (record_counts.append(len(fields)), derive_tables(fields, *arguments))[1],
    )
    return record_counts


def send_requests(app, tenant, requests, batch_size=35):
    for batch in itertools.batched(requests, batch_size, strict=False):
        with app.core.flusher.pause():
            for future in [
                app.core.batcher.submit(IngestRequest(body, signal, "protobuf", tenant)) for signal, body in batch
            ]:
                future.result()
        app.core.pipeline.drain()


def send_without_volumes(app, tenant, requests):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(volumes, "MAX_THREAD_RECORDS", 10**6)
        send_requests(app, tenant, requests, len(requests))
    return read_snapshot(app, tenant)


def build_turn(rng, index, thread, parent=None):
    """Return requests, children first, for an agent that reports the total of its calls. Some calls are duplicated."""
    start, tokens = START_NS + index * 10**10, (rng.randint(1, 10**6), rng.randint(1, 999))
    total = {"gen_ai.usage.input_tokens": tokens[0], "gen_ai.usage.output_tokens": tokens[1]}
    root = otlp.build_agent_span(f"agent{index % 3}", total, parent=parent, thread=thread, start=start, seconds=5)
    call = otlp.build_chat_span(parent=root, tokens=tokens, start=start + 10**6)
    tool = otlp.build_tool_span(
        f"tool{index % 4}", parent=root, start=start + 2 * 10**9, error=rng.choice([None, None, "no"])
    )
    requests = [
        ("traces", otlp.encode_traces(call)),
        ("traces", otlp.encode_traces(tool)),
        ("logs", otlp.encode_logs(otlp.build_log(span=call))),
    ]
    if rng.random() < 0.2:
        duplicate = otlp.build_chat_span(tokens=tokens, start=start + 2 * 10**6, seconds=0.5)
        requests.append(("traces", otlp.encode_traces(duplicate, scope="second")))
    return [*requests, ("traces", otlp.encode_traces(root))]


def build_long_thread(rng):
    return [request for index in range(26) for request in build_turn(rng, index, "all")]


def build_long_trace(rng, thread=None):
    """Return requests for a worker's loop inside one root span, which arrives last."""
    main = otlp.build_span(
        "main", {"gen_ai.workflow.name": "loop", "user.id": "ann"}, thread=thread, start=START_NS, seconds=9999
    )
    loop = otlp.build_span("loop", parent=main, start=START_NS, seconds=9999)
    turns = (build_turn(rng, index, None if thread else f"t{index}", loop) for index in range(26))
    return [
        ("traces", otlp.encode_traces(loop)),
        *itertools.chain.from_iterable(turns),
        ("traces", otlp.encode_traces(main)),
    ]


def build_trace_with_late_thread_id(rng):
    return build_long_trace(rng, "job")


def read_snapshot(app, tenant):
    frames = {
        name: derived_rows.read_rows(app.core.client, name, f"tenant = '{tenant}'")
        for name in ("spans", "threads", "usage_hours")
    }
    ignored_columns = [*ARRIVAL_COLUMNS, "volume", "volumes", "findings"]
    return {name: sorted(map(repr, frame.drop(ignored_columns, strict=False).rows())) for name, frame in frames.items()}


def count_closed_volumes(app, tenant):
    return derived_rows.count_rows(app.core.client, "volumes", f"tenant = '{tenant}' AND volume != 0")


def find_differences(app, tenant):
    return list(
        ConsistencyChecker(app.core.materializer).find_differences(
            derived_rows.read_rows(app.core.client, "threads", f"tenant = '{tenant}'")
        )
    )


# These two tests change the configuration, so they run first, while the backfill is small.
def test_approval_survives_volume_closing(app, http):
    def close_volume():
        send_requests(
            app,
            "default",
            [("traces", otlp.encode_traces(*(otlp.build_span(thread="gated") for _ in range(MAX_RECORDS))))],
        )

    app.active_policy.activate(gate.POLICY, {"actor": "test"})
    action = gate.build_refund(600)
    api_server = SimpleNamespace(http=http, token=app.core.local_token)
    agent = Caller.create(api_server, "ingest")
    proposals = [agent.propose(action, thread_id="gated", call_id=f"c{index}") for index in range(VOLUME_SIZE)]
    close_volume()
    assert http.get("/api/v1/threads/gated").json()["state"] == "waiting"
    assert derived_rows.count_rows(app.core.client, "approvals", "tool_call_id = 'c1' AND volume != 0") == 1
    Caller.create_person(api_server, "ada@example.com", "finance").decide(proposals[1])
    close_volume()
    attributes = {"gen_ai.tool.call.id": "c1", "gen_ai.tool.call.arguments": json.dumps(action["arguments"])}
    send_requests(
        app, "default", [("traces", otlp.encode_traces(otlp.build_tool_span("refund", attributes, thread="gated")))]
    )
    close_volume()
    assert derived_rows.read_rows(app.core.client, "approvals", "tool_call_id = 'c1'")["state"].to_list() == [
        "approved"
    ]
    tool_calls = derived_rows.read_rows(
        app.core.client, "spans", "thread_id = 'gated' AND tool = 'refund' AND volume != 0"
    )
    assert tool_calls["approval_state"].to_list() == ["approved"]


def test_new_prices_reach_every_volume(app):
    send_requests(
        app,
        "priced",
        [("traces", otlp.encode_traces(*(otlp.build_chat_span(thread="t") for _ in range(2 * MAX_RECORDS))))],
    )
    app.core.audit_log.append(PricesVersion(text="models: [{model: '*', input: 10, output: 0}]", version="test"))
    app.core.pipeline.drain()
    assert count_closed_volumes(app, "priced")
    assert derived_rows.read_rows(app.core.client, "threads", "tenant = 'priced'")["cost_usd"].to_list() == [1]


@pytest.mark.parametrize("build_requests", [build_long_thread, build_long_trace, build_trace_with_late_thread_id])
def test_volumes_match_unsplit_derivation(app, derivation_sizes, build_requests):
    rng, name = random.Random(3), build_requests.__name__
    expected = send_without_volumes(app, f"{name} unsplit", requests := build_requests(rng))
    derivation_sizes.clear()
    late_indexes = set(rng.sample(range(1, len(requests)), 3))
    early_requests = [request for index, request in enumerate(requests) if index not in late_indexes]
    send_requests(app, name, [*early_requests, *(requests[index] for index in late_indexes), *rng.sample(requests, 2)])
    assert count_closed_volumes(app, name) >= 3
    assert max(derivation_sizes) < 2 * MAX_RECORDS < len(requests)
    assert (read_snapshot(app, name), find_differences(app, name)) == (expected, [])


def test_split_keeps_total_with_its_calls(app):
    spans = [main := otlp.build_span(thread="t")]
    for _ in range(9):
        agent = otlp.build_agent_span(
            attrs={"gen_ai.usage.input_tokens": 3000, "gen_ai.usage.output_tokens": 300}, parent=main
        )
        tools = [otlp.build_tool_span(parent=agent) for _ in range(3)]
        spans += [*(otlp.build_chat_span(parent=tool) for tool in tools), *tools, agent, otlp.build_span(parent=main)]
    send_requests(app, "total", [("traces", otlp.encode_traces(*spans))])
    assert count_closed_volumes(app, "total")
    assert derived_rows.read_rows(app.core.client, "threads", "tenant = 'total'")["input_tokens"].to_list() == [27_000]


def test_late_call_replaces_agent_total(app):
    main = otlp.build_span(thread="t")
    agent = otlp.build_agent_span(attrs={"gen_ai.usage.input_tokens": 1000}, parent=main)
    step = otlp.build_span(parent=agent)
    send_requests(
        app,
        "late call",
        [
            (
                "traces",
                otlp.encode_traces(agent, step, *(otlp.build_span(parent=main) for _ in range(MAX_RECORDS)), main),
            )
        ],
    )
    assert derived_rows.count_rows(app.core.client, "spans", "tenant = 'late call' AND counted AND volume != 0") == 1
    send_requests(app, "late call", [("traces", otlp.encode_traces(otlp.build_chat_span(parent=step)))])
    assert derived_rows.read_rows(app.core.client, "threads", "tenant = 'late call'")["input_tokens"].to_list() == [
        1000
    ]


def test_ancestor_depth_is_limited(app, monkeypatch):
    chain = [otlp.build_span(thread="t")]
    while len(chain) <= MAX_RECORDS:
        chain.append(otlp.build_span(parent=chain[-1], thread="t"))
    monkeypatch.setattr(volume_index, "MAX_ANCESTOR_DEPTH", 2)
    ancestor_counts, derive_tables = [], deriver.derive_tables
    monkeypatch.setattr(
        deriver,
        "derive_tables",
        lambda *arguments: (ancestor_counts.append(len(arguments[2])), derive_tables(*arguments))[1],
    )
    send_requests(app, "chain", [("traces", otlp.encode_traces(*chain))])
    assert (max(ancestor_counts), find_differences(app, "chain")) == (2, [])


def test_large_batch_is_halved_without_volumes(app, derivation_sizes):
    rng = random.Random(4)
    requests = [request for index in range(42) for request in build_turn(rng, index, f"t{index % 6}")]
    evaluated_spans = [
        otlp.build_span(thread=f"t{index}", events=[{"name": "gen_ai.evaluation.result"}]) for index in range(6)
    ]
    requests = [
        ("traces", otlp.encode_traces(*evaluated_spans)),
        *requests,
        ("traces", otlp.encode_traces(*evaluated_spans)),
    ]
    expected = send_without_volumes(app, "many unsplit", requests)
    send_requests(app, "many", requests[:-35], len(requests))
    derivation_sizes.clear()
    send_requests(app, "many", requests[-35:])
    assert max(derivation_sizes) < 3 * MAX_RECORDS < sum(derivation_sizes)
    assert (read_snapshot(app, "many"), count_closed_volumes(app, "many"), find_differences(app, "many")) == (
        expected,
        0,
        [],
    )


def test_failure_between_commits_is_recovered(app, monkeypatch):
    expected = send_without_volumes(
        app, "failing unsplit", requests := build_trace_with_late_thread_id(random.Random(5))
    )
    journal, call_counter = app.core.materializer.writer._journal, itertools.count()
    send_requests(app, "failing", requests[:-1], 60)

    def commit_or_raise(*arguments, commit=journal.commit):
        if next(call_counter) in (1, 4):
            raise UnavailableError("ClickHouse cannot be reached")
        commit(*arguments)

    monkeypatch.setattr(journal, "commit", commit_or_raise)
    for _ in range(3):
        with contextlib.suppress(UnavailableError):
            send_requests(app, "failing", requests[-1:])
    assert next(call_counter) > 6
    assert (read_snapshot(app, "failing"), find_differences(app, "failing")) == (expected, [])


def test_user_erasure_reaches_other_volumes(app, http):
    send_requests(app, "default", build_long_trace(random.Random(6)), 60)
    assert (
        derived_rows.count_rows(app.core.client, "spans", "tenant = 'default' AND user = 'ann' AND volume != 0")
        > VOLUME_SIZE
    )
    http.post("/api/v1/erasures", json={"user": "ann", "dry_run": False}).raise_for_status()
    for table, predicate in (
        ("spans", "user = 'ann'"),
        ("threads", "has(users, 'ann')"),
        ("volumes", "has(users, 'ann')"),
    ):
        assert (
            app.core.client.query_frame(f"SELECT count() FROM {table} WHERE tenant = 'default' AND {predicate}").item()
            == 0
        )
    assert find_differences(app, "default") == []


def test_split_thread_api(app, http):
    root = otlp.build_agent_span(thread="endless")
    calls = [otlp.build_chat_span(parent=root) for _ in range(2 * MAX_RECORDS)]
    send_requests(app, "default", [("traces", otlp.encode_traces(root, *calls))])
    thread_path, get = "/api/v1/threads/endless", http.get
    totals = get(thread_path).json()
    assert (totals["model_calls"], totals["input_tokens"], totals["agents"]) == (
        2 * MAX_RECORDS,
        2000 * MAX_RECORDS,
        ["support"],
    )
    assert totals["volumes"] > 1
    assert len(get(f"{thread_path}/spans?limit=1000").json()["items"]) == 2 * MAX_RECORDS + 1
    assert get(f"{thread_path}/state").json()["thread_id"] == "endless"
    provenance = get(f"/api/v1/traces/{root.trace_id.hex()}/spans/{calls[0].span_id.hex()}/why").json()
    assert provenance["thread_id"] == "endless"
    for suffix in ("transcript", "evidence", "at?time=2030-01-01"):
        response = get(f"{thread_path}/{suffix}")
        assert (response.status_code, "the limit for reading" in response.text) == (409, True)
    page = get("/threads/endless").text
    assert f"In {totals['volumes']} volumes" in page and "Evidence file" not in page


def test_resent_checkpoint_in_closed_volume(app):
    attributes = {"gen_ai.conversation.id": "t", "gen_ai.agent.checkpoint.id": "first"}
    checkpoint = ("logs", otlp.encode_logs(otlp.build_log("gen_ai.agent.checkpointed", attributes)))
    for request in (
        checkpoint,
        ("traces", otlp.encode_traces(*(otlp.build_span(thread="t") for _ in range(MAX_RECORDS)))),
        checkpoint,
    ):
        send_requests(app, "checkpointed", [request])
    assert count_closed_volumes(app, "checkpointed")
    assert derived_rows.read_rows(app.core.client, "threads", "tenant = 'checkpointed'")["checkpoints"].to_list() == [1]


def test_verify_detects_span_in_two_volumes(app, monkeypatch):
    spans = [otlp.build_chat_span(thread="t") for _ in range(MAX_RECORDS + 1)]
    send_requests(app, "forged", [("traces", otlp.encode_traces(*spans))])
    monkeypatch.setattr(app.core.materializer.writer.volume_index, "find_volumes_to_reopen", lambda *_: set())
    send_requests(app, "forged", [("traces", otlp.encode_traces(spans[0]))])
    assert [difference.detail for difference in find_differences(app, "forged")] == ["a span is in two volumes"]


def test_verify_detects_changed_volume_row(app):
    send_requests(
        app,
        "edited",
        [("traces", otlp.encode_traces(*(otlp.build_chat_span(thread="t") for _ in range(MAX_RECORDS + 1))))],
    )
    columns = {name: column.sql for name, column in TABLE_COLUMNS["volumes"].items()}
    changed_columns = [name for name in columns if name not in (*SORT_KEYS["volumes"], "opened")]
    values = ", ".join(f"{build_changed_value(name, columns[name])} AS `{name}`" for name in changed_columns)
    row = "(SELECT * FROM volumes FINAL WHERE tenant = 'edited' AND volume != 0 LIMIT 1)"
    app.core.client.execute(f"INSERT INTO volumes SELECT * REPLACE (version + 1 AS version, {values}) FROM {row}")
    assert f"the thread's row was changed in {', '.join(changed_columns)}" in [
        difference.detail for difference in find_differences(app, "edited")
    ]
    app.core.client.execute(f"INSERT INTO volumes SELECT * REPLACE ('forged' AS thread_id) FROM {row}")
    assert consistency.find_orphan_volume_rows(app.core.client).rows() == [("edited", "forged")]
