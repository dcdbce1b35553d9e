"""The result of one check: what it observed and, if it failed, how to fix the cause."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, Field

_MAX_DETAILS = 8


class Check(BaseModel):
    name: str
    status: Literal["ok", "note", "problem"] = Field(description="A problem makes some result wrong or incomplete")
    summary: str
    details: list[str] = []
    fix: str = ""


def build_check(
    name: str, violations: Iterable[str], *, pass_summary: str = "", fail_summary: str, fix: str, is_minor: bool = False
) -> Check:
    """Return a check that fails if there are `violations`.

    A passed check without `pass_summary` is omitted from the report.
    """
    details = list(violations)
    if not details:
        return Check(name=name, status="ok", summary=pass_summary)
    if len(details) > _MAX_DETAILS:
        details[_MAX_DETAILS:] = [f"and {len(details) - _MAX_DETAILS:,} more"]
    return Check(name=name, status="note" if is_minor else "problem", summary=fail_summary, details=details, fix=fix)
