"""Wildcard patterns for the names of tools, models, agents and environments."""

import fnmatch
import re
from functools import lru_cache

from threadledger.processors.policy.action_digest import canonicalize_name


@lru_cache(maxsize=16384)
def _compile_patterns(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(canonicalize_name(pattern)) for pattern in patterns))


def matches_patterns(patterns: tuple[str, ...], name: str) -> bool:
    """Return whether `name` matches one of the wildcard `patterns`. Empty `patterns` match every name."""
    return not patterns or _compile_patterns(patterns).match(canonicalize_name(name)) is not None
