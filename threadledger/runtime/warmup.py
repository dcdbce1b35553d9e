"""Starts slow work that releases the GIL, so that it overlaps with importing the rest of the server."""

from threadledger.processors.redaction import RedactionRules, Redactor, classification


def start_pattern_compilation() -> None:
    """Start compiling the default redaction patterns in background threads. Later redactors reuse the result."""
    Redactor(RedactionRules(), b"")
    classification.get_classifying_scrubber(RedactionRules())
