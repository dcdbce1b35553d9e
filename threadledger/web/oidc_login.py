"""Sign-in at an OpenID Connect provider: the authorization code flow with PKCE."""

import base64
import contextlib
import hashlib
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import quote_plus

import httpx
import jwt

from threadledger.errors import UnauthenticatedError, UnavailableError
from threadledger.governance.auth.identity import Identity
from threadledger.governance.auth.oidc import OidcIssuer

LOGIN_TIMEOUT_SECONDS = 600

SecretDeriver = Callable[[str], str]
"""Maps a purpose to a secret of one browser, so that the server stores no state for an unfinished login."""


class OidcClient:
    def __init__(self, issuer: OidcIssuer, client_id: str, client_secret: str | None, redirect_uri: str) -> None:
        self.issuer, self.client_id = issuer, client_id
        self._client_secret, self._redirect_uri = client_secret, redirect_uri

    def build_authorization_url(self, derive_secret: SecretDeriver, destination: str) -> str:
        login_id = secrets.token_urlsafe(16)
        state = {"jti": login_id, "next": destination, "exp": int(time.time()) + LOGIN_TIMEOUT_SECONDS}
        challenge = hashlib.sha256(derive_secret(f"verifier {login_id}").encode()).digest()
        query = {
            "response_type": "code",
            "client_id": self.client_id,
            "redirect_uri": self._redirect_uri,
            "scope": "openid profile email",
            "state": jwt.encode(state, derive_secret("state"), "HS256"),
            "nonce": derive_secret(f"nonce {login_id}"),
            "code_challenge": base64.urlsafe_b64encode(challenge).decode().rstrip("="),
            "code_challenge_method": "S256",
        }
        return str(httpx.URL(self._get_endpoint("authorization_endpoint")).copy_merge_params(query))

    def exchange_code(self, derive_secret: SecretDeriver, state: str, code: str) -> tuple[OidcGrant, str]:
        """Return the grant for `code`, and the destination path in `state`."""
        try:
            claims = jwt.decode(state, derive_secret("state"), ["HS256"])
        except jwt.PyJWTError:
            raise UnauthenticatedError("this sign-in timed out or started in another browser; try again") from None
        login_id = claims["jti"]
        verifier = derive_secret(f"verifier {login_id}")
        tokens = self.request_tokens(
            "authorization_code", code=code, redirect_uri=self._redirect_uri, code_verifier=verifier
        )
        id_token = tokens.get("id_token", "")
        identity = self.issuer.identify(id_token, self.client_id)
        if jwt.decode(id_token, options={"verify_signature": False}).get("nonce") != derive_secret(f"nonce {login_id}"):
            raise UnauthenticatedError("the ID token's nonce belongs to another sign-in; try again")
        return OidcGrant(self, identity, tokens), claims["next"]

    def request_tokens(self, grant_type: str, **fields: str) -> dict[str, str]:
        fields |= {"grant_type": grant_type, "client_id": self.client_id}
        methods = self.issuer.get_metadata().get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        basic_auth = None
        if self._client_secret and "client_secret_basic" in methods:
            basic_auth = quote_plus(self.client_id), quote_plus(self._client_secret)  # RFC 6749, 2.3.1
        elif self._client_secret:
            fields["client_secret"] = self._client_secret
        try:
            response = httpx.post(self._get_endpoint("token_endpoint"), data=fields, auth=basic_auth, timeout=10)
            body: dict[str, Any] = dict((response.raise_for_status() if response.is_server_error else response).json())
        except (httpx.HTTPError, ValueError, TypeError) as error:
            raise UnavailableError(f"the token request to {self.issuer.url} failed: {error!r}") from None
        if not response.is_success:
            raise UnauthenticatedError(f"the provider refused: {body.get('error_description') or body.get('error')}")
        return {name: value for name, value in body.items() if isinstance(value, str)}

    def _get_endpoint(self, name: str) -> str:
        if url := self.issuer.get_metadata().get(name):
            return str(url)
        raise UnavailableError(f"the metadata of {self.issuer.url} has no {name}")


class OidcGrant:
    """The tokens of one user. Expired tokens are refreshed if the provider allows it."""

    def __init__(self, client: OidcClient, identity: Identity, tokens: dict[str, str]) -> None:
        self._client, self._login_identity, self._tokens = client, identity, tokens
        self._lock = threading.Lock()  # a refresh token may be single-use
        # Prefer the access token if the API would accept it, so that a user has the same roles in both.
        self._token_name = "access_token"
        try:
            self._validate_token()
        except UnauthenticatedError:
            self._token_name = "id_token"

    def resolve_identity(self) -> Identity:
        with self._lock:
            with contextlib.suppress(UnauthenticatedError):
                return self._validate_token()
            if refresh_token := self._tokens.get("refresh_token"):
                try:
                    self._tokens |= self._client.request_tokens("refresh_token", refresh_token=refresh_token)
                except UnauthenticatedError:
                    self._tokens = {}
            return self._validate_token()

    def _validate_token(self) -> Identity:
        audience = self._client.client_id if self._token_name == "id_token" else None
        identity = self._client.issuer.identify(self._tokens.get(self._token_name, ""), audience)
        login = self._login_identity
        if identity.credential != login.credential:
            raise UnauthenticatedError("the token's subject differs from the user who signed in")
        # An access token may lack the e-mail address, which the gate uses to detect two votes by one user.
        return replace(identity, subject=login.subject, aliases=identity.aliases | login.aliases)
