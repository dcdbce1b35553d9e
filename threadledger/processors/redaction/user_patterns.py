"""User-defined patterns. They run on RE2, which never backtracks."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from threadledger.processors.redaction.detector import Detector, MatchSpans
from threadledger.processors.redaction.rules import UserPattern, compile_pattern

_REGEX_TOKEN = re.compile(r"\\Q.*?(?:\\E|$)|\\[pP]\{[^}]*\}|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|.", re.DOTALL)
_ASSERTIONS = {"^", "$", r"\b", r"\B", r"\A", r"\z"}
# A pattern that consists only of these cannot match a character that JSON escapes.
_NEVER_ESCAPED = re.compile(
    r"(?:\[(?:[0-9]-[0-9]|[a-z]-[a-z]|[A-Z]-[A-Z]|\\[dw.-]|[\w .#@:+]|-(?=\]))++\]"
    r"|\\[dwbBAz.()+*?$#-]|[\w ^$(){},|?*+:#@=-])*+",
    re.ASCII,
)


class UserPatterns:
    """Detectors for the patterns, and unanchored variants that locate candidates."""

    def __init__(self, patterns: Sequence[UserPattern]) -> None:
        self.detectors = [
            Detector(pattern.name, (), partial(_find_pattern_spans, compile_pattern(pattern.pattern)))
            for pattern in patterns
        ]
        # Anchors are meaningless in concatenated values.
        unanchored_patterns = (
            "".join("(?:)" if token in _ASSERTIONS else token for token in _REGEX_TOKEN.findall(pattern.pattern))
            for pattern in patterns
        )
        self._unanchored_patterns = [compile_pattern(pattern.encode()) for pattern in unanchored_patterns]
        self.can_match_escapes = not all(_NEVER_ESCAPED.fullmatch(pattern.pattern) for pattern in patterns)

    def might_match(self, text: str) -> bool:
        if self.can_match_escapes and "\\" in text:
            return True
        data = text.encode(errors="replace")
        return any(pattern.search(data) for pattern in self._unanchored_patterns)

    def iter_prefilter_patterns(self) -> Iterator[Any]:
        """Yield UTF-8 patterns that together overlap every value that contains a match."""
        yield from self._unanchored_patterns
        if self.can_match_escapes:
            yield compile_pattern(rb"\\")


def _find_pattern_spans(pattern: Any, text: str) -> MatchSpans:
    # RE2 accepts only valid Unicode. Replacing a lone surrogate with one character preserves the offsets.
    spans = (match.span() for match in pattern.finditer(text.encode(errors="replace").decode()))
    return ((start, end) for start, end in spans if end > start)
