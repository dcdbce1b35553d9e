"""Credentials that the syntax of a configuration file identifies, where one `key=value` label does not."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from threadledger.processors.redaction.commands import ARGUMENT, has_value
from threadledger.processors.redaction.detector import Detector, MatchSpans, compile_finder
from threadledger.processors.redaction.normalization import Level
from threadledger.processors.redaction.rules import CREDENTIAL
from threadledger.processors.redaction.sensitive_keys import KeyClassifier, is_real_value

_NAME = r"(?P<name>[\w./:@-]{1,200}+)"
_QUOTED_NAME = rf"""["']?{_NAME}["']?"""
_YAML_SCALAR = r"""(?![|>$])(?:"([^"\n]++)"|'([^'\n]++)'|((?:[^\s"'\\]| (?=[^\s#]))++))"""
_SET_COMMAND = r"(?:ENV|ARG|setenv|SetEnv|setx|set -g?x|config(?:ure)? set|git config)"
_SEPARATOR = r"(?:[ \t]|\\+t)+"

# A trigger in which {key} stands for the sensitive keys, and a pattern with a `name` group and then the value.
_NAMED_VALUES = (
    (  # Dockerfile, `aws configure set`, `npm config set`
        rf"""{_SET_COMMAND}{_SEPARATOR}(?:--[a-z]+ (?:[\w-]+ )?)?[\w./:@-]*{{key}}(?:[ \t]|\\+t)""",
        rf"\b{_SET_COMMAND}[ \t]++(?:--profile \S++ |--[a-z]++ )?{_NAME}[ \t]++(?!=){ARGUMENT}"
        r"(?=[ \t]*+(?:$|[\"'#;&\\-]))",
    ),
    (  # a properties file; in code, the value would be a variable that is named like the key
        r"\.{key} = ",
        r"^ {0,2}(?!self|this)(?P<name>[a-z]++(?:\.[a-z-]++){2,}+) = (?!\w*(?i:pass|secret|token|key))([A-Za-z]{6,}+)$",
    ),
    (  # a YAML block scalar of one line
        r"{key}: [|>]",
        rf"^(?P<indent> *+){_NAME.replace(':', '')}: [|>][+-]?\n(?P=indent) ++(\S++)$(?!\n(?P=indent) ++\S)",
    ),
    (  # a Terraform variable
        r'variable \\*"[\w-]*{key}\\*"',
        rf'\bvariable "{_NAME}" *+\{{[^{{}}]{{0,500}}?\bdefault *+= *+"([^"\n]++)"',
    ),
    (  # a changed attribute in a Terraform plan
        r'\\*" -> \\*"',
        rf'(?<![\w./:@-]){_NAME}"? ++= "[^"\n]{{0,512}}+" -> "([^"\n]++)"',
    ),
    (  # the default of an environment variable
        r"""_(?:PASSWORD|SECRET|TOKEN|KEY)\\*["'], ?\\*["']""",
        r"""(?i:getenv|env(?:iron)?\.(?:get|fetch))\(["'](?P<name>\w++)["'], ?(?:"([^"\n]++)"|'([^'\n]++)')\)""",
    ),
    (  # a row of a table
        r"_(?:PASSWORD|SECRET|TOKEN|KEY)(?:\t|\\+t| +\| )",
        r"(?<!\w)(?P<name>[A-Z][A-Z0-9_]*+)(?:\t++| ++\| ++)"
        r"(?=[A-Za-z]*+\d++[A-Za-z])([^\s\"'|]{12,}+)(?=$|[\t\"']| ++\|)",
    ),
    (  # wp-config.php
        r"""define\( ?[\\"']+\w*{key}[\\"']""",
        rf"\bdefine\( ?{_QUOTED_NAME}, ?(?=[\"']){ARGUMENT}",
    ),
    (  # a .env or properties value with punctuation that would end a value in code
        r"""{key}=[^\s"'\\]*[(\[{<&;,]""",
        r"^ {0,2}(?:export )?(?P<name>[A-Z][A-Z0-9_]*+|[a-z][\w-]*+(?:\.[\w-]++)++)="
        r"""(?![$%<(\[{]|[\w.]++[(\[](?:$|\S*[)\]]$)|\S*[&;,]\w++=)([^\s"'`]++)(?<![,;])$""",
    ),
)


def _find_named_values(keys: KeyClassifier, pattern: re.Pattern[str], text: str) -> MatchSpans:
    return (match.span(match.lastindex or 0) for match in pattern.finditer(text) if _is_credential(keys, match))


def _is_credential(keys: KeyClassifier, match: re.Match[str]) -> bool:
    return keys.is_credential(match["name"], match[match.lastindex or 0])


# A member that names a variable, in YAML, JSON, HCL or XML.
_NAME_MEMBER_TRIGGER = r"""(?:[nN]ame|[kK]ey)(?:\\*["'])? *[:=>] ?[\\"']*[\w.-]*{key}[\s\\"'<$^+]"""
_NAME_THEN_VALUE = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        # YAML; a diff can have the old and the new value
        rf"\b(?:name|key): {_QUOTED_NAME} *+\n *+value: ++{_YAML_SCALAR}",
        rf"\b(?:name|key): {_QUOTED_NAME} *+\n *+value: .*+\n *+value: ++{_YAML_SCALAR}",
        # HCL, a Terraform plan, or indented JSON that line prefixes have made invalid
        rf'\b(?i:name|key)"? *+[:=] "{_NAME}",?\n *+(?:[+~-] )?"?[vV]alue"? *+[:=] (?:"[^"\n]*+" -> )?"([^"\n]++)"',
        rf"<(?:name|key)>{_NAME}</(?:name|key)>\s*+<(?:value|string)>([^<\n]++)<",
    )
]
_VALUE_THEN_NAME = [
    re.compile(pattern)
    for pattern in (
        rf"(?m)^(?>.{{0,300}}?- value: )(?> *+{_YAML_SCALAR}).{{0,200}}+\n.{{0,300}}?  (?:name|key): {_QUOTED_NAME}",
        r"""["'][vV]alue["']: ?(?:"([^"\n]++)"|'([^'\n]++)'),(?: ?|\n[^\n"'{}]{0,300}+)"""
        rf"""["'](?i:name|key)["']: ?{_QUOTED_NAME}""",
    )
]


