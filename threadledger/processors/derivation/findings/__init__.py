"""Findings: policy violations and faults in a thread. docs/findings.md defines each kind.

To add a kind, write a detector and add a `FindingRule` to `registry.py`. The policy schema imports the registry, so
this package receives policies as arguments and imports nothing from `processors.policy` at run time.

A summary names tools, models, versions and rules, and never quotes a message or an argument.
"""

from threadledger.processors.derivation.findings.detection import TABLE, detect_findings
from threadledger.processors.derivation.findings.registry import (
    FINDING_RULES,
    OPERATIONAL_KINDS,
    PROVISIONAL_KINDS,
    FindingKind,
)
from threadledger.processors.derivation.findings.rule import DetectorInput, Severity

__all__ = [
    "FINDING_RULES",
    "OPERATIONAL_KINDS",
    "PROVISIONAL_KINDS",
    "TABLE",
    "DetectorInput",
    "FindingKind",
    "Severity",
    "detect_findings",
]
