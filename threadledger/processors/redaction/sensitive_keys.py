"""Classify a value by the name of its attribute, JSON member or variable."""

import base64
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from threadledger.processors.redaction.detector import ContextKeywords
from threadledger.processors.redaction.rules import CREDENTIAL, PAYMENT_CARD
from threadledger.records.record import BYTES_KEY

MAX_KEY_LENGTH = 96

_KEY_KINDS = (
    "api|access|secret|private|signing|encryption|master|account|subscription|license|auth|client|app"
    "|openai|anthropic|azure|stripe|service_role"
)
# The suffixes of all keys that can indicate a secret, as they appear in text.
SENSITIVE_KEY_SUFFIXES = (
    "passwords?|passwd|passphrase|passcode|[_.-]pass|pwd|secrets?|token|authorization|auth|cookies?|credentials?"
    f"|(?:{_KEY_KINDS})[_. -]?keys?|secret_key_base|secretstring|key-data"
    "|(?:amz|goog)[_-]signature|cvv2?|cvc2?|security[_ -]?code"
)

_PLACEHOLDER = re.compile(
    r"""\s*+(?:[*xX•.#?_-]*+
    |<[\w .:-]+>|\$\{[^}]*\}+|\{\{[^}]*\}\}|\{[A-Za-z_][\w.]*\}|\$[A-Z][A-Z_]*|\$\d\d?|\$\([^)]*\)
    |%s|%\(\w+\)s|%[A-Z_]+%|[\w-]{1,8}\.\.\.|\[[a-z0-9_]+-[0-9a-f]{16}\]
    |(?i:\[(?:redacted|scrubbed|filtered|masked|hidden)[^\]]*\]|_*+redacted_*+
    |(?:your|insert|enter)[a-z_ -]*(?:key|token|password|secret|here)
    |none|null|nil|undefined|true|false|yes|no|n/a|unset|not[ _]set|required|optional|string|str|placeholder))\s*+""",
    re.VERBOSE,
)
_SCHEME = re.compile(r"(?i:basic|bearer|token|digest|negotiate|ntlm|api-?key|key|bot) +(?=\S+$)")
_PHRASE = re.compile(r"[A-Za-z][a-z]{0,13}+(?:[ _][A-Za-z][a-z]{0,13}+)*+\.?")
_OPAQUE = re.compile(
    r"(?![/~.]|\w+://|0x[0-9a-fA-F]{40}$)(?=[^0-9]*[0-9])(?=[^A-Za-z]*[A-Za-z])[!-~]{12,}|[A-Za-z]{24,}"
)


def is_real_value(value: str) -> bool:
    """Return False if `value` is empty, a placeholder or already redacted."""
    return not _PLACEHOLDER.fullmatch(value)


def is_opaque(value: str) -> bool:
    """Return whether `value` looks generated: a long alphanumeric token that is not a path, URL or wallet address."""
    return bool(_OPAQUE.fullmatch(value)) and is_real_value(value)


def is_header(value: str) -> bool:
    """Return whether `value` could be an Authorization or Cookie header value, and is not a phrase."""
    if scheme := _SCHEME.match(value):
        return is_real_value(value[scheme.end() :])
    return is_real_value(value) and not _PHRASE.fullmatch(value)


def is_encoded_login(value: str) -> bool:
    """Return whether `value` is `user:password` in base64, possibly truncated."""
    digits = value.rstrip("=")
    if not re.fullmatch(r"[A-Za-z0-9+/]{8,}", digits):
        return False
    return bool(re.match(rb"[\w.@+|\\-]{2,}:", base64.b64decode(digits + "A" * (-len(digits) % 4))))


def _is_non_path_value(value: str) -> bool:
    return is_real_value(value) and not re.match(r"[/~]|[A-Z]:\\", value)


def _is_security_code(value: str) -> bool:
    return value.isdigit() and len(value) in (3, 4)


def _compile_suffix(pattern: str) -> re.Pattern[str]:
    return re.compile(f"(?:{pattern})$")


