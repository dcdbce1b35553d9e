"""API keys. Each is an attested record with the hash of the secret, which is returned once and never stored."""

import hashlib
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, StringConstraints, model_validator

from threadledger.common.timestamps import ns_to_datetime
from threadledger.errors import BadInput, ForbiddenError, NotFoundError, UnauthenticatedError, UnavailableError
from threadledger.governance.auth.identity import (
    DEFAULT_TENANT,
    SERVER_WIDE_PERMISSIONS,
    TENANT_PATTERN,
    Identity,
    Permission,
)
from threadledger.pipeline.audit_log import AuditLog
from threadledger.records.attested.api_keys import KeyCreated, KeyRevoked
from threadledger.records.attested.base import AttestedRecord

KEY_PREFIX = "tlk_"
MIN_RELOAD_INTERVAL_SECONDS = 0.2

_Label = Annotated[str, StringConstraints(strip_whitespace=True, max_length=200, pattern=r"^[^\x00-\x1f\x7f]+$")]


class KeyRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: _Label = Field(description="The key's purpose. It is recorded as the actor unless `person` is set.")
    permissions: list[Permission] = Field(min_length=1)
    roles: list[_Label] = Field(default=[], max_length=100)
    person: _Label | None = Field(default=None, description="The owner's name at the identity provider.")
    tenant: str | None = Field(default=None, pattern=TENANT_PATTERN, description="Defaults to the caller's tenant.")
    expires: AwareDatetime | None = None

    @model_validator(mode="after")
    def _require_person_for_approver(self) -> Self:
        if Permission.APPROVE in self.permissions and not self.person:
            raise ValueError("a key with the permission approve requires `person`, which prevents duplicate votes")
        return self


class Key(BaseModel):
    id: str
    name: str
    tenant: str
    permissions: list[Permission]
    roles: list[str]
    person: str | None
    expires: datetime | None
    created: datetime
    created_by: str
    revoked: bool = False

    @property
    def is_expired(self) -> bool:
        return self.expires is not None and self.expires.timestamp() <= time.time()


class NewKey(Key):
    secret: str = Field(description="Returned only in this response.")


def _hash_secret(secret: str) -> str:
    # 256 random bits cannot be guessed, so a slow password hash would only slow ingest.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _build_key(record: KeyCreated) -> Key:
    attributes = {name.removeprefix("key_"): value for name, value in vars(record).items() if name.startswith("key_")}
    return Key(**attributes, created=ns_to_datetime(record.stored.received), created_by=record.actor)


