"""The markers, pseudonyms and masks that replace redacted data."""

import hmac
import re

from threadledger.processors.redaction.rules import RedactionRules
from threadledger.processors.redaction.sensitive_keys import KeyTraits

_VISIBLE_SUFFIX_LENGTH = 4
_REPLACEMENT = re.compile(
    r"\[REDACTED:[a-z0-9_]{1,40}\]|\[[a-z0-9_]{1,40}-[0-9a-f]{16}\]"
    r"|\*[ ()+./-]{0,2}\*[ ()+./-]{0,2}\*|\d\.\*\.\*|[0-9a-f]:\*"
)


def was_redacted(text: str) -> bool:
    """Return whether `text` contains a redaction marker, a pseudonym or a mask."""
    return bool(_REPLACEMENT.search(text))


class Replacer:
    def __init__(self, rules: RedactionRules, key: bytes) -> None:
        self._actions = rules.actions
        self._key = key

    def __call__(self, data_class: str, text: str, key: KeyTraits) -> str:
        action = self._actions[data_class]
        # A constant marker for ids would merge distinct threads or calls.
        if action == "hash" or key.is_join_key:
            digest = hmac.digest(self._key, b"pseudonym\0" + text.encode(errors="surrogatepass"), "sha256")
            return f"[{data_class}-{digest[:8].hex()}]"
        return _mask_value(data_class, text) if action == "mask" else f"[REDACTED:{data_class}]"


def _mask_value(data_class: str, text: str) -> str:
    """Mask `text`, leaving enough visible to recognize a known value."""
    if data_class == "email":
        mailbox, _, domain = text.partition("@")
        return f"{mailbox[0] if len(mailbox) > 2 else ''}***@{domain}"
    if data_class == "ip_address":
        network = re.match(r"\w*[.:]\w*", text)
        return f"{network[0] if network else ''}{'.*.*' if '.' in text else ':*'}"
    masked_length = len(text) - _VISIBLE_SUFFIX_LENGTH if len(text) >= 2 * _VISIBLE_SUFFIX_LENGTH else len(text)
    return re.sub(r"[^ ()+./-]", "*", text[:masked_length]) + text[masked_length:]
