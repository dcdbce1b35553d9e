"""The rule of each finding kind. The policy schema, the API, retention and the webhook derive their lists from it."""

from typing import TYPE_CHECKING, Literal

from threadledger.processors.derivation.findings import actions, budgets, loops, pauses, telemetry
from threadledger.processors.derivation.findings.rule import FindingRule

FINDING_RULES = (
    FindingRule("unapproved_action", "high", actions.detect_unapproved_actions),
    FindingRule("rejected_action_ran", "critical", actions.detect_rejected_actions),
    FindingRule("action_differs_from_approved", "critical", actions.detect_altered_actions),
    FindingRule("policy_changed_while_paused", "medium", pauses.detect_policy_changes),
    FindingRule("workflow_changed_while_paused", "medium", pauses.detect_workflow_changes),
    FindingRule("repeated_side_effect", "high", loops.detect_repeated_side_effects),
    FindingRule("forbidden_tool", "high", actions.detect_forbidden_tools),
    FindingRule("forbidden_model", "high", actions.detect_forbidden_models),
    FindingRule("budget_exceeded", "medium", budgets.detect_exceeded_budgets),
    FindingRule("stalled_loop", "medium", loops.detect_stalled_loops, is_operational=True),
    FindingRule("retry_storm", "medium", loops.detect_retry_storms, is_operational=True),
    FindingRule("secret_exposed", "high", telemetry.detect_exposed_secrets),
    FindingRule("conflicting_resend", "medium", telemetry.detect_conflicting_resends),
    FindingRule(
        "incomplete_trace", "low", telemetry.detect_incomplete_traces, is_operational=True, is_provisional=True
    ),
)

OPERATIONAL_KINDS = [rule.kind for rule in FINDING_RULES if rule.is_operational]
PROVISIONAL_KINDS = [rule.kind for rule in FINDING_RULES if rule.is_provisional]

if TYPE_CHECKING:  # a type checker cannot evaluate a computed `Literal`
    FindingKind = str
else:
    FindingKind = Literal[*(rule.kind for rule in FINDING_RULES)]
