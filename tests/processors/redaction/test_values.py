import base64
import json
import random
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.processors.redaction.secret_fixtures import SECRETS, generate_card_number, generate_random_text, group_digits
from threadledger.processors.redaction import RedactionRules, Redactor, was_redacted

MARKER = "[REDACTED:credential]"
redact = Redactor(RedactionRules(), b"key").redact_value
seeded_settings = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def build_redact_function(**rules):
    return Redactor(RedactionRules(**rules), b"key").redact_value


# How other languages' encoders write the same JSON.
ENCODERS = [
    json.dumps,
    lambda value: json.dumps(value, ensure_ascii=False, indent=2),
    lambda value: json.dumps(value, separators=(",", ":")).replace("/", "\\/"),
    lambda value: json.dumps(value).replace("=", "\\u003d").replace("&", "\\u0026").replace("<", "\\u003c"),
]


@pytest.mark.parametrize("name", SECRETS)
def test_secret_in_text_and_nested_json(name):
    original, secret = SECRETS[name]
    for text in (original, f"Über\n{original}\nthe rest"):
        redacted = redact(text)
        assert secret not in redacted and was_redacted(redacted)
        assert redact(redacted) == redacted
        for encode in ENCODERS:
            nested = redact(encode([{"n": 1.50, "content": encode({"result": text, "é": None})}]))
            assert json.loads(json.loads(nested)[0]["content"]) == {"result": redacted, "é": None}
    assert redacted.startswith("Über\n") and "rest" in redacted


@pytest.mark.parametrize(
    "key",
    [
        *("password", "db.password", "userPassword", "PGPASSWORD", "passwd", "client_secret", "secret", "api_key"),
        *("apiKey", "X-API-Key", "OPENAI_API_KEY", "SecretAccessKey", "access_token", "refreshToken", "private_key"),
        *("Authorization", "proxy-authorization", "http.request.header.authorization.0", "cookie", "Set-Cookie"),
    ],
)
def test_value_of_sensitive_key_is_redacted(key):
    assert redact({key: "a=1", "list": [{key: ["b=2", "c=3"]}]}) == {key: MARKER, "list": [{key: [MARKER, MARKER]}]}
    assert redact([{"name": key, "value": "a=1"}]) == [{"name": key, "value": MARKER}]
    assert redact([[key, "a1b" * 8]]) == [[key, MARKER]]


def test_numbers_and_objects_need_sensitive_key():
    number = generate_card_number("4")
    assert redact({"password": 123456, "card_number": int(number), "cvv": "123", "order": int(number)}) == {
        "password": MARKER,
        "card_number": "[REDACTED:payment_card]",
        "cvv": "[REDACTED:payment_card]",
        "order": int(number),
    }
    assert redact({"cookies": {"sid": "a1"}, "after": "a1"}) == {"cookies": {"sid": MARKER}, "after": "a1"}
    assert redact({"token": generate_random_text(32)}) == {"token": MARKER}
    assert number not in str(redact({"number": number, "brand": "visa"}))
    assert number not in str(redact({"creditCard": {"holder": "A. Holder " * 10, "number": number}}))


@pytest.mark.parametrize(
    "value",
    [
        {
            "crew_key": generate_random_text(32),
            "task_key": generate_random_text(32),
            "key": generate_random_text(32),
            "next_page_token": generate_random_text(32),
        },
        {"max_tokens": 100, "input_tokens": "12", "time_to_first_token": "0.31", "token_count": 5},
        {"token": "Hello", "logprob": -0.1, "eos_token": "<|endoftext|>"},
        {"password": {"type": "string", "description": "The user's password", "minLength": 8}},
        {"api_key": {"lc": 1, "type": "secret", "id": ["OPENAI_API_KEY"]}},
        {"password": "", "api_key": None, "secret": False, "access_token": "${TOKEN}", "passwd": "********"},
        {"authorization": "approved by manager", "cookie": "chocolate chip", "credentials": "include"},
        {"reset_password": 3, "PWD": "/home/app", "password_policy": "12 characters"},
        {"payment": "card", "order_id": generate_card_number("4"), "card_id": generate_card_number("4")},
        f"order {generate_card_number('4')} was paid by card",
        f"ticket {generate_card_number('4')}, took 0.{generate_card_number('4')} s",
        f"discard {generate_card_number('4')}",
        "card 4111 1111 1111 1112",
        f"1000 2000 {group_digits(generate_card_number('4'))}",
        "Forgot your password? The password is wrong. Password: required. Keep the secret: tell nobody.",
        "The bearer of this token is entitled to one cookie: oatmeal.",
        'password = input("Enter password: ")\nconnect(password=password, token=self.token, secret=given)',
        'api_key = os.environ["OPENAI_API_KEY"]\ntoken = get_token()\nif password == other: pass',
        "def login(user: str, password: str, api_key: str | None = None) -> Token:",
        'headers = {"Authorization": f"Bearer {token}"}  # OPENAI_API_KEY=your-api-key',
        "postgresql://app:${PASSWORD}@db/shop http://localhost:8080/@ann ssh://git@example.com:22/a",
        "task-management-and-risk-assessment-2025 sk-learn-compatible-estimator-classes",
        'if pem.startswith("-----BEGIN PRIVATE ' + 'KEY-----"): load(pem)',
        "docker run -u 1000:1000 image",
        "docker run --name mysql -p3306:3306 mysql; mysql -u root -p shop",
        "Basic Authentication, basic JavaScript and Basic OAuth2Client usage",
        "/find?q=the+password%3A+reset+it&next=%2F%3Fpage_token%3Da1b2c3d4e5f6g7%26to%3Dmailto%3Aann%40a.example",
        ["token", "billing_address_line_2"],
        {"prior_authorization": "PA-2024-0091", "boarding_pass": "LH400-23A-0091X", "token": "0x" + "a0B8" * 10},
    ],
    ids=lambda value: str(value)[:24],
)
def test_ordinary_value_is_unchanged(value):
    assert redact(value) == value
    assert redact(json.dumps([json.dumps(value)])) == json.dumps([json.dumps(value)])


