import json
import re

from tests.support import otlp
from tests.support.server import ROOT, Server, run_command, wait_until

PRICES_YAML = "models:\n  - model: acme-large\n    input: 1\n    output: 2\ntools:\n  - per_call: 0.01\n"


def test_reload_reprices_and_ignores_invalid_file(tmp_path):
    prices_path = tmp_path / "prices.yaml"
    prices_path.write_text("")
    with Server(tmp_path / "data", "--prices", prices_path) as server:
        root = otlp.build_agent_span(thread="t")
        calls = [
            otlp.build_chat_span(model="acme-large", parent=root),
            otlp.build_chat_span(model="acme-small", tokens=(5, 5), parent=root),
        ]
        server.send(otlp.encode_traces(root, *calls, otlp.build_tool_span(parent=root)))
        unpriced_models = json.loads(server.wait_for_backlog().run_command("prices", "unpriced", "--json").stdout)[
            "items"
        ]
        assert [(model["model"], model["input_tokens"]) for model in unpriced_models] == [
            ("acme-large", 1000),
            ("acme-small", 5),
        ]

        prices_path.write_text(PRICES_YAML)
        wait_until(lambda: server.get_thread("t")["cost_usd"] == "0.0112")
        server.send(otlp.encode_traces(otlp.build_chat_span(model="acme-large", thread="later")))
        assert server.wait_for_backlog().get("usage")["cost_usd"] == "0.0124"
        assert [model["model"] for model in server.get("prices/unpriced")["items"]] == ["acme-small"]
        [recorded] = server.get("prices")["files"]
        sources = {group["key"]["price_source"] for group in server.get("usage", group_by="price_source")["groups"]}
        assert f"prices file {recorded['version']}: acme-large" in sources

        prices_path.write_text(PRICES_YAML.replace("output: 2", "output: two"))
        assert "line 4" in wait_until(lambda: server.get_status()["prices_error"])
        server.stop()
        assert server.start().wait_for_backlog().get("usage")["cost_usd"] == "0.0124"
        assert server.get("prices")["files"] == [recorded]


def test_prices_check_and_quote_commands(tmp_path):
    prices_path = tmp_path / "prices.yaml"
    prices_path.write_text(PRICES_YAML)
    quote = json.loads(run_command("prices", "quote", "ACME-large", "--prices", prices_path, "--json").stdout)
    assert (quote["rates"]["cached_input"], quote["rates"]["output"]) == ("1", "2")
    assert quote["source"].endswith(": acme-large")

    prices_path.write_text(PRICES_YAML.replace("per_call", "per_cal"))
    result = run_command("prices", "check", prices_path)
    assert result.returncode == 2
    assert "line 6" in result.stderr

    providers = ("opneai", "openai", "aws.bedrock", "our-gateway", "vllm")
    prices_path.write_text(
        "models:\n" + "".join(f"- {{model: m, provider: {provider}, input: 1}}\n" for provider in providers)
    )
    result = run_command("prices", "check", prices_path)
    assert (result.returncode, re.findall("'(.*?)'", result.stderr)) == (0, ["opneai", "openai"])


def test_documented_file_prices_all_components(tmp_path, clickhouse):
    prices_path = tmp_path / "prices.yaml"
    prices_path.write_text(re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / "prices.md").read_text(), re.DOTALL)[1])
    with Server(tmp_path / "data", "--prices", prices_path, "--clickhouse-url", clickhouse.url) as server:
        root = otlp.build_agent_span(attrs={"plan": "gold"}, thread="t", seconds=10)
        retrieval = otlp.build_span("lookup", {"gen_ai.operation.name": "retrieval"}, parent=root)
        spans = root, otlp.build_chat_span(parent=root), otlp.build_tool_span("web_search", parent=root), retrieval
        server.send(otlp.encode_traces(*spans, resource={"service.name": "support-agent"}))
        checkpoint = {"gen_ai.conversation.id": "t", "gen_ai.agent.checkpoint.id": "c1"}
        server.send(otlp.encode_logs(otlp.build_log("gen_ai.agent.checkpointed", checkpoint, span=root)), "logs")
        server.wait_for_backlog()
        by_attribute = server.get("usage", group_by="attribute:plan", latency=True)["groups"][0]
        for totals in (server.get_thread("t"), server.get("usage", service="support-agent"), by_attribute):
            amounts = [component["cost_usd"] for component in totals["components"].values()]
            assert (amounts, totals["cost_usd"]) == (["0.0028", "0.0002", "0.005", "0.00001", "0.001"], "0.00901")
        assert server.http.get("/api/v1/export").text.count("\n") == 2
