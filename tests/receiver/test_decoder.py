import base64
import json
import math

import pytest
from google.protobuf import json_format
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.support import otlp
from threadledger.errors import BadInput, TooLargeError
from threadledger.receiver import limits
from threadledger.receiver.decoder import decode_request, decode_requests
from threadledger.records import leaf, packing
from threadledger.records.packing import Part

seeded_settings = settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))

texts = st.text(max_size=12) | st.just("x" * 200) | st.just("@events")
scalars = st.one_of(
    st.none(), texts, st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(), st.binary(max_size=6)
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3), max_leaves=5
)
attributes = st.dictionaries(texts, values, max_size=4).map(otlp.build_attributes)
times, counts = st.integers(0, 2**64 - 1), st.integers(0, 2**32 - 1)


def build_id_strategy(size):
    return st.binary(min_size=size, max_size=size).filter(any)


spans = st.builds(
    Span,
    trace_id=build_id_strategy(16),
    span_id=build_id_strategy(8),
    parent_span_id=st.just(b"") | build_id_strategy(8),
    trace_state=texts,
    name=texts,
    kind=st.integers(0, 5),
    flags=counts,
    start_time_unix_nano=times,
    end_time_unix_nano=times,
    attributes=attributes,
    dropped_events_count=st.just(0) | counts,
    status=st.fixed_dictionaries({"code": st.integers(0, 2), "message": texts}),
    events=st.lists(st.builds(Span.Event, name=texts, time_unix_nano=times, attributes=attributes), max_size=2),
    links=st.lists(
        st.builds(Span.Link, trace_id=build_id_strategy(16), span_id=build_id_strategy(8), attributes=attributes),
        max_size=2,
    ),
)


def convert_value(value, is_nested=False):
    """Convert an `AnyValue` to the form that docs/ingest.md specifies."""
    kind = value.WhichOneof("value")
    payload = getattr(value, kind) if kind else None
    if kind == "array_value":
        return [convert_value(element, True) for element in payload.values]
    if kind == "kvlist_value":
        return convert_nested_pairs(payload.values)
    if is_nested and kind == "bytes_value":
        return {"@bytes": base64.b64encode(payload).decode()}
    return (
        {"@double": repr(payload)} if is_nested and kind == "double_value" and not math.isfinite(payload) else payload
    )


def convert_nested_pairs(pairs):
    return {pair.key: convert_value(pair.value, True) for pair in pairs}


def convert_attributes(pairs):
    return {("@" if pair.key.startswith("@") else "") + pair.key: convert_value(pair.value) for pair in pairs}


def format_expected_span(span):
    field_attributes = {
        "@trace_state": span.trace_state,
        "@status.message": span.status.message,
        "@events": [
            {"name": event.name, "time": event.time_unix_nano, "attributes": convert_nested_pairs(event.attributes)}
            for event in span.events
        ],
        "@links": [
            {
                "trace_id": link.trace_id.hex(),
                "span_id": link.span_id.hex(),
                "attributes": convert_nested_pairs(link.attributes),
            }
            for link in span.links
        ],
        "@dropped": {"events": span.dropped_events_count} if span.dropped_events_count else {},
    }
    fields = (span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex(), span.name, span.kind, span.flags)
    attributes = convert_attributes(span.attributes) | {key: value for key, value in field_attributes.items() if value}
    return format_fields(
        *fields, span.start_time_unix_nano, span.end_time_unix_nano, span.status.code, attributes=attributes
    )


def format_fields(*fields, attributes):
    """Format as text, so that NaN equals itself and 1 differs from 1.0 and True."""
    return repr((fields, sorted(attributes.items())))


def format_record(record):
    fields = (record.trace_id, record.span_id, record.parent_span_id, record.name, record.span_kind, record.flags)
    return format_fields(*fields, record.start, record.end, record.status, attributes=record.attributes)


def to_json(body, message=ExportTraceServiceRequest, **options):
    return json_format.MessageToJson(message.FromString(body), **options).encode()


