"""Credentials that are identified by their format: provider tokens, JWTs and passwords in URLs."""

import re
from collections.abc import Iterator

from threadledger.processors.redaction.commands import has_value
from threadledger.processors.redaction.detector import Detector, build_start_boundary, compile_finder
from threadledger.processors.redaction.rules import CREDENTIAL
from threadledger.processors.redaction.sensitive_keys import is_encoded_login, is_opaque

_ALNUM, _URL_SAFE, _HEX, _BASE64 = "[A-Za-z0-9]", r"[\w-]", "[0-9a-f]", "[A-Za-z0-9+/=]"

# Prefix and body. Bodies have no upper bound, because issuers lengthen their tokens.
_TOKENS = {
    "OpenAI, Anthropic, OpenRouter, DeepSeek, LiteLLM, Langfuse": ("sk-", _URL_SAFE + "{20,}"),
    "Stripe, Clerk": ("[sr]k_(?:live|test|prod)_", _ALNUM + "{10,}"),
    "Groq, ElevenLabs": ("g?sk_", _ALNUM + "{40,}"),
    "Webhook signing": ("whsec_", _BASE64 + "{24,}"),
    "Hugging Face, Replicate": ("(?:hf|api_org|r8)_", _ALNUM + "{30,}"),
    "xAI, Perplexity": ("(?:xai|pplx)-", _ALNUM + "{40,}"),
    "NVIDIA": ("nvapi-", _URL_SAFE + "{40,}"),
    "Tavily": ("tvly-(?:dev-|prod-)?", _ALNUM + "{24,}"),
    "LangSmith": ("lsv2_(?:pt|sk)_", r"\w{30,}"),
    "Pinecone": ("pcsk_", r"\w{40,}"),
    "Logfire": (r"pylf_v\d_", r"\w{30,}"),
    "AWS access key": ("(?:AKIA|ASIA|ABIA|ACCA)", "[A-Z0-9]{16}(?![A-Za-z0-9])"),
    "AWS Bedrock": ("(?:ABSKQmVkcm9j|bedrock-api-key-)", _BASE64 + "{28,}"),
    "Google API key": ("AIza", _URL_SAFE + "{30,}"),
    "Google OAuth": (r"(?:ya29\.|GOCSPX-)", r"[\w.-]{20,}[\w-]"),
    "Alibaba": ("LTAI", _ALNUM + "{16,20}(?![A-Za-z0-9+/])"),
    "DigitalOcean": ("do[opr]_v1_", _HEX + "{60,}"),
    "Databricks": ("dapi", _HEX + r"{32,}(?:-\d)?"),
    "Heroku": ("HRKU-", _URL_SAFE + "{36,}"),
    "Vault": (r"hv[sb]\.", _URL_SAFE + "{24,}"),
    "Doppler": (r"dp\.(?:pt|st|sa|ct)\.", r"[\w.-]{39,}\w"),
    "1Password, Sentry": ("(?:ops_eyJ|sntry[su]_)", r"[\w+/=]{60,}"),
    "age": ("AGE-SECRET-KEY-1", "[A-Z0-9]{50,}"),
    "GitHub": ("gh[pousr]_", _ALNUM + "{30,}"),
    "GitHub fine-grained": ("github_pat_", r"\w{36,}"),
    "GitLab": ("gl(?:pat|dt|rt|ptt|cbt|oas|agent)-", r"[\w-]{20,}(?:\.\w{2,}){0,2}"),
    "npm, Linear, Notion, RubyGems": ("(?:npm|lin_api|ntn|rubygems)_", _ALNUM + "{36,}"),
    "PyPI": ("pypi-AgE", _URL_SAFE + "{40,}"),
    "Docker Hub": ("dckr_[po]at_", _URL_SAFE + "{24,}"),
    "Atlassian": ("ATATT3", r"[\w=-]{40,}"),
    "Grafana": ("gl(?:sa|c)_", r"[\w+/=]{32,}"),
    "Postman": ("PMAK-", _URL_SAFE + "{50,}"),
    "Supabase, PlanetScale": ("(?:sbp|sb_secret|pscale_(?:tkn|pw|oauth))_", _URL_SAFE + "{30,}"),
    "Slack": (r"(?:xox[abeoprs]|xapp)-", r"[A-Za-z0-9-]{10,}"),
    "SendGrid": (r"SG\.", r"[\w-]{16,32}\.[\w-]{16,}"),
    "Brevo": ("xkeysib-", _URL_SAFE + "{60,}"),
    "Shopify": ("shp(?:at|ca|pa|ss)_", _ALNUM + "{32,}"),
    "Square": ("sq0(?:atp|csp)-", _URL_SAFE + "{22,}"),
}
TOKEN_PREFIXES = tuple(prefix for prefix, _ in _TOKENS.values())
JWT, JWT_TRIGGER = r"eyJ[\w-]{8,}+\.[\w-]{8,}+(?:\.[\w-]++){0,3}", r"eyJ[\w-]{8,}\."
ANY_TOKEN = "|".join(prefix + body for prefix, body in _TOKENS.values())
_ENCODED_DATA = re.compile(r"(?=.*[A-Z])(?=.*[0-9])[\w+/-]{64}", re.ASCII)
_NON_IDENTIFIER = re.compile(r"[A-Za-z0-9]{16}|^(?=.*[A-Z])(?=.*[0-9])|[0-9a-f]{8}-[0-9a-f]{4}-|^sk-(?:ant|proj)-")


