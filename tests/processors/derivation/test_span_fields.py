import json
import random
from decimal import Decimal

import pytest

from tests.support.derived_spans import (
    DEFAULT_MAPPING,
    build_chat_span,
    build_span,
    build_tool_span,
    derive_span,
    derive_spans,
)
from threadledger.processors.derivation import attribute_parts, call_counting, span_fields, thread_assignment
from threadledger.processors.dialects import DIALECTS
from threadledger.processors.dialects.fields import TOKEN_FIELDS
from threadledger.records.batch import Batch
from threadledger.records.packing import Part

DECLARED_COLUMNS = {**span_fields.FIELD_COLUMNS, **thread_assignment.DERIVED_COLUMNS, **call_counting.DERIVED_COLUMNS}


def derive_usage(**counts):
    row = derive_span({f"gen_ai.usage.{key}_tokens": value for key, value in counts.items()})
    return row["input_tokens"], row["output_tokens"]


def build_event(name, attributes):
    return {"name": name, "time": 0, "attributes": attributes}


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"input": 100, "output": 10, "cached": 40, "reasoning": 4, "total": 110}, (100, 10)),
        ({"input": 100, "output": 10, "cached": 400}, (500, 10)),
        ({"input": 100, "output": 10, "cached": 40, "total": 150}, (140, 10)),
        ({"input": 100, "output": 10, "reasoning": 40}, (100, 50)),
        ({"input": 100, "output": 10, "cached": 40, "reasoning": 4, "total": 114}, (100, 14)),
        ({"input": 100, "output": 10, "cached": 40, "reasoning": 4, "total": 154}, (140, 14)),
        ({"input": 0, "prompt": 100, "output": "10"}, (100, 10)),
    ],
)
def test_totals_include_cache_and_reasoning(counts, expected):
    assert derive_usage(**counts) == expected


@pytest.mark.parametrize("invalid_count", [-5, 2**63 - 1, 1e300, float("nan"), float("inf"), "many", [1], True, None])
def test_invalid_count_is_treated_as_missing(invalid_count):
    assert derive_usage(input=invalid_count, output=10) == (0, 10)


@pytest.mark.parametrize(
    ("amount", "currency", "expected"),
    [
        (0.1, "usd", "0.1"),
        ("1e-7", "", "0.0000001"),
        (0.1, "EUR", None),
        (-1, "", None),
        (1e30, "", None),
        ("x", "", None),
    ],
)
def test_reported_cost_must_be_valid_usd(amount, currency, expected):
    row = derive_span({"gen_ai.usage.cost.amount": amount, "gen_ai.usage.cost.currency": currency})
    assert (row["has_reported_cost"], row["reported_cost"]) == (bool(expected), Decimal(expected or 0))


def test_usage_in_span_events_is_counted():
    def build_usage_event(response_id, input_tokens):
        attributes = {
            "gen_ai.response.id": response_id,
            "gen_ai.usage.input_tokens": input_tokens,
            "gen_ai.request.model": "m",
        }
        return build_event("gen_ai.client.inference.operation.details", attributes)

    cumulative = derive_span({"@events": [build_usage_event("a", 5), build_usage_event("a", 9)]})
    assert (cumulative["input_tokens"], cumulative["model"], cumulative["model_calls"]) == (9, "m", 1)
    assert derive_span({"@events": [build_usage_event("a", 5), build_usage_event("b", 9)]})["input_tokens"] == 14
    assert derive_span({"@events": [build_usage_event("a", 9)], "gen_ai.usage.input_tokens": 7})["input_tokens"] == 7


@pytest.mark.parametrize(
    ("attributes", "error", "paused"),
    [
        ({"error.type": "langgraph.errors.GraphInterrupt"}, False, True),
        ({"@status.message": "(Interrupt(value='ok?', id='1'),)"}, False, True),
        (
            {"@events": [build_event("exception", {"exception.type": "pydantic_ai.exceptions.ApprovalRequired"})]},
            False,
            True,
        ),
        ({"error.type": "ParentCommand"}, False, False),
        ({"error.type": "KeyboardInterrupt"}, True, False),
        ({"error.type": "InterruptedError"}, True, False),
        ({"@status.message": "could not store GraphInterrupt(...)"}, True, False),
    ],
)
def test_pause_and_control_flow_are_not_errors(attributes, error, paused):
    row = derive_span(attributes, status=2)
    assert (row["error"], row["paused"]) == (error, paused)


