"""Tokens and private keys that are split between the chunks of a stream."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

from threadledger.processors.redaction import credentials
from threadledger.processors.redaction.detector import MatchSpans
from threadledger.processors.redaction.normalization import Level, NormalizedText
from threadledger.processors.redaction.private_keys import find_private_keys, is_random_base64

_UNAMBIGUOUS_PREFIXES = [
    {"sk-": "[^a-z]sk-", "g?sk_": "[^a-z]g?sk_"}.get(prefix, prefix) for prefix in credentials.TOKEN_PREFIXES
]  # not the "sk_" of "task_id"

# A string that ends inside a token, or a member that stream events have.
TRIGGERS = (
    *(rf"""{prefix}[\w.-]*\\*["'],? ?[\\"'}}\]]""" for prefix in _UNAMBIGUOUS_PREFIXES),
    r"""(?:[cC]hunks?|[dD]elta|new_token)\\*["']""",
    r"""[" =]sk\\*["'][^-]{0,200}["']-""",
    r"""[" =]gh[pousr]\\*["']""",
    r"""PRIVATE KEY(?: BLOCK)?-----(?:\\+[rn])*\\*["']""",
)

_MAX_TOKEN_LENGTH = 4096
_PREFIX = re.compile("|".join([*credentials.TOKEN_PREFIXES, "eyJ"]))
_TOKEN = re.compile(f"{credentials.ANY_TOKEN}|{credentials.JWT}", re.ASCII)
_WORD = re.compile(r"[A-Z]?[a-z]++(?:[_.-][a-z0-9]++)*+|[A-Z]++(?:[_-]\d++)?|[\d.-]++")
_STRING = re.compile(r"""(?<=[\[{(,:=])\s*+(?:"((?:[^"\\\n]++|\\.)*+)"|'((?:[^'\\\n]++|\\.)*+)')(\s*+:)?""")


def _is_continuation(fragment: str) -> bool:
    return not _WORD.fullmatch(fragment) and (len(fragment) < 12 or is_random_base64(fragment))


def _find_tokens(text: str, boundaries: Sequence[int], find_credentials: Callable[[str], MatchSpans]) -> MatchSpans:
    position = 0
    while prefix := _PREFIX.search(text, position):
        match = _TOKEN.match(text, prefix.start(), prefix.start() + _MAX_TOKEN_LENGTH)
        if not match:
            position = prefix.end()
            continue
        start, end = match.span()
        index = bisect_left(boundaries, start)
        is_chunk_start = boundaries[index] == start
        if not is_chunk_start and text[start - 1].isalnum():
            position = min(end, boundaries[index])
            continue
        # End the match before a chunk that contains another credential, so that it does not consume that credential's
        # prefix or key.
        for boundary, next_boundary in pairwise(
            boundaries[bisect_right(boundaries, start) : bisect_left(boundaries, end) + 1]
        ):
            if any(boundary + first < end + 16 for first, _ in find_credentials(text[boundary:next_boundary])):
                end = boundary
                break
        position = end
        if not _TOKEN.fullmatch(text, start, end) or not credentials.is_token(match, is_value_start=is_chunk_start):
            continue
        while (boundary := boundaries[bisect_left(boundaries, end) - 1]) > start and _TOKEN.fullmatch(
            text, start, boundary
        ):
            if _is_continuation(text[boundary:end]):
                break
            end = boundary
        yield start, end


def find_fragments(
    chunks: Sequence[str], find_credentials: Callable[[str], MatchSpans]
) -> Iterator[tuple[int, int, int]]:
    """Yield the chunk index, start and end of each fragment of a credential that spans several `chunks`.

    `find_credentials` searches a single chunk.
    """
    text, boundaries = "".join(chunks), [0, *accumulate(map(len, chunks))]
    spans = list(_find_tokens(text, boundaries, find_credentials))
    if "PRIVATE KEY" in text:
        normalized = NormalizedText(text)
        keys = find_private_keys(normalized.get_text(Level.UNESCAPED))
        spans += [normalized.get_original_span(Level.UNESCAPED, *span) for span in keys]
    for start, end in spans:
        first, last = bisect_right(boundaries, start) - 1, bisect_left(boundaries, end) - 1
        for index in range(first, last + 1) if first < last else ():
            if chunks[index]:
                yield index, max(start - boundaries[index], 0), min(end - boundaries[index], len(chunks[index]))


def find_in_strings(text: str, find_credentials: Callable[[str], MatchSpans]) -> MatchSpans:
    """Find fragments in JSON, server-sent events or a repr. The strings under one member name form a stream."""
    streams: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    name = ""
    for string in _STRING.finditer(text):
        group = 1 if string[1] is not None else 2
        if string[3]:
            name = string[group]
        else:
            streams[name].append(string.span(group))
    for spans in streams.values():
        if len(spans) > 1:
            for index, start, end in find_fragments([text[start:end] for start, end in spans], find_credentials):
                yield spans[index][0] + start, spans[index][0] + end
