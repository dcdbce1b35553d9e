import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import polars as pl
import pyarrow as pa
import pytest
from pydantic import ValidationError

from tests.processors.redaction.secret_fixtures import SECRETS, generate_card_number, generate_random_text
from tests.support.derived_spans import RECORDINGS, derive_spans, load_recording
from threadledger.processors.derivation import attribute_parts
from threadledger.processors.derivation.fingerprint import compute_fingerprint
from threadledger.processors.derivation.span_fields import AttributeMapping
from threadledger.processors.redaction import RedactionRules, Redactor, classify_records
from threadledger.receiver.decoder import decode_request
from threadledger.records.batch import Batch
from threadledger.records.packing import Part
from threadledger.records.record import Record

KEY = b"key"
DEFAULT_RULES = RedactionRules()
MARKER = "[REDACTED:credential]"
TOKEN = SECRETS["github"][0]


def build_span(attributes=None, **fields):
    return Record(**{"trace_id": "ab" * 16, "span_id": "cd" * 8, "name": "step"} | fields, attributes=attributes or {})


def redact_records(*records, mapping=None, **rules):
    return Redactor(RedactionRules(**rules), KEY, mapping).redact(Batch.from_records(records))


def serialize_batch(batch):
    sink = pa.BufferOutputStream()
    for table in (batch.rows, batch.attrs):
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.fixture(scope="module")
def corpus_batch(corpus):
    files = [(path, *path.name.split(".")[1:]) for path in sorted(corpus.glob("*/[0-9]*"))]
    encodings = {"pb": "protobuf", "json": "json"}
    return Batch.concat(
        [decode_request(path.read_bytes(), signal, encodings[extension]).batch for path, signal, extension in files]
    )


SPAN_BUILDERS_BY_LOCATION = {
    "attribute": lambda text: build_span({"note": text}),
    "key": lambda text: build_span({text: 1}),
    "nested key": lambda text: build_span({"map": {text: 1}}),
    "array in a map": lambda text: build_span({"map": {"list": [1, [text]]}}),
    "json in a string in a map": lambda text: build_span({"map": {"text": json.dumps({"inner": text})}}),
    "bytes": lambda text: build_span({"raw": text.encode()}),
    "nested bytes": lambda text: build_span({"list": [text.encode()]}),
    "event": lambda text: build_span({"@events": [{"name": "exception", "time": 1, "attributes": {"message": text}}]}),
    "body": lambda text: build_span({"@body": text}),
    "status": lambda text: build_span({"@status.message": text}),
    "name": lambda text: build_span(name=text),
    "resource": lambda text: build_span(source={"resource": {"process.command_line": text}}),
    "scope": lambda text: build_span(source={"scope": {"name": text}}),
}


@pytest.mark.parametrize("location", SPAN_BUILDERS_BY_LOCATION)
def test_secrets_are_redacted_in_all_locations(location):
    adjacent_span = build_span({"a": "x", "n": 5, "z": "y"})
    records = [
        record
        for original, _ in SECRETS.values()
        for record in (adjacent_span, SPAN_BUILDERS_BY_LOCATION[location](original))
    ]
    batch = redact_records(*records)
    redacted = batch.to_records()
    stored_text = serialize_batch(batch).decode("latin-1") + repr(redacted)
    assert [name for name, (_, secret) in SECRETS.items() if secret in stored_text] == []
    assert all(record == replace(adjacent_span, redaction=DEFAULT_RULES.version) for record in redacted[::2])
    for name, original, record in zip(
        SECRETS, Batch.from_records(records[1::2]).to_records(), redacted[1::2], strict=True
    ):
        assert record.attributes["@redacted"] == ["payment_card" if name.startswith("card") else "credential"]
        assert record.attributes["@fingerprint"] == compute_fingerprint(original, KEY)