class ApiKeyStore:
    """The keys of every tenant. Readers take no lock, because a change replaces the whole dictionary."""

    def __init__(self, audit_log: AuditLog, flush_spool: Callable[[], None] | None = None) -> None:
        """Pass `flush_spool` if other receivers share the database, so that they see each change immediately."""
        self._audit_log, self._flush_spool = audit_log, flush_spool
        self._lock = threading.Lock()
        self._reload_lock = threading.Lock()
        self._last_reload_time = float("-inf")
        self._keys_by_hash: dict[str, Key] = {}
        self._identities_by_key_id: dict[str, Identity] = {}

    @property
    def has_any_key(self) -> bool:
        return bool(self._keys_by_hash)

    @property
    def has_usable_key(self) -> bool:
        return any(not key.revoked and not key.is_expired for key in self._keys_by_hash.values())

    def load_keys(self) -> None:
        self._apply_records(self._audit_log.query(KeyCreated, KeyRevoked))

    def has_key(self, secret: str) -> bool:
        return _hash_secret(secret) in self._keys_by_hash

    def reload_keys_throttled(self) -> None:
        """Reload the keys to find an unknown one, at most once per `MIN_RELOAD_INTERVAL_SECONDS`."""
        with self._reload_lock:
            if time.monotonic() - self._last_reload_time >= MIN_RELOAD_INTERVAL_SECONDS:
                self.load_keys()
                self._last_reload_time = time.monotonic()

    def _apply_records(self, records: Sequence[AttestedRecord]) -> None:
        """No key or revocation is ever dropped, so a lagging replica cannot reactivate a revoked key."""
        revoked_ids = {record.key_id for record in records if isinstance(record, KeyRevoked)}
        with self._lock:
            new_keys = {
                record.key_hash: _build_key(record)
                for record in records
                if isinstance(record, KeyCreated) and record.key_hash not in self._keys_by_hash
            }
            self._keys_by_hash = {
                key_hash: key.model_copy(update={"revoked": True}) if key.id in revoked_ids else key
                for key_hash, key in (self._keys_by_hash | new_keys).items()
            }

    def identify(self, secret: str) -> Identity:
        key = self._keys_by_hash.get(_hash_secret(secret))
        if key is None:
            raise UnauthenticatedError("unknown API key")
        if key.revoked or key.is_expired:
            raise UnauthenticatedError(f"the API key {key.id} {'was revoked' if key.revoked else 'has expired'}")
        if key.id not in self._identities_by_key_id:
            self._identities_by_key_id[key.id] = Identity(
                key.tenant,
                key.person or key.name,
                frozenset(key.roles),
                frozenset(key.permissions),
                credential=f"key:{key.id}",
                authorization=f"Bearer {secret}",
            )
        return self._identities_by_key_id[key.id]

    def list_keys(self, caller: Identity) -> list[Key]:
        is_operator = caller.has_permission(Permission.OPERATE)
        keys = (key for key in self._keys_by_hash.values() if is_operator or key.tenant == caller.tenant)
        return sorted(keys, key=lambda key: key.created)

    def create_key(self, caller: Identity, request: KeyRequest) -> NewKey:
        tenant = request.tenant or caller.tenant
        is_server_wide = not SERVER_WIDE_PERMISSIONS.isdisjoint(request.permissions)
        if (is_server_wide or tenant != caller.tenant) and not caller.has_permission(Permission.OPERATE):
            raise ForbiddenError("creating a key for another tenant, or with operate or monitor, requires operate")
        if is_server_wide and tenant != DEFAULT_TENANT:
            raise BadInput(f"a key with operate or monitor must belong to the tenant {DEFAULT_TENANT!r}")
        if request.expires and request.expires <= datetime.now(UTC):
            raise BadInput(f"expires={request.expires} is in the past")
        secret = KEY_PREFIX + secrets.token_hex(32)
        json_request = request.model_dump(mode="json")
        record = KeyCreated(
            actor=caller.subject,
            credential=caller.credential,
            key_name=request.name,
            key_permissions=json_request["permissions"],
            key_roles=request.roles,
            key_person=request.person,
            key_tenant=tenant,
            key_expires=json_request["expires"],
            key_id=secrets.token_hex(6),
            key_hash=_hash_secret(secret),
        )
        return NewKey(**_build_key(self._append_record(record)).model_dump(), secret=secret)

    def revoke_key(self, caller: Identity, key_id: str) -> Key:
        key = next((key for key in self.list_keys(caller) if key.id == key_id), None)
        if key is None:
            raise NotFoundError(f"no key has the id {key_id!r}")
        if not SERVER_WIDE_PERMISSIONS.isdisjoint(key.permissions):
            caller.require_permission(Permission.OPERATE)
        if not key.revoked:
            self._append_record(
                KeyRevoked(
                    actor=caller.subject,
                    credential=caller.credential,
                    key_id=key.id,
                    key_name=key.name,
                    key_tenant=key.tenant,
                )
            )
        return key.model_copy(update={"revoked": True})

    def _append_record[R: AttestedRecord](self, record: R) -> R:
        record = self._audit_log.append(record)
        self._apply_records([record])
        if self._flush_spool:
            with suppress(UnavailableError):
                self._flush_spool()
        return record