# The first matching suffix selects the predicate. `None` means that the key is not sensitive.
_SECRET_PREDICATES: tuple[tuple[re.Pattern[str], Callable[[str], bool] | None], ...] = (
    (
        _compile_suffix(
            r"_(?:page|next|continuation|pagination|cursor|sync|resume|idempotency|first|per|eos|bos)_?token"
        ),
        None,
    ),
    (_compile_suffix(r"_(?:prior|pre|payment|return|work)_?authorization|_boarding_pass"), None),
    (
        _compile_suffix(
            r"_(?:reset|change|forgot|has|is|use|show|get|check|rotate|requires?)_(?:password|secret|api_key)"
        ),
        is_opaque,
    ),
    (_compile_suffix(r"_(?:cvv|cvc)_?2?|_security_code"), _is_security_code),
    (_compile_suffix(r"_pwd"), _is_non_path_value),
    (
        _compile_suffix(r"passwords?|passwd|passphrase|passcode|_(?:db|smtp|mail|redis|admin|user|auth)_pass"),
        is_real_value,
    ),
    (_compile_suffix(r"_(?:client|app|api)?secret|_secret_key_base|_secret_string"), is_real_value),
    (
        _compile_suffix(r"api_?keys?|_(?:secret|secret_?access|private|signing|encryption|master|subscription)_?key"),
        is_real_value,
    ),
    (
        _compile_suffix(r"_(?:access|refresh|id|auth|session|bearer|api|bot|security|oauth|private)_?token"),
        is_real_value,
    ),
    (_compile_suffix(r"_auth"), lambda value: is_opaque(value) or is_encoded_login(value)),
    (_compile_suffix(r"_(?:client|private)_key_data"), is_opaque),
    (_compile_suffix(r"_authorization|_cookies?"), is_header),
    (
        _compile_suffix(rf"token|_secrets|_credentials?|_pass|_(?:{_KEY_KINDS})_?keys?|_(?:amz|goog)_signature"),
        is_opaque,
    ),
)
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_FLATTENED_SUFFIX = _compile_suffix(r"(?:_\d+|_value)+")
_JOIN_KEY = _compile_suffix(
    r"^_id|_(?:thread|session|conversation|chat|user|enduser|call|response|checkpoint|task|run)_?id"
)
_CARD_NUMBER = _compile_suffix(r"_(?:credit_?card|card|cc)(?:_?(?:number|num|no))?|_pan")
_USAGE_KEY = re.compile(
    r"_(?:usage|token_count)_|_(?:tokens|cost|cost_total|model|model_(?:name|id|version)|operation_(?:name|id)|span_kind|service_tier)$"
    r"|_(?:gen_ai|llm|ls|model)_(?:system|provider|provider_name)$|^_(?:trace|span)_id$"
)
# Members that describe a secret, as in a tool's JSON Schema, but do not contain it.
_METADATA_KEY = re.compile(
    r"_(?:type|description|title|format|name|id|ref|pattern|enum|required|properties|items|(?:any|one|all)_of"
    r"|(?:min|max)_length|minimum|maximum|in|scheme|label|lc|double|domain|path|expires(?:_at|_in)?|user|username)"
)


@dataclass(frozen=True)
class KeyTraits:
    """What a key indicates about its value."""

    is_secret: Callable[[str], bool] | None = None
    secret_class: str = CREDENTIAL
    is_join_key: bool = False
    is_id: bool = False
    is_bytes: bool = False
    is_card: bool = False
    is_version: bool = False
    is_accounting: bool = False
    is_metadata: bool = False
    keyword_sets: frozenset[ContextKeywords] = frozenset()

    def inherit_from(self, parent: KeyTraits) -> KeyTraits:
        """Return the traits of this key as a member of an object under `parent`."""
        if not (parent.is_secret or parent.is_join_key or parent.keyword_sets):
            return self
        secret_source = self if self.is_secret or self.is_metadata else parent
        return replace(
            self,
            is_secret=secret_source.is_secret,
            secret_class=secret_source.secret_class,
            is_join_key=self.is_join_key or parent.is_join_key,
            keyword_sets=self.keyword_sets | parent.keyword_sets,
        )


NO_KEY = KeyTraits()


def normalize_key(key: str) -> str:
    """Normalize `key`: `X-API-Key`, `x.apiKey` and `X_API_KEY` all become `_x_api_key`."""
    return "_" + "_".join(filter(None, _WORD_BREAK.split(key[-MAX_KEY_LENGTH:]))).lower()


class KeyClassifier:
    """Classifies keys by the built-in rules and the user's `secret_keys` and `join_keys`."""

    def __init__(
        self,
        secret_keys: Iterable[str] = (),
        join_keys: Iterable[str] = (),
        keyword_sets: Iterable[ContextKeywords] = (),
    ) -> None:
        self._secret_suffixes = tuple(map(normalize_key, secret_keys))
        self._join_suffixes = tuple(map(normalize_key, join_keys))
        self._keyword_sets = tuple(keyword_sets)
        self._classify_cached = lru_cache(maxsize=8192)(self._classify_key)

    def __call__(self, key: str) -> KeyTraits:
        return self._classify_cached(key[-MAX_KEY_LENGTH:])

    def is_credential(self, name: str, value: str) -> bool:
        key = self(name)
        return bool(key.is_secret and key.secret_class == CREDENTIAL and key.is_secret(value))

    def _classify_key(self, key: str) -> KeyTraits:
        normalized_key = normalize_key(key)
        stem = _FLATTENED_SUFFIX.sub("", normalized_key)
        is_accounting = bool(_USAGE_KEY.search(normalized_key))
        predicate = next((predicate for suffix, predicate in _SECRET_PREDICATES if suffix.search(stem)), None)
        if not is_accounting and (
            stem.endswith(self._secret_suffixes) or normalized_key.endswith(self._secret_suffixes)
        ):
            predicate = is_real_value
        return KeyTraits(
            is_secret=predicate,
            secret_class=PAYMENT_CARD if predicate is _is_security_code else CREDENTIAL,
            is_join_key=bool(_JOIN_KEY.search(normalized_key)) or normalized_key.endswith(self._join_suffixes),
            is_id=stem.endswith(("_id", "_ids")),
            is_bytes=key == BYTES_KEY,
            is_card=bool(_CARD_NUMBER.search(stem)),
            is_version=stem.endswith("version"),
            is_accounting=is_accounting,
            is_metadata=bool(_METADATA_KEY.fullmatch(normalized_key)),
            keyword_sets=frozenset(keywords for keywords in self._keyword_sets if keywords.keyword_pattern.search(key)),
        )