def test_flattened_sensitive_keys():
    original = {
        "http.request.header.authorization": ["Basic YTpi"],
        "metadata.headers.x-api-key.0": "abc",
        "db.password": 123456,
        "tls.private_key": b"\xff\x00\x01",
        "payment.card.number": generate_card_number("4"),
        "packet": b"\xff\x00" + TOKEN.encode() + b"\x00",
    }
    retained = {
        "crew_key": generate_random_text(32),
        "gen_ai.usage.input_tokens": 120,
        "gen_ai.server.time_to_first_token": 0.2,
    }
    [record] = redact_records(build_span(original | retained)).to_records()
    assert [record.attributes[key] for key in original] == [
        *([MARKER], MARKER, MARKER, MARKER.encode(), "[REDACTED:payment_card]"),
        b"\xff\x00" + MARKER.encode() + b"\x00",
    ]
    assert retained.items() <= record.attributes.items()


def test_matches_do_not_span_attributes():
    batch = redact_records(build_span({"a": TOKEN[:10], "b": TOKEN[10:], "c": "password=", "d": "hunter2"}))
    assert "@redacted" not in batch.keys


def test_corpus_has_no_false_positives(corpus_batch):
    redacted = Redactor(DEFAULT_RULES, KEY).redact(corpus_batch)
    assert len(corpus_batch) > 1000
    assert redacted.attrs.equals(corpus_batch.attrs)
    assert redacted.rows.drop_columns("redaction").equals(corpus_batch.rows.drop_columns("redaction"))


def test_empty_batch():
    assert len(redact_records(keep_content=False)) == len(classify_records(Batch.from_records([]), DEFAULT_RULES)) == 0


@pytest.mark.parametrize("action", ["redact", "mask", "hash", "block"])
def test_redacted_thread_ids_remain_distinct(action):
    def build_spans(address):
        return [
            build_span({"gen_ai.conversation.id": address}),
            build_span({"metadata": json.dumps({"thread_id": address}), "openinference.span.kind": "CHAIN"}),
            build_span({"ticket.owner": address}),
        ]

    records = [*build_spans("ann@example.com"), *build_spans("amy@example.com"), *build_spans("Ann@example.com")]
    batch = attribute_parts.add_lifted_attributes(
        redact_records(*records, email=action, mapping=AttributeMapping(thread_attributes=("ticket.owner",)))
    )
    threads = batch.get_text("gen_ai.conversation.id", "@lifted.thread_id", "ticket.owner").to_list()
    assert [threads.index(thread) for thread in threads] == [0, 0, 0, 3, 3, 3, 6, 6, 6]
    assert b"example.com" not in serialize_batch(batch)


def test_redacted_keys_remain_distinct():
    [record] = redact_records(build_span({"ann@example.com": 1, "bob@example.com": 2}), email="redact").to_records()
    assert [value for key, value in record.attributes.items() if key.startswith("[email-")] == [1, 2]


def test_broad_pattern_preserves_usage_and_model():
    usage = {
        "gen_ai.request.model": "gpt-4o-2024-08-06",
        "gen_ai.usage.input_tokens": "1200",
        "gen_ai.usage.output_tokens": 3400,
        "langsmith.metadata.usage_metadata": '{"input_tokens": 1200}',
    }
    pattern = {"name": "pin", "pattern": r"^\d{4}$|\d{4}-", "action": "redact"}
    [record] = redact_records(
        build_span(usage | {"note": "1200"}), patterns=[pattern], secret_keys=["tokens"]
    ).to_records()
    assert usage.items() <= record.attributes.items()
    assert record.attributes["note"] == "[REDACTED:pin]"


def test_dropping_content_preserves_other_fields(corpus_batch):
    rules = RedactionRules(keep_content=False)
    redacted = Redactor(rules, KEY).redact(corpus_batch)
    for original, record in zip(
        attribute_parts.add_lifted_attributes(corpus_batch).to_records(),
        attribute_parts.add_lifted_attributes(redacted).to_records(),
        strict=True,
    ):
        retained = {
            key: value
            for key, value in original.attributes.items()
            if attribute_parts.get_part(key, AttributeMapping()) != Part.CONTENT
            or (isinstance(value, int | float) and key != "@body")
        }
        assert {
            key: record.attributes[key] for key in record.attributes.keys() - {"@redacted", "@fingerprint"}
        } == retained
        assert compute_fingerprint(record, KEY) == compute_fingerprint(original, KEY)
    assert classify_records(redacted, rules).to_list() == classify_records(corpus_batch, DEFAULT_RULES).to_list()


