"""Erasure, legal holds and retention through the API and the CLI of a running server."""

import json
import threading
import time
import uuid
from contextlib import ExitStack

import httpx
import pytest

from tests.support import otlp
from tests.support.disk_search import find_files_containing, find_texts_in_tables
from tests.support.server import Server, wait_until

EVALUATION = "gen_ai.evaluation.result"


class Conversation:
    """One user's thread, with a unique `text` in every attribute that can carry content."""

    def __init__(self):
        self.thread_id, self.user, self.text, self.response_id = (
            f"{prefix}-{uuid.uuid4().hex}" for prefix in ("t/", "u", "w", "r")
        )
        messages = json.dumps([{"role": "user", "parts": [{"type": "text", "content": self.text}]}])
        start_ns = time.time_ns() - 60 * 10**9
        self.root = otlp.build_agent_span(
            attrs={"user.id": self.user}, thread=self.thread_id, start=start_ns, seconds=9
        )
        chat_attributes = {"gen_ai.input.messages": messages, "gen_ai.response.id": self.response_id}
        self.chat = otlp.build_chat_span(chat_attributes, parent=self.root, start=start_ns + 1)
        action = {
            "gen_ai.tool.name": "refund",
            "gen_ai.tool.call.id": "c1",
            "gen_ai.tool.call.arguments": json.dumps({"to": self.text}),
        }
        self.tool = otlp.build_tool_span(
            "refund", action, parent=self.root, start=start_ns + 2 * 10**9, error=self.text
        )
        evaluation = {
            "gen_ai.evaluation.name": "tone",
            "gen_ai.evaluation.explanation": self.text,
            "gen_ai.response.id": self.response_id,
        }
        self.evaluation_span = otlp.build_span(
            "judge", events=[{"name": EVALUATION, "attributes": otlp.build_attributes(evaluation)}]
        )
        pause = {"gen_ai.conversation.id": self.thread_id, "threadledger.pause.id": "p1"}
        review = {"threadledger.review.decision": "approve", "threadledger.review.comment": self.text}
        self.logs = [
            otlp.build_log("gen_ai.user.message", span=self.chat, body={"content": self.text}),
            otlp.build_log("gen_ai.agent.paused", pause | action),
            otlp.build_log("gen_ai.agent.resumed", pause | review),
            otlp.build_log(EVALUATION, evaluation),
        ]

    def send_records(self, server):
        server.send(otlp.encode_traces(self.chat, self.tool, self.evaluation_span))
        server.wait_for_backlog()  # materializes these rows in another thread first
        server.send(otlp.encode_traces(self.root, resource={"service.name": "shop", "enduser.id": self.user}))
        server.send(otlp.encode_logs(*self.logs), "logs")
        return self

    def create_proposal(self, server):
        body = {"tool": "refund", "arguments": {"to": self.text}, "reason": self.text, "review": True}
        return post_json(server, "proposals", **body, thread_id=self.thread_id, user=self.user)


def post_json(server, path, expected_statuses=(200, 201), **body):
    response = server.http.post(f"/api/v1/{path}", json=body)
    assert response.status_code in expected_statuses, response.text + server.log.read_text()[-3000:]
    return response.json()


def erase_subject(server, **request):
    return post_json(server, "erasures", dry_run=False, **request)


def verify_ledger(server):
    report = post_json(server, "ledger/verify")
    assert report["intact"], report["problems"]
    return report


def is_text_in_transcript(server, conversation):
    return conversation.text in json.dumps(server.get_thread(conversation.thread_id, "/transcript"))


