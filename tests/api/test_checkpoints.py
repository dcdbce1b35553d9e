"""The LangGraph recordings, with their checkpoints synced before and after their spans."""

import json
from collections import Counter
from datetime import datetime, timedelta
from decimal import Decimal
from unittest import mock

import pytest
from threadledger_sdk.connection import Connection
from threadledger_sdk.sync import StoreSynchronizer, open_store

from tests.support import check_corpus, otlp
from tests.support.server import Server

INSTRUMENTATIONS = ["double", "double-detached", "langsmith", "official", "openinference", "openllmetry"]


def load_recordings(server, corpus, state_dir, *, checkpoints_first):
    """Return the number of recordings with wrong results. The sync runs in this process, to save twelve start-ups."""

    def synchronize_store(url, database, program):
        StoreSynchronizer(open_store(str(database)), Connection(url), state_dir, checkpoints_first).run()

    with mock.patch.object(check_corpus, "sync_checkpoints", synchronize_store):
        return check_corpus.check_recordings(server.url, sorted(corpus.glob("langgraph-*")), "sync", checkpoints_first)


@pytest.fixture(scope="module")
def corpus_server(server, corpus, tmp_path_factory):
    assert load_recordings(server, corpus, tmp_path_factory.mktemp("sync"), checkpoints_first=True) == 0
    return server


def read_expected_threads(corpus, instrumentation):
    return json.loads((corpus / f"langgraph-{instrumentation}" / "expected.json").read_text())["threads"]


def find_tree(loaded, corpus, instrumentation, predicate):
    trees = (
        loaded.get_thread(thread_id, "/checkpoints") for thread_id in read_expected_threads(corpus, instrumentation)
    )
    (tree,) = filter(predicate, trees)
    return tree


def has_replay(tree):
    return tree["replays"]


def has_state_edit(tree):
    return any(item["source"] == "update" for item in tree["items"])


def test_checkpoint_arrival_order_is_irrelevant(corpus_server, corpus, tmp_path):
    with Server(tmp_path / "data") as other_server:
        assert load_recordings(other_server, corpus, tmp_path, checkpoints_first=False) == 0
        for thread_id in read_expected_threads(corpus, "official"):
            first, last = (server.get_thread(thread_id, "/checkpoints") for server in (corpus_server, other_server))
            assert first | {"items": [item | {"has_values": False} for item in first["items"]]} == last


@pytest.mark.parametrize("instrumentation", INSTRUMENTATIONS)
def test_step_and_branch_costs_sum_to_total(corpus_server, corpus, instrumentation):
    decisions = Counter()
    for thread_id, expected in read_expected_threads(corpus, instrumentation).items():
        tree = corpus_server.get_thread(thread_id, "/checkpoints")
        outermost = [item["cost_with_subgraphs_usd"] for item in tree["items"] if not item["depth"]]
        for costs in (outermost, *([row["spent"]["cost_usd"] for row in tree[key]] for key in ("items", "branches"))):
            assert sum(map(Decimal, costs)) == Decimal(expected["cost_usd"])
        tasks = {(item["checkpoint_id"], task["id"]) for item in tree["items"] for task in item["tasks"]}
        assert {(item["caller_id"], item["caller_task_id"]) for item in tree["items"] if item["depth"]} <= tasks
        calling_nodes = {
            task["node"] for item in tree["items"] if item["spent"]["model_calls"] for task in item["tasks"]
        }
        assert (calling_nodes, tree["unresolved_spans"], tree["state"]) == ({"model"}, 0, "finished")
        decisions.update(
            (pause["decision"], pause["tool"], bool(pause["tool_call_id"]))
            for item in tree["items"]
            for pause in item["pauses"]
        )
    assert decisions == {
        (kind, "issue_refund", True): count for kind, count in [("approve", 2), ("edit", 1), ("reject", 1)]
    }


@pytest.mark.parametrize("instrumentation", INSTRUMENTATIONS)
def test_replay_abandons_original_branch(corpus_server, corpus, instrumentation):
    tree = find_tree(corpus_server, corpus, instrumentation, has_replay)
    branches = [(branch["origin"], branch["abandoned"], branch["spent"]["tool_calls"]) for branch in tree["branches"]]
    assert branches == [("start", False, 0), ("original", True, 1), ("replay", False, 1)]
    assert tree["abandoned"] == tree["branches"][1]["spent"]


def test_diff_shows_state_edit(corpus_server, corpus):
    tree = find_tree(corpus_server, corpus, "official", has_state_edit)
    edit = next(item for item in tree["items"] if item["source"] == "update")
    diff = corpus_server.get_thread(tree["thread_id"], "/checkpoints/diff", after=edit["checkpoint_id"])
    assert [(channel["name"], channel["kind"]) for channel in diff["channels"]] == [("messages", "changed")]
    ((change),) = diff["changes"]
    assert change["path"] == ["messages", 0, "content"]
    assert (change["before"].endswith("is broken."), change["after"].startswith("Only check")) == (True, True)

    abandoned = [item for item in tree["items"] if item["abandoned"]]
    branch_diff = corpus_server.get_thread(
        tree["thread_id"], "/checkpoints/diff", before=abandoned[-1]["checkpoint_id"], after=edit["checkpoint_id"]
    )
    assert branch_diff["common_ancestor"] == edit["parent_id"]
    assert (branch_diff["undone"][::-1], branch_diff["done"]) == (
        [item["checkpoint_id"] for item in abandoned],
        [edit["checkpoint_id"]],
    )


