"""Evidence files, proofs and key rotation."""

import io
import json
import zipfile
from base64 import b64decode
from decimal import Decimal
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from tests.ledger import reference_verifier
from tests.support import finding_scenarios, otlp
from tests.support.finding_scenarios import ThreadBuilder
from tests.support.server import Server, run_command
from threadledger.common.settings import Settings
from threadledger.errors import BadInput
from threadledger.ledger import merkle
from threadledger.ledger.evidence.verifier import verify_evidence_file
from threadledger.ledger.signed_notes import PublicKey, Seal
from threadledger.runtime.server import open_data_directory

HTML_INJECTION = "</td><script>alert('é\u202e')</script>"
PRICES = "models: [{model: gpt-4o, input: 2, output: 8}, {model: of-another-tenant, input: 1}]"


def build_auth_headers(secret):
    return {"Authorization": f"Bearer {secret}"}


def download_evidence(server, thread_id, path_suffix="", **options):
    return server.http.get(f"/api/v1/threads/{quote(thread_id, safe='')}/evidence{path_suffix}", **options)


def read_members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def build_archive(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("evidence")
    (directory / "policy.yaml").write_text(finding_scenarios.POLICY)
    (directory / "prices.yaml").write_text(PRICES)
    with Server(
        directory / "data", "--policy", directory / "policy.yaml", "--prices", directory / "prices.yaml"
    ) as server:
        server.http.headers.update(build_auth_headers(server.token))

        def create_key(name, *permissions, **fields):
            body = {"name": name, "permissions": permissions, **fields}
            return build_auth_headers(server.http.post("/api/v1/keys", json=body).raise_for_status().json()["secret"])

        headers_by_caller = {
            "auditor": create_key("auditor", "read_content", person="ann@example.com"),
            "approver": create_key("approver", "approve", person="bo@example.com", roles=["finance"]),
            "agent": create_key("agent", "ingest"),
            "other_tenant": create_key("other-tenant", "ingest", "read_content", tenant="other"),
        }
        scenario = ThreadBuilder().add_run(attrs={"user.id": "kim"})
        messages = json.dumps([{"role": "user", "parts": [{"type": "text", "content": HTML_INJECTION}]}])
        scenario.add_chat(
            1, attrs={"gen_ai.input.messages": messages, "mixed_types": [1.5, b"\xff", {"a": None}]}
        ).resend()
        scenario.add_review("approve", 3).add_refund(5, 900)
        scenario.add_log("gen_ai.agent.checkpointed", 6, {"gen_ai.agent.checkpoint.id": "cp-1"})
        other_thread_span = otlp.build_chat_span(
            {"gen_ai.input.messages": "text of other-thread"}, thread="other-thread", trace_id=scenario.root.trace_id
        )
        finding_scenarios.send_records(
            server, [*scenario.items, other_thread_span, *(otlp.build_span(thread="other-thread") for _ in range(300))]
        )
        server.send(
            otlp.encode_traces(otlp.build_chat_span({"note": "text of other-tenant"}, thread=scenario.id)),
            headers=headers_by_caller["other_tenant"],
        )
        request = {"tool": "refund", "arguments": {"amount": 700}, "thread_id": scenario.id, "call_id": "c9"}
        proposal = server.http.post("/api/v1/proposals", json=request, headers=headers_by_caller["agent"]).json()
        vote = {"decision": "approve", "digest": proposal["digest"]}
        path = f"/api/v1/proposals/{proposal['id']}/decisions"
        server.http.post(path, json=vote, headers=headers_by_caller["approver"]).raise_for_status()
        data = download_evidence(server, scenario.id, headers=headers_by_caller["auditor"]).raise_for_status().content
        public_key = server.get("ledger")["public_key"]
        yield SimpleNamespace(
            server=server, thread_id=scenario.id, data=data, key=public_key, directory=directory, **headers_by_caller
        )


def run_both_verifiers(export, data, key=None):
    """Return whether threadledger's verifier and the reference verifier accept the file."""
    (path := export.directory / "file.zip").write_bytes(data)
    is_intact = verify_evidence_file(path, [PublicKey.parse(key or export.key)]).intact
    try:
        return is_intact, reference_verifier.verify_file(path, key or export.key) == export.thread_id
    except reference_verifier.VerificationError, KeyError, zipfile.BadZipFile:
        return is_intact, False


def test_file_has_approvals_policy_and_prices(export):
    assert run_both_verifiers(export, export.data) == (True, True)
    summary = json.loads(read_members(export.data)["summary.json"])
    assert summary["totals"]["cost_usd"] == export.server.get_thread(export.thread_id)["cost_usd"] == "0.0028"
    assert {(approval["source"], *approval["approvers"]) for approval in summary["approvals"]} == {
        ("reported", "ada"),
        ("attested", "bo@example.com"),
    }
    assert [checkpoint["checkpoint_id"] for checkpoint in summary["checkpoints"]] == ["cp-1"]
    assert [policy["text"].strip() for policy in summary["policies"]] == [finding_scenarios.POLICY.strip()]
    [rate] = summary["prices"]["rates"]
    assert [Decimal(rate["usd_per_million_tokens"][kind]) for kind in ("input", "output")] == [2, 8]
    names = [json.loads(line)["name"] for line in read_members(export.data)["records.jsonl"].splitlines()]
    assert names.count("chat gpt-4o-2024-08-06") == 2
    assert {"threadledger.policy", "threadledger.proposal", "threadledger.decision"} < set(names)


def test_file_excludes_other_threads_and_tenants(export):
    content = b"".join(read_members(export.data).values())
    assert b"kim" in content
    assert [marker for marker in (b"other-thread", b"other-tenant", b"of-another-tenant") if marker in content] == []
    other_tenant_content = b"".join(
        read_members(download_evidence(export.server, export.thread_id, headers=export.other_tenant).content).values()
    )
    assert b"text of other-tenant" in other_tenant_content
    assert b"alert" not in other_tenant_content
    assert download_evidence(export.server, "other-thread", headers=export.other_tenant).status_code == 404
    assert (
        b"of-another-tenant"
        in read_members(download_evidence(export.server, export.thread_id).content)["records.jsonl"]
    )


def test_both_verifiers_reject_any_edit(export):
    files = read_members(export.data)
    assert run_both_verifiers(export, build_archive(files)) == (True, True)
    edits = [
        ("records.jsonl", b"900", b"500"),
        ("records.jsonl", files["records.jsonl"].splitlines(keepends=True)[1], b""),
        ("summary.json", b"bo@example.com", b"eve@example.com"),
        ("report.html", b"ada", b"eve"),
        ("seals.json", b"threadledger/", b"threadledger/0"),
        ("statement.json", b"ann@example.com", b"eve@example.com"),
        ("statement.json", b'"proof":["', b'"proof":["' + b"A" * 43 + b'=","'),
    ]
    variants = [files | {name: files[name].replace(old, new)} for name, old, new in edits]
    variants += [{name: content for name, content in files.items() if name != removed_name} for removed_name in files]
    for variant in (*variants, files | {"more.html": b"Approved"}):
        assert variant != files
        assert run_both_verifiers(export, build_archive(variant)) == (False, False)
    assert run_both_verifiers(export, export.data[:-200]) == (False, False)
    assert run_both_verifiers(export, export.data, str(PublicKey(bytes(range(32))))) == (False, False)
    with pytest.raises(BadInput, match="not an evidence file"):
        run_both_verifiers(export, files["report.html"])


def test_proof_covers_every_field(export):
    files = read_members(export.data)
    [seal] = json.loads(files["seals.json"])
    record = next(line for line in map(json.loads, files["records.jsonl"].splitlines()) if line["personal"])
    assert reference_verifier.is_included(record, seal["note"])
    for name, value in record.items():
        match value:
            case int():
                changed_value = value + 1
            case str():
                changed_value = value[:-1] + ("1" if value[-1:] != "1" else "2")
            case list():
                changed_value = value[1:]
            case _:
                changed_value = {"erased": "ab" * 32}
        assert not reference_verifier.is_included(record | {name: changed_value}, seal["note"]), name


def test_report_is_self_contained_and_escaped(export):
    response = download_evidence(export.server, export.thread_id, "/report", headers=export.auditor)
    assert "default-src 'none'" in response.headers["content-security-policy"]
    for page in (response.text, read_members(export.data)["report.html"].decode()):
        assert "&lt;script&gt;alert(&#39;é⟨U+202E⟩&#39;)" in page
        assert [markup for markup in ("<script", "<link", "src=", "href=", "url(") if markup in page] == []
        expected_texts = (
            "$0.0028",
            "ada (finance)",
            "bo@example.com (finance)",
            "Action differs from approved",
            "no-shell",
        )
        assert [text for text in expected_texts if text not in page] == []


def test_proofs_are_limited_to_tenant(export):
    server, old_seal = export.server, Seal.parse(json.loads(read_members(export.data)["seals.json"])[0]["note"])
    record = json.loads(read_members(export.data)["records.jsonl"].splitlines()[0])
    log_path = f"ledger/logs/{old_seal.log_id}"
    path = f"{log_path}/records/{record['seq']}/proof"
    assert server.get(path, size=old_seal.size)["proof"] == record["proof"]
    response = server.get(path, export.auditor)
    assert reference_verifier.is_included(record | {"proof": response["proof"]}, response["seal"])
    assert server.http.get(f"/api/v1/{path}", headers=export.other_tenant).status_code == 404

    response = server.get(f"{log_path}/consistency", old_size=old_seal.size)
    new_seal = Seal.parse(response["seal"])
    assert new_seal.size > old_seal.size
    assert merkle.verify_consistency(
        new_seal.root, new_seal.size, old_seal.root, old_seal.size, list(map(b64decode, response["proof"]))
    )
    for invalid_path, status in (
        (f"{log_path}/consistency?old_size={10**9}", 400),
        ("ledger/logs/x/consistency?old_size=1", 404),
    ):
        assert server.http.get(f"/api/v1/{invalid_path}").status_code == status


def test_first_key_verifies_after_rotations(export):
    server = export.server
    assert server.http.post("/api/v1/ledger/key/rotate", headers=export.auditor).status_code == 403
    keys = [server.http.post("/api/v1/ledger/key/rotate").json()["public_key"] for _ in range(2)]
    assert len({export.key, *keys}) == 3
    later_archive = download_evidence(server, export.thread_id).content
    assert {run_both_verifiers(export, later_archive, key) for key in (export.key, *keys)} == {(True, True)}
    assert run_both_verifiers(export, export.data, keys[0]) == (False, False)
    assert server.http.post("/api/v1/ledger/verify").json()["intact"]


def test_cli_exports_and_verifies_offline(export, tmp_path):
    export_result = export.server.run_command("evidence", export.thread_id, "--report", "report.html", cwd=tmp_path)
    assert export_result.returncode == 0, export_result.stderr
    [file] = tmp_path.glob("scenario-*.evidence.zip")
    assert (tmp_path / "report.html").read_bytes() == read_members(file.read_bytes())["report.html"]
    (tmp_path / "key.txt").write_text(f"{export.key}\r\n", encoding="utf-16")
    valid_result = run_command("verify", file, "--key", tmp_path / "key.txt")
    assert (valid_result.returncode, valid_result.stdout.split()[0]) == (0, "Intact."), valid_result.stderr
    file.write_bytes(build_archive(read_members(file.read_bytes()) | {"report.html": b"All is well"}))
    tampered_result = run_command("verify", file, "--key", export.key)
    assert (tampered_result.returncode, "report.html was changed" in tampered_result.stdout) == (1, True)


def test_admin_actions_are_sealed_with_actor(export):
    server = export.server
    server.http.get("/api/v1/export", headers=export.auditor).raise_for_status()
    for path in ("rebuild", "key/rotate"):
        server.http.post(f"/api/v1/ledger/{path}").raise_for_status()
    assert server.stop() == 0
    with open_data_directory(Settings.from_data_directory(server.data_dir)) as (app, _):
        names = [
            f"threadledger.{suffix}" for suffix in ("evidence", "export", "rebuild", "seal_key.rotated", "key.created")
        ]
        audit_records = app.core.audit_log.load_records(names)
        assert (
            max(record.seq for record in audit_records) < app.sealing.sealer.latest_seal.size == app.core.spool.next_seq
        )
    actors = {(record.name.removeprefix("threadledger."), record.attributes["actor"]) for record in audit_records}
    assert actors >= {
        ("evidence", "ann@example.com"),
        ("export", "ann@example.com"),
        *((name, "local operator") for name in ("rebuild", "seal_key.rotated", "key.created")),
    }
