"""Versions of the configuration that derived rows depend on."""

from threadledger.records.attested.base import ServerRecord, envelope


class PolicyVersion(ServerRecord):
    NAME = "threadledger.policy"
    AFFECTS_DERIVATION = True
    IS_CACHED_LOCALLY = True

    text: str = envelope(in_audit_trail=False)
    digest: str = envelope()
    actor: str = envelope()
    credential: str | None = envelope(default=None)
    proposal_id: str = envelope(default="")
    """The proposal that approved this version, if the previous version required one."""


class PricesVersion(ServerRecord):
    NAME = "threadledger.prices"
    AFFECTS_DERIVATION = True

    text: str = envelope(in_audit_trail=False)
    version: str = envelope()
    actor: str = envelope(default="prices file")


class MappingVersion(ServerRecord):
    """The values of `--thread-attribute` and `--user-attribute`."""

    NAME = "threadledger.mapping"
    AFFECTS_DERIVATION = True

    thread_attributes: list[str] = envelope("thread")
    user_attributes: list[str] = envelope("user")