def test_ids_hashes_and_images_are_unchanged():
    rng = random.Random(1)
    image = rng.randbytes(1_500_000)
    values = [base64.b64encode(image).decode(), base64.urlsafe_b64encode(image).decode(), image]
    for _ in range(1000):
        values += [str(uuid.UUID(int=rng.getrandbits(128))), rng.randbytes(32).hex(), repr(rng.random() * 1000)]
        values += [str(rng.randrange(4 * 10**15, 6 * 10**15)), f"2025-01-02T03:04:05.{rng.randrange(10**6)}+01:00"]
    redact_strictly = build_redact_function(email="redact", phone="redact", ip_address="redact", iban="redact")
    assert [value for value in values if redact_strictly(value) != value] == []


def test_json_formatting_is_preserved():
    original = '{ "a" : 1.50,\n "b":NaN, "c": "\\u00e9\\ud83d", "password" : "x\\"y", "a": 1e400 }'
    assert redact(original) == original.replace('x\\"y', MARKER)


def test_truncated_json_leaks_no_password():
    secret = generate_random_text(12)
    text = json.dumps({"input": json.dumps({"user": "é", "password": secret + "é", "n": 1.5, "ok": True})})
    for end in range(len(text) + 1):
        assert secret[:4] not in redact(text[:end])


def test_escaped_secret_is_redacted():
    original, secret = SECRETS["github"]
    escaped = "".join(f"\\u{ord(character):04x}" for character in original)
    assert json.loads(redact(f'{{"a": "{escaped}", "p\\u0061ssword": "x1"}}')) == {"a": MARKER, "password": MARKER}
    assert secret not in redact("[" * 5000 + json.dumps(original) + "]" * 5000)
    for _ in range(15):
        original = json.dumps([original])
    assert secret not in redact(original)


JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.text()
    | st.sampled_from(['"', "\\", "password", "pwd=", "card", "{"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.just("password"), inner) | inner.map(json.dumps),
    max_leaves=12,
)


@seeded_settings
@given(JSON_VALUES, JSON_VALUES, st.sampled_from(sorted(SECRETS)), st.sampled_from(ENCODERS[:2]), st.integers(0, 3))
def test_redacted_json_remains_valid(before, after, name, encode, depth):
    value, secret = SECRETS[name]
    for _ in range(depth + 1):
        value = encode([before, {"text": value}, after])
    redacted = redact(value)
    assert secret not in redacted
    for _ in range(depth + 1):
        _, middle, _ = json.loads(redacted)
        redacted = middle["text"]
    assert was_redacted(redacted)


