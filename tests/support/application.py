"""Opens a data directory in the test process. Only one can be open at a time."""

import contextlib

from threadledger.common.settings import Settings
from threadledger.pipeline.ingest_batcher import IngestRequest
from threadledger.runtime.application import Application
from threadledger.storage.queries import derived_rows


def start_without_workers(settings):
    """Return a started application. Call `core.pipeline.drain` to store and materialize its records."""
    app = Application(settings, is_serving=False)
    try:
        app.start_components()
    except BaseException:
        app.stop()
        raise
    return app


@contextlib.contextmanager
def open_application(data_directory, **options):
    """Yield an application without workers, and drain it on exit."""
    app = start_without_workers(Settings(data_dir=data_directory, **options))
    try:
        yield app
        app.core.pipeline.drain()
    finally:
        app.stop()


def ingest(app, body, signal="traces", tenant="default"):
    app.core.batcher.submit(IngestRequest(body, signal, "protobuf", tenant)).result()


def read_column_by_thread(app, table, column):
    app.core.pipeline.drain()
    return dict(derived_rows.read_rows(app.core.client, table).select("thread_id", column).iter_rows())
