"""Builds the storage objects and the pipeline, on which all other areas depend."""

import secrets
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from threadledger.common.atomic_file import read_or_create
from threadledger.common.settings import SET_ASIDE_DIRECTORY, Settings
from threadledger.errors import BadInput
from threadledger.pipeline.audit_log import CLICKHOUSE_UNAVAILABLE, AuditLog
from threadledger.pipeline.flush_pacing import FlushPacer
from threadledger.pipeline.ingest_batcher import IngestBatcher
from threadledger.pipeline.ingest_config import IngestConfig
from threadledger.pipeline.maintenance_lock import MaintenanceLock
from threadledger.pipeline.materializer.journal import Journal
from threadledger.pipeline.materializer.materializer import Materializer
from threadledger.pipeline.materializer.writer import DerivedTableWriter
from threadledger.pipeline.pipeline import Pipeline
from threadledger.pipeline.spool_flusher import SpoolFlusher
from threadledger.processors.derivation.span_fields import AttributeMapping
from threadledger.records.attested import registry
from threadledger.runtime.component_group import ComponentGroup, StartupTask
from threadledger.runtime.coordinator_lease import CoordinatorLease
from threadledger.runtime.startup_checks import StartupChecks
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.clickhouse.coordinator_lock import CoordinatorLock
from threadledger.storage.local import config_cache
from threadledger.storage.local.spool import Spool

JOURNAL_FILE = "settle.journal"
_HIGH_BACKLOG_RECORD_COUNT = 10_000


@dataclass(frozen=True, kw_only=True)
class Core:
    """The input of the wiring functions. It never leaves `runtime`: a component receives only the fields it uses."""

    settings: Settings
    is_serving: bool
    """False when a command opens the data directory: no configuration changes, and no periodic component runs."""
    is_coordinator: bool
    """The configured role. `pipeline.is_coordinator` also reflects a later take-over."""
    local_token: str
    digest_key: bytes
    log_id: str
    components: ComponentGroup
    startup_checks: StartupChecks
    client: ClickHouseClient
    coordinator_lock: CoordinatorLock
    lease: CoordinatorLease | None
    """None on a receiver and with the embedded engine."""
    spool: Spool
    audit_log: AuditLog
    ingest_config: IngestConfig
    batcher: IngestBatcher
    flusher: SpoolFlusher
    materializer: Materializer
    pipeline: Pipeline
    maintenance_lock: MaintenanceLock

    def get_problems(self) -> dict[str, str]:
        """Return the background work that is failing, with its error message."""
        if self.audit_log.is_using_cache:
            return {self.flusher.worker.name: CLICKHOUSE_UNAVAILABLE}
        return self.components.get_worker_errors() | self.materializer.problems


def build_core(settings: Settings, resources: ExitStack, *, is_serving: bool) -> Core:
    """Open the spool of the locked data directory, and build the pipeline. `resources` closes what was opened."""
    data_directory, is_coordinator = settings.data_dir, not settings.coordinator_url
    startup_checks = StartupChecks(settings)
    if settings.coordinator_url and not settings.clickhouse_url:
        raise BadInput("--coordinator-url needs --clickhouse-url: receivers share one ClickHouse server")
    digest_key = startup_checks.check_data_directory()
    spool = _open_spool(settings)
    resources.callback(spool.close)
    client = ClickHouseClient(data_directory / "clickhouse", settings.clickhouse_url, settings.cluster)
    resources.callback(client.close)
    coordinator_lock = CoordinatorLock(client, spool.log_id, digest_key)
    needs_lease = is_coordinator and not client.is_embedded
    audit_log = AuditLog(client, spool, coordinator_lock.require_ownership)
    audit_log.load_spool()
    mapping = AttributeMapping(tuple(settings.thread_attribute), tuple(settings.user_attribute))
    ingest_config = IngestConfig(digest_key, mapping)

    before_commit = coordinator_lock.send_heartbeat if needs_lease else lambda: None
    journal = Journal(client, data_directory / JOURNAL_FILE, before_commit)
    materializer = Materializer(DerivedTableWriter(client, journal, digest_key, is_coordinator))
    get_materialized_offset = partial(materializer.get_materialized_offset, spool.log_id)
    pacer = FlushPacer(partial(can_defer_flush, settings, materializer), get_materialized_offset)
    set_aside_directory = data_directory / SET_ASIDE_DIRECTORY
    flusher = SpoolFlusher(spool, client, materializer, pacer, ingest_config, set_aside_directory, audit_log)
    pipeline = Pipeline(spool, audit_log.linker, flusher, materializer, pacer)
    audit_log.append_listeners.append(pipeline.notify_attested)
    materializer.get_unflushed_count = pipeline.count_incoming_records

    components = ComponentGroup()
    components.add(StartupTask(partial(startup_checks.check_database, client, digest_key)))
    lease = None
    if needs_lease:
        components.add(StartupTask(partial(_start_config_cache, data_directory, audit_log)))
        lease = components.add(CoordinatorLease(coordinator_lock, journal, materializer.writer))
    else:
        components.add(StartupTask(partial((data_directory / config_cache.CACHE_FILE).unlink, missing_ok=True)))
    if is_coordinator:
        components.add(StartupTask(materializer.start))
    else:
        components.add(StartupTask(partial(_start_following, journal, materializer, ingest_config)))
    components.add(pipeline)
    return Core(
        settings=settings,
        is_serving=is_serving,
        is_coordinator=is_coordinator,
        local_token=secrets.token_urlsafe(32),
        digest_key=digest_key,
        log_id=spool.log_id,
        components=components,
        startup_checks=startup_checks,
        client=client,
        coordinator_lock=coordinator_lock,
        lease=lease,
        spool=spool,
        audit_log=audit_log,
        ingest_config=ingest_config,
        batcher=IngestBatcher(pipeline.append, lambda: pipeline.backlog > _HIGH_BACKLOG_RECORD_COUNT, ingest_config),
        flusher=flusher,
        materializer=materializer,
        pipeline=pipeline,
        maintenance_lock=MaintenanceLock(),
    )


def _open_spool(settings: Settings) -> Spool:
    spool_directory, log_id_path = settings.data_dir / "spool", settings.data_dir / "log.id"
    if not any(spool_directory.glob("*.spool")):
        log_id_path.unlink(missing_ok=True)  # without its spool a log's length is unknown, so start a new log
    log_id = read_or_create(log_id_path, partial(secrets.token_hex, 6))
    return Spool(spool_directory, log_id, settings.spool_limit_mb * 2**20)


def _start_config_cache(data_directory: Path, audit_log: AuditLog) -> None:
    cache = config_cache.ConfigCache(data_directory)
    cache.start(audit_log.load_records(registry.LOCALLY_CACHED_NAMES))
    audit_log.listeners.append(cache.add_records)


def _start_following(journal: Journal, materializer: Materializer, ingest_config: IngestConfig) -> None:
    """Start a receiver's materializer, which only reads the coordinator's progress and configuration."""
    journal.discard()  # if this server was once the coordinator, another one has written the derived tables since
    materializer.start()
    ingest_config.mapping = materializer.config.mapping


def can_defer_flush(settings: Settings, materializer: Materializer) -> bool:
    """Return whether only requests to this server can observe which records have been materialized."""
    external_consumers = (settings.clickhouse_url, settings.webhook_url, settings.forward_url, settings.seal_copy)
    budgets = materializer.config.policies.current.document.budgets
    return not any(external_consumers) and all(budget.per != "user" for budget in budgets)
