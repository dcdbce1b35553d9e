import io
import threading
import zipfile

import httpx
import pytest

from tests.support import otlp
from tests.support.server import run_command
from threadledger.common.settings import Settings
from threadledger.errors import UnavailableError
from threadledger.governance.erasure import legal_holds, service
from threadledger.ledger.backup import restore
from threadledger.ledger.backup.format import MANIFEST_MEMBER
from threadledger.ledger.verification.log_check import LogCheck
from threadledger.ledger.verification.report import VerificationScope
from threadledger.pipeline.maintenance_lock import MAX_READ_ATTEMPTS, MaintenanceLock, ReadPreemptedError
from threadledger.runtime import server as serving
from threadledger.storage.queries import backup as copying

ACTOR = {"actor": "test"}


def preempt_readers(lock):
    assert lock.acquire(blocking=False)
    lock.preempt_readers()
    lock.release()


def test_preempted_read_is_discarded():
    lock, attempts = MaintenanceLock(), []

    def read(reader):
        attempts.append(reader)
        if len(attempts) < 3:
            preempt_readers(lock)
        if len(attempts) == 1:
            raise KeyError
        return len(attempts)

    assert lock.run_reader(lambda: None, read) == 3
    with pytest.raises(ZeroDivisionError):
        lock.run_reader(lambda: None, lambda _: 1 / 0)


def test_read_fails_after_max_attempts():
    lock, attempts = MaintenanceLock(), []
    with pytest.raises(UnavailableError, match="try again"):
        lock.run_reader(lambda: attempts.append(1), lambda _: preempt_readers(lock))
    assert len(attempts) == MAX_READ_ATTEMPTS


def test_periodic_writer_waits_for_active_reader():
    lock, events = MaintenanceLock(), []

    def write():
        with lock.acquire_after_readers():
            events.append("write")

    with lock.register_reader(lambda: None):
        (writer := threading.Thread(target=write)).start()
        writer.join(0.1)
        events.append("read")
    writer.join()
    assert events == ["read", "write"]


def test_readers_do_not_block_erasure(tmp_path, monkeypatch):
    with serving.run_server(Settings(data_dir=tmp_path / "data", http_port=0, grpc_port=0)) as (app, url):
        spans = [
            otlp.build_chat_span({"gen_ai.input.messages": "text"}, thread=name)
            for name in ("first", "second", "retried", "held")
        ]
        headers = {"Content-Type": "application/x-protobuf"}
        httpx.post(
            f"{url}/v1/traces", content=otlp.encode_traces(*spans), headers=headers, trust_env=False
        ).raise_for_status()

        def erase_thread(thread_id):
            request = service.ErasureRequest(thread_id=thread_id, reason="test", dry_run=False)
            assert app.erasure.deletion.service.erase_subject("default", request, ACTOR).records == 1

        resumed, iter_log_tables = threading.Event(), copying.iter_log_tables
        monkeypatch.setattr(
            copying, "iter_log_tables", lambda *arguments: resumed.wait(60) and iter_log_tables(*arguments)
        )
        stalled_download = app.ledger.backup_writer.stream_backup(ACTOR, include_seal_key=False)
        app.erasure.deletion.service.place_hold(
            "default", legal_holds.HoldRequest(thread_id="held", reason="test"), ACTOR
        )
        erase_thread("first")
        resumed.set()
        content = b"".join(stalled_download)
        assert MANIFEST_MEMBER not in zipfile.ZipFile(io.BytesIO(content)).namelist()
        (file := tmp_path / "preempted.zip").write_bytes(content)
        with pytest.raises(ReadPreemptedError):
            restore.validate_backup(file)

        pending_threads = ["retried"]

        def erase_then_read(*arguments):
            if pending_threads:
                erase_thread(pending_threads.pop())
            return iter_log_tables(*arguments)

        monkeypatch.setattr(copying, "iter_log_tables", erase_then_read)
        result = run_command("backup", tmp_path / "retried.zip", "--url", url)
        assert (result.returncode, pending_threads) == (0, []), result.stderr

        pending_threads, run_check = ["second"], LogCheck.check_range

        def erase_then_check(*arguments):
            if pending_threads:
                erase_thread(pending_threads.pop())
            run_check(*arguments)

        monkeypatch.setattr(LogCheck, "check_range", erase_then_check)
        report = app.ledger.verifier.verify(VerificationScope("default"))
        assert (report.problems, pending_threads) == ([], [])
