"""Copies of data that left the server. An erasure receipt lists them."""

from threadledger.records.attested.base import AttestedRecord, ServerRecord, envelope


class DataExported(AttestedRecord):
    """A download of records or of a usage table, with the parameters of the request."""

    NAME = "threadledger.export"

    actor: str = envelope()
    credential: str | None = envelope(default=None)
    dataset: str = envelope("of")
    """`records` or `usage`."""
    record_count: int | None = envelope("records", default=None)
    format: str = envelope()
    signal: str | None = envelope(default=None)
    thread_ids: list[str] | None = envelope("thread_id", default=None)
    since: str | None = envelope(default=None)
    until: str | None = envelope(default=None)
    group_by: list[str] | None = envelope(default=None)
    filters: list[str] | None = envelope(default=None)


class EvidenceExported(AttestedRecord):
    NAME = "threadledger.evidence"
    EXPIRES = False

    actor: str = envelope()
    credential: str | None = envelope(default=None)
    thread_id: str = envelope()
    record_count: int = envelope("records")
    file_digests: dict[str, str] = envelope("files")


class BackupTaken(ServerRecord):
    NAME = "threadledger.backup"
    IN_SAFETY_JOURNAL = True  # shows a restore that the journal was kept at least until this backup

    actor: str = envelope()
    credential: str | None = envelope(default=None)
    with_seal_key: bool = envelope()
