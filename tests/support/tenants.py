"""A tenant with one object of each kind, and a request for each route that refers to those objects."""

import json
import re
import time
from dataclasses import dataclass, field

from tests.support import otlp
from tests.support.gate import build_refund
from tests.support.identity import Caller

TENANT_PERMISSIONS = ("ingest", "read_totals", "read_content", "approve", "administer")
THREAD, TRACE, ROOT, CHAT, TOOL = "tenancy", b"t" * 16, b"r" * 8, b"c" * 8, b"x" * 8


@dataclass
class Tenant:
    """All tenants use the same thread, trace, span and checkpoint ids. Every other value contains the tenant's name."""

    name: str
    tokens: int
    caller: Caller
    ids: dict = field(default_factory=dict)

    @classmethod
    def create(cls, server, name, tokens):
        key_fields = {"tenant": name, "name": f"{name}-key", "person": f"{name}-person", "roles": ["finance"]}
        return cls(name, tokens, Caller.create(server, *TENANT_PERMISSIONS, **key_fields))

    @property
    def confidential_text(self):
        """Text that appears only in content."""
        return f"{self.name}-confidential"

    def appears_in(self, text):
        return self.name in text or bool(re.search(rf"(?<![\w.]){self.tokens}\b|{self.tokens:,}", text))

    def populate(self, server):
        headers, resource = self.caller.headers, {"service.name": f"{self.name}-service", "tenant": "default"}
        server.send(otlp.encode_traces(*self._build_spans(), resource=resource), headers=headers)
        server.send(otlp.encode_logs(*self._build_checkpoint_logs(), resource=resource), "logs", headers=headers)
        agent = Caller.create(server, "ingest", name="agent", tenant=self.name)
        proposal = agent.propose(
            build_refund(9000, note=self.confidential_text), thread_id=THREAD, agent=f"{self.name}-agent"
        )
        self.caller.decide(proposal, comment=self.confidential_text)
        server.wait_for_backlog()
        server.http.get("/api/v1/export", headers=headers).raise_for_status()
        audit_entry = self.caller.get("audit")["items"][0]
        self.ids = {
            "thread_id": THREAD,
            "trace_id": TRACE.hex(),
            "span_id": TOOL.hex(),
            "proposal_id": proposal["id"],
            "digest": proposal["digest"],
            "finding_id": self.caller.get("findings")["items"][0]["id"],
            "key_id": agent.id,
            "hold_id": self.caller.call_api("POST", "holds", {"thread_id": "other", "reason": self.name}, 201)["id"],
            "log_id": audit_entry["log_id"],
            "seq": audit_entry["seq"],
            "version": proposal["policy_version"],
            "name": proposal["policy_version"],
        }
        return self

    def _build_spans(self):
        input_messages = json.dumps([{"role": "user", "parts": [{"type": "text", "content": self.confidential_text}]}])
        arguments = {"amount": 9000, "note": self.confidential_text}
        call = {"type": "tool_call", "id": "call_9", "name": "refund", "arguments": arguments}
        output_messages = json.dumps([{"role": "assistant", "parts": [call]}])
        start = time.time_ns() - 60 * 10**9
        user_attributes = {"user.id": f"{self.name}-user"}
        root = otlp.build_agent_span(
            f"{self.name}-agent", user_attributes, thread=THREAD, trace_id=TRACE, span_id=ROOT, start=start
        )
        messages = {"gen_ai.input.messages": input_messages, "gen_ai.output.messages": output_messages}
        tool_attributes = {"gen_ai.tool.call.id": "call_9", "gen_ai.tool.call.arguments": json.dumps(arguments)}
        tool_attributes |= {"gen_ai.tool.call.result": self.confidential_text, "gen_ai.agent.checkpoint.id": "second"}
        model = {"model": f"{self.name}-model", "tokens": (self.tokens, 0)}
        return (
            root,
            otlp.build_chat_span(messages, **model, parent=root, span_id=CHAT, start=start, seconds=0.1),
            otlp.build_tool_span(
                "refund", tool_attributes, parent=root, span_id=TOOL, start=start + 2 * 10**8, seconds=0.1
            ),
        )

    def _build_checkpoint_logs(self):
        for checkpoint_id, parent_id in (("first", ""), ("second", "first")):
            attributes = {
                "gen_ai.conversation.id": THREAD,
                "gen_ai.agent.checkpoint.id": checkpoint_id,
                "threadledger.checkpoint.parent_id": parent_id,
                "threadledger.checkpoint.changed": [f"{self.name}-channel"],
                "threadledger.checkpoint.has_values": True,
                "threadledger.checkpoint.values": json.dumps({"note": f"{self.confidential_text} {checkpoint_id}"}),
            }
            yield otlp.build_log("gen_ai.agent.checkpointed", attributes)

    def build_request(self, method, template):
        """Return the path, query and body with which a route addresses this tenant's objects."""
        queries = {
            "checkpoint": {"id": "second"},
            "diff": {"after": "second"},
            "at": {"time": "2100-01-01T00:00:00Z"},
            "provenance": {"tool": "refund"},
            "usage": {"group_by": ["agent", "model", "user"]},
            "budget": {"thread_id": THREAD},
            "consistency": {"old_size": 1},
        }
        bodies = {
            "decisions": {"decision": "reject", "digest": self.ids["digest"]},
            "claim": build_refund(9000),
            "outcome": {"outcome": "failed"},
            "proposals": build_refund(9000) | {"thread_id": THREAD, "call_id": "call_1"},
            "keys": {"name": "intruder", "permissions": ["read_content"], "tenant": self.name},
            "test": {"text": "rules: [{name: none, tools: '*', effect: deny}]"},
            "sign-in-links": {},
            "holds": {"thread_id": "other", "reason": "asked"},
        }
        last_segment = template.rpartition("/")[2]
        body = None if method == "GET" else bodies.get(last_segment, {"thread_id": THREAD})
        unknown_parameters = set(re.findall(r"{(\w+)}", template)) - self.ids.keys()
        assert not unknown_parameters, f"{template}: add values for {unknown_parameters} to Tenant.ids in {__name__}"
        ids = self.ids | ({"span_id": CHAT.hex()} if last_segment == "context" else {})
        return template.format(**ids), queries.get(last_segment, {}), body
