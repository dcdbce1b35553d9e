"""The state that `verify` stores on the client, and the failures that the server records."""

import io
import json
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.support import otlp
from tests.support.identity import Caller
from tests.support.server import Server, run_command
from threadledger.ledger import merkle
from threadledger.ledger.signed_notes import PublicKey, Seal
from threadledger.ledger.verification.failures import VerificationExtent
from threadledger.ledger.verification.trust import TrustedState, check_trusted_state


def run_verify(*options, env=None):
    result = run_command("verify", "--json", *options, env=env)
    assert result.returncode in (0, 1), result.stderr
    report = json.loads(result.stdout)
    return result.returncode, report["trust"]["status"], set(report["problem_counts"])


def send_span(server, thread_id="t"):
    server.send(otlp.encode_traces(otlp.build_chat_span({"gen_ai.input.messages": "hello"}, thread=thread_id)))
    server.wait_for_backlog()


def read_trust_files(state_directory):
    return {path.name: path.read_bytes() for path in state_directory.rglob("*.json")}


def test_rollback_and_replacement_are_detected(tmp_path, state_directory):
    with Server(tmp_path / "data") as server:
        send_span(server)
        by_directory, by_url = ("--data-dir", server.data_dir), ("--url", server.url)
        assert "First use" in run_command("verify", *by_directory).stdout
        assert run_verify(*by_url) == (0, "first_use", set())
        server.stop()
        shutil.copytree(server.data_dir, tmp_path / "snapshot", symlinks=True)
        send_span(server.start())
        server.http.post("/api/v1/ledger/key/rotate").raise_for_status()
        with ThreadPoolExecutor(3) as pool:
            results = pool.map(lambda location: run_verify(*location), [by_url, by_url, by_directory])
            assert list(results) == [(0, "consistent", set())] * 3
        trust_files = read_trust_files(state_directory)
        assert len(trust_files) == 2

        server.stop()
        shutil.rmtree(server.data_dir)
        (tmp_path / "snapshot").rename(server.data_dir)
        assert run_verify(*by_directory) == (1, "inconsistent", {"rewritten", "seal"})
        assert server.start().http.post("/api/v1/ledger/verify").json()["intact"]
        assert "--trust-current" in server.get_status()["problems"]["verification"]

        server.stop()
        shutil.rmtree(server.data_dir)
        send_span(server.start())
        assert run_verify(*by_url, "--thread", "t") == (1, "inconsistent", {"vanished", "seal"})
        assert "--trust-current" in run_command("verify", *by_directory).stdout
        assert read_trust_files(state_directory) == trust_files
        assert server.get_status()["failed_verifications"]
        assert run_verify(*by_url, "--trust-current") == (0, "accepted", set())
        assert run_verify(*by_url) == (0, "consistent", set())
        assert server.get_status()["failed_verifications"] == 0

        (tmp_path / "file").touch()
        result = run_command("verify", *by_url, env={"XDG_STATE_HOME": str(tmp_path / "file")})
        assert (result.returncode, "Cannot write" in result.stdout + result.stderr) == (0, True)
        for path in state_directory.rglob("*.json"):
            path.write_text("{")
        result = run_command("verify", *by_url)
        assert (result.returncode > 1, "--trust-current" in result.stderr) == (True, True)


def test_client_rejects_invalid_consistency_proof():
    key = Ed25519PrivateKey.generate()
    old_seal, new_seal = (Seal.sign("log", size, bytes([size]) * merkle.HASH_SIZE, key) for size in (1, 2))
    ledger = {"public_key": str(PublicKey.from_private_key(key)), "handovers": [], "seals": [{"note": str(new_seal)}]}
    trusted_state = TrustedState(public_key=ledger["public_key"], seals=[str(old_seal)])
    violations, _ = check_trusted_state(
        trusted_state, lambda *_: {"seal": str(new_seal), "proof": ["A" * 43 + "="]}, lambda: ledger
    )
    assert [violation.kind for violation in violations] == ["rewritten"]


@pytest.mark.parametrize(
    ("passed", "failed", "expected"),
    [
        ({}, {"thread": ("a", "t")}, True),
        ({}, {"since": 5}, True),
        ({"thread": ("a", "t")}, {}, False),
        ({"thread": ("a", "t")}, {"thread": ("b", "t")}, False),
        ({"since": 5}, {}, False),
        ({"since": 5}, {"thread": ("a", "t")}, False),
        ({"since": 5}, {"since": 6, "until": 9}, True),
        ({"since": 5, "until": 8}, {"since": 6, "until": 9}, False),
    ],
)
def test_extent_containment(passed, failed, expected):
    assert VerificationExtent(**passed).contains(VerificationExtent(**failed)) == expected


def test_failure_persists_until_covering_run_passes(tmp_path, clickhouse):
    with Server(tmp_path / "data", "--clickhouse-url", clickhouse.url) as server:
        for thread_id in ("confidential-thread", "other"):
            send_span(server, thread_id)
        mutation = "ALTER TABLE threads UPDATE cost_usd = 0 WHERE thread_id = 'confidential-thread'"
        clickhouse.execute_sql(f"{mutation} SETTINGS mutations_sync = 2")
        assert not server.http.post("/api/v1/ledger/verify").json()["intact"]
        server.stop()
        assert server.start().http.post("/api/v1/ledger/verify", json={"thread_id": "other"}).json()["intact"]

        def list_reports():
            checks = {check["name"] for check in server.get("doctor")["checks"] if check["status"] == "problem"}
            return [
                "verification" in server.get_status()["problems"],
                "verification" in checks,
                'threadledger_status{field="failed_verifications"} 0.0' not in server.http.get("/metrics").text,
                *("A verification failed" in server.http.get(page).text for page in ("/", "/ledger", "/threads")),
            ]

        assert all(list_reports())
        assert "confidential" not in json.dumps(server.get_status())
        server.http.post("/api/v1/ledger/rebuild").raise_for_status()
        assert all(list_reports())
        assert server.http.post("/api/v1/ledger/verify").json()["intact"]
        assert not any(list_reports())


def test_reader_permissions(server):
    send_span(server)
    server.http.post(
        "/api/v1/erasures", json={"thread_id": "t", "reason": "case-7", "dry_run": False}
    ).raise_for_status()
    reader = Caller.create(server, "read_totals", "read_content", name="reader")
    operator = Caller.create(server, "operate", "administer", "read_content", name="operator")
    for caller, expected in ((reader, ("", "")), (operator, ("anonymous", "case-7"))):
        [removal] = caller.call_api("POST", "ledger/verify")["removals"]
        assert (removal["actor"], removal["reason"]) == expected
        content = server.http.get("/api/v1/threads/t/evidence", headers=caller.headers).content
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for member in ("report.html", "summary.json"):
                assert (b"case-7" in archive.read(member)) == (caller is operator)

    forged_seal = str(Seal.sign(server.get_status()["log_id"], 1, bytes(32), Ed25519PrivateKey.generate()))
    for request in ({"seals": [forged_seal]}, {"trusted_state": {"seals": [forged_seal]}}):
        assert not reader.call_api("POST", "ledger/verify", request)["intact"]
        assert server.get_status()["failed_verifications"] == 0
        assert not operator.call_api("POST", "ledger/verify", request)["intact"]
        assert reader.call_api("POST", "ledger/verify", {"trust_current": True})["intact"]
        assert server.get_status()["failed_verifications"] == 1
        assert operator.call_api("POST", "ledger/verify", {"trust_current": True})["intact"]
        assert server.get_status()["failed_verifications"] == 0
