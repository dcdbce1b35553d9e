from threadledger.pipeline.materializer.journal import Journal
from threadledger.pipeline.materializer.materializer import Materializer
from threadledger.pipeline.materializer.writer import DerivedTableWriter


def test_status_is_readable_before_start(tmp_path):
    client = object()  # any query raises AttributeError
    journal = Journal(client, tmp_path / "journal", lambda: None)
    materializer = Materializer(DerivedTableWriter(client, journal, b"key", is_coordinator=True))
    assert (materializer.is_coordinator, materializer.problems, materializer.lag) == (True, {}, {})
    assert (materializer.skipped_record_count, materializer.stale_thread_count) == (0, 1)
