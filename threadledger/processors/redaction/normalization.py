"""Removes ANSI codes, escapes, line suffixes and line prefixes from text, and maps offsets back to the original."""

import re
from bisect import bisect_right
from collections.abc import Callable
from enum import IntEnum


class Level(IntEnum):
    """How far text is normalized. Each level includes the levels before it."""

    NO_ANSI = 0
    UNESCAPED = 1
    NO_LINE_SUFFIX = 2
    NO_LINE_PREFIX = 3


_ESCAPE_CHARACTER = r"\x1b|\\(?:u001[bB]|x1[bB]|033|e)|\^\["
ANSI_TRIGGERS = (rf"(?:{_ESCAPE_CHARACTER})\[[0-9;]*[mK]",)
_ANSI = re.compile(
    r"(?:\x1b|(?<!\\)(\\++)(?:u001[bB]|x1[bB]|033|e)|\^\[)"
    r"(?:\[[0-9;:?]{0,64}+[A-Za-z]|\(B|\]8;;(?:\x07|\x1b\\))"
)

# Escapes at any depth of JSON or of a Python repr. A run of backslashes is matched once, from its start.
_ESCAPE = re.compile(r"""\r\n?|(?<!\\)(\\++)(?:(?:r\\++)?(n)|([rt"'/])|u(00[2-7][0-9a-fA-F]|2192|2502))""")
_CONTROL_CHARACTERS = {"r": "\n", "t": "\t"}

_LINE_SUFFIX = re.compile(
    r"""(?:\^M|\n)?\$(?=\n(?:.*\$$|\n\$|["']|\Z))"""  # cat -A and sed -n l, if the next line has one too
    r"|^\{\+|\+\}$"  # git diff --word-diff
    r"|(?<=\S) *+\t++ *+(?:<$|(\|\t))|(?<=\S)( *+\t{3,}+)",  # the gutter of diff -y separates two lines
    re.MULTILINE,
)

_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z| ?[+-]\d\d:?\d\d)?"
_PATH = r"(?=[\w@~+-]{0,200}+[./])[\w./@~+-]{1,300}"
_PREFIXES = (
    r"\^?[0-9a-f]{7,40} (?:\S{1,300}+ ++(?=\d++\)))? *+\d{1,9}+\) ?",  # git blame -s
    r"\[?(?:INFO|DEBUG|WARN(?:ING)?|ERROR)(?:\] ?|: | )|E(?=   )",  # log levels, pytest
    r"(?:HEAD[~^\d]{0,9}+|main|master|[0-9a-f]{7,40}+):(?=[\w./-]{1,300}+:)",  # git grep in a revision
    r"\^?[0-9a-f]{7,40} (?:\S{1,300}+ ++)?\([^()\n]{1,120}?\d\) ?",  # git blame
    rf"\[?(?:\d{{4}}[-/]\d\d[-/]\d\d[T ])?{_TIME}\]?(?: \[?(?:INFO|DEBUG|WARN(?:ING)?|ERROR|std(?:out|err) F)\]?)? ?",
    rf"[A-Z][a-z]{{2}} [ \d]\d {_TIME} \S{{1,100}}+ \S{{1,100}}: ?",  # syslog
    r"[\w.-]{1,100}+ ++\|(?: |$)",  # docker compose logs
    r"\[[\w.-]{1,100}+/[\w./-]{1,200}+\] ",  # kubectl logs --prefix
    r"#\d{1,4} \d{1,5}\.\d{1,3} ",  # docker build
    r" {0,12}+L?\d{1,9}+(?:[\t→]|: ?|-| {0,4}+[|│] ?| |$)",  # cat -n, nl, grep -n, editors
    rf"{_PATH}?(?::\d{{1,9}}+:|-\d{{1,9}}+-)|[\w-]{{1,100}}+:\d{{1,9}}+:",  # grep -Hn, rg
    rf"{_PATH}+:(?=\S|\t|  )|[\w./-]{{1,300}}?\.(?:ya?ml|json|tf|ini|cnf|netrc)-|_?netrc:",  # grep -H
    r"[<>#](?: |(?=[>#])|$)|// ",  # quotations, comments, diff without -u
)
# Diff markers become spaces, because the context lines of a diff have spaces in these columns.
_LINE_PREFIX = re.compile(
    rf"^(?:[ +-]{{0,2}}(?=[>#])|[+-](?= {{0,12}}+\d++[\t→]))?(?:{'|'.join(_PREFIXES)}){{0,5}}+"
    r"((?!---$)[+-][+-]?| [+-])?(?<=[^\n])",
    re.MULTILINE,
)


def _remove_ansi_code(match: re.Match[str]) -> str:
    """Preserve the backslashes that precede an escaped code. The code's backslash count is a power of two."""
    count = len(match[1] or "")
    return "\\" * (count & (count - 1))


def _decode_escape(match: re.Match[str]) -> str:
    if match[4]:
        return chr(int(match[4], 16))
    if match[3]:
        return _CONTROL_CHARACTERS.get(match[3], match[3])
    # Each level of escaping doubles the backslashes. Any others are a line continuation.
    return "\\\n" if match[1] and len(match[1]).bit_count() > 1 else "\n"


_STEPS: tuple[tuple[re.Pattern[str], Callable[[re.Match[str]], str]], ...] = (
    (_ANSI, _remove_ansi_code),
    (_ESCAPE, _decode_escape),
    (_LINE_SUFFIX, lambda match: "\n" if match.lastindex else ""),
    (_LINE_PREFIX, lambda match: " " * len(match[1] or "")),
)


class _Substitution:
    """The result of `pattern.sub(replace, source)`, with the source offsets of its characters."""

    def __init__(self, source: str, pattern: re.Pattern[str], replace: Callable[[re.Match[str]], str]) -> None:
        self._starts: list[int] = []
        self._edits: list[tuple[int, int, int]] = []
        shift = 0

        def record_edit(match: re.Match[str]) -> str:
            nonlocal shift
            replacement = replace(match)
            start, end = match.span()
            self._starts.append(start - shift)
            self._edits.append((start - shift + len(replacement), start, end))
            shift += end - start - len(replacement)
            return replacement

        self.text = pattern.sub(record_edit, source)

    def get_source_span(self, offset: int) -> tuple[int, int]:
        """Return the source span that produced the character at `offset`."""
        index = bisect_right(self._starts, offset) - 1
        if index >= 0:
            replacement_end, source_start, source_end = self._edits[index]
            if offset < replacement_end:
                return source_start, source_end
            offset += source_end - replacement_end
        return offset, offset + 1


class NormalizedText:
    """One text at each `Level`. A level is computed when it is first requested."""

    def __init__(self, text: str) -> None:
        self._original = text
        self._substitutions: list[_Substitution] = []

    def get_text(self, level: Level) -> str:
        for pattern, replace in _STEPS[len(self._substitutions) : level + 1]:
            source = self._substitutions[-1].text if self._substitutions else self._original
            self._substitutions.append(_Substitution(source, pattern, replace))
        return self._substitutions[level].text

    def get_original_span(self, level: Level, start: int, end: int) -> tuple[int, int]:
        """Map a non-empty span of `get_text(level)` to the original text."""
        for substitution in self._substitutions[level::-1]:
            start, end = substitution.get_source_span(start)[0], substitution.get_source_span(end - 1)[1]
        return start, end
