import errno
import fcntl
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time

import pytest
from threadledger_sdk import buffer, events
from threadledger_sdk.connection import Connection
from threadledger_sdk.exporter import BufferedExporter

SCRIPT_PREAMBLE = """
import os, sys
from pathlib import Path
from threadledger_sdk import buffer, events
from threadledger_sdk.connection import Connection
from threadledger_sdk.exporter import BufferedExporter

exporter = BufferedExporter(Connection(sys.argv[1]), Path(sys.argv[2]), 2**30)

def add_event(name, padding=0):
    exporter.add_record("logs", events.encode_events([events.Event(name, 1, {"padding": "x" * padding})]))
"""


def start_agent(sink, buffer_directory, code):
    command = [sys.executable, "-c", SCRIPT_PREAMBLE + code, sink.url, buffer_directory]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def add_events(exporter, *names):
    for name in names:
        exporter.add_record("logs", events.encode_events([events.Event(name, 1, {})]))


def pop_event_names(sink):
    return [event["name"] for event in sink.pop_events()]


def test_buffer_permissions_and_cleanup(sink, tmp_path):
    sink.get_status = lambda body: 401
    exporter = BufferedExporter(Connection(sink.url), tmp_path, 2**20)
    add_events(exporter, "a", "b")
    assert not exporter.flush(60, wait_for_all=False)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (exporter.directory, *exporter.directory.iterdir())]
    assert (modes[0], set(modes[1:])) == (0o700, {0o600})
    sink.get_status = lambda body: 200
    assert exporter.flush(60)
    assert (pop_event_names(sink), list(exporter.directory.iterdir())) == (["a", "b"], [])


def test_add_record_does_not_block_on_server(sink, tmp_path):
    request_received, release_response = threading.Event(), threading.Event()
    sink.get_status = lambda body: request_received.set() or (release_response.wait(60) and 200)
    exporter = BufferedExporter(Connection(sink.url), tmp_path, 2**20)
    add_events(exporter, "a")
    assert request_received.wait(60)
    add_events(exporter, "b")
    assert not exporter.flush(0)
    release_response.set()
    assert exporter.flush(60)
    assert pop_event_names(sink) == ["a", "b"]


def test_rejected_or_corrupt_record_is_isolated(sink, tmp_path):
    sink.get_status = lambda body: 400 if b"poison" in body else 200
    exporter = BufferedExporter(Connection(sink.url), tmp_path, 2**20)
    add_events(exporter, "a", "poison", "b")
    exporter.add_record("logs", b"\xff\xff")
    add_events(exporter, "c")
    assert exporter.flush(60)
    assert pop_event_names(sink) == ["a", "b", "c"]


def test_bisected_request_resumes_after_failure(sink, tmp_path):
    statuses = iter([200, 200, 503])
    sink.get_status = lambda body: 401
    exporter = BufferedExporter(Connection(sink.url), tmp_path, 2**20)
    add_events(exporter, *(expected_names := [f"{number:01000}" for number in range(16)]))
    sink.get_status = lambda body: 413 if len(body) > 3000 else next(statuses, 200) if body else 200
    assert exporter.flush(60)
    assert pop_event_names(sink) == expected_names


def test_reentrant_flush_during_append(sink, tmp_path, monkeypatch):
    def flush_during_append(_):
        monkeypatch.undo()
        flush_results.append(exporter.flush(20))
        return False

    exporter, flush_results = BufferedExporter(Connection(sink.url), tmp_path, 2**20), []
    with exporter._buffer._mutex:  # so that both records go to one segment
        add_events(exporter, "a")
        monkeypatch.setattr(buffer._Segment, "should_rotate", flush_during_append)
        add_events(exporter, "b")
    assert (flush_results, exporter.flush(60), pop_event_names(sink)) == ([True], True, ["a", "b"])


def test_append_after_directory_removal(tmp_path):
    writer = buffer.Buffer(tmp_path / "buffer", 2**20)
    writer.append_record("logs", b"before")
    shutil.rmtree(writer.directory)
    writer.append_record("logs", b"after")
    writer.seal_segments()
    assert [buffer.read_segment(segment) for segment in writer.list_sealed_segments("logs")] == [([b"after"], False)]


def test_records_retained_if_server_rejects_all(sink, tmp_path):
    sink.get_status = lambda body: 400
    exporter = BufferedExporter(Connection(sink.url), tmp_path, 2**20)
    add_events(exporter, "a")
    assert not exporter.flush(60, wait_for_all=False)
    sink.get_status = lambda body: 200
    assert exporter.flush(60)
    assert pop_event_names(sink) == ["a"]


def test_full_buffer_drops_newest_and_warns(sink, tmp_path, caplog):
    sink.get_status = lambda body: 503
    exporter = BufferedExporter(Connection(sink.url), tmp_path, 50_000)
    expected_names = [f"{number:01000}" for number in range(100)]
    add_events(exporter, *expected_names)
    assert not exporter.flush(0)
    assert sum(path.stat().st_size for path in exporter.directory.iterdir()) <= 50_000
    sink.get_status = lambda body: 200
    assert exporter.flush(60)
    delivered_names = pop_event_names(sink)
    assert len(delivered_names) > 35
    assert delivered_names[:35] == expected_names[:35]
    assert "is full" in caplog.text