@seeded_settings
@given(
    st.lists(st.lists(spans, max_size=3), min_size=1, max_size=3),
    st.dictionaries(texts, values, min_size=1, max_size=2),
)
def test_decoders_match_official_classes(requests, resource):
    bodies = [otlp.encode_traces(*request_spans, resource=resource) for request_spans in requests]
    expected = [format_expected_span(span) for request_spans in requests for span in request_spans]
    decoded = decode_requests(bodies, "traces", "protobuf")
    assert decoded.request_indices.tolist() == [
        index for index, request_spans in enumerate(requests) for _ in request_spans
    ]
    packed = packing.pack_batch(decoded.batch, lambda key: Part(len(key) % 3), b"seed")
    json_batch = decode_requests([to_json(body) for body in bodies], "traces", "json").batch
    for batch in (decoded.batch, json_batch, packing.unpack_batch(packed)):
        assert [format_record(record) for record in batch.to_records()] == expected
        assert all(
            record.source["resource"] == convert_nested_pairs(otlp.build_attributes(resource))
            for record in batch.to_records()
        )
    assert len(leaf.compute_leaf_hashes(packed)) == len(expected)


@seeded_settings
@given(st.lists(st.tuples(texts, values, st.dictionaries(texts, values, max_size=3)), max_size=3))
def test_log_records_round_trip(log_fields):
    logs = [otlp.build_log(name, attrs, body=body, severity_number=9) for name, body, attrs in log_fields]
    expected = [
        format_fields(
            log.event_name,
            9,
            attributes=convert_attributes(log.attributes)
            | ({} if convert_value(log.body) is None else {"@body": convert_value(log.body)}),
        )
        for log in logs
    ]
    body = otlp.encode_logs(*logs)
    for batch in (
        decode_request(body, "logs").batch,
        decode_request(to_json(body, ExportLogsServiceRequest), "logs", "json").batch,
    ):
        assert [
            format_fields(record.name, record.span_kind, attributes=record.attributes) for record in batch.to_records()
        ] == expected


@seeded_settings
@given(spans, st.data())
def test_corrupt_body_is_decoded_or_refused(span, data):
    for encoding, body in (
        ("protobuf", otlp.encode_traces(span)),
        ("json", to_json(otlp.encode_traces(span), indent=None)),
    ):
        offset = data.draw(st.integers(0, len(body) - 1))
        corrupt_body = body[:offset] + data.draw(st.binary(max_size=3)) + body[offset + data.draw(st.integers(0, 3)) :]
        try:
            decoded = decode_request(corrupt_body, "traces", encoding)
        except BadInput as error:
            assert "not OTLP" in str(error)
        else:
            assert len(decoded.batch.to_records()) == len(decoded.request_indices)


def build_json_request(*spans):
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).encode()


TRACE_ID, SPAN_ID = "0af7651916cd43dd8448eb211c80319c", "00f067aa0ba902b7"


@pytest.mark.parametrize(
    ("trace_id", "span_id"),
    [
        (TRACE_ID.upper(), SPAN_ID.upper()),
        (TRACE_ID.lstrip("0"), SPAN_ID.lstrip("0")),
        ("0x" + TRACE_ID, "0x" + SPAN_ID),
        ("0af76519-16cd-43dd-8448-eb211c80319c", SPAN_ID),
        (base64.b64encode(bytes.fromhex(TRACE_ID)).decode(), base64.b64encode(bytes.fromhex(SPAN_ID)).decode()),
    ],
)
def test_id_formats_are_normalized(trace_id, span_id):
    json_result = decode_request(build_json_request({"traceId": trace_id, "spanId": span_id}), "traces", "json")
    protobuf_result = decode_request(
        otlp.encode_traces(otlp.build_span(trace_id=trace_id.encode(), span_id=span_id.encode())), "traces"
    )
    for decoded in (json_result, protobuf_result):
        assert [(record.trace_id, record.span_id) for record in decoded.batch.to_records()] == [(TRACE_ID, SPAN_ID)]


def test_invalid_utf8_is_replaced():
    body = otlp.encode_traces(otlp.build_span("naXX", {"kXX": "cut XX", "list": ["XX"], "whole": "é"}))
    [record] = decode_request(body.replace(b"XX", "€".encode()[:2]), "traces").batch.to_records()
    assert (record.name, record.attributes) == ("na\ufffd", {"k\ufffd": "cut \ufffd", "list": ["\ufffd"], "whole": "é"})


