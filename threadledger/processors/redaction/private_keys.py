"""PEM, OpenSSH and PGP private keys, complete or truncated, whatever precedes each line."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

from threadledger.processors.redaction.detector import Detector, MatchSpans, compile_finder
from threadledger.processors.redaction.normalization import Level
from threadledger.processors.redaction.rules import CREDENTIAL

# The limits of the text between two parts of one key: line prefixes, armor headers or a truncation notice.
_MAX_GAP_LENGTH, _MAX_GAP_LINES = 1000, 7
_MAX_NOTICE_LENGTH = 60
_MIN_FULL_LINE_LENGTH = 40

# The first bytes of a key in base64: PKCS #1, PKCS #8 (RSA, EC, Ed25519), SEC 1 and OpenSSH.
_BODY_START = (
    r"MII[A-Za-z0-9+/]{2}[AQgw]IBA(?:AK[BC]|DANBgkqhkiG9w0BAQEFAAS)|MIG[A-Za-z0-9+/]AgEAMB[AM]GByqGSM49"
    r"|MC4CAQAwBQYDK2V[uw]|MHcCAQEEI|MIGkAgEBBD|b3BlbnNzaC1rZXktdjE"
)
# Each trigger of `DETECTOR` contains one of these.
LITERALS = ("PRIVATE KEY", "Private-Lines", "MII", "MIG", "MC4CAQ", "MHcCAQ", "b3Blbn")
_DELIMITER = re.compile(
    r"(?:-----|---- )(?P<boundary>BEGIN|END) (?P<label>[A-Z0-9 ]{1,45}?)(?:-----| ----|(?=\.\.\.|…|$))"
    rf"|(?P<putty>Private-Lines: \d+)|(?<![A-Za-z0-9/])(?={_BODY_START})|\A|\Z"
)
_BASE64_RUN = re.compile(r"(?:(?<![^\s:→])\+\+?)?+([A-Za-z0-9+/]{2,}+={0,2})")
_LINE_BREAK = re.compile(r"""[ \t"',;+\\$]*+(?:\n.*+)?""")
_BODY_START_PATTERN = re.compile(_BODY_START)


def is_random_base64(run: str) -> bool:
    """Return whether `run` has the case and digit mix of encoded bytes, unlike a word, a path or a hex digest."""
    uppercase_count = sum(map(str.isupper, run[:80]))
    other_count = uppercase_count + sum(map(str.isdigit, run[:80]))
    return uppercase_count > 1 and 4 * other_count >= len(run[:80]) and (not run.isupper() or "AAAA" in run)


def _is_private(delimiter: re.Match[str], boundary: str) -> bool:
    return delimiter["boundary"] == boundary and "PRIVATE KEY" in delimiter["label"]


def _select_body(text: str, runs: Iterable[tuple[int, int]], anchor: int, *, is_bounded: bool) -> list[tuple[int, int]]:
    """Return the `runs` that form a key body, starting at `anchor` in either direction.

    Unless `is_bounded` by a header and a footer, the body ends at the first long gap.
    """
    body: list[tuple[int, int]] = []
    for start, end in runs:
        gap = (anchor, start) if anchor <= start else (end, anchor)
        line_count = text.count("\n", *gap) if gap[1] - gap[0] <= _MAX_GAP_LENGTH else _MAX_GAP_LINES + 1
        if line_count > _MAX_GAP_LINES and not is_bounded:
            break
        run = text[start:end]
        if len(run) >= _MIN_FULL_LINE_LENGTH and is_random_base64(run):
            is_body = is_bounded or bool(line_count) or gap[1] - gap[0] <= _MAX_NOTICE_LENGTH
        elif line_count > (2 if anchor > start else 1) or (not line_count and text[slice(*gap)].strip(" +")):
            is_body = False
        elif len(run) >= 16 and text[slice(*gap)].isspace() and not text[end : end + 1].strip():
            is_body = True
        else:
            is_body = (len(run) >= 8 and is_random_base64(run)) or (bool(body) and text.startswith("=\n", end - 1))
        if is_body:
            body.append((start, end))
            anchor = end if anchor <= start else start
    return body


