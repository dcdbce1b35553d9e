"""The active redactor and attribute mapping."""

from threadledger.processors.derivation.span_fields import AttributeMapping
from threadledger.processors.redaction import RedactionRules, Redactor


class IngestConfig:
    """A policy change replaces `redactor` and `mapping`, so read them at each use and do not store them."""

    def __init__(self, digest_key: bytes, mapping: AttributeMapping) -> None:
        self._digest_key = digest_key
        self.mapping = mapping
        self.redactor = Redactor(RedactionRules(), digest_key, mapping)

    def update(self, redaction_rules: RedactionRules, mapping: AttributeMapping | None = None) -> None:
        """Activate `redaction_rules`, and `mapping` if it is not None."""
        self.mapping = mapping or self.mapping
        self.redactor = Redactor(redaction_rules, self._digest_key, self.mapping)
