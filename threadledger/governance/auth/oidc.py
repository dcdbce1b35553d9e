"""Validates bearer tokens from the user's OpenID Connect provider."""

import logging
import re
import threading
import time
from typing import Any

import httpx
import jwt

from threadledger.errors import UnauthenticatedError, UnavailableError
from threadledger.governance.auth.identity import (
    DEFAULT_TENANT,
    SERVER_WIDE_PERMISSIONS,
    TENANT_PATTERN,
    Identity,
    Permission,
)

log = logging.getLogger(__name__)

# Public-key algorithms only: with a shared secret, anyone who can read the key set could sign.
ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
PERMISSION_ROLES = {f"threadledger:{permission}": permission for permission in Permission}
LEEWAY_SECONDS = 5
REFRESH_INTERVAL_SECONDS = 60
RETRY_INTERVAL_SECONDS = 1
MAX_TOKEN_LENGTH = 32_768
MAX_CACHED_TOKENS = 4096


class OidcIssuer:
    """Validates tokens against the provider's published keys, and reloads the keys when they rotate."""

    def __init__(self, url: str, audience: str, roles_claim: str, tenant_claim: str | None) -> None:
        self.url = url
        self._audience = audience
        self._roles_claims = [name.strip() for name in roles_claim.split(",")]
        self._tenant_claim = tenant_claim
        self._lock = threading.Lock()
        self._metadata: dict[str, Any] = {}
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._last_fetch_time = float("-inf")
        self._fetch_error = ""
        self._token_cache: dict[tuple[str, str], tuple[Identity, float]] = {}

    def get_metadata(self) -> dict[str, Any]:
        """Return the provider's discovery document."""
        if not self._metadata:
            self.refresh_keys(RETRY_INTERVAL_SECONDS)
        if not self._metadata:
            raise UnavailableError(self._fetch_error)
        return self._metadata

    def has_cached_token(self, token: str) -> bool:
        """Return whether `token` was validated since the keys were last fetched."""
        return (token, self._audience) in self._token_cache

    def identify(self, token: str, audience: str | None = None) -> Identity:
        """Validate `token`. Browser sign-in passes its client id as the `audience` of an ID token."""
        if len(token) > MAX_TOKEN_LENGTH:
            raise UnauthenticatedError(f"the token is longer than {MAX_TOKEN_LENGTH} characters")
        token_cache, cache_key = self._token_cache, (token, audience or self._audience)
        if len(token_cache) >= MAX_CACHED_TOKENS:
            token_cache.clear()
        identity, expires = token_cache[cache_key] = token_cache.get(cache_key) or self._validate_token(*cache_key)
        if time.time() >= expires + LEEWAY_SECONDS:
            raise UnauthenticatedError("the token was refused: Signature has expired")
        return identity

    def refresh_keys(self, max_age_seconds: float = REFRESH_INTERVAL_SECONDS) -> None:
        """Fetch the keys if they are older than `max_age_seconds`. If that fails, the previous keys stay in use."""
        with self._lock:
            if time.monotonic() - self._last_fetch_time < max_age_seconds:
                return
            try:
                self._fetch_keys()
                self._fetch_error = ""
            except (httpx.HTTPError, httpx.InvalidURL, jwt.PyJWTError, ValueError, KeyError, TypeError) as error:
                message = f"cannot fetch the signing keys of {self.url}: {error!r}"
                if message != self._fetch_error:
                    log.warning(message)
                self._fetch_error = message
            self._last_fetch_time = time.monotonic()

    def _fetch_keys(self) -> None:
        with httpx.Client(timeout=3) as client:
            metadata = client.get(self.url.rstrip("/") + "/.well-known/openid-configuration").raise_for_status().json()
            if metadata["issuer"].rstrip("/") != self.url.rstrip("/"):
                raise ValueError(f"the discovery document has issuer={metadata['issuer']}")
            key_set = jwt.PyJWKSet(client.get(metadata["jwks_uri"]).raise_for_status().json()["keys"])
        self._metadata = metadata
        self._keys = {key.key_id: key for key in key_set.keys if key.public_key_use in ("sig", None)}
        self._token_cache = {}  # replaced, not cleared, so that a concurrent validation with the old keys is not cached

    def _get_key(self, key_id: str | None) -> jwt.PyJWK:
        # OpenID Connect Core 10.1: `kid` is optional if there is only one key
        if key_id is None and len(self._keys) == 1:
            return next(iter(self._keys.values()))
        if key_id not in self._keys:
            self.refresh_keys(RETRY_INTERVAL_SECONDS)
        if key := self._keys.get(key_id):
            return key
        if self._fetch_error:
            raise UnavailableError(self._fetch_error)  # the token may be valid, so an exporter should retry
        raise UnauthenticatedError("the token was not signed with a key that the issuer publishes")

    def _validate_token(self, token: str, audience: str) -> tuple[Identity, float]:
        try:
            header = jwt.get_unverified_header(token)
            if header.get("alg") not in ALGORITHMS:
                raise UnauthenticatedError("the token is not signed with a public-key algorithm")
            claims = jwt.decode(
                token,
                self._get_key(header.get("kid")),
                algorithms=ALGORITHMS,
                audience=audience,
                issuer=self._metadata["issuer"],
                leeway=LEEWAY_SECONDS,
                options={"require": ["exp", "iss", "aud", "sub"]},
            )
        except jwt.PyJWTError as error:
            raise UnauthenticatedError(f"the token was refused: {error}") from None
        return self._build_identity(claims, token), float(claims["exp"])

    def _build_identity(self, claims: dict[str, Any], token: str) -> Identity:
        tenant = _get_claim(claims, self._tenant_claim) if self._tenant_claim else DEFAULT_TENANT
        if not isinstance(tenant, str) or not re.fullmatch(TENANT_PATTERN, tenant):
            raise UnauthenticatedError(f"the token's claim {self._tenant_claim!r} is not a valid tenant name")
        if not claims["sub"].strip():
            raise UnauthenticatedError("the token's claim 'sub' is empty")
        roles = {role for name in self._roles_claims for role in _get_roles(claims, name)}
        permissions = {PERMISSION_ROLES[role] for role in roles if role in PERMISSION_ROLES}
        if tenant != DEFAULT_TENANT:
            permissions -= SERVER_WIDE_PERMISSIONS
        # A user-editable name is never recorded as the actor. As an alias it can only prevent a vote.
        aliases = {name for key in ("sub", "email", "preferred_username") if isinstance(name := claims.get(key), str)}
        is_email_verified = claims.get("email_verified") is True and claims.get("email") in aliases - {""}
        return Identity(
            tenant,
            claims["email"] if is_email_verified else claims["sub"],
            frozenset(roles - PERMISSION_ROLES.keys()),
            frozenset(permissions),
            credential=f"oidc:{claims['sub']}",
            aliases=frozenset(aliases),
            authorization=f"Bearer {token}",
        )


def _get_claim(claims: dict[str, Any], name: str) -> Any:
    """Return the claim `name` (Auth0 uses URLs), or the one at that dotted path (Keycloak's `realm_access.roles`)."""
    if name in claims:
        return claims[name]
    first_segment, _, remaining_path = name.partition(".")
    return _get_claim(claims[first_segment], remaining_path) if isinstance(claims.get(first_segment), dict) else None


def _get_roles(claims: dict[str, Any], name: str) -> list[str]:
    value = _get_claim(claims, name)
    if isinstance(value, str):
        return value.split() if name in ("scope", "scp") else [value]
    return [role for role in value if isinstance(role, str)] if isinstance(value, list | dict) else []