def test_attribute_mapping_overrides_dialects():
    mapping = span_fields.AttributeMapping(("app.ticket",), ("app.customer",))
    standard_attributes = {"gen_ai.conversation.id": "usual", "user.id": "someone"}
    spans = [
        build_span(
            standard_attributes | {"app.ticket": 7, "app.customer": "kim"}, trace=1, resource={"app.ticket": "process"}
        ),
        build_span(standard_attributes, trace=2, resource={"app.ticket": "process", "app.customer": "acme"}),
        build_span(standard_attributes | {"app.ticket": ""}, trace=3),
    ]
    assert derive_spans(spans, mapping)["thread_id", "user"].rows() == [
        ("7", "kim"),
        ("process", "acme"),
        ("usual", "someone"),
    ]
    assert [attribute_parts.get_part(key, mapping) for key in ("app.ticket", "app.customer")] == [
        Part.ENVELOPE,
        Part.PERSONAL,
    ]


@pytest.mark.parametrize(
    ("key", "part"),
    [
        ("app.anything", Part.CONTENT),
        ("langsmith.metadata.note", Part.CONTENT),
        ("threadledger.review.comment", Part.CONTENT),
        ("@fingerprint", Part.CONTENT),
        ("user.email", Part.PERSONAL),
        ("@lifted.user_id", Part.PERSONAL),
        ("ai.telemetry.metadata.userId", Part.PERSONAL),
        ("langsmith.metadata.langgraph_checkpoint_ns", Part.ENVELOPE),
    ],
)
def test_only_declared_keys_are_envelope(key, part):
    assert attribute_parts.get_part(key, DEFAULT_MAPPING) == part


def test_tool_arguments_are_always_json():
    inputs = ["A-1", '{"a": 1}', {"a": 1}, '{"args": [5], "kwargs": {"b": 2}}', '{"a": "cut sho', ""]
    batch = Batch.from_records(
        [
            *(build_tool_span(extra_attributes={"gen_ai.tool.call.arguments": arguments}) for arguments in inputs),
            build_chat_span(extra_attributes={"input.value": "x"}),
        ]
    )
    actual = [arguments and json.loads(arguments) for arguments in span_fields.extract_tool_arguments(batch)]
    assert actual == ["A-1", {"a": 1}, {"a": 1}, {"args": [5], "b": 2}, '{"a": "cut sho', None, None]


@pytest.mark.parametrize("spans", [[], [build_span()], [build_chat_span()]], ids=["none", "bare", "chat"])
def test_columns_are_as_declared(spans):
    schema = derive_spans(spans).schema
    assert {name: schema[name] for name in DECLARED_COLUMNS} == {
        name: column.dtype for name, column in DECLARED_COLUMNS.items()
    }


def test_random_values_keep_columns_valid():
    rng = random.Random(3)
    sources = {extractor.source for dialect in DIALECTS for extractor in dialect.extractors} - {"@events"}
    arguments = {key for dialect in DIALECTS for key in dialect.argument_keys}
    words = ["usage", "id", "input", "output", "total", "generations", "message", "kwargs", "args", "input_tokens"]
    scalars = [None, "", "LLM", "llm", "tool", "chat", "execute_tool", 0, 5, -1, 2**63 - 1, 1e308, 0.5, True, "\0"]

    def generate_value(depth=3):
        if not depth or rng.random() < 0.3:
            return rng.choice(scalars)
        return (
            [generate_value(depth - 1)]
            if rng.random() < 0.3
            else {key: generate_value(depth - 1) for key in rng.sample(words, 4)}
        )

    def generate_attributes():
        field_values = {key: generate_value(1) for key in rng.sample(sorted(span_fields.INPUT_KEYS), 40)}
        return field_values | {
            key: rng.choice([json.dumps(generate_value()), generate_value()])
            for key in rng.sample(sorted(sources | arguments), 12)
        }

    def generate_events():
        keys = ["exception.type", "exception.message", "gen_ai.usage.input_tokens", "gen_ai.response.id", "content"]
        return [
            build_event(name, {key: generate_value(1) for key in keys}) for name in ("exception", "gen_ai.tool.message")
        ]

    scopes = ["gcp.vertex.agent", "agent_framework", "openlit"]
    batch = Batch.from_records(
        build_span(generate_attributes() | {"@events": generate_events()}, scope=rng.choice(scopes)) for _ in range(500)
    )
    spans = derive_spans(batch)
    assert not any(spans[name].has_nulls() for name in DECLARED_COLUMNS)
    assert min(spans[name].min() for name in TOKEN_FIELDS) == 0
    assert (spans["cached_input_tokens"] + spans["cache_write_tokens"] <= spans["input_tokens"]).all()
    assert (spans["reasoning_tokens"] <= spans["output_tokens"]).all()
    assert (
        len([json.loads(arguments_json) for arguments_json in span_fields.extract_tool_arguments(batch).drop_nulls()])
        > 0
    )
