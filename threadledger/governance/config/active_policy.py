"""The recorded policy versions, and the active one."""

import threading
from collections.abc import Callable
from contextlib import suppress

from threadledger.common.component import BaseComponent
from threadledger.errors import UnavailableError
from threadledger.pipeline.audit_log import AuditLog
from threadledger.pipeline.ingest_config import IngestConfig
from threadledger.processors.derivation.config import DerivationConfig
from threadledger.processors.derivation.span_fields import AttributeMapping
from threadledger.processors.policy import DEFAULT_TEXT, Policy, PolicyTimeline
from threadledger.records.attested import registry
from threadledger.records.attested.base import Actor
from threadledger.records.attested.config import PolicyVersion
from threadledger.records.record import Record


class ActivePolicy(BaseComponent):
    """Applies a policy version as soon as it is appended. The materializer applies it only once it is flushed."""

    def __init__(self, audit_log: AuditLog, ingest_config: IngestConfig, *, is_shared: bool) -> None:
        """`is_shared` is True if other servers can append to the same store."""
        self.listeners: list[Callable[[], object]] = []
        """Called after a version is activated or loaded."""
        self.records: tuple[Record, ...] = ()
        self._audit_log, self._ingest_config, self._is_shared = audit_log, ingest_config, is_shared
        self._lock = threading.Lock()
        self._config = DerivationConfig()

    @property
    def timeline(self) -> PolicyTimeline:
        return self._config.policies

    @property
    def current(self) -> Policy:
        return self.timeline.current

    def start(self) -> None:
        with self._lock:
            self._apply(*self._load_versions())

    def get_status(self) -> dict[str, str]:
        return {"policy_version": self.current.version}

    def reload(self, mapping: AttributeMapping | None = None) -> None:
        """Load the versions that were not appended through `activate`, and apply `mapping` if it is not None."""
        with self._lock:
            config, records = self._load_versions()
            if len(records) > len(self.records):
                self._audit_log.linker.scan_other_logs()
            self._apply(config, records, mapping)

    def activate(self, text: str, actor: Actor, proposal_id: str = "") -> None:
        """Record the policy `text` and apply it. This requires no approval: users' changes go through the gate."""
        policy = Policy.parse(text)
        with self._lock:
            if self.timeline.versions[-1:] == (policy.version,):
                return
            if self._is_shared:  # other receivers may have appended since the last scan
                with suppress(UnavailableError):
                    self._audit_log.linker.scan_other_logs()
            version = PolicyVersion(text=policy.text, digest=policy.digest, **actor, proposal_id=proposal_id)
            record = self._audit_log.append(version).stored
            self._apply(self._config.with_policy(policy.text, record.received), (*self.records, record))

    def activate_default(self, actor: Actor) -> None:
        """Activate the built-in policy if no version is recorded."""
        if not self.records:
            self.activate(DEFAULT_TEXT, actor)

    def _load_versions(self) -> tuple[DerivationConfig, tuple[Record, ...]]:
        records = self._audit_log.load_records([PolicyVersion.NAME, *registry.LINK_NAMES])
        return DerivationConfig.from_records(records), tuple(
            record for record in records if record.name == PolicyVersion.NAME
        )

    def _apply(
        self, config: DerivationConfig, records: tuple[Record, ...], mapping: AttributeMapping | None = None
    ) -> None:
        self._ingest_config.update(config.policies.current.redaction, mapping)
        self._config, self.records = config, records
        for listener in self.listeners:
            listener()
