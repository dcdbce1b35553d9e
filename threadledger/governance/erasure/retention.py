"""Expires content, or entire records, at the end of the retention period. By default nothing expires."""

from collections.abc import Callable, Mapping

import polars as pl

from threadledger.common.component import PeriodicComponent
from threadledger.errors import BadInput
from threadledger.governance.erasure import identity_links
from threadledger.governance.erasure.executor import DeletionExecutor
from threadledger.governance.erasure.legal_holds import LegalHolds
from threadledger.governance.erasure.retention_clock import DAY_NS, RetentionClock
from threadledger.governance.erasure.set_aside import SetAsideScrubber
from threadledger.ledger import deletion_records
from threadledger.pipeline.maintenance_lock import MaintenanceLock
from threadledger.pipeline.pipeline import Pipeline
from threadledger.records.attested.base import SeqRanges
from threadledger.records.attested.erasure import Expiry
from threadledger.records.packing import Part
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import erasure as erasure_queries

_DAY_SECONDS = 86_400
_MAX_PERIOD_DAYS = 36_500
_MAX_RECORDS_PER_EXPIRY = 500_000
_RUNS_PER_PERIOD = 24
_MIN_INTERVAL_SECONDS = 1
_MAX_INTERVAL_SECONDS = _DAY_SECONDS / 4


def parse_periods(content_days: float | None, records_days: float | None) -> dict[str, float]:
    """Return the configured periods in days, by the value that they put in `Expiry.removes`."""
    periods = {deletion_records.WHOLE_RECORD: records_days, Part.CONTENT.column: content_days}
    days_by_target = {target: days for target, days in periods.items() if days is not None}
    if not all(0 <= days <= _MAX_PERIOD_DAYS for days in days_by_target.values()):
        raise BadInput(f"--retain-content-days and --retain-records-days take a number from 0 to {_MAX_PERIOD_DAYS}")
    return days_by_target


class Retention(PeriodicComponent):
    """`days_by_target` is a non-empty result of `parse_periods`. `get_sealed_size` takes a log id."""

    def __init__(
        self,
        days_by_target: Mapping[str, float],
        *,
        client: ClickHouseClient,
        digest_key: bytes,
        pipeline: Pipeline,
        maintenance_lock: MaintenanceLock,
        clock: RetentionClock,
        holds: LegalHolds,
        executor: DeletionExecutor,
        scrubber: SetAsideScrubber,
        get_sealed_size: Callable[[str], int],
        get_skipped_pointers: Callable[[], pl.DataFrame],
    ) -> None:
        interval_seconds = min(days_by_target.values()) * _DAY_SECONDS / _RUNS_PER_PERIOD
        super().__init__(
            "retention", interval_seconds=min(max(interval_seconds, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
        )
        self._days_by_target, self._client, self._digest_key = days_by_target, client, digest_key
        self._pipeline, self._maintenance_lock, self._clock = pipeline, maintenance_lock, clock
        self._holds, self._executor, self._scrubber = holds, executor, scrubber
        self._get_sealed_size, self._get_skipped_pointers = get_sealed_size, get_skipped_pointers

    def run_once(self) -> None:
        for target, days in self._days_by_target.items():
            self._pipeline.require_coordinator()
            cutoff = self._clock.compute_cutoff(target, int(days * DAY_NS), self._pipeline.end_offsets)
            for log_id, end_seq in cutoff.end_seqs.items():
                next_seq: int | None = 0
                while next_seq is not None:
                    with self._maintenance_lock.acquire_after_readers():
                        next_seq = self._expire_range(target, cutoff.time_ns, log_id, next_seq, end_seq)
            with self._maintenance_lock.acquire_after_readers():
                self._scrubber.delete_expired_files(cutoff.time_ns)

    def _expire_range(self, target: str, cutoff_ns: int, log_id: str, start_seq: int, end_seq: int) -> int | None:
        """Expire one range of a log. Return the sequence number at which to continue, or None at the end."""
        self._executor.apply_deletions()
        deletes_records = target == deletion_records.WHOLE_RECORD
        rows = erasure_queries.find_expiry_candidates(
            self._client, log_id, cutoff_ns, start_seq, _MAX_RECORDS_PER_EXPIRY, deletes_records=deletes_records
        )
        if rows.is_empty() or not (sealed_size := self._get_sealed_size(log_id)):
            return None
        next_seq = int(rows["seq"].to_numpy().max()) + 1
        # A record that is not materialized has no thread yet, so a hold on its thread would not cover it.
        end_seq = min(end_seq, sealed_size, self._pipeline.get_materialized_offset(log_id))
        rows = rows.filter("can_expire", pl.col("seq") < end_seq).with_columns(log_id=pl.lit(log_id))
        if rows["is_due"].any() and (rows := self._exclude_held_records(rows))["is_due"].any():
            if deletes_records:
                for (tenant,), tenant_rows in rows.partition_by("tenant", as_dict=True).items():
                    self._append_identity_links(str(tenant), deletion_records.list_ranges(tenant_rows))
            days = self._days_by_target[target]
            reason = f"{'records are' if deletes_records else 'content is'} kept for {days:g} days"
            ranges = deletion_records.list_ranges(rows)
            self._executor.append_record(Expiry(reason=reason, cutoff_ns=cutoff_ns, removes=[target], records=ranges))
            self._executor.apply_deletions()
        return next_seq

    def _exclude_held_records(self, rows: pl.DataFrame) -> pl.DataFrame:
        self._pipeline.drain()  # an acknowledged record may put an old one under a hold
        coverage = self._holds.load_coverage()
        if coverage.has_holds:  # a record that could not be materialized has no thread that a hold could cover
            rows = rows.join(self._get_skipped_pointers(), ["log_id", "seq"], "anti")
        frames = [
            coverage.add_hold_ids(str(tenant), tenant_rows).filter(pl.col("hold").is_null()).drop("hold")
            for (tenant,), tenant_rows in rows.partition_by("tenant", as_dict=True).items()
        ]
        return pl.concat([rows.clear(), *frames])

    def _append_identity_links(self, tenant: str, expiring_ranges: SeqRanges) -> None:
        """Keep erasures and holds able to find the records whose user or thread only the expiring records name."""
        rows = erasure_queries.load_records_by_range(self._client, tenant, expiring_ranges)
        trace_ids = erasure_queries.find_surviving_traces(self._client, tenant, expiring_ranges)
        self._executor.append_links(tenant, identity_links.build_links(self._digest_key, tenant, rows, trace_ids))
