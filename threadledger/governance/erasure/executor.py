"""Appends deletion records to the log, and applies them to the store.

A deletion is attested before any data changes, and every step is idempotent, so a crash only delays it.
"""

from collections.abc import Callable, Collection, Sequence

import polars as pl

from threadledger.common.state_file import StateFile
from threadledger.governance.erasure import identity_links
from threadledger.governance.erasure.erasure_index import ErasureIndexCache
from threadledger.governance.erasure.identity_links import IdentityLink
from threadledger.governance.erasure.progress import ErasureProgress
from threadledger.governance.erasure.retained_verdicts import VerdictRetainer
from threadledger.governance.erasure.set_aside import SetAsideScrubber
from threadledger.ledger import deletion_records
from threadledger.ledger.deletion_records import DeletionRecord
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.maintenance_lock import MaintenanceLock
from threadledger.pipeline.materializer.materializer import Materializer
from threadledger.pipeline.pipeline import Pipeline
from threadledger.records.attested.base import AttestedRecord
from threadledger.records.attested.log import RecordsSetAside
from threadledger.records.packing import ERASABLE_PARTS
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import deletions as deletion_queries
from threadledger.storage.queries import erasure as erasure_queries


class DeletionExecutor:
    """Callers hold `maintenance_lock`. `listeners` are called after data was removed, to drop their copies of it."""

    def __init__(
        self,
        *,
        client: ClickHouseClient,
        audit_log: AuditLog,
        pipeline: Pipeline,
        materializer: Materializer,
        maintenance_lock: MaintenanceLock,
        index: ErasureIndexCache,
        progress: StateFile[ErasureProgress],
        verdict_retainer: VerdictRetainer,
        scrubber: SetAsideScrubber,
        seal_log: Callable[[], object],
        listeners: Sequence[Callable[[], object]],
    ) -> None:
        self._client, self._audit_log, self._pipeline, self._materializer = client, audit_log, pipeline, materializer
        self._maintenance_lock, self._index, self._progress = maintenance_lock, index, progress
        self._verdict_retainer, self._scrubber = verdict_retainer, scrubber
        self._seal_log, self._listeners = seal_log, listeners

    @property
    def has_pending_deletions(self) -> bool:
        return self._progress.value.unfinished_from is not None

    def mark_all_pending(self) -> None:
        """Make the next `apply_deletions` apply the deletion records of every log."""
        self._progress.value.unfinished_from = 0

    def append_record(self, record: AttestedRecord) -> None:
        """Append a record of an erasure or an expiry. It takes effect in `apply_deletions`."""
        self._maintenance_lock.preempt_readers()
        if not self.has_pending_deletions:
            self._progress.value.unfinished_from = self._pipeline.next_seq
            self._progress.save()
        self._audit_log.append(record)

    def append_links(self, tenant: str, links: Collection[IdentityLink]) -> None:
        """Append `links`. Call this before appending the deletion of the identifiers that they replace."""
        for record in identity_links.build_records(tenant, links):
            self.append_record(record)

    def apply_deletions(self) -> None:
        """Apply the pending deletion records, and block until the removed data has left the disk."""
        if (start_seq := self._progress.value.unfinished_from) is None:
            return
        self._index.reload()
        self._pipeline.drain()
        self._remove_data(self._list_deletions(start_seq))
        for listener in self._listeners:
            listener()
        self._scrubber.scrub_if_changed()
        deletion_queries.wait_for_part_cleanup(self._client)
        self._progress.value.unfinished_from = None
        self._progress.save()

    def _list_deletions(self, start_seq: int) -> list[DeletionRecord]:
        log_id = self._pipeline.log_id
        return [
            deletion
            for deletion in self._index.current.deletions.deletions
            if deletion.record.name != RecordsSetAside.NAME
            and (start_seq == 0 or (deletion.record.log_id == log_id and deletion.record.seq >= start_seq))
        ]

    def _remove_data(self, deletions: Sequence[DeletionRecord]) -> None:
        affected_ranges = deletion_records.merge_listed(deletions)
        expired_ranges = deletion_records.merge_listed(deletions, deletion_records.WHOLE_RECORD)
        self._verdict_retainer.retain_verdicts(affected_ranges, expired_ranges)
        self._seal_log()
        threads = erasure_queries.find_affected_threads(self._client, affected_ranges)
        with self._materializer.pause():
            for part in ERASABLE_PARTS:
                deletion_queries.erase_part(self._client, part, deletion_records.merge_listed(deletions, part.column))
            if expired_ranges:
                deletion_queries.delete_records(self._client, expired_ranges)
        self._materializer.rederive_threads(threads.filter(pl.col("thread_id") != ""))
        self._materializer.rederive_unassigned_events(affected_ranges)
        if threads.height:
            first_time_ns, last_time_ns = threads["first_time_ns"][0], max(threads["last_time_ns"])
            deletion_queries.purge_replaced_rows(self._client, first_time_ns, last_time_ns)
