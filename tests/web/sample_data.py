"""Test data, including a thread in which every client-supplied field contains markup, a link and a long word."""

import json
import time

from tests.support import otlp

NS_PER_SECOND = 10**9
CONTENT_MARKER = "confidential"
"""Appears only in fields that require the permission read_content."""

_MARKUP = (
    "\"'></textarea></title></svg><script>injected=1</script>"
    "<img data-injected src=/injected> ![](/injected) {{7*7}} &lt;"
)


def build_name(field):
    return f"{field} {_MARKUP} a/b?c=d#e%2F {'W' * 60}"


def build_content(field):
    return f"{CONTENT_MARKER} {build_name(field)} \u202eright-to-left"


THREAD, TOOL, AGENT, MODEL, ROLE = map(build_name, ("thread", "tool", "agent", "model", "role"))
POLICY = json.dumps(
    {
        "name": build_name("policy"),
        "rules": [
            {
                "name": build_name("rule"),
                "description": build_name("about"),
                "tools": "tool *",
                "approval": {"roles": [ROLE]},
            }
        ],
    },
    indent=1,
)


def encode_messages(role, *parts):
    return json.dumps([{"role": role, "parts": parts}])


def build_text_part(content):
    return {"type": "text", "content": content}


def _build_checkpoint_log(step, parent, start_ns, source="loop"):
    values = {
        "parent_id": build_name(parent) if parent is not None else "",
        "step": step,
        "source": source,
        "changed": [build_name("channel")],
        "tasks": json.dumps([{"id": f"task{step}", "node": build_name("node"), "tool_call_ids": []}]),
        "has_values": True,
        "values": json.dumps({build_content("key"): build_content(f"state {step}")}),
    }
    id_attributes = {"gen_ai.conversation.id": THREAD, "gen_ai.agent.checkpoint.id": build_name(step)}
    checkpoint_attributes = {f"threadledger.checkpoint.{key}": value for key, value in values.items()}
    return otlp.build_log("gen_ai.agent.checkpointed", id_attributes | checkpoint_attributes, time_unix_nano=start_ns)


def send_markup_thread(server, headers):
    """Send the thread `THREAD`. Return the span of its tool, which required approval, was rejected, ran and failed."""
    start_ns = time.time_ns() - 600 * NS_PER_SECOND
    agent_attributes = {
        "user.id": build_name("user"),
        "gen_ai.agent.version": build_name("version"),
        "gen_ai.workflow.name": build_name("workflow"),
    }
    root = otlp.build_agent_span(AGENT, agent_attributes, thread=THREAD, start=start_ns, seconds=30)
    arguments = {build_content("argument"): build_content("value")}
    call = {"gen_ai.tool.call.id": build_name("call"), "gen_ai.tool.call.arguments": json.dumps(arguments)}
    step = {"gen_ai.agent.checkpoint.id": build_name(1)}
    chat_attributes = {
        "gen_ai.system_instructions": json.dumps([build_text_part(build_content("instructions"))]),
        "gen_ai.input.messages": encode_messages(
            "user", build_text_part(build_content("request")), {"type": "uri", "uri": build_content("uri")}
        ),
        "gen_ai.output.messages": encode_messages(
            "assistant",
            {"type": "reasoning", "content": build_content("reasoning")},
            build_text_part(build_content("reply")),
            {"type": "tool_call", "id": build_name("call"), "name": TOOL, "arguments": arguments},
        ),
        "gen_ai.tool.definitions": json.dumps(
            [{"type": "function", "name": TOOL, "description": build_content("about")}]
        ),
        build_content("attribute"): build_content("value"),
    }
    priced_span = otlp.build_chat_span(
        chat_attributes | {"gen_ai.agent.checkpoint.id": build_name(0)}, parent=root, start=start_ns + NS_PER_SECOND
    )
    tool_attributes = call | step | {"gen_ai.tool.call.result": build_content("result")}
    tool = otlp.build_tool_span(
        TOOL, tool_attributes, parent=root, start=start_ns + 9 * NS_PER_SECOND, error=build_content("error")
    )
    tool.events.add(
        name=build_name("event"),
        time_unix_nano=start_ns,
        attributes=otlp.build_attributes({"note": build_content("note")}),
    )
    unpriced_span = otlp.build_chat_span(
        {"gen_ai.provider.name": build_name("provider")}, model=MODEL, parent=root, start=start_ns + 20 * NS_PER_SECOND
    )
    resource = {"service.name": build_name("service"), "deployment.environment.name": build_name("environment")}
    server.send(
        otlp.encode_traces(root, priced_span, tool, unpriced_span, resource=resource, scope=build_name("scope")),
        headers=headers,
    )

    pause = step | {"gen_ai.conversation.id": THREAD, "threadledger.pause.id": "p1"}
    interrupt_attributes = call | {"gen_ai.tool.name": TOOL, "threadledger.interrupt.value": build_content("question")}
    review = {
        "decision": "reject",
        "reviewer": build_name("reviewer"),
        "role": ROLE,
        "comment": build_content("comment"),
    }
    review_attributes = {f"threadledger.review.{key}": value for key, value in review.items()}
    evaluation = {
        "name": build_name("evaluation"),
        "score.label": build_name("label"),
        "explanation": build_content("explanation"),
    }
    logs = otlp.encode_logs(
        _build_checkpoint_log(0, None, start_ns, "input"),
        _build_checkpoint_log(1, 0, start_ns + 3 * NS_PER_SECOND),
        _build_checkpoint_log(2, 1, start_ns + 11 * NS_PER_SECOND),
        _build_checkpoint_log(3, 1, start_ns + 12 * NS_PER_SECOND, "update"),
        otlp.build_log(
            "gen_ai.agent.paused", pause | interrupt_attributes, time_unix_nano=start_ns + 4 * NS_PER_SECOND
        ),
        otlp.build_log("gen_ai.agent.resumed", pause | review_attributes, time_unix_nano=start_ns + 5 * NS_PER_SECOND),
        otlp.build_log(
            "gen_ai.evaluation.result",
            {f"gen_ai.evaluation.{key}": value for key, value in evaluation.items()},
            span=priced_span,
        ),
        otlp.build_log(build_name("log"), body=build_content("body"), span=tool),
    )
    server.send(logs, "logs", headers)
    return tool


def build_proposal(**overrides):
    return {
        "tool": TOOL,
        "arguments": {
            build_content("argument"): build_content("value"),
            "amount": 690,
            "urgent": True,
            "lines": [1, 2],
        },
        "write": {
            "target": build_content("target"),
            "before": build_content("before"),
            "after": build_content("after"),
        },
        "reason": build_content("reason"),
        "user": build_name("user"),
        "agent": AGENT,
        "environment": build_name("environment"),
        **overrides,
    }


def build_conversation(thread, request, call_count=1, age_seconds=60):
    """Return the spans of a conversation in which call number n has n * 1000 input tokens."""
    start_ns = time.time_ns() - (age_seconds + call_count) * NS_PER_SECOND
    root = otlp.build_agent_span(thread=thread, start=start_ns, seconds=call_count)
    content = {"gen_ai.input.messages": encode_messages("user", build_text_part(request))}
    chats = [
        otlp.build_chat_span(
            content | {"gen_ai.output.messages": encode_messages("assistant", build_text_part(f"Reply {number}."))},
            tokens=(1000 * number, 100),
            parent=root,
            start=start_ns + (number - 1) * NS_PER_SECOND,
        )
        for number in range(1, call_count + 1)
    ]
    return [root, *chats]
