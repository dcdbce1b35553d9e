"""Every route and gRPC method. The table is read from the application, so a new route is tested as it is added."""

import io
import re
import time
import zipfile
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import grpc
import httpx
import jwt
import pytest
from fastapi.routing import iter_route_contexts

from tests.support import otlp
from tests.support.gate import start_gate_server
from tests.support.identity import Caller, Provider
from tests.support.server import wait_until
from tests.support.tenants import TENANT_PERMISSIONS, THREAD, Tenant
from threadledger.api.app import create_app
from threadledger.api.authorization import RequirePermission
from threadledger.common.settings import Settings
from threadledger.governance.auth.identity import SERVER_WIDE_PERMISSIONS, Permission
from threadledger.receiver.grpc_server import SERVICES
from threadledger.web.router import install_pages

PUBLIC_PATH_PATTERN = re.compile(r"/(healthz|readyz|openapi\.json|static/.*|sign-out|sign-in(/.*)?)")
"""These routes return no data. Every other route must require a credential."""
TRACES, LOGS = (name for name, signal in SERVICES.items() if signal != "metrics")
READ_ONLY_POST_PATHS = {"/api/v1/policy/test", "/api/v1/ledger/verify", "/ledger", "/api/v1/sign-in-links"}


def _list_required_permissions(dependant):
    permission_sets = [set(dependant.call.permissions)] if isinstance(dependant.call, RequirePermission) else []
    return permission_sets + [
        permissions for dependency in dependant.dependencies for permissions in _list_required_permissions(dependency)
    ]


def _iterate_routes():
    for route in iter_route_contexts(create_app(Settings(), Mock(), partial(install_pages, sessions=Mock())).routes):
        if not PUBLIC_PATH_PATTERN.fullmatch(route.path):
            permission_sets = (
                [{Permission.INGEST}] if route.path.startswith("/v1/") else _list_required_permissions(route.dependant)
            )
            for method in route.methods:
                yield SimpleNamespace(
                    method=method, path=route.path, permissions=min(permission_sets, key=len, default=set())
                )


ROUTES = list(_iterate_routes())
parametrize_routes = pytest.mark.parametrize("route", ROUTES, ids=lambda route: f"{route.method} {route.path}")


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with (
        Provider() as provider,
        start_gate_server(tmp_path_factory.mktemp("routes"), *provider.options) as gate_deployment,
    ):
        gate_deployment.provider = provider
        yield gate_deployment


@pytest.fixture(scope="module")
def tenants(deployment):
    """Two tenants whose ids collide, and one that has sent nothing."""
    server = deployment.server
    owner, colliding_tenant = (
        Tenant.create(server, "wombat", 7_654_321).populate(server),
        Tenant.create(server, "ocelot", 1_357).populate(server),
    )
    wait_until(lambda: owner.caller.get("ledger")["unsealed_records"] == 0)
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as browser:
        csrf = re.search(r'name="csrf" value="(\w+)"', browser.get("/sign-in").text)[1]

        def request_route(route, headers):
            path, query, body = owner.build_request(route.method, route.path)
            if route.path.startswith("/v1/"):
                body = {}
            is_form = body is not None and not route.path.startswith(("/api/", "/v1/"))
            payload = {"data": body | {"csrf": csrf, "decision": "reject", **owner.ids}} if is_form else {"json": body}
            return browser.request(route.method, path, params=query, headers=headers, **payload)

        def build_oidc_headers(*permissions):
            roles = [f"threadledger:{permission}" for permission in permissions]
            return Caller(server, deployment.provider.create_token(roles=roles)).headers

        headers_by_permission = {
            permission: Caller.create(server, permission, tenant=owner.name, person="one").headers
            for permission in TENANT_PERMISSIONS
        }
        empty_tenant = Tenant.create(server, "numbat", 0)
        yield SimpleNamespace(
            owner=owner,
            colliding_tenant=colliding_tenant,
            empty_tenant=empty_tenant,
            request_route=request_route,
            build_oidc_headers=build_oidc_headers,
            headers_by_permission=headers_by_permission,
        )


def get_response_text(response):
    if response.headers.get("content-type") != "application/zip":
        return response.text
    with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
        return "".join(archive.read(name).decode(errors="replace") for name in archive.namelist())