def _build_trigger(prefix: str, body: str) -> str:
    """Build a trigger for `prefix` and the start of `body`, in which JSON may have escaped a slash."""
    return prefix + (_ALNUM + "{10}" if body.startswith(_ALNUM) else r"[\w+/\\=.-]{10}")


TOKEN_TRIGGERS = tuple(_build_trigger(prefix, body) for prefix, body in _TOKENS.values())

_CHOICE = re.compile(r"(?:\(\?:([^()]*)\)|\[(\w+)\]|(\w)(?=\?))(\?)?")


def expand_prefix(pattern: str) -> Iterator[str]:
    """Yield the literals with which a match of `pattern`, one of `TOKEN_PREFIXES`, can start."""
    choice = _CHOICE.search(pattern)
    if not choice:
        yield pattern.partition(r"\d")[0].replace("\\", "")
        return
    options = choice[1].split("|") if choice[1] else list(choice[2] or choice[3])
    for option in [*options, ""] if choice[4] else options:
        yield from expand_prefix(pattern[: choice.start()] + option + pattern[choice.end() :])


def is_token(match: re.Match[str], *, is_value_start: bool = False) -> bool:
    if not is_value_start and _ENCODED_DATA.fullmatch(match.string, max(0, match.start() - 64), match.start()):
        return False  # a large image contains every prefix by chance
    if _is_wrapped_base64(match):
        return False
    return not match[0].startswith("sk-") or bool(_NON_IDENTIFIER.search(match[0]))


_BASE64_LINE = re.compile(r"[A-Za-z0-9+/]{60,76}")


def _is_wrapped_base64(match: re.Match[str]) -> bool:
    """Return whether `match` is in a base64 line that has the same length as the preceding line."""
    preceding_lines = match.string[max(0, match.start() - 160) : match.start()].splitlines(keepends=True)
    line_start = match.start() - (
        len(preceding_lines.pop()) if preceding_lines and preceding_lines[-1][-1] != "\n" else 0
    )
    line = _BASE64_LINE.match(match.string, line_start)
    previous = preceding_lines[-1].rstrip() if preceding_lines else ""
    return bool(
        line and line.end() >= match.end() and len(previous) == len(line[0]) and _BASE64_LINE.fullmatch(previous)
    )


_SLASH = r"\\*/"
_URL_PASSWORD = (
    r"""://[^\s/:"\[]{0,256}+:(?!\d{1,5}[/?#,;'])"""
    r"""(?:([^\s"\\<>/]+)|([^\s"\\<>@]{1,128}))@(?=[\w\[$/{])"""
)

DETECTORS = (
    Detector(
        CREDENTIAL,
        TOKEN_TRIGGERS,
        compile_finder(f"{build_start_boundary('A-Za-z0-9')}(?:{ANY_TOKEN})", is_token),
    ),
    Detector(CREDENTIAL, (JWT_TRIGGER,), compile_finder(build_start_boundary(r"A-Za-z0-9_\-") + JWT)),
    Detector(  # a token as the user name of a URL, as in .git-credentials
        CREDENTIAL,
        (rf"https?:{_SLASH}{_SLASH}[A-Za-z0-9]{{32}}",),
        compile_finder(r"https?://([A-Za-z0-9]{40,}+)(?::x-oauth-basic|:)?@", lambda match: is_opaque(match[1])),
    ),
    Detector(CREDENTIAL, (rf""":{_SLASH}{_SLASH}[^\s/:"]*:[^\s@"]+@""",), compile_finder(_URL_PASSWORD, has_value)),
    Detector(
        CREDENTIAL,
        (r"(?i)bearer(?: |%20)+[\w.~+/\\-]{12}",),
        compile_finder(r"(?i:bearer)(?: |%20)++([\w.~+/-]{11,}[\w~+/-]=*)", lambda match: is_opaque(match[1])),
    ),
    Detector(
        CREDENTIAL,
        (r"hooks\.slack\.com", rf"discord(?:app)?\.com{_SLASH}api", r"[?&;]sig=", r"\d:AA[\w-]{8}", r"\dQ~[\w.~-]{8}"),
        compile_finder(
            r"hooks\.slack\.com/(?:services|workflows|triggers)/([\w/]{24,})"
            r"|discord(?:app)?\.com/api/webhooks/\d{1,24}/([\w-]{40,})"
            r"|[?&;]sig=([\w%+/=-]{30,})"  # Azure shared access signature
            r"|(?<!\d)(\d{8,10}:AA[\w-]{30,})"  # Telegram bot
            r"|(?<![\w.~-])([\w.~-]{3}\dQ~[\w.~-]{30,})"  # Microsoft Entra client secret
        ),
    ),
    Detector(
        CREDENTIAL,
        (r"(?:[Bb]asic|BASIC) [A-Za-z0-9][a-z]{0,6}[A-Z0-9]",),  # excludes ordinary words
        compile_finder(r"(?i:basic) ([A-Za-z0-9+/]{8,}+={0,2})", lambda match: is_encoded_login(match[1])),
    ),
    Detector(  # the DSN of Go's MySQL driver
        CREDENTIAL, (r"@tcp\(",), compile_finder(r"""\w:(?<!\[REDACTED:)([^\s"':@]{1,128}+)@tcp\(""", has_value)
    ),
)
