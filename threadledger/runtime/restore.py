"""Restores a backup as a new store, reapplies later safety records, and verifies the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from threadledger.common.atomic_file import sync_directory
from threadledger.common.settings import RESTORING_FILE, Settings
from threadledger.governance.approvals.gate import LocalApprovalGate
from threadledger.governance.auth.identity import LOCAL_OPERATOR, SERVER_IDENTITY
from threadledger.ledger.backup.format import BackupManifest
from threadledger.ledger.backup.later_records import LaterRecords, read_later_records
from threadledger.ledger.backup.restore import unpack_backup, validate_backup
from threadledger.ledger.verification.report import VerificationReport, VerificationScope
from threadledger.records.attested.log import StoreRestored
from threadledger.runtime import server
from threadledger.runtime.application import Application


@dataclass(frozen=True)
class RestoreResult:
    manifest: BackupManifest
    summary: dict[str, Any]
    """The fields `later_records` and `voided_approvals` of the restore's attested record."""
    report: VerificationReport
    public_key: str


def restore_store(
    file: Path, settings: Settings, original_directory: Path | None, seal_copies: Sequence[str]
) -> RestoreResult:
    """Restore `file` into `settings.data_dir`. This can be repeated after an interruption."""
    manifest = validate_backup(file)
    read_sources = partial(read_later_records, file, manifest, settings.data_dir, original_directory, seal_copies)
    read_sources()  # rejects an unreadable source before anything is written
    _, settings = unpack_backup(file, settings, manifest)
    with server.open_data_directory(settings, is_restoring=True) as (application, _):
        summary = _complete_restore(application, read_sources())
        scope = VerificationScope(LOCAL_OPERATOR.tenant, includes_all_tenants=True, includes_removal_details=True)
        report = application.ledger.verifier.verify(scope)
        return RestoreResult(manifest, summary, report, str(application.sealing.sealer.keyring.public_key))


def _complete_restore(application: Application, later_records: LaterRecords) -> dict[str, Any]:
    """Reapply what the backup would undo, and only then remove the marker that prevents serving the store."""
    manifest, data_directory = later_records.manifest, application.core.settings.data_dir
    assert isinstance(application.gate, LocalApprovalGate)  # a restore has no --coordinator-url
    voided_count = application.gate.void_approvals(SERVER_IDENTITY)
    replayer = application.erasure.get_deletion_components().safety_replayer
    replay_result = replayer.replay_records(later_records).model_dump()
    application.core.audit_log.append(
        StoreRestored(
            **LOCAL_OPERATOR.actor,
            backup_time=manifest.taken.isoformat(),
            log_sizes=manifest.logs,
            public_key=manifest.public_key,
            later_records=replay_result,
            voided_approvals=voided_count,
        )
    )
    (data_directory / RESTORING_FILE).unlink()
    sync_directory(data_directory)
    return {"later_records": replay_result, "voided_approvals": voided_count}
