import pytest

from tests.support import otlp
from threadledger.receiver.decoder import decode_request
from threadledger.records.batch import Batch
from threadledger.storage.local import spool
from threadledger.storage.local.spool import Spool


@pytest.fixture
def segment_file(disk_path):
    """The path of a segment with three frames of two records, and the end offset of each frame."""
    writer, frame_ends = Spool(disk_path, "log", 2**30), []
    for index in range(3):
        writer.append(
            decode_request(
                otlp.encode_traces(otlp.build_span(f"a{index}"), otlp.build_span(f"b{index}")), "traces"
            ).batch
        )
        frame_ends.append(writer.size_bytes)
    writer.close()
    [path] = disk_path.glob("*.spool")
    return path, frame_ends


def recover_spool(path):
    recovered = Spool(path.parent, "log", 2**30)
    recovered.close()
    contents = spool.read_segment(recovered.get_oldest_segment())
    return recovered.next_seq, Batch.concat(contents.batches).get_series("seq").to_list(), contents.is_corrupt


def test_torn_last_frame_is_dropped(segment_file):
    path, frame_ends = segment_file
    data = path.read_bytes()
    for torn_data in [
        *(data[:length] for length in range(frame_ends[1], frame_ends[2], 97)),
        data[: frame_ends[1]] + bytes(4096),
    ]:
        for segment_path in path.parent.glob("*.spool"):
            segment_path.unlink()
        path.write_bytes(torn_data)
        assert recover_spool(path) == (4, [0, 1, 2, 3], False)


def test_corrupt_frame_is_reported_and_skipped(segment_file):
    path, frame_ends = segment_file
    data = path.read_bytes()
    for offset in [
        *range(frame_ends[0], frame_ends[0] + spool.FRAME_HEADER_BYTES, 5),
        *range(frame_ends[0], frame_ends[1], 101),
    ]:
        for segment_path in path.parent.glob("*.spool"):
            segment_path.unlink()
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])
        assert recover_spool(path) == (6, [0, 1, 4, 5], True)


def test_next_seq_survives_release_of_all_segments(segment_file):
    path, _ = segment_file
    reopened_spool = Spool(path.parent, "log", 2**30)
    reopened_spool.release(reopened_spool.get_oldest_segment())
    reopened_spool.close()
    assert Spool(path.parent, "log", 2**30).next_seq == 6
