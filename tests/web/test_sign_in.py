import time

import httpx
import pytest

from tests.support.identity import Caller, create_operator
from tests.web import sample_data
from tests.web.page_client import PageClient, extract_hidden_fields, extract_text
from threadledger.governance.auth.oidc import LEEWAY_SECONDS

USER_CLAIMS = {"sub": "u-1", "email": "ada@example.com", "email_verified": True, "roles": ["threadledger:read_totals"]}


def start_oidc_login(site, client, destination="/findings"):
    """Start an OIDC sign-in, and return the callback URL to which the provider redirects."""
    redirect = client.get("/sign-in/oidc", params={"next": destination}, follow_redirects=False)
    return httpx.URL(site.provider.authorize(dict(httpx.URL(redirect.headers["location"]).params)))


def test_sign_in_redirects_back_to_the_page(site):
    client = PageClient(site.url)
    for path in site.totals_pages + site.content_pages:
        response = client.get(path)
        assert response.url.path == "/sign-in" and sample_data.CONTENT_MARKER not in response.text
    form = extract_hidden_fields(client.get(f"{site.thread}/spans?live=1"))
    response = client.post("/sign-in", data=form | {"key": f" {site.reviewer.secret}\r\n"})
    assert response.status_code == 200 and response.url.raw_path.decode() == f"{site.thread}/spans?live=1"


def test_session_cookie_lifecycle(site):
    client = PageClient(site.url)
    form = extract_hidden_fields(client.get("/sign-in"))
    anonymous_cookies = dict(client.cookies)
    cookie = client.post("/sign-in", data=form | {"key": site.reviewer.secret}).history[0].headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and site.reviewer.secret not in cookie
    old_client, cloned_client = PageClient(site.url), PageClient(site.url)
    old_client.cookies, cloned_client.cookies = anonymous_cookies, dict(client.cookies)
    assert (old_client.subject, cloned_client.subject) == (None, sample_data.build_name("person"))
    client.submit_form("/ledger", "/sign-out")
    assert (client.subject, cloned_client.subject) == (None, None)


def test_key_revocation_ends_sessions(site):
    caller = Caller.create(site.server, "read_totals", name="short-lived")
    client = PageClient(site.url, caller.secret)
    assert client.subject == "short-lived"
    create_operator(site.server).call_api("DELETE", f"keys/{caller.id}")
    assert client.get("/ledger").url.path == "/sign-in"


def test_unusable_key_reports_the_cause(site):
    for key, cause in (
        ("tlk_0", "Unknown API key"),
        (" ", "Paste a key"),
        (site.agent.secret, "none of the permissions"),
    ):
        response = PageClient(site.url).submit_form("/sign-in", key=key)
        assert response.status_code == 401 and cause in extract_text(response)


@pytest.mark.parametrize(
    "external_url", ["//example.invalid", "https://example.invalid", "/\\example.invalid", "/\t/x"]
)
def test_sign_in_has_no_open_redirect(site, external_url):
    client = PageClient(site.url)
    form = extract_hidden_fields(client.get("/sign-in")) | {"key": site.reviewer.secret, "next": external_url}
    assert client.post("/sign-in", data=form, follow_redirects=False).headers["location"] == "/"


def test_forms_reject_cross_site_requests(site):
    proposal = site.agent.propose(sample_data.build_proposal())
    path, client = f"/approvals/{proposal['id']}", PageClient(site.url, site.reviewer.secret)
    form = extract_hidden_fields(client.get(path)) | {"decision": "approve", "key": site.reviewer.secret}
    foreign_token = extract_hidden_fields(PageClient(site.url).get("/sign-in"))["csrf"]
    for action in path, "/sign-in", "/sign-in/link", "/sign-out", "/ledger":
        for overrides, headers in (
            ({"csrf": ""}, {}),
            ({"csrf": foreign_token}, {}),
            ({}, {"Origin": "http://example.invalid"}),
            ({}, {"Sec-Fetch-Site": "same-site"}),
        ):
            assert client.post(action, data=form | overrides, headers=headers).status_code == 403
    decision = {"decision": "approve", "digest": proposal["digest"]}
    assert client.post(f"/api/v1/proposals/{proposal['id']}/decisions", json=decision).status_code == 401
    assert client.post("/api/v1/sign-in-links", json={}).status_code == 401
    assert site.agent.reload_proposal(proposal)["state"] == "pending"
    assert client.post(path, data=form).status_code == 200
    assert site.agent.reload_proposal(proposal)["state"] == "approved"


