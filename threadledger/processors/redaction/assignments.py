"""Secrets assigned to a sensitive key in free text: `password=…`, `'api_key': '…'`, `Cookie: …`, `--token …`.

Agent traffic contains code and prose, so `password = input()` and "the password is wrong" must not match.
"""

import re
from collections.abc import Iterable
from functools import partial

from threadledger.processors.redaction.detector import Detector, MatchSpans
from threadledger.processors.redaction.json_text import PAIRED_SECRET
from threadledger.processors.redaction.sensitive_keys import (
    MAX_KEY_LENGTH,
    SENSITIVE_KEY_SUFFIXES,
    KeyClassifier,
    KeyTraits,
    is_encoded_login,
    is_header,
    is_opaque,
    normalize_key,
)

# A rejected value longer than this is skipped entirely, because rescanning it would take quadratic time.
_MAX_RESCAN_LENGTH = 256

_CLOSING = r"""\\*["'`]?\]?"""
_SEPARATOR = (
    rf"""(?:{_CLOSING}(?:(?:: ?(?:str|string))?[ \t]*(?:=>|:=|=(?!=))|[ \t]*:(?!:)|>)"""
    rf"""|\\*["'], ?(?=b?\\*["']{PAIRED_SECRET}\\*["'][)\]])|\\*" value="""
    r"""|\\*["'],\s*\\*["']value\\*["']:|(?: is| was):? |\*\*:| )(?:\*\* )?[ \t]*"""
)
_NAME_BACKWARDS = re.compile(r"(?:(?![nrt]\\)[\w.-])*+", re.ASCII)
_OPENING_QUOTE = re.compile(r"""[bru]?(\\*+)(["'`])(?![\s),;}\]]|\+[\w.]+\+)""")
_CLOSING_QUOTE = {quote: re.compile(rf"(?<!\\)(\\*+){quote}|\n") for quote in "\"'`"}
_WORD = re.compile(r"""(?:[^\s"'`\\&;,<]++|[&;,](?![\s"'`\\]|$|[\w .-]{1,40}[=:]))++""")
_HEADER = re.compile(
    r"""(?:(?:(?i:basic|bearer|token|digest|negotiate|ntlm|api-?key|key|bot)|AWS4[\w-]++) (?=[^\s"'`]))?"""
    r"""(?:[^\s"'`\\;,]++|[;,] ?(?=[\w.-]{1,80}=)|(?<==)"[^"\s]*+")++"""
)
_EXPRESSION = re.compile(
    r"(?:[A-Za-z:$>-]++|[A-Za-z0-9]*+[._][\w.]*+)[(\[]|[A-Za-z]\w*+\([a-z_]*+(?:\)|$)"  # a call or a lookup
    r"|[(\[{|>]|\$[a-z_]++$|[A-Za-z_.]++\)|(?:self|this)\.",
    re.ASCII,
)
# Words joined by camel case, underscores or dots. Long random strings rarely match.
_IDENTIFIER = re.compile(r"(?:[A-Z]*+[a-z]{2,}+|[A-Z]++|_++[a-z]?|\.(?=[A-Za-z_]))++")
_GREP_LINE_NUMBER = re.compile(r":\d{1,7}:")
_WORD_BEFORE_OPTION = re.compile(r"""(?<![\w./:=@-])([\w./:=@-]++)["']? --[a-z-]++ \Z""")
# Words that precede or follow an option in a sentence about it.
_PROSE_BEFORE_OPTION = re.compile(
    r"(?i:the|an?|or|and|with(?:out)?|use[sd]?|pass(?:es)?|[a-z]+ing|via|by|to|of|for|if|when|unless|that|than|but|not?"
    r"|is|as|in|see|set|add|specify|provide|supply|give|omit|either|both|option|flag|argument|requires?|accepts?|.*[.:])"
)
_PROSE_AFTER_OPTION = re.compile(
    r"(?i:options?|flags?|arguments?|parameters?|switch|instead|should|cannot|without|before|unless|because|together"
    r"|(?:require|take|accept|override|expect|specifie|support|prompt|work)s)"
)
_LINE_END = re.compile(r"[ \t]*+(?:[\r\n]|\\+[rn]|$)")
_NON_SECRET_WORD = re.compile(
    r"(?:[A-Z]++[a-z]++){2,}+[A-Z]*"  # the name of a type
    r"|(?i:[a-z]+(?:ed|ing)|incorrect|invalid|wrong|correct|valid|unknown|empty|hidden"
    r"|boolean|number|bytes|object|mismatch|error|failure|success|reset|strong|default|varchar|password|secret|token|unavailable)"
)


def build_triggers(secret_keys: Iterable[str]) -> tuple[str, ...]:
    """Build triggers for a sensitive key and its separator. They also match the members of JSON objects."""
    key_pattern = build_key_pattern(secret_keys)
    return (
        rf"""(?i)(?:{key_pattern})(?:[._]\d+|[._]value)*{_CLOSING}(?:\s|\\+[nrt])*(?:[:=>]|\*\*:|value(?:[:=]|\\+u003d))""",
        rf"(?i)--[a-z-]*(?:{key_pattern}) ",
        r"(?i)(?:password|passphrase|passcode|secret|key|token) (?:is|was):? ",
    )


