"""Passwords in command lines and SQL statements."""

import re

from threadledger.processors.redaction.detector import Detector, MatchSpans, compile_finder
from threadledger.processors.redaction.normalization import Level
from threadledger.processors.redaction.rules import CREDENTIAL
from threadledger.processors.redaction.sensitive_keys import is_real_value

# A shell word. A quote that is followed by a delimiter closes an enclosing string and opens no value.
ARGUMENT = (
    r"""(?:"(?![\s,;)}\]])([^"\n]{1,512}+)"|'(?![\s,;)}\]])([^'\n]{1,512}+)'"""
    r"""|["']?(?![-,)}\]<>$])((?:[^\s"'`\\;|<]|<(?!/))++))"""
)
_USER_PASSWORD = (
    r"""(?:"[^\s:"]{0,128}+:([^"\n]++)"|'[^\s:']{0,128}+:([^'\n]++)'|[^\s:"']{0,128}+:(?!//)([^\s"'`\\]++))"""
)

# The program, and the option with its value.
_PASSWORD_OPTIONS = {
    r"(?:mysql|mariadb)(?:-?(?:dump|admin|import|show|check)|sh)?": rf"-p(?![\d.]++:\d){ARGUMENT}",
    r"(?:docker|podman|buildah|skopeo|nerdctl|oras|registry|az|oc|cf) login": rf"-p[ =]?{ARGUMENT}",
    r"mongo(?:sh|dump|restore|export|import)?": rf"-p (?![\d.]++:\d){ARGUMENT}",
    r"sshpass": rf"\A +-p ?{ARGUMENT}",
    r"(?:redis|valkey)-server": rf"--(?:requirepass|masterauth) {ARGUMENT}",
    r"(?:redis|valkey)-(?:cli|benchmark)": rf"(?:-a|--pass) {ARGUMENT}",
    r"sqlcmd|mosquitto_[ps]ub|ipmitool": rf"-P ?{ARGUMENT}",
    r"ldap(?:search|add|modify|delete|whoami)": rf"-w ?{ARGUMENT}",
    r"keytool|jarsigner": rf"-(?:src|dest)?(?:store|key)pass {ARGUMENT}",
    r"openssl": rf"-pass(?:in|out|word)? pass:{ARGUMENT}",
    r"curl": rf"(?:-[a-zA-Z]{{0,6}}[uU] ?|--(?:proxy-)?user[ =]){_USER_PASSWORD}",
    r"create secret": rf"""--from-literal[ =](?:"[\w.-]++=([^"\n]++)"|'[\w.-]++=([^'\n]++)'|[\w.-]++={ARGUMENT})""",
    r"gh secret set": rf"(?:-b|--body)[ =]{ARGUMENT}",
}


def _allow_repeated_spaces(pattern: str) -> str:
    return re.sub(r"(\[ =\]| )([?+]?)", lambda space: space[1] + ("*+" if space[2] == "?" else "++"), pattern)


_PROGRAM = re.compile(
    r"(?<!\w)(?:" + "|".join(f"({_allow_repeated_spaces(program)})" for program in _PASSWORD_OPTIONS) + r")(?= )"
)
_OPTIONS = [re.compile(rf"(?:\A|(?<= )){_allow_repeated_spaces(option)}") for option in _PASSWORD_OPTIONS.values()]
PROGRAM_TRIGGER = "|".join(program for program in _PASSWORD_OPTIONS if program != "curl")
_ARGUMENTS = re.compile(r"""(?:\\\n(?:[\w.-]++ ++\|)?|"[^"\n]*+"|'[^'\n]*+'|[^\n;|&`]|(?<! )&(?!&))*+""")
_MAX_COMMAND_LENGTH = 4000


def find_option_values(text: str) -> MatchSpans:
    searched_until = [0] * len(_OPTIONS)
    for program in _PROGRAM.finditer(text):
        index, start = (program.lastindex or 1) - 1, program.end()
        if start < searched_until[index]:
            continue
        arguments = _ARGUMENTS.match(text, start, start + _MAX_COMMAND_LENGTH)
        assert arguments
        searched_until[index] = arguments.end()
        for option in _OPTIONS[index].finditer(arguments[0]):
            if has_value(option):
                value_start, value_end = option.span(option.lastindex or 0)
                yield start + value_start, start + value_end


def has_value(match: re.Match[str]) -> bool:
    """Return whether the last matched group is neither empty nor a placeholder."""
    return is_real_value(match[match.lastindex or 0])


_SQL_KEYWORDS = (
    r"(?:PASSWORD|(?i:(?:with|encrypted|login) password|identified (?:with \w+ )?by|(?:user|role) [^\s;]+ password))"
)

DETECTORS = (
    Detector(
        CREDENTIAL,
        ("--password-stdin", "--with-token"),
        compile_finder(
            rf"\b(?:echo(?: -n)?|printf(?: '?%s'?)?) {ARGUMENT} ?\|"
            r"[^\n|;&]{1,300}?--(?:password-stdin|with-token)",
            has_value,
        ),
        level=Level.UNESCAPED,
    ),
    Detector(
        CREDENTIAL,
        (
            f"(?:{PROGRAM_TRIGGER}) ",
            r" (?:-[a-zA-Z]*[uU] ?|--(?:proxy-)?user[ =])[^\s:]*:",
        ),
        find_option_values,
        level=Level.NO_LINE_SUFFIX,
    ),
    Detector(
        CREDENTIAL,
        (r"(?i)password[ (]\\*'", r"""(?i)identified (?:with \w+ )?by \\*["']""", "IDENTIFIED BY "),
        compile_finder(
            rf"{_SQL_KEYWORDS.replace('+', '{1,64}')}[ (]'(?![\s,)])((?:[^'\n]|''){{1,128}}+)'"
            r'|IDENTIFIED BY (?:"(?![\s,)])([^"\n]{1,128}+)"|(?!PASSWORD|RANDOM|VALUES)(\w{4,128}+);)',
            has_value,
        ),
        level=Level.UNESCAPED,
    ),
)
