"""Resolves an `Authorization` header to an identity, for HTTP and gRPC."""

import hmac
import ipaddress
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from threadledger.common.component import PeriodicComponent
from threadledger.common.settings import Settings
from threadledger.errors import BadInput, UnauthenticatedError
from threadledger.governance.auth.api_keys import KEY_PREFIX, ApiKeyStore
from threadledger.governance.auth.identity import ANONYMOUS, LOCAL_OPERATOR, TENANT_PATTERN, Identity
from threadledger.governance.auth.oidc import OidcIssuer


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Authenticator(PeriodicComponent):
    def __init__(
        self,
        keys: ApiKeyStore,
        issuer: OidcIssuer | None,
        local_token: str,
        *,
        is_store_shared: bool,
        listen_host: str,
        data_dir: Path,
    ) -> None:
        """With `is_store_shared`, other receivers can create and revoke keys, so the keys are reloaded."""
        super().__init__("authenticator", interval_seconds=1.0)
        self.keys, self.issuer = keys, issuer
        self._local_token, self._is_store_shared = local_token, is_store_shared
        self._listen_host, self._data_dir = listen_host, data_dir

    @property
    def needs_worker(self) -> bool:
        return self.issuer is not None or self._is_store_shared

    @property
    def is_open(self) -> bool:
        """Whether callers need no credential. Revoking the last key does not open a server again."""
        return self.issuer is None and not self.keys.has_any_key

    def start(self) -> None:
        self.keys.load_keys()
        if not is_loopback(self._listen_host) and self.issuer is None and not self.keys.has_usable_key:
            raise BadInput(
                f"refusing to listen on {self._listen_host} with no credentials configured. Create a key with\n"
                f"  threadledger keys create my-agent --allow ingest --data-dir {self._data_dir}\n"
                "or configure your identity provider with --oidc-issuer and --oidc-audience."
            )

    def run_once(self) -> None:
        if self.issuer:
            self.issuer.refresh_keys()
        if self._is_store_shared:
            self.keys.load_keys()

    def can_identify_without_io(self, authorization: str | None) -> bool:
        """Return False if `identify` may query the issuer or ClickHouse, which would block an event loop."""
        token = _parse_bearer_token(authorization)
        return not token or self.keys.has_key(token) or bool(self.issuer and self.issuer.has_cached_token(token))

    def identify(self, authorization: str | None) -> Identity:
        token = _parse_bearer_token(authorization)
        if token.startswith(KEY_PREFIX) and self._is_store_shared and not self.keys.has_key(token):
            self.keys.reload_keys_throttled()  # it may be new on another receiver, and exporters drop data on 401
        if token.startswith(KEY_PREFIX) and self.keys.has_any_key:
            return self.keys.identify(token)
        if token and (operator := self._identify_local_operator(token)):
            return operator
        if self.is_open:
            return ANONYMOUS
        if not token:
            raise UnauthenticatedError(
                "authentication is required: send the header 'Authorization: Bearer <API key or token>'"
            )
        if self.issuer is None or token.startswith(KEY_PREFIX):
            raise UnauthenticatedError("unknown API key")
        return self.issuer.identify(token)

    def _identify_local_operator(self, token: str) -> Identity | None:
        secret, _, tenant = token.partition("/")
        if not hmac.compare_digest(secret.encode(errors="replace"), self._local_token.encode()):
            return None
        if tenant and not re.fullmatch(TENANT_PATTERN, tenant):
            raise UnauthenticatedError(f"{tenant!r} is not a valid tenant name")
        return replace(LOCAL_OPERATOR, tenant=tenant or LOCAL_OPERATOR.tenant)


def _parse_bearer_token(authorization: str | None) -> str:
    scheme, _, token = (authorization or "").strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def build_issuer(settings: Settings) -> OidcIssuer | None:
    """Validate the `--oidc-*` options, and return their issuer if one is configured."""
    if not settings.oidc_issuer:
        return None
    url = urlsplit(settings.oidc_issuer)
    if url.scheme != "https" and not (url.scheme == "http" and is_loopback(url.hostname or "")):
        raise BadInput(f"--oidc-issuer must be an https URL, not {settings.oidc_issuer!r}")
    audience = settings.oidc_audience or settings.oidc_client_id
    if not audience:
        raise BadInput("--oidc-issuer needs --oidc-audience, or tokens issued for any other service would be accepted")
    return OidcIssuer(settings.oidc_issuer, audience, settings.oidc_roles_claim, settings.oidc_tenant_claim)
