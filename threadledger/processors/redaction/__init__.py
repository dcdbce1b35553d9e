"""Redacts secrets before anything is written, and classifies the personal data in records."""

from threadledger.processors.redaction.classification import classify_records
from threadledger.processors.redaction.redactor import Redactor
from threadledger.processors.redaction.replacements import was_redacted
from threadledger.processors.redaction.rules import RedactionRules

__all__ = ["RedactionRules", "Redactor", "classify_records", "was_redacted"]
