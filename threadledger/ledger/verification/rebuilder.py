"""Repairs derived tables that failed verification."""

from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.maintenance_lock import MaintenanceLock
from threadledger.pipeline.materializer.materializer import Materializer
from threadledger.pipeline.pipeline import Pipeline
from threadledger.records.attested.base import Actor
from threadledger.records.attested.log import TablesRebuilt


class TableRebuilder:
    def __init__(
        self, pipeline: Pipeline, audit_log: AuditLog, materializer: Materializer, maintenance_lock: MaintenanceLock
    ) -> None:
        self._pipeline, self._audit_log = pipeline, audit_log
        self._materializer, self._maintenance_lock = materializer, maintenance_lock

    def rebuild_tables(self, actor: Actor) -> None:
        """Record the request, and derive all derived tables again from the records."""
        self._pipeline.require_coordinator()
        with self._maintenance_lock:
            self._maintenance_lock.preempt_readers()
            self._audit_log.append(TablesRebuilt(**actor))
            self._pipeline.flush()
            self._materializer.rebuild()
