"""Styles, the script and the font, served from memory under URLs that change with their content."""

import hashlib
from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Response

from threadledger.errors import NotFoundError

router = APIRouter()

_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml", "woff2": "font/woff2"}


@cache
def _load_files() -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in files(__package__).joinpath("static").iterdir()}


@cache
def get_asset_url(name: str) -> str:
    return f"/static/{name}?v={hashlib.sha256(_load_files()[name]).hexdigest()[:10]}"


@router.get("/static/{name}")
async def get_asset(name: str) -> Response:
    if name not in _load_files():
        raise NotFoundError(f"there is no static file {name!r}")
    headers = {"Cache-Control": "public, max-age=31536000, immutable", "X-Content-Type-Options": "nosniff"}
    return Response(
        _load_files()[name], headers=headers, media_type=_MEDIA_TYPES.get(name.rpartition(".")[2], "text/plain")
    )
