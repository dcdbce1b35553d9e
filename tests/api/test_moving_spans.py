"""A late root moves its trace to another thread while a span of it is being read."""

from functools import partial
from types import SimpleNamespace

import httpx
import pytest

from tests.support import otlp
from threadledger.common.settings import Settings
from threadledger.runtime import server
from threadledger.storage.clickhouse.client import ClickHouseClient


@pytest.fixture(scope="module")
def in_process_server(tmp_path_factory):
    """In this process, so that the root can arrive between two queries of one request."""
    with (
        server.open_data_directory(Settings(data_dir=tmp_path_factory.mktemp("moving"))) as (app, url),
        httpx.Client(base_url=url, timeout=60, trust_env=False) as http,
    ):
        yield app, http


@pytest.mark.parametrize("suffix", ["", "/why"])
@pytest.mark.parametrize("trigger_sql", ["FROM traces", "FROM records"])
def test_span_read_follows_thread_change(in_process_server, monkeypatch, suffix, trigger_sql):
    app, http = in_process_server
    root = otlp.build_agent_span(thread=(thread := f"late {trigger_sql} {suffix}"))
    tool, pending_roots, original_query = otlp.build_tool_span(parent=root), [root], ClickHouseClient.query_arrow

    def send_span(span):
        http.post("/v1/traces", content=otlp.encode_traces(span), headers={"Content-Type": "application/x-protobuf"})
        app.core.pipeline.drain()

    def query_then_send_root(client, sql, *arguments, **options):
        table = original_query(client, sql, *arguments, **options)
        if trigger_sql in sql and pending_roots:
            send_span(pending_roots.pop())
        return table

    send_span(tool)
    monkeypatch.setattr(ClickHouseClient, "query_arrow", query_then_send_root)
    monkeypatch.setattr(
        ClickHouseClient, "submit_query", lambda _, read, *args: SimpleNamespace(result=partial(read, *args))
    )  # defer each concurrent query until its result is requested
    response = http.get(f"/api/v1/traces/{tool.trace_id.hex()}/spans/{tool.span_id.hex()}{suffix}")
    assert (response.status_code, response.json().get("thread_id")) == (200, thread)
