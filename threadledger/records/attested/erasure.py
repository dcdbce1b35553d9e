"""The records of an erasure request and of retention, and those that preserve what the removed data implied."""

from typing import Any

from threadledger.records.attested.base import (
    THREAD_KEY,
    AttestedRecord,
    ReplayedRecord,
    SeqRanges,
    ServerRecord,
    envelope,
)

type IdentityLinkRow = tuple[str, str, str, str, tuple[tuple[str, str], ...]]
"""A thread hash, the trace, span and parent span ids, and pairs of an attribute key and the digest of its value."""


class ErasureRequestRecord(ReplayedRecord):
    """One of the records of an erasure request."""

    requested_by: str | None = envelope("asked_by", default=None)
    """The actor of the original request, if the server wrote this record for records that arrived later."""
    actor: str = envelope()
    credential: str | None = envelope(default=None)
    erasure_id: str = envelope("erasure")
    reason: str = envelope()


class Erasure(ErasureRequestRecord):
    """Removes parts of the listed records of one thread."""

    NAME = "threadledger.erasure"
    AUTHORIZES_DELETION = True

    thread_id: str = envelope()
    removes: list[str] = envelope()
    """The removed parts: `content`, `personal` or both."""
    before_ns: int | None = envelope("before", default=None)
    """If set, the erasure also covers late records that started by this time."""
    heads: dict[str, int] | None = envelope(default=None)
    """The length of each log at the time of the request."""
    subject: str | None = envelope(default=None)
    """`user` or `thread`."""
    records: SeqRanges = envelope()
    spans: dict[str, list[str]] | None = envelope(default=None)
    """Tombstones: erased span ids by trace id, in hex."""
    logs: list[tuple[str, str, int]] | None = envelope(default=None)
    """Tombstones: the trace id, span id and timestamp of erased log records."""
    response_ids: list[str] | None = envelope("responses", default=None)


class UserErasure(ErasureRequestRecord):
    """Extends an erasure to the user's late records. It identifies the user by keyed digests only."""

    NAME = "threadledger.erasure.user"

    before_ns: int = envelope("before")
    heads: dict[str, int] | None = envelope(default=None)
    subject: str | None = envelope(default=None)
    user_digests: list[str] = envelope()


class DeferredErasure(ErasureRequestRecord):
    """Lists the records that an erasure selected while a legal hold covered them."""

    NAME = "threadledger.erasure.deferred"

    before_ns: int = envelope("before")
    heads: dict[str, int] = envelope()
    subject: str = envelope()
    scope: str = envelope()
    records: SeqRanges = envelope()


class Expiry(ServerRecord, ReplayedRecord):
    """Removes the content of the listed records, or the records themselves, at the end of the retention period."""

    NAME = "threadledger.expiry"
    AUTHORIZES_DELETION = True

    actor: str = envelope(default="retention")
    reason: str = envelope()
    cutoff_ns: int = envelope("cutoff")
    removes: list[str] = envelope()
    """`content` or `record`."""
    records: SeqRanges = envelope()


class IdentityLinks(ReplayedRecord):
    """Links users to threads and spans after the records that named them are erased or expired."""

    NAME = "threadledger.identity_links"

    links: list[IdentityLinkRow] = envelope()


class VerdictsRetained(ServerRecord):
    """Judgements that depend on content, for the records `first_seq` to `last_seq` of `log_id`."""

    NAME = "threadledger.retained.verdicts"

    log_id: str = envelope()
    first_seq: int = envelope()
    last_seq: int = envelope()
    generation: int = envelope()
    table: str = envelope()
    rows: list[dict[str, Any]] = envelope()


class FindingsRetained(AttestedRecord):
    """The findings of a thread whose records expire."""

    NAME = "threadledger.retained.findings"
    EXPIRES = False

    thread_id: str = envelope(THREAD_KEY)
    findings: list[dict[str, Any]] = envelope()
