"""An OpenID Connect issuer, a TLS certificate, and API clients with their own keys."""

import ipaddress
import json
import threading
import time
import uuid
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

AUDIENCE = "threadledger"


def generate_key(algorithm="ES256"):
    return rsa.generate_private_key(65537, 2048) if algorithm == "RS256" else ec.generate_private_key(ec.SECP256R1())


class Provider:
    """Publishes its discovery document and its keys on loopback, and signs tokens."""

    def __init__(self):
        self.keys, self.request_count, self.is_unavailable = {}, 0, False
        self.rotate_key()
        provider = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                provider.request_count += 1
                self.send_response(503 if provider.is_unavailable else 200)
                self.end_headers()
                self.wfile.write(json.dumps(provider.build_document(self.path)).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.options = ["--oidc-issuer", self.url, "--oidc-audience", AUDIENCE]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def build_document(self, path):
        if path != "/keys":
            return {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
        return {
            "keys": [
                jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True) | {"kid": key_id}
                for key_id, (key, algorithm) in self.keys.items()
            ]
        }

    def rotate_key(self, algorithm="ES256"):
        self.key_id = uuid.uuid4().hex
        self.keys[self.key_id] = generate_key(algorithm), algorithm

    def build_claims(self, sub="ada", **claims):
        """Return default claims updated with `claims`. A claim whose value is None is omitted."""
        defaults = {"iss": self.url, "aud": AUDIENCE, "sub": sub, "exp": time.time() + 3600}
        return {name: value for name, value in (defaults | claims).items() if value is not None}

    def create_forged_token(self, algorithm="ES256", key_id=None):
        """Return a token signed with a key that the issuer does not publish."""
        key = "s" * 32 if algorithm == "HS256" else generate_key(algorithm)
        return jwt.encode(self.build_claims(), jwt.Key.load(key, algorithm), algorithm, {"kid": key_id or self.key_id})

    def create_token(self, sub="ada", **claims):
        signing_key, algorithm = self.keys[self.key_id]
        return jwt.encode(
            self.build_claims(sub, **claims), jwt.Key.load(signing_key, algorithm), algorithm, {"kid": self.key_id}
        )


def create_certificate(directory):
    """Write a self-signed certificate for 127.0.0.1, and return the paths of the certificate and its key."""
    key, now = generate_key(), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    (directory / "cert.pem").write_bytes(
        builder.add_extension(names, False).sign(key, hashes.SHA256()).public_bytes(pem)
    )
    (directory / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return directory / "cert.pem", directory / "key.pem"


class Caller:
    """An API client with one credential."""

    def __init__(self, server, secret):
        self.server, self.secret, self.headers = server, secret, {"Authorization": f"Bearer {secret}"}

    @classmethod
    def create(cls, server, *permissions, name="agent", **key_fields):
        key = create_operator(server).call_api(
            "POST", "keys", {"name": name, "permissions": permissions, **key_fields}, 201
        )
        caller = cls(server, key["secret"])
        caller.id = key["id"]
        return caller

    @classmethod
    def create_person(cls, server, person, *roles, **key_fields):
        return cls.create(server, "approve", name="laptop", person=person, roles=roles, **key_fields)

    def with_server(self, server):
        return Caller(server, self.secret)

    def call_api(self, method, path, body=None, expect=200, **params):
        response = self.server.http.request(
            method, f"/api/v1/{path}", json=body, params=params or None, headers=self.headers
        )
        assert response.status_code == expect, f"{response.text}\n{self.server.log.read_text()[-2000:]}"
        return response.json()

    def get(self, path, expect=200, **params):
        return self.call_api("GET", path, None, expect, **params)

    def propose(self, action, expect=200, **labels):
        defaults = {"thread_id": f"gate/{uuid.uuid4()}", "call_id": "call_1"}
        return self.call_api("POST", "proposals", defaults | action | labels, expect)

    def reload_proposal(self, proposal):
        return self.get(f"proposals/{proposal['id']}")

    def decide(self, proposal, decision="approve", expect=200, **fields):
        body = {"decision": decision, "digest": proposal["digest"], **fields}
        return self.call_api("POST", f"proposals/{proposal['id']}/decisions", body, expect)

    def claim(self, proposal, action, expect=200):
        return self.call_api("POST", f"proposals/{proposal['id']}/claim", action, expect)

    def report_outcome(self, proposal, outcome="committed", expect=200):
        return self.call_api("POST", f"proposals/{proposal['id']}/outcome", {"outcome": outcome}, expect)

    def list_proposals(self, **params):
        return self.get("proposals", **params)["items"]


def create_operator(server):
    return Caller(server, server.token)
