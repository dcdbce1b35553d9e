"""Normalization of the trace id and span id formats that clients send."""

import base64
import re

import numpy as np

from threadledger.records.arrays import Array

TRACE_ID_BYTES, SPAN_ID_BYTES = 16, 8
NO_TRACE_ID = "a span has no usable trace id (16 bytes, not all zero)"
NO_SPAN_ID = "a span has no usable span id (8 bytes, not all zero)"

_LOWERCASE_HEX = re.compile("[0-9a-f]+")
_HEX = re.compile(r"(?:0[xX])?([0-9a-fA-F]+)")
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]+={0,2}")


def from_text(text: str, size: int) -> str:
    """Return the id as lowercase hex, or "" if it is invalid. Hex input may contain dashes or omit leading zeros."""
    if len(text) == size * 2 and _LOWERCASE_HEX.fullmatch(text):
        return text if text.strip("0") else ""
    unpadded = text.rstrip("=")
    is_base64 = len(unpadded) == -(-size * 4 // 3) or (unpadded != text and len(unpadded) == -(-SPAN_ID_BYTES * 4 // 3))
    if is_base64 and _BASE64.fullmatch(text):
        return from_bytes(base64.urlsafe_b64decode(unpadded + "=="), size)
    digits = _HEX.fullmatch(text.strip().replace("-", ""))
    if not digits or len(digits[1]) < SPAN_ID_BYTES * 2 - 3:
        return ""
    significant = digits[1].lstrip("0").lower()
    return significant.zfill(size * 2) if 0 < len(significant) <= size * 2 else ""


def to_uint64(span_ids: bytes) -> Array:
    """Convert concatenated span ids to integers."""
    return np.frombuffer(span_ids, ">u8").astype(np.uint64)


def from_bytes(raw: bytes, size: int) -> str:
    """Return the id as lowercase hex, or "". Also accept a 64-bit trace id, and an id that was sent as text."""
    if len(raw) in (size, SPAN_ID_BYTES):
        return raw.hex().zfill(size * 2) if any(raw) else ""
    return from_text(raw.decode("latin-1"), size)