def _find_values_after_names(keys: KeyClassifier, text: str) -> MatchSpans:
    for pattern in _NAME_THEN_VALUE:
        yield from _find_named_values(keys, pattern, text)


def _find_values_before_names(keys: KeyClassifier, patterns: Iterable[re.Pattern[str]], text: str) -> MatchSpans:
    for match in (match for pattern in patterns for match in pattern.finditer(text)):
        group = next(group for group in range(1, 4) if match[group])
        if keys.is_credential(match["name"], match[group]):
            yield match.span(group)


def find_json_values_before_names(keys: KeyClassifier, text: str) -> MatchSpans:
    return _find_values_before_names(keys, _VALUE_THEN_NAME[1:], text)


def build_name_member_trigger(key_pattern: str) -> str:
    return _NAME_MEMBER_TRIGGER.replace("{key}", f"(?i:{key_pattern})")


_INI_SECTION = re.compile(
    r"^ {0,2}\[[\w .:/-]{1,100}+\]$(?:\n {0,2}(?:[\w.-]++(?: *+=.*+)?|[#;].*+|)$)++", re.MULTILINE
)
_INI_OPTION = re.compile(rf"""^ *+{_NAME} *+= *+(?![$%<(\[{{]|[\w.]++[(\[].*[)\]]$)([^\s"']++) *+$""", re.MULTILINE)


def _find_ini_values(keys: KeyClassifier, text: str) -> MatchSpans:
    """Find values in INI sections (my.cnf, .pypirc), where `password = swordfish` is a literal and not a variable."""
    for section in _INI_SECTION.finditer(text):
        options = _INI_OPTION.finditer(text, *section.span())
        yield from (option.span(2) for option in options if _is_credential(keys, option))


