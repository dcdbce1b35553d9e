"""Seals, proofs, verification, repair, evidence files and backups, within the caller's permissions."""

import zipfile
from collections.abc import Iterator
from typing import IO

from pydantic import BaseModel, ConfigDict, Field

from threadledger.errors import BadInput
from threadledger.governance.auth.identity import LOCAL_OPERATOR, Identity, Permission
from threadledger.ledger.backup.writer import BackupWriter
from threadledger.ledger.evidence import format
from threadledger.ledger.evidence.writer import EvidenceRequest, EvidenceWriter
from threadledger.ledger.proofs import ConsistencyProof, InclusionProof, LedgerStatus, ProofReader
from threadledger.ledger.seal_replication import MAX_SUBMITTED_SEALS
from threadledger.ledger.sealer import Sealer
from threadledger.ledger.signed_notes import PublicKey, Seal
from threadledger.ledger.verification.failures import VerificationFailureStore
from threadledger.ledger.verification.rebuilder import TableRebuilder
from threadledger.ledger.verification.report import VerificationReport, VerificationScope
from threadledger.ledger.verification.trust import TrustedState
from threadledger.ledger.verification.verifier import Verifier
from threadledger.services.models.filters import Timestamp, to_ns_range


class VerifyRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    thread_id: str | None = Field(default=None, min_length=1)
    since: Timestamp | None = Field(default=None, description="Records that arrived at or after this time")
    until: Timestamp | None = Field(default=None, description="Records that arrived before this time")
    earlier_keys: list[str] = Field(
        default=[], max_length=100, description="Public keys of logs from earlier data directories"
    )
    seals: list[str] = Field(
        default=[], max_length=MAX_SUBMITTED_SEALS, description="Seals that you saved, to compare with the store"
    )
    trusted_state: TrustedState | None = Field(default=None, description="The key and seals that you last verified")
    trust_current: bool = Field(
        default=False, description="If an operator's run passes, clear recorded conflicts with earlier keys and seals"
    )


class LedgerService:
    def __init__(
        self,
        *,
        sealer: Sealer,
        proofs: ProofReader,
        verifier: Verifier,
        failures: VerificationFailureStore,
        rebuilder: TableRebuilder,
        evidence_writer: EvidenceWriter,
        backup_writer: BackupWriter,
        seal_copy_count: int,
    ) -> None:
        self.seal_copy_count = seal_copy_count
        self._sealer, self._proofs, self._verifier, self._failures = sealer, proofs, verifier, failures
        self._rebuilder, self._evidence_writer, self._backup_writer = rebuilder, evidence_writer, backup_writer

    def get_status(self) -> LedgerStatus:
        return self._proofs.get_ledger_status()

    def describe_failure(self) -> str | None:
        """Return the message of the latest failed verification that no passing run has cleared."""
        return self._failures.describe_latest()

    def prove_inclusion(self, caller: Identity, log_id: str, seq: int, size: int | None) -> InclusionProof:
        return self._proofs.prove_inclusion(caller.tenant, log_id, seq, size)

    def prove_consistency(self, log_id: str, old_size: int, size: int | None) -> ConsistencyProof:
        return self._proofs.prove_consistency(log_id, old_size, size)

    def verify(self, caller: Identity, request: VerifyRequest) -> VerificationReport:
        try:
            keys = [PublicKey.parse(text) for text in request.earlier_keys]
            notes = [str(Seal.parse(text)) for text in request.seals]
        except ValueError as error:
            raise BadInput(str(error)) from None
        scope = VerificationScope(
            caller.tenant,
            request.thread_id,
            *to_ns_range(request.since, request.until),
            includes_all_tenants=caller.has_permission(Permission.OPERATE),
            includes_removal_details=caller.has_permission(Permission.ADMINISTER),
        )
        return self._verifier.verify(scope, keys, notes, request.trusted_state, request.trust_current)

    def rebuild_tables(self, caller: Identity) -> LedgerStatus:
        self._rebuilder.rebuild_tables(caller.actor)
        return self.get_status()

    def rotate_key(self, caller: Identity) -> LedgerStatus:
        self._sealer.rotate_key(caller.actor)
        return self.get_status()

    def export_evidence(self, caller: Identity, thread_id: str) -> IO[bytes]:
        """Return the evidence archive as an open temporary file, which the caller must close."""
        request = EvidenceRequest(
            tenant=caller.tenant,
            thread_id=thread_id,
            actor=caller.actor,
            includes_prices_file=caller.has_permission(Permission.OPERATE),
            includes_removal_details=caller.has_permission(Permission.ADMINISTER),
        )
        return self._evidence_writer.write_evidence(request)

    def export_evidence_report(self, caller: Identity, thread_id: str) -> bytes:
        with self.export_evidence(caller, thread_id) as file, zipfile.ZipFile(file) as archive:
            return archive.read(format.REPORT)

    def stream_backup(self, caller: Identity) -> Iterator[bytes]:
        """Include the seal key only for the local operator, who can already read the data directory."""
        is_local_operator = caller.credential == LOCAL_OPERATOR.credential
        return self._backup_writer.stream_backup(caller.actor, include_seal_key=is_local_operator)
