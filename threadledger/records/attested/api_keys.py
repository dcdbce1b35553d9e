"""Creation and revocation of API keys. Both are server-wide, so a key outlives its tenant's retention period."""

from threadledger.records.attested.base import ReplayedRecord, ServerRecord, envelope


class KeyCreated(ServerRecord):
    NAME = "threadledger.key.created"
    IS_CACHED_LOCALLY = True

    actor: str = envelope()
    credential: str | None = envelope(default=None)
    key_name: str = envelope()
    key_permissions: list[str] = envelope()
    key_roles: list[str] = envelope()
    key_person: str | None = envelope(stores_none=True)
    key_tenant: str = envelope()
    key_expires: str | None = envelope(stores_none=True)
    """An ISO 8601 timestamp."""
    key_id: str = envelope()
    key_hash: str = envelope(in_audit_trail=False)


class KeyRevoked(ServerRecord, ReplayedRecord):
    NAME = "threadledger.key.revoked"
    IS_CACHED_LOCALLY = True

    actor: str = envelope()
    credential: str | None = envelope(default=None)
    key_id: str = envelope()
    key_name: str = envelope()
    key_tenant: str = envelope()
