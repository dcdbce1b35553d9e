"""Threads that raise each kind of finding, and similar threads that raise none."""

import json
import time
import uuid

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.support import otlp

SECOND_NS = 10**9
POLICY = """
tools:
  lookup: {risk: low, side_effects: none}
  set_address: {side_effects: idempotent}
  refund: {risk: high, side_effects: irreversible, data_class: financial}
rules:
  - {name: huge, tools: refund, when: {amount: {above: 5000}}, approval: {roles: finance, quorum: 2}}
  - {name: large, tools: refund, when: {amount: {above: 500}}, approval: {roles: finance, expires: 1h}}
  - {name: no-shell, tools: shell, agents: support, effect: deny}
  - {name: no-old-models, models: "gpt-3.5*", effect: deny}
budgets:
  - {name: conversation, cost_usd: 0.007}
"""


class ThreadBuilder:
    """Builds one thread. Times are seconds from its start. Only root spans name the thread and the agent."""

    def __init__(self, agent="support", start_ns=None):
        self.id, self.agent = f"scenario/{uuid.uuid4()}", agent
        self.start_ns = start_ns or time.time_ns() - 86400 * SECOND_NS
        self.items = []
        self.root = None

    def add(self, item):
        self.items.append(item)
        return item

    def to_timestamp(self, seconds):
        return self.start_ns + int(seconds * SECOND_NS)

    def add_run(self, at=0, seconds=90, attrs=None, **span_options):
        self.root = self.add(
            otlp.build_agent_span(
                self.agent, attrs, thread=self.id, start=self.to_timestamp(at), seconds=seconds, **span_options
            )
        )
        return self

    def add_tool_call(self, name, at, call=None, args=None, attrs=None, **span_options):
        attributes = {"gen_ai.tool.call.id": call, "gen_ai.tool.call.arguments": args and json.dumps(args)}
        attributes = {key: value for key, value in attributes.items() if value} | (attrs or {})
        self.add(otlp.build_tool_span(name, attributes, parent=self.root, start=self.to_timestamp(at), **span_options))
        return self

    def add_refund(self, at, amount=600, call="c1", **span_options):
        return self.add_tool_call("refund", at, call, {"amount": amount}, **span_options)

    def add_chat(self, at, **span_options):
        self.add(otlp.build_chat_span(parent=self.root, start=self.to_timestamp(at), **span_options))
        return self

    def add_log(self, name, at, attrs, **log_options):
        attributes = {key: value for key, value in attrs.items() if value} | {"gen_ai.conversation.id": self.id}
        self.add(otlp.build_log(name, attributes, time_unix_nano=self.to_timestamp(at), **log_options))
        return self

    def add_review(
        self,
        decision,
        at,
        amount=600,
        call="c1",
        reviewer="ada",
        role="finance",
        edited=None,
        tool="refund",
        requested_at=None,
    ):
        pause = {"threadledger.pause.id": uuid.uuid4().hex}
        action = {
            "gen_ai.tool.name": tool,
            "gen_ai.tool.call.id": call,
            "gen_ai.tool.call.arguments": tool and json.dumps({"amount": amount}),
        }
        self.add_log("gen_ai.agent.paused", at - 1 if requested_at is None else requested_at, pause | action)
        review = {
            "decision": decision,
            "reviewer": reviewer,
            "role": role,
            "comment": "checked",
            "edited_arguments": edited and json.dumps({"amount": edited}),
        }
        review_attributes = {f"threadledger.review.{key}": value for key, value in review.items()}
        return self.add_log("gen_ai.agent.resumed", at, pause | review_attributes) if decision else self

    def repeat_step(self, count, step):
        for index in range(count):
            step(self, index)
        return self

    def resend(self, **changes):
        copy = self.add(Span.FromString(self.items[-1].SerializeToString()))
        for name, value in changes.items():
            setattr(copy, name, value)
        return self

    def remove_root(self):
        self.items.remove(self.root)
        return self


def send_records(server, records):
    spans = [record for record in records if isinstance(record, Span)]
    server.send(otlp.encode_traces(*spans))
    server.send(otlp.encode_logs(*(record for record in records if not isinstance(record, Span))), "logs")


PAUSED = {"attrs": {"error.type": "GraphInterrupt"}, "error": "interrupted"}
API_KEY = "sk-proj-" + "Zx8Qw3Er5Ty7Ui9Op1As2Df4Gh6Jk0LmNb" * 2


def build_version_attribute(number):
    return {"gen_ai.agent.version": number}


