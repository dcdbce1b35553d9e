"""Records in `set-aside/` are replayed once, under their tenant, without erased content, and the ledger verifies."""

import json
import shutil

from tests.support import otlp
from tests.support.application import ingest, open_application, read_column_by_thread
from tests.support.identity import Caller
from tests.support.server import Server, wait_until
from threadledger.governance.erasure.set_aside_replay import ReplayRequest
from threadledger.records.attested.config import PolicyVersion

ACTOR = {"actor": "test"}


def run_replay(server, *arguments, exit_code=0):
    result = server.run_command("set-aside", "replay", *arguments, "--json")
    assert result.returncode == exit_code, result.stdout + result.stderr
    return json.loads(result.stdout)["items"]


def sum_field(reports, field):
    return sum(report[field] for report in reports)


def test_refused_records_are_replayed_once(tmp_path, clickhouse):
    with Server(tmp_path / "data", "--clickhouse-url", clickhouse.url) as server:
        operator = {"Authorization": f"Bearer {server.token}"}
        tenant = Caller.create(server, "ingest", "read_totals", "administer", tenant="acme")
        server.wait_for_backlog()
        clickhouse.execute_sql("ALTER TABLE records ADD CONSTRAINT reject_name CHECK name != 'refused'")
        secret = {"gen_ai.input.messages": "erased words"}
        spans = [otlp.build_span(thread=name) for name in ("kept", "erased")]
        spans += [otlp.build_span("refused", thread="kept"), otlp.build_span("refused", secret, thread="erased")]
        server.send(otlp.encode_traces(*spans), headers=tenant.headers)
        wait_until(lambda: server.get_status()["set_aside_files"] == 1)
        assert "threadledger set-aside replay" in server.run_command("doctor").stdout
        assert server.http.get("/api/v1/set-aside", headers=tenant.headers).status_code == 403

        [listing] = server.get("set-aside", operator)["items"]
        assert (listing["readable_records"], listing["replayable_records"]) == (4, 2)
        assert run_replay(server, "--dry-run") == [listing]
        assert "no file named '../log.id'" in server.run_command("set-aside", "replay", "../log.id").stderr
        assert sum_field(run_replay(server, exit_code=1), "refused_records") == 2

        tenant.call_api("POST", "erasures", {"thread_id": "erased", "dry_run": False})
        clickhouse.execute_sql("ALTER TABLE records DROP CONSTRAINT reject_name")
        assert server.stop() == 0
        shutil.copytree(server.data_dir / "set-aside", tmp_path / "copy")
        assert sum_field(run_replay(server), "replayed_records") == 1
        shutil.copytree(tmp_path / "copy", server.data_dir / "set-aside", dirs_exist_ok=True)

        server.start()
        assert sum_field(run_replay(server), "replayed_records") == 0
        assert server.wait_for_backlog().get_status()["set_aside_files"] == 0
        assert tenant.get("threads/kept")["spans"] == 2
        assert clickhouse.execute_sql("SELECT tenant FROM records WHERE name = 'refused'") == "acme\n"
        assert clickhouse.execute_sql("SELECT count() FROM records WHERE content LIKE '%erased words%'") == "0\n"
        assert "set_aside.replayed" in server.run_command("audit").stdout
        assert server.run_command("verify").returncode == 0


def test_corrupt_file_recovers_readable_frames(tmp_path):
    with open_application(tmp_path) as app:
        app.core.audit_log.append(PolicyVersion(text="name: superseded", digest="", actor="test"))
        for name in ("before", "corrupt", "after"):
            ingest(app, otlp.encode_traces(otlp.build_chat_span(thread=name)))
        [segment_path] = (tmp_path / "spool").iterdir()
        segment_name, segment_bytes = segment_path.name, segment_path.read_bytes()
    data_directory = tmp_path / "other"
    (data_directory / "set-aside").mkdir(parents=True)
    (data_directory / "set-aside" / segment_name).write_bytes(segment_bytes.replace(b"corrupt", b"CORRUPT"))
    with open_application(data_directory) as app:
        replayer = app.erasure.set_aside
        app.active_policy.activate("name: current", ACTOR)
        [report] = replayer.replay_files(ReplayRequest(), ACTOR)
        assert (report.replayed_records, report.unreadable_records, report.deleted) == (2, 1, False)
        assert report.unreadable_bytes > 0
        [report] = replayer.replay_files(ReplayRequest(discard_unreadable=True), ACTOR)
        assert (report.replayed_records, report.deleted, replayer.list_files()) == (0, True, [])
        assert read_column_by_thread(app, "threads", "spans") == {"before": 1, "after": 1}
        assert app.core.materializer.config.policies.current.document.name == "current"