def test_thread_erasure_is_complete_and_durable(tmp_path):
    with Server(tmp_path / "data") as server:
        subject, other = Conversation().send_records(server), Conversation().send_records(server)
        proposal = subject.create_proposal(server)
        server.send(otlp.encode_traces(subject.evaluation_span))
        post_json(server.wait_for_backlog(), "ledger/rebuild")  # leaves dropped tables on disk
        initial, texts = server.get("usage"), (subject.text, subject.user)
        assert any("/all_" in path or "_0/" in path for _, path in find_files_containing(server.data_dir, *texts))

        dry_run = post_json(server, "erasures", thread_id=subject.thread_id)
        assert (dry_run["id"], dry_run["threads"], dry_run["records"]) == (None, [subject.thread_id], 10)
        assert is_text_in_transcript(server, subject)

        receipt = erase_subject(server, thread_id=subject.thread_id, reason="asked to")
        assert not find_files_containing(server.data_dir, *texts)
        assert (receipt["records"], receipt["bytes"]) == (dry_run["records"], dry_run["bytes"])
        assert all(location in " ".join(receipt["out_of_reach"]) for location in ("Backups", "Evidence", "Forwarded"))
        assert server.get("usage") == initial
        [removal] = verify_ledger(server)["removals"]
        assert (removal["id"], removal["reason"]) == (receipt["id"], "asked to")
        assert subject.text not in json.dumps(stored_proposal := server.get(f"proposals/{proposal['id']}"))
        assert stored_proposal["erased"]

        span_path = f"traces/{subject.tool.trace_id.hex()}/spans/{subject.tool.span_id.hex()}"
        assert (
            server.get_thread(subject.thread_id)["erased"]
            and server.get_thread(subject.thread_id, "/transcript")["erased"]
        )
        assert server.get(f"{span_path}/why")["erased"]
        for command in ("thread", "why"):
            assert "identifiers erased" in " ".join(server.run_command(command, subject.thread_id).stdout.split())
        for page in (f"/threads/{subject.thread_id.replace('/', '%2F')}", f"/{span_path}/why"):
            assert "<b>Erased</b>" in server.http.get(page).text
        assert not server.get_thread(other.thread_id)["erased"] and is_text_in_transcript(server, other)

        server.stop()
        server.start()
        late_span = otlp.build_span(
            attrs={"note": subject.text}, parent=subject.root, start=subject.root.start_time_unix_nano
        )
        # None of these spans names the thread or the user.
        server.send(otlp.encode_traces(late_span, subject.chat, subject.tool, subject.evaluation_span))
        server.send(otlp.encode_logs(*subject.logs), "logs")
        server.send(
            otlp.encode_traces(otlp.build_chat_span({"gen_ai.input.messages": "a new turn"}, thread=subject.thread_id))
        )
        new_proposal = post_json(
            server, "proposals", tool="refund", arguments={"n": 1}, review=True, thread_id=subject.thread_id
        )
        assert not find_files_containing(server.wait_for_backlog().data_dir, *texts)
        assert "a new turn" in json.dumps(server.get_thread(subject.thread_id, "/transcript"))
        assert (
            server.get("proposals", thread_id=subject.thread_id)["items"][0]["arguments"] == new_proposal["arguments"]
        )
        assert [removal["id"] for removal in verify_ledger(server)["removals"]] == [receipt["id"]]
        server.stop()
        assert find_texts_in_tables(server.data_dir, *texts, other.text, other.user) == {other.text, other.user}


def test_erasure_survives_crash_and_reaches_receiver(tmp_path, clickhouse):
    with ExitStack() as stack:
        database_options = ("--clickhouse-url", clickhouse.url)
        server = stack.enter_context(Server(tmp_path / "data", *database_options))
        receiver_options = ("--coordinator-url", server.url, "--digest-key-file", server.data_dir / "digest.key")
        receiver = stack.enter_context(Server(tmp_path / "receiver", *database_options, *receiver_options))
        subject, other = Conversation().send_records(receiver), Conversation().send_records(server)
        clickhouse.execute_sql("ALTER TABLE records ADD CONSTRAINT reject_name CHECK name != 'refused'")
        receiver.send(
            otlp.encode_traces(
                *(
                    otlp.build_span("refused", {"note": conversation.text}, parent=conversation.root)
                    for conversation in (subject, other)
                )
            )
        )
        assert find_files_containing(receiver.wait_for_backlog().data_dir / "set-aside", subject.text)
        assert "coordinator" in post_json(receiver, "erasures", (409,), user=subject.user)["detail"]

        def request_erasure():
            with pytest.raises(httpx.TransportError):
                erase_subject(server, user=subject.user)

        (request_thread := threading.Thread(target=request_erasure)).start()
        wait_until(lambda: int(clickhouse.execute_sql("SELECT count() FROM records WHERE content_digest != ''")))
        server.kill()
        request_thread.join()
        receiver.send(otlp.encode_traces(subject.root, subject.chat, subject.evaluation_span))
        server.start()
        receiver.wait_for_backlog()
        server.wait_for_backlog()
        wait_until(lambda: not find_files_containing(receiver.data_dir, subject.text), 10)
        assert not find_files_containing(tmp_path, subject.text, subject.user)
        assert find_files_containing(receiver.data_dir / "set-aside", other.text)
        assert "erasure" in [removal["kind"] for removal in verify_ledger(server)["removals"]]


def test_user_erasure_defers_held_records(server):
    subject, held_thread, reviewed = Conversation(), Conversation(), Conversation()
    held_thread.root.attributes.extend(otlp.build_attributes({"user.email": subject.user}))
    reviewed.logs[2].attributes.extend(otlp.build_attributes({"threadledger.review.reviewer": subject.user}))
    subject.logs.append(otlp.build_log("feedback", {"user.id": subject.user}, body=subject.text))
    for conversation in (subject, held_thread, reviewed):
        conversation.send_records(server)
    hold = post_json(server, "holds", thread_id=held_thread.thread_id, reason="a dispute")
    assert hold["id"] in post_json(server, "erasures", (409,), thread_id=held_thread.thread_id, dry_run=False)["detail"]

    result = server.run_command("erase", "--user", subject.user, "--reason", f"{subject.user} asked", "--yes")
    assert f"{held_thread.thread_id} (hold {hold['id']})" in result.stdout, result.stderr
    assert not find_files_containing(server.data_dir, subject.text)
    assert is_text_in_transcript(server, held_thread) and is_text_in_transcript(server, reviewed)

    late = Conversation()
    late.root = otlp.build_agent_span(
        attrs={"user.id": subject.user}, thread=late.thread_id, start=subject.root.start_time_unix_nano
    )
    server.send(otlp.encode_traces(otlp.build_span(attrs={"note": late.text}, parent=late.root, start=1), late.root))
    server.send(otlp.encode_logs(subject.logs[-1], reviewed.logs[2]), "logs")
    assert server.http.delete(f"/api/v1/holds/{hold['id']}").status_code == 200
    assert not find_files_containing(
        server.wait_for_backlog().data_dir, subject.user, subject.text, held_thread.text, late.text
    )
    assert is_text_in_transcript(server, reviewed)
    assert [removal["reason"] for removal in verify_ledger(server)["removals"]] == ["[user] asked"]
    assert server.get("holds") == {"items": []}


