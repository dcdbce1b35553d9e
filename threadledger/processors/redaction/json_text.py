"""Navigate JSON text without parsing it, so that an edit preserves all other bytes."""

import json
import re
from collections.abc import Iterable, Iterator

_STRING = r'"[^"]*+"'
_UNQUOTED_SCALAR = r"-?+(?:\d[\d.eE+-]*+|Infinity)|true|false|null|NaN"
# More permissive than the grammar: the text may be truncated anywhere, and Python writes NaN.
_JSON = re.compile(
    rf'(?:[\s{{}}\[\],:]*+(?:{_STRING}|{_UNQUOTED_SCALAR})\s*+(?:[,:}}\]]|\Z))*+[\s{{}}\[\],:]*+(?:"[^"]*+|[a-z.]{{0,5}})',
    re.ASCII,
)
_JSON_START = re.compile(r'\s*+[{\["]')
# The value in a name-value pair, such as a header, if it is too random to be the next name in a list.
PAIRED_SECRET = r"(?=[\w+/=.-]{0,200}?[A-Za-z]\d++[A-Za-z])[\w+/=.-]{20,}+"
_TOKEN = re.compile(
    r'(?P<open>[{\[])|(?P<close>[}\]])|(?P<scalar>"(?P<option>--)?[^"]*+"?|[\w.+-]++)'
    r'(?:(?P<key>\s*+:)|(?P<pair>\s*+,(?:\s*+"[vV]alue"\s*+:|(?(option)(?=\s*+"[^-])|'
    rf'(?=\s*+"{PAIRED_SECRET}"\s*+\])))))?'
)
_KEY_SEPARATOR = re.compile(r"\s*+:\s*+(?:\[\s*+)?")
_TRUNCATED_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{0,3})?\Z")


class JsonText:
    """JSON text, possibly truncated."""

    def __init__(self, text: str, masked: str) -> None:
        self.text = text
        self.masked = masked

    @classmethod
    def from_text(cls, text: str) -> JsonText | None:
        if not _JSON_START.match(text):
            return None
        # After these two escapes are masked, every quote delimits a string.
        masked = text.replace("\\\\", "__").replace('\\"', "__")
        return cls(text, masked) if _JSON.fullmatch(masked) else None

    def find_string_starts(self, offsets: Iterable[int]) -> Iterator[int]:
        """Yield the start of the string that contains, or else precedes, each of `offsets`."""
        position, quote_count, previous_start = 0, 0, -1
        for offset in sorted(offsets):
            new_quote_count = self.masked.count('"', position, offset + 1)
            if new_quote_count:
                quote_count += new_quote_count
                start = self.masked.rfind('"', 0, offset + 1)
                start = start if quote_count % 2 else self.masked.rfind('"', 0, start)
                if start != previous_start:
                    yield (previous_start := start)
            position = offset + 1

    def find_key(self, start: int) -> str | None:
        """Return the key directly before the value at `start`, or before the array whose first element it is."""
        closing = self.masked.rfind('"', 0, start)
        if closing < 0 or not _KEY_SEPARATOR.fullmatch(self.masked, closing + 1, start):
            return None
        return self.decode_string(self.masked.rfind('"', 0, closing), closing + 1)

    def iter_tokens(self, start: int) -> Iterator[re.Match[str]]:
        """Iterate over the brackets and scalars from `start`. `lastgroup` is open, close, scalar, key or pair."""
        return _TOKEN.finditer(self.masked, start)

    def decode_string(self, start: int, end: int) -> str:
        """Decode the string from `start` to `end`. The range includes its quotes."""
        if self._is_closed(start, end):
            end -= 1
        elif truncated_escape := _TRUNCATED_ESCAPE.search(self.masked, max(start, end - 5), end):
            end = truncated_escape.start()
        content = self.text[start + 1 : end]
        if "\\" not in content:
            return content
        try:
            return str(json.loads(f'"{content}"', strict=False))
        except ValueError:
            return content

    def encode_replacement(self, start: int, end: int, value: str) -> str:
        """Encode `value` as a JSON string that replaces the scalar from `start` to `end`."""
        quoted = json.dumps(value, ensure_ascii=self.text[start:end].isascii())
        quoted = quoted.encode(errors="backslashreplace").decode()  # a lone surrogate stays escaped
        return quoted if self.text[start] != '"' or self._is_closed(start, end) else quoted[:-1]

    def _is_closed(self, start: int, end: int) -> bool:
        return end - start > 1 and self.masked[end - 1] == '"'
