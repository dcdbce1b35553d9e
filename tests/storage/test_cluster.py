"""--cluster with two shards. tests/support/two_shards.py describes which parts are simulated."""

import re
from pathlib import Path

import pytest

from tests.support import check_corpus, otlp
from tests.support.server import ClickHouse, Server, run_command
from threadledger.errors import BadInput
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.ddl import Cluster, TableDefinition
from threadledger.storage.queries import proposals

RECORDINGS = ["langgraph-double-detached", "case-resent", "case-two-threads-one-trace"]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with ClickHouse(tmp_path_factory.mktemp("cluster") / "engine", "two_shards") as clickhouse:
        yield clickhouse


@pytest.fixture(scope="module")
def sharded_server(engine):
    with Server(engine.data_dir.with_name("data"), "--clickhouse-url", engine.url, "--cluster", "pair") as server:
        yield server


def test_recording_totals_on_two_shards(sharded_server, engine, corpus):
    for name in RECORDINGS:
        check_corpus.replay_recording(sharded_server.url, corpus / name)
    sharded_server.wait_for_backlog()
    assert [
        difference
        for name in RECORDINGS
        for difference in check_corpus.find_thread_differences(sharded_server.url, corpus / name)
    ] == []
    assert engine.execute_sql("SELECT uniq(_shard_num) FROM spans") == "2\n"
    assert sharded_server.http.post("/api/v1/ledger/verify").json()["problems"] == []


def test_record_join_reads_all_shards(sharded_server):
    for index in range(8):
        root = otlp.build_agent_span(attrs={"shop.plan": "gold"}, thread=f"plan-{index}")
        step = otlp.build_span(parent=root)
        sharded_server.send(
            otlp.encode_traces(root, step, otlp.build_chat_span(parent=step), resource={"service.name": "plans"})
        )
    groups = sharded_server.wait_for_backlog().get("usage", service="plans", group_by="attribute:shop.plan")["groups"]
    assert [(group["model_calls"], group["cost_usd"]) for group in groups] == [(8, "0.028")]


def test_erasure_removes_rows_on_all_shards(sharded_server, engine):
    for index in range(4):
        attributes = {"user.id": "leaver", "gen_ai.input.messages": "forget this"}
        sharded_server.send(otlp.encode_traces(otlp.build_chat_span(attributes, thread=f"leaver-{index}")))
    sharded_server.wait_for_backlog().http.post(
        "/api/v1/erasures", json={"user": "leaver", "dry_run": False}
    ).raise_for_status()
    assert engine.execute_sql("SELECT count() FROM records WHERE position(content, 'forget this')") == "0\n"
    assert engine.execute_sql("SELECT count() FROM spans WHERE user = 'leaver'") == "0\n"
    assert sharded_server.http.post("/api/v1/ledger/verify").json()["problems"] == []


def test_pending_proposals_in_sharded_log(sharded_server, engine):
    proposal = sharded_server.http.post("/api/v1/proposals", json={"tool": "refund", "review": True}).json()
    sharded_server.wait_for_backlog()
    client = ClickHouseClient(Path(), engine.url, "pair")
    assert proposals.find_pending_ids(client, 0, "") == [proposal["id"]]
    client.close()


def test_sharding_key_is_in_sort_key(sharded_server, engine):
    output = engine.execute_sql(
        "SELECT name, sorting_key, engine_full FROM system.tables WHERE database = 'threadledger'"
        " AND engine != 'View' FORMAT TSVRaw"
    )
    tables = {
        name: (sort_key, engine_clause)
        for name, sort_key, engine_clause in (line.split("\t") for line in output.splitlines())
    }
    assert {"records", "seals", "spans", "usage_hours"} <= tables.keys()
    for name in (name for name in tables if not name.endswith("_local")):
        sharding_key = re.search(r"cityHash64\((.*?)\)", tables[name][1])[1].split(", ")
        assert set(sharding_key) <= set(re.findall(r"\w+", tables[f"{name}_local"][0])), name


def test_cluster_option_must_match_database(sharded_server, engine):
    with pytest.raises(BadInput, match="was created with --cluster"):
        ClickHouseClient(Path(), engine.url).open()
    with pytest.raises(BadInput, match="needs --clickhouse-url"):
        ClickHouseClient(Path(), None, "pair")


def test_offline_key_creation_uses_environment(engine, tmp_path):
    environment = {
        "THREADLEDGER_CLICKHOUSE_URL": f"{engine.url}/early",
        "THREADLEDGER_CLUSTER": "pair",
        "THREADLEDGER_SEAL_KEY": str(tmp_path / "seal.pem"),
    }
    result = run_command(
        "keys", "create", "first", "--allow", "ingest", "--data-dir", tmp_path / "data", env=environment
    )
    assert result.returncode == 0, result.stderr
    assert list(tmp_path.rglob("*.pem")) == [tmp_path / "seal.pem"]
    assert (
        engine.execute_sql("SELECT engine FROM system.tables WHERE database = 'early' AND name = 'records'")
        == "Distributed\n"
    )


def test_cluster_create_table_statements():
    table = TableDefinition(
        name="t",
        columns={"log_id": "String", "v": "UInt8"},
        engine_arguments=("v",),
        order_by=("log_id",),
        is_durable=False,
    )
    assert Cluster("main", "db").render_create_table(table) == [
        "CREATE TABLE IF NOT EXISTS `db`.t_local ON CLUSTER 'main' (`log_id` String, `v` UInt8) ENGINE ="
        " ReplicatedReplacingMergeTree('/clickhouse/tables/{shard}/db/t', '{replica}', v) ORDER BY (`log_id`)",
        "CREATE TABLE IF NOT EXISTS `db`.t ON CLUSTER 'main' AS `db`.t_local"
        " ENGINE = Distributed('main', 'db', 't_local', cityHash64(log_id))",
    ]