def build_cases():
    """Map the name of each case to a new thread and the finding kinds that it must raise."""

    def start_thread(**options):
        return ThreadBuilder(**options).add_run()

    unapproved, rejected, differs = ["unapproved_action"], ["rejected_action_ran"], ["action_differs_from_approved"]
    repeated, workflow = ["repeated_side_effect"], ["workflow_changed_while_paused"]
    return {
        "a large refund with no approval": (start_thread().add_refund(5), unapproved),
        "a refund at the threshold": (start_thread().add_refund(5, 500), []),
        "a refund whose arguments were not captured": (start_thread().add_tool_call("refund", 5, "c1"), []),
        "an approved refund": (start_thread().add_review("approve", 3).add_refund(5), []),
        "an approval matched by its arguments": (
            start_thread().add_review("approve", 3, call=None).add_refund(5, 600.0),
            [],
        ),
        "an approval without a role": (
            start_thread().add_review("approve", 3, reviewer=None, role=None).add_refund(5),
            [],
        ),
        "an approval that names no action": (
            start_thread().add_review("approve", 3, call=None, tool=None).add_refund(5),
            [],
        ),
        "an approval after the action": (start_thread().add_refund(5).add_review("approve", 30), unapproved),
        "an approval still pending": (start_thread().add_review(None, 3).add_refund(5), unapproved),
        "an approval of another call": (start_thread().add_review("approve", 3, call="c0").add_refund(5), unapproved),
        "an approval by the wrong role": (
            start_thread().add_review("approve", 3, role="intern").add_refund(5),
            unapproved,
        ),
        "an approval that has expired": (start_thread().add_review("approve", 3).add_refund(3700), unapproved),
        "one approval for two refunds": (
            start_thread().add_review("approve", 3, call=None).add_refund(5).add_refund(7, 700, "c2"),
            unapproved,
        ),
        "one person voting twice": (
            start_thread().add_review("approve", 2, 9000).add_review("approve", 4, 9000).add_refund(5, 9000),
            unapproved,
        ),
        "a quorum of two": (
            start_thread()
            .add_review("approve", 2, 9000, None)
            .add_review("approve", 4, 9000, None, "bo")
            .add_refund(5, 9000),
            [],
        ),
        "a rejected refund that ran": (start_thread().add_review("reject", 3).add_refund(5), rejected),
        "a rejected refund under a new call id": (
            start_thread().add_review("reject", 3, 20).add_refund(5, 20, "c2"),
            rejected,
        ),
        "a rejected refund that did not run": (start_thread().add_review("reject", 3).add_refund(5, 20, "c2"), []),
        "a rejection, then an approval": (
            start_thread().add_review("reject", 2).add_review("approve", 4, call="c2").add_refund(5, call="c2"),
            [],
        ),
        "a tool that paused and was rejected": (
            start_thread().add_refund(1, **PAUSED).add_review("reject", 4).add_refund(5),
            [],
        ),
        "more refunded than approved": (start_thread().add_review("approve", 3).add_refund(5, 900), differs),
        "more refunded, matched by the tool": (
            start_thread().add_review("approve", 3, call=None).add_refund(5, 900),
            differs,
        ),
        "a call id reused for another tool": (
            start_thread().add_review("approve", 3).add_refund(5).add_tool_call("lookup", 9, "c1"),
            [],
        ),
        "another tool run under the approved call id": (
            start_thread().add_review("approve", 3).add_tool_call("notify", 5, "c1"),
            differs,
        ),
        "a single unnamed argument": (
            start_thread().add_review("approve", 3).add_tool_call("refund", 5, "c1", 600),
            [],
        ),
        "an edit of a single argument": (
            start_thread().add_review("edit", 3, edited=550).add_tool_call("refund", 5, "c1", 550),
            [],
        ),
        "another value for a single argument": (
            start_thread().add_review("approve", 3).add_tool_call("refund", 5, "c1", 900),
            differs,
        ),
        "a rejected single argument under a new call id": (
            start_thread().add_review("reject", 3, 20).add_tool_call("refund", 5, "c2", 20),
            rejected,
        ),
        "an edit ignored": (start_thread().add_review("edit", 3, edited=550).add_refund(5), differs),
        "an edit followed": (start_thread().add_review("edit", 3, edited=550).add_refund(5, 550), []),
        "a new version during a review": (
            ThreadBuilder()
            .add_run(0, 1, build_version_attribute("1"))
            .add_review("approve", 100, requested_at=1)
            .add_run(100, 9, build_version_attribute("2"))
            .add_refund(101),
            workflow,
        ),
        "a new version during a pause seen only in spans": (
            ThreadBuilder()
            .add_run(0, 3, build_version_attribute("1"))
            .add_tool_call("ask", 1, "c1", **PAUSED)
            .add_run(100, 9, build_version_attribute("2"))
            .add_tool_call("ask", 101, "c1"),
            workflow,
        ),
        "a new version in a later turn": (
            ThreadBuilder()
            .add_run(0, 1, build_version_attribute("1"))
            .add_review("approve", 9, requested_at=1)
            .add_run(9, 5, build_version_attribute("1"))
            .add_run(99, 1, build_version_attribute("2")),
            [],
        ),
        "a replayed call": (
            start_thread().add_tool_call("notify", 1, "c1").add_run(100).add_tool_call("notify", 101, "c1"),
            repeated,
        ),
        "the same refund under two call ids": (start_thread().add_refund(1, 20).add_refund(3, 20, "c2"), repeated),
        "a replayed refund is one finding": (start_thread().add_refund(1, 20).add_refund(3, 20), repeated),
        "a retry after a failure": (
            start_thread().add_tool_call("notify", 1, "c1", error="timeout").add_tool_call("notify", 3, "c1"),
            [],
        ),
        "a replayed read": (start_thread().add_tool_call("lookup", 1, "c1").add_tool_call("lookup", 3, "c1"), []),
        "a replayed idempotent write": (
            start_thread().add_tool_call("set_address", 1, "c1").add_tool_call("set_address", 3, "c1"),
            [],
        ),
        "a forbidden tool": (
            start_thread().add_tool_call("shell", 1, "c1").add_tool_call("shell", 3, "c2"),
            ["forbidden_tool"],
        ),
        "the same tool in another agent": (start_thread(agent="ops").add_tool_call("shell", 1, "c1"), []),
        "a forbidden model": (start_thread().add_chat(1, model="gpt-3.5-turbo"), ["forbidden_model"]),
        "spending over the budget": (
            start_thread().add_chat(1).add_chat(3).add_chat(5, tokens=(1, 0)),
            ["budget_exceeded"],
        ),
        "spending exactly the budget": (start_thread().add_chat(1).add_chat(3).resend(), []),
        "one lookup five times": (
            start_thread().repeat_step(
                5, lambda thread, index: thread.add_tool_call("lookup", 2 * index, f"c{index}", {"id": 1})
            ),
            ["stalled_loop"],
        ),
        "two alternating lookups": (
            start_thread().repeat_step(
                9, lambda thread, index: thread.add_tool_call("lookup", 2 * index, f"c{index}", {"id": index % 2})
            ),
            ["stalled_loop"],
        ),
        "one lookup four times": (
            start_thread().repeat_step(
                4, lambda thread, index: thread.add_tool_call("lookup", 2 * index, f"c{index}", {"id": 1})
            ),
            [],
        ),
        "one lookup between new ones": (
            start_thread().repeat_step(
                12,
                lambda thread, index: thread.add_tool_call(
                    "lookup", 2 * index, f"c{index}", {"id": index * (index % 2)}
                ),
            ),
            [],
        ),
        "one lookup in each turn": (
            start_thread().repeat_step(
                6,
                lambda thread, index: thread.add_run(100 * index).add_tool_call(
                    "lookup", 100 * index, f"c{index}", {"id": 1}
                ),
            ),
            [],
        ),
        "five failures of a tool": (
            start_thread().repeat_step(
                5, lambda thread, index: thread.add_tool_call("lookup", 2 * index, "c1", error="down")
            ),
            ["retry_storm"],
        ),
        "five failures of a model": (
            start_thread().repeat_step(5, lambda thread, index: thread.add_chat(2 * index, tokens=(0, 0), error="429")),
            ["retry_storm"],
        ),
        "four failures": (
            start_thread().repeat_step(
                4, lambda thread, index: thread.add_tool_call("lookup", 2 * index, "c1", error="down")
            ),
            [],
        ),
        "five failures far apart": (
            start_thread().repeat_step(
                5, lambda thread, index: thread.add_tool_call("lookup", 100 * index, "c1", error="down")
            ),
            [],
        ),
        "five pauses": (
            start_thread().repeat_step(
                5, lambda thread, index: thread.add_tool_call("lookup", 2 * index, "c1", **PAUSED)
            ),
            [],
        ),
        "a key in arguments": (start_thread().add_tool_call("lookup", 1, "c1", {"q": API_KEY}), ["secret_exposed"]),
        "a key in a log": (start_thread().add_log("note", 1, {}, body=f"using {API_KEY}"), ["secret_exposed"]),
        "an address in arguments": (start_thread().add_tool_call("lookup", 1, "c1", {"q": "kim@example.com"}), []),
        "a span sent again, changed": (
            start_thread().add_tool_call("lookup", 1, "c1").resend(flags=1, kind=3),
            ["conflicting_resend"],
        ),
        "a span sent again": (start_thread().add_tool_call("notify", 1, "c1").resend(), []),
        "a missing root span": (build_thread_without_root(), ["incomplete_trace"]),
        "a parent in another process": (
            ThreadBuilder().add_run(parent_span_id=b"upstream", flags=0x301).add_chat(1),
            [],
        ),
    }


def build_thread_without_root():
    thread = ThreadBuilder().add_run()
    return thread.add_chat(1, thread=thread.id).remove_root()
