"""Legal holds."""

from threadledger.records.attested.base import USER_KEY, ReplayedRecord, envelope, personal


class HoldPlaced(ReplayedRecord):
    NAME = "threadledger.hold.placed"

    actor: str = envelope()
    credential: str | None = envelope(default=None)
    thread_id: str | None = envelope("held_thread", default=None)
    record_count: int | None = envelope("records", default=None)
    """The number of records that the hold covered when it was placed."""
    trace_ids: list[str] | None = envelope("traces", default=None)
    """Traces that are in a held thread only because they contain a duplicate report of one of its model calls."""
    hold_id: str = envelope("hold")
    covers_tenant: bool = envelope("everything")
    reason: str = envelope()
    user_digests: list[str] | None = envelope("held_user_digests", default=None)
    """Replaces `user` in the entries of a seal copy, which cannot be erased. Never in the log."""
    user: str | None = personal(USER_KEY, default=None)


class HoldReleased(ReplayedRecord):
    NAME = "threadledger.hold.released"

    actor: str = envelope()
    credential: str | None = envelope(default=None)
    hold_id: str = envelope("hold")
