"""An OIDC provider with the authorization code flow, which applies the checks of RFC 6749 and RFC 7636."""

import base64
import hashlib
import html
import json
import secrets
import time
from urllib.parse import parse_qsl, quote_plus, urlencode, urlsplit

from tests.support.identity import Provider

CLIENT_ID, CLIENT_SECRET = "pages", "a secret: & more"


class SignInProvider(Provider):
    """Signs in the user from `set_user`. Browsers reach it as localhost, so its redirects are cross-site."""

    def __init__(self):
        super().__init__()
        self.options += ["--oidc-client-id", CLIENT_ID, "--oidc-client-secret", CLIENT_SECRET]
        self._codes, self._refresh_tokens = {}, set()
        self.set_user({})
        provider = self

        class Handler(self._server.RequestHandlerClass):
            def do_GET(self):
                url = urlsplit(self.path)
                if url.path != "/authorize":
                    return super().do_GET()
                callback_url = html.escape(provider.authorize(dict(parse_qsl(url.query))))
                self.send_body(200, "text/html", f'<a href="{callback_url}">Allow</a>')

            def do_POST(self):
                form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
                tokens = provider.handle_token_request(form, self.headers["Authorization"])
                self.send_body(
                    200 if tokens else 400, "application/json", json.dumps(tokens or {"error": "invalid_grant"})
                )

            def send_body(self, status, content_type, body):
                self.send_response(status)
                self.send_header("Content-Type", content_type)
                self.end_headers()
                self.wfile.write(body.encode())

        self._server.RequestHandlerClass = Handler

    def set_user(self, user_claims, ttl_seconds=3600, is_opaque=False, **id_claims):
        self.user_claims, self._ttl_seconds, self._is_opaque, self._id_claims = (
            user_claims,
            ttl_seconds,
            is_opaque,
            id_claims,
        )

    def end_sessions(self):
        self._refresh_tokens.clear()

    def build_document(self, path):
        cross_site_url = self.url.replace("127.0.0.1", "localhost")
        endpoints = {"authorization_endpoint": f"{cross_site_url}/authorize", "token_endpoint": f"{self.url}/token"}
        return super().build_document(path) | endpoints

    def authorize(self, parameters):
        """Return the callback URL for the authorization request with `parameters`."""
        assert (parameters["response_type"], parameters["client_id"], parameters["code_challenge_method"]) == (
            "code",
            CLIENT_ID,
            "S256",
        )
        self._codes[code := secrets.token_hex()] = parameters
        return f"{parameters['redirect_uri']}?{urlencode({'code': code, 'state': parameters['state']})}"

    def handle_token_request(self, form, authorization):
        if authorization != f"Basic {base64.b64encode(f'{CLIENT_ID}:{quote_plus(CLIENT_SECRET)}'.encode()).decode()}":
            return None
        if form["grant_type"] == "refresh_token":
            is_valid = form["refresh_token"] in self._refresh_tokens
            self._refresh_tokens.discard(form["refresh_token"])
            return self._issue_tokens(None) if is_valid else None
        parameters = self._codes.pop(form["code"], None)
        challenge = (
            base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).decode().rstrip("=")
        )
        if not parameters or (parameters["code_challenge"], parameters["redirect_uri"]) != (
            challenge,
            form["redirect_uri"],
        ):
            return None
        return self._issue_tokens(parameters["nonce"])

    def _issue_tokens(self, nonce):
        claims = self.user_claims | {"exp": time.time() + self._ttl_seconds}
        self._refresh_tokens.add(refresh_token := secrets.token_hex())
        return {
            "id_token": self.create_token(**claims | {"aud": CLIENT_ID, "nonce": nonce} | self._id_claims),
            "access_token": secrets.token_hex() if self._is_opaque else self.create_token(**claims),
            "refresh_token": refresh_token,
        }
