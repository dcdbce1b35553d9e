"""Recorded traffic with mutated attribute values is materialized, readable and verifiable."""

import copy
import json
import os
import random
from datetime import UTC, datetime
from urllib.parse import quote

from threadledger.demo import schedule
from threadledger.receiver.decoder import decode_request
from threadledger.receiver.encoder import encode_requests

EDGE_CASE_VALUES = [
    None,
    "",
    " ",
    "null",
    "[]",
    "{}",
    "[[]]",
    "[null]",
    '{"a"',
    "\0",
    "é" * 300,
    -1,
    0,
    2**63 - 1,
    1e308,
    -0.5,
]
EDGE_CASE_VALUES += [
    float("nan"),
    "NaN",
    "1e999",
    "9" * 40,
    True,
    b"\xff",
    [],
    {},
    [None],
    [[]],
    [{}],
    {"": {}},
    ["a", 1],
]


def mutate_value(value, rng):
    """Replace `value`, or a value nested in it (also in JSON text), with one of `EDGE_CASE_VALUES`."""
    if isinstance(value, str) and value[:1] in ("[", "{") and rng.random() < 0.8:
        try:
            return json.dumps(mutate_value(json.loads(value), rng), default=repr)
        except ValueError:
            pass
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutate_value(value[key], rng)
        return value
    return copy.deepcopy(rng.choice(EDGE_CASE_VALUES))


def mutate_records(records, rng):
    for record in records:
        attribute_maps = [record.attributes, *(event["attributes"] for event in record.attributes.get("@events", []))]
        for _ in range(rng.choice([0, 1, 1, 3])):
            attributes = rng.choice(attribute_maps)
            if keys := [key for key in attributes if key == "@body" or not key.startswith("@")]:
                key = rng.choice(keys)
                attributes[key] = mutate_value(attributes[key], rng)
        if rng.random() < 0.05:
            setattr(record, rng.choice(["start", "end"]), rng.choice([0, 1, 2**63 - 1, 2**64 - 1]))
        if rng.random() < 0.03:
            record.parent_span_id = rng.choice(records).span_id
        yield record


def test_mutated_records_are_derived_and_readable(server, corpus):
    rng = random.Random(int(os.environ.get("SEED", 1)))
    records = [
        record for _, script, _ in schedule.generate_incidents(0, datetime.now(UTC)) for record in script.records
    ]
    for path in sorted(corpus.glob("*/[0-9]*")):
        _, signal, encoding = path.name.split(".")
        records += decode_request(
            path.read_bytes(), signal, {"pb": "protobuf"}.get(encoding, encoding)
        ).batch.to_records()
    for signal, body in encode_requests(mutate_records(records, rng)):
        server.send(body, signal)
    server.wait_for_backlog()

    threads = server.get("threads", limit=1000)["items"]
    paths = [f"/api/v1/{path}" for path in ("usage?group_by=day", "findings", "approvals", "evaluations", "spans")]
    for thread in rng.sample(threads, 30):
        thread_path = f"/api/v1/threads/{quote(thread['thread_id'], safe='')}"
        paths += [
            f"{thread_path}/{suffix}" for suffix in ("transcript", "checkpoints") if thread["thread_id"].strip(".")
        ]
    for span in rng.sample(server.get("spans", limit=5000)["items"], 25):
        paths += [
            f"/api/v1/traces/{span['trace_id']}/spans/{span['span_id']}{suffix}" for suffix in ("", "/why", "/context")
        ]
    failed_paths = [path for path in paths if server.http.get(path).status_code >= 500]
    assert not failed_paths, server.log.read_text()[-6000:]
    verification = server.run_command("verify")
    assert verification.returncode == 0, verification.stdout + verification.stderr
