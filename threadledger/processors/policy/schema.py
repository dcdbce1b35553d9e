"""The schema of a policy file. docs/policies.md describes it for users."""

from collections import Counter
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from threadledger.processors.derivation.findings import FindingKind, Severity
from threadledger.processors.derivation.findings.budgets import BUDGET_MEASURE_COLUMNS
from threadledger.processors.policy.conditions import Condition
from threadledger.processors.policy.fields import AnyCase, Duration, Name, OneOrMore, Section, Title
from threadledger.processors.policy.patterns import matches_patterns
from threadledger.processors.redaction import RedactionRules

MAX_ENTRIES = 1000

Risk = Literal["low", "medium", "high", "critical"]
SideEffects = Literal["none", "idempotent", "reversible", "irreversible", "unknown"]
Limit = Annotated[int, Field(ge=0, le=10**15)]


class ToolClass(Section):
    risk: AnyCase[Risk] | None = None
    side_effects: AnyCase[SideEffects] = "unknown"
    data_class: Name | None = None
    description: str = ""


class Approval(Section):
    """Requires `quorum` distinct approvers, each with one of `roles` (any role if `roles` is empty)."""

    roles: OneOrMore[Name] = ()
    quorum: int = Field(default=1, ge=1, le=100)
    expires: Duration = timedelta(hours=24)


class Rule(Section):
    name: Title
    description: str = ""
    tools: OneOrMore[Name] = ()
    models: OneOrMore[Name] = ()
    agents: OneOrMore[Name] = ()
    environments: OneOrMore[Name] = ()
    risk: OneOrMore[AnyCase[Risk]] = ()
    side_effects: OneOrMore[AnyCase[SideEffects]] = ()
    data_class: OneOrMore[Name] = ()
    when: dict[Title, Condition] = Field(default={}, max_length=50)
    effect: AnyCase[Literal["allow", "deny", "hold"]]
    approval: Approval = Approval()

    @model_validator(mode="before")
    @classmethod
    def _default_effect_to_hold(cls, value: Any) -> Any:
        return {"effect": "hold"} | value if isinstance(value, dict) and "approval" in value else value

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        has_tool_selector = self.tools or self.risk or self.side_effects or self.data_class or self.when
        if self.models and has_tool_selector:
            raise ValueError("`models` cannot be combined with a tool selector; use two rules")
        if not self.models and not has_tool_selector:
            raise ValueError('a selector such as `tools` or `models` is required ("*" matches all)')
        if self.models and self.effect == "hold":
            raise ValueError("a rule with `models` requires `effect: allow` or `effect: deny`, not `effect: hold`")
        if "approval" in self.model_fields_set and self.effect != "hold":
            raise ValueError(f"`approval` requires `effect: hold`, not `effect: {self.effect}`")
        return self


class Defaults(Section):
    """The effects that apply when no rule matches."""

    tools: AnyCase[Literal["allow", "deny", "hold"]] = "allow"
    models: AnyCase[Literal["allow", "deny"]] = "allow"


class Budget(Section):
    name: Title
    per: AnyCase[Literal["thread", "user"]] = "thread"
    period: AnyCase[Literal["day", "week", "month", "total"]] = "total"
    agents: OneOrMore[Name] = ()
    environments: OneOrMore[Name] = ()
    cost_usd: Decimal | None = Field(default=None, ge=0, le=10**12, decimal_places=9)
    tokens: Limit | None = None
    model_calls: Limit | None = None
    tool_calls: Limit | None = None

    @property
    def limits(self) -> dict[str, Decimal | int]:
        return {name: limit for name in BUDGET_MEASURE_COLUMNS if (limit := getattr(self, name)) is not None}

    def matches_agent(self, agent: str) -> bool:
        return matches_patterns(self.agents, agent)

    def matches_environment(self, environment: str) -> bool:
        return matches_patterns(self.environments, environment)

    @model_validator(mode="after")
    def _require_limit(self) -> Self:
        if not self.limits:
            raise ValueError("at least one limit is required: cost_usd, tokens, model_calls or tool_calls")
        return self


class FindingSettings(Section):
    stalled_loop_after: int = Field(default=5, ge=2, le=10_000)
    retry_storm_after: int = Field(default=5, ge=2, le=10_000)
    retry_storm_within: Duration = timedelta(minutes=5)
    severity: dict[AnyCase[FindingKind], AnyCase[Literal[Severity, "off"]]] = Field(default={})


class Document(Section):
    name: str = Field(default="", max_length=200)
    description: str = ""
    tools: dict[Name, ToolClass] = Field(default={}, max_length=MAX_ENTRIES)
    rules: list[Rule] = Field(default=[], max_length=MAX_ENTRIES)
    defaults: Defaults = Defaults()
    budgets: list[Budget] = Field(default=[], max_length=50)
    findings: FindingSettings = FindingSettings()
    redaction: RedactionRules = RedactionRules()
    changes: Approval | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_sections(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if not value:  # an editor may truncate the file while saving it
            raise ValueError("the policy is empty; set at least `name`")
        optional = cls.model_fields.keys() - {"changes"}
        return {key: section for key, section in value.items() if section is not None or key not in optional}

    @field_validator("changes", mode="before")
    @classmethod
    def _require_changes_value(cls, value: Any) -> Any:
        if value is None:
            raise ValueError("set `roles` or `quorum`, or omit the key")
        return value

    @field_validator("rules", "budgets")
    @classmethod
    def _require_unique_names(cls, entries: list[Any]) -> list[Any]:
        for name, count in Counter(entry.name for entry in entries).most_common(1):
            if count > 1:
                raise ValueError(f"{count} entries are named `{name}`; names must be unique")
        return entries
