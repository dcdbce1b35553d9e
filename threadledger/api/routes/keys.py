"""Routes that manage API keys and return the caller's identity."""

from fastapi import APIRouter
from pydantic import BaseModel

from threadledger.api.authorization import AnyCaller, TenantAdmin
from threadledger.api.dependencies import AuthenticatorDep
from threadledger.governance.auth.api_keys import Key, KeyRequest, NewKey
from threadledger.governance.auth.identity import Permission

router = APIRouter(prefix="/api/v1", tags=["identity"])


class Caller(BaseModel):
    tenant: str
    subject: str
    credential: str
    roles: list[str]
    permissions: list[Permission]


class Keys(BaseModel):
    items: list[Key]


@router.get("/whoami", name="whoami")
def get_caller(caller: AnyCaller) -> Caller:
    return Caller(
        tenant=caller.tenant,
        subject=caller.subject,
        credential=caller.credential,
        roles=sorted(caller.roles),
        permissions=sorted(caller.permissions),
    )


@router.get("/keys")
def list_keys(authenticator: AuthenticatorDep, caller: TenantAdmin) -> Keys:
    """The keys of the caller's tenant; for an operator, of every tenant."""
    return Keys(items=authenticator.keys.list_keys(caller))


@router.post("/keys", status_code=201)
def create_key(authenticator: AuthenticatorDep, caller: TenantAdmin, request: KeyRequest) -> NewKey:
    """From the first key on, every request needs a credential."""
    return authenticator.keys.create_key(caller, request)


@router.delete("/keys/{key_id}")
def revoke_key(authenticator: AuthenticatorDep, caller: TenantAdmin, key_id: str) -> Key:
    return authenticator.keys.revoke_key(caller, key_id)
