"""Erasure, and the legal holds that override it."""

from fastapi import APIRouter
from pydantic import BaseModel

from threadledger.api.authorization import TenantAdmin
from threadledger.api.dependencies import ErasureIndexDep, ErasureServiceDep, LegalHoldsDep
from threadledger.governance.erasure.legal_holds import Hold, HoldRequest
from threadledger.governance.erasure.receipt import Receipt
from threadledger.governance.erasure.service import ErasureRequest
from threadledger.ledger.removals import Removal

router = APIRouter(prefix="/api/v1", tags=["ledger"])


class Removals(BaseModel):
    items: list[Removal]


class Holds(BaseModel):
    items: list[Hold]


@router.post("/erasures", name="erase")
def erase_subject(caller: TenantAdmin, erasures: ErasureServiceDep, request: ErasureRequest) -> Receipt:
    """A dry run unless `dry_run` is false. Responds once the data is deleted from the disk."""
    return erasures.erase_subject(caller.tenant, request, caller.actor)


@router.get("/erasures")
def list_erasures(caller: TenantAdmin, index: ErasureIndexDep) -> Removals:
    """The tenant's erasures and the store's expiries, oldest first."""
    return Removals(items=index.load_removals(caller.tenant))


@router.get("/holds")
def list_holds(caller: TenantAdmin, holds: LegalHoldsDep) -> Holds:
    return Holds(items=holds.list_holds(caller.tenant))


@router.post("/holds", status_code=201)
def place_hold(caller: TenantAdmin, erasures: ErasureServiceDep, request: HoldRequest) -> Hold:
    """Until it is released, neither erasure nor retention removes its subject's records."""
    return erasures.place_hold(caller.tenant, request, caller.actor)


@router.delete("/holds/{hold_id}")
def release_hold(caller: TenantAdmin, erasures: ErasureServiceDep, hold_id: str) -> Hold:
    return erasures.release_hold(caller.tenant, hold_id, caller.actor)