def build_pair_triggers(secret_keys: Iterable[str]) -> tuple[str, ...]:
    """Build triggers for a sensitive name before its value: {"name": "password", "value": …} or ["--password", …]."""
    key_pattern = rf"""(?:{build_key_pattern(secret_keys)})(?:\.\d+)?\\*["'],"""
    return f"(?i)--[a-z-]*{key_pattern}", rf"""(?i){key_pattern}(?:\s|\\+[nrt])*b?\\*["'](?:value|[\w+/\\=.-]{{20}})"""


def build_detector(data_class: str, keys: KeyClassifier, secret_keys: Iterable[str]) -> Detector:
    """Build a detector for the values of `data_class` that follow a sensitive key."""
    label_pattern = re.compile(f"(?i:({build_key_pattern(secret_keys)}))({_SEPARATOR})")
    return Detector(data_class, (), partial(_find_assigned_values, data_class, keys, label_pattern))


def build_key_pattern(secret_keys: Iterable[str]) -> str:
    user_key_patterns = (
        re.sub(r"[^\x00-\x7f]", ".{1,12}", normalize_key(key)[1:]).replace("_", "[_. -]*") for key in secret_keys
    )
    return "|".join([SENSITIVE_KEY_SUFFIXES, *user_key_patterns])


def _find_assigned_values(
    data_class: str, keys: KeyClassifier, label_pattern: re.Pattern[str], text: str
) -> MatchSpans:
    position = 0
    while label := label_pattern.search(text, position):
        position = label.end()
        preceding_text = text[max(0, label.start() - MAX_KEY_LENGTH) : label.start()]
        variable = _get_match_text(_NAME_BACKWARDS.match(preceding_text[::-1]))[::-1] + label[1]
        key = keys(variable)
        if (
            not key.is_secret
            or key.secret_class != data_class
            or not _is_assignment(variable, label[2], preceding_text)
        ):
            continue
        if preceding_text.removesuffix(variable[: -len(label[1])]).endswith("/") and _GREP_LINE_NUMBER.match(
            text, label.end(1)
        ):
            continue
        start, end, is_secret = _parse_value(text, label, variable, key)
        if is_secret:
            yield start, end
        if is_secret or end - start > _MAX_RESCAN_LENGTH:
            position = end


def _get_match_text(match: re.Match[str] | None) -> str:
    return match[0] if match else ""


def _is_assignment(variable: str, separator: str, preceding_text: str) -> bool:
    if separator.isspace():
        return variable.startswith("--")
    if separator.startswith(">"):
        return "<" in preceding_text and "/" not in preceding_text.rpartition("<")[2]
    return True


def _parse_value(text: str, label: re.Match[str], variable: str, key: KeyTraits) -> tuple[int, int, bool]:
    """Return the start and end of the value after `label`, and whether it is a secret."""
    assert key.is_secret
    start, separator = label.end(), label[2]
    if quote := _OPENING_QUOTE.match(text, start):
        end = _find_closing_quote(text, quote)
        return quote.end(), end, key.is_secret(text[quote.end() : end])

    is_prose = separator.startswith((" is", " was"))
    is_header_value = key.is_secret is is_header and not is_prose
    value = _get_match_text((_HEADER if is_header_value else _WORD).match(text, start))
    # Punctuation at the end closes something that was opened before the value.
    value = value.rstrip(".?:" if is_prose else ":")
    value = value if any(opener in value for opener in "([{") else value.rstrip(")]}")
    end = start + len(value)
    if len(value) < 3 or not key.is_secret(value) or _EXPRESSION.match(value):
        return start, end, False
    if _IDENTIFIER.fullmatch(value) and not (variable.endswith("auth") and is_encoded_login(value)):
        return start, end, _is_literal_secret(text, separator, variable, value, end)
    is_word = value.replace("-", "").rstrip(".?!").isalpha() and not (is_opaque(value) or is_encoded_login(value))
    return start, end, any(map(str.isalnum, value)) and (not is_word or separator == "=")


def _is_literal_secret(text: str, separator: str, variable: str, word: str, end: int) -> bool:
    """Return whether the identifier-like `word` is a secret, as in `PASSWORD=swordfish` but not `f(password=value)`."""
    if separator in ("=", ">"):
        return word != variable.rpartition(".")[2] and not text.startswith((",", ")"), end)
    if _NON_SECRET_WORD.fullmatch(word) or "." in word:
        return False
    if separator.isspace():
        return bool(_LINE_END.match(text, end)) or text.startswith(" -", end) or _is_in_command(text, end, word)
    return separator.strip() == ":" and len(word) > 5 and bool(_LINE_END.match(text, end))


def _is_in_command(text: str, end: int, word: str) -> bool:
    """Return whether `word` is an option value, as in `tool --password swordfish db`, and not part of a sentence."""
    previous = _WORD_BEFORE_OPTION.search(text, max(0, end - len(word) - 120), end - len(word))
    if not previous or len(word) <= 5:
        return False
    return not (_PROSE_BEFORE_OPTION.fullmatch(previous[1]) or _PROSE_AFTER_OPTION.fullmatch(word))


def _find_closing_quote(text: str, opening: re.Match[str]) -> int:
    """Return the end offset of a quoted value at any escaping depth. An unclosed value ends at the end of its line."""
    level = len(opening[1])
    for closing in _CLOSING_QUOTE[opening[2]].finditer(text, opening.end()):
        if closing[0] == "\n":
            return closing.start()
        backslashes = len(closing[1])
        if backslashes < level or (backslashes - level) % (2 * level + 2) == 0:
            return closing.end() - 1 - min(backslashes, level)
    return len(text)
