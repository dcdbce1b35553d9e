import json
import random

import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from threadledger.receiver.decoder import decode_request
from threadledger.receiver.encoder import encode_request

REQUESTS = {"traces": ExportTraceServiceRequest, "logs": ExportLogsServiceRequest}
SCALARS = [
    *({"string_value": text} for text in ("", "é\x00會\n", "=1+1")),
    *({"int_value": number} for number in (0, -(2**63), 2**63 - 1)),
    *({"double_value": number} for number in (0.0, 1.0, 0.1, 1e300, float("inf"), float("-inf"), float("nan"))),
    *({"bool_value": flag} for flag in (True, False)),
    *({"bytes_value": data} for data in (b"", b"\xff\xfe\x00")),
    {},
]


def generate_value(rng, depth=0):
    match rng.randrange(6) if depth < 3 else 2:
        case 0:
            return {"array_value": {"values": [generate_value(rng, depth + 1) for _ in range(rng.randrange(3))]}}
        case 1:
            return {"kvlist_value": {"values": generate_key_values(rng, depth + 1)}}
    return rng.choice(SCALARS)


def generate_key_values(rng, depth=0):
    keys = rng.sample(["", "a", "@events", "@@b", "gen_ai.input.messages"], rng.randrange(4))
    return [{"key": key, "value": generate_value(rng, depth)} for key in sorted(keys)]


def generate_attribute_fields(rng):
    return {"attributes": generate_key_values(rng), "dropped_attributes_count": rng.randrange(3)}


def generate_id_fields(rng):
    return {
        "trace_id": rng.randbytes(16),
        "span_id": rng.randbytes(8),
        "flags": rng.randrange(1024),
    } | generate_attribute_fields(rng)


def generate_span(rng):
    return generate_id_fields(rng) | {
        "parent_span_id": rng.choice([b"", rng.randbytes(8)]),
        "trace_state": rng.choice(["", "a=b"]),
        "name": rng.choice(["", "chat"]),
        "kind": rng.randrange(6),
        "start_time_unix_nano": rng.choice([0, 2**64 - 1]),
        "end_time_unix_nano": rng.getrandbits(63),
        "status": rng.choice([None, {"code": 1}, {"code": 2, "message": "no"}]),
        "events": [{"name": "e", "time_unix_nano": rng.getrandbits(64)} | generate_attribute_fields(rng)]
        * rng.randrange(3),
        "links": [generate_id_fields(rng) | {"trace_state": "c=d"}] * rng.randrange(3),
        "dropped_events_count": rng.randrange(2),
        "dropped_links_count": rng.randrange(2),
    }


def generate_log(rng):
    return rng.choice([generate_id_fields, generate_attribute_fields])(rng) | {
        "event_name": rng.choice(["", "gen_ai.choice"]),
        "time_unix_nano": rng.choice([0, rng.getrandbits(63)]),
        "observed_time_unix_nano": rng.getrandbits(63),
        "severity_number": rng.randrange(25),
        "severity_text": rng.choice(["", "INFO"]),
        "body": generate_value(rng) or None,
    }


def generate_request(rng, signal):
    field_suffix, records_field, generate_record = (
        ("spans", "spans", generate_span) if signal == "traces" else ("logs", "log_records", generate_log)
    )
    entity = {"type": "service", "id_keys": ["a"], "description_keys": ["b"], "schema_url": "e"}
    resources = [
        {
            "resource": generate_attribute_fields(rng) | {"entity_refs": [entity]},
            "schema_url": f"r{number}",
            f"scope_{field_suffix}": [
                {
                    "scope": generate_attribute_fields(rng) | {"name": "scope", "version": "1"},
                    "schema_url": "s",
                    records_field: [generate_record(rng) for _ in range(1 + rng.randrange(3))],
                }
            ],
        }
        for number in range(2)
    ]
    return REQUESTS[signal](**{f"resource_{field_suffix}": resources})


@pytest.mark.parametrize("signal", REQUESTS)
@pytest.mark.parametrize("encoding", ["protobuf", "json"])
def test_all_fields_round_trip(signal, encoding):
    for seed in range(40):
        original = generate_request(random.Random(seed), signal)
        body = encode_request(decode_request(original.SerializeToString(), signal).batch.to_records(), signal, encoding)
        if encoding == "json":
            json.loads(body, parse_constant=pytest.fail)
            body = encode_request(decode_request(body, signal, "json").batch.to_records(), signal)
        assert MessageToDict(REQUESTS[signal].FromString(body)) == MessageToDict(original), seed


def test_added_attributes_are_omitted():
    records = decode_request(
        generate_request(random.Random(0), "traces").SerializeToString(), "traces"
    ).batch.to_records()
    expected = encode_request(records, "traces")
    records[0].attributes["@lifted.model"] = "gpt-4o"
    assert encode_request(records, "traces") == expected
