"""The composition root: builds all components for one data directory, and starts and stops them."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

from threadledger.common.settings import Settings
from threadledger.errors import UnavailableError
from threadledger.governance.approvals.gate import LocalApprovalGate
from threadledger.records.attested.log import LossAccepted
from threadledger.records.record import Record
from threadledger.runtime.component_group import StartupTask
from threadledger.runtime.database_opener import DatabaseOpener
from threadledger.runtime.memory_trimmer import MemoryTrimmer
from threadledger.runtime.wiring import config, exporters
from threadledger.runtime.wiring.approvals import build_gate
from threadledger.runtime.wiring.auth import build_authenticator
from threadledger.runtime.wiring.core import JOURNAL_FILE, build_core
from threadledger.runtime.wiring.erasure import build_erasure
from threadledger.runtime.wiring.ledger import build_ledger, build_sealing
from threadledger.storage.local.data_directory import lock_data_directory

log = logging.getLogger(__name__)


class Application:
    """The constructor locks the data directory and opens the spool. Nothing connects to ClickHouse before `start`.

    `is_serving` is False for a command: it then changes no configuration and runs no periodic component.
    """

    def __init__(self, settings: Settings, *, is_serving: bool, is_restoring: bool = False) -> None:
        self.is_started = False
        with ExitStack() as resources:
            resources.enter_context(lock_data_directory(settings.data_dir, is_restoring))
            self.core = build_core(settings, resources, is_serving=is_serving)
            self._build_components()
            self._resources = resources.pop_all()

    def _build_components(self) -> None:
        """Components start in the order in which they are built here."""
        core = self.core
        self.active_policy = config.build_active_policy(core)
        core.components.add(StartupTask(self._record_accepted_losses))
        self.sealing = build_sealing(core)
        self.erasure = build_erasure(core, self.sealing.sealer)
        self.ledger = build_ledger(core, self.sealing, self.erasure)
        self.authenticator = build_authenticator(core)
        self.gate = build_gate(core, self.active_policy, self.erasure)

        # Replayed records can include policies, keys and votes.
        reload_caches = [self.active_policy.reload, self.authenticator.keys.load_keys, *self.erasure.listeners]
        self.erasure.set_aside.listeners += reload_caches

        if core.is_serving:
            self._add_server_components()

    def _add_server_components(self) -> None:
        core = self.core
        config.add_config_status(core)
        if isinstance(self.gate, LocalApprovalGate):
            config.add_coordinator_config(core, self.active_policy, self.gate)
            exporters.add_coordinator_exporters(core, self.gate)
        else:
            config.add_receiver_config(core, self.active_policy)
            exporters.add_receiver_exporters(core)
        core.components.add(MemoryTrimmer(core.client))

    def start(self, on_database_unavailable: Callable[[], object] | None = None) -> None:
        self.start_components(on_database_unavailable)
        self._start_workers()
        self.is_started = True

    def start_components(self, on_database_unavailable: Callable[[], object] | None = None) -> None:
        """Connect to ClickHouse and start all components, but no worker: records then advance only through `drain`.

        A server waits for an unavailable ClickHouse server, and calls `on_database_unavailable` when it begins to.
        """
        core = self.core
        opener = DatabaseOpener(core.client, core.coordinator_lock, is_coordinator=core.is_coordinator)
        opener.open(should_wait=core.is_serving, on_unavailable=on_database_unavailable)
        core.audit_log.use_database()
        core.components.start()
        core.batcher.start()

    def start_ingest(self, cached_records: list[Record]) -> None:
        """Accept records into the spool before ClickHouse is available, using the cached keys and policy."""
        core = self.core
        core.audit_log.use_cache(cached_records)
        core.components.start_early(self.active_policy)
        core.components.start_early(self.authenticator)
        core.components.start_worker(self.authenticator.worker)
        core.batcher.start()

    def _start_workers(self) -> None:
        core = self.core
        core.components.start_worker(core.flusher.worker)
        core.components.start_worker(core.materializer.worker)
        if core.lease:
            core.components.start_worker(core.lease.worker)
        if core.is_serving:
            self.active_policy.listeners.append(core.components.start_periodic_workers)
            core.components.start_periodic_workers()

    def stop(self) -> None:
        """Drain and stop everything. Records that cannot be flushed now stay in the spool for the next start."""
        core = self.core
        core.batcher.stop()
        core.components.stop_workers()
        with self._resources:
            if self.is_started:
                self._finish_pending_work()
            core.components.stop()

    def _finish_pending_work(self) -> None:
        core = self.core
        try:
            core.pipeline.flush()
            core.materializer.catch_up()
            if core.lease and not (core.settings.data_dir / JOURNAL_FILE).exists():
                core.coordinator_lock.release()
        except (UnavailableError, OSError) as error:
            log.warning("%s; %d records wait in the spool", error, core.spool.next_seq - core.spool.first_seq)

    def _record_accepted_losses(self) -> None:
        if losses := sorted(self.core.startup_checks.accepted_losses):
            self.core.audit_log.append(LossAccepted(lost=losses))
