"""Builds sealing, the safety journal, verification, evidence and backup."""

from dataclasses import dataclass

from threadledger.common.state_file import LEDGER_DIRECTORY
from threadledger.ledger.backup.safety_journal import SafetyJournal
from threadledger.ledger.backup.writer import BackupWriter
from threadledger.ledger.evidence.writer import EvidenceWriter
from threadledger.ledger.proofs import ProofReader
from threadledger.ledger.seal_replicator import SealReplicator
from threadledger.ledger.sealer import Sealer
from threadledger.ledger.signing_keys import SealKeyring
from threadledger.ledger.verification.failures import VerificationFailureStore
from threadledger.ledger.verification.rebuilder import TableRebuilder
from threadledger.ledger.verification.verifier import Verifier
from threadledger.runtime.wiring.core import Core
from threadledger.runtime.wiring.erasure import ErasureComponents
from threadledger.services.ledger import LedgerService


@dataclass(frozen=True)
class SealingComponents:
    sealer: Sealer
    failures: VerificationFailureStore


@dataclass(frozen=True)
class LedgerComponents:
    verifier: Verifier
    backup_writer: BackupWriter
    service: LedgerService


def build_sealing(core: Core) -> SealingComponents:
    """Build the part of the ledger that erasure depends on."""
    directory = core.settings.data_dir / LEDGER_DIRECTORY
    keyring = SealKeyring(directory, core.settings.seal_key, core.digest_key)
    sealer = core.components.add(Sealer(core.client, core.pipeline, core.audit_log, keyring, directory))
    core.flusher.filters.append(sealer.ensure_initial_seal)
    core.flusher.listeners.append(sealer.append_leaves)
    if core.settings.seal_copy:
        core.components.add(SealReplicator(sealer, core.settings.seal_copy))
    return SealingComponents(sealer, core.components.add(VerificationFailureStore(directory)))


def build_ledger(core: Core, sealing: SealingComponents, erasure: ErasureComponents) -> LedgerComponents:
    """Build the part of the ledger that depends on erasure."""
    _add_safety_journal(core, erasure)
    settings, sealer, failures = core.settings, sealing.sealer, sealing.failures
    proofs = ProofReader(core.client, core.pipeline, sealer)
    verifier = Verifier(
        client=core.client,
        pipeline=core.pipeline,
        audit_log=core.audit_log,
        materializer=core.materializer,
        sealer=sealer,
        proofs=proofs,
        failures=failures,
        maintenance_lock=core.maintenance_lock,
        apply_deletions=erasure.apply_deletions,
        seal_copy_destinations=settings.seal_copy,
    )
    evidence_writer = EvidenceWriter(
        client=core.client,
        pipeline=core.pipeline,
        audit_log=core.audit_log,
        materializer=core.materializer,
        sealer=sealer,
        failures=failures,
        maintenance_lock=core.maintenance_lock,
        apply_deletions=erasure.apply_deletions,
    )
    backup_writer = BackupWriter(
        client=core.client,
        pipeline=core.pipeline,
        audit_log=core.audit_log,
        ingest_config=core.ingest_config,
        sealer=sealer,
        maintenance_lock=core.maintenance_lock,
        erase_late_records=erasure.sweep_records,
        data_directory=settings.data_dir,
        digest_key=core.digest_key,
        has_external_seal_key=bool(settings.seal_key),
        seal_copy_destinations=settings.resolve_seal_copies(),
    )
    service = LedgerService(
        sealer=sealer,
        proofs=proofs,
        verifier=verifier,
        failures=failures,
        rebuilder=TableRebuilder(core.pipeline, core.audit_log, core.materializer, core.maintenance_lock),
        evidence_writer=evidence_writer,
        backup_writer=backup_writer,
        seal_copy_count=len(settings.seal_copy),
    )
    return LedgerComponents(verifier, backup_writer, service)


def _add_safety_journal(core: Core, erasure: ErasureComponents) -> None:
    journal = SafetyJournal(
        audit_log=core.audit_log,
        data_directory=core.settings.data_dir,
        log_id=core.log_id,
        digest_key=core.digest_key,
        destinations=core.settings.seal_copy,
        compute_user_digests=erasure.selector.compute_user_digests,
    )
    core.components.add(journal)
    core.audit_log.listeners.append(journal.add_records)
    erasure.listeners.append(journal.refresh)