@pytest.mark.parametrize("instrumentation", ["official", "openinference"])
def test_snapshot_at_time(corpus_server, corpus, instrumentation):
    tree = find_tree(corpus_server, corpus, instrumentation, lambda tree: any(item["depth"] for item in tree["items"]))
    (pause,) = (pause for item in tree["items"] for pause in item["pauses"])

    def get_snapshot(time, microseconds=0):
        timestamp = datetime.fromisoformat(time) + timedelta(microseconds=microseconds)
        return corpus_server.get_thread(tree["thread_id"], "/at", time=timestamp.isoformat())

    assert get_snapshot("2000-01-01")["state"] == "not started"
    assert get_snapshot(tree["items"][3]["time"])["state"] == "running"
    waiting = get_snapshot(pause["decided_at"], -1)
    assert (waiting["state"], waiting["waiting_for"]) == ("waiting", [pause])
    assert [item["checkpoint_id"] for item in waiting["subgraphs"]] == [pause["checkpoint_id"]]
    assert (waiting["spent"]["model_calls"], len(waiting["checkpoint"]["values"]["messages"])) == (4, 1)
    end = get_snapshot("9999-01-01")
    assert (end["state"], end["spent"]["model_calls"], end["checkpoints"]) == ("finished", 5, tree["total"])


def test_tree_pagination(corpus_server, corpus):
    tree = find_tree(corpus_server, corpus, "official", has_replay)
    pages = [corpus_server.get_thread(tree["thread_id"], "/checkpoints", limit=4)]
    while cursor := pages[-1]["next_cursor"]:
        pages.append(corpus_server.get_thread(tree["thread_id"], "/checkpoints", limit=4, cursor=cursor))
    assert [item for page in pages for item in page["items"]] == tree["items"]


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("unknown/checkpoints", 404),
        ("unknown/state", 404),
        ("{}/checkpoint?id=none", 404),
        ("{}/checkpoints?cursor=zz", 400),
        ("{}/checkpoints?cursor=7b7d", 400),
    ],
)
def test_invalid_request_rejected(corpus_server, corpus, path, status):
    thread_id = next(iter(read_expected_threads(corpus, "official")))
    assert corpus_server.http.get(f"/api/v1/threads/{path.format(thread_id)}").status_code == status


def test_content_masking_and_waiting_state(tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text("name: desk\nrules:\n  - {name: refunds, tools: refund, approval: {roles: finance}}\n")
    checkpoint_attributes = {
        "gen_ai.conversation.id": "t",
        "gen_ai.agent.checkpoint.id": "c",
        "threadledger.task.id": "task",
    }
    content_keys = {
        "gen_ai.agent.checkpointed": ["checkpoint.digest", "checkpoint.values"],
        "threadledger.task.ended": ["task.error"],
        "gen_ai.agent.paused": ["interrupt.value"],
        "gen_ai.agent.resumed": ["resume.value", "review.reviewer"],
    }
    pause_attributes = {"threadledger.pause.id": "p", "threadledger.checkpoint.has_values": True}
    logs = [
        otlp.build_log(
            name,
            checkpoint_attributes | pause_attributes | {f"threadledger.{key}": "private" for key in content_keys[name]},
        )
        for name in content_keys
    ]
    with Server(tmp_path / "data", "--policy", policy) as server:
        server.http.headers["Authorization"] = f"Bearer {server.token}"
        server.send(otlp.encode_logs(*logs), "logs")

        def post_json(path, body, **options):
            return server.http.post(f"/api/v1/{path}", json=body, **options).raise_for_status().json()

        key = post_json(
            "keys", {"name": "a", "person": "a", "permissions": ["read_totals", "approve"], "roles": ["finance"]}
        )
        totals_reader = {"headers": {"Authorization": f"Bearer {key['secret']}"}}
        proposal = post_json("proposals", {"tool": "refund", "arguments": {}, "call_id": "call", "thread_id": "t"})
        assert server.wait_for_backlog().get_thread("t", "/state")["state"] == "waiting"
        post_json(
            f"proposals/{proposal['id']}/decisions",
            {"decision": "reject", "digest": proposal["digest"]},
            **totals_reader,
        )
        assert server.wait_for_backlog().get_thread("t", "/state")["state"] != "waiting"

        for route, query, expected_count in [
            ("/checkpoints", {}, 5),
            ("/state", {}, 5),
            ("/at", {"time": "2200-01-01"}, 6),
        ]:
            assert str(server.get_thread("t", route, **query)).count("private") == expected_count
            assert "private" not in str(server.get_thread("t", route, **query, **totals_reader))
