"""The declaration of a finding kind, and the input of its detector."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, cast

import polars as pl

if TYPE_CHECKING:
    from threadledger.processors.policy import PolicyTimeline

Severity = Literal["low", "medium", "high", "critical"]


@dataclass(frozen=True)
class DetectorInput:
    """The derived rows of complete threads, or of one volume. `ancestors` are the spans above that volume."""

    spans: pl.DataFrame
    events: pl.DataFrame
    approvals: pl.DataFrame
    ancestors: pl.DataFrame
    policies: PolicyTimeline
    _cache: dict[object, Any] = field(default_factory=dict, init=False)

    def compute_once[T](self, compute: Callable[[DetectorInput], T]) -> T:
        """Return `compute(self)`, cached so that several detectors can share an intermediate result."""
        if compute not in self._cache:
            self._cache[compute] = compute(self)
        return cast("T", self._cache[compute])


@dataclass(frozen=True)
class FindingRule:
    kind: str
    severity: Severity
    """The default, which a policy can override."""
    detect: Callable[[DetectorInput], Iterable[pl.DataFrame]]
    """Yields frames from `build_evidence_rows`. The rows of one thread and subject become one finding."""
    _: KW_ONLY
    is_operational: bool = False
    """Whether the finding expires with its records. Other findings outlive record retention."""
    is_provisional: bool = False
    """Whether further records usually clear the finding. Each update then restarts the webhook's grace period."""
