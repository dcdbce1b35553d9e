"""Appends and queries attested records: those that the server itself writes to the log."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import cast

from threadledger.errors import UnavailableError
from threadledger.pipeline.log_linker import LogLinker
from threadledger.processors.derivation.record_order import sort_records
from threadledger.records.attested import registry
from threadledger.records.attested.base import AttestedRecord
from threadledger.records.batch import Batch
from threadledger.records.record import Kind, Record
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.local.spool import Spool
from threadledger.storage.queries import audit_log as audit_queries
from threadledger.storage.queries import records as record_queries

CLICKHOUSE_UNAVAILABLE = "ClickHouse cannot be reached"


class AuditLog:
    """A query sees a record as soon as `append` returns, whether or not it has been flushed to ClickHouse."""

    def __init__(self, client: ClickHouseClient, spool: Spool, require_writable: Callable[[], None]) -> None:
        """`require_writable` raises if this server must not append, because another coordinator has replaced it."""
        self.listeners: list[Callable[[Iterable[Record]], None]] = []
        """Called with the attested records that this server appends or reads."""
        self.append_listeners: list[Callable[[int], None]] = []
        """Called with the last sequence number of each append."""
        self.linker = LogLinker(client, spool.log_id, self.append)
        self._client, self._spool, self._require_writable = client, spool, require_writable
        self._append_lock = threading.Lock()
        self._unflushed_records: list[Record] = []
        self._cached_records: list[Record] | None = None

    def load_spool(self) -> None:
        """Load the attested records that are in the spool. Call this once, before anything is appended."""
        self._unflushed_records = [
            record
            for batch in self._spool.iter_unreleased_batches()
            for record in batch.filter_by_kind(Kind.ATTESTED).to_records()
        ]

    def use_cache(self, cached_records: list[Record]) -> None:
        """Query `cached_records` instead of ClickHouse, and refuse appends, until `use_database` is called."""
        self._cached_records = cached_records

    @property
    def is_using_cache(self) -> bool:
        return self._cached_records is not None

    def use_database(self) -> None:
        self._cached_records = None

    def append[Attested: AttestedRecord](self, record: Attested, attached: Batch | None = None) -> Attested:
        """Append `record` without redaction, and return it as stored once it is synced to the spool.

        The records of `attached` follow it in the same spool frame, so a crash keeps either all of them or none.
        """
        return type(record).from_record(self._append_record(record.to_record(), attached))

    def query[Attested: AttestedRecord](
        self, *record_types: type[Attested], start_seqs: Mapping[str, int] | None = None
    ) -> list[Attested]:
        """Return the records of `record_types` and of their subclasses. See `load_records`."""
        records = self.load_records(registry.get_names(*record_types), start_seqs)
        return cast(list[Attested], [registry.parse_record(record) for record in records])

    def load_records(self, names: Iterable[str], start_seqs: Mapping[str, int] | None = None) -> list[Record]:
        """Return the records with these `names` in log order, which does not depend on the clock.

        `start_seqs` maps a log id to the first sequence number to read.
        """
        names, start_seqs = set(names), start_seqs or {}
        queried_names = names.union(registry.LINK_NAMES)
        # Read the spool first: a concurrent flush moves records from there to ClickHouse.
        start_seq = max(self._spool.first_seq, start_seqs.get(self._spool.log_id, 0))
        records = [record for record in self._unflushed_records if record.seq >= start_seq]
        if (cached_records := self._cached_records) is None:
            records += record_queries.load_attested_records(self._client, sorted(queried_names), start_seqs)
        elif names.issubset(registry.LOCALLY_CACHED_NAMES):
            records += [record for record in cached_records if record.seq >= start_seqs.get(record.log_id, 0)]
        else:
            raise UnavailableError(CLICKHOUSE_UNAVAILABLE)
        by_pointer = {(record.log_id, record.seq): record for record in records if record.name in queried_names}
        if cached_records is None:
            self._notify_listeners(by_pointer.values())
        return [record for record in sort_records(by_pointer.values()) if record.name in names]

    def list_trail_entries(
        self, tenant: str, include_server_wide: bool, before_time: int, limit: int
    ) -> list[tuple[int, Record]]:
        """Return a page of the flushed records that are in the audit trail, newest first, with their logical times."""
        return audit_queries.list_entries(self._client, tenant, include_server_wide, before_time, limit)

    def _append_record(self, record: Record, attached: Batch | None) -> Record:
        if self.is_using_cache:
            raise UnavailableError(CLICKHOUSE_UNAVAILABLE)
        self._require_writable()
        self.linker.link_if_clock_is_behind()
        with self._append_lock:
            batch = Batch.from_records([record])
            batch = self._spool.append(Batch.concat([batch, attached]) if attached else batch)
            appended_records = (batch.filter_by_kind(Kind.ATTESTED) if attached else batch).to_records()
            first_seq = self._spool.first_seq
            unflushed_records = [unflushed for unflushed in self._unflushed_records if unflushed.seq >= first_seq]
            self._unflushed_records = unflushed_records + appended_records
        self._notify_listeners(appended_records)
        for listener in self.append_listeners:
            listener(appended_records[-1].seq)
        return appended_records[0]

    def _notify_listeners(self, records: Iterable[Record]) -> None:
        for listener in self.listeners:
            listener(records)
