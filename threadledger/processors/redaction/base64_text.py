"""Credentials in base64 that decodes to text. Images, PDFs and other binary data are not modified."""

import base64
import re
import string
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate

from threadledger.processors.redaction.detector import Detector, MatchSpans
from threadledger.processors.redaction.normalization import Level
from threadledger.processors.redaction.private_keys import INTEGER_LITERALS, is_rsa_fragment
from threadledger.processors.redaction.rules import CREDENTIAL

# A shorter value is replaced entirely. In a longer one, only the digits that encode the credential are.
_MAX_VALUE_LENGTH = 512
_MIN_LINE_WIDTH, _MAX_LINE_WIDTH, _MAX_PREFIX_LENGTH = 40, 200, 400
_KEY_LINE_WIDTHS = (64, 70)  # PEM and OpenSSH
_MAX_KEY_LINE_COUNT = 100

_ALPHABET = string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/"
_KEYWORDS = ("passw", "secret", "token", "api_key", "api-key", "apikey", "_key", "cookie", "bearer ", "_pass", "pwd=")
_LITERALS = ("://", "PRIVATE KEY", '"auth"', "apiKey", "ApiKey", "Key=", "Basic ", "eyJhb", "eyJ0e", "eyJra")
_PROGRAM_LITERALS = (":5432:", "mysql ", "curl -", "sshpass", "redis-")

_RUN = re.compile(r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{16,}+={0,2}")
_URL_SAFE_RUN = re.compile(r"(?<![\w-])(?=[A-Za-z0-9]{16,}+[_-])[\w-]++={0,2}(?![\w.+/-])", re.ASCII)
_NEXT_LINE = re.compile(
    rf"""\n(?:[^\n]{{0,{_MAX_PREFIX_LENGTH}}}?(?<![A-Za-z0-9+/]))??([A-Za-z0-9+/]++={{0,2}})(?=$|["'])""", re.MULTILINE
)
_BINARY = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_FROM_URL_SAFE = str.maketrans("-_", "+/")


def _build_triggers(literal: bytes) -> Iterator[str]:
    """Yield a pattern for the base64 of `literal` at each of the three byte alignments."""
    for leading_bit_count in (0, 2, 4):
        bits = "." * leading_bit_count + "".join(f"{byte:08b}" for byte in literal)
        digits = [bits[start : start + 6].ljust(6, ".") for start in range(0, len(bits), 6)]
        if len(literal) > 3:  # selective enough without the partly known digits
            digits = [digit for digit in digits if "." not in digit]
        yield "".join(
            f"[{''.join(character for value, character in enumerate(_ALPHABET) if re.match(digit, f'{value:06b}'))}]"
            if "." in digit
            else re.escape(_ALPHABET[int(digit, 2)])
            for digit in digits
        )


def _find_blocks(text: str) -> Iterator[list[tuple[int, int]]]:
    """Yield the line spans of each base64 value, without line prefixes."""
    position = 0
    while run := _RUN.search(text, position):
        lines = [_strip_diff_marker(text, *run.span())]
        width = lines[0][1] - lines[0][0]
        while (
            _MIN_LINE_WIDTH <= width <= _MAX_LINE_WIDTH
            and lines[-1][1] - lines[-1][0] == width
            and text[lines[-1][1] - 1] != "="
            and (line := _NEXT_LINE.match(text, lines[-1][1]))
        ):
            start, end = _strip_diff_marker(text, *line.span(1))
            if end - start > width or (end - start < width and _decode_text(text[start:end]) is None):
                break
            lines.append((start, end))
        position = lines[-1][1]
        yield lines
    yield from ([run.span()] for run in _URL_SAFE_RUN.finditer(text))


def _strip_diff_marker(text: str, start: int, end: int) -> tuple[int, int]:
    """Strip leading `+` characters as diff markers if the length is otherwise not a multiple of 4."""
    if end - start == 70 or (end - start == 71 and text[start] == "+"):  # OpenSSH
        return end - 70, end
    excess = (end - start) % 4
    return (start + excess, end) if text.startswith("+" * excess, start) else (start, end)


def _decode_bytes(digits: str) -> bytes:
    digits = digits.replace("=", "").translate(_FROM_URL_SAFE)
    return base64.b64decode(digits[: len(digits) - (len(digits) % 4 == 1)] + "==")


def _decode_text(digits: str) -> str | None:
    """Decode `digits` to Latin-1, so that offsets are byte offsets. Return None unless the bytes are UTF-8 text."""
    data = _decode_bytes(digits)
    # Truncation can split one character at either end.
    if _BINARY.search(data) or "\ufffd" in data.decode(errors="replace")[3:-1] or data.startswith(b"%PDF"):
        return None
    return data.decode("latin-1")


def _find_encoded(find_credentials: Callable[[str], MatchSpans], text: str) -> MatchSpans:
    for lines in _find_blocks(text):
        digits = "".join(text[start:end] for start, end in lines)
        is_key_width = 1 < len(lines) <= _MAX_KEY_LINE_COUNT and lines[0][1] - lines[0][0] in _KEY_LINE_WIDTHS
        if is_key_width and any(is_rsa_fragment(_decode_bytes(digits[alignment:])) for alignment in (0, 2)):
            yield lines[0][0], lines[-1][1]
            continue
        for alignment in range(4):
            if _decode_text(digits[alignment : alignment + 64]) and (decoded := _decode_text(digits[alignment:])):
                break
        else:
            continue
        line_offsets = [0, *accumulate(end - start for start, end in lines)]
        for start, end in find_credentials(decoded):
            first, last = alignment + start // 3 * 4, alignment + (end + 2) // 3 * 4
            if len(digits) <= _MAX_VALUE_LENGTH:
                first = 0
            if len(digits) <= _MAX_VALUE_LENGTH or last + 4 >= len(digits):
                last = len(digits)
            first_line, last_line = bisect_right(line_offsets, first) - 1, bisect_right(line_offsets, last - 1) - 1
            yield (
                lines[first_line][0] + first - line_offsets[first_line],
                lines[last_line][0] + last - line_offsets[last_line],
            )


def build_detector(find_credentials: Callable[[str], MatchSpans], literals: Iterable[str]) -> Detector:
    """Build a detector that runs `find_credentials` on base64 that encodes a sensitive key or one of `literals`."""
    keywords = (variant for word in _KEYWORDS for variant in (word, word.upper(), word.capitalize()))
    encoded = sorted({literal[:6].encode() for literal in (*keywords, *_LITERALS, *_PROGRAM_LITERALS, *literals)})
    encoded += [literal.encode("latin-1") for literal in INTEGER_LITERALS]
    triggers = tuple(trigger for literal in encoded for trigger in _build_triggers(literal))
    return Detector(CREDENTIAL, triggers, partial(_find_encoded, find_credentials), level=Level.UNESCAPED)
