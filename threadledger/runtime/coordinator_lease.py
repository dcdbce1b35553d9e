"""Holds the coordinator role on a shared ClickHouse server."""

from threadledger.common.component import PeriodicComponent
from threadledger.pipeline.materializer.journal import Journal
from threadledger.pipeline.materializer.writer import DerivedTableWriter
from threadledger.storage.clickhouse.coordinator_lock import HEARTBEAT_INTERVAL_SECONDS, CoordinatorLock


class CoordinatorLease(PeriodicComponent):
    """Acquires the role, responds to the probes of other servers, and stops `writer` once one of them takes over."""

    def __init__(self, coordinator_lock: CoordinatorLock, journal: Journal, writer: DerivedTableWriter) -> None:
        super().__init__("coordinating", HEARTBEAT_INTERVAL_SECONDS)
        self._coordinator_lock, self._journal, self._writer = coordinator_lock, journal, writer

    def start(self) -> None:
        if self._coordinator_lock.acquire():
            self._journal.discard()  # another coordinator has written the derived tables since

    def run_once(self) -> None:
        try:
            self._coordinator_lock.send_heartbeat()
        finally:
            self._writer.is_coordinator = not self._coordinator_lock.is_lost