def test_snake_case_and_bom_are_accepted():
    body = otlp.encode_traces(otlp.build_chat_span(error="no"))
    [expected] = decode_request(body, "traces").batch.to_records()
    for text in (to_json(body, preserving_proto_field_name=True), b"\xef\xbb\xbf" + to_json(body)):
        assert decode_request(text, "traces", "json").batch.to_records() == [expected]


def build_nested_value(levels):
    """Return alternating arrays and maps as JSON and protobuf. The official classes reject this depth."""
    json_value, protobuf_value = {"stringValue": "core"}, encode_field(1, b"core")
    for level in range(levels):
        if level % 2:
            json_value = {"kvlistValue": {"values": [{"key": "k", "value": json_value}]}}
            protobuf_value = encode_field(6, encode_field(1, encode_field(1, b"k") + encode_field(2, protobuf_value)))
        else:
            json_value, protobuf_value = (
                {"arrayValue": {"values": [json_value]}},
                encode_field(5, encode_field(1, protobuf_value)),
            )
    return json_value, protobuf_value


@pytest.mark.parametrize("location", ["attribute", "event", "link", "resource"])
def test_deep_value_refuses_only_its_span(location):
    resources, protobuf_body = [], b""
    for levels in (limits.MAX_NESTING_DEPTH, limits.MAX_NESTING_DEPTH + 1, limits.MAX_NESTING_DEPTH + 2, 1):
        json_value, protobuf_value = build_nested_value(levels)
        attribute_fields, pair = (
            {"attributes": [{"key": "deep", "value": json_value}]},
            encode_field(1, b"deep") + encode_field(2, protobuf_value),
        )
        json_fields, protobuf_fields = {
            "attribute": (attribute_fields, encode_field(9, pair)),
            "event": ({"events": [attribute_fields]}, encode_field(11, encode_field(3, pair))),
            "link": ({"links": [attribute_fields]}, encode_field(13, encode_field(4, pair))),
        }.get(location, ({}, b""))
        spans = [{"traceId": TRACE_ID, "spanId": f"{levels:016x}"} | json_fields]
        resources.append({"resource": None if json_fields else attribute_fields, "scopeSpans": [{"spans": spans}]})
        span = encode_field(1, bytes.fromhex(TRACE_ID)) + encode_field(2, levels.to_bytes(8)) + protobuf_fields
        protobuf_body += encode_field(
            1,
            encode_field(1, b"" if protobuf_fields else encode_field(1, pair)) + encode_field(2, encode_field(2, span)),
        )
    json_result, protobuf_result = (
        decode_request(json.dumps({"resourceSpans": resources}).encode(), "traces", "json"),
        decode_request(protobuf_body, "traces"),
    )
    assert json_result.refusals == protobuf_result.refusals == [{limits.TOO_DEEP: 2}]
    assert json_result.batch.to_records() == protobuf_result.batch.to_records()
    assert [int(record.span_id, 16) for record in protobuf_result.batch.to_records()] == [limits.MAX_NESTING_DEPTH, 1]
    assert len(packing.pack_batch(protobuf_result.batch, lambda _: Part.CONTENT, b"seed")) == 2


def test_nested_size_limit(monkeypatch):
    def build_request(levels):
        value = encode_field(1, b"x" * 10_000)
        for _ in range(levels):
            value = encode_field(5, encode_field(1, value))
        span = (
            encode_field(1, bytes.fromhex(TRACE_ID))
            + encode_field(2, b"12345678")
            + encode_field(9, encode_field(1, b"deep") + encode_field(2, value))
        )
        return encode_field(1, encode_field(2, encode_field(2, span)))

    monkeypatch.setattr(limits, "MAX_NESTED_BYTES", 160_000)
    assert len(decode_request(build_request(15), "traces").batch) == 1
    with pytest.raises(TooLargeError, match="nested too deeply"):
        decode_request(build_request(17), "traces")