def test_link_is_single_use_and_survives_a_preview(site):
    link = site.reviewer.call_api("POST", "sign-in-links", {"next": "/findings"}, 201)["url"]
    preview, first, second = (PageClient(site.url) for _ in range(3))
    assert "It works once" in preview.get_text(link) and preview.subject is None
    assert first.submit_form(link, "/sign-in/link").url.path == "/findings" and first.subject == sample_data.build_name(
        "person"
    )
    assert first.get(link).url.path == "/findings"
    assert (
        "has been used" in extract_text(second.get(link, headers={"Sec-Fetch-Site": "none"})) and second.subject is None
    )


def test_link_expires(site):
    link = site.reviewer.call_api("POST", "sign-in-links", {"seconds": 1}, 201)["url"]
    time.sleep(1)
    assert "has expired" in extract_text(PageClient(site.url).get(link, headers={"Sec-Fetch-Site": "none"}))


@pytest.mark.parametrize("opaque", [False, True], ids=["access token", "ID token"])
def test_oidc_sign_in_applies_roles(site, opaque):
    site.provider.set_user(USER_CLAIMS, is_opaque=opaque)
    client = PageClient(site.url)
    assert client.get(start_oidc_login(site, client)).url.path == "/findings"
    assert client.subject == "ada@example.com"
    assert client.get(site.span).status_code == 403


def test_authorization_code_is_bound_and_single_use(site):
    site.provider.set_user(USER_CLAIMS)
    client, other = PageClient(site.url), PageClient(site.url)
    callback_url = start_oidc_login(site, client)
    assert "another browser" in extract_text(other.get(callback_url))
    mismatched_url = start_oidc_login(site, other).copy_set_param("code", start_oidc_login(site, client).params["code"])
    assert "invalid_grant" in extract_text(other.get(mismatched_url)) and other.subject is None
    assert client.get(callback_url).status_code == 200
    assert client.get(callback_url).status_code == 401


@pytest.mark.parametrize(
    ("claims", "cause"),
    [({"nonce": "old"}, "another sign-in"), ({"aud": "other"}, "Audience"), ({"iss": "x"}, "issuer")],
)
def test_invalid_id_token_is_rejected(site, claims, cause):
    site.provider.set_user(USER_CLAIMS, **claims)
    client = PageClient(site.url)
    assert cause in extract_text(client.get(start_oidc_login(site, client))) and client.subject is None


def test_provider_error_is_displayed(site):
    response = PageClient(site.url).get("/sign-in/callback", params={"error": "access_denied"})
    assert response.status_code == 401 and "The provider refused: access_denied" in extract_text(response)


def test_session_refreshes_expired_tokens(site):
    ttl_seconds = 1.5 - LEEWAY_SECONDS
    site.provider.set_user(USER_CLAIMS, ttl_seconds)
    renewed, ended = PageClient(site.url), PageClient(site.url)
    assert ended.get(start_oidc_login(site, ended, "/connect")).status_code == 200
    site.provider.end_sessions()
    assert renewed.get(start_oidc_login(site, renewed, "/connect")).status_code == 200
    site.provider.set_user(USER_CLAIMS | {"roles": ["threadledger:read_content"]})
    time.sleep(1.5)
    assert renewed.get("/api/v1/whoami").json()["permissions"] == ["read_content"]
    assert ended.subject is None
