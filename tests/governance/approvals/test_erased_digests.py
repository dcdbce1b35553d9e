"""After an erasure or an expiry, `digest.key` is not enough to test a guess at a proposal's values."""

from tests.support.disk_search import find_files_containing
from tests.support.server import Server, wait_until
from threadledger.governance.approvals import action_values
from threadledger.governance.approvals.models import Action

ACTION = {"tool": "refund", "arguments": {"amount": 600}}
REQUEST = ACTION | {"thread_id": "t1", "call_id": "c1"}


def test_erased_digests_confirm_no_guess(tmp_path):
    def create_proposal():
        return server.http.post("/api/v1/proposals", json=REQUEST).json()["id"]

    with Server(tmp_path / "data") as server:
        proposal_id = create_proposal()
        server.wait_for_backlog().stop()
        server.start()
        assert create_proposal() == proposal_id
        key = (server.data_dir / "digest.key").read_text().strip().encode()
        call_key = action_values.compute_keyed_digest(key, "call", ["default", "t1", "c1", *ACTION.values(), None])[:32]
        assert find_files_containing(server.data_dir, call_key)

        server.http.post("/api/v1/erasures", json={"thread_id": "t1", "dry_run": False}).raise_for_status()
        unsalted_digest = action_values.compute_bindings(key, proposal_id, Action(**ACTION)).arguments
        assert not find_files_containing(server.data_dir, call_key, unsalted_digest)
        claim = server.http.post(f"/api/v1/proposals/{proposal_id}/claim", json=ACTION).json()
        assert (claim["granted"], claim["reason"]) == (False, "erased")
        assert create_proposal() != proposal_id


def test_replay_of_erased_claim_needs_a_vote(tmp_path):
    def create_proposal(**changes):
        return server.http.post("/api/v1/proposals", json=REQUEST | changes).json()

    def claim_proposal(proposal):
        return server.http.post(f"/api/v1/proposals/{proposal['id']}/claim", json=ACTION).json()["granted"]

    with Server(tmp_path / "data") as server:
        assert claim_proposal(create_proposal())
        assert create_proposal(call_id="unclaimed")["state"] == "allowed"
        server.http.post("/api/v1/erasures", json={"thread_id": "t1", "dry_run": False}).raise_for_status()
        replay = create_proposal()
        assert (replay["state"], replay["missing"], claim_proposal(replay)) == ("pending", 1, False)
        assert "already ran" in replay["reason"]
        assert create_proposal()["id"] == replay["id"]
        assert {create_proposal(call_id="unclaimed")["state"], create_proposal(thread_id="t2")["state"]} == {"allowed"}
        server.wait_for_backlog().stop()
        server.start()
        assert create_proposal(arguments={"amount": 1})["state"] == "pending"


def test_content_expiry_removes_call_key_and_keeps_run_once(tmp_path):
    with Server(tmp_path / "data") as server:
        proposal_id = server.http.post("/api/v1/proposals", json=REQUEST).json()["id"]
        assert server.http.post(f"/api/v1/proposals/{proposal_id}/claim", json=ACTION).json()["granted"]
        key = (server.data_dir / "digest.key").read_text().strip().encode()
        call_key = action_values.compute_keyed_digest(key, "call", ["default", "t1", "c1", *ACTION.values(), None])[:32]
        assert find_files_containing(server.wait_for_backlog().data_dir, call_key)
        server.stop()

    with Server(tmp_path / "data", "--retain-content-days", 0) as server:
        wait_until(lambda: server.get("erasures")["items"])
        assert not find_files_containing(server.wait_for_backlog().data_dir, call_key)
        replay = server.http.post("/api/v1/proposals", json=REQUEST).json()
        assert replay["state"] == "pending" and "already ran" in replay["reason"]
        assert not server.http.post(f"/api/v1/proposals/{replay['id']}/claim", json=ACTION).json()["granted"]