def test_deferred_erasure_keeps_actor_and_reason(tmp_path):
    with Server(tmp_path / "data") as server:
        subject = Conversation().send_records(server)
        assert (
            server.wait_for_backlog()
            .http.get(f"/api/v1/threads/{subject.thread_id.replace('/', '%2F')}/evidence")
            .is_success
        )
        hold = post_json(server, "holds", thread_id=subject.thread_id, reason="a dispute")
        assert "Evidence files: 1" in " ".join(
            erase_subject(server, user=subject.user, reason="ticket 88")["out_of_reach"]
        )
        server.http.delete(f"/api/v1/holds/{hold['id']}")
        [removal] = verify_ledger(server.wait_for_backlog())["removals"]
        assert (removal["actor"], removal["reason"]) == (hold["actor"], "ticket 88")


def test_email_variants_match_hold_and_erasure(server):
    address, texts = f"{uuid.uuid4().hex}@example.org", [uuid.uuid4().hex for _ in range(4)]

    def send_turn(user, text):
        resource = {"process.command_args": ["node", "ask.js", text]}
        server.send(
            otlp.encode_traces(otlp.build_chat_span({"user.id": user, "note": text}, start=1), resource=resource)
        )

    def activate_redaction(redaction):
        assert server.http.put("/api/v1/policy", json={"text": f"name: p\nredaction: {redaction}"}).json()["in_force"]

    send_turn(address.upper(), texts[0])
    activate_redaction("{email: redact}")
    send_turn(address, texts[1])
    send_turn(f"saml|{address}", texts[2])
    assert len(post_json(server, "erasures", user=f"saml|{address}")["threads"]) == 1
    server.send(otlp.encode_traces(otlp.build_chat_span({"note": "text"}, thread=f"mail/{address}")))
    assert post_json(server, "erasures", thread_id=f"mail/{address}")["records"] == 1
    activate_redaction("{}")
    hold = post_json(server, "holds", user=address, reason="a dispute")
    assert hold["id"] in post_json(server, "erasures", (409,), user=address.title())["detail"]
    server.http.delete(f"/api/v1/holds/{hold['id']}")

    assert len(erase_subject(server, user=address)["threads"]) == 2
    send_turn(address.title(), texts[3])
    assert {text for text, _ in find_files_containing(server.wait_for_backlog().data_dir, address.upper(), *texts)} == {
        texts[2]
    }


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("erasures", {}, 422),
        ("erasures", {"thread_id": "a", "user": "b"}, 422),
        ("erasures", {"thread_id": "never sent", "dry_run": False}, 404),
        ("erasures", {"user": "o'neil\\ \0"}, 200),
        ("holds", {"thread_id": "a"}, 422),
        ("holds", {"reason": "no subject"}, 422),
    ],
)
def test_invalid_request_changes_nothing(server, path, body, status):
    initial = server.get("erasures")
    post_json(server, path, (status,), **body)
    assert server.get("erasures") == initial


def test_content_and_record_expiry_skip_holds(tmp_path):
    with Server(tmp_path / "data") as server:
        expiring, held_thread = Conversation().send_records(server), Conversation().send_records(server)
        post_json(server, "holds", user=held_thread.user, reason="a dispute")
        initial = server.wait_for_backlog().get("usage")

        def restart_with_retention(option):
            removal_count = len(server.get("erasures")["items"])
            server.stop()
            server.options = [option, "0"]
            server.start()
            wait_until(lambda: len(server.get("erasures")["items"]) > removal_count)
            return verify_ledger(server.wait_for_backlog())["removals"][-1]

        assert restart_with_retention("--retain-content-days")["removes"] == ["content"]
        assert not find_files_containing(server.data_dir, expiring.text)
        assert server.get("usage") == initial and server.get_thread(expiring.thread_id)["users"] == [expiring.user]

        assert restart_with_retention("--retain-records-days")["removes"] == ["record"]
        assert not find_files_containing(server.data_dir, expiring.user)
        assert [thread["thread_id"] for thread in server.get("threads")["items"]] == [held_thread.thread_id]
        assert server.get("usage")["model_calls"] == 1
        assert [item["explanation"] for item in server.get("evaluations")["items"]] == [held_thread.text] * 2
        assert (
            server.http.get(f"/api/v1/threads/{held_thread.thread_id.replace('/', '%2F')}/evidence").status_code == 200
        )
