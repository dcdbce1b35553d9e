"""Policies: the file schema, the evaluation of an action, and the version that governs each timestamp."""

from threadledger.processors.policy.action_digest import canonicalize_action, canonicalize_name, compute_action_digest
from threadledger.processors.policy.evaluator import Policy, Verdict
from threadledger.processors.policy.schema import Approval, Budget
from threadledger.processors.policy.versions import DEFAULT_TEXT, PolicyTimeline

__all__ = [
    "DEFAULT_TEXT",
    "Approval",
    "Budget",
    "Policy",
    "PolicyTimeline",
    "Verdict",
    "canonicalize_action",
    "canonicalize_name",
    "compute_action_digest",
]