@pytest.mark.parametrize(
    ("name", "value", "masked"),
    [
        ("email", "ann.lee+shop@mail.example.com", "a***@mail.example.com"),
        ("email", "josé@exämple.de", "j***@exämple.de"),
        ("phone", "+44 20 7946 0958", "+** ** **** 0958"),
        ("phone", "+14155550132", "+*******0132"),
        ("phone", "(415) 555-0132", "(***) ***-0132"),
        ("ip_address", "203.0.113.42", "203.0.*.*"),
        ("ip_address", "2001:db8::8a2e:370:7334", "2001:db8:*"),
        ("ip_address", "2001:db8:1:2:3:4:5:6", "2001:db8:*"),
        ("iban", "DE89 3704 0044 0532 0130 00", "**** **** **** **** ***0 00"),
        ("iban", "GB82WEST12345698765432", "******************5432"),
    ],
)
def test_pii_actions(name, value, masked):
    text = json.dumps({"note": f"Use\n{value}."})
    assert redact(text) == text
    assert json.loads(build_redact_function(**{name: "redact"})(text)) == {"note": f"Use\n[REDACTED:{name}]."}
    assert json.loads(build_redact_function(**{name: "mask"})(text)) == {"note": f"Use\n{masked}."}
    assert was_redacted(masked) and not was_redacted(text)


def test_pii_false_positives():
    redact_strictly = build_redact_function(email="redact", phone="redact", ip_address="redact", iban="redact")
    text = (
        "logo@2x.png git@github.com:a/b.git react@18.2.0 @app.route Chrome/120.0.0.0 version 1.2.3.4 127.0.0.1 "
        "1.3.6.1.4.1 999.1.1.1 12:30:45 aa:bb:cc:dd:ee:ff std::abs a[100::2] +12.3456789 2025-01-02 "
        "978-3-16-148410-0 DE89370400440532013001 my phone broke on 2025-01-02"
    )
    assert redact_strictly(text) == text
    assert redact_strictly({"phone": "020 7946 0958", "app_version": "10.2.3.4"}) == {
        "phone": "[REDACTED:phone]",
        "app_version": "10.2.3.4",
    }


def test_pseudonym_depends_on_value_and_key():
    pseudonymize = build_redact_function(email="hash")
    pseudonymize_with_other_key = Redactor(RedactionRules(email="hash"), b"other").redact_value
    assert pseudonymize("to ann@example.com") == "to " + pseudonymize("ann@example.com")
    assert (
        len(
            {
                pseudonymize("ann@example.com"),
                pseudonymize("bob@example.com"),
                pseudonymize_with_other_key("ann@example.com"),
            }
        )
        == 3
    )


@pytest.mark.parametrize(
    ("pattern", "value"),
    [(r"\bEMP-\d{6}\b", "EMP-123456"), (r"(?m)^Akte Ä\d+$", "Akte Ä77"), (r'case\s+"\w+"', 'case\t"x"')],
)
def test_user_pattern_matches_through_escapes(pattern, value):
    redact_custom = build_redact_function(patterns=[{"name": "own", "pattern": pattern, "action": "redact"}])
    assert redact_custom(json.dumps([json.dumps([f"a\n{value}\nb"])])) == json.dumps(
        [json.dumps(["a\n[REDACTED:own]\nb"])]
    )


def test_secret_keys_and_allow_list():
    redact_custom = build_redact_function(secret_keys=["door.code"], email="redact", allow=[r".*@example\.com"])
    assert redact_custom({"doorCode": "4711", "note": "DOOR_CODE=4711 ann@example.com bob@example.org"}) == {
        "doorCode": MARKER,
        "note": f"DOOR_CODE={MARKER} ann@example.com [REDACTED:email]",
    }


PATHOLOGICAL_FRAGMENTS = [
    *(
        "token=",
        "password='",
        'password=\\"',
        "sk-",
        "eyJaaaaaaaaa-",
        "://a:",
        "\\",
        "a@a.",
        "1.",
        "4111 ",
        "[",
        '"a",',
    ),
    *("-----BEGIN PRIVATE " + "KEY-----", "card 4", "Bearer ", " ", "a", "+1 ", "abc:", "cookie: a; ", "--", "pwd:a."),
    *("%25", "key%3D", "a+", "mysql ", "a:", "token','a1"),
]


@pytest.mark.timeout(60)
@pytest.mark.parametrize("fragment", PATHOLOGICAL_FRAGMENTS)
def test_pathological_input_is_linear(fragment):
    """The input triggers every detector, so a quadratic one exceeds the timeout."""
    redact_strictly = build_redact_function(email="redact", phone="redact", ip_address="redact", iban="redact")
    all_triggers = (
        " ".join(original for original, _ in SECRETS.values()) + " a@b.cc +14155550132 phone 1 1.2.3.4 fe80::1"
    )
    redacted = redact_strictly(f"password: {fragment * (100_000 // len(fragment))}\n{all_triggers}")
    assert SECRETS["github"][1] not in redacted


def test_only_sensitive_option_value_is_redacted():
    arguments = ["psql", "--no-password", "--verbose", "--password", "swordfish", "shop", "password", "email"]
    assert redact(arguments) == [MARKER if argument == "swordfish" else argument for argument in arguments]
