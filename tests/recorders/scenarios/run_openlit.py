"""OpenLIT. Argument: openai (a hand-written tool loop) or agents (the OpenAI Agents SDK)."""

import sys
from pathlib import Path

import common
import openlit
from common import LARGE_MODEL, SUPPORT_PROMPT, TURNS
from openai import OpenAI

tracer = common.setup_otel().get_tracer("support-desk")
Path("pricing.json").write_text("{}")  # otherwise OpenLIT downloads a price list
if sys.argv[1] == "agents":
    from agents import Agent, Runner, function_tool, set_default_openai_api, set_trace_processors

    set_trace_processors([])  # no upload to the hosted tracing service
    set_default_openai_api("chat_completions")
    support = Agent(
        name="support_agent",
        instructions=SUPPORT_PROMPT,
        model=LARGE_MODEL,
        tools=[function_tool(common.lookup_order), function_tool(common.issue_refund)],
    )
openlit.init(application_name="support-desk", pricing_json="pricing.json", disable_metrics=True)
client, history = OpenAI(), {}
for thread, text in TURNS:
    with tracer.start_as_current_span("handle_message", attributes={"gen_ai.conversation.id": thread}):
        if sys.argv[1] == "agents":
            Runner.run_sync(support, text)
        else:
            common.run_tool_loop(
                client, history, thread, text, lambda name, arguments: getattr(common, name)(**arguments)
            )