_NETRC_ENTRY = re.compile(
    r"(?<![\w-])(?:machine[ \t]++\S++|default(?=\s++login)|^ *+(?=login[ \t]))"
    r"(?P<fields>(?:\s*+(?:login|account|port|protocol)[ \t]++\S++){0,4}+)"
    rf"\s*+password[ \t]++(?![=:] ){ARGUMENT}(?=[ \t]*+(?:$|[\"'#\\]|(?:login|machine|account|default)\b))",
    re.MULTILINE,
)
_GENERATED_PASSWORD = re.compile(r"(?![$<\[{/])(?=\D*\d)(?=[^A-Za-z]*[A-Za-z])[^(]{7,}[^.,:(]")
_PASSWORD_LINE = re.compile(r"""^[ \t]*+(?:password|(requirepass|masterauth))[ \t]++"?([^\s"]++)"?$""", re.MULTILINE)


def _find_netrc_passwords(text: str) -> MatchSpans:
    """Find passwords in .netrc entries, in single .netrc lines from grep, and in redis.conf."""
    yield from (entry.span(entry.lastindex or 0) for entry in _NETRC_ENTRY.finditer(text) if has_value(entry))
    for line in _PASSWORD_LINE.finditer(text):
        if is_real_value(line[2]) if line[1] else _GENERATED_PASSWORD.fullmatch(line[2]):
            yield line.span(2)


_POSTGRES_PORT = r"(?:\d{4,5}|\*)"
_PGPASS_FIELDS = r":(?:[A-Za-z_][\w-]*|\*):(?:[A-Za-z_][\w.@-]*|\*):"

_PGPASS = Detector(
    CREDENTIAL,
    (r":\d{4,5}:[A-Za-z_*][\w-]*:", r":\*:"),  # with all fields, it slows the scan of JSON
    compile_finder(
        rf"""(?m)(?<=[\w*])(?!:\*:\*:\*:[\w*]++:)"""
        rf""":{_POSTGRES_PORT}{_PGPASS_FIELDS}([^\s"']{{1,256}}+)(?=$|["'])""",
        has_value,
    ),
    level=Level.NO_LINE_SUFFIX,  # host:port: has the syntax of grep's path:line:
)
_BASIC_AUTH_TUPLE = Detector(
    CREDENTIAL,
    (r"""(?:auth=|BasicAuth)\(\\*["']""",),
    compile_finder(r"""(?:auth=|BasicAuth)\(["'][^"'\n]*+["'], ?(?:"([^"\n]++)"|'([^'\n]++)')\)""", has_value),
    level=Level.UNESCAPED,
)


def build_detectors(keys: KeyClassifier, key_pattern: str) -> Iterator[Detector]:
    """Yield the detectors. `key_pattern` matches the suffix of each key that `keys` can classify as sensitive."""

    def build_detector(find_spans: Callable[[str], MatchSpans], *triggers: str) -> Detector:
        expanded = tuple(trigger.replace("{key}", f"(?i:{key_pattern})") for trigger in triggers)
        return Detector(CREDENTIAL, expanded, find_spans, level=Level.NO_LINE_PREFIX)

    for trigger, pattern in _NAMED_VALUES:
        yield build_detector(partial(_find_named_values, keys, re.compile(pattern, re.MULTILINE)), trigger)
    yield build_detector(partial(_find_ini_values, keys), r"{key} *= *[^\s\"'\\]")
    yield build_detector(
        _find_netrc_passwords,
        rf"(?:login|machine){_SEPARATOR}[^\s\\]+(?:[\r\n]|\\+[rn]|{_SEPARATOR}password)",
        rf"password{_SEPARATOR}[^\s\d]*\d",
        "requirepass |masterauth ",
    )
    yield build_detector(partial(_find_values_after_names, keys), _NAME_MEMBER_TRIGGER)
    yield Detector(  # at this level, the dash that starts a YAML item is not yet stripped as a diff marker
        CREDENTIAL,
        (build_name_member_trigger(key_pattern),),
        partial(_find_values_before_names, keys, _VALUE_THEN_NAME),
        level=Level.NO_LINE_SUFFIX,
    )
    yield _PGPASS
    yield _BASIC_AUTH_TUPLE
