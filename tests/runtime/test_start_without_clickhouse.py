"""Startup while the ClickHouse server is unavailable."""

from dataclasses import replace

from tests.support import otlp
from tests.support.server import Server, wait_until
from threadledger.common.settings import Settings
from threadledger.runtime.degraded_mode import load_usable_cache


def test_ingest_uses_cached_keys_and_policy(tmp_path, clickhouse):
    (policy := tmp_path / "policy.yaml").write_text("redaction: {email: redact}")
    with Server(tmp_path / "data", "--clickhouse-url", clickhouse.url, "--policy", policy) as server:
        operator = {"Authorization": f"Bearer {server.token}"}
        request = {"name": "agent", "permissions": ["ingest", "read_totals"]}
        keys = [server.http.post("/api/v1/keys", json=request, headers=operator).json() for _ in range(2)]
        valid_key, revoked_key = ({"Authorization": f"Bearer {key['secret']}"} for key in keys)
        server.http.delete(f"/api/v1/keys/{keys[1]['id']}", headers=operator).raise_for_status()
        server.wait_for_backlog().kill()
        clickhouse.kill()

        body = otlp.encode_traces(otlp.build_chat_span({"note": "ann@example.com"}, thread="early"))
        server.start().send(body, headers=valid_key)
        server.send(body, headers=revoked_key, expect=401)
        server.send(body, expect=401)
        spool = b"".join(path.read_bytes() for path in (server.data_dir / "spool").iterdir())
        assert (b"[REDACTED:email]" in spool, b"ann@example.com" in spool) == (True, False)
        assert server.get_status()["problems"] == {"shipping": "ClickHouse cannot be reached"}
        assert server.http.get("/readyz").status_code == 200
        assert server.http.get("/api/v1/threads", headers=valid_key).status_code == 503
        assert server.http.post("/api/v1/proposals", json={"tool": "refund"}, headers=valid_key).status_code == 503

        clickhouse.start()
        wait_until(lambda: server.get("status", valid_key)["backlog"] == 0)
        assert server.get("threads/early", valid_key)["cost_usd"] == "0.0035"
        assert server.log.read_text().count("ready:") == 2, "the ports were reopened"

    settings = Settings(server.data_dir, clickhouse.url, policy=policy)
    assert load_usable_cache(settings)
    assert not load_usable_cache(replace(settings, clickhouse_url=f"{clickhouse.url}/other"))
    assert not load_usable_cache(replace(settings, coordinator_url=server.url))
    policy.write_text("redaction: {email: redact, phone: redact}")
    assert not load_usable_cache(settings)
