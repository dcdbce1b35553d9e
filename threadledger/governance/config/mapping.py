"""Records the values of `--thread-attribute` and `--user-attribute`."""

from threadledger.pipeline.audit_log import AuditLog
from threadledger.processors.derivation.span_fields import AttributeMapping
from threadledger.records.attested.config import MappingVersion


def record_mapping(audit_log: AuditLog, mapping: AttributeMapping) -> None:
    """Append `mapping` to `audit_log` if it differs from the last recorded one, which by default is empty."""
    version = MappingVersion(
        thread_attributes=list(mapping.thread_attributes), user_attributes=list(mapping.user_attributes)
    )
    versions = [MappingVersion(thread_attributes=[], user_attributes=[]), *audit_log.query(MappingVersion)]
    if version != versions[-1]:
        audit_log.append(version)
