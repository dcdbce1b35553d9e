"""Recorded sender traffic, compared with the totals that the mock model and the tools logged."""

import json
import random
from collections import Counter

import polars as pl
import pytest

from tests.support.derived_spans import DEFAULT_MAPPING, RECORDINGS, derive_spans, extract_fields, load_recording
from threadledger.processors.derivation import attribute_parts, span_fields
from threadledger.processors.dialects.fields import TOKEN_FIELDS
from threadledger.records.batch import Batch
from threadledger.records.packing import pack_batch, unpack_batch

FRAMEWORK_RECORDINGS = [name for name in RECORDINGS if not name.startswith("case-")]
SORT_COLUMNS = ("trace_id", "span_id")


@pytest.fixture(scope="module")
def corpus_batch():
    return Batch.concat([load_recording(name)[0] for name in RECORDINGS])


@pytest.fixture(scope="module")
def corpus_spans(corpus_batch):
    return derive_spans(corpus_batch)


@pytest.mark.parametrize("name", RECORDINGS)
def test_thread_totals_in_one_corpus_batch(corpus_spans, name):
    expected = load_recording(name)[1]
    for thread_id, expected_totals in expected["threads"].items():
        spans = corpus_spans.filter(thread_id=thread_id)
        actual_totals = {key: spans[key].sum() for key in (*TOKEN_FIELDS, "model_calls")}
        actual_totals |= {"spans": len(spans), "errors": spans["error"].sum()}
        actual_totals["tool_calls"] = Counter(spans.filter(operation="execute_tool")["tool"])
        checked_keys = (expected_totals.keys() & actual_totals.keys()) - set(expected.get("unchecked", ()))
        assert {key: actual_totals[key] for key in checked_keys} == {key: expected_totals[key] for key in checked_keys}


def test_no_usage_outside_expected_threads(corpus_spans):
    expected_thread_ids = [thread_id for name in RECORDINGS for thread_id in load_recording(name)[1]["threads"]]
    other_spans = corpus_spans.filter(~pl.col("thread_id").is_in(expected_thread_ids))
    assert not other_spans["counted"].any()
    assert other_spans["tool_calls"].sum() == 0


@pytest.mark.parametrize("name", FRAMEWORK_RECORDINGS)
def test_shuffled_recording_derives_same_rows(corpus_spans, name):
    records = load_recording(name)[0].to_records()
    random.Random(name).shuffle(records)
    spans = derive_spans(records).sort(SORT_COLUMNS)
    assert spans.equals(corpus_spans.join(spans[SORT_COLUMNS], on=SORT_COLUMNS, how="semi").sort(SORT_COLUMNS))


@pytest.mark.parametrize("name", FRAMEWORK_RECORDINGS)
def test_usage_is_attributed_to_response_model(name):
    batch, expected = load_recording(name)
    counted = derive_spans(batch).filter("counted")
    for thread_id, expected_totals in expected["threads"].items():
        by_model = counted.filter(thread_id=thread_id).group_by("model").agg(pl.col("input_tokens").sum())
        assert dict(by_model.rows()) == {
            model: usage["input_tokens"] for model, usage in expected_totals["by_model"].items()
        }


def test_detached_duplicate_links_to_counted_span():
    spans = derive_spans(load_recording("langgraph-double-detached")[0])
    detached = spans.filter(name="ChatCompletion")
    counted_spans = spans.filter("counted").with_columns(pl.col("trace_id").bin.encode("hex"))
    assert len(counted_spans) == len(detached) == 19
    assert set(detached["thread_source"]) == {"call"}
    assert set(detached["thread_id", "counted_in_trace", "counted_in"].rows()) == set(
        counted_spans["thread_id", "trace_id", "span_id"].rows()
    )


def test_erasure_changes_only_user_field(corpus_batch):
    lifted = attribute_parts.add_lifted_attributes(corpus_batch)
    packed = pack_batch(lifted, lambda key: attribute_parts.get_part(key, DEFAULT_MAPPING), b"seed")
    erased = extract_fields(
        attribute_parts.add_lifted_attributes(unpack_batch(packed.drop_columns(["content", "personal"])))
    )
    original = extract_fields(lifted)
    assert erased.drop("own_user").equals(original.drop("own_user"))
    assert set(original["own_user"]) == {"", "customer"}
    assert set(erased["own_user"]) == {""}


def test_envelopes_exclude_content_and_users(corpus_batch):
    packed = pack_batch(
        attribute_parts.add_lifted_attributes(corpus_batch),
        lambda key: attribute_parts.get_part(key, DEFAULT_MAPPING),
        b"seed",
    )
    envelopes, contents = (b"".join(packed[part].to_pylist()) for part in ("envelope", "content"))
    for fragment in (b"ORD-", b"TKT-", b"You h", b"example.com", b"timed out", b"is down", b"customer", b"delivered"):
        assert fragment in contents
        assert fragment not in envelopes


def test_lifting_is_idempotent(corpus_batch):
    lifted = attribute_parts.add_lifted_attributes(corpus_batch)
    assert len(lifted.attrs) > len(corpus_batch.attrs)
    assert attribute_parts.add_lifted_attributes(lifted).attrs.equals(lifted.attrs)


@pytest.mark.parametrize("name", [name for name in FRAMEWORK_RECORDINGS if name.startswith("langgraph")])
def test_langgraph_interrupt_is_a_pause(name):
    spans = derive_spans(load_recording(name)[0])
    assert spans["paused"].any()
    assert set(spans.filter("error")["error_type"]) == {"ConnectionError", "TimeoutError"}


# These recordings have no tool spans, or none with arguments.
WITHOUT_ARGUMENTS = ("openai-sdk", "openlit-openai", "google-adk-2", "mcp-sdk")


@pytest.mark.parametrize("name", [name for name in FRAMEWORK_RECORDINGS if not name.startswith(WITHOUT_ARGUMENTS)])
def test_tool_arguments_are_unwrapped(name):
    batch = load_recording(name)[0]
    spans = derive_spans(batch).with_columns(span_fields.extract_tool_arguments(batch))
    refunds = spans.filter(tool="issue_refund", tool_calls=1)["arguments"]
    assert {tuple(sorted(json.loads(arguments))) for arguments in refunds} == {("amount", "order_id")}
    assert spans.filter(pl.col("model_calls") == 1)["arguments"].is_null().all()
