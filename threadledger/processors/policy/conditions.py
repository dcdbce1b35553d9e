"""Conditions on a tool's arguments."""

import operator
import unicodedata
from collections.abc import Callable, Iterator
from decimal import Decimal, InvalidOperation
from functools import cached_property
from typing import Any, Self

from pydantic import model_validator

from threadledger.processors.policy.fields import OneOrMore, Section
from threadledger.processors.redaction.rules import Regex, compile_pattern

MET, UNMET, UNKNOWN = "y", "n", "?"

ValuePredicate = Callable[[Any], bool | None]
"""Returns whether a value passes, or None if the test does not apply to its type, such as `above` on text."""


class Condition(Section):
    """Tests on one argument. All tests that are set must pass."""

    above: Decimal | None = None
    at_least: Decimal | None = None
    below: Decimal | None = None
    at_most: Decimal | None = None
    equals: str | None = None
    one_of: OneOrMore[str] = ()
    none_of: OneOrMore[str] = ()
    matches: Regex | None = None
    not_matches: Regex | None = None
    present: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, str) and value.startswith((">", "<", "!=", "==")):
            raise ValueError("expected a mapping such as {above: 500}, with above, at_least, below, at_most or equals")
        return {"one_of": value} if isinstance(value, str | list) else value

    @model_validator(mode="after")
    def _validate_tests(self) -> Self:
        if null_fields := [name for name in sorted(self.model_fields_set) if getattr(self, name) is None]:
            raise ValueError(f"`{null_fields[0]}` has no value")
        if not self.model_fields_set:
            raise ValueError("at least one test is required, such as {above: 500}")
        if self.present is False and self.tests:
            raise ValueError("`present: false` cannot be combined with another test")
        return self

    @cached_property
    def tests(self) -> list[ValuePredicate]:
        bounds = {
            operator.gt: self.above,
            operator.ge: self.at_least,
            operator.lt: self.below,
            operator.le: self.at_most,
        }
        lists = [(() if self.equals is None else (self.equals,), True), (self.one_of, True), (self.none_of, False)]
        patterns = [(self.matches, True), (self.not_matches, False)]
        return [
            *(_build_comparison(compare, bound) for compare, bound in bounds.items() if bound is not None),
            *(_build_membership_test(values, expected) for values, expected in lists if values),
            *(_build_pattern_test(pattern, expected) for pattern, expected in patterns if pattern is not None),
        ]

    def implies(self, other: Condition) -> bool:
        """Return whether `other` accepts all values that this does, by having fewer tests or wider bounds."""
        bound_comparisons = {
            "above": operator.le,
            "at_least": operator.le,
            "below": operator.ge,
            "at_most": operator.ge,
        }
        return all(
            name in self.model_fields_set
            and bound_comparisons.get(name, operator.eq)(getattr(other, name), getattr(self, name))
            for name in other.model_fields_set
        )

    def check(
        self, arguments: dict[str, Any], path: str, *, is_restrictive: bool, is_redacted: Callable[[Any], bool]
    ) -> str:
        """Return MET, UNMET, or UNKNOWN if the result depends on a redacted value.

        Evaluation fails closed: a restrictive rule is met by any list item and by a value of the wrong type; an allow
        rule needs every item to pass.
        """
        values = list(_iter_path_values(arguments, path)) if "." in path or path in arguments else []
        if not values or not self.tests:
            return MET if bool(values) == (self.present is not False) else UNMET
        results = {UNKNOWN if is_redacted(value) else self._evaluate_value(value, is_restrictive) for value in values}
        decisive = MET if is_restrictive else UNMET
        return decisive if decisive in results else UNKNOWN if UNKNOWN in results else results.pop()

    def check_unnamed(
        self, arguments: Any, path: str, *, is_restrictive: bool, is_redacted: Callable[[Any], bool]
    ) -> str:
        """Test a single unnamed value, as OpenInference records it, as the argument at `path`.

        Truncated and positional arguments cannot be parsed, so they fail closed.
        """
        if self.tests and not str(arguments).lstrip().startswith(("{", "[", "(")):
            return self.check({path: arguments}, path, is_restrictive=is_restrictive, is_redacted=is_redacted)
        return UNKNOWN if is_redacted(arguments) else MET if is_restrictive else UNMET

    def _evaluate_value(self, value: Any, is_type_mismatch_met: bool) -> str:
        results = [test(value) for test in self.tests]
        return UNMET if False in results or (None in results and not is_type_mismatch_met) else MET


def _iter_path_values(arguments: Any, path: str) -> Iterator[Any]:
    """Yield the values at the dotted `path`, descending into every list."""
    pending = [(arguments, path)]
    while pending:
        value, remaining_path = pending.pop()
        if isinstance(value, list):
            pending.extend((item, remaining_path) for item in value)
        elif isinstance(value, dict) and remaining_path:
            head, _, tail = remaining_path.partition(".")
            if tail and remaining_path in value:
                pending.append((value[remaining_path], ""))
            pending.append((value.get(head), tail))
        elif value is not None and not remaining_path:
            yield value


def _parse_number(value: Any) -> Decimal | None:
    try:
        number = Decimal(str(value)) if isinstance(value, str | int | float) else None
    except InvalidOperation:
        return None
    return number if number is not None and number.is_finite() else None


def _normalize_value(value: Any) -> Decimal | str:
    number = _parse_number(value)
    return unicodedata.normalize("NFKC", str(value)).strip().casefold() if number is None else number


def _build_comparison(compare: Callable[[Any, Any], Any], bound: Decimal) -> ValuePredicate:
    return lambda value: None if (number := _parse_number(value)) is None else bool(compare(number, bound))


def _build_membership_test(values: tuple[str, ...], expected: bool) -> ValuePredicate:
    members = {_normalize_value(value) for value in values}
    return lambda value: None if isinstance(value, dict) else (_normalize_value(value) in members) == expected


def _build_pattern_test(pattern: str, expected: bool) -> ValuePredicate:
    search = compile_pattern(pattern.encode()).search  # on text, the wrapper spends most of its time mapping offsets
    return lambda value: (
        None if isinstance(value, dict) else bool(search(str(value).encode(errors="replace"))) == expected
    )
