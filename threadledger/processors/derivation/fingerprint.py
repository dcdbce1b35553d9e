"""A keyed digest of a record as it was sent, which distinguishes a retry from a different span with the same id."""

import hmac

import orjson

from threadledger.records.record import Record, to_nested_value

FINGERPRINT = "@fingerprint"
REDACTED = "@redacted"

_SERVER_KEY_PREFIXES = ("@lifted.", REDACTED)


def compute_fingerprint(record: Record, key: bytes) -> str:
    """Return the HMAC of `record` under `key`, independent of attribute order and of the redaction rules.

    Redaction stores the digest in each record that it changes, since it cannot be computed afterwards.
    """
    if stored_digest := record.attributes.get(FINGERPRINT):
        return str(stored_digest)
    attributes = {
        name: to_nested_value(value) if type(value) is float else value
        for name, value in record.attributes.items()
        if not name.startswith(_SERVER_KEY_PREFIXES)
    }
    original_fields = (
        (record.tenant, record.kind, record.trace_id, record.span_id, record.parent_span_id),
        (record.name, record.start, record.end, record.span_kind, record.status, record.flags),
        record.source,
        attributes,
    )
    canonical = orjson.dumps(original_fields, default=to_nested_value, option=orjson.OPT_SORT_KEYS)
    return hmac.digest(key, b"fingerprint\0" + canonical, "sha256")[:16].hex()
