"""Events of a log: links to other logs, restores, key rotations, rebuilds and records that were set aside."""

from typing import Any

from threadledger.records.attested.base import SeqRanges, ServerRecord, envelope


class LinkRecord(ServerRecord):
    """A record that orders its log after other logs, whatever the clock did."""

    AFFECTS_DERIVATION = True
    IS_CACHED_LOCALLY = True


class LogLinked(LinkRecord):
    NAME = "threadledger.log.linked"

    min_time_ns: int = envelope()
    end_seqs: dict[str, int] = envelope()


class StoreRestored(LinkRecord):
    NAME = "threadledger.restore"

    actor: str = envelope()
    credential: str | None = envelope(default=None)
    backup_time: str = envelope("taken")
    """An ISO 8601 timestamp."""
    log_sizes: dict[str, int] = envelope("logs")
    public_key: str = envelope()
    later_records: dict[str, Any] | None = envelope(default=None)
    """The result of replaying the safety journal."""
    voided_approvals: int | None = envelope(default=None)


class SealKeyRotated(ServerRecord):
    NAME = "threadledger.seal_key.rotated"

    actor: str = envelope()
    credential: str | None = envelope(default=None)
    log_id: str = envelope()
    handover: str = envelope()
    """The signed note by which the previous key endorses the new one."""


class TablesRebuilt(ServerRecord):
    NAME = "threadledger.rebuild"

    actor: str = envelope()
    credential: str | None = envelope(default=None)


class LossAccepted(ServerRecord):
    """The operator started the server although a start-up check found data missing."""

    NAME = "threadledger.loss.accepted"

    actor: str = envelope(default="operator")
    lost: list[str] = envelope()


class RecordsSetAside(ServerRecord):
    """ClickHouse rejected `count` records from `first_seq` on, which are now in a file."""

    NAME = "threadledger.set_aside"
    AUTHORIZES_DELETION = True

    log_id: str = envelope()
    first_seq: int = envelope()
    count: int = envelope()
    reason: str = envelope()


class SetAsideReplayed(ServerRecord):
    """The records of a set-aside file follow this record in the log."""

    NAME = "threadledger.set_aside.replayed"

    actor: str = envelope()
    credential: str | None = envelope(default=None)
    file_name: str = envelope("file")
    records: SeqRanges = envelope()
    """Their original sequence numbers."""
    discarded_bytes: int = envelope()
