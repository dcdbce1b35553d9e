"""Connects a command to the API: at a URL, at the server that has locked a data directory, or by opening that
directory.
"""

import contextlib
import itertools
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import SplitResult, quote, urlsplit

import typer

from threadledger import errors
from threadledger.common.settings import ADDRESS_FILE, DEFAULT_DATA_DIR, LOCK_FILE, Settings
from threadledger.runtime import tuning

if TYPE_CHECKING:
    import httpx

DEFAULT_URL = "http://127.0.0.1:4318"
_BUSY_TIMEOUT_SECONDS, _ATTEMPTS_BEFORE_MESSAGE = 120, 30
_ENDPOINT_SUFFIX = re.compile(r"(/api/v1|/v1/traces|/v1/logs)?/*$")
_UNKNOWN_ROUTE_MESSAGES = ("Not Found", "Method Not Allowed", "the server responded with 404 Not Found")
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_PAGE_SIZE = 1000

Url = Annotated[
    str | None,
    typer.Option("--url", envvar="THREADLEDGER_URL", metavar="URL", help=f"The server. [default: {DEFAULT_URL}]"),
]
DataDir = Annotated[
    Path | None,
    typer.Option(
        "--data-dir", envvar="THREADLEDGER_DATA_DIR", metavar="DIR", help="A data directory, instead of --url."
    ),
]
ApiKey = Annotated[
    str | None, typer.Option("--api-key", envvar="THREADLEDGER_API_KEY", metavar="KEY", help="An API key or a token.")
]
Tenant = Annotated[str | None, typer.Option("--tenant", metavar="NAME", help="With --data-dir: the tenant to use.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]

_ERRORS_BY_STATUS = {error.status: error for error in errors.ThreadledgerError.__subclasses__()}


def build_thread_path(thread_id: str) -> str:
    if not thread_id:
        raise errors.BadInput("the thread id is empty")
    return f"threads/{quote(thread_id, safe='').replace('.', '%2E')}"


class ApiClient:
    """Paths are relative to /api/v1/. An error response raises the exception that the server raised."""

    def __init__(self, http: httpx.Client, location: str = "") -> None:
        """`location` identifies the store as the user named it: a `file:` URL of its data directory, or its URL."""
        self.http, self.location = http, location

    @contextlib.contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        options["params"] = {key: value for key, value in options.get("params", {}).items() if value is not None}
        with self.http.stream(method, path if path.startswith("/") else f"/api/v1/{path}", **options) as response:
            if not response.is_success:
                response.read()
                raise _build_error(response)
            yield response

    def request(self, method: str, path: str, raw: bool = False, **options: Any) -> Any:
        """Return the response's JSON, or its bytes if `raw`."""
        with self.stream(method, path, **options) as response:
            try:
                return response.read() if raw else json.loads(response.read() or "null")
            except ValueError:
                raise errors.BadInput("the response is not from a threadledger server; check --url") from None

    def get(self, path: str, **params: Any) -> Any:
        return self.request("GET", path, params=params)

    def post(self, path: str, body: Any = None, **params: Any) -> Any:
        return self.request("POST", path, json=body, params=params)

    def iter_pages(self, path: str, page_size: int = _PAGE_SIZE, **params: Any) -> Iterator[dict[str, Any]]:
        page = self.get(path, limit=page_size, **params)
        yield page
        while page["next_cursor"]:
            page = self.get(path, limit=page_size, cursor=page["next_cursor"], **params)
            yield page

    def get_items(self, path: str, count: int, **params: Any) -> dict[str, Any]:
        """Return one page with up to `count` items, using as many requests as needed."""
        result: dict[str, Any] = self.get(path, limit=min(count, _PAGE_SIZE), **params)
        for remaining_count in range(count - _PAGE_SIZE, 0, -_PAGE_SIZE):
            if not result["next_cursor"]:
                break
            page = self.get(path, limit=min(remaining_count, _PAGE_SIZE), cursor=result["next_cursor"], **params)
            result["items"] += page["items"]
            result["next_cursor"] = page["next_cursor"]
        return result

    def send_otlp(self, signal: str, body: bytes, media_type: str = "application/x-protobuf") -> None:
        """Post an OTLP request, and retry while the server is busy. A duplicate delivery is counted once."""
        deadline = time.monotonic() + _BUSY_TIMEOUT_SECONDS
        while True:
            try:
                with self.stream(
                    "POST", f"/v1/{signal}", content=body, headers={"Content-Type": media_type}
                ) as response:
                    response.read()
                    return
            except errors.UnavailableError as error:
                if time.monotonic() > deadline:
                    raise errors.UnavailableError(f"{error}. Run this again later; nothing is counted twice") from None
                time.sleep(0.5)


def _build_error(response: httpx.Response) -> errors.ThreadledgerError:
    if response.status_code == 401 and "authorization" not in response.request.headers:
        return errors.UnauthenticatedError(
            "this server needs a credential: give --api-key, or set THREADLEDGER_API_KEY"
        )
    if response.is_redirect or (
        response.status_code in (404, 405) and _parse_error_detail(response) in _UNKNOWN_ROUTE_MESSAGES
    ):
        return errors.BadInput(f"the server has no route {response.url.path}; check --url, and that versions match")
    default_class = errors.UnavailableError if response.is_server_error else errors.BadInput
    return _ERRORS_BY_STATUS.get(response.status_code, default_class)(_parse_error_detail(response))


def _parse_error_detail(response: httpx.Response) -> str:
    if response.headers.get("content-type") == "application/x-protobuf":
        from google.rpc.status_pb2 import Status

        return str(Status.FromString(response.content).message)
    try:
        body = response.json()
        detail = body.get("detail") or body["message"]
        return detail if isinstance(detail, str) else "; ".join(map(_format_validation_error, detail))
    except ValueError, LookupError, AttributeError, TypeError:
        return f"the server responded with {response.status_code} {response.reason_phrase}"


def _format_validation_error(error: dict[str, Any]) -> str:
    name = [part for part in error["loc"] if isinstance(part, str)][-1]
    return f"{name}: {error['msg'].removeprefix('Value error, ')}"


@contextlib.contextmanager
def connect(
    url: str | None = None,
    data_dir: Path | None = None,
    api_key: str | None = None,
    tenant: str | None = None,
    create: bool = False,
    may_open: bool = True,
) -> Iterator[ApiClient]:
    """Yield a client. With neither `url` nor `data_dir`, use the default directory if it exists, else the default URL.

    A command that runs indefinitely must pass `may_open=False`: no server could start on a directory that it has
    opened.
    """
    import httpx

    with contextlib.ExitStack() as exit_stack:
        is_local = False
        if url and data_dir and data_dir != Path(os.environ.get("THREADLEDGER_DATA_DIR", "/")):
            if url != os.environ.get("THREADLEDGER_URL"):
                raise errors.BadInput("give --url or --data-dir, not both")
            # An explicit --data-dir overrides the URL and the API key in the environment.
            url, api_key = None, None if api_key == os.environ.get("THREADLEDGER_API_KEY") else api_key
        if not url and (data_dir or (DEFAULT_DATA_DIR.is_dir() and not api_key)):
            url, token = exit_stack.enter_context(_connect_to_directory(data_dir or DEFAULT_DATA_DIR, create, may_open))
            if tenant and api_key:
                raise errors.BadInput("give --tenant or a credential, not both: the credential determines the tenant")
            api_key, is_local = api_key or (f"{token}/{tenant}" if tenant else token), True
        elif tenant:
            raise errors.BadInput("--tenant requires --data-dir; with a URL, the credential determines the tenant")
        address = _parse_server_url(url or DEFAULT_URL)
        if (api_key := (api_key or "").strip()) and not (api_key.isascii() and api_key.isprintable()):
            raise errors.BadInput("--api-key or --tenant contains a character that is not printable ASCII")
        client = httpx.Client(
            base_url=address.geturl(),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(None, connect=5),
            # The address comes from the data directory, and the certificate need not cover it.
            verify=address.scheme == "https" and not is_local,
            # A proxy cannot reach this machine's loopback interface, and would see the credential.
            trust_env=not (is_local or (address.scheme == "http" and address.hostname in _LOOPBACK_HOSTS)),
        )
        try:
            with client:
                server_url = str(client.base_url.copy_with(username=None, password=None))
                # Symbolic links are not resolved: pointing one at another store must count as a replacement.
                directory = Path(os.path.abspath(data_dir or DEFAULT_DATA_DIR))  # noqa: PTH100
                yield ApiClient(client, directory.as_uri() if is_local else server_url)
        except httpx.TransportError as error:
            origin = f"{address.scheme}://{address.netloc.rpartition('@')[2]}"
            raise errors.UnavailableError(
                f"no response from {origin} ({error}). Is `threadledger serve` running?"
            ) from None


def _parse_server_url(url: str) -> SplitResult:
    """Parse `url` and drop an OTLP or API path from its end, since users paste those endpoints."""
    import httpx

    with contextlib.suppress(ValueError, httpx.InvalidURL):
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and httpx.URL(parts.geturl()).host and parts.port != 0:
            return parts._replace(path=_ENDPOINT_SUFFIX.sub("", parts.path), query="", fragment="")
    raise errors.BadInput(f"--url must look like {DEFAULT_URL}, not {url.rpartition('@')[2]!r}")


def _is_locked(directory: Path) -> bool:
    import filelock

    try:
        with filelock.FileLock(directory / LOCK_FILE, timeout=0):
            return False
    except filelock.Timeout:
        return True


@contextlib.contextmanager
def _connect_to_directory(directory: Path, create: bool, may_open: bool) -> Iterator[tuple[str, str]]:
    """Yield the URL and the local operator's token. Wait for a server that is starting, or for another command."""
    if not create and not any((directory / name).is_dir() for name in ("spool", "clickhouse")):
        raise errors.NotFoundError(f"{directory} contains no threadledger data; check --data-dir")
    deadline, attempts = time.monotonic() + _BUSY_TIMEOUT_SECONDS, itertools.count()
    with contextlib.ExitStack() as exit_stack:
        while not (address := _find_or_open_server(directory, may_open, exit_stack)):
            if time.monotonic() > deadline:
                raise errors.UnavailableError(f"another threadledger is still using {directory}")
            if next(attempts) == _ATTEMPTS_BEFORE_MESSAGE:
                print(f"Waiting for another threadledger, which is using {directory}.", file=sys.stderr)
            time.sleep(0.1)
        yield address


def _find_or_open_server(directory: Path, may_open: bool, exit_stack: contextlib.ExitStack) -> tuple[str, str] | None:
    if directory.is_dir() and _is_locked(directory):
        with contextlib.suppress(FileNotFoundError):
            address = json.loads((directory / ADDRESS_FILE).read_bytes())
            return address["url"], address["token"]
        return None
    if not may_open:
        raise errors.UnavailableError(f"no server is running on {directory}, so nothing will arrive")
    with tuning.freeze_allocations():
        from threadledger.runtime import server

    settings = Settings.from_data_directory(directory, os.environ)
    try:
        application, url = exit_stack.enter_context(server.open_data_directory(settings))
    except errors.ConflictError:
        if _is_locked(directory):
            return None
        raise
    return url, application.core.local_token
