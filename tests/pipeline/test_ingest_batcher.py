import threading

from tests.support import otlp
from threadledger.pipeline import ingest_batcher
from threadledger.pipeline.ingest_batcher import IngestBatcher
from threadledger.pipeline.ingest_config import IngestConfig
from threadledger.processors.derivation.span_fields import AttributeMapping
from threadledger.receiver.handler import IngestRequest


def test_group_lingers_only_for_recent_clients(monkeypatch):
    monkeypatch.setattr(ingest_batcher, "BATCH_LINGER_SECONDS", 3600)
    group_sizes, sync_started, sync_finished = [], threading.Event(), threading.Event()

    def append_batch(batch):
        group_sizes.append(len(batch))
        sync_started.set()
        sync_finished.wait()

    def submit_request():
        return batcher.submit(IngestRequest(otlp.encode_traces(otlp.build_span()), "traces", "protobuf", "tenant"))

    batcher = IngestBatcher(append_batch, lambda: False, IngestConfig(b"key", AttributeMapping()))
    batcher.start()
    first_future = submit_request()
    sync_started.wait()
    second_future = submit_request()
    sync_finished.set()
    first_future.result(30)
    for future in (submit_request(), second_future):
        future.result(30)
    batcher.stop()
    assert group_sizes == [1, 2]
