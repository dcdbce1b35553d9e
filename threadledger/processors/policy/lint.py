"""Warnings about policy rules that are valid but can never match."""

from itertools import islice

from threadledger.common import yaml_loader
from threadledger.processors.policy.evaluator import Policy
from threadledger.processors.policy.patterns import matches_patterns
from threadledger.processors.policy.schema import Rule

_PATTERN_FIELDS = ("tools", "models", "agents", "environments", "data_class")


def find_warnings(policy: Policy) -> list[str]:
    unreachable_rules = islice(
        (
            (index, rule, reason)
            for index, rule in enumerate(policy.document.rules)
            if (reason := _find_unreachable_reason(policy, index))
        ),
        yaml_loader.MAX_REPORTED_ERRORS,
    )
    return [
        f"line {yaml_loader.find_line_number(policy.text, 'rules', index)}: rule {rule.name} can never match: {reason}"
        for index, rule, reason in unreachable_rules
    ]


def _find_unreachable_reason(policy: Policy, index: int) -> str | None:
    rules, classes = policy.document.rules, policy.document.tools.values()
    rule = rules[index]
    if rule.data_class and not any(matches_patterns(rule.data_class, entry.data_class or "") for entry in classes):
        return f"no entry under `tools` has the data_class {' or '.join(rule.data_class)}"
    if rule.risk and not any(entry.risk in rule.risk for entry in classes):
        return f"no entry under `tools` has the risk {' or '.join(rule.risk)}"
    shadowing_rule = next((earlier for earlier in rules[:index] if _shadows_rule(earlier, rule)), None)
    return f"it is shadowed by the earlier rule {shadowing_rule.name}" if shadowing_rule else None


def _shadows_rule(earlier: Rule, later: Rule) -> bool:
    return (
        bool(earlier.models) == bool(later.models)
        and all(_includes_patterns(getattr(earlier, name), getattr(later, name)) for name in _PATTERN_FIELDS)
        and all(
            not earlier_values or (later_values and set(later_values) <= set(earlier_values))
            for earlier_values, later_values in ((earlier.risk, later.risk), (earlier.side_effects, later.side_effects))
        )
        and all(path in later.when and later.when[path].implies(test) for path, test in earlier.when.items())
    )


def _includes_patterns(outer_patterns: tuple[str, ...], inner_patterns: tuple[str, ...]) -> bool:
    return not outer_patterns or all(matches_patterns(outer_patterns, pattern) for pattern in inner_patterns or ("*",))
