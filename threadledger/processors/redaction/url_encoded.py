"""Secrets in percent-encoded text: a URL inside a URL, a form, JSON in a query."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

from threadledger.processors.redaction.detector import Detector, MatchSpans
from threadledger.processors.redaction.rules import CREDENTIAL, PAYMENT_CARD

# Most encoded text is not sensitive, so the triggers are only the encoded forms of secret indicators.
TRIGGERS = {
    CREDENTIAL: (
        r"(?i)(?:password|passwd|pwd|secret|token|key|authorization|cookie|sig)(?:%(?:25)?(?:2[27]|5D))*%(?:25)?3[AD]",
        r"(?i)(?:password|secret|token|key)%5D=",
        r"(?i)%(?:25)?3A[\w%.~!*-]+%(?:25)?40",
        r"PRIVATE(?:\+|%20)KEY|Bearer\+",
    ),
    PAYMENT_CARD: (r"\d{4}\+\d{4,6}(?:\+|%20)\d{4}", r"\d{4}%20\d{4,6}(?:\+|%20)\d{4}"),  # one alternation scans slower
}

_WORD = re.compile(r"[\w%+.~!*/=&:@-]++", re.ASCII)
_ESCAPE = re.compile(r"%(?:25)*([0-9A-Fa-f]{2})|\+")


def build_detector(data_class: str, detectors: Sequence[Detector]) -> Detector:
    """Build a detector that applies the `detectors` of `data_class` to percent-decoded text."""
    return Detector(
        data_class,
        TRIGGERS[data_class],
        partial(
            _find_in_encoded_text,
            [detector for detector in detectors if detector.name == data_class and not detector.keywords],
        ),
    )


def _find_in_encoded_text(detectors: Sequence[Detector], text: str) -> MatchSpans:
    for word in _WORD.finditer(text):
        if "%" not in word[0] and "+" not in word[0]:
            continue
        decoded = _ESCAPE.sub(lambda escape: chr(int(escape[1] or "20", 16)), word[0])
        # The decoded offset of each escape, and the cumulative shift of the text after it.
        decoded_offsets, shifts = [], [word.start()]
        for escape in _ESCAPE.finditer(text, *word.span()):
            decoded_offsets.append(escape.start() - shifts[-1])
            shifts.append(shifts[-1] + len(escape[0]) - 1)
        for detector in detectors:
            for start, end in detector.find_spans(decoded):
                yield (
                    start + shifts[bisect_left(decoded_offsets, start)],
                    end + shifts[bisect_left(decoded_offsets, end)],
                )
