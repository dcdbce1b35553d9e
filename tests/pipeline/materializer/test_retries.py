"""A skipped record, a failed backfill and a failed rebuild stay visible, and are retried until they succeed."""

from decimal import Decimal
from pathlib import Path

import pytest

from tests.support import otlp
from tests.support.application import ingest, open_application, read_column_by_thread
from tests.support.server import wait_until
from threadledger.common.retry import Backoff
from threadledger.errors import UnavailableError
from threadledger.pipeline.materializer import retry_scheduler
from threadledger.pipeline.materializer.consistency_check import ConsistencyChecker
from threadledger.processors.derivation import call_counting
from threadledger.records.attested.config import PricesVersion
from threadledger.storage.clickhouse import settings
from threadledger.storage.clickhouse.errors import ClickHouseError
from threadledger.storage.queries import backup, derived_rows


@pytest.fixture
def failing_names(monkeypatch):
    """Deriving raises for each span whose name is in the returned set."""
    names, count_calls = set(), call_counting.count_calls

    def count_or_raise(spans, *arguments):
        if names & set(spans["name"]):
            raise ZeroDivisionError
        return count_calls(spans, *arguments)

    monkeypatch.setattr(call_counting, "count_calls", count_or_raise)
    monkeypatch.setattr(retry_scheduler, "ROUND_BACKOFF", Backoff(0.01, 60))
    return names


def test_skipped_records_survive_restart_and_are_retried(tmp_path, failing_names):
    failing_names |= {"first", "second"}
    with open_application(tmp_path) as app:
        ingest(
            app,
            otlp.encode_traces(
                *(otlp.build_span(name, thread="thread") for name in ("a", "first", "b", "second", "c"))
            ),
        )
        assert read_column_by_thread(app, "threads", "spans") == {"thread": 3}
    with open_application(tmp_path) as app:
        assert (app.core.materializer.skipped_record_count, list(app.core.get_problems())) == (2, ["skipped_records"])
        app.core.pipeline.drain()
        assert app.core.materializer.skipped_pointers["seq"].to_list() == [1, 3]
    failing_names.remove("first")
    with open_application(tmp_path) as app:
        assert read_column_by_thread(app, "threads", "spans") == {"thread": 4}
        app.core.materializer.rebuild()
        assert app.core.materializer.skipped_record_count == 1
        app.start()
        failing_names.clear()
        wait_until(lambda: not app.core.materializer.skipped_record_count)
        assert read_column_by_thread(app, "threads", "spans") == {"thread": 5}
        assert list(ConsistencyChecker(app.core.materializer).find_differences()) == []
    with open_application(tmp_path) as app:
        assert (app.core.materializer.skipped_record_count, app.core.get_problems()) == (0, {})


def test_failed_backfill_survives_restart_and_is_retried(tmp_path, failing_names):
    with open_application(tmp_path) as app:
        ingest(
            app,
            otlp.encode_traces(
                *(otlp.build_chat_span(thread=name) for name in "abcde"), otlp.build_span("poison", thread="c")
            ),
        )
        app.core.pipeline.drain()
        failing_names.add("poison")
        app.core.audit_log.append(
            PricesVersion(text="models: [{model: gpt-4o, input: 100, output: 100}]", version="test")
        )
        expected_costs = dict.fromkeys("abcde", Decimal("0.11"))
        assert read_column_by_thread(app, "threads", "cost_usd") == expected_costs | {"c": Decimal("0.0035")}
        assert (app.core.pipeline.backlog, list(app.core.get_problems())) == (1, ["backfill"])
    with open_application(tmp_path) as app:
        assert (app.core.pipeline.backlog, list(app.core.get_problems())) == (1, ["backfill"])
        app.core.pipeline.drain()
        app.start()
        failing_names.clear()
        wait_until(lambda: not app.core.pipeline.backlog)
        assert read_column_by_thread(app, "threads", "cost_usd") == expected_costs
        assert (app.core.get_problems(), list(ConsistencyChecker(app.core.materializer).find_differences())) == ({}, [])


def test_retries_back_off(tmp_path, failing_names, monkeypatch):
    monkeypatch.setattr(retry_scheduler, "ROUND_BACKOFF", Backoff(1000, 1000))
    failing_names.add("poison")
    with open_application(tmp_path) as app:
        ingest(app, otlp.encode_traces(otlp.build_span("poison", thread="thread")))
        app.core.pipeline.drain()
        failing_names.clear()
        assert app.core.materializer._run_once() > 900
        assert app.core.materializer.skipped_record_count == 1


def test_rebuild_ignores_drop_size_limit(tmp_path, monkeypatch):
    limits = (
        "<max_table_size_to_drop>1</max_table_size_to_drop><max_partition_size_to_drop>1</max_partition_size_to_drop>"
    )
    config = (
        Path(settings.__file__).with_name("engine.xml").read_text().replace("<clickhouse>", f"<clickhouse>{limits}")
    )
    (config_path := tmp_path / "engine.xml").write_text(config)
    get_options, override = settings.build_embedded_options, {"chdb_options": {"config-file": str(config_path)}}
    monkeypatch.setattr(
        "threadledger.storage.clickhouse.client.build_embedded_options",
        lambda directory: get_options(directory) | override,
    )
    with open_application(tmp_path / "data") as app:
        ingest(app, otlp.encode_traces(otlp.build_chat_span(thread="thread")))
        app.core.pipeline.drain()
        with pytest.raises(ClickHouseError, match="code 359"), app.core.client.acquire_connection() as client:
            client.command("TRUNCATE TABLE spans")
        app.core.materializer.rebuild()
        assert read_column_by_thread(app, "threads", "spans") == {"thread": 1}
        backup.truncate_base_tables(app.core.client)
        assert app.core.client.query_frame("SELECT count() FROM records").item() == 0


@pytest.mark.parametrize("restart", [False, True])
def test_interrupted_rebuild_is_finished(tmp_path, monkeypatch, restart):
    def fail_rebuild(app):
        def create_or_raise(table, create_table=app.core.client.create_table, **options):
            if table.name == "threads":
                raise UnavailableError("injected failure")
            create_table(table, **options)

        ingest(app, otlp.encode_traces(otlp.build_chat_span(thread="thread")))
        app.core.pipeline.drain()
        with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="injected"):
            patch.setattr(app.core.client, "create_table", create_or_raise)
            app.core.materializer.rebuild()
        assert app.core.pipeline.backlog > 0

    if restart:
        with open_application(tmp_path) as app:
            fail_rebuild(app)
            monkeypatch.setattr(app.core.pipeline, "drain", lambda: None)
    with open_application(tmp_path) as app:
        if not restart:
            fail_rebuild(app)
        app.start()
        wait_until(lambda: not app.core.pipeline.backlog)
        assert derived_rows.count_rows(app.core.client, "spans", "1") == 1
        assert list(ConsistencyChecker(app.core.materializer).find_differences()) == []