@parametrize_routes
def test_missing_or_unknown_credential_rejected(tenants, route):
    for headers in ({}, {"Authorization": "Bearer tlk_" + "0" * 64}, {"Authorization": "Basic YTpi"}):
        assert tenants.request_route(route, headers).status_code == 401


@parametrize_routes
def test_other_permissions_rejected(tenants, route):
    assert route.permissions, "the route names no permission"
    assert (
        tenants.request_route(route, tenants.build_oidc_headers(*set(Permission) - route.permissions)).status_code
        == 403
    )
    if route.method != "GET" and route.path not in READ_ONLY_POST_PATHS:
        assert route.permissions.isdisjoint({Permission.READ_TOTALS, Permission.READ_CONTENT})


@parametrize_routes
def test_tenant_isolation(tenants, route):
    owner = tenants.owner
    if route.method == "GET" and not route.permissions <= SERVER_WIDE_PERMISSIONS:
        owner_response = tenants.request_route(route, owner.caller.headers)
        assert owner_response.status_code == 200, f"the request must succeed for the owner: {owner_response.text}"
        assert not tenants.colliding_tenant.appears_in(get_response_text(owner_response))
    for headers in (
        tenants.colliding_tenant.caller.headers,
        tenants.empty_tenant.caller.headers,
        tenants.build_oidc_headers(*TENANT_PERMISSIONS),
    ):
        response = tenants.request_route(route, headers)
        assert response.status_code < 500, response.text
        assert not owner.appears_in(get_response_text(response))
        if re.search(r"{(proposal_id|key_id|hold_id|seq)}", route.path):
            assert response.status_code == 404, response.text
    if route.method != "GET":
        assert owner.caller.get(f"proposals/{owner.ids['proposal_id']}")["state"] == "pending"
        assert owner.confidential_text in str(
            owner.caller.get(f"traces/{owner.ids['trace_id']}/spans/{owner.ids['span_id']}")
        )
        assert owner.caller.get(f"threads/{THREAD}")["input_tokens"] == owner.tokens


def test_content_requires_read_content(tenants):
    def list_paths_with_content(permission):
        routes = (route for route in ROUTES if route.method == "GET" and permission in route.permissions)
        return {
            route.path
            for route in routes
            if tenants.owner.confidential_text
            in get_response_text(tenants.request_route(route, tenants.headers_by_permission[permission]))
        }

    reader = tenants.headers_by_permission["read_content"]
    assert tenants.owner.confidential_text in str(
        tenants.owner.caller.server.get(f"threads/{THREAD}/transcript", reader)
    )
    assert [list_paths_with_content(name) for name in ("ingest", "read_totals", "administer")] == [set()] * 3
    assert all("proposals" in path or "approvals" in path or path == "/" for path in list_paths_with_content("approve"))


@pytest.fixture(scope="module")
def grpc_export(deployment):
    with grpc.insecure_channel(f"127.0.0.1:{deployment.server.grpc_port}") as channel:

        def call_export(service, headers, body=b""):
            metadata = [(name.lower(), value) for name, value in headers.items()]
            return channel.unary_unary(f"/{service}/Export").future(body, metadata=metadata, timeout=30).code()

        yield call_export


@pytest.mark.parametrize("service", SERVICES)
def test_grpc_requires_ingest_permission(tenants, grpc_export, service):
    assert grpc_export(service, {}) == grpc.StatusCode.UNAUTHENTICATED
    other_permissions = tenants.build_oidc_headers(*set(Permission) - {Permission.INGEST})
    assert grpc_export(service, other_permissions) == grpc.StatusCode.PERMISSION_DENIED
    assert grpc_export(service, tenants.build_oidc_headers("ingest")) == grpc.StatusCode.OK


def test_grpc_tenant_comes_from_credential(deployment, tenants, grpc_export):
    claim = {"tenant": "ocelot", "tenant.id": "ocelot", "threadledger.tenant": "ocelot"}
    headers = tenants.headers_by_permission["ingest"] | {"x-scope-orgid": "ocelot"}
    spans = otlp.encode_traces(otlp.build_span(attrs=claim, thread="by-grpc"), resource=claim)
    checkpoint = {"gen_ai.conversation.id": "by-grpc", "gen_ai.agent.checkpoint.id": "only"}
    logs = otlp.encode_logs(otlp.build_log("gen_ai.agent.checkpointed", claim | checkpoint), resource=claim)
    assert grpc_export(TRACES, headers, spans) == grpc_export(LOGS, headers, logs) == grpc.StatusCode.OK
    deployment.server.wait_for_backlog()
    assert tenants.owner.caller.get("threads/by-grpc")["spans"] == 1
    assert len(tenants.owner.caller.get("threads/by-grpc/checkpoints")["items"]) == 1
    for other in (tenants.colliding_tenant.caller, deployment.auditor):
        other.get("threads/by-grpc", 404)


