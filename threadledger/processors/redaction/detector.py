"""A detector consists of fast triggers that locate candidates, and an exact search that runs only on those."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from threadledger.processors.redaction.normalization import Level

MatchSpans = Iterator[tuple[int, int]]

# A word also starts after an escape that ends in a letter or digit, as in `a\nsk-…`, `%20sk-…` or an ANSI color code.
_AFTER_ESCAPE = r"(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{2})|(?<=\\u[0-9a-fA-F]{4})|(?<=[\[;]\dm)|(?<=[\[;]\d\dm)"

_MAX_KEYWORD_DISTANCE = 60


def build_start_boundary(characters: str) -> str:
    """Build a pattern that matches at a position that does not continue a run of `characters`."""
    return rf"(?:(?<![{characters}])|{_AFTER_ESCAPE})"


@dataclass(frozen=True, eq=False)
class ContextKeywords:
    """Keywords that make a digit sequence sensitive when they occur near it or in its key."""

    keyword_pattern: re.Pattern[str]
    digit_pattern: re.Pattern[str]
    triggers: tuple[str, ...]
    max_distance_after: int

    @classmethod
    def from_words(cls, words: str, short_words: str, digits: str, max_distance_after: int = 0) -> ContextKeywords:
        """Build the patterns.

        `short_words` often occur inside other words. If `max_distance_after` is set, a keyword after the digits also
        counts.
        """
        all_words = f"{words}|{short_words}"
        in_camel_case = "|".join(word.capitalize() for word in all_words.split("|"))
        exact_pattern = (
            rf"(?:{build_start_boundary('A-Za-z')}(?i:{all_words})|{in_camel_case})(?![a-z]|[ _.-]?(?i:ids?)\b)"
        )
        trigger_pattern = f"(?:{words}|(?:{short_words})[^a-z0-9]|(?:{short_words})(?:num|no))"
        triggers = [rf"""(?i)(?:{words})\\*":\s*[{{\[]"""]
        if max_distance_after:
            triggers.append(f"(?is){trigger_pattern}.{{0,{_MAX_KEYWORD_DISTANCE}}}{digits}")
            triggers.append(f"(?is){digits}.{{0,{max_distance_after + 8}}}(?:{words})")
        else:
            triggers.append(rf"(?i){trigger_pattern}\D{{0,{_MAX_KEYWORD_DISTANCE}}}\d")
        return cls(
            re.compile(exact_pattern, re.ASCII), re.compile(digits, re.ASCII), tuple(triggers), max_distance_after
        )

    def is_near(self, text: str, start: int, end: int) -> bool:
        return bool(
            self.keyword_pattern.search(text, max(0, start - _MAX_KEYWORD_DISTANCE), end + self.max_distance_after)
        )


@dataclass(frozen=True, eq=False)
class Detector:
    """Finds one class of data.

    Triggers run over concatenated values and over escaped JSON. They therefore use no anchors or word boundaries, and
    must end inside the sensitive value or, for a key, at its separator.
    `find_spans` must take linear time on any text. It receives the text around a trigger match, or the entire text if
    `needs_full_text`, normalized to `level`.
    """

    name: str
    triggers: tuple[str, ...]
    find_spans: Callable[[str], MatchSpans]
    keywords: ContextKeywords | None = None
    level: Level = Level.NO_ANSI
    needs_full_text: bool = False


def compile_finder(pattern: str, predicate: Callable[[re.Match[str]], object] = bool) -> Callable[[str], MatchSpans]:
    """Return a function that yields the span of each match's last matched group, or else of the entire match."""
    return partial(_find_match_spans, re.compile(pattern, re.ASCII), predicate)


def _find_match_spans(pattern: re.Pattern[str], predicate: Callable[[re.Match[str]], object], text: str) -> MatchSpans:
    return (match.span(match.lastindex or 0) for match in pattern.finditer(text) if predicate(match))
