"""Tests of `threadledger.read_otlp`."""

import gzip
import io
import json
import subprocess
import sys
from decimal import Decimal

import pytest

import threadledger
from tests.support import otlp
from tests.support.server import ROOT
from threadledger.errors import BadInput

TABLES = ["spans", "threads", "events", "checkpoints", "approvals", "findings"]


@pytest.mark.parametrize(
    "name", ["langgraph-double-detached", "openai-sdk-otel-v2-logs", "case-json-forms", "case-rewritten-span"]
)
def test_corpus_totals(corpus, name):
    threads = threadledger.read_otlp(sorted((corpus / name).glob("[0-9]*")), "threads")
    threads_by_id = {row["thread_id"]: row for row in threads.to_dicts()}
    expected = json.loads((corpus / name / "expected.json").read_text())
    for thread_id, expected_thread in expected["threads"].items():
        keys = {"spans", "model_calls", "input_tokens", "cost_usd"} & expected_thread.keys() - {
            *expected.get("unchecked", [])
        }
        assert {key: threads_by_id[thread_id][key] for key in keys} == {
            key: Decimal(expected_thread[key]) for key in keys
        }


def test_span_columns():
    root = otlp.build_agent_span(attrs={"shop.ticket": "T-1"}, start=1_750_000_000 * 10**9)
    call = otlp.build_chat_span(parent=root)
    sources = [gzip.compress(otlp.encode_traces(call)), otlp.encode_traces(root, call)]
    root_row, call_row = threadledger.read_otlp(sources, thread_attributes="shop.ticket").sort("start").to_dicts()
    assert (root_row["start"].isoformat(), root_row["parent_span_id"]) == ("2025-06-15T15:06:40+00:00", None)
    assert (call_row["trace_id"], call_row["parent_span_id"]) == (root.trace_id.hex(), root.span_id.hex())
    assert (call_row["thread_id"], call_row["agent"], call_row["cost_usd"]) == ("T-1", "support", Decimal("0.0035"))
    assert not call_row["resent_differently"]


def test_policy_redaction_and_conflicting_resend(tmp_path):
    (policy := tmp_path / "policy.yaml").write_text("redaction:\r\n  email: redact\r\n", "utf-8-sig")
    span = otlp.build_span("mail ann@example.com")
    duplicate = otlp.build_span("other", trace_id=span.trace_id, span_id=span.span_id)
    spans = threadledger.read_otlp([otlp.encode_traces(span), otlp.encode_traces(duplicate)], policy=policy)
    assert spans["name", "resent_differently"].rows() == [("mail [REDACTED:email]", True)]


@pytest.mark.parametrize("table", TABLES)
def test_empty_input_preserves_schema(table):
    empty_frame = threadledger.read_otlp(b"", table)
    assert (empty_frame.height, empty_frame.schema) == (
        0,
        threadledger.read_otlp(otlp.encode_traces(otlp.build_chat_span()), table).schema,
    )


def test_invalid_input_error_names_source():
    with pytest.raises(BadInput, match="source 2: message 1"):
        threadledger.read_otlp([b"", otlp.encode_traces(otlp.build_chat_span())[:-9]])
    for source, type_name in (({"resourceSpans": []}, "dict"), (io.BytesIO(b"\n\n"), "BytesIO")):
        with pytest.raises(BadInput, match=f"source 1 is a {type_name}; pass bytes or a path"):
            threadledger.read_otlp(source)
    with pytest.raises(BadInput, match="unknown table 'span'"):
        threadledger.read_otlp(b"", "span")
    with pytest.warns(UserWarning, match="1 of its records cannot be stored"):
        assert threadledger.read_otlp(otlp.encode_traces(otlp.build_span(span_id=b""), otlp.build_span())).height == 1


def test_package_import_does_not_load_polars():
    script = "import sys, threadledger; sys.exit('polars' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