def test_cached_sources_are_complete():
    entities = [{"type": "host", "id_keys": ["a", "b"]}, {"schema_url": "u", "description_keys": ["c"]}]

    def build_resource_spans(name):
        resource = {
            "attributes": otlp.build_attributes({"a": [name]}),
            "entity_refs": entities,
            "dropped_attributes_count": 2,
        }
        scope = {
            "name": name,
            "version": "1",
            "attributes": otlp.build_attributes({"b": 1}),
            "dropped_attributes_count": 3,
        }
        scopes = [{"scope": scope, "schema_url": "s", "spans": [otlp.build_span()]}]
        return {"resource": resource, "schema_url": name, "scope_spans": scopes}

    def build_expected_source(name):
        scope = {"name": name, "version": "1", "attributes": {"b": 1}, "schema_url": "s", "dropped": 3}
        return {"resource": {"a": [name]}, "schema_url": name, "dropped": 2, "entities": entities, "scope": scope}

    for names in ("xy", "zyxz"):
        body = ExportTraceServiceRequest(resource_spans=map(build_resource_spans, names)).SerializeToString()
        for decoded in (decode_request(body, "traces"), decode_request(to_json(body), "traces", "json")):
            assert [record.source for record in decoded.batch.to_records()] == [*map(build_expected_source, names)]


def test_duplicate_keys_are_preserved():
    span = otlp.build_span(attrs={"k": "first"})
    span.attributes.extend(otlp.build_attributes({"k": "second"}))
    body = otlp.encode_traces(span)
    for decoded in (decode_request(body, "traces"), decode_request(to_json(body), "traces", "json")):
        assert decoded.batch.values.to_pylist() == ["first", "second"]


def test_source_size_limit_counts_each_scope(monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUEST_BYTES", 50_000)
    scopes = [{"scope": {"name": str(number)}, "spans": [otlp.build_span()]} for number in range(60)]
    resource = {"resource": {"attributes": otlp.build_attributes({"k": "x" * 1000})}, "scope_spans": scopes}
    body = ExportTraceServiceRequest(resource_spans=[resource]).SerializeToString()
    for encoding, encoded_body in (("protobuf", body), ("json", to_json(body))):
        with pytest.raises(TooLargeError, match="larger than"):
            decode_request(encoded_body, "traces", encoding)


def test_repeated_scope_counts_resource_once(monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUEST_BYTES", 50_000)
    scopes = [{"scope": {"name": str(number % 2)}, "spans": [otlp.build_span()]} for number in range(60)]
    resource = {"resource": {"attributes": otlp.build_attributes({"k": "x" * 1000})}, "scope_spans": scopes}
    body = ExportTraceServiceRequest(resource_spans=[resource]).SerializeToString()
    for decoded in (decode_request(body, "traces"), decode_request(to_json(body), "traces", "json")):
        assert [record.source["scope"]["name"] for record in decoded.batch.to_records()] == ["0", "1"] * 30


def encode_field(number, payload):
    size, length = len(payload), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + payload


@pytest.mark.parametrize(
    "build_body",
    [
        pytest.param(lambda: encode_field(1, encode_field(2, b"\x12\x00" * 4_000_000)), id="spans"),
        pytest.param(
            lambda: encode_field(1, encode_field(2, encode_field(2, b"\x4a\x00" * 4_000_000))), id="attributes"
        ),
        pytest.param(
            lambda: encode_field(
                1,
                encode_field(
                    2, encode_field(2, encode_field(9, encode_field(2, encode_field(5, b"\x0a\x00" * 4_000_000))))
                ),
            ),
            id="members",
        ),
        pytest.param(
            lambda: encode_field(1, encode_field(2, encode_field(2, encode_field(11, b"\x1a\x00" * 4_000_000)))),
            id="in an event",
        ),
        pytest.param(
            lambda: encode_field(
                1,
                encode_field(
                    2,
                    encode_field(
                        2,
                        encode_field(
                            9,
                            encode_field(
                                2, encode_field(5, encode_field(1, encode_field(5, b"\x0a\x00" * 999)) * 4000)
                            ),
                        ),
                    ),
                ),
            ),
            id="equal arrays",
        ),
    ],
)
def test_count_limits(build_body):
    with pytest.raises(TooLargeError, match="more than"):
        decode_request(build_body(), "traces")
