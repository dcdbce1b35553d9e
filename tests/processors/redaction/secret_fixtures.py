"""Synthetic secrets. They are assembled at import time, so that no file in the repository contains one."""

import base64
import random
import string

_rng = random.Random(5)
ALNUM = string.ascii_letters + string.digits


def generate_random_text(length, alphabet=ALNUM):
    return "".join(_rng.choices(alphabet, k=length - 1)) + "7"


def generate_card_number(prefix, length=16):
    digits = prefix + generate_random_text(length - len(prefix) - 1, string.digits)
    total = sum(sum(divmod(int(digit) * (2 - index % 2), 10)) for index, digit in enumerate(reversed(digits)))
    return digits + str(-total % 10)


def group_digits(digits, separator=" "):
    return separator.join(digits[offset : offset + 4] for offset in range(0, len(digits), 4))


def _build_pem(kind, body, has_footer=True):
    label = f"{kind}PRIVATE " + "KEY-----"
    return f"-----BEGIN {label}\n{body}\n{generate_random_text(64)}\n" + (f"-----END {label}" if has_footer else "")


def _encode_base64(text):
    return base64.b64encode(text.encode()).decode()


def _embed_secret(template, secret):
    return template.replace("§", secret), secret


# Maps a name to the input text and the part of it that must be redacted.
SECRETS = {
    "openai": _embed_secret("sk-" + "proj-§", generate_random_text(120)),
    "openai, old": _embed_secret("sk" + "-§", generate_random_text(48)),
    "anthropic": _embed_secret("sk-" + "ant-api03-§-AA", generate_random_text(92)),
    "langfuse": _embed_secret("sk-" + "lf-§-1c2d-4e5f-8a9b-0c1d2e3f4a5b", generate_random_text(8, "0123456789abcdef")),
    "stripe": _embed_secret("sk_" + "live_§", generate_random_text(24)),
    "groq": _embed_secret("gsk" + "_§", generate_random_text(52)),
    "hugging face": _embed_secret("hf" + "_§", generate_random_text(34)),
    "langsmith": _embed_secret("lsv2" + "_pt_§_0123456789", generate_random_text(32)),
    "aws id": _embed_secret("AK" + "IA§", generate_random_text(16, string.ascii_uppercase)),
    "aws secret": _embed_secret("aws_secret_access_key = §", generate_random_text(20) + "/" + generate_random_text(19)),
    "google": _embed_secret("AI" + "za§", generate_random_text(35)),
    "google oauth": _embed_secret("ya29" + ".§", generate_random_text(80)),
    "github": _embed_secret("gh" + "p_§", generate_random_text(36)),
    "github fine-grained": _embed_secret("github" + "_pat_§", generate_random_text(82)),
    "gitlab": _embed_secret("gl" + "pat-§", generate_random_text(20)),
    "slack": _embed_secret("xox" + "b-1234567890-1234567890-§", generate_random_text(24)),
    "slack webhook": _embed_secret("https://hooks.slack" + ".com/services/T0000/B0000/§", generate_random_text(24)),
    "sendgrid": _embed_secret("SG" + f".{generate_random_text(22)}.§", generate_random_text(43)),
    "telegram": _embed_secret("https://api.telegram.org/bot123456789" + ":AA§/getMe", generate_random_text(33)),
    "azure storage": _embed_secret(
        "AccountName=shop;AccountKey=§==;EndpointSuffix=core.windows.net", generate_random_text(86)
    ),
    "azure signature": _embed_secret("https://shop.blob.example/a?sv=2024&sig=§%3D", generate_random_text(43)),
    "jwt": _embed_secret(
        "ey" + f"J{generate_random_text(30)}.eyJ{generate_random_text(50)}.§", generate_random_text(43)
    ),
    "private key": _embed_secret(_build_pem("", "§"), generate_random_text(64)),
    "truncated private key": _embed_secret(_build_pem("RSA ", "§", has_footer=False), generate_random_text(64)),
    "url": _embed_secret("postgresql://app:§@db.internal:5432/shop", generate_random_text(12)),
    "url without user": _embed_secret("redis://:§@cache:6379", generate_random_text(12)),
    "url with @ in password": _embed_secret("amqp://app:p@§@broker/", generate_random_text(12)),
    "query": _embed_secret("https://api.example.com/v1?q=shoes&api_key=§&page=2", generate_random_text(16)),
    "environment": _embed_secret("export DB_PASSWORD=§", generate_random_text(14, string.ascii_lowercase)[:-1]),
    "yaml": _embed_secret("db:\n  password: §\n  port: 5432", generate_random_text(12)),
    "python repr": _embed_secret("{'user': 'ann', 'password': 'two words §'}", generate_random_text(10)),
    "json in prose": _embed_secret('Error 400: {"client_secret": "a\\"§"} was refused', generate_random_text(10)),
    "xml": _embed_secret("<login><password>§</password></login>", generate_random_text(10)),
    "option": _embed_secret("mysqldump --password § shop", generate_random_text(10)),
    "curl": _embed_secret("curl -u admin:§ https://example.com", generate_random_text(10)),
    "bearer": _embed_secret("sent Bearer §", generate_random_text(32)),
    "basic": _embed_secret("curl -H 'Authorization: Basic §==' https://example.com", generate_random_text(22)),
    "basic, unlabelled": _embed_secret("sent Basic §", _encode_base64(f"svc:{generate_random_text(13)}")),
    "header pair": _embed_secret("Headers([(b'x-api-key', b'§')])", "a1b" + generate_random_text(29)),
    "url in a url": _embed_secret(
        "/login?next=https%3A%2F%2Fa.example%2F%3Faccess_token%3D§%26page%3D2", generate_random_text(24)
    ),
    "url, encoded twice": _embed_secret("dsn=postgres%253A%252F%252Fapp%253A§%2540db", generate_random_text(12)),
    "json in a query": _embed_secret("q=%7B%22password%22%3A+%22§%22%7D", generate_random_text(10)),
    "form": _embed_secret("user%5Bpassword%5D=§&next=1", generate_random_text(10)),
    "card in a form": _embed_secret("number=§&month=3", group_digits(generate_card_number("4"), "+")),
    "coloured": _embed_secret("\x1b[32mgh" + "p_§\x1b[0m", generate_random_text(36)),
    "private key in base64": _embed_secret(
        "client-key-data: §", _encode_base64(_build_pem("EC ", generate_random_text(64)))
    ),
    "kubernetes": _embed_secret("- name: DB_PASSWORD\n  value: §", generate_random_text(12)),
    "xml setting": _embed_secret('<add key="ApiKey" value="§"/>', generate_random_text(12)),
    "provider's variable": _embed_secret("AZURE_OPENAI_KEY=§", generate_random_text(32)),
    "sql": _embed_secret("CREATE USER app WITH PASSWORD '§';", generate_random_text(12)),
    "mysql": _embed_secret("mysql -u root -p§ shop", generate_random_text(12)),
    "go dsn": _embed_secret("root:§@tcp(db:3306)/shop", generate_random_text(12)),
    "cookie": _embed_secret("Cookie: theme=dark; sid=§", generate_random_text(20)),
    "sentence": _embed_secret("my password is §.", generate_random_text(10)),
    "card, spaced": _embed_secret("§", group_digits(generate_card_number("4"))),
    "card, dashed": _embed_secret("§", group_digits(generate_card_number("55"), "-")),
    "card, then its code": _embed_secret("§ 123", group_digits(generate_card_number("4"))),
    "card after its word": _embed_secret("my card number is §", generate_card_number("4")),
    "card before its word": _embed_secret("§ is the Amex", generate_card_number("37", 15)),
}
