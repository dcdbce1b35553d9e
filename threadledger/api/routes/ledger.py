"""Seals, proofs, verification and repair."""

from typing import Annotated

from fastapi import APIRouter, Path, Query

from threadledger.api.authorization import LedgerAuditor, ServerOperator
from threadledger.api.dependencies import LedgerServiceDep
from threadledger.ledger.proofs import ConsistencyProof, InclusionProof, LedgerStatus
from threadledger.ledger.verification.report import VerificationReport
from threadledger.services.ledger import VerifyRequest

router = APIRouter(prefix="/api/v1/ledger", tags=["ledger"])

_MAX_INT64 = 2**63 - 1
SealSize = Annotated[
    int | None, Query(ge=1, le=_MAX_INT64, description="The size of an earlier seal; default: the latest")
]


@router.get("")
def get_ledger(ledger: LedgerServiceDep, _: LedgerAuditor) -> LedgerStatus:
    """Return the public key, and the latest seal of each log."""
    return ledger.get_status()


@router.get("/logs/{log_id}/records/{seq}/proof")
def get_inclusion_proof(
    ledger: LedgerServiceDep,
    caller: LedgerAuditor,
    log_id: str,
    seq: Annotated[int, Path(ge=0, le=_MAX_INT64)],
    size: SealSize = None,
) -> InclusionProof:
    """Prove that a seal covers one of the caller's records."""
    return ledger.prove_inclusion(caller, log_id, seq, size)


@router.get("/logs/{log_id}/consistency")
def get_consistency_proof(
    ledger: LedgerServiceDep,
    _: LedgerAuditor,
    log_id: str,
    old_size: Annotated[int, Query(ge=1, le=_MAX_INT64)],
    size: SealSize = None,
) -> ConsistencyProof:
    """Prove that a seal covers all records of an earlier seal, unchanged."""
    return ledger.prove_consistency(log_id, old_size, size)


@router.post("/verify")
def verify_store(
    ledger: LedgerServiceDep, caller: LedgerAuditor, request: VerifyRequest | None = None
) -> VerificationReport:
    """Verify the store, a period or a thread. A failure stays in the status until a run that covers it passes.

    Details of other tenants need `operate`. The actors and reasons of erasures need `administer`.
    """
    return ledger.verify(caller, request or VerifyRequest())


@router.post("/rebuild")
def rebuild_tables(ledger: LedgerServiceDep, caller: ServerOperator) -> LedgerStatus:
    """Rebuild the derived tables from the records, and respond when they are complete."""
    return ledger.rebuild_tables(caller)


@router.post("/key/rotate")
def rotate_key(ledger: LedgerServiceDep, caller: ServerOperator) -> LedgerStatus:
    """Replace this server's seal key. The old key signs a note that names the new one."""
    return ledger.rotate_key(caller)