def test_block_affects_only_matching_record():
    usage = {"gen_ai.usage.input_tokens": 7}
    first = build_span(usage | {"input.value": "from ann@example.com", "output.value": "hello"})
    blocked, other = redact_records(first, build_span(usage | {"input.value": "hello"}), email="block").to_records()
    assert blocked.attributes == usage | {
        "@redacted": ["content", "email"],
        "@fingerprint": compute_fingerprint(first, KEY),
    }
    assert other.attributes == usage | {"input.value": "hello"}


def test_classes_include_redacted_data():
    rules = {"patterns": [{"name": "staff", "pattern": r"\bEMP-\d+"}], "phone": "mask", "iban": "ignore"}
    batch = redact_records(
        build_span({"a": "nothing", "service.version": "10.2.3.4"}),
        build_span({"a": json.dumps(["x\nann@example.com", TOKEN]), "b": "from 203.0.113.9"}),
        build_span({"a": "+44 20 7946 0958, GB82WEST12345698765432"}),
        build_span({"a": "x", "b": "EMP-12"}, name="mail bob@example.com"),
        **rules,
    )
    expected = ["", "credential,email,ip_address", "phone", "email,staff"]
    assert classify_records(batch, RedactionRules(**rules)).to_list() == expected


@pytest.mark.parametrize("prefix", ["\f", "\b", "\n"])
def test_context_keyword_after_json_escape(prefix):
    record = build_span({"note": json.dumps([f"end of page{prefix}phone 020 7946 0958"])})
    assert classify_records(Batch.from_records([record]), DEFAULT_RULES).to_list() == ["phone"]


def test_classification_matches_redaction():
    rng = random.Random(3)
    fragments = [
        *("ann@example.com", "josé@example.com", "+1 415 555 0132", "phone 020 7946 0958", "203.0.113.9", "fe80::1"),
        *("NO9386011117947", "EMP-123", "1.2.3", "a@b", "2025", "Grüße " * 30, "lorem ipsum dolor " * 9, "\n", '"'),
        *("hotel 020 7946 0958", "\nTel. 020 7946 0958", "homePhone=02079460958"),
    ]
    texts = [", ".join(rng.choices(fragments, k=rng.randint(1, 4))) for _ in range(600)]
    records = [rng.choice(list(SPAN_BUILDERS_BY_LOCATION.values()))(text) for text in texts]
    pattern = {"name": "staff", "pattern": r"\bEMP-\d+\b"}
    redact_actions = dict.fromkeys(("email", "phone", "ip_address", "iban"), "redact")
    redacted = redact_records(*records, **redact_actions, patterns=[pattern | {"action": "redact"}]).to_records()
    expected = [",".join(record.attributes.get("@redacted", [])) for record in redacted]
    rules = RedactionRules(patterns=[pattern])
    with ThreadPoolExecutor(4) as pool:
        groups = pool.map(
            lambda start: classify_records(Batch.from_records(records[start : start + 7]), rules), range(0, 600, 7)
        )
    assert [classes for group in groups for classes in group] == expected
    assert classify_records(Batch.from_records(records), rules).to_list() == expected
    assert len(set(expected)) > 15


