"""Detects whether a record repeats a message that a user wrote.

Texts are compared as lowercase words, so JSON escaping at any depth, punctuation and white space make no difference.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from threadledger.processors.content.span_content import ContentParser

MIN_PHRASE_BYTES = 10
MIN_IDENTIFIER_LENGTH = 12
MAX_COINCIDENT_WORDS = 6
"""Two users may each write a message of up to this many words independently."""
FRAGMENT_WORDS = 8

_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|U[0-9a-fA-F]{8}|[nrtbf])")
# From U+2E80 on, scripts separate no words, so a character is a token. Escaped astral characters are dropped alike.
_TOKEN = re.compile(r"[^\W_\u2e80-\U0010ffff]+|[^\W\x00-\u2e7f\U00010000-\U0010ffff]")
_ROLE_MARKER = re.compile(r"^\W*(system|developer|user|human|assistant|ai|model|tool)\W{0,3}[:>\]]", re.I | re.M)
_LABELED_LINE = re.compile(r"^[\[<@]?\w[\w .@-]{0,40}[\]>]?: +(\S.*)$", re.M)
_BLOCK_QUOTE_LINE = re.compile(r"^[ \t]*>.*$", re.M)
_COMMON_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a afternoon again ahead all am and approve approved are bye can cancel confirm confirmed continue correct"
        " could do does done evening exactly fine for go good goodbye got great hello help hey hi how i is it just"
        " know let lot looks me more morning much need next no nope not now of ok okay on perfect please proceed retry"
        " right s so sorry sounds stop sure tell thank thanks that the there this to try understood us very what why"
        " with works would yeah yep yes you",
    )
)


class AuthoredMessage(NamedTuple):
    """A user message that is new in a call, as opposed to the history before it."""

    text: str
    is_last: bool
    start: int
    end: int
    received: int


def normalize_text(text: str) -> str:
    """Return the tokens of `text` in lowercase, with one space before and after each."""
    unescaped = _ESCAPE.sub(lambda match: chr(int(match[1] or match[2] or "20", 16)), text)
    return f" {' '.join(_TOKEN.findall(unescaped.casefold()))} "


def extract_new_messages(content: ContentParser) -> list[str]:
    """Return the last run of consecutive user messages in the call's input, newest first."""
    texts: list[str] = []
    for message in content.iter_input_reversed():
        parts = [part.get("content", "") for part in message["parts"] if part["type"] == "text"]
        if message["role"] == "user" and parts:
            texts += [_extract_last_user_segment(str(part)) for part in reversed(parts)]
        elif texts:
            break
    return texts


def _extract_last_user_segment(text: str) -> str:
    """A flattened prompt contains the system prompt and the history, each behind a role marker."""
    _, *segments = _ROLE_MARKER.split(text)
    pairs = zip(segments[::2], segments[1::2], strict=True)
    return next((body for role, body in reversed(list(pairs)) if role.lower() in ("user", "human")), text)


def build_search_phrases(
    messages: Sequence[AuthoredMessage], other_messages: Sequence[AuthoredMessage], instructions: Collection[str]
) -> set[str]:
    """Return the normalized phrases whose occurrence in a record shows that it repeats one of `messages`.

    `other_messages` were written by the thread's other users, and `instructions` are the system prompts.
    """
    first_by_others: dict[str, AuthoredMessage] = {}
    for other in sorted(other_messages, key=lambda message: message.end):
        first_by_others.setdefault(normalize_text(other.text), other)
    phrases, fragments = set[str](), set[str]()
    for message in messages:
        phrase = normalize_text(message.text)
        duplicate = first_by_others.get(phrase)
        if _is_distinctive(phrase) and not (duplicate and _is_independent(duplicate, message, phrase)):
            phrases.add(phrase)
            fragments.update(_split_fragments(message.text))
    # A prompt template puts the same fragments into the messages of every user.
    own_quotes = {line for message in messages for line in _BLOCK_QUOTE_LINE.findall(message.text)}
    for text in (*(other.text for other in other_messages), *instructions):
        unquoted = _BLOCK_QUOTE_LINE.sub(lambda match: match[0] if match[0] in own_quotes else "", text)
        fragments.difference_update(_split_fragments(unquoted))
    phrases |= _extract_speaker_phrases(messages, other_messages)
    normalized_instructions = "".join(map(normalize_text, instructions))
    phrases = {phrase for phrase in phrases if phrase not in normalized_instructions}
    # Binary encodings put length bytes next to a string, so a long phrase needs no word boundary.
    # A run of words keeps its boundaries: without them, "day" before a template's text would match "today".
    word_runs = {fragment for fragment in fragments if len(fragment.split()) == FRAGMENT_WORDS}
    phrases |= fragments - word_runs
    return word_runs | {phrase.strip() if len(phrase) > 2 * MIN_PHRASE_BYTES else phrase for phrase in phrases}


def _extract_speaker_phrases(
    messages: Sequence[AuthoredMessage], other_messages: Sequence[AuthoredMessage]
) -> set[str]:
    """Return the user's own lines in transcripts that are flattened as "Name: text", where the last line is new."""
    other_phrases = set[str]()
    first_received: dict[str, int] = {}
    for other in other_messages:
        lines = [*map(normalize_text, _LABELED_LINE.findall(other.text))]
        other_phrases.update([normalize_text(other.text), *lines[-1:]])
        for line in lines:
            first_received[line] = min(first_received.get(line, other.received), other.received)
    return {
        phrase
        for message in messages
        if message.is_last
        for phrase in map(normalize_text, _LABELED_LINE.findall(message.text)[-1:])
        if phrase not in other_phrases and _is_distinctive(phrase)
        if first_received.get(phrase, -1) >= message.received
    }


def _is_independent(duplicate: AuthoredMessage, message: AuthoredMessage, phrase: str) -> bool:
    """Whether another user's `duplicate` of `message` is their own text, and no copy."""
    is_earlier = duplicate.end <= message.start and duplicate.received <= message.received
    is_short = len(phrase.split()) <= MAX_COINCIDENT_WORDS and not any(map(str.isdigit, phrase))
    return is_earlier or is_short or not message.is_last


def _is_distinctive(phrase: str) -> bool:
    words = phrase.split()
    is_long = len("".join(words).encode()) >= MIN_PHRASE_BYTES
    has_number = len(words) > 1 and any(len(word) >= 4 and not word.isalpha() for word in words)
    return (is_long or has_number) and not _COMMON_WORDS.issuperset(words)


def _split_fragments(text: str) -> Iterator[str]:
    """Yield the parts of `text` that identify it on their own: runs of words, e-mail addresses and long ids."""
    words = normalize_text(text).split()
    for index in range(len(words) - FRAGMENT_WORDS + 1):
        if _is_distinctive(fragment := f" {' '.join(words[index : index + FRAGMENT_WORDS])} "):
            yield fragment
    for word in text.split():
        if len(word) >= MIN_IDENTIFIER_LENGTH and ("@" in word or any(map(str.isdigit, word))):
            yield from filter(_is_distinctive, [normalize_text(word)])