def _merge_lines(text: str, spans: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Merge spans on consecutive lines. Other text between two spans, such as a truncation notice, is preserved."""
    merged: list[tuple[int, int]] = []
    for start, end in spans:
        if merged and _LINE_BREAK.fullmatch(text, merged[-1][1], start):
            start = merged.pop()[0]
        merged.append((start, end))
    return iter(merged)


def find_private_keys(text: str) -> MatchSpans:
    """Find keys by their header, footer or first bytes. A header or footer without a body does not match."""
    for left, right in pairwise(_DELIMITER.finditer(text)):
        has_header, has_footer = _is_private(left, "BEGIN"), _is_private(right, "END")
        has_start = has_header or bool(left["putty"] or _BODY_START_PATTERN.match(text, left.end()))
        if not (has_start or has_footer):
            continue
        runs = [match.span(1) for match in _BASE64_RUN.finditer(text, left.end(), right.start())]
        if has_start:
            body = _select_body(text, runs, left.end(), is_bounded=has_footer)
        else:
            body = _select_body(text, reversed(runs), right.start(), is_bounded=False)[::-1]
        if has_header and not right[0] and right.start() < len(text) and not body:
            # The body starts at `right`, and is found in the next iteration.
            if right.start() - left.end() <= _MAX_GAP_LENGTH:
                yield left.start(), right.start() + 1
            continue
        if not body:
            continue
        if has_header and text.count("\n", left.end(), body[0][0]) <= _MAX_GAP_LINES:
            body[0] = (left.start(), body[0][1])
        if has_footer and text.count("\n", body[-1][1], right.start()) <= 3:
            body[-1] = (body[-1][0], right.end())
        yield from _merge_lines(text, body)


# Two consecutive large integers, each after its length in DER or in OpenSSH's format. A public key has only one.
_INTEGER_HEADER = re.compile(
    rb"\x02\x81([\x80\x81\xc0\xc1])|(?:\x02\x82|\0\0)(\x01[\0\x01\x80\x81]|\x02[\0\x01]|\0[\x80\x81\xc0\xc1])"
)
_PUBLIC_EXPONENT = (b"\x02\x03\x01\0\x01\x02", b"\0\0\0\x03\x01\0\x01")
INTEGER_LITERALS = (
    *("\x02\x81\x80", "\x02\x81\x81\0", "\x02\x81\xc1\0", "\x02\x82\x01\x01", "\x02\x82\x01\0"),
    *("\0\0\0\x81\0", "\0\0\0\xc1\0", "\0\0\x01\x01\0", "\x03\x01\0\x01\x02", "\x03\x01\0\x01\0\0"),
)


def is_rsa_fragment(data: bytes) -> bool:
    """Return whether `data` has two consecutive large integers, or an integer directly after the public exponent."""
    der_exponent, openssh_exponent = _PUBLIC_EXPONENT
    for header in _INTEGER_HEADER.finditer(data):
        start, length = header.start(), int.from_bytes(header[1] or header[2])
        if data.endswith(der_exponent, 0, start + 1):
            return True
        # In an OpenSSH public key or certificate, the key type shortly precedes the exponent.
        if start > 90 and data.endswith(openssh_exponent, 0, start) and b"ssh-rsa" not in data[start - 90 : start]:
            return True
        following = _INTEGER_HEADER.match(data, header.end() + length)
        if following and len(set(data[header.end() : following.start()])) > 80:
            return True
    return False


HEX_DUMP_DETECTOR = Detector(  # openssl pkey -text
    CREDENTIAL,
    (r"(?:priv|privateExponent|prime[12]|exponent[12]|coefficient):(?:[\r\n]|\\+[rn])",),
    compile_finder(
        r"\b(?:priv|privateExponent|prime[12]|exponent[12]|coefficient):\n.{0,200}?    "
        r"((?:[0-9a-f]{2}:(?:\n.{0,200}?    (?=[0-9a-f]{2}))?){8,}+[0-9a-f]{0,2})"
    ),
    level=Level.NO_LINE_SUFFIX,
)

DETECTOR = Detector(
    CREDENTIAL,
    ("PRIVATE KEY(?: BLOCK)?(?:-----| ----)", r"Private-Lines: \d", _BODY_START),
    find_private_keys,
    level=Level.UNESCAPED,
)
