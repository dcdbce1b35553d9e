import re

import pytest

PAGES = ("/", "/threads", "/threads/t", "/threads/t/spans", "/costs", "/findings", "/approvals/history", "/ledger")


def list_api_routes(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    return [(method, path) for path in paths if path.startswith("/api/") for method in paths[path]]


def test_unknown_parameter_rejected_on_every_api_route(shared_server):
    routes = list_api_routes(shared_server)
    assert len(routes) > 40
    for method, path in routes:
        response = shared_server.http.request(method, re.sub("{[^}]*}", "1", path), params={"thred": "t"})
        assert response.status_code == 422, (method, path, response.text)
        assert response.json()["detail"][0]["loc"] == ["query", "thred"]


@pytest.mark.parametrize("path", PAGES)
def test_unknown_parameter_rejected_on_pages(shared_server, path):
    response = shared_server.http.get(path, params={"<thred>": "t"}, headers={"Accept": "text/html"})
    assert response.status_code == 400
    assert "&lt;thred&gt;: unknown query parameter" in response.text


def test_error_suggests_closest_name(shared_server):
    response = shared_server.http.get("/api/v1/budget?thread=t&user=x")
    assert response.json()["detail"][0]["msg"] == "unknown query parameter; did you mean thread_id?"


@pytest.mark.parametrize(
    ("query", "expected_status"),
    [("threads?user=a&user=b", 422), ("threads?user=a&user=a", 200), ("usage?user=a&user=b", 200)],
)
def test_repeated_parameter(shared_server, query, expected_status):
    assert shared_server.http.get(f"/api/v1/{query}").status_code == expected_status


def test_otlp_and_probes_accept_any_parameter(shared_server):
    assert shared_server.http.post("/v1/traces?route=a", json={}).status_code == 200
    assert shared_server.http.get("/healthz?probe=1").status_code == 200


def test_request_bodies_forbid_unknown_fields(shared_server):
    document = shared_server.http.get("/openapi.json").json()
    bodies = [operation.get("requestBody") for methods in document["paths"].values() for operation in methods.values()]
    names = set(re.findall(r"#/components/schemas/([\w-]+)", str(bodies)))
    assert names
    assert [name for name in names if document["components"]["schemas"][name].get("additionalProperties", True)] == []
