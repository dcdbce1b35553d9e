"""Credentials in argument lists, name-value pairs, decorated lines and key fragments."""

import base64
import json
import random
import textwrap

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from threadledger.processors.redaction import RedactionRules, Redactor

MARKER = "[REDACTED:credential]"
SECRET = "Zq7mK2" + "xw9RtB4nLp"
redact = Redactor(RedactionRules(), b"key").redact_value

ENCODINGS = (str, lambda text: json.dumps([json.dumps({"stdout": text})]), lambda text: repr({"stdout": text}))
ARGUMENT_LISTS = [
    ["mysql", "-uroot", "-pVALUE", "shop"],
    ["/usr/bin/curl", "-u", "bob:VALUE", "example.com"],
    ["sshpass", "-p", "VALUE", "ssh", "-p", "22", "host"],
    ["docker", "login", "-u", "bot", "-p", "VALUE"],
    ["tool", "--password", "VALUE"],
    ["kubectl", "create", "secret", "generic", "db", "--from-literal=url=VALUE"],
    {"command": "redis-cli", "args": ["-a", "VALUE"]},
    [{"value": "1", "name": "PORT"}, {"value": "VALUE", "name": "DB_PASSWORD"}],
]
TEMPLATES = {
    "value before name": "env:\n- name: PORT\n  value: 1\n- value: VALUE\n  name: DB_PASSWORD\n",
    "name before value": "- name: PORT\n  value: 1\n- name: DB_PASSWORD\n  value: VALUE\n",
    "xml property": "<name>db.password</name>\n<value>VALUE</value>\n",
    "terraform block": '  name  = "DB_PASSWORD"\n  value = "VALUE"\n',
    "yaml arguments": "command:\n  - redis-server\n  - --requirepass\n  - VALUE\n",
    "block scalar": "db:\n  password: |\n    VALUE\n  port: 1\n",
    "secret": "apiVersion: v1\ndata:\n  signing: VALUE\nkind: Secret\n",
    "stdin": "echo VALUE | docker login -u bot --password-stdin\n",
    "getenv default": "os.getenv('DB_PASSWORD', 'VALUE')\n",
    "basic auth": "get(url, auth=('bob', 'VALUE'))\n",
    "table": "| DB_PASSWORD | VALUE |\n",
    "repeated spaces": "redis-cli  -a  VALUE\n",
}
LINE_FORMATS = ("{}", "{}$", "{}^M$", "^3f2a91c 1) {}", "HEAD:a/b.yml:3:{}", "[INFO] {}", "E       {}", "{{+{}+}}")
ORDINARY_TEXTS = [
    "Use the --password option to log in, or pass --token instead of it. Then --password prompts for it.",
    '["mkdir", "-p", "a/b"], ["mysql", "-p", "shop"], ["docker", "run", "-p", "80:80", "mysql"]',
    '["tool", "--password", "${PASSWORD}"], ["mysql", "postgres", "sqlite"]',
    "- name: PORT\n  value: 8080\n- name: DB_PASSWORD\n  valueFrom: {}\n",
    "os.getenv('DB_PASSWORD', '')\n| DB_PASSWORD | The password of the database |\n",
    'echo "$TOKEN" | docker login --password-stdin',
]


@pytest.mark.parametrize("value", ARGUMENT_LISTS, ids=str)
@pytest.mark.parametrize("secret", [SECRET, "sword fish;1"])
def test_argument_list(value, secret):
    for text in (json.dumps(value), json.dumps(value, indent=2), f"Command {value!r} failed"):
        for encode in ENCODINGS:
            assert redact(encode(text.replace("VALUE", secret))) == encode(text.replace("VALUE", MARKER))


@pytest.mark.parametrize("name", TEMPLATES)
def test_decorated_lines(name):
    for line_format in LINE_FORMATS:
        text = "".join(line_format.format(line) + "\n" for line in TEMPLATES[name].splitlines())
        for encode in ENCODINGS:
            assert redact(encode(text.replace("VALUE", SECRET))) == encode(text.replace("VALUE", MARKER))


def test_word_between_arguments():
    assert redact("tool --password swordfish db") == f"tool --password {MARKER} db"


@pytest.mark.parametrize("text", [f"db:5432:shop:app:{SECRET}\n", f"mysql -u root -p{SECRET} shop\n"])
def test_base64_without_sensitive_key(text):
    assert redact(base64.b64encode(text.encode()).decode()) == MARKER


def test_side_by_side_diff():
    text = "- name: DB_PASSWORD\t\t\t      <\n  value: {}\t\t      <\n"
    assert redact(text.format(SECRET)) == text.format(MARKER)


def test_openssl_hex_dump():
    text = "priv:\n    {}\npub:\n    0a:1b:2c:3d:4e:5f:60:71:82:93\n"
    assert redact(text.format("12:34:56:78:9a:bc:de:f0:12:\n    34:56")) == text.format(MARKER)


@pytest.mark.parametrize("text", ORDINARY_TEXTS)
def test_ordinary_text_is_unchanged(text):
    for encode in ENCODINGS:
        assert redact(encode(text)) == encode(text)


@pytest.mark.parametrize("key_format", ["PKCS8", "TraditionalOpenSSL", "OpenSSH"])
def test_middle_lines_of_rsa_key(key_format):
    key, pem = rsa.generate_private_key(65537, 2048), serialization.Encoding.PEM
    private = key.private_bytes(pem, getattr(serialization.PrivateFormat, key_format), serialization.NoEncryption())
    assert redact("\n".join(private.decode().splitlines()[4:-3])) == MARKER
    public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    image = textwrap.fill(base64.b64encode(random.Random(1).randbytes(3000)).decode(), 64)
    for text in ("\n".join(public.decode().splitlines()[1:-1]), image):
        assert redact(text) == text


@pytest.mark.timeout(60)
def test_long_line_is_linear():
    text = ("- value: " * 200 + "name: DB_PASSWORD ") * 500
    assert redact(text) == text


def test_json_stays_valid():
    rng = random.Random(1)
    fragments = ["mysql", "-p", "--password", "curl", "-u", "a:b", "value", "name", "DB_PASSWORD", SECRET]
    fragments += ["'", '"', "\\", ", ", "', '", "[", "\n", "é", "$", " ", *TEMPLATES.values()]

    def generate_value(depth):
        if depth == 0 or rng.random() < 0.3:
            return "".join(rng.choices(fragments, k=rng.choice([1, 1, 1, 2, 5])))
        values = [generate_value(depth - 1) for _ in range(rng.randint(1, 4))]
        return values if rng.random() < 0.6 else dict(zip(["value", "name", "args", "x"], values, strict=False))

    for _ in range(1000):
        value = [generate_value(3)]
        assert len(json.loads(redact(json.dumps(value)))) == 1
