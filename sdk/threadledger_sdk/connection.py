"""The server's URL and API key, and a minimal HTTP client."""

import http.client
import os
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from email.message import Message
from urllib.parse import urlsplit

DEFAULT_URL = "http://127.0.0.1:4318"


class ServerUnreachableError(ConnectionError):
    """No response was received. The server may or may not have processed the request."""


@dataclass(frozen=True)
class Response:
    status: int
    headers: Message
    body: bytes


class _NoRedirectHandler(urllib.request.HTTPRedirectHandler):
    """Disables redirects, which would change a POST to a GET and send the API key to another host."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


_OPENER = urllib.request.build_opener(_NoRedirectHandler)


@dataclass(frozen=True)
class Connection:
    url: str
    api_key: str = field(default="", repr=False)

    @classmethod
    def from_environment(cls, url: str | None = None, api_key: str | None = None) -> Connection:
        """Create a connection. `url` and `api_key` default to THREADLEDGER_URL and THREADLEDGER_API_KEY."""
        url = (url or os.environ.get("THREADLEDGER_URL") or DEFAULT_URL).strip().rstrip("/")
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"invalid server URL {url!r}; expected an http or https URL such as {DEFAULT_URL}")
        return cls(url, (api_key or os.environ.get("THREADLEDGER_API_KEY", "")).strip())

    def send_request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        content_type: str = "application/json",
        timeout: float = 30,
    ) -> Response:
        """Return the response, whatever its status. Raise `ServerUnreachableError` if there is no response."""
        headers = {"Content-Type": content_type}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        request = urllib.request.Request(self.url + path, body, headers, method=method)
        try:
            try:
                response = _OPENER.open(request, timeout=timeout)
            except urllib.error.HTTPError as http_error:
                response = http_error
            with response:
                return Response(response.status, response.headers, response.read())
        except (OSError, http.client.HTTPException) as error:
            raise ServerUnreachableError(f"no response from {self.url}: {getattr(error, 'reason', error)}") from error