def test_fingerprint_depends_only_on_input():
    attributes = {"a": f"{TOKEN} ann@example.com", "b": {"x": 1, "y": 2}, "c": 1}
    original = build_span(attributes)
    resent = build_span({"c": 1, "b": {"y": 2, "x": 1}, "a": attributes["a"], "@lifted.user": "u"}, received=9, seq=4)
    equivalent_records = [
        original,
        resent,
        *redact_records(original).to_records(),
        *redact_records(original, email="hash", keep_content=False).to_records(),
    ]
    assert len({compute_fingerprint(record, KEY) for record in equivalent_records}) == 1

    distinct_records = [
        build_span(attributes | {"c": value}) for value in (1, 1.0, True, "1", b"1", None, float("nan"))
    ]
    distinct_records += [
        replace(original, end=1),
        replace(original, source={"resource": {"a": 1}}),
        replace(original, tenant="other"),
    ]
    distinct_records += redact_records(build_span(attributes | {"a": f"{TOKEN}x ann@example.com"})).to_records()
    assert (
        len(
            {
                compute_fingerprint(original, b"other"),
                *(compute_fingerprint(record, KEY) for record in distinct_records),
            }
        )
        == len(distinct_records) + 1
    )


def test_version_depends_only_on_rules():
    assert RedactionRules(email="classify").version == DEFAULT_RULES.version != RedactionRules(email="mask").version


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"patterns": [{"name": "a", "pattern": r"(a)\1"}]}, "backreferences"),
        ({"patterns": [{"name": "a", "pattern": "a*"}]}, "empty text"),
        ({"patterns": [{"name": "email", "pattern": "a"}]}, "already in use"),
        ({"credential": "classify"}, "redact"),
        ({"secret_keys": ["_"]}, "letter"),
        ({"emails": "mask"}, "emails"),
    ],
)
def test_invalid_rules_error_names_cause(rules, cause):
    with pytest.raises(ValidationError, match=cause):
        RedactionRules(**rules)


def test_random_input_preserves_structure():
    rng = random.Random(7)
    fragments = [
        *'""\\{}[],:= \n\'é😀@\0',
        *(
            "\\u00",
            "\\ud83d",
            "\\u0022",
            '"password":',
            '"value":',
            '"@bytes":',
            '"--token"',
            '"card":',
            "12345",
            "YQ==",
        ),
        *(
            TOKEN,
            generate_card_number("4"),
            "ann@example.com",
            "phone ",
            "fe80::1",
            "cookie: ",
            "EMP-1",
            "null",
            "://a:",
        ),
    ]
    rules = {"email": "mask", "phone": "hash", "ip_address": "mask", "payment_card": "mask"}
    rules["patterns"] = [{"name": "any", "pattern": r"EMP-\d|\b[a-z]{4,8}\b", "action": "mask"}]
    records = []
    for _ in range(1500):
        text = rng.choice(["", "[", '{"', '["']) + "".join(rng.choices(fragments, k=rng.randint(1, 9)))
        records.append(rng.choice(list(SPAN_BUILDERS_BY_LOCATION.values()))(text))
    for batch in (redact_records(*records), redact_records(*records, **rules)):
        assert len(classify_records(batch, DEFAULT_RULES)) == len(records)
        for original, redacted in zip(records, batch.to_records(), strict=True):
            retained = [value for key, value in redacted.attributes.items() if key not in ("@redacted", "@fingerprint")]
            assert list(map(type, retained)) == list(map(type, original.attributes.values()))
            assert redacted.source.keys() == original.source.keys()


@pytest.mark.parametrize(
    "rules",
    [
        {"keep_content": False},
        {"email": "block", "phone": "redact", "ip_address": "mask"},
        {"patterns": [{"name": "digits", "pattern": r"\d{3,}", "action": "redact"}]},
    ],
)
def test_strict_rules_preserve_corpus_counts(rules):
    def compute_counts(batch):
        spans = derive_spans(batch).with_row_index()
        thread_group = pl.col("index").min().over("thread_id")
        tokens = pl.col("^.*_tokens$").exclude("^own_.*$")
        return spans.select(thread_group, "model", "model_calls", "tool_calls", "error", "paused", tokens).rows()

    redactor = Redactor(RedactionRules(**rules), KEY)
    original = Batch.concat([load_recording(name)[0] for name in RECORDINGS if not name.startswith("case-")])
    redacted = redactor.redact(original)
    assert "@redacted" in redacted.keys
    assert compute_counts(redacted) == compute_counts(original)
