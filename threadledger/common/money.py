"""Exact decimal arithmetic and serialization for amounts of money."""

from decimal import Context, Decimal
from typing import Annotated

from pydantic import PlainSerializer

EXACT_CONTEXT = Context(prec=60)


def format_decimal(amount: Decimal) -> str:
    """Return all digits of `amount`, without an exponent or trailing zeros."""
    return format(amount.normalize(EXACT_CONTEXT), "f")


Money = Annotated[Decimal, PlainSerializer(format_decimal, return_type=str, when_used="json")]
