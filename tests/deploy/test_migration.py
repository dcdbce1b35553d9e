"""Migration from the embedded engine to the Compose stack, as described in docs/compose.md."""

from tests.support import otlp
from tests.support.server import Server
from tests.support.stack import Stack


def test_migrated_store_supports_erasure_and_backup(tmp_path):
    def run_checked_command(server, *arguments):
        result = server.run_command(*arguments)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    with Server(tmp_path / "old") as source_server:
        source_server.send(
            otlp.encode_traces(otlp.build_chat_span({"gen_ai.input.messages": "customer message"}, thread="moved"))
        )
        key = run_checked_command(
            source_server.wait_for_backlog(), "keys", "create", "agents", "--allow", "ingest"
        ).strip()
        run_checked_command(source_server, "backup", tmp_path / "move.zip")

    with Stack(tmp_path / "stack", backup=tmp_path / "move.zip") as stack:
        for headers in ({"Authorization": f"Bearer {key}"}, stack.get_auth_headers("agents")):
            stack.server.send(otlp.encode_traces(otlp.build_chat_span(thread="moved")), headers=headers)
        stack.server.wait_for_backlog()
        assert stack.grafana.query_value("SELECT model_calls FROM threads WHERE thread_id = 'moved'") == 3

        count_sql = "SELECT count() FROM threadledger_content.records WHERE toString(content) LIKE '%customer%'"
        assert stack.admin.query_value(count_sql) == 1
        run_checked_command(stack.server, "erase", "--thread", "moved", "--reason", "request", "--yes")
        assert stack.admin.query_value(count_sql) == 0
        run_checked_command(stack.server, "backup", stack.server.data_dir / "copy.zip")
        assert "Intact" in run_checked_command(stack.server, "verify")