def test_invalid_tokens_rejected_on_both_ports(deployment, grpc_export):
    provider, roles = deployment.provider, ["threadledger:ingest"]
    expired, wrong_audience = (
        provider.create_token(roles=roles, exp=time.time() - 60),
        provider.create_token(roles=roles, aud="other"),
    )
    for token in (
        expired,
        wrong_audience,
        jwt.encode(provider.build_claims(roles=roles), None, "none"),
        provider.create_forged_token(),
    ):
        headers = Caller(deployment.server, token).headers
        deployment.server.send(b"", headers=headers, expect=401)
        assert grpc_export(TRACES, headers) == grpc.StatusCode.UNAUTHENTICATED


@parametrize_routes
def test_cross_site_requests_rejected(tenants, route):
    """They are rejected even with a valid credential, which stands for a server that requires none."""
    cross_site_headers = {"Host": "rebound.example"}, {"Origin": "https://page.example"}, {"Origin": "null"}
    for headers in (*cross_site_headers, {"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "cross-site"}):
        response = tenants.request_route(route, tenants.owner.caller.headers | headers)
        assert (response.status_code, "access-control-allow-origin" in response.headers) == (403, False)


def test_same_origin_and_navigation_allowed(deployment):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    for headers in ({"Origin": deployment.server.url}, {"Host": "LocalHost:4318"}, {"Host": "[::1]:4318"}, link):
        assert deployment.server.get("whoami", deployment.auditor.headers | headers)["subject"] == "auditor"


def test_erasure_is_tenant_scoped_and_audited(deployment, tenants):
    erased_tenant, span_path = (
        Tenant.create(deployment.server, "quokka", 1).populate(deployment.server),
        "traces/{trace_id}/spans/{span_id}",
    )
    erased_tenant.caller.call_api("POST", "erasures", {"thread_id": THREAD, "dry_run": False})
    assert erased_tenant.confidential_text not in str(erased_tenant.caller.get(span_path.format(**erased_tenant.ids)))
    assert tenants.owner.confidential_text in str(tenants.owner.caller.get(span_path.format(**tenants.owner.ids)))
    assert "quokka-person" in [
        entry["actor"] for entry in erased_tenant.caller.get("audit")["items"] if "eras" in entry["action"]
    ]


def test_server_wide_counts_require_monitor(deployment, tenants):
    server, monitor = deployment.server, Caller.create(deployment.server, "monitor")

    def get_visible_status(caller):
        checks = [check for check in caller.get("doctor")["checks"] if check["name"] == "refusals"]
        return caller.get("status"), checks, "has refused" in server.http.get("/", headers=caller.headers).text

    server.wait_for_backlog()
    before, accepted = get_visible_status(tenants.colliding_tenant.caller), monitor.get("status")["accepted_records"]
    spans = [otlp.build_span(thread="counted") for _ in range(300)]
    server.send(b"\xff not OTLP", headers=tenants.owner.caller.headers, expect=400)
    server.send(otlp.encode_traces(*spans, otlp.build_span(span_id=b"short")), headers=tenants.owner.caller.headers)
    assert tenants.colliding_tenant.caller.get(f"budget?thread_id={THREAD}")["backlog"] <= 1
    assert tenants.colliding_tenant.caller.get("status")["backlog"] <= 1
    wait_until(lambda: tenants.colliding_tenant.caller.get("status")["backlog"] == 0)
    assert tenants.owner.caller.get("threads/counted")["spans"] == len(spans)
    assert get_visible_status(tenants.colliding_tenant.caller) == before
    owner_status, [refusals], has_warning = get_visible_status(tenants.owner.caller)
    assert (owner_status["refused_records"], owner_status["refused_requests_by_status"]["400"]) == (1, 1)
    assert (refusals["status"], has_warning) == ("problem", True)
    assert monitor.get("status")["accepted_records"] == accepted + len(spans)
    assert "threadledger_accepted_records_total" in server.http.get("/metrics", headers=monitor.headers).text
