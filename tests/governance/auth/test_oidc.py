import time

import jwt
import pytest

from tests.support.identity import AUDIENCE, Provider
from threadledger.errors import UnauthenticatedError, UnavailableError
from threadledger.governance.auth import oidc
from threadledger.governance.auth.identity import Permission


@pytest.fixture
def provider():
    with Provider() as identity_provider:
        yield identity_provider


def build_issuer(provider, roles_claim="roles", tenant_claim=None):
    return oidc.OidcIssuer(provider.url, AUDIENCE, roles_claim, tenant_claim)


INVALID_TOKENS = {
    "expired": lambda provider: provider.create_token(exp=time.time() - 60),
    "never expiring": lambda provider: provider.create_token(exp=None),
    "not valid yet": lambda provider: provider.create_token(nbf=time.time() + 600),
    "unsigned": lambda provider: jwt.encode(provider.build_claims(), None, "none", {"kid": provider.key_id}),
    "signature removed": lambda provider: provider.create_token().rpartition(".")[0] + ".",
    "signed with a shared secret": lambda provider: provider.create_forged_token("HS256"),
    "another kind of key": lambda provider: provider.create_forged_token("RS256"),
    "wrong audience": lambda provider: provider.create_token(aud="billing"),
    "no audience": lambda provider: provider.create_token(aud=None),
    "wrong issuer": lambda provider: provider.create_token(iss=provider.url + "/other"),
    "wrong key": lambda provider: provider.create_forged_token(),
    "unpublished key": lambda provider: provider.create_forged_token(key_id="other"),
    "no subject": lambda provider: provider.create_token(None),
    "blank subject": lambda provider: provider.create_token(" "),
    "not a token": lambda p: "é.é.é",
    "too long": lambda provider: provider.create_token(padding="x" * 40_000),
}


@pytest.mark.parametrize("name", INVALID_TOKENS)
def test_invalid_token_is_rejected(provider, name):
    issuer = build_issuer(provider)
    assert issuer.identify(provider.create_token()).subject == "ada"
    with pytest.raises(UnauthenticatedError):
        issuer.identify(INVALID_TOKENS[name](provider))


def test_cached_token_expires(provider, monkeypatch):
    issuer, token = build_issuer(provider), provider.create_token()
    issuer.identify(token)
    future_time = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: future_time)
    with pytest.raises(UnauthenticatedError, match="expired"):
        issuer.identify(token)


def test_key_rotation(provider, monkeypatch):
    monkeypatch.setattr(oidc, "RETRY_INTERVAL_SECONDS", 0)
    issuer, old_token, old_key_id = build_issuer(provider), provider.create_token(), provider.key_id
    issuer.identify(old_token)
    provider.rotate_key("RS256")
    assert issuer.identify(provider.create_token("bo")).subject == "bo"
    assert issuer.identify(old_token).subject == "ada"
    del provider.keys[old_key_id]
    issuer.refresh_keys(0)
    with pytest.raises(UnauthenticatedError):
        issuer.identify(old_token)


def test_unknown_key_fetches_are_rate_limited(provider, monkeypatch):
    monkeypatch.setattr(oidc, "RETRY_INTERVAL_SECONDS", 600)
    issuer = build_issuer(provider)
    for index in range(20):
        with pytest.raises(UnauthenticatedError):
            issuer.identify(provider.create_forged_token(key_id=str(index)))
    assert provider.request_count == 2


def test_issuer_outage_keeps_cached_keys(provider):
    issuer = build_issuer(provider)
    issuer.refresh_keys()
    provider.is_unavailable = True
    issuer.refresh_keys(0)
    assert issuer.identify(provider.create_token()).subject == "ada"
    provider.rotate_key()
    with pytest.raises(UnavailableError):
        issuer.identify(provider.create_token())


@pytest.mark.parametrize(
    ("option", "claims"),
    [
        ("roles", {"roles": ["finance", "threadledger:approve", 7]}),
        ("realm_access.roles", {"realm_access": {"roles": ["finance", "threadledger:approve"]}}),
        ("https://example.com/roles", {"https://example.com/roles": ["finance", "threadledger:approve"]}),
        ("groups, scope", {"groups": "finance", "scope": "threadledger:approve"}),
    ],
)
def test_roles_and_permissions_from_claims(provider, option, claims):
    identity = build_issuer(provider, option).identify(provider.create_token(**claims))
    assert (identity.roles, identity.permissions) == ({"finance"}, {Permission.APPROVE})


def test_tenant_claim_limits_server_permissions(provider):
    issuer, roles = build_issuer(provider, tenant_claim="org"), ["threadledger:operate", "threadledger:monitor"]
    identity = issuer.identify(provider.create_token(org="acme", roles=roles))
    assert (identity.tenant, identity.permissions) == ("acme", set())
    assert issuer.identify(provider.create_token(org="default", roles=roles)).has_permission(Permission.OPERATE)
    for tenant in (None, "", ["a", "b"], "a\n"):
        with pytest.raises(UnauthenticatedError, match="tenant"):
            issuer.identify(provider.create_token(org=tenant))


def test_actor_is_email_only_if_verified(provider):
    issuer = build_issuer(provider)
    assert issuer.identify(provider.create_token("u-1", email="ada@example.com")).subject == "u-1"
    verified_token = provider.create_token("u-1", email="ada@example.com", email_verified=True)
    assert issuer.identify(verified_token).subject == "ada@example.com"
