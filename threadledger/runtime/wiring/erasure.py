"""Builds erasure, legal holds and retention."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from threadledger.common.settings import SET_ASIDE_DIRECTORY
from threadledger.errors import BadInput, ConflictError
from threadledger.governance.erasure.erasure_index import ErasureIndexCache
from threadledger.governance.erasure.executor import DeletionExecutor
from threadledger.governance.erasure.legal_holds import LegalHolds
from threadledger.governance.erasure.pending_records import PendingRecordFinder
from threadledger.governance.erasure.progress import open_progress_file
from threadledger.governance.erasure.receipt import ReceiptBuilder
from threadledger.governance.erasure.resend_filter import ResendFilter
from threadledger.governance.erasure.retained_verdicts import VerdictRetainer
from threadledger.governance.erasure.retention import Retention, parse_periods
from threadledger.governance.erasure.retention_clock import RetentionClock
from threadledger.governance.erasure.safety_replay import SafetyReplayer
from threadledger.governance.erasure.service import ErasureService
from threadledger.governance.erasure.set_aside import SetAsideScrubber
from threadledger.governance.erasure.set_aside_replay import SetAsideReplayer
from threadledger.governance.erasure.subjects import SubjectSelector
from threadledger.governance.erasure.sweeper import ErasurePoller, ErasureSweeper
from threadledger.ledger.sealer import Sealer
from threadledger.runtime.wiring.core import Core


@dataclass(frozen=True)
class DeletionComponents:
    """The components that change the store. Only a coordinator has them."""

    executor: DeletionExecutor
    sweeper: ErasureSweeper
    service: ErasureService
    safety_replayer: SafetyReplayer


@dataclass(frozen=True)
class ErasureComponents:
    index: ErasureIndexCache
    selector: SubjectSelector
    holds: LegalHolds
    scrubber: SetAsideScrubber
    set_aside: SetAsideReplayer
    listeners: list[Callable[[], object]]
    """Called after data was removed, to reload the copies in memory."""
    deletion: DeletionComponents | None

    def get_deletion_components(self) -> DeletionComponents:
        if self.deletion is None:
            raise ConflictError("this server is only a receiver; send the request to the coordinator")
        return self.deletion

    def apply_deletions(self) -> None:
        self.get_deletion_components().executor.apply_deletions()

    def sweep_records(self) -> None:
        self.get_deletion_components().sweeper.sweep_records()

    def drain_and_sweep(self) -> None:
        if self.deletion:
            self.deletion.sweeper.drain_and_sweep()


def build_erasure(core: Core, sealer: Sealer) -> ErasureComponents:
    index = ErasureIndexCache(core.audit_log, core.pipeline, core.digest_key)
    selector = SubjectSelector(core.client, core.digest_key, core.ingest_config)
    holds = LegalHolds(core.audit_log, selector)
    scrubber = SetAsideScrubber(core.settings.data_dir / SET_ASIDE_DIRECTORY, index, holds, selector)
    core.flusher.filters.append(ResendFilter(index, holds, lambda: core.materializer.config).strip_erased_parts)

    listeners: list[Callable[[], object]] = []
    deletion = None
    if core.is_coordinator:
        deletion = _build_deletion(core, sealer, index, selector, holds, scrubber, listeners)
    else:
        core.components.add(ErasurePoller(index, scrubber))

    def sweep_and_seal() -> None:
        erasure.drain_and_sweep()
        sealer.seal()

    replayer = SetAsideReplayer(
        client=core.client,
        audit_log=core.audit_log,
        pipeline=core.pipeline,
        maintenance_lock=core.maintenance_lock,
        scrubber=scrubber,
        after_replay=sweep_and_seal,
    )
    erasure = ErasureComponents(index, selector, holds, scrubber, replayer, listeners, deletion)

    days_by_target = parse_periods(core.settings.retain_content_days, core.settings.retain_records_days)
    if days_by_target and core.is_serving:
        if not core.is_coordinator:
            raise BadInput("retention runs on the coordinator: pass the --retain options to that server")
        clock = RetentionClock(core.settings.data_dir, core.settings.confirm_date)
        core.components.add(build_retention(core, sealer, erasure, clock, days_by_target))
        core.components.add(clock)
    return erasure


def build_retention(
    core: Core, sealer: Sealer, erasure: ErasureComponents, clock: RetentionClock, days_by_target: Mapping[str, float]
) -> Retention:
    return Retention(
        days_by_target,
        client=core.client,
        digest_key=core.digest_key,
        pipeline=core.pipeline,
        maintenance_lock=core.maintenance_lock,
        clock=clock,
        holds=erasure.holds,
        executor=erasure.get_deletion_components().executor,
        scrubber=erasure.scrubber,
        get_sealed_size=lambda log_id: seal.size if (seal := sealer.find_latest_seal(log_id)) else 0,
        get_skipped_pointers=lambda: core.materializer.skipped_pointers,
    )


def _build_deletion(
    core: Core,
    sealer: Sealer,
    index: ErasureIndexCache,
    selector: SubjectSelector,
    holds: LegalHolds,
    scrubber: SetAsideScrubber,
    listeners: list[Callable[[], object]],
) -> DeletionComponents:
    client, audit_log, pipeline, maintenance_lock = core.client, core.audit_log, core.pipeline, core.maintenance_lock
    progress, is_first_start = open_progress_file(core.settings.data_dir, core.log_id)
    executor = DeletionExecutor(
        client=client,
        audit_log=audit_log,
        pipeline=pipeline,
        materializer=core.materializer,
        maintenance_lock=maintenance_lock,
        index=index,
        progress=progress,
        verdict_retainer=VerdictRetainer(client, audit_log, pipeline, core.materializer),
        scrubber=scrubber,
        seal_log=sealer.seal,
        listeners=listeners,
    )
    sweeper = ErasureSweeper(
        pipeline=pipeline,
        maintenance_lock=maintenance_lock,
        index=index,
        progress=progress,
        is_first_start=is_first_start,
        executor=executor,
        finder=PendingRecordFinder(client, core.digest_key, selector),
        holds=holds,
        scrubber=scrubber,
    )
    core.components.add(sweeper)
    pipeline.backlog_sources.append(sweeper.get_backlog)
    core.materializer.retry_listeners.append(sweeper.request_restart)
    service = ErasureService(
        audit_log=audit_log,
        pipeline=pipeline,
        ingest_config=core.ingest_config,
        maintenance_lock=maintenance_lock,
        selector=selector,
        holds=holds,
        executor=executor,
        sweeper=sweeper,
        receipt_builder=ReceiptBuilder(client, audit_log, core.settings.forward_url),
    )
    safety_replayer = SafetyReplayer(
        client=client,
        digest_key=core.digest_key,
        audit_log=audit_log,
        pipeline=pipeline,
        maintenance_lock=maintenance_lock,
        executor=executor,
        sweeper=sweeper,
    )
    return DeletionComponents(executor, sweeper, service, safety_replayer)
