"""Credentials in the output of a coding agent's tools."""

import base64
import json
import random
import re
import textwrap
from dataclasses import replace

import pytest

from tests.processors.redaction.secret_fixtures import generate_random_text
from threadledger.processors.derivation.fingerprint import compute_fingerprint
from threadledger.processors.redaction import RedactionRules, Redactor, classify_records, scrubber
from threadledger.records.batch import Batch
from threadledger.records.record import Record

MARKER = "[REDACTED:credential]"
REDACTOR = Redactor(RedactionRules(), b"key")
redact = REDACTOR.redact_value

LINE_FORMATS = {
    "plain": "{line}",
    "diff added": "+{line}",
    "diff removed": "-{line}",
    "diff context": " {line}",
    "combined diff": "++{line}",
    "combined diff, second parent": " -{line}",
    "cat -n": "{number:6}\t{line}",
    "cat -n of a diff": "{number:6}\t+{line}",
    "grep -n": "{number}:{line}",
    "grep context": "{number}-{line}",
    "rg": "deploy/prod-2/app.conf:{number}:{line}",
    "rg context": "deploy/prod-2/app.conf-{number}-{line}",
    "grep -H": "deploy/app.conf:{line}",
    "arrow": "{number:6}→{line}",
    "git blame": "^3f2a91c (A Developer 2025-01-02 03:04:05 +0100 {number:2}) {line}",
    "docker compose": "web-1  | {line}",
    "docker compose -t": "web-1  | 2025-01-02T03:04:05.123456789Z {line}",
    "timestamp": "[2025-01-02 03:04:05] {line}",
    "quotation": "> {line}",
    "quoted diff": "> +{line}",
    "comment": "# {line}",
    "colored diff": "\x1b[32m+\x1b[m\x1b[32m{line}\x1b[m",
    "colored grep": "\x1b[35m\x1b[Ka.txt\x1b[m\x1b[K\x1b[36m\x1b[K:\x1b[m\x1b[K\x1b[32m{number}\x1b[m:{line}",
    "crlf": "{line}\r",
    "diff with crlf": "+{line}\r",
}
ENCODINGS = {
    "text": lambda text: text,
    "json": lambda text: json.dumps({"stdout": text, "code": 0}),
    "json in json": lambda text: json.dumps([{"content": json.dumps({"stdout": text})}]),
    "repr": lambda text: repr({"stdout": text + "'\"", "code": 0}),
    "repr in json": lambda text: json.dumps([f"Result(stdout={text + '\'"'!r})"]),
    "json in prose": lambda text: f"Tool returned {json.dumps({'stdout': text})} after 2 s",
}


def format_lines(line_format, text):
    lines = f"first line\n{text}\n\nlast line".split("\n")
    return "\n".join(line_format.format(number=number, line=line) for number, line in enumerate(lines, 7))


def encode_base64(text):
    return base64.b64encode(text.encode()).decode()


def generate_body(line_count=12, width=64):
    return textwrap.wrap(
        base64.b64encode(random.Random(width).randbytes(line_count * width * 3 // 4 - 7)).decode(), width
    )


def format_delimiter(boundary, label="RSA PRIVATE KEY"):
    return f"-----{boundary} {label}-----"


SECRET, WORD = "q7" + generate_random_text(16), "swordfish"
TOKEN = "sk-" + "proj-" + generate_random_text(60)
# A template in which VALUE stands for the secret, and the secret.
FILES = {
    "env list": ("env:\n- name: DB_PASSWORD\n  value: VALUE\n- name: PORT\n  value: 5432", SECRET),
    "env list, quoted": ('  - name: "API_KEY"\n    value: "VALUE"', WORD),
    "env json": ('{\n  "name": "DB_PASSWORD",\n  "value": "VALUE"\n}', SECRET),
    "block scalar": ("password: |\n  VALUE\nport: 1", SECRET),
    "dockerfile env": ("FROM a\nENV DB_PASSWORD VALUE\nENV PORT 80", WORD),
    "dockerfile arg": ("ARG NPM_TOKEN=VALUE", SECRET),
    "netrc": ("machine api.example.com login bot password VALUE", WORD),
    "netrc lines": ("machine api.example.com\n\tlogin bot\n\tpassword VALUE", WORD),
    "netrc password line": ("  password VALUE", SECRET),
    "pgpass": ("db.example.com:5432:shop:app:VALUE", WORD),
    "pgpass wildcard": ("*:*:*:app:VALUE", SECRET),
    "npmrc": ("//registry.example.com/:_authToken=VALUE", SECRET),
    "npmrc login": ("_auth = VALUE", encode_base64("user:pass")),
    "env list, two words": ("- name: DB_PASSWORD\n  value: VALUE", "two " + WORD),
    "properties with spaces": ("spring.datasource.password = VALUE", WORD),
    "second option": ("docker login -u bot --password VALUE example.com", WORD),
    "pypirc": ("[pypi]\nusername = bot\npassword = VALUE", WORD),
    "git credentials": ("https://bot:VALUE@example.com", SECRET),
    "git token": ("https://VALUE@example.com", generate_random_text(40, "0123456789abcdef")),
    "aws": (
        "[default]\naws_secret_access_key = VALUE\nregion = eu-west-1",
        generate_random_text(20) + "/" + generate_random_text(19),
    ),
    "docker auth": ('{"auths": {"example.com": {"auth": "VALUE"}}}', encode_base64("user:pass")),
    "kubeconfig": ("users:\n- user:\n    token: VALUE", SECRET),
    "my.cnf": ("[client]\nuser = root\npassword = VALUE", WORD),
    "maven": ("<server>\n  <password>VALUE</password>\n</server>", SECRET),
    "terraform": ('variable "db_password" {\n  type = string\n  default = "VALUE"\n}', WORD),
    "env punctuation": ("DB_PASSWORD=VALUE", "Pa(ss<" + generate_random_text(8)),
    "properties": ("spring.datasource.password=VALUE", SECRET),
    "wp-config": ("define( 'DB_PASSWORD', 'VALUE' );", WORD),
    "redis.conf": ("requirepass VALUE", WORD),
    "grep color": ("\x1b[01;31m\x1b[KDB_PASSWORD\x1b[m\x1b[K=VALUE", SECRET),
    "mysql": ("mysql -h db -u root -pVALUE shop", WORD),
    "curl": ("curl -sS \\\n  -u 'bot:VALUE' https://example.com", "two " + WORD),
    "option": ("tool --password VALUE --verbose", SECRET),
    "docker login": ("docker login -u bot -p VALUE example.com", WORD),
    "sshpass": ("sshpass -p 'VALUE' ssh -p 22 host", SECRET),
    "redis-cli": ("redis-cli -h cache -a VALUE ping", WORD),
    "from-literal": ("kubectl create secret generic app --from-literal=stripe=VALUE -n shop", WORD),
    "aws configure": ("aws configure set aws_secret_access_key VALUE", SECRET),
    "identified by": ("CREATE USER 'a'@'%' IDENTIFIED WITH caching_sha2_password BY 'VALUE';", WORD),
    "sql password": ("alter user app password 'VALUE';", "two " + WORD),
    "secret yaml": (
        "apiVersion: v1\ndata:\n  signing: VALUE\nkind: Secret\nmetadata:\n  name: app",
        encode_base64(WORD),
    ),
    "secret manifest": ("kind: Secret\nstringData:\n  signing: VALUE\n---\nkind: ConfigMap\ndata:\n  mode: fast", WORD),
    "secret list": (
        "items:\n- apiVersion: v1\n  data:\n    mode: fast\n  kind: ConfigMap\n"
        "- apiVersion: v1\n  data:\n    signing: VALUE\n  kind: Secret\nkind: List",
        encode_base64(WORD),
    ),
    "secret json": ('{\n  "data": {\n    "signing": "VALUE"\n  },\n  "kind": "Secret"\n}', encode_base64(WORD)),
    "jsonpath": ("VALUE", encode_base64(f"postgres://app:{SECRET}@db/shop")),
    "jsonpath map": ('{"openai":"VALUE"}', encode_base64(TOKEN)),
    "data uri": ("data:text/plain;base64,VALUE", encode_base64(f"PORT=1\nOPENAI_API_KEY={TOKEN}")),
}


@pytest.mark.parametrize("name", FILES)
def test_only_secret_is_replaced(name):
    template, secret = FILES[name]
    failures = []
    for format_name, line_format in LINE_FORMATS.items():
        for encoding, encode in ENCODINGS.items():
            text = encode(format_lines(line_format, template))
            actual = redact(text.replace("VALUE", secret))
            if actual != text.replace("VALUE", MARKER):
                failures.append((format_name, encoding, actual))
    assert not failures, (len(failures), failures[:2], failures[-1])


BODY = generate_body()
HEADER, FOOTER = format_delimiter("BEGIN"), format_delimiter("END")
PGP = "PGP PRIVATE KEY BLOCK"
PRIVATE_KEYS = {
    "complete": [HEADER, *BODY, FOOTER],
    "no tail": [HEADER, *BODY[:5], BODY[5][:20] + "... [truncated]"],
    "no head": [BODY[4][30:], *BODY[5:], FOOTER],
    "no middle": [HEADER, *BODY[:3], "... [6 lines truncated] ...", *BODY[9:], FOOTER],
    "no delimiters": ["MIIEow" + "IBAAKCAQEA" + BODY[0][16:], *BODY[1:5]],
    "pkcs1": [HEADER, "MIIEow" + "IBAAKCAQEA" + BODY[0][16:], *BODY[1:], FOOTER],
    "encrypted": [HEADER, "Proc-Type: 4,ENCRYPTED", "DEK-Info: AES-128-CBC,0A1B", "", *BODY[:5]],
    "openssh": [format_delimiter("BEGIN", "OPENSSH PRIVATE KEY"), *generate_body(width=70)[:6]],
    "pgp": [format_delimiter("BEGIN", PGP), "Comment: a key", "", *BODY, "=Ab1c", format_delimiter("END", PGP)],
    "pgp, no head": [*BODY[3:], "=Ab1c", format_delimiter("END", PGP)],
    "wrapped base64": textwrap.wrap(encode_base64("\n".join([HEADER, *BODY, FOOTER])), 76),
}


@pytest.mark.parametrize("name", PRIVATE_KEYS)
def test_private_key_is_removed(name):
    lines = PRIVATE_KEYS[name]
    fragments = [run[:12] for line in lines for run in re.findall(r"[A-Za-z0-9+/]{12,}", line)]
    failures = []
    for format_name, line_format in LINE_FORMATS.items():
        for encoding, encode in ENCODINGS.items():
            actual = redact(encode(format_lines(line_format, "\n".join(lines))))
            expected_texts = ["first line", "last line", *re.findall(r"\[.*truncated\]", "\n".join(lines))]
            if any(fragment in actual for fragment in fragments) or not all(
                expected_text in actual for expected_text in expected_texts
            ):
                failures.append((format_name, encoding, actual))
            if encoding in ("json", "json in json", "repr in json"):
                json.loads(actual)
    assert not failures, (len(failures), failures[:2], failures[-1])


def test_long_private_key_in_long_text():
    body = generate_body(400)
    for lines in ([HEADER, *body], [*body, FOOTER]):
        prose = "some words\n" * 2000
        assert redact(prose + "\n".join(lines) + "\n" + prose) == f"{prose}{MARKER}\n{prose}"


@pytest.mark.parametrize(
    "text",
    [
        "\n".join([format_delimiter("BEGIN", "CERTIFICATE"), *BODY, format_delimiter("END", "CERTIFICATE")]),
        f'if line == "{HEADER}":\n    parse_traditional_key(line)\nelif line == "{FOOTER}":',
        "kind: ConfigMap\ndata:\n  mode: fast\n  greeting: " + encode_base64("see https://example.com for a token"),
        "volumes:\n- name: secret\n  secret:\n    secretName: app",
        "- name: DB_PASSWORD\n  valueFrom:\n    secretKeyRef:\n      name: app",
        "ENV DB_PASSWORD $DB_PASSWORD\nARG API_KEY\nENV TOKENIZER bert",
        "docker login --password-stdin; docker run -p 80:80 app; ssh -p 22 host; mkdir -p a/b",
        "The login page asks for the\npassword again\nmachine learning password reset flow",
        "password = given_password\nself.token = token\nMAX_TOKENS=4096",
        "tests/secrets:12:timeout=30000",
    ],
    ids=lambda text: text[:20],
)
def test_ordinary_text_is_unchanged(text):
    texts = [
        encode(format_lines(line_format, text))
        for line_format in LINE_FORMATS.values()
        for encode in ENCODINGS.values()
    ]
    assert [redact(formatted_text) for formatted_text in texts] == texts


def test_secret_json_document():
    def build_list(value):
        config_map = {"apiVersion": "v1", "data": {"mode": "fast"}, "kind": "ConfigMap"}
        return {"items": [config_map, {"apiVersion": "v1", "data": {"a": value}, "kind": "Secret"}, config_map]}

    for encode in (lambda value: value, json.dumps, repr, lambda value: json.dumps([json.dumps(value, indent=4)])):
        assert redact(encode(build_list(encode_base64(WORD)))) == encode(build_list(MARKER))


@pytest.mark.parametrize("padding", range(0, 60, 7))
def test_long_base64_text_keeps_other_digits(padding):
    lines = "some words\n" * 3000
    encoded = encode_base64(f"{lines}{' ' * padding}\nGITHUB_TOKEN=gh{'p'}_{generate_random_text(36)}\n{lines}")
    before, after = redact(encoded).split(MARKER)
    assert encoded.startswith(before) and encoded.endswith(after)
    assert 52 <= len(encoded) - len(before) - len(after) <= 60


def build_span(attributes, trace_id="ab" * 16, tenant=""):
    return Record(trace_id=trace_id, span_id="cd" * 8, name="step", tenant=tenant, attributes=attributes)


def redact_attribute(key, spans):
    return [record.attributes.get(key) for record in REDACTOR.redact(Batch.from_records(spans)).to_records()]


def test_resend_matches_record_stored_under_earlier_rules():
    stored = replace(build_span({"output": f"ENV DB_PASSWORD {SECRET}"}), redaction="2-44136fa355")
    [resent] = REDACTOR.redact(Batch.from_records([stored])).to_records()
    assert resent.attributes["output"] == f"ENV DB_PASSWORD {MARKER}" and resent.redaction != stored.redaction
    assert compute_fingerprint(resent, b"key") == compute_fingerprint(stored, b"key")


def test_attachment_is_searched_only_around_triggers(monkeypatch):
    image = random.Random(1).randbytes(6_000_000)
    searched_lengths = []

    class CountingText(scrubber.NormalizedText):
        def get_text(self, level):
            searched_lengths.append(len(text := super().get_text(level)))
            return text

    monkeypatch.setattr(scrubber, "NormalizedText", CountingText)
    for encoded in (base64.b64encode(image).decode(), base64.encodebytes(image).decode()):
        value = json.dumps([{"type": "blob", "content": encoded}])
        assert redact_attribute("input", [build_span({"input": value})]) == [value]
        assert classify_records(Batch.from_records([build_span({"input": value})]), RedactionRules()).to_list() == [""]
    assert 0 < sum(searched_lengths) < len(image) // 2


@pytest.mark.parametrize("size", [3, 12, 40])
def test_token_split_between_records(size):
    chunks = ["Use ", *textwrap.wrap(TOKEN, size, break_on_hyphens=False), " now"]
    spans = [
        build_span({"chunk": chunk}, trace)
        for token_chunk in chunks
        for chunk, trace in ((token_chunk, "ab" * 16), ("ok", "ef" * 16))
    ]
    actual = redact_attribute("chunk", spans)
    assert actual[::2] == ["Use ", *[MARKER] * (len(chunks) - 2), " now"]
    assert set(actual[1::2]) == {"ok"}


def test_unrelated_records_are_not_joined():
    head, tail = {"chunk": TOKEN[:12]}, {"chunk": TOKEN[12:]}
    for spans in ([build_span(head), build_span(tail, "ef" * 16)], [build_span(head), build_span(tail, tenant="b")]):
        assert redact_attribute("chunk", spans) == [TOKEN[:12], TOKEN[12:]]
    spans = [build_span({"chunk": chunk}) for chunk in (TOKEN, "Done", TOKEN, f"DB_PASSWORD={SECRET}")]
    assert redact_attribute("chunk", spans) == [MARKER, "Done", MARKER, f"DB_PASSWORD={MARKER}"]


@pytest.mark.parametrize(
    "encode",
    [
        json.dumps,
        repr,
        lambda chunks: [{"name": "token", "time": 1, "attributes": {"text": chunk}} for chunk in chunks],
        lambda chunks: "".join(
            f"data: {json.dumps({'id': 'c1', 'delta': {'content': chunk}})}\n\n" for chunk in chunks
        ),
    ],
)
def test_token_split_within_value(encode):
    chunks = ["Use sk", TOKEN[2:9], TOKEN[9:40], TOKEN[40:] + " now"]
    assert redact(encode(chunks)) == encode([f"Use {MARKER}", MARKER, MARKER, f"{MARKER} now"])


def test_private_key_as_array_of_lines():
    assert redact(["a", HEADER + "\n", *(line + "\n" for line in BODY), FOOTER, "b"]) == ["a", *[MARKER] * 14, "b"]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"tool.name": "unlock", "tool.parameters": '{"properties": {"password": {"type": "string"}}}'}, MARKER),
        ({"tool.name": "check_password"}, MARKER),
        ({"tool.name": "unlock", "request": json.dumps({"password": WORD})}, MARKER),
        ({"tool.name": "reset_password"}, WORD),
        ({"tool.name": "set_password", "tool.parameters": '{"user": {"type": "string"}}'}, WORD),
    ],
)
def test_unnamed_tool_argument(attributes, expected):
    assert redact_attribute("input.value", [build_span(attributes | {"input.value": WORD})]) == [expected]


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "unit",
    [
        *(
            "\x1b[m",
            "\\",
            "\\n",
            "1:",
            "a/b-1-",
            "> ",
            "+\n",
            " ",
            "a.",
            "cGFzc3dvcmQ6",
            "QUJD" * 16 + "\n",
            "curl -u a ",
        ),
        *("mysql -p", "[a]\n", "login a ", "kind: Secret\n", "data:\n ", '"data":{', '"sk-a",', HEADER, FOOTER + "\n"),
    ],
)
def test_repetitive_input_is_linear(unit):
    """All detectors run on the repeated `unit`, so a quadratic one exceeds the timeout."""
    files = "\n".join(template.replace("VALUE", secret) for template, secret in FILES.values())
    assert SECRET not in redact(
        f"{files}\n{(unit * (7000 // len(unit)) + 'pwd:' + chr(10)) * 8}{unit * (100_000 // len(unit))}\n{files}"
    )


@pytest.mark.timeout(60)
def test_empty_chunk_before_token():
    assert redact(["", TOKEN, "", TOKEN]) == ["", MARKER, "", MARKER]
