"""The Langfuse SDK. Argument: openai (its drop-in client and decorators) or langchain (its callback handler)."""

import sys

import common
from common import LARGE_MODEL, SUPPORT_PROMPT, TOOL_SCHEMAS, TURNS
from langfuse import Langfuse, observe, propagate_attributes
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

langfuse = Langfuse(
    public_key="unused",
    secret_key="unused",
    base_url="http://127.0.0.1:4318",
    span_exporter=OTLPSpanExporter(),
    flush_at=3,
)
history = {}

if sys.argv[1] == "openai":
    from langfuse.openai import OpenAI

    client = OpenAI()
    functions = {name: observe(name=name, as_type="tool")(getattr(common, name)) for name in TOOL_SCHEMAS}

    @observe(name="support_agent", as_type="agent")
    def run_turn(thread, text):
        common.run_tool_loop(client, history, thread, text, lambda name, arguments: functions[name](**arguments))
else:
    from langchain.agents import create_agent
    from langchain.agents.middleware import ToolRetryMiddleware
    from langchain_openai import ChatOpenAI
    from langfuse.langchain import CallbackHandler
    from langgraph.checkpoint.memory import InMemorySaver

    agent = create_agent(
        ChatOpenAI(model=LARGE_MODEL, use_responses_api=False),
        [common.lookup_order, common.issue_refund],
        system_prompt=SUPPORT_PROMPT,
        name="support_agent",
        middleware=[ToolRetryMiddleware(max_retries=0)],
        checkpointer=InMemorySaver(),
    )

    def run_turn(thread, text):
        agent.invoke(
            {"messages": [("user", text)]}, {"configurable": {"thread_id": thread}, "callbacks": [CallbackHandler()]}
        )


for thread, text in TURNS:
    with propagate_attributes(session_id=thread, user_id="customer"):
        run_turn(thread, text)
langfuse.shutdown()
