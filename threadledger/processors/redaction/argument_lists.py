"""Passwords in commands that are lists of arguments: JSON arrays, Python reprs and YAML sequences."""

import re
from functools import partial

from threadledger.processors.redaction import commands
from threadledger.processors.redaction.detector import Detector, MatchSpans
from threadledger.processors.redaction.normalization import Level
from threadledger.processors.redaction.rules import CREDENTIAL
from threadledger.processors.redaction.sensitive_keys import KeyClassifier

_ELEMENT = r""""([^"\n]*+)"|'([^'\n]*+)'"""
# `command` and `args` are adjacent members in Kubernetes, Docker and MCP configuration.
_SEPARATOR = r"""\]?\s*+,\s*+(?:["']?(?i:args|argv|arguments)["']?\s*+[:=]\s*+\[\s*+)?b?"""
_FIRST_ELEMENT = re.compile(rf"[\[(:=]\s*+b?(?:{_ELEMENT})")
_FIRST_JSON_ELEMENT = re.compile(r'"([^"]*+)"')
_NEXT_ELEMENT = re.compile(rf"{_SEPARATOR}(?:{_ELEMENT})(?!\s*+:)")
_YAML_ITEM = re.compile(rf"""(?m)(?:^ *+- |^  (?=--))(?:{_ELEMENT}|([^\s"']++)) *+$""")
_SHELL_METACHARACTER = re.compile(r"""[\s"'`\\;|&]|<(?=/)""")
_LONG_OPTION = re.compile(rf"(?<!\S)(--[\w-]++) ++{commands.ARGUMENT}")

OffsetRanges = list[tuple[int, int]]


def _get_value_span(element: re.Match[str]) -> tuple[int, int]:
    return element.span(element.lastindex or 0)


def _find_in_elements(keys: KeyClassifier, text: str, elements: OffsetRanges) -> MatchSpans:
    """Search `elements` as a shell command, in which each is one word at the same relative offset as in `text`."""
    if len(elements) < 2:
        return
    offset = position = elements[0][0]
    words = []
    for start, end in elements:
        words += [" " * (start - position), _SHELL_METACHARACTER.sub("_", text[start:end])]
        position = end
    command = "".join(words)
    yield from ((offset + start, offset + end) for start, end in commands.find_option_values(command))
    for option in _LONG_OPTION.finditer(command):
        if keys.is_credential(option[1], option[option.lastindex or 0]):
            start, end = _get_value_span(option)
            yield offset + start, offset + end


def find_in_json(keys: KeyClassifier, masked: str) -> MatchSpans:
    """Find passwords in the arrays of `masked`, JSON text in which every quote delimits a string."""
    return _find_in_arrays(keys, _FIRST_JSON_ELEMENT, masked)


def _find_in_arrays(keys: KeyClassifier, first_element: re.Pattern[str], text: str) -> MatchSpans:
    position = 0
    while element := first_element.search(text, position):
        elements: OffsetRanges = []
        start = element.start()
        while element:
            elements.append(_get_value_span(element))
            position = element.end()
            element = _NEXT_ELEMENT.match(text, position)
        if len(elements) == 1 and first_element is _FIRST_ELEMENT:
            position = start + 1  # the string can contain a list in the other kind of quotes
        yield from _find_in_elements(keys, text, elements)


def _find_in_lists(keys: KeyClassifier, text: str) -> MatchSpans:
    yield from _find_in_arrays(keys, _FIRST_ELEMENT, text)
    elements: OffsetRanges = []
    position = 0
    for item in _YAML_ITEM.finditer(text):
        if text[position : item.start()].strip() not in ("", "args:"):
            yield from _find_in_elements(keys, text, elements)
            elements = []
        elements.append(_get_value_span(item))
        position = item.end()
    yield from _find_in_elements(keys, text, elements)


def build_detector(keys: KeyClassifier) -> Detector:
    triggers = (
        rf"""(?:{commands.PROGRAM_TRIGGER})(?:\\*["'][,\]]|[\r\n$^+]|\\+[rn])""",
        r"""(?:login|secret)\\*["'],(?:\s|\\+[nrt])*\\*["'](?:-|set|generic)""",
        r"""["' ](?:-[uU]|--user)\\*["'],""",
        r"""(?:-password|-token|-secret|-key|requirepass)(?:\\*["'],|[\r\n$^+]|\\+[rn])""",
    )
    return Detector(CREDENTIAL, triggers, partial(_find_in_lists, keys), level=Level.NO_LINE_PREFIX)
