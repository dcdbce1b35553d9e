"""Applies to a restored store the holds, erasures, expiries and key revocations that came after its backup."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache

from threadledger.common.timestamps import ns_to_datetime
from threadledger.governance.erasure import identity_links
from threadledger.governance.erasure.executor import DeletionExecutor
from threadledger.governance.erasure.sweeper import ErasureSweeper
from threadledger.ledger.backup.later_records import LaterRecords, ReplayResult
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.maintenance_lock import MaintenanceLock
from threadledger.pipeline.pipeline import Pipeline
from threadledger.records.attested import registry
from threadledger.records.attested.api_keys import KeyRevoked
from threadledger.records.attested.base import ReplayedRecord, SeqRanges
from threadledger.records.attested.erasure import DeferredErasure, Erasure, Expiry, IdentityLinks, UserErasure
from threadledger.records.attested.holds import HoldPlaced, HoldReleased
from threadledger.records.record import Record
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import erasure as erasure_queries

_CATEGORIES = ("holds", "hold_releases", "erasures", "expiries", "key_revocations")


class SafetyReplayer:
    def __init__(
        self,
        *,
        client: ClickHouseClient,
        digest_key: bytes,
        audit_log: AuditLog,
        pipeline: Pipeline,
        maintenance_lock: MaintenanceLock,
        executor: DeletionExecutor,
        sweeper: ErasureSweeper,
    ) -> None:
        self._client, self._digest_key, self._audit_log, self._pipeline = client, digest_key, audit_log, pipeline
        self._maintenance_lock, self._executor, self._sweeper = maintenance_lock, executor, sweeper

    def replay_records(self, later: LaterRecords) -> ReplayResult:
        """Append each record that the store lacks to this server's log, then apply the deletions."""
        seen_origins = {_get_origin(record) for record in self._audit_log.query(ReplayedRecord)}
        get_users_by_digest = cache(self._load_users_by_digest)
        applied_requests: set[tuple[str, str] | None] = set()
        unapplied_hold_ids: set[str] = set()
        with self._maintenance_lock:
            for record in _parse_records(later.records.values()):
                if (origin := _get_origin(record)) in seen_origins:
                    continue
                seen_origins.add(origin)
                if isinstance(record, HoldReleased) and record.hold_id in unapplied_hold_ids:
                    unapplied_hold_ids.remove(record.hold_id)
                elif converted := _convert_record(record, later.manifest.logs, get_users_by_digest):
                    self._append_record(converted)
                    applied_requests.add(_get_request_key(converted))
                elif isinstance(record, HoldPlaced):
                    unapplied_hold_ids.add(record.hold_id)
            self._pipeline.drain()
            self._sweeper.request_restart()
            self._sweeper.sweep_records()
        counts = Counter(category for category, _ in filter(None, applied_requests))
        return ReplayResult(
            reached=any(source.reached for source in later.sources),
            sources=later.sources,
            applied={category: counts[category] for category in _CATEGORIES},
            unapplied_holds=sorted(unapplied_hold_ids),
        )

    def _append_record(self, record: ReplayedRecord) -> None:
        if isinstance(record, Erasure | UserErasure | DeferredErasure | Expiry | IdentityLinks):
            self._executor.append_record(record)
        else:
            self._audit_log.append(record)

    def _load_users_by_digest(self) -> dict[str, str]:
        return {
            identity_links.compute_user_digest(self._digest_key, part.tenant, user): user
            for part in erasure_queries.load_personal_parts(self._client)
            for _, user in identity_links.parse_identifiers(part.data)
        }


def _parse_records(records: Iterable[Record]) -> list[ReplayedRecord]:
    """Return holds first, then the other records in log order, so that a release follows its hold in any log."""
    records = sorted(records, key=lambda record: (record.name != HoldPlaced.NAME, record.log_id, record.seq))
    return [record for record in map(registry.parse_record, records) if isinstance(record, ReplayedRecord)]


def _get_origin(record: ReplayedRecord) -> str:
    """Return an id of `record` that is stable across restores."""
    return record.replayed_from or f"{record.stored.log_id}/{record.stored.seq}"


def _get_request_key(record: ReplayedRecord) -> tuple[str, str] | None:
    """Return the category under which `record` is counted, and the id that all records of its request share."""
    match record:
        case HoldPlaced():
            return "holds", record.hold_id
        case HoldReleased():
            return "hold_releases", record.hold_id
        case Erasure() | UserErasure():
            return "erasures", record.erasure_id
        case Expiry():
            return "expiries", _get_origin(record)
        case KeyRevoked():
            return "key_revocations", record.key_id
    return None


def _convert_record(
    record: ReplayedRecord, log_sizes: Mapping[str, int], get_users_by_digest: Callable[[], Mapping[str, str]]
) -> ReplayedRecord | None:
    """Return the copy of `record` for the restored store, or None if it does not apply there."""
    original_time = record.original_time or ns_to_datetime(record.stored.received).isoformat()
    record = replace(record, replayed_from=_get_origin(record), original_time=original_time)
    if isinstance(record, Erasure | DeferredErasure | Expiry):
        ranges = _clip_ranges(record.records, log_sizes)
        return replace(record, records=ranges) if ranges or not isinstance(record, Expiry) else None
    if isinstance(record, HoldPlaced) and record.user_digests:
        user = next(filter(None, map(get_users_by_digest().get, record.user_digests)), None)
        return replace(record, user=user, user_digests=None) if user else None
    return record


def _clip_ranges(ranges_by_log: SeqRanges, log_sizes: Mapping[str, int]) -> SeqRanges:
    clipped = {
        log_id: [(start, min(end, size)) for start, end in ranges_by_log.get(log_id, ()) if start < size]
        for log_id, size in log_sizes.items()
    }
    return {log_id: ranges for log_id, ranges in clipped.items() if ranges}
