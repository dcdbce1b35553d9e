"""The identity of a caller: its tenant, subject, roles and permissions."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING

from threadledger.errors import ForbiddenError

if TYPE_CHECKING:  # the CLI imports this module, and must not load polars
    from threadledger.records.attested.base import Actor

DEFAULT_TENANT = "default"
"""The tenant of a credential that specifies none. Operators and the voters on policy changes belong to it."""

TENANT_PATTERN = r"^[^\x00-\x20\x7f]{1,128}$"


class Permission(StrEnum):
    """No permission implies another."""

    INGEST = "ingest"
    READ_TOTALS = "read_totals"
    READ_CONTENT = "read_content"
    APPROVE = "approve"
    ADMINISTER = "administer"
    MONITOR = "monitor"
    OPERATE = "operate"


SERVER_WIDE_PERMISSIONS = frozenset({Permission.MONITOR, Permission.OPERATE})
"""These apply to all tenants, so only a credential of the default tenant can have them."""


def normalize_names(names: Iterable[str]) -> frozenset[str]:
    """Return `names` in a form in which `Ada@Example.com` equals `ada@example.com`."""
    return frozenset(unicodedata.normalize("NFKC", name).strip().casefold() for name in names) - {""}


@dataclass(frozen=True, slots=True)
class Identity:
    tenant: str
    subject: str
    roles: frozenset[str] = frozenset()
    permissions: frozenset[Permission] = frozenset()
    credential: str = ""
    """Identifies the credential in records, without its secret: `key:<id>`, `oidc:<sub>`, `local` or `none`."""
    aliases: frozenset[str] = frozenset()
    """Other names of the same person."""
    authorization: str = field(default="", repr=False, compare=False)
    """The `Authorization` header, which a receiver forwards to the coordinator."""

    @property
    def names(self) -> frozenset[str]:
        """Two identities that share a name are the same person."""
        return normalize_names({self.subject, *self.aliases})

    @property
    def actor(self) -> Actor:
        """The fields that identify this caller in an attested record."""
        return {"actor": self.subject, "credential": self.credential}

    @property
    def has_server_access(self) -> bool:
        """Whether the caller may read counts that include other tenants."""
        return not self.permissions.isdisjoint(SERVER_WIDE_PERMISSIONS)

    def has_permission(self, permission: Permission) -> bool:
        return permission in self.permissions

    def require_permission(self, *permissions: Permission) -> None:
        """Raise `ForbiddenError` unless the caller has at least one of `permissions`."""
        if not self.permissions.isdisjoint(permissions):
            return
        if self.credential in (ANONYMOUS.credential, LOCAL_OPERATOR.credential):
            raise ForbiddenError(
                "an approval requires a personal credential; create one with:"
                "threadledger keys create NAME --allow approve --person PERSON --role ROLE"
            )
        raise ForbiddenError(f"{self.subject} lacks the permission {' or '.join(permissions)}")


_ALL_EXCEPT_APPROVE = frozenset(Permission) - {Permission.APPROVE}

ANONYMOUS = Identity(DEFAULT_TENANT, "anonymous", permissions=_ALL_EXCEPT_APPROVE, credential="none")
"""Any caller on loopback while no credentials are configured. It could be the agent, so it cannot approve."""

LOCAL_OPERATOR = Identity(DEFAULT_TENANT, "local operator", permissions=_ALL_EXCEPT_APPROVE, credential="local")
"""A caller that presents the token from the data directory."""

POLICY_FILE_IDENTITY = Identity(
    DEFAULT_TENANT, "policy file", permissions=frozenset({Permission.OPERATE}), credential="file"
)
"""The author of a change to the policy file."""

SERVER_IDENTITY = Identity(DEFAULT_TENANT, "threadledger", credential="server")
"""The server itself, for example when it activates an approved policy."""
