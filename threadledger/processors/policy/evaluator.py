"""One version of the policy, and its verdict on an action.

The gate and span derivation use the same two steps: `evaluate_conditions` reads the arguments and returns a result code
for each conditional rule; `decide_tool` then needs no arguments, so it runs once for each distinct combination, after a
span's agent is known.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import lru_cache
from typing import Any, Literal

from threadledger.common import yaml_loader
from threadledger.processors.dialects.tool_arguments import parse_arguments
from threadledger.processors.policy.action_digest import canonicalize_name
from threadledger.processors.policy.conditions import MET, UNKNOWN, UNMET
from threadledger.processors.policy.patterns import matches_patterns
from threadledger.processors.policy.schema import Approval, Document, Rule, ToolClass

Effect = Literal["allow", "deny", "hold", "unknown"]

_UNCLASSIFIED = ToolClass()


@dataclass(frozen=True)
class Verdict:
    """The result for one action. `rule` is empty if the default applied. `unknown` means that an input is missing."""

    effect: Effect
    rule: str
    policy_version: str
    roles: tuple[str, ...] = ()
    quorum: int = 0
    expires: timedelta = Approval().expires
    risk: str = ""
    side_effects: str = ""
    data_class: str = ""


class Policy:
    def __init__(self, text: str) -> None:
        self.text = yaml_loader.normalize_text(text)
        self.document = yaml_loader.load_model(self.text, Document)
        self.digest = hashlib.sha256(self.text.encode()).hexdigest()
        self.version = self.digest[:16]
        self.redaction = self.document.redaction
        self.changes = self.document.changes
        self._named_tools = {canonicalize_name(name): entry for name, entry in self.document.tools.items()}
        self.get_tool_rules = lru_cache(maxsize=4096)(self._find_tool_rules)
        self.get_conditional_rules = lru_cache(maxsize=4096)(self._find_conditional_rules)
        self.decide_tool = lru_cache(maxsize=16384)(self._decide_tool)
        self.decide_model = lru_cache(maxsize=4096)(self._decide_model)

    @staticmethod
    @lru_cache(maxsize=64)
    def parse(text: str) -> Policy:
        """Parse `text`. Raise `BadInput` with one line for each validation error."""
        return Policy(text)

    def evaluate_action(self, tool: str, arguments: Any = None, agent: str = "", environment: str = "") -> Verdict:
        """Return the verdict (`allow`, `deny` or `hold`) for a call of `tool` with `arguments`."""
        return self.decide_tool(tool, self.evaluate_conditions(tool, arguments), agent, environment)

    def classify_tool(self, tool: str) -> ToolClass:
        """Return the entry with the name `tool`, else the first whose pattern matches it."""
        matching_entries = (
            entry for pattern, entry in self.document.tools.items() if matches_patterns((pattern,), tool)
        )
        return self._named_tools.get(canonicalize_name(tool)) or next(matching_entries, _UNCLASSIFIED)

    def evaluate_conditions(
        self, tool: str, arguments: Any, is_redacted: Callable[[Any], bool] = lambda value: False
    ) -> str:
        if not (rules := self.get_conditional_rules(tool)):
            return ""
        values = parse_arguments(arguments)
        if values in (None, ""):
            values = {}
        result_codes = ""
        for rule in rules:
            result_code, is_restrictive = MET, rule.effect != "allow"
            for path, condition in rule.when.items():
                check = condition.check if isinstance(values, dict) else condition.check_unnamed
                if (result := check(values, path, is_restrictive=is_restrictive, is_redacted=is_redacted)) != MET:
                    result_code = result
                if result_code == UNMET:
                    break
            result_codes += result_code
        return result_codes

    def _find_tool_rules(self, tool: str) -> tuple[Rule, ...]:
        entry = self.classify_tool(tool)
        return tuple(
            rule
            for rule in self.document.rules
            if not rule.models
            and matches_patterns(rule.tools, tool)
            and (not rule.risk or entry.risk in rule.risk)
            and (not rule.side_effects or entry.side_effects in rule.side_effects)
            and matches_patterns(rule.data_class, entry.data_class or "")
        )

    def _find_conditional_rules(self, tool: str) -> tuple[Rule, ...]:
        return tuple(rule for rule in self.get_tool_rules(tool) if rule.when)

    def _decide_tool(self, tool: str, conditions_met: str, agent: str, environment: str) -> Verdict:
        """Apply the first matching rule. `conditions_met` is empty if the arguments were not captured."""
        result_codes = iter(conditions_met)
        undecided_rules: list[Rule] = []
        matching_rule = None
        for rule in self.get_tool_rules(tool):
            result_code = next(result_codes, UNKNOWN) if rule.when else MET
            if result_code != UNMET and _matches_scope(rule, agent, environment):
                if result_code == MET:
                    matching_rule = rule
                    break
                undecided_rules.append(rule)
        verdict = self._build_verdict(matching_rule, self.document.defaults.tools)
        if conflicting_rule := next((rule for rule in undecided_rules if rule.effect != verdict.effect), None):
            verdict = Verdict("unknown", conflicting_rule.name, self.version)
        entry = self.classify_tool(tool)
        return replace(
            verdict, risk=entry.risk or "", side_effects=entry.side_effects, data_class=entry.data_class or ""
        )

    def _decide_model(self, model: str, request_model: str, provider: str, agent: str, environment: str) -> Verdict:
        """Match rules against the request model and the response model, each with and without its provider."""
        model_names = [name for name in (model, request_model) if name]
        if not model_names:
            return Verdict("unknown", "", self.version)
        names = [form for name in model_names for form in (name, name.rpartition("/")[2], f"{provider}/{name}")]
        matching = (
            rule
            for rule in self.document.rules
            if rule.models
            and _matches_scope(rule, agent, environment)
            and any(matches_patterns(rule.models, name) for name in names)
        )
        return self._build_verdict(next(matching, None), self.document.defaults.models)

    def _build_verdict(self, rule: Rule | None, default: Effect) -> Verdict:
        effect, name, approval = (rule.effect, rule.name, rule.approval) if rule else (default, "", Approval())
        if effect != "hold":
            return Verdict(effect, name, self.version)
        return Verdict(effect, name, self.version, approval.roles, approval.quorum, approval.expires)


def _matches_scope(rule: Rule, agent: str, environment: str) -> bool:
    return matches_patterns(rule.agents, agent) and matches_patterns(rule.environments, environment)
