"""Claims and pending proposals with concurrent requests, two receivers and crashes."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.gate import build_forecast, build_refund, start_gate_server
from tests.support.identity import Caller, create_operator
from tests.support.server import ClickHouse, Server, wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    with (
        ClickHouse(directory / "engine") as engine,
        start_gate_server(directory, "--clickhouse-url", engine.url) as deployment,
    ):
        shared_options = [
            "--clickhouse-url",
            engine.url,
            "--digest-key-file",
            deployment.server.data_dir / "digest.key",
        ]
        with Server(
            directory / "receiver", *shared_options, "--coordinator-url", deployment.server.url
        ) as deployment.receiver:
            yield deployment


def try_claim(deployment, server, proposal):
    """Return True if the claim is granted, False if it is refused, and None if there is no response."""
    try:
        path = f"/api/v1/proposals/{proposal['id']}/claim"
        response = server.http.post(path, json=build_forecast(), headers=deployment.agent.headers)
    except httpx.TransportError:
        return None
    assert response.status_code in (200, 503), response.text
    return response.json().get("granted")


def run_concurrent_claims(deployment, servers, proposal, on_submitted=lambda futures: None):
    with ThreadPoolExecutor(50) as pool:
        futures = [pool.submit(try_claim, deployment, servers[index % len(servers)], proposal) for index in range(50)]
        on_submitted(futures)
        return [future.result() for future in futures]


def create_approved_proposal(deployment):
    return deployment.ada.decide(deployment.agent.propose(build_forecast()))


def test_concurrent_claims_grant_once(cluster):
    results = run_concurrent_claims(cluster, [cluster.server], create_approved_proposal(cluster))
    assert (results.count(True), results.count(False)) == (1, 49)


def test_claims_across_receivers_grant_once(cluster):
    agent, ada = cluster.agent.with_server(cluster.receiver), cluster.ada.with_server(cluster.receiver)
    proposal = agent.propose(build_forecast())
    assert [pending["id"] for pending in ada.list_proposals(state="pending", thread_id=proposal["thread_id"])] == [
        proposal["id"]
    ]
    assert "finance" in cluster.lead.with_server(cluster.receiver).decide(proposal, expect=403)["detail"]
    assert ada.decide(proposal)["decisions"][0]["actor"] == "ada@example.com"
    results = run_concurrent_claims(cluster, [cluster.server, cluster.receiver], proposal)
    assert (results.count(True), results.count(False)) == (1, 49)
    assert agent.report_outcome(proposal)["outcome"] == "committed"


def test_receiver_loads_keys_and_forwards_policy(cluster):
    def get_whoami_status():
        return cluster.receiver.http.get("/api/v1/whoami", headers=key.headers).status_code

    key = Caller.create(cluster.server, "operate", name="release")
    assert get_whoami_status() == 200
    proposal = key.with_server(cluster.receiver).call_api("PUT", "policy", {"text": "name: looser"})["proposal"]
    assert (proposal["state"], proposal["proposer"]) == ("pending", "release")
    create_operator(cluster.server).call_api("DELETE", f"keys/{key.id}")
    wait_until(lambda: get_whoami_status() == 401)


def test_crash_keeps_votes_and_single_grant(cluster):
    def kill_after_first_response(futures):
        wait_until(lambda: any(future.done() for future in futures), poll_interval=0.001)
        cluster.server.kill()

    half_approved = cluster.ada.decide(cluster.agent.propose(build_refund(9000)))
    edited = cluster.ada.decide(cluster.agent.propose(build_forecast(after=5_000_000)), "edit", after=1_880_000)
    claimed = cluster.agent.propose(build_refund(5))
    assert cluster.agent.claim(claimed, build_refund(5))["granted"]
    contested = create_approved_proposal(cluster)
    results_before = run_concurrent_claims(
        cluster, [cluster.server, cluster.receiver], contested, kill_after_first_response
    )

    cluster.agent.with_server(cluster.receiver).propose(build_refund(5), 503)
    assert try_claim(cluster, cluster.receiver, edited) is None

    cluster.server.start()
    results_after = run_concurrent_claims(cluster, [cluster.server, cluster.receiver], contested)
    assert results_before.count(True) <= 1  # the response that grants the claim may be lost in the crash
    assert results_after == [False] * 50
    assert cluster.agent.reload_proposal(contested)["outcome"] == "unknown"
    assert run_concurrent_claims(cluster, [cluster.server, cluster.receiver], edited).count(True) == 1

    assert half_approved["id"] in [pending["id"] for pending in cluster.bo.list_proposals(state="pending")]
    cluster.ada.decide(half_approved, expect=409)
    assert cluster.bo.decide(half_approved)["state"] == "approved"
    replay = cluster.agent.propose(build_refund(5), thread_id=claimed["thread_id"])
    assert (replay["id"], replay["state"]) == (claimed["id"], "claimed")
