"""Pages and cursors. A cursor is the sort key of the last item of a page, encoded for use in a URL."""

import base64
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import orjson
from pydantic import BaseModel, Field, TypeAdapter

from threadledger.errors import BadInput

Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
UInt63 = Annotated[int, Field(ge=0, lt=2**63)]
UInt64 = Annotated[int, Field(ge=0, lt=2**64)]


class Page[Item](BaseModel):
    items: list[Item]
    next_cursor: str | None = Field(description="Pass it as `cursor` for the next page; null on the last page")


def encode_cursor(*sort_key: Any) -> str:
    return base64.urlsafe_b64encode(orjson.dumps(sort_key, default=str)).decode().rstrip("=")


def decode_cursor[Key](cursor: str | None, key_type: type[Key]) -> Key | None:
    if not cursor:
        return None
    try:
        return TypeAdapter(key_type).validate_json(base64.urlsafe_b64decode(cursor + "=="))
    except ValueError:
        raise BadInput("invalid cursor: pass a value that this query returned") from None


def paginate_rows[Row](
    rows: list[Row], limit: int, get_sort_key: Callable[[Row], Iterable[Any]]
) -> tuple[list[Row], str | None]:
    """Return the first `limit` rows of a query for `limit + 1`, and the cursor of the next page if there is one."""
    return rows[:limit], encode_cursor(*get_sort_key(rows[limit - 1])) if len(rows) > limit else None
