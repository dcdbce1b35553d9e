"""Sign-in with the identity provider, an API key or a single-use link."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Form, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from threadledger.api.authorization import AnyCaller
from threadledger.api.dependencies import AuthenticatorDep, SettingsDep
from threadledger.errors import BadInput, NotFoundError, UnauthenticatedError
from threadledger.governance.auth.identity import ANONYMOUS, Identity, Permission
from threadledger.web import urls
from threadledger.web.oidc_login import OidcClient
from threadledger.web.page_route import create_page_router
from threadledger.web.rendering import build_redirect, render_page
from threadledger.web.sessions import CSRF_CHECK, IdentityResolver, SessionsDep, generate_token

router = create_page_router()
api_router = APIRouter(prefix="/api/v1", tags=["Pages"])

QueryDestination = Annotated[str, Query(alias="next", max_length=4000)]
FormDestination = Annotated[str, Form(alias="next")]


@dataclass(frozen=True)
class _SignInFlow:
    """The steps that the sign-in methods share, for one request."""

    request: Request
    sessions: SessionsDep
    authenticator: AuthenticatorDep
    settings: SettingsDep

    def render_form(self, destination: str, error_message: str = "", link_token: str = "") -> Response:
        session_id = self.sessions.get_session_id(self.request)
        return render_page(
            self.request,
            "sign_in",
            None,
            401 if error_message else 200,
            destination=urls.sanitize_redirect_path(destination),
            error_message=error_message,
            link_token=link_token,
            has_draft=bool(self.sessions.drafts.get_form(session_id, destination.partition("?")[0])),
            has_oidc=bool(self.settings.oidc_issuer and self.settings.oidc_client_id),
            is_open=self.authenticator.is_open,
        )

    def start_session(self, resolve_identity: IdentityResolver, destination: str) -> Response:
        try:
            _check_page_access(resolve_identity())
        except UnauthenticatedError as error:
            return self.render_form(destination, str(error))
        response = build_redirect(urls.sanitize_redirect_path(destination))
        return self.sessions.start_session(self.request, response, resolve_identity)

    def build_oidc_client(self) -> OidcClient:
        issuer, client_id = self.authenticator.issuer, self.settings.oidc_client_id
        if not issuer or not client_id:
            raise NotFoundError(
                "this server has no identity provider; start it with --oidc-issuer and --oidc-client-id"
            )
        redirect_uri = f"{urls.get_public_url(self.request, self.settings)}/sign-in/callback"
        return OidcClient(issuer, client_id, self.settings.oidc_client_secret, redirect_uri)


_SignInFlowDep = Annotated[_SignInFlow, Depends()]


def _check_page_access(identity: Identity) -> None:
    if identity == ANONYMOUS:
        raise UnauthenticatedError("unknown API key")
    if identity.permissions.isdisjoint({Permission.READ_TOTALS, Permission.READ_CONTENT, Permission.APPROVE}):
        raise UnauthenticatedError(
            f"{identity.subject} has none of the permissions read_totals, read_content and approve"
        )


@router.get("/sign-in")
def show_sign_in(flow: _SignInFlowDep, destination: QueryDestination = "/") -> Response:
    return flow.render_form(destination)


@router.post("/sign-in", dependencies=[CSRF_CHECK])
def sign_in_with_key(
    flow: _SignInFlowDep, key: Annotated[str, Form()] = "", destination: FormDestination = "/"
) -> Response:
    if not key.strip():
        return flow.render_form(destination, "paste a key first")
    return flow.start_session(flow.sessions.build_resolver(f"Bearer {key.strip()}"), destination)


@router.post("/sign-out", dependencies=[CSRF_CHECK])
def sign_out(request: Request, sessions: SessionsDep) -> Response:
    return sessions.end_session(request, build_redirect("/sign-in"))


@router.get("/sign-in/oidc")
def redirect_to_provider(flow: _SignInFlowDep, destination: QueryDestination = "/") -> Response:
    session_id = flow.sessions.get_session_id(flow.request) or generate_token()
    derive_secret = partial(flow.sessions.derive_secret, session_id)
    url = flow.build_oidc_client().build_authorization_url(derive_secret, urls.sanitize_redirect_path(destination))
    return flow.sessions.set_cookie(build_redirect(url), session_id)


@router.get("/sign-in/callback")
def handle_provider_callback(
    flow: _SignInFlowDep, state: str = "", code: str = "", error: str = "", error_description: str = ""
) -> Response:
    if error:
        return flow.render_form("/", f"the provider refused: {(error_description or error)[:300]}")
    derive_secret = partial(flow.sessions.derive_secret, flow.sessions.get_session_id(flow.request))
    try:
        grant, destination = flow.build_oidc_client().exchange_code(derive_secret, state, code)
    except UnauthenticatedError as exchange_error:
        return flow.render_form("/", str(exchange_error))
    return flow.start_session(grant.resolve_identity, destination)


@router.get("/sign-in/link")
def open_link(flow: _SignInFlowDep, token: str = "", destination: QueryDestination = "/") -> Response:
    """Sign in immediately only on a user-initiated navigation, so that a link preview does not consume `token`."""
    is_token_valid = flow.sessions.link_tokens.find_resolver(token) is not None
    if is_token_valid and flow.request.headers.get("sec-fetch-site") != "none":
        return flow.render_form(destination, link_token=token)
    if not is_token_valid and hasattr(flow.request.state, "identity"):
        return build_redirect(urls.sanitize_redirect_path(destination))
    return confirm_link(flow, token, destination)


@router.post("/sign-in/link", dependencies=[CSRF_CHECK])
def confirm_link(
    flow: _SignInFlowDep, token: Annotated[str, Form()] = "", destination: FormDestination = "/"
) -> Response:
    if resolve_identity := flow.sessions.link_tokens.pop_resolver(token):
        return flow.start_session(resolve_identity, destination)
    return flow.render_form(destination, "this link has been used or has expired")


class SignInLinkRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    next: str = Field("/", max_length=2000, description="The page to open")
    seconds: int = Field(600, ge=1, le=86_400, description="How long the link is valid")


class SignInLink(BaseModel):
    url: str
    expires: datetime


@api_router.post("/sign-in-links", status_code=201)
def create_sign_in_link(
    request: Request, sessions: SessionsDep, settings: SettingsDep, caller: AnyCaller, body: SignInLinkRequest
) -> SignInLink:
    """Create a single-use link that signs a browser in with the credential of this request."""
    if caller == ANONYMOUS:
        raise BadInput("this server requires no credentials, so its pages need no sign-in")
    token = sessions.link_tokens.issue_token(sessions.build_resolver(request.headers["authorization"]), body.seconds)
    destination = None if body.next == "/" else urls.sanitize_redirect_path(body.next)
    url = urls.get_public_url(request, settings) + urls.build_url("/sign-in/link", token=token, next=destination)
    return SignInLink(url=url, expires=datetime.now(UTC) + timedelta(seconds=body.seconds))
