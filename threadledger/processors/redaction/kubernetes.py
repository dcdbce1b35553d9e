"""The values of a Kubernetes Secret, which are credentials whatever their keys are."""

import re
from dataclasses import dataclass, field

from threadledger.processors.redaction.detector import Detector, MatchSpans
from threadledger.processors.redaction.normalization import Level
from threadledger.processors.redaction.rules import CREDENTIAL
from threadledger.processors.redaction.sensitive_keys import is_real_value

_LINE = re.compile(r"^( *+(?:- ++)?)(?:([\w./-]++):(?: ++|$))?(.*)", re.MULTILINE)
_SCALAR = re.compile(r""""([^"]*+)"|'([^']*+)'|(?![|>{])((?:[^\s"']| (?!#))++)""")
_SECRET_FIELDS = {("kind", "Secret"), ("type", "Opaque"), ("stringData", "")}


@dataclass
class _YamlMapping:
    """A YAML mapping that is being read. `value_spans` are the scalars under its `data` and `stringData`."""

    indent: int
    keys: set[str] = field(default_factory=set)
    is_secret: bool = False
    is_in_data: bool = False
    value_spans: list[tuple[int, int]] = field(default_factory=list)


def _find_yaml_values(text: str) -> MatchSpans:
    mappings: list[_YamlMapping] = []
    stack: list[_YamlMapping] = []
    entry_indent = 0
    for line in _LINE.finditer(text):
        indent, key, value = len(line[1]), line[2], line[3].strip()
        if not key and not value:
            continue
        if stack and stack[-1].is_in_data and indent > stack[-1].indent and value != "---":
            entry_indent = entry_indent or indent
            if indent > entry_indent:  # a line of a block scalar
                stack[-1].value_spans.append((line.end(1), line.end()))
            elif key and (scalar := _SCALAR.match(text, *line.span(3))):
                stack[-1].value_spans.append(scalar.span(scalar.lastindex or 0))
            continue
        if not key:
            if value == "---":
                stack.clear()
            continue
        while stack and (stack[-1].indent > indent or (stack[-1].indent == indent and key in stack[-1].keys)):
            stack.pop()
        if not stack or stack[-1].indent < indent:
            stack.append(_YamlMapping(indent))
            mappings.append(stack[-1])
        mapping, entry_indent = stack[-1], 0
        mapping.keys.add(key)
        mapping.is_secret |= (key, value.strip("\"'")) in _SECRET_FIELDS
        mapping.is_in_data = key in ("data", "stringData") and not value
    for mapping in mappings:
        if mapping.is_secret:
            yield from ((start, end) for start, end in mapping.value_spans if is_real_value(text[start:end]))


_STRING = r"""(?:"((?:[^"\\\n]|\\.)*+)"|'((?:[^'\\\n]|\\.)*+)')"""
_MEMBER = re.compile(rf"""["'][\w.-]++["']\s*+:\s*+{_STRING}\s*+,?\s*+""")
_KIND = r"""["']kind["']\s*+:\s*+["'](?P<kind>\w++)["']"""
_KIND_OR_DATA = re.compile(rf"""{_KIND}|["'](?:data|string_?[dD]ata)["']\s*+:\s*+\{{\s*+""")
_NEXT_KIND = re.compile(rf"""\}}\s*+,\s*+(?:["']immutable["']\s*+:\s*+\w++,\s*+)?{_KIND}""")


def find_json_values(text: str) -> MatchSpans:
    """Find Secret values in JSON or a repr. kubectl puts `kind` directly after `data`; manifests put it before."""
    kind, position = "", 0
    while match := _KIND_OR_DATA.search(text, position):
        position = match.end()
        if match["kind"]:
            kind = match["kind"]
            continue
        spans = []
        while member := _MEMBER.match(text, position):
            position = member.end()
            spans.append(member.span(member.lastindex or 0))
        next_kind = _NEXT_KIND.match(text, position)
        if (next_kind["kind"] if next_kind else kind) == "Secret":
            yield from ((start, end) for start, end in spans if is_real_value(text[start:end]))


JSON_TRIGGER = r"""kind\\*["']\s*:\s*\\*["']Secret\\*["']"""

DETECTORS = (
    Detector(
        CREDENTIAL,
        (r"""kind: [\\"']*Secret""", "type: Opaque", "stringData:"),
        _find_yaml_values,
        level=Level.NO_LINE_PREFIX,
        needs_full_text=True,
    ),
    Detector(CREDENTIAL, (JSON_TRIGGER,), find_json_values, level=Level.NO_LINE_PREFIX, needs_full_text=True),
)