def test_writers_share_size_limit(tmp_path):
    first_writer, second_writer = buffer.Buffer(tmp_path, 10_000), buffer.Buffer(tmp_path, 10_000)
    first_writer.append_record("logs", bytes(9000))
    first_writer.seal_segments()
    second_writer.refresh_capacity()
    for writer in (second_writer, buffer.Buffer(tmp_path, 10_000)):
        with pytest.raises(buffer.BufferFullError):
            writer.append_record("logs", bytes(2000))
    first_writer.list_sealed_segments("logs")[0].unlink()
    second_writer.refresh_capacity()
    second_writer.append_record("logs", b"fits")
    second_writer.seal_segments()
    assert [buffer.read_segment(segment) for segment in second_writer.list_sealed_segments("logs")] == [
        ([b"fits"], False)
    ]


def test_truncation_or_bit_flip_loses_one_record(tmp_path):
    writer, records = buffer.Buffer(tmp_path, 2**20), [b"one", b"two", b"six"]
    for record in records:
        writer.append_record("logs", record)
    writer.seal_segments()
    (segment,) = writer.list_sealed_segments("logs")
    data = segment.read_bytes()
    record_size = len(data) // len(records)
    for offset in range(len(data)):
        record_index = offset // record_size
        segment.write_bytes(data[:offset])
        assert buffer.read_segment(segment) == (records[:record_index], offset % record_size > 0)
        segment.write_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])
        assert buffer.read_segment(segment) == (records[:record_index] + records[record_index + 1 :], True)


def test_disk_full_during_append(sink, tmp_path):
    code = """
import resource
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
add_event("before")
resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
add_event("truncated", 1000)
add_event("dropped", 1000)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
add_event("after")
assert exporter.flush(60)
"""
    with start_agent(sink, tmp_path, code) as process:
        assert process.wait(60) == 0
    assert pop_event_names(sink) == ["before", "after"]


def test_killed_writers_lose_no_records(sink, tmp_path):
    code = """
import signal, time
buffer._MAX_SEGMENT_BYTES = 2000
add_event("parent")
for child_index in range(20):
    if not (child := os.fork()):
        for number in range(10**6):
            add_event(name := f"{child_index}-{number}", 200)
            os.write(1, f"{name}\\n".encode())
            if number == 0:
                signal.setitimer(signal.ITIMER_REAL, 0.0002 * (child_index + 1))  # SIGALRM terminates the child
    if child_index % 4 == 3:
        assert [os.wait()[1] for _ in range(4)] == [signal.SIGALRM] * 4
os.kill(os.getpid(), signal.SIGKILL)
"""
    exporter = BufferedExporter(Connection(sink.url), tmp_path, 2**30)
    with start_agent(sink, tmp_path, code) as process:
        appended_names = {"parent"}
        for line in process.stdout:
            appended_names.add(line.strip())
            exporter.flush(0.001 if line.endswith("0\n") else 0)
    assert process.returncode == -signal.SIGKILL
    assert exporter.flush(60)
    assert len(appended_names) > 20
    assert appended_names <= set(pop_event_names(sink))
    assert not list(exporter.directory.iterdir())


def test_forked_child_releases_parent_locks(sink, tmp_path):
    request_received, release_response = threading.Event(), threading.Event()
    sink.get_status = lambda body: (
        200 if request_received.is_set() else request_received.set() or (release_response.wait(60) and 503)
    )
    code = """
add_event("being sent")
exporter.flush(0.001)
input()
add_event("being written")
if os.fork():
    os._exit(0)
add_event("the child's")
print(exporter.flush(60))
"""
    with start_agent(sink, tmp_path, code) as process:
        assert request_received.wait(60)
        assert process.communicate("fork\n")[0] == "True\n"
    release_response.set()
    assert sorted(pop_event_names(sink)) == ["being sent", "being written", "the child's"]


def test_flush_waits_for_other_writers(sink, tmp_path):
    exporter = BufferedExporter(Connection(sink.url), tmp_path, 2**20)
    other_writer = buffer.Buffer(exporter.directory, 2**20)
    other_writer.append_record("logs", events.encode_events([events.Event("other", 1, {})]))
    add_events(exporter, "own")
    assert exporter.flush(60, wait_for_all=False)
    assert (pop_event_names(sink), exporter.flush(0)) == (["own"], False)
    other_writer.seal_segments()
    assert exporter.flush(60)
    assert pop_event_names(sink) == ["other"]


def test_abandoned_segment_without_file_locks(tmp_path, monkeypatch):
    def raise_enolck(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", raise_enolck)
    writer, reader = buffer.Buffer(tmp_path, 2**20), buffer.Buffer(tmp_path, 2**20)
    writer.append_record("logs", b"old")
    reader.seal_abandoned_segments()
    assert not reader.list_sealed_segments("logs")
    future_ns = time.time_ns() + 3600 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: future_ns)
    reader.seal_abandoned_segments()
    writer.append_record("logs", b"new")
    assert [buffer.read_segment(segment)[0] for segment in reader.list_sealed_segments("logs")] == [[b"old"]]
    writer.seal_segments()


def test_buffer_directory_per_api_key(sink, tmp_path):
    directories = {BufferedExporter(Connection(sink.url, key), tmp_path, 2**20).directory for key in ("one", "two")}
    assert len(directories) == 2


def test_append_at_shutdown_with_mutex_held(sink, tmp_path):
    code = """
import threading
(thread := threading.Thread(target=exporter._buffer._mutex.acquire)).start()
thread.join()

class AddOnFinalize:
    def __del__(self, add_record=exporter.add_record, body=events.encode_events([events.Event("late", 1, {})])):
        add_record("logs", body)

finalizer = AddOnFinalize()
"""
    with start_agent(sink, tmp_path, code) as process:
        try:
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert BufferedExporter(Connection(sink.url), tmp_path, 2**20).flush(60)
    assert pop_event_names(sink) == ["late"]
